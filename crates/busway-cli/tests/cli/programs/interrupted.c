// Leaves memcpy by siglongjmp, after a fault and after a timer. With an argument, also downloads with a
// cancellation pending.
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemAlloc_v2(unsigned long long *, size_t);
int cuMemHostAlloc(void **, size_t, unsigned);
int cuMemcpyDtoH_v2(void *, unsigned long long, size_t);

static const size_t size = 64 << 20;
static __thread sigjmp_buf escape;
static void jump(int signal) { siglongjmp(escape, 1); }

int main(int argc, char **argv) {
    // The driver's threads inherit this, and so leave the timer to us.
    sighold(SIGALRM);
    void *context, *pinned;
    unsigned long long device;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuMemHostAlloc(&pinned, size, 0) || cuMemAlloc_v2(&device, size))
        return 1;
    sigrelse(SIGALRM);
    signal(SIGBUS, jump);
    signal(SIGALRM, jump);

    int file = memfd_create("short", 0);
    if (ftruncate(file, size / 2)) return 2;
    if (!sigsetjmp(escape, 1)) {
        memcpy(pinned, mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0), size);
        return 3;
    }

    for (int round = 0; round < 4; round++) {
        void *source = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (!sigsetjmp(escape, 1))
            for (ualarm(3000, 0);;) memcpy(pinned, source, size);
        munmap(source, size);
    }

    if (argc > 1) {
        void *fresh = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (cuMemcpyDtoH_v2(pinned, device, 1)) return 4;
        pthread_cancel(pthread_self());
        if (cuMemcpyDtoH_v2(fresh, device, size)) return 5;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    }
    puts("survived");
}
