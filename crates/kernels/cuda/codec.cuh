// The codec for floating-point data. docs/format.md gives the form of a compressed chunk, and the module `codec` of
// crates/chunk is the twin that must give the same bytes.
//
// A block works on one chunk at a time and holds all of it in registers, 32 words in each thread. Every branch around
// a barrier depends only on values that are the same in all threads of the block.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int CHUNK = 64 * 1024;

namespace codec {

constexpr u32 THREADS = 512;
constexpr u32 WORDS = 32;           // of a chunk, in each thread
constexpr u32 PLANE = 4 * THREADS;  // bytes that hold one bit of every word
constexpr u32 GRAIN = 256;          // a compressed chunk's length is a multiple of this
constexpr u32 LONGEST = 60 * 1024;  // and at most this
constexpr u32 HEADER = 20;
constexpr u32 LONGEST_HEAD = 16 * 1024;
constexpr u32 MOST_ESCAPES = LONGEST_HEAD - HEADER;
constexpr u32 ESCAPE = 7;  // the code of an exponent that is in the list; lower ones count from the base
enum : u32 { BF16, FP16, FP32, FORMATS };

struct Task {
    u64 from, to;
    u32 len, result;
};

// What precedes the planes.
union Head {
    struct {
        u64 checksum;
        u32 varying, ones;
        unsigned char format, base;
        unsigned short escapes;
        unsigned char list[MOST_ESCAPES];
    } is;
    u32 words[LONGEST_HEAD / 4];
};
static_assert(sizeof(Head) == LONGEST_HEAD && THREADS * WORDS * 4 == CHUNK, "the layout is the format's");

typedef u32 Words[WORDS];

#define DEVICE static __device__ __forceinline__

// A word has so many exponents of so many bits. The first is in its upper half.
DEVICE u32 fields_of(u32 format) { return format == FP32 ? 1 : 2; }
DEVICE u32 width_of(u32 format) { return format == FP16 ? 5 : 8; }
DEVICE u32 shift_of(u32 format, u32 field) { return 31 - width_of(format) - 16 * field; }
DEVICE u32 mask_of(u32 format) { return (1u << width_of(format)) - 1; }

DEVICE u32 head_len(u32 escapes) { return (HEADER + escapes + GRAIN - 1) / GRAIN * GRAIN; }
DEVICE u32 chunk_len(u32 escapes, u32 varying) { return head_len(escapes) + PLANE * __popc(varying); }

// Combines the values of all threads, and gives each the result.
template <class Combine> DEVICE u64 reduce(u64 value, Combine combine) {
    __shared__ u64 of_warp[THREADS / 32];
#pragma unroll
    for (u32 step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[threadIdx.x % (THREADS / 32)];
#pragma unroll
    for (u32 step = THREADS / 64; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
    return value;
}

// Gives each thread `count` places in a list that has `total` so far, in the order of the threads. Returns its first.
DEVICE u32 take_places(u32 count, u32 &total) {
    __shared__ u32 of_warp[THREADS / 32];
    u32 through = count;
#pragma unroll
    for (u32 step = 1; step < 32; step *= 2) {
        u32 before = __shfl_up_sync(~0u, through, step);
        if (threadIdx.x % 32 >= step) through += before;
    }
    __syncthreads();
    if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = through;
    __syncthreads();
    u32 first = total + through - count;
#pragma unroll
    for (u32 warp = 0; warp < THREADS / 32; warp++) {
        if (warp < threadIdx.x / 32) first += of_warp[warp];
        total += of_warp[warp];
    }
    return first;
}

DEVICE void load(Words &w, const uint4 *chunk) {
#pragma unroll
    for (u32 v = 0; v < WORDS / 4; v++) {
        uint4 q = __ldcg(chunk + v * THREADS + threadIdx.x);
        w[4 * v] = q.x, w[4 * v + 1] = q.y, w[4 * v + 2] = q.z, w[4 * v + 3] = q.w;
    }
}

DEVICE u64 mix(u64 x) {
#pragma unroll
    for (u32 round = 0; round < 2; round++) x *= 0xD6E8FEB86659FD93ull, x ^= x >> 32;
    return x;
}

DEVICE u64 checksum(const Words &w) {
    u64 hash = threadIdx.x + 1;
#pragma unroll
    for (u32 j = 0; j < WORDS; j += 2) hash = mix(hash ^ ((u64)w[j + 1] << 32 | w[j]));
    return reduce(mix(hash), [](u64 a, u64 b) { return a + b; });
}

// Swaps bit b of word j with bit j of word b, for all b and j.
DEVICE void transpose(Words &w) {
#pragma unroll
    for (u32 level = 0; level < 5; level++) {
        const u32 step = 1 << level, low = ~0u / ((1u << step) + 1);
#pragma unroll
        for (u32 j = 0; j < WORDS; j++) {
            if (j & step) continue;
            u32 a = w[j], b = w[j | step];
            w[j] = (a & low) | (b << step & ~low);
            w[j | step] = (a >> step & low) | (b & ~low);
        }
    }
}

// The format and the base that save most bits in a sample, as `saved << 16 | format << 8 | base`; 0 if none saves any.
DEVICE u32 choose(const u32 *chunk) {
    __shared__ u32 counts[FORMATS][256];
    const u32 t = threadIdx.x, word = __ldcg(chunk + 32 * t + t % 32);
    for (u32 i = t; i < FORMATS * 256; i += THREADS) counts[i / 256][i % 256] = 0;
    __syncthreads();
#pragma unroll
    for (u32 format = 0; format < FORMATS; format++)
#pragma unroll
        for (u32 field = 0; field < fields_of(format); field++)
            atomicAdd(&counts[format][word >> shift_of(format, field) & mask_of(format)], 1);
    __syncthreads();
    u32 best = 0;
#pragma unroll
    for (u32 format = 0; format < FORMATS; format++) {
        if (t + ESCAPE > mask_of(format) + 1) continue;
        u32 inside = 0;
#pragma unroll
        for (u32 code = 0; code < ESCAPE; code++) inside += counts[format][t + code];
        // Each exponent gives way to 3 bits, and one outside the window takes a byte besides.
        const u32 all = THREADS * fields_of(format);
        const int saved = all * (width_of(format) - 3) - 8 * (all - inside);
        if (saved > 0) best = max(best, (u32)saved << 16 | format << 8 | t);
    }
    return reduce(best, [](u64 a, u64 b) { return a > b ? a : b; });
}

// Whether a word's field is ESCAPE or more. The field is left in its place: otherwise the compiler keeps all 32 for
// the loop that follows, and runs out of registers.
DEVICE bool is_escape(u32 word, u32 shift, u32 mask) { return (word & mask << shift) >= ESCAPE << shift; }

// Replaces each exponent by its code, and lists those outside the window as far as they fit. Returns their number.
DEVICE u32 encode_exponents(Words &w, u32 format, u32 base, Head &head) {
    u32 escapes = 0;
#pragma unroll 1
    for (u32 field = 0; field < fields_of(format); field++) {
        const u32 shift = shift_of(format, field), mask = mask_of(format);
        // An exponent below the base wraps around to ESCAPE or more, since the window ends within the field.
        u32 count = 0;
#pragma unroll
        for (u32 j = 0; j < WORDS; j++) count += is_escape(w[j] - (base << shift), shift, mask);
        u32 place = take_places(count, escapes);
#pragma unroll
        for (u32 j = 0; j < WORDS; j++) {
            const u32 exponent = w[j] >> shift & mask, code = min(exponent - base, ESCAPE);
            if (code == ESCAPE && place < MOST_ESCAPES) head.is.list[place++] = exponent;
            w[j] ^= (exponent ^ code) << shift;
        }
    }
    return escapes;
}

// Turns planes back into words, and says whether they are those that the head describes. The planes that do not vary
// need not be in `w`. It reads only within `head`, whatever that holds.
DEVICE bool decode(Words &w, const Head &head) {
    const u32 varying = head.is.varying, ones = head.is.ones, format = head.is.format, base = head.is.base;
#pragma unroll
    for (u32 bit = 0; bit < 32; bit++)
        if (!(varying >> bit & 1)) w[bit] = ones >> bit & 1 ? ~0u : 0;
    transpose(w);
    u32 escapes = 0;
#pragma unroll 1
    for (u32 field = 0; field < fields_of(format); field++) {
        const u32 shift = shift_of(format, field), mask = mask_of(format);
        u32 count = 0;
#pragma unroll
        for (u32 j = 0; j < WORDS; j++) count += is_escape(w[j], shift, mask);
        u32 place = take_places(count, escapes);
#pragma unroll
        for (u32 j = 0; j < WORDS; j++) {
            const u32 code = w[j] >> shift & mask;
            const u32 exponent = code >= ESCAPE ? head.is.list[min(place++, MOST_ESCAPES - 1)] : base + code;
            w[j] ^= ((exponent ^ code) & mask) << shift;
        }
    }
    const u64 found = checksum(w);
    return escapes == head.is.escapes && found == head.is.checksum;
}

// The compressed length of a chunk, or CHUNK if it is not worth it. If that is `room`, the chunk is written, and the result
// is CHUNK too unless it comes back exactly.
DEVICE u32 compress(u64 from, u64 to, u32 room) {
    __shared__ Head head;
    const u32 t = threadIdx.x, choice = choose((const u32 *)from);
    if (!choice) return CHUNK;
    const u32 format = choice >> 8 & 255, base = choice & 255;
    Words w;
    load(w, (const uint4 *)from);
    const u64 sum = checksum(w);
    const u32 escapes = encode_exponents(w, format, base, head);

    u32 set = 0, clear = 0;
#pragma unroll
    for (u32 j = 0; j < WORDS; j++) set |= w[j], clear |= ~w[j];
    const u64 seen = reduce((u64)clear << 32 | set, [](u64 a, u64 b) { return a | b; });
    const u32 varying = seen >> 32 & seen, len = chunk_len(escapes, varying);
    if (escapes > MOST_ESCAPES || len > LONGEST) return CHUNK;
    if (len != room) return len;

    if (t == 0) {
        head.is.checksum = sum, head.is.varying = varying, head.is.ones = ~(seen >> 32);
        head.is.format = format, head.is.base = base, head.is.escapes = escapes;
    }
    if (HEADER + escapes + t < head_len(escapes)) head.is.list[escapes + t] = 0;
    __syncthreads();
    transpose(w);
    for (u32 i = t; i < head_len(escapes) / 4; i += THREADS) __stcs((u32 *)to + i, head.words[i]);
    u32 *plane = (u32 *)(to + head_len(escapes)) + t;
#pragma unroll
    for (u32 bit = 0; bit < 32; bit++)
        if (varying >> bit & 1) __stcs(plane, w[bit]), plane += THREADS;

    bool is_exact = decode(w, head);
#pragma unroll
    for (u32 v = 0; v < WORDS / 4; v++) {
        const uint4 q = __ldcs((const uint4 *)from + v * THREADS + t);
        is_exact &= !(w[4 * v] ^ q.x | w[4 * v + 1] ^ q.y | w[4 * v + 2] ^ q.z | w[4 * v + 3] ^ q.w);
    }
    return __syncthreads_and(is_exact) ? len : CHUNK;
}

// Decompresses `len` bytes and returns `len`, or writes nothing and returns 0 if they are damaged.
DEVICE u32 decompress(u64 from, u64 to, u32 len) {
    __shared__ Head head;
    const u32 t = threadIdx.x;
    if (len < GRAIN || len > LONGEST) return 0;
    if (t < GRAIN / 4) head.words[t] = __ldcs((const u32 *)from + t);
    __syncthreads();
    const u32 escapes = head.is.escapes, varying = head.is.varying;
    if (head.is.format >= FORMATS || escapes > MOST_ESCAPES || chunk_len(escapes, varying) != len) return 0;

    Words w = {};
    const u32 *plane = (const u32 *)(from + head_len(escapes)) + t;
#pragma unroll
    for (u32 bit = 0; bit < 32; bit++)
        if (varying >> bit & 1) w[bit] = __ldcs(plane), plane += THREADS;
    for (u32 i = GRAIN / 4 + t; i < head_len(escapes) / 4; i += THREADS) head.words[i] = __ldcs((const u32 *)from + i);
    __syncthreads();
    if (!decode(w, head)) return 0;
#pragma unroll
    for (u32 v = 0; v < WORDS / 4; v++)
        __stcs((uint4 *)to + v * THREADS + t, make_uint4(w[4 * v], w[4 * v + 1], w[4 * v + 2], w[4 * v + 3]));
    return len;
}

// Does this block's share of the tasks. They lie in host memory, so they are read and written back many at a time: a
// lone word would wait for the link, behind the data.
template <class Work> DEVICE void do_tasks(Task *tasks, u64 count, Work work) {
    constexpr u32 TASK_WORDS = sizeof(Task) / 4, MOST = THREADS / TASK_WORDS;
    __shared__ union {
        Task tasks[MOST];
        u32 words[THREADS];
    } held;
    const u32 t = threadIdx.x, end = count * (blockIdx.x + 1) / gridDim.x;
    for (u32 first = count * blockIdx.x / gridDim.x; first < end; first += MOST) {
        const u32 some = min(end - first, MOST);
        if (t < some * TASK_WORDS) held.words[t] = ((const u32 *)(tasks + first))[t];
        __syncthreads();
        for (u32 i = 0; i < some; i++) {
            const u32 result = work(held.tasks[i].from, held.tasks[i].to, held.tasks[i].len);
            if (t == 0) held.tasks[i].result = result;
            __syncthreads();
        }
        if (t < some * TASK_WORDS) ((u32 *)(tasks + first))[t] = held.words[t];
    }
}

}  // namespace codec
