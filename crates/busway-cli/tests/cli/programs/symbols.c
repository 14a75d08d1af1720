// Reports what a program can see of the driver's symbols. The macros choose which part is built.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef HOST_FLAGS
#define HOST_FLAGS 0
#endif

typedef int Upload(unsigned long long, const void *, size_t);

#if defined HELPER

void *look_up(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

#elif defined POINTERS

// As a loader in the style of cuew does, it keeps functions in variables of the same names.
void *look_up(const char *name);
int (*cuInit)(unsigned), (*cuDevicePrimaryCtxRetain)(void **, int), (*cuCtxSetCurrent)(void *);
int (*cuMemAlloc_v2)(unsigned long long *, size_t);
Upload *cuMemcpyHtoD_v2;

int report(void) {
    printf("set at first: %d %d\n", cuInit != NULL, cuMemcpyHtoD_v2 != NULL);
#define FILL(name) name = look_up(#name)
    FILL(cuInit), FILL(cuDevicePrimaryCtxRetain), FILL(cuCtxSetCurrent);
    FILL(cuMemAlloc_v2), FILL(cuMemcpyHtoD_v2);
    printf("the name finds the variable: %d\n", dlsym(RTLD_DEFAULT, "cuMemcpyHtoD_v2") == &cuMemcpyHtoD_v2);
    void *context;
    unsigned long long device;
    return cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
           cuMemAlloc_v2(&device, 8 << 20) || cuMemcpyHtoD_v2(device, calloc(8, 1 << 20), 8 << 20);
}

#elif defined OLD_DRIVER

int cuInit(unsigned flags) { return 100; }
int cuMemcpyHtoD_v2(unsigned long long to, const void *from, size_t size) { return RESULT; }

#elif defined OWN_DEFINITION

int cuMemcpyHtoD_v2(unsigned long long to, const void *from, size_t size) { return 77; }

#elif defined WEAK

__attribute__((weak)) Upload cuMemcpyHtoD_v2, cuMemcpyBatchAsync;

int report(void) {
    printf("weak: %d %d\n", cuMemcpyHtoD_v2 != NULL, cuMemcpyBatchAsync != NULL);
    void *handles[] = {RTLD_DEFAULT, RTLD_NEXT, dlopen(NULL, RTLD_NOW)};
    for (int index = 0; index < 3; index++) {
        int has_copy = dlsym(handles[index], "cuMemcpyHtoD_v2") != NULL, copy_error = dlerror() != NULL;
        int has_batch = dlsym(handles[index], "cuMemcpyBatchAsync") != NULL;
        printf("dlsym: %d %d, errors: %d %d\n", has_copy, has_batch, copy_error, dlerror() != NULL);
    }
    if (cuMemcpyHtoD_v2) printf("result: %d\n", cuMemcpyHtoD_v2(0, 0, 0));
    return 0;
}

#elif defined LAZY

Upload cuMemcpyHtoD_v2;
int report(void) { return printf("result: %d\n", cuMemcpyHtoD_v2(0, 0, 0)) < 0; }

#elif defined ADDRESSES

Upload cuMemcpyHtoD_v2;
static Upload *volatile in_data = cuMemcpyHtoD_v2;

int report(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *found = dlsym(driver, "cuMemcpyHtoD_v2");
    printf("equal: %d %d %d\n", found == cuMemcpyHtoD_v2, found == in_data,
           cuMemcpyHtoD_v2 == dlsym(RTLD_DEFAULT, "cuMemcpyHtoD_v2"));
    Dl_info info;
    dladdr(dlsym(driver, "cuInit"), &info);
    printf("dladdr: %.10s %s\n", basename(info.dli_fname), info.dli_sname);
    return 0;
}

#elif defined RELOAD

// As a program does that tries each driver that it finds.
int main(int argc, char **argv) {
    for (int index = 1; index < argc; index++) {
        void *driver = dlopen(argv[index], RTLD_NOW);
        int started = ((int (*)(unsigned))dlsym(driver, "cuInit"))(0);
        int copied = ((Upload *)dlsym(driver, "cuMemcpyHtoD_v2"))(0, 0, 0);
        dlclose(driver);
        printf("%d %d, still loaded: %d\n", started, copied, dlopen(argv[index], RTLD_NOLOAD | RTLD_NOW) != NULL);
    }
}

#elif defined FORKS

static void *look_up_for_ever(void *handle) {
    for (;;) dlsym(handle, "cuInit");
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, look_up_for_ever, RTLD_DEFAULT);
    pthread_create(&thread, NULL, look_up_for_ever, dlopen("libcuda.so.1", RTLD_NOW));
    for (int status, child = 0; child < 100; child++) {
        if (!fork()) alarm(20), _exit(!dlopen("libm.so.6", RTLD_NOW));
        if (wait(&status) < 0 || status) _exit(1);
    }
    _exit(0);
}

#elif defined HOST

// A second argument is a library to load globally, once the plugin has been loaded.
int main(int argc, char **argv) {
    void *plugin = dlopen(argv[1], RTLD_LAZY | HOST_FLAGS);
    if (argc > 2) dlopen(argv[2], RTLD_NOW | RTLD_GLOBAL);
    return ((int (*)(void))dlsym(plugin, "report"))();
}

#else

int report(void);
int main(void) { return report(); }

#endif
