// Decompresses a run of chunks. `cargo xtask kernels` compiles this to unpack.ptx, and the test driver runs
// it as C. The format is described in the `busway` crate's packed/block.rs and packed/plane.rs.

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ __launch_bounds__(256, 5)
#define INLINE __device__ __forceinline__
// Runs one phase, which ends in a barrier. Only a PRIVATE array outlasts a phase.
#define EACH_THREAD for (unsigned thread = threadIdx.x, once = 1; once; once = 0, __syncthreads())
#define PRIVATE(name, count) unsigned name[count]
#define OWN(name) name
// Each thread asks for one line of the cache.
#define PREFETCH(start, words) \
    if (32 * threadIdx.x < (words)) asm volatile("prefetch.global.L2 [%0];" ::"l"((start) + 32 * threadIdx.x))
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned long long u64;

// These must match unpack.rs.
enum { THREADS = 256, BLOCK = 32768, STREAM = 128, LONGEST_CODE = 10, CHUNK_BLOCKS = 512, RUN_CHUNKS = 16 };
enum { CONSTANT, RAW, CODED };
enum { LOADS = 8 };
typedef struct {
    const unsigned *packed;
    u8 *to;
    unsigned len, width, rotation, first_block, raw_chunks, offsets[RUN_CHUNKS], packed_words;
} Run;

// Shared memory holds the byte planes of the values, followed by the bitmap.
enum { BITMAP = BLOCK / 4, BITMAP_WORDS = BLOCK / 32, WORDS = BITMAP + BITMAP_WORDS };
typedef struct {
    unsigned words[WORDS + WORDS / 32];
    // The Huffman decoding table, which maps the next bits to a code's symbol and length.
    u16 table[1 << LONGEST_CODE];
    // How many bits of the bitmap are set before each of its words.
    u16 ranks[BITMAP_WORDS];
    u8 counts[THREADS];
    unsigned group_counts[THREADS / 16];
} Shared;

// A padding word follows each stream's words, so that neighbouring threads avoid bank conflicts.
enum { PADDED_STREAM = STREAM / 4 + 1, PADDED_THREADS = THREADS + THREADS / 32 };
INLINE unsigned *word_at(Shared *shared, unsigned word) { return &shared->words[word + word / 32]; }

// The two halves of a prefix sum, with a barrier between them. Only the first `len` counts exist.
INLINE void sum_group(Shared *shared, const u8 *counts, int len, int thread) {
    if (16 * thread + 16 >= len) return;
    unsigned sum = 0;
#pragma unroll
    for (int at = 0; at < 16; at++) sum += counts[16 * thread + at];
    shared->group_counts[thread] = sum;
}

INLINE unsigned count_before(const Shared *shared, const u8 *counts, int thread) {
    unsigned sum = 0;
#pragma unroll
    for (int at = 0; at < 15; at++) {
        if (at < thread / 16) sum += shared->group_counts[at];
        if (at < thread % 16) sum += counts[thread / 16 * 16 + at];
    }
    return sum;
}

INLINE u16 table_entry(const u8 *by_length, unsigned bits) {
    const u8 *symbols = by_length + LONGEST_CODE;
    for (unsigned length = 1; length <= LONGEST_CODE; length++) {
        unsigned count = by_length[length - 1], spare = LONGEST_CODE - length;
        if (bits < count << spare) return symbols[bits >> spare] << 8 | length;
        bits -= count << spare;
        symbols += count;
    }
    return 0;
}

