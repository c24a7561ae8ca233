// Threads that work together: reductions, atomics, tiles and stencils.
#include "common.cuh"

constexpr int TILE = 16;

template <class Combine> __device__ float across_warp(float value, Combine combine) {
    for (int distance = 16; distance; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

template <class Combine> __device__ float across_block(float value, float neutral, Combine combine) {
    __shared__ float partial[32];
    value = across_warp(value, combine);
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    return across_warp(threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : neutral, combine);
}

__device__ inline float block_total(float value) {
    return across_block(value, 0, [](float a, float b) { return a + b; });
}

KERNEL tree_sum(int *out, const int *in, int n, int stride) {
    extern __shared__ int sums[];
    sums[threadIdx.x] = global_x() < n ? in[global_x()] : 0;
    for (int half = blockDim.x / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) out[blockIdx.x * stride] = sums[0];
}

KERNEL atomic_total(float *total, const float *in, int n) {
    float sum = across_warp(global_x() < n ? in[global_x()] : 0, [](float a, float b) { return a + b; });
    if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

KERNEL column_counts(unsigned long long *counts, int columns, int stride) {
    int column = global_x();
    if (column < columns) atomicAdd(counts + column * stride, blockIdx.y + 1);
}

KERNEL swap_loop(unsigned *cells, int stride) {
    unsigned *cell = cells + blockIdx.x * stride, seen = *cell, expected;
    do {
        expected = seen;
        seen = atomicCAS(cell, expected, expected * 5 + 1);
    } while (seen != expected);
}

KERNEL histogram(unsigned *bins, const unsigned char *in, int n) {
    if (global_x() < n) atomicAdd(bins + in[global_x()], 1);
}

KERNEL softmax(float *out, const float *in, int columns, i64 leading) {
    in += blockIdx.x * columns;
    out += blockIdx.x * leading;
    float top = -INFINITY, sum = 0;
    for (int x = threadIdx.x; x < columns; x += blockDim.x) top = fmaxf(top, in[x]);
    top = across_block(top, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
    for (int x = threadIdx.x; x < columns; x += blockDim.x) sum += expf(in[x] - top);
    sum = block_total(sum);
    for (int x = threadIdx.x; x < columns; x += blockDim.x) out[x] = expf(in[x] - top) / sum;
}

KERNEL layer_norm(float *out, const float *in, int columns, i64 leading, float2 *moments) {
    in += blockIdx.x * columns;
    float sum = 0, squares = 0;
    for (int x = threadIdx.x; x < columns; x += blockDim.x) sum += in[x];
    float mean = block_total(sum) / columns;
    for (int x = threadIdx.x; x < columns; x += blockDim.x) squares += (in[x] - mean) * (in[x] - mean);
    float scale = rsqrtf(block_total(squares) / columns + 1e-5f);
    if (threadIdx.x == 0) moments[blockIdx.x] = make_float2(mean, scale);
    for (int x = threadIdx.x; x < columns; x += blockDim.x) out[blockIdx.x * leading + x] = (in[x] - mean) * scale;
}

KERNEL transpose_tiled(float *out, const float *in, int rows, int columns, int leading) {
    __shared__ float tile[TILE][TILE + 1];
    int column = blockIdx.x * TILE + threadIdx.x, row = blockIdx.y * TILE + threadIdx.y;
    if (row < rows && column < columns) tile[threadIdx.y][threadIdx.x] = in[row * columns + column];
    __syncthreads();
    row = blockIdx.y * TILE + threadIdx.x;
    column = blockIdx.x * TILE + threadIdx.y;
    if (row < rows && column < columns) out[column * leading + row] = tile[threadIdx.x][threadIdx.y];
}

KERNEL matmul(float *c, const float *a, const float *b, int m, int n, int k, int leading) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float sum = 0;
    for (int first = 0; first < k; first += TILE) {
        left[y][x] = row < m && first + x < k ? a[row * k + first + x] : 0;
        right[y][x] = column < n && first + y < k ? b[(first + y) * n + column] : 0;
        __syncthreads();
        for (int i = 0; i < TILE; i++) sum += left[y][i] * right[i][x];
        __syncthreads();
    }
    if (row < m && column < n) c[row * leading + column] = sum;
}

KERNEL stencil_2d(float *out, const float *in, int width, int height, int leading) {
    int x = global_x(), y = global_y(), i = y * leading + x;
    if (x > 0 && y > 0 && x < width - 1 && y < height - 1)
        out[i] = 0.25f * (in[i - 1] + in[i + 1] + in[i - leading] + in[i + leading]);
}

KERNEL stencil_3d(double *out, const double *in, int nx, int ny, int nz, int plane) {
    int x = global_x() + 1, y = global_y() + 1;
    if (x >= nx - 1 || y >= ny - 1) return;
    for (int z = 1; z < nz - 1; z++) {
        int i = z * plane + y * nx + x;
        out[i] = (in[i - 1] + in[i + 1] + in[i - nx] + in[i + nx] + in[i - plane] + in[i + plane]) / 6;
    }
}
