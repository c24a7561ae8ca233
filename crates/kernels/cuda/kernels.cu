// gpunap's GPU kernels. scripts/build-kernels turns this file into kernels.ptx, which is what ships.
// Each has a CPU twin that must give the same values.

#include "codec.cuh"

constexpr int THREADS = 256;
constexpr int VECTORS = CHUNK / 16 / THREADS;  // 16-byte loads per thread and chunk
constexpr int LANES = 4;                       // independent 64-bit sums in a fingerprint
constexpr int KEY_WORDS = 4 * VECTORS + 2 * (LANES - 1);

// NH with a Toeplitz-shifted key over each chunk whose address is in `chunks`; four sums per chunk go to `out`.
// A thread always sees the same positions of a chunk, so its part of the key stays in registers.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
gpunap_fingerprint(const u64 *chunks, u64 count, const u32 *key, u64 *out) {
    __shared__ u64 partial[THREADS / 32][LANES];
    u32 k[KEY_WORDS];
#pragma unroll
    for (int i = 0; i < KEY_WORDS; i++) k[i] = key[threadIdx.x * 4 * VECTORS + i];

    u64 next = blockIdx.x < count ? chunks[blockIdx.x] : 0;
    for (u64 chunk = blockIdx.x; chunk < count; chunk += gridDim.x) {
        const uint4 *data = (const uint4 *)next + threadIdx.x;
        // The list lies in host memory: ask for the next entry before it is needed.
        if (chunk + gridDim.x < count) next = chunks[chunk + gridDim.x];
        u64 sum[LANES] = {};
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            uint4 m = __ldcs(data + v * THREADS);
#pragma unroll
            for (int lane = 0; lane < LANES; lane++) {
                const int at = 4 * v + 2 * lane;
                sum[lane] += (u64)(m.x + k[at]) * (m.y + k[at + 1]);
                sum[lane] += (u64)(m.z + k[at + 2]) * (m.w + k[at + 3]);
            }
        }
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
#pragma unroll
            for (int step = 16; step; step /= 2) sum[lane] += __shfl_down_sync(~0u, sum[lane], step);
            if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][lane] = sum[lane];
        }
        __syncthreads();
        if (threadIdx.x < LANES) {
            u64 total = 0;
#pragma unroll
            for (int warp = 0; warp < THREADS / 32; warp++) total += partial[warp][threadIdx.x];
            out[chunk * LANES + threadIdx.x] = total;
        }
        __syncthreads();
    }
}

// Copies one chunk for each (source, destination) pair. Either side may be pinned host memory.
extern "C" __global__ void __launch_bounds__(THREADS) gpunap_copy(const u64 *pairs, u64 count) {
    for (u64 pair = blockIdx.x; pair < count; pair += gridDim.x) {
        const uint4 *from = (const uint4 *)pairs[2 * pair] + threadIdx.x;
        uint4 *to = (uint4 *)pairs[2 * pair + 1] + threadIdx.x;
        uint4 held[VECTORS];
#pragma unroll
        for (int v = 0; v < VECTORS; v++) held[v] = __ldcs(from + v * THREADS);
#pragma unroll
        for (int v = 0; v < VECTORS; v++) __stcs(to + v * THREADS, held[v]);
    }
}

// Decompresses each task's `len` bytes at `from` into the chunk at `to`. The result is `len`, or 0 for damage.
extern "C" __global__ void __launch_bounds__(codec::THREADS, 1) gpunap_decompress(codec::Task *tasks, u64 count) {
    codec::do_tasks(tasks, count, [](u64 from, u64 to, u32 len) { return codec::decompress(from, to, len); });
}

static __device__ u64 pattern(u64 seed, u64 word) {
    u64 x = seed + (word + 1) * 0x9E3779B97F4A7C15ull;
    x = (x ^ (x >> 32)) * 0xD6E8FEB86659FD93ull;
    x = (x ^ (x >> 32)) * 0xD6E8FEB86659FD93ull;
    return x ^ (x >> 32);
}

// Four bf16 weights, nearly normal with a deviation of 0.018.
static __device__ u64 weights(u64 seed, u64 word) {
    u64 all = 0;
#pragma unroll
    for (int part = 0; part < 4; part++) {
        u64 x = pattern(seed, 4 * word + part);
        int sum = (x & 0xFFFF) + (x >> 16 & 0xFFFF) + (x >> 32 & 0xFFFF) + (x >> 48);
        all |= (u64)(__float_as_uint((sum - 2 * 0xFFFF) * 0x1p-21f) >> 16) << 16 * part;
    }
    return all;
}

template <u64 Word(u64, u64)> static __device__ void fill(u64 *data, u64 words, const u64 *seeds) {
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < words; i += (u64)gridDim.x * blockDim.x) {
        u64 seed = seeds[i / (CHUNK / 8)];
        if (seed) data[i] = Word(seed, i);
    }
}

template <u64 Word(u64, u64)> static __device__ void verify(const u64 *data, u64 words, const u64 *seeds, u64 *wrong) {
    u64 found = 0;
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < words; i += (u64)gridDim.x * blockDim.x) {
        u64 seed = seeds[i / (CHUNK / 8)];
        found += data[i] != (seed ? Word(seed, i) : 0);
    }
    if (found) atomicAdd(wrong, found);
}

// Writes pseudo-random words. `seeds` has one entry per chunk; a chunk whose seed is 0 is left alone.
extern "C" __global__ void gpunap_fill(u64 *data, u64 words, const u64 *seeds) { fill<pattern>(data, words, seeds); }

// Adds to `wrong` the number of words that differ from what gpunap_fill writes. A seed of 0 expects zeros.
extern "C" __global__ void gpunap_verify(const u64 *data, u64 words, const u64 *seeds, u64 *wrong) {
    verify<pattern>(data, words, seeds, wrong);
}

// The same two for bf16 weights.
extern "C" __global__ void gpunap_fill_bf16(u64 *data, u64 words, const u64 *seeds) {
    fill<weights>(data, words, seeds);
}

extern "C" __global__ void gpunap_verify_bf16(const u64 *data, u64 words, const u64 *seeds, u64 *wrong) {
    verify<weights>(data, words, seeds, wrong);
}

// Does nothing: for timing launches.
extern "C" __global__ void gpunap_nop() {}