// It decodes a whole stream's length, so it may read past the stream's end, within shared memory.
INLINE void decode_stream(const Shared *shared, const u8 *start, unsigned *words) {
    unsigned skipped = (size_t)start % 4, used = 8 * skipped;
    const unsigned *input = (const unsigned *)(start - skipped);
    unsigned high = __byte_perm(input[0], 0, 0x0123), low = __byte_perm(input[1], 0, 0x0123);
    // A word is loaded before it is needed, so that the next code does not wait for it.
    unsigned next = *(input += 2);
#pragma unroll
    for (unsigned at = 0; at < STREAM / 4; at++) {
        unsigned pairs[2];
#pragma unroll
        for (unsigned pair = 0; pair < 2; pair++) {
            unsigned bits = __funnelshift_l(low, high, used);
            unsigned first = shared->table[bits >> (32 - LONGEST_CODE)];
            unsigned second = shared->table[__funnelshift_l(0, bits, first) >> (32 - LONGEST_CODE)];
            pairs[pair] = __byte_perm(first, second, 0x0051);
            used += (first + second) & 255;
            if (used >= 32) {
                high = low;
                low = __byte_perm(next, 0, 0x0123);
                next = *++input;
                used -= 32;
            }
        }
        words[at] = __byte_perm(pairs[0], pairs[1], 0x5410);
    }
}

// Several loads are under way at once, which hides their latency.
INLINE void load_words(unsigned *to, const unsigned *from, int words, int is_padded) {
    EACH_THREAD for (int start = thread; start < words; start += LOADS * THREADS) {
        unsigned loaded[LOADS], *place = to + start + is_padded * (start >> 5);
#pragma unroll
        for (int turn = 0; turn < LOADS; turn++)
            loaded[turn] = turn * THREADS < words - start ? (from + start)[turn * THREADS] : 0;
#pragma unroll
        for (int turn = 0; turn < LOADS; turn++)
            if (turn * THREADS < words - start) place[turn * (is_padded ? PADDED_THREADS : THREADS)] = loaded[turn];
    }
}

// Each thread's reads are scattered, which only shared memory serves quickly. So the coded bytes go to
// `room` there. If that is where the decoded ones belong, those wait in registers.
INLINE void decode_coded(Shared *shared, const unsigned *plane, unsigned *room, unsigned *to, unsigned len, int is_in_place) {
    unsigned header = *plane, streams = (len + STREAM - 1) / STREAM;
    load_words(room, plane + 1, header >> 16, 0);
    const u8 *by_length = (const u8 *)room, *sizes = by_length + LONGEST_CODE + (header >> 8 & 255) + 1;
    EACH_THREAD {
        sum_group(shared, sizes, streams, thread);
#pragma unroll 1
        for (unsigned bits = thread; bits < 1 << LONGEST_CODE; bits += THREADS)
            shared->table[bits] = table_entry(by_length, bits);
    }
    PRIVATE(decoded, STREAM / 4);
    EACH_THREAD if (thread < streams) {
        const u8 *start = sizes + streams + count_before(shared, sizes, thread);
        decode_stream(shared, start, is_in_place ? OWN(decoded) : to + thread * PADDED_STREAM);
    }
    if (is_in_place) EACH_THREAD if (thread < streams) {
#pragma unroll
        for (int at = 0; at < STREAM / 4; at++) (to + thread * PADDED_STREAM)[at] = OWN(decoded)[at];
    }
}

INLINE const unsigned *next_plane(const unsigned *plane) { return plane + 1 + (*plane >> 16); }

// Decodes `len` bytes into shared memory, starting at word `first`.
INLINE void decode_plane(Shared *shared, const unsigned *plane, unsigned first, unsigned len) {
    unsigned kind = *plane & 255, byte = *plane >> 8 & 255, words = (len + 3) / 4, *to = word_at(shared, first);
    if (kind == CONSTANT) {
        EACH_THREAD for (unsigned at = thread; at < words; at += THREADS)
            *word_at(shared, first + at) = byte * 0x01010101u;
    } else if (kind == RAW) {
        load_words(to, plane + 1, words, 1);
    } else {
        // The coded bytes are fewer than the decoded ones.
        decode_coded(shared, plane, to, to, len, 1);
    }
}

