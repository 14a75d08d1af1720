// A shared library that leans on the dynamic loader, or one of two shims over the driver.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#ifdef INTERPOSE

int cuMemcpyHtoD_v2(unsigned long long to, const void *from, size_t size) {
    puts("shim");
    return ((typeof(&cuMemcpyHtoD_v2))dlsym(RTLD_NEXT, "cuMemcpyHtoD_v2"))(to, from, size);
}

#elif defined HOOK_DLSYM

void *dlsym(void *handle, const char *name) {
    if (!strncmp(name, "cu", 2)) printf("shim saw %s\n", name);
    return ((typeof(&dlsym))dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"))(handle, name);
}

#else

#define JOIN(a, b) a##b
#define NAMED(a, b) JOIN(a, b)

int NAMED(NAME, _finds_itself)(void) { return dlsym(RTLD_DEFAULT, "plugin_finds_itself") != NULL; }

int NAMED(NAME, _looks_past_itself)(void) { return !dlsym(RTLD_NEXT, "linked_looks_past_itself"); }

// A resolver runs during relocation, before any constructor and before busway is relocated.
static char early[3][6] = {"abcde", "abcdd", "ddddd"};
static const char *early_text(int index) { return early[index]; }
static void *resolve(void) {
    static int has_run;
    if (!has_run++) {
        memmove(early[0] + 1, early[0], 4);
        memmove(early[1], early[1] + 1, 4);
        memset(early[2], 'x', 3);
    }
    return early_text;
}
static const char *resolved(int index) __attribute__((ifunc("resolve")));
const char *NAMED(NAME, _early)(int index) { return resolved(index); }

#endif
