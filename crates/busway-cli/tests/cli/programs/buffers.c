// Runs the scenarios that its arguments name, and prints a checksum of its buffers.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef unsigned long long Address;
typedef struct {
    size_t x, y;
    int kind;
    void *host;
    Address device;
    void *array;
    size_t pitch;
} Side;
typedef struct {
    Side from, to;
    size_t width, rows;
} Rows;
typedef struct {
    int source_order, hints[4], flags;
} Attributes;
typedef struct {
    unsigned sizes[7];
    void *stream;
} Launch;

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(Address *, size_t);
int cuMemAllocManaged(char **, size_t, unsigned);
int cuMemHostAlloc(char **, size_t, unsigned);
int cuMemHostRegister_v2(void *, size_t, unsigned);
int cuMemcpy(Address, Address, size_t);
int cuMemcpy2D_v2(const Rows *);
int cuMemcpyHtoD_v2(Address, const void *, size_t);
int cuMemcpyDtoH_v2(void *, Address, size_t);
int cuMemcpyHtoDAsync_v2(Address, const void *, size_t, void *);
int cuMemcpyDtoHAsync_v2(void *, Address, size_t, void *);
int cuMemcpyBatchAsync(Address *, Address *, size_t *, size_t, Attributes *, size_t *, size_t, size_t *, void *);
int cuStreamCreate(void **, unsigned);
int cuLaunchHostFunc(void *, void (*)(void *), void *);
int cuStreamWaitValue32_v2(void *, volatile void *, unsigned, unsigned);
int cuStreamBeginCapture_v2(void *, int);
int cuStreamEndCapture(void *, void **);
int cuGraphInstantiateWithFlags(void **, void *, Address);
int cuGraphLaunch(void *, void *);
int cuCtxCreate_v2(void **, unsigned, int);
int cuDevicePrimaryCtxReset_v2(int);
int cuModuleLoadData(void **, const char *);
int cuModuleGetFunction(void **, void *, const char *);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
int cuLaunchKernelEx(Launch *, const char *, void **, void **);

enum { SIZE = 1 << 20, ROUNDS = 20 };
static char pageable[SIZE], *pinned;
static volatile unsigned *flag;
static Address device, other;
static void *context, *stream, *second, *copy;
static char ptx[1 << 20];

#define must(result) ((result) ? printf("line %d failed\n", __LINE__), exit(99) : (void)0)
#define ON(name) if (!strcmp(scene, name))
#define EACH_ROUND for (long round = 1; round <= ROUNDS; round++)

static void stamp(void *round) { pinned[SIZE - 1] = (long)round; }

static void copies(const char *scene) {
    ON("same") EACH_ROUND must(cuMemcpyHtoD_v2(device, pageable, SIZE));  // repeats
    ON("changing") EACH_ROUND pageable[round * 50000]++, must(cuMemcpyHtoD_v2(device, pageable, SIZE));
    ON("tiny") EACH_ROUND must(cuMemcpyHtoD_v2(device, pageable, 4095));
    ON("back") EACH_ROUND {
        pageable[0] = round;
        must(cuMemcpy(device, (Address)pageable, SIZE));
        must(cuMemcpy((Address)pinned, device, SIZE));  // returns
    }
    // The stream writes the buffer before each upload, and again straight after it.
    ON("queued") EACH_ROUND {
        must(cuLaunchHostFunc(stream, stamp, (void *)round));
        must(cuMemcpyHtoDAsync_v2(device, pinned, SIZE, stream));
        must(cuLaunchHostFunc(stream, stamp, 0));
        must(cuMemcpyDtoHAsync_v2(pinned, device, SIZE, stream));
    }
    ON("rows") {
        for (int row = 0; row < 8; row++) memset(pageable + (row + 1) * 9000 + 16, row, 8192);
        for (int row = 0; row < 8; row++) memset(pinned + row * 8192, row, 8192);
        Rows rows = {{16, 1, 1, pageable, .pitch = 9000}, {.kind = 2, .device = device, .pitch = 8192}, 8192, 8};
        must(cuMemcpy2D_v2(&rows) || cuMemcpyHtoD_v2(device, pinned, 8 * 8192));
    }
    ON("batch") {
        Address to[] = {device, (Address)pinned}, from[] = {(Address)pageable, other};
        size_t lens[] = {SIZE, SIZE / 2}, first = 0, failed;
        must(cuMemcpyBatchAsync(to, from, lens, 2, &(Attributes){1}, &first, 1, &failed, stream));
    }
    ON("captured") {
        void *graph, *runnable;
        must(cuStreamBeginCapture_v2(stream, 0) || cuMemcpyHtoDAsync_v2(device, pinned, SIZE, stream));
        must(cuStreamEndCapture(stream, &graph) || cuGraphInstantiateWithFlags(&runnable, graph, 0));
        EACH_ROUND must(cuGraphLaunch(runnable, stream));
    }
    ON("managed") {
        char *managed;
        must(cuMemAllocManaged(&managed, SIZE, 1) || cuMemcpy(device, (Address)managed, SIZE));
    }
    ON("refused") must(!cuMemcpyHtoD_v2(device + SIZE / 2, (void *)(1L << 40), SIZE));
    // Its pages are gone between the copy and its hash, as those of a pinned buffer can be on a GPU.
    ON("unmapped") {
        char *pages = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        void (*unmap_after_next_dma)(void *, size_t) = dlsym(RTLD_DEFAULT, "testDriverUnmapAfterNextDma");
        must(cuMemHostRegister_v2(pages, SIZE, 0) || cuCtxSynchronize());
        unmap_after_next_dma(pages + SIZE / 2, SIZE / 2);
        must(cuMemcpyHtoDAsync_v2(device, pages, SIZE, stream));
    }
    ON("held") {
        must(cuStreamWaitValue32_v2(stream, flag, 1, 0) || cuMemcpyHtoDAsync_v2(device, pinned, SIZE, stream));
        *flag = 1;
    }
}

