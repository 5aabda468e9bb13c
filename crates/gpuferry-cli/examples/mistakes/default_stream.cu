// The mistake: the memory is pinned and the work is in chunks, but all of it is on the default stream.

#include <algorithm>
#include <cstdio>

__global__ void converge(float* values) {
    float& value = values[blockIdx.x * size_t{blockDim.x} + threadIdx.x];
    for (int step = 0; step < 1500; step++) value = value * 0.5f + 1;
}

int main() {
    const size_t chunks = 32, count = 8 << 20, bytes = count * sizeof(float);
    float *values, *on_gpu;
    if (cudaMallocHost(&values, chunks * bytes) || cudaMalloc(&on_gpu, chunks * bytes)) return 1;
    std::fill_n(values, chunks * count, 1);

    for (size_t i = 0; i < chunks; i++) {
        cudaMemcpyAsync(on_gpu + i * count, values + i * count, bytes, cudaMemcpyHostToDevice);
        converge<<<count / 256, 256>>>(on_gpu + i * count);
        cudaMemcpyAsync(values + i * count, on_gpu + i * count, bytes, cudaMemcpyDeviceToHost);
    }
    bool is_right = cudaDeviceSynchronize() == cudaSuccess;
    puts(is_right && std::count(values, values + chunks * count, 2) == chunks * count ? "PASS" : "FAIL");
}
