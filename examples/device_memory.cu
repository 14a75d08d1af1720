// CUDA C++: each of 32 queries scans the whole table, which is therefore read from device memory 32 times.
// Record it with `--counters`.

#include "variants.cuh"

const int QUERIES = 32, THREADS = 256, ROWS_A_THREAD = 16;
const size_t COUNT = 64 << 20, BLOCKS = COUNT / THREADS / ROWS_A_THREAD;
float4 *table;
int *is_found;

// A block holds its rows in registers, and tries this many queries on them.
template <int AT_ONCE>
__global__ void search(const float4 *table, int *is_found) {
    const float4 *rows = table + (size_t)blockIdx.x * THREADS * ROWS_A_THREAD + threadIdx.x;
    float4 held[ROWS_A_THREAD];
    for (int row = 0; row < ROWS_A_THREAD; row++) held[row] = rows[row * THREADS];
    for (int query = blockIdx.y * AT_ONCE; query < (blockIdx.y + 1) * AT_ONCE; query++) {
        float nearest = 1e30f, at = query + 1;
        for (float4 row : held) {
            float x = row.x - at, y = row.y - at, z = row.z - at, w = row.w - at;
            nearest = fminf(nearest, x * x + y * y + z * z + w * w);
        }
        if (nearest < 1) is_found[query] = 1;
    }
}

void slow(int steps) {
    for (int step = 0; step < steps; step++) {
        search<1><<<dim3(BLOCKS, QUERIES), THREADS>>>(table, is_found);  // found here
    }
}

void fixed(int steps) {
    for (int step = 0; step < steps; step++) search<QUERIES><<<BLOCKS, THREADS>>>(table, is_found);
}

int main(int argc, char **argv) {
    cudaMalloc(&table, COUNT * sizeof(float4));
    cudaMemset(table, 0, COUNT * sizeof(float4));
    cudaMalloc(&is_found, QUERIES * sizeof(int));
    return run(slow, fixed, 50, argc, argv);
}
