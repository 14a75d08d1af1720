// CUDA C++: a kernel is handed pinned host memory, and reads it over PCIe at every step.
// Record it with `--counters`.

#include "variants.cuh"

const size_t COUNT = 16 << 20, BYTES = COUNT * sizeof(float4);
float4 *on_host, *on_gpu;
float *results;

__global__ void score(const float4 *points, float *results) {
    size_t index = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    float4 point = points[index];
    float value = point.x * point.y + point.z * point.w;
    for (int round = 0; round < 500; round++) value = value * 0.999f + 1;
    results[index] = value;
}

void slow(int steps) {
    for (int step = 0; step < steps; step++) {
        score<<<COUNT / 256, 256>>>(on_host, results);  // found here
    }
}

void fixed(int steps) {
    cudaMemcpy(on_gpu, on_host, BYTES, cudaMemcpyHostToDevice);
    for (int step = 0; step < steps; step++) score<<<COUNT / 256, 256>>>(on_gpu, results);
}

int main(int argc, char **argv) {
    cudaMallocHost(&on_host, BYTES);
    memset(on_host, 0, BYTES);
    cudaMalloc(&on_gpu, BYTES);
    cudaMalloc(&results, COUNT * sizeof(float));
    return run(slow, fixed, 100, argc, argv);
}