INLINE void rank_bitmap(Shared *shared, unsigned words) {
    const unsigned each = BITMAP_WORDS / THREADS;
    EACH_THREAD {
        unsigned sum = 0;
        for (unsigned at = each * thread; at < each * (thread + 1) && at < words; at++) {
            shared->ranks[at] = sum;
            sum += __popc(*word_at(shared, BITMAP + at));
        }
        shared->counts[thread] = sum;
    }
    EACH_THREAD sum_group(shared, shared->counts, THREADS, thread);
    EACH_THREAD {
        unsigned before = count_before(shared, shared->counts, thread);
        for (unsigned at = each * thread; at < each * (thread + 1) && at < words; at++) shared->ranks[at] += before;
    }
}

INLINE u64 element(Shared *shared, unsigned index, unsigned is_sparse, u64 base, unsigned rotation, unsigned width) {
    if (is_sparse) {
        unsigned present = *word_at(shared, BITMAP + index / 32), bit = 1u << index % 32;
        if (!(present & bit)) return 0;
        index = shared->ranks[index / 32] + __popc(present & (bit - 1));
    }
    u64 value = 0, all = ~0ull >> (64 - 8 * width);
#pragma unroll
    for (unsigned plane = 0; plane < width; plane++)
        value |= (u64)((const u8 *)word_at(shared, plane * (BITMAP / width) + index / 4))[index % 4] << 8 * plane;
    value = (value + base) & all;
    return rotation ? value >> 1 | (value & 1) << (8 * width - 1) : value;
}

// Each thread writes eight bytes at a time. `width` is a constant wherever this is inlined.
INLINE void assemble(Shared *shared, u8 *to, unsigned len, unsigned is_sparse, u64 base, unsigned rotation, unsigned width) {
    EACH_THREAD for (unsigned at = 8 * thread; at < len; at += 8 * THREADS) {
        u64 bytes = 0;
#pragma unroll
        for (unsigned part = 0; part < 8; part += width)
            if (at + part < len) bytes |= element(shared, (at + part) / width, is_sparse, base, rotation, width) << 8 * part;
        if (at + 8 <= len && (size_t)to % 8 == 0)
            *(u64 *)(to + at) = bytes;
        else
            for (unsigned byte = 0; byte < 8 && at + byte < len; byte++) to[at + byte] = bytes >> 8 * byte;
    }
}

// Quantised weights are dense bytes. This adds the base to four at once.
INLINE void assemble_bytes(Shared *shared, u64 *to, unsigned base, unsigned rotation) {
    const unsigned highest = 0x80808080u;
    base = (base & 255) * 0x01010101u;
    EACH_THREAD {
        const unsigned *words = word_at(shared, 2 * thread);
#pragma unroll
        for (int turn = 0; turn < BLOCK / 8 / THREADS; turn++) {
            unsigned halves[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                unsigned word = words[2 * turn * PADDED_THREADS + half];
                // Only an integer has a base, and only a float is rotated.
                halves[half] = rotation ? (word >> 1 & ~highest) | (word << 7 & highest)
                                        : ((word & ~highest) + (base & ~highest)) ^ ((word ^ base) & highest);
            }
            (to + thread)[turn * THREADS] = halves[0] | (u64)halves[1] << 32;
        }
    }
}

// Other weights are dense floats of two bytes. The high plane is in shared memory.
INLINE void assemble_halves(Shared *shared, u64 *to, const unsigned *low_plane, int is_padded) {
    const unsigned highest = 0x80808080u;
    EACH_THREAD {
        unsigned lows[BLOCK / 8 / THREADS];
#pragma unroll
        for (int turn = 0; turn < BLOCK / 8 / THREADS; turn++)
            lows[turn] = (low_plane + thread + is_padded * (thread / 32))[turn * (is_padded ? PADDED_THREADS : THREADS)];
#pragma unroll
        for (int turn = 0; turn < BLOCK / 8 / THREADS; turn++) {
            unsigned low = lows[turn], high = word_at(shared, BITMAP / 2 + thread)[turn * PADDED_THREADS];
            unsigned first = (low >> 1 & ~highest) | (high << 7 & highest);
            unsigned second = (high >> 1 & ~highest) | (low << 7 & highest);
            (to + thread)[turn * THREADS] = __byte_perm(first, second, 0x5140) | (u64)__byte_perm(first, second, 0x7362) << 32;
        }
    }
}

