// Keeps the driver's functions in globals of the same names, and pins memory while it is being loaded.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int (*cuInit)(unsigned);
int (*cuDevicePrimaryCtxRetain)(void **, int);
int (*cuCtxSetCurrent)(void *);
int (*cuMemAlloc_v2)(unsigned long long *, size_t);
int (*cuMemHostAlloc)(void **, size_t, unsigned);
int (*cuMemcpyHtoD_v2)(unsigned long long, const void *, size_t);

#define FIND(name) name = dlsym(driver, #name)

static const size_t size = 8 << 20;

__attribute__((constructor)) static void start(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *pinned;
    FIND(cuInit), FIND(cuDevicePrimaryCtxRetain), FIND(cuCtxSetCurrent);
    FIND(cuMemAlloc_v2), FIND(cuMemHostAlloc), FIND(cuMemcpyHtoD_v2);
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuMemHostAlloc(&pinned, size, 0))
        exit(1);
    memcpy(pinned, calloc(size, 1), size);
}

int upload(void) {
    unsigned long long device;
    return cuMemAlloc_v2(&device, size) || cuMemcpyHtoD_v2(device, calloc(size, 1), size) ||
           puts("copied") < 0;
}
