// Straight-line kernels: affine addresses behind bounds guards.
#include <cuda_fp16.h>

#include "common.cuh"

KERNEL fill(int *out, int value) { out[global_x()] = value; }

KERNEL saxpy(int n, float a, const float *x, float *y) {
    int i = global_x();
    if (i < n) y[i] += a * x[i];
}

KERNEL strided(int *out, int n, i64 stride) {
    int i = global_x();
    if (i < n) out[i * stride] = i;
}

KERNEL window(short *out, int low, int high, int stride) {
    int i = global_x();
    if (i >= low && i < high) out[i * stride] = i;
}

KERNEL reverse(double *out, const double *in, int n) {
    int i = global_x();
    if (i < n) out[n - 1 - i] = in[i];
}

KERNEL backwards(int *last, int n, int stride) {
    int i = global_x();
    if (i < n) last[i * stride] = i;
}

KERNEL split_words(unsigned short *low, unsigned short *high, const unsigned *in, unsigned n) {
    unsigned i = global_x();
    if (i >= n) return;
    low[i] = in[i];
    high[i] = in[i] >> 16;
}

KERNEL vector_store(float4 *out, int n, float value) {
    int i = global_x();
    if (i < n) out[i] = make_float4(value, i, -value, 1);
}

KERNEL to_half(__half2 *out, const float2 *in, size_t pairs) {
    size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < pairs) out[i] = __float22half2_rn(in[i]);
}

KERNEL pitched(char *base, size_t pitch, int width, int height) {
    int x = global_x(), y = global_y();
    if (x < width && y < height) reinterpret_cast<float *>(base + y * pitch)[x] = x + y;
}

KERNEL volume(int *out, int nx, int ny, int nz, int row, i64 plane) {
    int x = global_x(), y = global_y(), z = global_z();
    if (x < nx && y < ny && z < nz) out[z * plane + y * row + x] = x ^ y ^ z;
}

KERNEL transpose(float *out, const float *in, int rows, int columns, int leading) {
    int column = global_x(), row = global_y();
    if (row < rows && column < columns) out[column * leading + row] = in[row * columns + column];
}

struct View {
    int rows, columns;
    float *data;
    i64 leading;
};

KERNEL copy_view(View from, View to) {
    int column = global_x(), row = global_y();
    if (row < to.rows && column < to.columns) to.data[row * to.leading + column] = from.data[row * from.leading + column];
}

struct Record {
    int id;
    char payload[1000];
    int checksum;
};

KERNEL record_fields(Record *records, int n) {
    int i = global_x();
    if (i >= n) return;
    records[i].id = i;
    records[i].checksum = ~i;
}

KERNEL diagonal(double *matrix, int n, int leading) {
    int i = global_x();
    if (i < n) matrix[i64(i) * leading + i] = 1;
}

KERNEL last_thread(int *out, int n, int stride) {
    int i = global_x();
    if (i == n - 1) out[i * stride] = n;
}

KERNEL optional_output(int *out, int *spare, int n, int keep) {
    int i = global_x();
    if (i >= n) return;
    out[i] = i;
    if (keep) spare[i] = -i;
}

KERNEL gather(int *out, const int *table, const int *index, int n) {
    int i = global_x();
    if (i < n) out[i] = table[index[i]];
}

KERNEL streaming_store(uint2 *out, int n) {
    int i = global_x();
    asm volatile("{ .reg .pred inside; setp.lt.s32 inside, %1, %2; @inside st.global.cs.v2.u32 [%0], {%1, %2}; }"
                 :: "l"(__cvta_generic_to_global(out + i)), "r"(i), "r"(n) : "memory");
}
