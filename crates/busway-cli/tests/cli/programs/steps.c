// Takes each of its arguments as a step. A comment marks each line that a test looks for.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(unsigned long long *, size_t);
int cuMemcpyHtoD_v2(unsigned long long, const void *, size_t);
int cuMemcpyDtoH_v2(void *, unsigned long long, size_t);

static char host[8 << 20];
static unsigned long long device;
static void *context;

static void must(int result) {
    if (result) exit(99);
}

__attribute__((noinline)) void *upload(void *unused) {
    must(cuCtxSetCurrent(context));
    must(cuMemcpyHtoD_v2(device, host, sizeof host));  // uploads
    must(cuCtxSynchronize());
    return unused;
}

// What NVTX's headers do at the first range.
static void *nvtx[16], **places[16];
static int get_functions(unsigned module, void ****table, unsigned *size) {
    for (int index = 0; index < 16; index++) places[index] = &nvtx[index];
    *table = places, *size = 16;
    return module == 1;
}
static void *get_table(unsigned id) {
    static void *callbacks[] = {(void *)16, get_functions};
    return callbacks;
}
static void start_nvtx(void) {
    void *library = dlopen(getenv("NVTX_INJECTION64_PATH"), RTLD_NOW);
    ((int (*)(void *))dlsym(library, "InitializeInjectionNvtx2"))(get_table);
}

static void push(const char *name) {
    if (!nvtx[9]) start_nvtx();
    ((int (*)(const char *))nvtx[9])(name);
}
static void pop(void) { ((int (*)(void))nvtx[11])(); }
static void *make_ranges(void *unused) {
    for (;;) push("range"), pop();
}
static void last_range(void) { push("last"); }

static void take(const char *step) {
#define ON(name) if (!strcmp(step, name))
    ON("up") upload(0);
    ON("down") must(cuMemcpyDtoH_v2(host, device, sizeof host));  // downloads
    ON("small") for (int i = 0; i < 1000; i++) must(cuMemcpyHtoD_v2(device, host, 64));
    ON("threads") {
        pthread_t threads[4];
        for (int i = 0; i < 4; i++) pthread_create(&threads[i], 0, upload, 0);
        for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
    }
    ON("fork") {
        int status;
        if (!fork()) exit(0);
        must(wait(&status) < 0 || status);
    }
    ON("push") push("<step>");
    ON("pop") pop();
    ON("alarm") atexit(last_range), signal(SIGALRM, exit), ualarm(20000, 0), make_ranges(0);
    ON("forks") {
        pthread_t thread;
        push("first"), pthread_create(&thread, 0, make_ranges, 0);
        for (int status, i = 0; i < 200; i++) {
            if (!fork()) alarm(20), push("child"), _exit(0);
            must(wait(&status) < 0 || status);
        }
        _exit(0);
    }
    ON("pause") puts("paused"), fflush(stdout), getchar();
    ON("close") for (int descriptor = 3; descriptor < 1024; descriptor++) close(descriptor);
    ON("fill") setrlimit(RLIMIT_FSIZE, &(struct rlimit){200, RLIM_INFINITY});
    ON("free") setrlimit(RLIMIT_FSIZE, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
    ON("kill") raise(SIGKILL);
    ON("interrupt") signal(SIGINT, SIG_DFL), raise(SIGINT);
    ON("_exit") _exit(7);
    ON("fail") exit(5);
}

int main(int argc, char **argv) {
    // Steps that come before CUDA has started.
    for (; argc > 1 && !strncmp(argv[1], "early-", 6); argc--, argv++) take(argv[1] + 6);
    must(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    must(cuMemAlloc_v2(&device, sizeof host));
    for (int index = 1; index < argc; index++) take(argv[index]);
    puts("done");
}
