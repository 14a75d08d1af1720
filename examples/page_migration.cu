// CUDA C++: managed memory goes back and forth, one fault at a time.

#include "variants.cuh"

const size_t COUNT = 8 << 20, BYTES = COUNT * sizeof(float);
float *values;

void touch_on_host() {
    for (size_t index = 0; index < COUNT; index += 1024) values[index] += 1;
}

void move_to(cudaMemLocationType place) {
#if CUDART_VERSION >= 13000
    cudaMemPrefetchAsync(values, BYTES, {place, 0}, 0);
#else
    cudaMemPrefetchAsync(values, BYTES, place == cudaMemLocationTypeDevice ? 0 : cudaCpuDeviceId);
#endif
}

void slow(int steps) {
    for (int step = 0; step < steps; step++) {
        touch_on_host();
        compute<<<COUNT / 256, 256>>>(values, COUNT, 10000);
        cudaDeviceSynchronize();
    }
}

void fixed(int steps) {
    for (int step = 0; step < steps; step++) {
        touch_on_host();
        move_to(cudaMemLocationTypeDevice);
        compute<<<COUNT / 256, 256>>>(values, COUNT, 10000);
        move_to(cudaMemLocationTypeHost);
        cudaDeviceSynchronize();
    }
}

int main(int argc, char **argv) {
    cudaMallocManaged(&values, BYTES);  // found here
    return run(slow, fixed, 20, argc, argv);
}