static void start(void) {
    void *module;
    must(cuCtxSetCurrent(context) || cuStreamCreate(&stream, 1) || cuStreamCreate(&second, 1));
    must(cuMemAlloc_v2(&device, SIZE) || cuMemAlloc_v2(&other, SIZE));
    must(cuMemHostAlloc(&pinned, SIZE, 2) || cuMemHostAlloc((char **)&flag, 4, 2));
    must(cuModuleLoadData(&module, ptx) || cuModuleGetFunction(&copy, module, "copy"));
    memset(pinned, 0, SIZE), *flag = 0;
}

// These two are named as the functions are that nvcc makes for a kernel called `launch`.
static void __device_stub__Z6launchyyy(Address to, Address from, Address words, void *on) {
    must(cuLaunchKernel(copy, 64, 1, 1, 256, 1, 1, 0, on, (void *[]){&to, &from, &words}, 0));
}

static void launch(Address to, Address from, Address bytes, void *on) {
    __device_stub__Z6launchyyy(to, from, bytes / 4, on);
}

static void *launch_many(void *on) {
    must(cuCtxSetCurrent(context));
    for (int index = 0; index < 150; index++) launch(other, device, 4096, on);
    return 0;
}

// Only the test driver has this kernel, which runs until the flag is set.
static void launch_waiting(const char *name) {
    must(cuLaunchKernelEx(&(Launch){.stream = second}, name, (void *[]){&flag}, 0));
}

static void launch_and_release(void) {
    launch(other, device, SIZE, stream);
    *flag = 1;
    must(cuCtxSynchronize());
    *flag = 0;
}

static volatile sig_atomic_t is_stopped;
static void stop(int signal) { is_stopped = signal; }

static void kernels(const char *scene) {
    ON("across") {
        memset(pinned, 3, SIZE);
        EACH_ROUND launch(device, (Address)pinned, SIZE, stream);  // launches
        launch((Address)pinned + SIZE / 2, device, SIZE / 4, stream);
        must(cuCtxSynchronize());
    }
    ON("within") launch(other, device, SIZE, 0);
    ON("threads") {
        pthread_t threads[2];
        for (int index = 0; index < 2; index++) pthread_create(&threads[index], 0, launch_many, index ? stream : second);
        for (int index = 0; index < 2; index++) pthread_join(threads[index], 0);
    }
    ON("graph") {
        void *graph, *runnable;
        must(cuStreamBeginCapture_v2(stream, 0));
        launch(other, device, SIZE, stream), launch(other, device, SIZE, second);
        usleep(600000);
        must(cuStreamEndCapture(stream, &graph) || cuGraphInstantiateWithFlags(&runnable, graph, 0));
        must(cuGraphLaunch(runnable, stream));
    }
    ON("gate") must(cuStreamWaitValue32_v2(second, flag, 1, 0));
    ON("collective") launch_waiting("ncclDevKernel");
    ON("release") launch_and_release();
    ON("spinning") EACH_ROUND launch_waiting("spin"), launch_and_release();
    ON("forever") launch_waiting("ncclDevKernel"), exit(0);
    ON("reset") must(cuDevicePrimaryCtxReset_v2(0) || cuDevicePrimaryCtxRetain(&context, 0)), start();
    ON("context") must(cuCtxCreate_v2(&context, 0, 0)), start();
    ON("next-gpu") must(cuDevicePrimaryCtxRetain(&context, 1)), start();
    ON("later") sleep(2);
    ON("contexts") for (signal(SIGALRM, stop), alarm(2); !is_stopped;) {
        must(cuDevicePrimaryCtxReset_v2(0) || cuDevicePrimaryCtxRetain(&context, 0));
        start(), launch(other, device, 4096, stream), usleep(10000);
    }
}

// busway's kernels are in a file beside the program.
int main(int argc, char **argv) {
    char *path;
    must(asprintf(&path, "%s.ptx", argv[0]) < 0 || !fread(ptx, 1, sizeof ptx, fopen(path, "r")));
    must(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0));
    start();
    for (int index = 1; index < argc; index++) copies(argv[index]), kernels(argv[index]);
    must(cuCtxSynchronize());
    Address sum = 0;
    for (int index = 0; index < SIZE; index++) sum = sum * 31 + pageable[index] + 7 * pinned[index];
    printf("%llx\n", sum);
}
