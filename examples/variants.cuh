// Times an example's slow variant or, given the argument `fixed`, its fixed one.

#include <chrono>
#include <cstdio>
#include <cstring>

// Simulates real work on each value.
__global__ void compute(float *values, size_t count, int rounds) {
    size_t index = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= count) return;
    float value = values[index];
    for (int round = 0; round < rounds; round++) value = value * 0.999f + 1;
    values[index] = value;
}

bool is_fixed(int argc, char **argv) { return argc > 1 && !strcmp(argv[1], "fixed"); }

int run(void (*slow)(int), void (*fixed)(int), int steps, int argc, char **argv) {
    auto loop = is_fixed(argc, argv) ? fixed : slow;
    loop(2);
    cudaDeviceSynchronize();
    auto started = std::chrono::steady_clock::now();
    loop(steps);
    cudaDeviceSynchronize();
    printf("%.4f s\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
    return cudaGetLastError() != cudaSuccess;
}
