// A runtime-API program. It prints what the runtime answers, and after a line on stdin checks its buffer.
#include <cstdio>
#include <vector>

__global__ void add_index(unsigned *words) { words[blockIdx.x * blockDim.x + threadIdx.x] += blockIdx.x * blockDim.x + threadIdx.x; }

#define SHOW(call) printf("%s: %d\n", #call, int(call))

int main() {
    const unsigned count = 4 << 20;
    unsigned *words, *other;
    cudaPointerAttributes attributes;
    setvbuf(stdout, nullptr, _IOLBF, 0);
    SHOW(cudaMalloc(&other, 6 << 20));
    SHOW(cudaDeviceReset());
    SHOW(cudaMalloc(&words, count * 4));
    SHOW(cudaGetLastError());
    SHOW(cudaMalloc(&other, size_t(1) << 42));
    SHOW(cudaPeekAtLastError());
    SHOW(cudaFree(words + 64));
    SHOW(cudaGetLastError() + 0);
    SHOW(cudaPointerGetAttributes(&attributes, words + 5));
    SHOW(attributes.type);
    SHOW(attributes.device);
    SHOW(attributes.devicePointer == words + 5);
    SHOW(cudaMemset(words, 0, count * 4));
    add_index<<<count / 256, 256>>>(words);
    puts("ready");

    getchar();
    add_index<<<count / 256, 256>>>(words);
    std::vector<unsigned> found(count);
    int error = cudaMemcpy(found.data(), words, count * 4, cudaMemcpyDeviceToHost), wrong = 0;
    for (unsigned i = 0; i < count; i++) wrong += found[i] != 2 * i;
    printf("%d wrong, errors %d %d\n", wrong, error, int(cudaGetLastError()));
}
