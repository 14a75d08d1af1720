// Runs the real source of the decompression kernel on the host, one block and one thread at a time.

#include <stddef.h>

static _Thread_local struct { unsigned x; } blockIdx;
static _Thread_local unsigned phase;

#define KERNEL static
#define INLINE static inline
// Threads run in a different order in each phase, so that a missing barrier causes wrong results.
#define EACH_THREAD \
    for (unsigned left = THREADS, step = 2 * phase++ + 1, thread = phase % THREADS; left--; thread = (thread + step) % THREADS)
#define PRIVATE(name, count) unsigned name[THREADS][count]
#define OWN(name) name[thread]
#define PREFETCH(start, words)
#define __shared__
#define __funnelshift_l(low, high, by) ((unsigned)(((unsigned long long)(high) << 32 | (low)) << ((by) & 31) >> 32))
#define __popc __builtin_popcount

static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned order) {
    unsigned long long bytes = low | (unsigned long long)high << 32;
    unsigned word = 0;
    for (unsigned at = 0; at < 4; at++) word |= (unsigned)(bytes >> 8 * (order >> 4 * at & 7) & 255) << 8 * at;
    return word;
}

#include "unpack.cu"

void run_unpack(const Run *run, unsigned blocks) {
    for (blockIdx.x = blocks; blockIdx.x--;) unpack(*run);
}
