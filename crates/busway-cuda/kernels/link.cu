// Kernels that benchmark and verify the PCIe link. `cargo xtask kernels` compiles them to link.ptx.
// Buffers are 16-byte aligned and hold whole 32-bit words.

typedef unsigned long long u64;

// The number of loads that each thread keeps in flight, to hide the link's latency.
#define DEPTH 8

__device__ u64 first() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ u64 stride() { return (u64)gridDim.x * blockDim.x; }

// The same as `pattern` in kernels.rs.
__device__ unsigned pattern(u64 word, unsigned seed) { return (unsigned)word * 0x9E3779B1u ^ seed; }

__device__ uint4 pattern4(u64 vector, unsigned seed) {
    u64 word = 4 * vector;
    return make_uint4(pattern(word, seed), pattern(word + 1, seed), pattern(word + 2, seed),
                      pattern(word + 3, seed));
}

// Calls `use(index, value)` for each of this thread's vectors.
template <class Use> __device__ void read_all(const uint4 *from, u64 vectors, Use use) {
    u64 at = first(), step = stride();
    for (; at + (DEPTH - 1) * step < vectors; at += DEPTH * step) {
        uint4 values[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) values[i] = from[at + i * step];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) use(at + i * step, values[i]);
    }
    for (; at < vectors; at += step) use(at, from[at]);
}

extern "C" __global__ void fill(unsigned *to, u64 words, unsigned seed) {
    for (u64 at = first(); at < words / 4; at += stride()) ((uint4 *)to)[at] = pattern4(at, seed);
    u64 last = words / 4 * 4 + first();
    if (last < words) to[last] = pattern(last, seed);
}

// Sets `*differs` if any word is not the pattern's.
extern "C" __global__ void check(const unsigned *from, u64 words, unsigned seed, u64 *differs) {
    unsigned wrong = 0;
    read_all((const uint4 *)from, words / 4, [&](u64 at, uint4 actual) {
        uint4 expected = pattern4(at, seed);
        wrong |= (actual.x ^ expected.x) | (actual.y ^ expected.y) | (actual.z ^ expected.z) |
                 (actual.w ^ expected.w);
    });
    u64 last = words / 4 * 4 + first();
    if (last < words) wrong |= from[last] ^ pattern(last, seed);
    if (wrong) *differs = 1;
}

extern "C" __global__ void copy(unsigned *to, const unsigned *from, u64 words) {
    read_all((const uint4 *)from, words / 4, [&](u64 at, uint4 value) { ((uint4 *)to)[at] = value; });
    u64 last = words / 4 * 4 + first();
    if (last < words) to[last] = from[last];
}

// One block chases pointers, and stores the last address. Latency differs between multiprocessors,
// so the caller picks the block.
extern "C" __global__ void chase(u64 address, u64 steps, unsigned block, u64 *end) {
    if (blockIdx.x != block) return;
    for (u64 step = 0; step < steps; step++) address = *(const u64 *)address;
    *end = address;
}

// Runs two copies in lockstep, with one vector for each thread: even warps make the first copy, and
// odd warps the second. Each vector is copied `times` times, bypassing the GPU's caches.
extern "C" __global__ void copy_two(uint4 *to0, const uint4 *from0, uint4 *to1, const uint4 *from1,
                                    u64 vectors, unsigned times) {
    u64 warp = first() / 32, at = warp / 2 * 32 + first() % 32;
    if (at >= vectors) return;
    uint4 *to = (warp % 2 ? to1 : to0) + at;
    const uint4 *from = (warp % 2 ? from1 : from0) + at;
    for (unsigned time = 0; time < times; time++) __stwt(to, __ldcv(from));
}
