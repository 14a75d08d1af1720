// A round trip by a program that links to the driver. With an argument, a heap overflow instead.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemAlloc_v2(unsigned long long *, size_t);
int cuMemcpyHtoD_v2(unsigned long long, const void *, size_t);
int cuMemcpyDtoH_v2(void *, unsigned long long, size_t);

int main(int argc, char **argv) {
    size_t size = 8 << 20;
    char *sent = malloc(size), *returned = calloc(size, 1);
    for (size_t i = 0; i < size; i++) sent[i] = i % 251;
    if (argc > 1) memcpy(malloc(8), sent, 9);

#ifdef _OPENMP
    cpu_set_t cores;
#pragma omp parallel
#pragma omp master
    sched_getaffinity(0, sizeof cores, &cores);
    printf("cores %d\n", CPU_COUNT(&cores));
#endif

    void *context;
    unsigned long long device;
    return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
           cuMemAlloc_v2(&device, size) || cuMemcpyHtoD_v2(device, sent, size) ||
           cuMemcpyDtoH_v2(returned, device, size) || memcmp(sent, returned, size);
}
