// Uploads four parts of a mapped file of its own, and as many of ordinary memory, twice over.
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemAlloc_v2(unsigned long long *, size_t);
int cuMemcpyHtoD_v2(unsigned long long, const void *, size_t);

enum { PART = 1 << 20 };

int main(void) {
    void *context;
    unsigned long long device;
    char path[] = "/dev/shm/mapped-XXXXXX";
    int file = mkstemp(path);
    if (ftruncate(file, 5 * PART) || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) ||
        cuCtxSetCurrent(context) || cuMemAlloc_v2(&device, PART))
        return 1;
    char *mapped = mmap(NULL, 4 * PART, PROT_READ, MAP_SHARED, file, PART), *memory = calloc(4, PART);
    for (int index = 0; index < 8; index++) {
        if (cuMemcpyHtoD_v2(device, mapped + index % 4 * PART, PART)) return 1;
        if (cuMemcpyHtoD_v2(device, memory + index % 4 * PART, PART)) return 1;
    }
    return unlink(path);
}
