// The one kernel of the fatbin fixtures. It writes `out[0..n]`.
extern "C" __global__ void scale(float *out, const float *in, float factor, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = factor * in[i];
}
