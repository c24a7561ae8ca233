// Calls that stay calls, generic addresses, and pointers that pass through other state spaces.
#include "common.cuh"

__device__ __noinline__ void put(int *to, int index, int value) { to[index] = value; }

__device__ __noinline__ i64 locate(int row, int column, int leading) { return i64(row) * leading + column; }

__device__ __noinline__ void put_run(int *to, int count) {
    for (int k = 0; k < count; k++) put(to, k, count);
}

KERNEL call_stores(int *first, int *second, int n, int stride) {
    int i = global_x();
    if (i >= n) return;
    put(first, i * stride, 1);
    put(second, i, 2);
}

KERNEL call_locates(int *out, int leading) { out[locate(blockIdx.x, threadIdx.x, leading)] = 3; }

KERNEL call_in_call(int *out, int each, int spacing) { put_run(out + global_x() * spacing, each); }

KERNEL shared_or_global(int *out, int use_global) {
    __shared__ int scratch[1024];
    int *to = use_global ? out + blockIdx.x * blockDim.x : scratch;
    put(to, threadIdx.x, 4);
}

KERNEL either_buffer(int *even, int *odd, const int *in, int n) {
    int i = global_x();
    if (i < n) (in[i] & 1 ? odd : even)[i] = i;
}

struct Tensors {
    float *data[4];
    i64 sizes[4];
};

KERNEL many_tensors(Tensors tensors) {
    int i = global_x();
    if (i < tensors.sizes[blockIdx.y]) tensors.data[blockIdx.y][i] = i;
}

struct Slice {
    int *data;
    i64 stride;
};

__device__ __noinline__ void put_in(Slice slice, int index) { slice.data[index * slice.stride] = index; }

KERNEL struct_argument(Slice slice, int n) {
    if (global_x() < n) put_in(slice, global_x());
}

__device__ __noinline__ void advance(int **pointer, int by) { *pointer += by; }

// The callee changes the caller's pointer, which lives in local memory.
KERNEL pointer_on_stack(int *out, int by) {
    advance(&out, by);
    out[global_x()] = 5;
}

__device__ __noinline__ void put_after(int *to, int index, int value) { to[index + 20000] = value; }

KERNEL indirect_call(int *out, const int *in) {
    void (*volatile chosen)(int *, int, int) = in[blockIdx.x] & 1 ? put : put_after;
    chosen(out, global_x(), 6);
}

__device__ __noinline__ int mark_subtree(int *out, int node, int nodes, int stride) {
    if (node >= nodes) return 0;
    int below = mark_subtree(out, 2 * node + 1, nodes, stride) + mark_subtree(out, 2 * node + 2, nodes, stride);
    return out[node * stride] = below + 1;
}

KERNEL recursion(int *out, int nodes, int stride) { mark_subtree(out, 0, nodes, stride); }
