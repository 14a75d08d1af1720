// Makes many small copies in one launch. `cargo xtask kernels` compiles it to segments.ptx.

// These must match the structs in segments.rs.
struct Segment {
    char *device;
    unsigned offset, len;
};

struct Table {
    char *host;
    unsigned long long is_upload;
    Segment segments[250];
};

// Each block copies one segment.
extern "C" __global__ void move_segments(const Table table) {
    Segment segment = table.segments[blockIdx.x];
    char *host = table.host + segment.offset;
    char *__restrict__ to = table.is_upload ? segment.device : host;
    const char *__restrict__ from = table.is_upload ? host : segment.device;
    unsigned vectors = ((size_t)to | (size_t)from) % 16 ? 0 : segment.len / 16;
#pragma unroll 4
    for (unsigned at = threadIdx.x; at < vectors; at += blockDim.x)
        ((uint4 *)to)[at] = ((const uint4 *)from)[at];
    for (unsigned at = 16 * vectors + threadIdx.x; at < segment.len; at += blockDim.x)
        to[at] = from[at];
}
