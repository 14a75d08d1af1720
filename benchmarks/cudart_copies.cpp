// Copies as a C++ program with the static CUDA runtime makes them; see run.py for the protocol.
// Given a size in bytes, it is instead a program that makes one upload and ends.
#include <cuda_runtime.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

static void check(cudaError_t error) {
    if (error != cudaSuccess) {
        std::cerr << cudaGetErrorString(error) << '\n';
        std::exit(1);
    }
}

int main(int argc, char **argv) {
    size_t bytes = argc > 1 ? std::stoull(argv[1]) : 256 << 20;
    std::vector<unsigned> sent(bytes / sizeof(unsigned));
    std::iota(sent.begin(), sent.end(), 1);
    void *device;
    check(cudaMalloc(&device, bytes));
    check(cudaMemcpy(device, sent.data(), bytes, cudaMemcpyHostToDevice));
    if (argc > 1) return 0;

    std::vector<unsigned> returned(sent.size());
    for (std::string name; std::cin >> name >> bytes;) {
        auto started = std::chrono::steady_clock::now();
        check(name == "up" ? cudaMemcpy(device, sent.data(), bytes, cudaMemcpyHostToDevice)
                           : cudaMemcpy(returned.data(), device, bytes, cudaMemcpyDeviceToHost));
        check(cudaDeviceSynchronize());
        std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count()
                  << std::endl;
    }
    return returned != sent;
}
