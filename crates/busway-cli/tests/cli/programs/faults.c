// Recovers from a fault in the middle of each kind of large copy, and says where its handler ran.
#define _GNU_SOURCE
#include <linux/userfaultfd.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemHostAlloc(void **, size_t, unsigned);

// busway checks short and long copies in different ways, so the test sets MIB.
enum { SIZE = MIB << 20, HALF = SIZE / 2, PAGE = 4096, GUARD_INSTALL = 102, USER_MODE_ONLY = 1 };
static sigjmp_buf escape;
static char *pinned;

static void jump(int signal) {
    if (gettid() != getpid()) _exit(9);
    siglongjmp(escape, signal);
}

#define ATTEMPT(what, call)                                                    \
    do {                                                                       \
        int signal = sigsetjmp(escape, 1);                                     \
        if (!signal) call;                                                     \
        printf("%s: %s\n", what, signal ? strsignal(signal) : "no fault");     \
    } while (0)

static char *fresh(void) { return mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
static char *touched(void) { return memset(fresh(), 1, SIZE); }

int main(void) {
    void *context;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuMemHostAlloc((void **)&pinned, SIZE, 0))
        return 1;
    signal(SIGSEGV, jump);
    signal(SIGBUS, jump);
    char *memory;

    mprotect((memory = touched()) + HALF, HALF, PROT_NONE);
    ATTEMPT("half of the source is closed", memcpy(pinned, memory, SIZE));
    mprotect((memory = touched()) + HALF, PAGE, PROT_NONE);
    ATTEMPT("one page of the source is closed", memmove(pinned, memory + 1, SIZE - 1));
    munmap((memory = touched()) + HALF, PAGE);
    ATTEMPT("the source has a hole", memcpy(pinned, memory, SIZE));
    mprotect((memory = fresh()) + HALF, PAGE, PROT_READ);
    ATTEMPT("the destination has a read-only page", memcpy(memory, pinned, SIZE));
    ATTEMPT("that page is only read", memcpy(pinned, memory, SIZE));

    int file = memfd_create("short", 0);
    if (ftruncate(file, HALF / 2)) return 2;
    mmap(memory = touched(), HALF, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    ATTEMPT("a file ends inside the source", memcpy(pinned, memory, SIZE));
    ATTEMPT("a file ends inside the destination", memcpy(memory, pinned, SIZE));

    memory = malloc(SIZE);
    mprotect((char *)((size_t)(memory + HALF) & -PAGE), PAGE, PROT_READ);
    ATTEMPT("a filled allocation has a read-only page", memset(memory, 1, SIZE));

    // Only some kernels have guard regions.
    if (madvise((memory = touched()) + HALF, PAGE, GUARD_INSTALL)) mprotect(memory + HALF, PAGE, PROT_NONE);
    ATTEMPT("the source has a guard page", memcpy(pinned, memory, SIZE));

    // Only some sandboxes allow userfaultfd. Elsewhere the same pages are past a file's end.
    memset(memory = fresh(), 1, HALF);
    int faults = syscall(SYS_userfaultfd, USER_MODE_ONLY);
    struct uffdio_api api = {UFFD_API, UFFD_FEATURE_SIGBUS};
    struct uffdio_register missing = {{(size_t)memory, SIZE}, UFFDIO_REGISTER_MODE_MISSING};
    if (ioctl(faults, UFFDIO_API, &api) || ioctl(faults, UFFDIO_REGISTER, &missing))
        mmap(memory + HALF, HALF, PROT_READ, MAP_SHARED | MAP_FIXED, file, HALF);
    ATTEMPT("the source has pages that must be supplied", memcpy(pinned, memory, SIZE));

    memory = touched();
    ATTEMPT("nothing is wrong", memcpy(pinned, memory, SIZE));
    return memcmp(pinned, memory, SIZE) != 0;
}
