// CUDA C++: a staging buffer is pinned and freed at every step.

#include "variants.cuh"

const size_t COUNT = 4 << 20, BYTES = COUNT * sizeof(float);
float *on_gpu;

void step(float *staging) {
    cudaMemcpyAsync(on_gpu, staging, BYTES, cudaMemcpyHostToDevice);
    compute<<<COUNT / 256, 256>>>(on_gpu, COUNT, 20000);
    cudaDeviceSynchronize();
}

void slow(int steps) {
    for (int index = 0; index < steps; index++) {
        float *staging;
        cudaMallocHost(&staging, BYTES);  // found here
        step(staging);
        cudaFreeHost(staging);
    }
}

void fixed(int steps) {
    float *staging;
    cudaMallocHost(&staging, BYTES);
    for (int index = 0; index < steps; index++) step(staging);
    cudaFreeHost(staging);
}

int main(int argc, char **argv) {
    cudaMalloc(&on_gpu, BYTES);
    return run(slow, fixed, 150, argc, argv);
}
