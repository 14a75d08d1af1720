// Reports what a program without CUDA can see of the dynamic loader. Its argument is a plugin.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <sys/stat.h>

__attribute__((weak)) int cuInit(unsigned);
int linked_looks_past_itself(void);
const char *linked_early(int);

int main(int argc, char **argv) {
    printf("memmove before constructors: %s %s %s\n", linked_early(0), linked_early(1), linked_early(2));

    int (*finds_itself)(void) = dlsym(dlopen(argv[1], RTLD_NOW | RTLD_LOCAL), "plugin_finds_itself");
    printf("a plugin finds its own symbol: %d\n", finds_itself());
    printf("RTLD_NEXT goes past its caller: %d\n", linked_looks_past_itself());

    int by_default = cuInit || dlsym(RTLD_DEFAULT, "cuMemcpy");
    int by_handle = dlsym(dlopen(NULL, RTLD_NOW), "cuGetProcAddress_v2") != NULL;
    printf("a driver seems loaded: %d %d, with an error: %d\n", by_default, by_handle, dlerror() != NULL);

    struct stat tasks;
    stat("/proc/self/task", &tasks);
    printf("threads: %d, libgcc_s loaded: %d\n", (int)tasks.st_nlink - 2,
           dlopen("libgcc_s.so.1", RTLD_NOW | RTLD_NOLOAD) != NULL);
}
