// Loops that nvcc unrolls by computing their trip count. Its back ends before and from sm_100 do so differently.
// The PTX beside this file is from nvcc 13.0:
//     for sm in 90 100; do nvcc -arch=sm_$sm -ptx loops.cu -o sm$sm.ptx; done
#define KERNEL(name) extern "C" __global__ void name(float *y, int n, int m, int pitch)
#define FIRST (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL(grid_stride) {
    int step = blockDim.x * gridDim.x;
    for (int i = FIRST; i < n; i += step) y[i * pitch] = 1;
}

KERNEL(grid_stride_64) {
    long step = (long)blockDim.x * gridDim.x;
    for (long i = (long)blockIdx.x * blockDim.x + threadIdx.x; i < n; i += step) y[i * pitch] = 1;
}

KERNEL(argument_step) {
    for (int i = FIRST; i < n; i += m + 1) y[i * pitch] = 1;
}

KERNEL(rows_of_blocks) {
    int step = blockDim.x;
    for (int row = blockIdx.x; row < m; row += gridDim.x)
        for (int i = threadIdx.x; i < n; i += step) y[(row * 1000 + i) * pitch] = 1;
}

KERNEL(tile_of_block) {
    int end = min(n, (int)blockIdx.x * 200 + 200);
    for (int i = blockIdx.x * 200 + threadIdx.x; i < end; i += blockDim.x) y[i * pitch] = 1;
}

KERNEL(count_down) {
    int i = FIRST;
    if (i < n)
        for (int j = m - 1; j >= 0; j--) y[(i * 64 + j) * pitch] = 1;
}
