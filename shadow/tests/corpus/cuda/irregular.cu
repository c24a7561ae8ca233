// Addresses that are not affine: wrap-around, division, bit tricks, and indexes or pointers read from memory.
#include "common.cuh"

// With `start` near 2^32 the index wraps, and only then passes the guard.
KERNEL wrap_into_guard(int *out, unsigned start, unsigned n) {
    unsigned i = start + global_x();
    if (i < n) out[i] = i;
}

KERNEL wrap_product(int *out, unsigned a, unsigned b) { out[a * b + global_x()] = 1; }

// The threads before the wrap write 4 GiB above those after it.
KERNEL wrap_unsigned(char *out, unsigned start) { out[start + global_x()] = 2; }

KERNEL wrap_signed(char *middle, unsigned start) { middle[int(start + global_x())] = 3; }

KERNEL wrap_short(int *out, int start) { out[static_cast<unsigned short>(start + global_x())] = 4; }

// The counter passes through 2^32 on its way to the bound.
KERNEL wrap_in_loop(int *out, unsigned from, unsigned to, int stride) {
    for (unsigned i = from; i != to; i++) out[int(i) * stride + int(threadIdx.x)] = i;
}

KERNEL negative_index(int *middle, int shift, int n) {
    int i = global_x() - shift;
    if (i < n) middle[i] = i;
}

// One unsigned comparison does the work of two signed ones.
KERNEL unsigned_guard(int *out, int shift, int n, int stride) {
    int i = global_x() - shift;
    if (unsigned(i) < unsigned(n)) out[i * stride] = i;
}

KERNEL div_mod(int *out, int n, int columns, int leading) {
    int i = global_x();
    if (i < n) out[i / columns * leading + i % columns] = i;
}

KERNEL div_mod_constant(int *out, int n, int plane) {
    int i = global_x();
    if (i < n) out[i % 3 * plane + i / 3] = i;
}

KERNEL signed_remainder(int *middle, int shift, int modulus, int stride) {
    middle[(global_x() - shift) % modulus * stride] = 5;
}

KERNEL ring(int *out, unsigned head, unsigned capacity) { out[(head + global_x()) % capacity] = 6; }

KERNEL swizzle(int *out, int pattern) { out[global_x() ^ pattern] = 7; }

// An `or` whose operands overlap is not a sum.
KERNEL overlapping_or(int *out, int bits) { out[global_x() << 2 | bits] = 8; }

KERNEL bit_reverse(int *out, int bits) { out[__brev(global_x()) >> (32 - bits)] = 9; }

KERNEL clamped(int *out, int shift, int n) { out[min(max(global_x() - shift, 0), n - 1)] = 10; }

KERNEL quadratic(int *out) { out[threadIdx.x * threadIdx.x + blockIdx.x] = 11; }

KERNEL float_index(int *out, float scale) { out[int(global_x() * scale)] = 12; }

KERNEL outside_window(int *out, int low, int high) {
    int i = global_x();
    if (i < low || i >= high) out[i] = 13;
}

KERNEL by_case(int *out, int mode, int far) {
    int i = global_x();
    switch (mode) {
    case 0: out[i] = 1; break;
    case 1: out[far + i] = 2; break;
    case 2: out[2 * i] = 3; break;
    case 3: atomicAdd(out + far, 4); break;
    case 4: out[far - i] = 5; break;
    case 5: atomicExch(out + 3 * i, 6); break;
    }
}

KERNEL scatter(int *out, const int *index, int n) {
    if (global_x() < n) out[index[global_x()]] = 14;
}

KERNEL compact(int *out, unsigned *count, const int *in, int n) {
    int i = global_x();
    if (i < n && in[i] & 1) out[atomicAdd(count, 1)] = i;
}

KERNEL pointer_table(int *const *rows) { rows[blockIdx.x][threadIdx.x] = 15; }

struct Node {
    Node *next;
    int visits;
};

KERNEL chase(Node *node) {
    for (; node; node = node->next) atomicAdd(&node->visits, 1);
}