INLINE void copy_block(const u8 *from, u8 *to, unsigned len) {
    unsigned words = (size_t)to % 8 ? 0 : len / 8;
    EACH_THREAD {
#pragma unroll 8
        for (unsigned at = thread; at < words; at += THREADS) ((u64 *)to)[at] = ((const u64 *)from)[at];
        for (unsigned at = 8 * words + thread; at < len; at += THREADS) to[at] = from[at];
    }
}

// Each thread block decompresses one block.
KERNEL void unpack(const Run run) {
    __shared__ Shared shared;
    unsigned number = run.first_block + blockIdx.x, start = number * BLOCK;
    unsigned len = run.len - start < BLOCK ? run.len - start : (unsigned)BLOCK;
    // With any index but a literal one, each thread would copy the parameter to local memory.
#define OFFSET(at) (number / CHUNK_BLOCKS == (at)) * run.offsets[at]
#define OFFSETS(at) OFFSET(at) + OFFSET(at + 1) + OFFSET(at + 2) + OFFSET(at + 3)
    const unsigned *chunk = run.packed + (OFFSETS(0) + OFFSETS(4) + OFFSETS(8) + OFFSETS(12));
    u8 *to = run.to + start;
    if (run.raw_chunks >> number / CHUNK_BLOCKS & 1) {
        copy_block((const u8 *)chunk + number % CHUNK_BLOCKS * BLOCK, to, len);
        return;
    }
    const unsigned *block = chunk + chunk[number % CHUNK_BLOCKS], *plane = block + 3;
    // Each plane's header says where the next is, so without this the loads would follow each other.
    PREFETCH(block, run.packed_words - (unsigned)(block - run.packed));
    unsigned values = block[0] & 0xffff, is_sparse = block[0] >> 16;
    unsigned is_whole = !is_sparse && len == BLOCK && (size_t)to % 8 == 0;
    unsigned has_halves = is_whole && run.width == 2 && run.rotation;
    if (has_halves && (*plane & 255) == RAW && (*next_plane(plane) & 255) == CODED) {
        // This is the usual weight. Its low plane is read where it is, which leaves room for the coded bytes.
        decode_coded(&shared, next_plane(plane), shared.words, word_at(&shared, BITMAP / 2), BLOCK / 2, 0);
        assemble_halves(&shared, (u64 *)to, plane + 1, 0);
        return;
    }
    unsigned elements = len / run.width;
    // The bitmap comes first. One loop decodes it too, since the decoder is long.
#pragma unroll 1
    for (int byte = is_sparse ? -1 : 0; byte < (int)run.width; byte++, plane = next_plane(plane))
        decode_plane(&shared, plane, byte < 0 ? BITMAP : byte * (BITMAP / run.width), byte < 0 ? (elements + 7) / 8 : values);
    if (is_sparse) rank_bitmap(&shared, (elements + 31) / 32);
    u64 base = block[1] | (u64)block[2] << 32;
    if (has_halves) assemble_halves(&shared, (u64 *)to, shared.words, 1);
    else if (is_whole && run.width == 1) assemble_bytes(&shared, (u64 *)to, base, run.rotation);
    else switch (run.width) {
    case 1: assemble(&shared, to, len, is_sparse, base, run.rotation, 1); break;
    case 2: assemble(&shared, to, len, is_sparse, base, run.rotation, 2); break;
    case 4: assemble(&shared, to, len, is_sparse, base, run.rotation, 4); break;
    default: assemble(&shared, to, len, is_sparse, base, run.rotation, 8);
    }
}
