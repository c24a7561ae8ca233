// The kernels of stencil.py, on cubes of doubles. scripts/build-kernels turns this file into stencil.ptx.

typedef unsigned long long u64;

static __device__ u64 scramble(u64 x) {
    x = (x ^ (x >> 32)) * 0xD6E8FEB86659FD93ull;
    x = (x ^ (x >> 32)) * 0xD6E8FEB86659FD93ull;
    return x ^ (x >> 32);
}

// Gives each cell a temperature from 0 to 1 that depends only on its place.
extern "C" __global__ void stencil_seed(double *cube, u64 cells) {
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < cells; i += (u64)gridDim.x * blockDim.x)
        cube[i] = (double)(scramble(i + 1) >> 11) * 0x1p-53;
}

// One Jacobi sweep of the heat equation, with a thread for each inner cell. The faces stay as they are.
extern "C" __global__ void stencil_sweep(double *__restrict__ next, const double *__restrict__ cube, int side) {
    int x = blockIdx.x * blockDim.x + threadIdx.x + 1;
    int y = blockIdx.y * blockDim.y + threadIdx.y + 1;
    int z = blockIdx.z * blockDim.z + threadIdx.z + 1;
    if (x >= side - 1 || y >= side - 1 || z >= side - 1) return;
    long long row = side, plane = row * side, i = z * plane + y * row + x;
    double around = cube[i - 1] + cube[i + 1] + cube[i - row] + cube[i + row] + cube[i - plane] + cube[i + plane];
    next[i] = (cube[i] + around) * (1.0 / 7);
}

// Adds a hash of each cell's bits and place to `sum`. Integer addition gives the same total in any order.
extern "C" __global__ void stencil_checksum(u64 *sum, const u64 *cube, u64 cells) {
    u64 own = 0;
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < cells; i += (u64)gridDim.x * blockDim.x)
        own += scramble(cube[i] + i);
    atomicAdd(sum, own);
}
