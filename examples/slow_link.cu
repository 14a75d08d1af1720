// CUDA C++: another process uses the same link, as GPUs behind one switch do.

#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "variants.cuh"

const size_t BYTES = 256 << 20;
float *on_host, *on_gpu;

void allocate() {
    cudaMallocHost(&on_host, BYTES);
    cudaMalloc(&on_gpu, BYTES);
}

void upload(int steps) {
    for (int step = 0; step < steps; step++) {
        cudaMemcpyAsync(on_gpu, on_host, BYTES, cudaMemcpyHostToDevice);  // found here
    }
}

// Returns once the other process is copying. It is someone else's program, so it is not recorded.
void start_neighbour() {
    int started[2];
    char byte = 0;
    if (pipe(started)) exit(1);
    if (fork()) {
        if (read(started[0], &byte, 1) != 1) exit(1);
        return;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    unsetenv("CUDA_INJECTION64_PATH");
    allocate();
    if (write(started[1], &byte, 1) != 1) exit(1);
    while (cudaDeviceSynchronize() == cudaSuccess) upload(10);
    exit(1);
}

int main(int argc, char **argv) {
    if (!is_fixed(argc, argv)) start_neighbour();
    allocate();
    return run(upload, upload, 100, argc, argv);
}
