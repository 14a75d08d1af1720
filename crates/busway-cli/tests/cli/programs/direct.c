// A round trip by a program that links to the driver. With an argument, a heap overflow first.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemAlloc_v2(unsigned long long *, size_t);
int cuMemHostAlloc(void **, size_t, unsigned);
int cuMemcpyHtoD_v2(unsigned long long, const void *, size_t);
int cuMemcpyDtoH_v2(void *, unsigned long long, size_t);

int main(int argc, char **argv) {
    size_t size = 8 << 20;
    char *sent = malloc(size), *returned = calloc(size, 1);
    for (size_t i = 0; i < size; i++) sent[i] = i % 251;

#ifdef _OPENMP
    cpu_set_t cores;
#pragma omp parallel
#pragma omp master
    sched_getaffinity(0, sizeof cores, &cores);
    printf("cores %d\n", CPU_COUNT(&cores));
#endif

    void *context, *pinned;
    unsigned long long device;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    if (argc > 1 && !cuMemHostAlloc(&pinned, size, 0)) memcpy(malloc(size - 1), pinned, size);
    return cuMemAlloc_v2(&device, size) || cuMemcpyHtoD_v2(device, sent, size) ||
           cuMemcpyDtoH_v2(returned, device, size) || memcmp(sent, returned, size);
}
