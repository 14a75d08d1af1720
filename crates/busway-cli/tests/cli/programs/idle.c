// Leaves the GPU idle in each of the ways that its arguments name, with a copy after each.
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemAlloc_v2(unsigned long long *, size_t);
int cuMemcpyHtoD_v2(unsigned long long, const void *, size_t);

static unsigned long long device;
static void *context;
static volatile sig_atomic_t signals;

static void must(int result) {
    if (result) exit(99);
}

static void upload(void) { must(cuMemcpyHtoD_v2(device, &device, sizeof device)); }

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

__attribute__((noinline)) void decode(double duration) {
    for (double end = seconds(CLOCK_THREAD_CPUTIME_ID) + duration; seconds(CLOCK_THREAD_CPUTIME_ID) < end;)
        for (volatile int count = 0; count < 100000; count++) continue;  // computes
}

__attribute__((noinline)) void fetch(void) {
    must(usleep(400000));  // sleeps
}

static void *work(void *unused) {
    must(cuCtxSetCurrent(context));
    upload(), decode(0.4), upload();
    return unused;
}

static void count_signal(int number) { signals++; }

static void take(const char *step) {
#define ON(name) if (!strcmp(step, name))
    ON("compute") decode(0.4);
    ON("sleep") fetch();
    ON("thread") {
        pthread_t thread;
        pthread_create(&thread, 0, work, 0), pthread_join(thread, 0);
    }
    // These calls fail with EINTR after any handler, whatever its flags.
    ON("poll") for (int turn = 0; turn < 400; turn++) decode(0.0005), must(poll(0, 0, 1) || usleep(100));
    ON("handle") signal(SIGURG, count_signal);
    ON("block") {
        sigset_t all;
        sigfillset(&all), sigprocmask(SIG_BLOCK, &all, 0);
    }
    ON("count") {
        sigset_t pending;
        sigpending(&pending), printf("%d\n", signals + sigismember(&pending, SIGURG));
    }
    ON("loop") for (double end = seconds(CLOCK_MONOTONIC) + 2; seconds(CLOCK_MONOTONIC) < end;) upload(), decode(0.002);
}

int main(int argc, char **argv) {
    for (; argc > 1 && !strncmp(argv[1], "early-", 6); argc--, argv++) take(argv[1] + 6);
    must(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    must(cuMemAlloc_v2(&device, sizeof device));
    upload();
    for (int index = 1; index < argc; index++) take(argv[index]), upload();
}
