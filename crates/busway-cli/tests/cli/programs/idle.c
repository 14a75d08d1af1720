// Leaves the GPU idle in each of the ways that its arguments name, with a copy after each.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/perf_event.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(unsigned long long *, size_t);
int cuMemcpyHtoD_v2(unsigned long long, const void *, size_t);

static unsigned long long device;
static void *context;

static void must(int result) {
    if (result) exit(99);
}

static void upload(void) { must(cuMemcpyHtoD_v2(device, &device, sizeof device) || cuCtxSynchronize()); }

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

static void *only_sleep(void *unused) {
    fetch();
    return unused;
}

static void refuse_perf_events(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}));
}

static int can_be_sampled(void) {
    struct perf_event_attr event = {.type = PERF_TYPE_SOFTWARE, .size = sizeof event, .exclude_kernel = 1};
    int close_range = 436;
    return syscall(SYS_perf_event_open, &event, 0, -1, -1, 0) >= 0 && !syscall(close_range, 999, 999, 0);
}

static void take(const char *step) {
#define ON(name) if (!strcmp(step, name))
    ON("compute") decode(0.4);
    ON("sleep") fetch();
    ON("linger") sleep(3);
    pthread_t thread;
    ON("thread") pthread_create(&thread, 0, work, 0), pthread_join(thread, 0);
    ON("join") pthread_create(&thread, 0, only_sleep, 0), pthread_join(thread, 0);
    ON("refuse") refuse_perf_events();
    ON("allowed") exit(!can_be_sampled());
    sigset_t none, all;
    sigemptyset(&none), sigfillset(&all);
    ON("block") sigprocmask(SIG_BLOCK, &all, 0);
    // Any signal that is handled fails the first call, and any that is pending the second.
    ON("poll") for (int turn = 0; turn < 80; turn++) {
        decode(0.003), must(ppoll(0, 0, &(struct timespec){0, 100000}, &none));
        decode(0.003), must(sigtimedwait(&all, 0, &(struct timespec){0}) > 0);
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
