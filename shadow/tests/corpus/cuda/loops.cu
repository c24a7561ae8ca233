// Stores inside loops. The compiler unrolls most of these and adds a loop for the remainder.
#include "common.cuh"

KERNEL grid_stride(int *out, int n) {
    for (int i = global_x(); i < n; i += gridDim.x * blockDim.x) out[i] = i;
}

KERNEL grid_stride_wide(double *out, size_t n, size_t stride) {
    size_t step = size_t(gridDim.x) * blockDim.x;
    for (size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; i < n; i += step) out[i * stride] = i;
}

KERNEL grid_stride_2d(int *out, int width, int height, int leading) {
    for (int y = global_y(); y < height; y += gridDim.y * blockDim.y)
        for (int x = global_x(); x < width; x += gridDim.x * blockDim.x) out[y * leading + x] = x - y;
}

KERNEL counted(int *out, int each, int spacing) {
    int *own = out + global_x() * spacing;
    for (int k = 0; k < each; k++) own[k] = k;
}

KERNEL row_per_block(float *out, int columns, i64 leading) {
    for (int x = threadIdx.x; x < columns; x += blockDim.x) out[blockIdx.x * leading + x] = x;
}

KERNEL nested(int *out, int planes, int rows, int plane, int row) {
    for (int z = 0; z < planes; z++)
        for (int y = 0; y < rows; y++) out[z * plane + y * row + global_x()] = y * z;
}

KERNEL countdown(int *out, int n, int leading) {
    for (int k = n - 1; k >= 0; k--) out[k * leading + global_x()] = k;
}

KERNEL pointer_walk(i64 *begin, i64 *end) {
    for (i64 *at = begin + threadIdx.x; at < end; at += blockDim.x) *at = 7;
}

KERNEL vectors_and_tail(int *out, int n) {
    int step = gridDim.x * blockDim.x;
    for (int i = global_x(); i < n / 4; i += step) reinterpret_cast<int4 *>(out)[i] = make_int4(i, i, i, i);
    for (int i = n / 4 * 4 + global_x(); i < n; i += step) out[i] = -1;
}

KERNEL four_per_thread(float *out, const float *in, int n) {
    int first = blockIdx.x * blockDim.x * 4 + threadIdx.x;
#pragma unroll
    for (int k = 0; k < 4; k++) {
        int i = first + k * blockDim.x;
        if (i < n) out[i] = fmaxf(in[i], 0);
    }
}

KERNEL triangle(int *out, int n, int leading) {
    int row = global_x();
    if (row >= n) return;
    for (int column = 0; column <= row; column++) out[row * leading + column] = column;
}

KERNEL doubling(int *out, int n) {
    for (int i = global_x() + 1; i < n; i *= 2) out[i] = i;
}

KERNEL copy_until_zero(unsigned char *out, const unsigned char *in, int limit) {
    int first = global_x() * limit;
    for (int k = 0; k < limit && in[first + k]; k++) out[first + k] = in[first + k];
}

// The store follows the loop, and uses the counter's last value.
KERNEL after_loop(int *out, const unsigned char *in, int limit, int stride) {
    int k = 0;
    while (k < limit && in[threadIdx.x * limit + k] > 8) k++;
    out[k * stride] = k;
}

// The body runs once even when the bound says never.
KERNEL at_least_once(int *out, int n, int stride) {
    int i = threadIdx.x;
#pragma unroll 1
    do {
        out[i * stride] = i;
        i += blockDim.x;
    } while (i < n);
}

KERNEL ping_pong(int *even, int *odd, int rounds) {
    for (int round = 0; round < rounds; round++) {
        even[global_x()] = round;
        int *other = odd;
        odd = even;
        even = other;
    }
}
