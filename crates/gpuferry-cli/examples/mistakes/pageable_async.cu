// The mistake: the copies are "asynchronous", but their memory is pageable.

#include <cstdio>
#include <vector>

__global__ void twice(float* values) { values[blockIdx.x * size_t{blockDim.x} + threadIdx.x] *= 2; }

int main() {
    const size_t chunks = 8, count = 8 << 20, bytes = count * sizeof(float);
    std::vector<float> values(chunks * count, 1);
    float* on_gpu;
    cudaStream_t streams[chunks];
    cudaMalloc(&on_gpu, chunks * bytes);
    for (auto& stream : streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);

    for (size_t i = 0; i < chunks; i++) {
        cudaMemcpyAsync(on_gpu + i * count, &values[i * count], bytes, cudaMemcpyHostToDevice, streams[i]);
        twice<<<count / 256, 256, 0, streams[i]>>>(on_gpu + i * count);
        cudaMemcpyAsync(&values[i * count], on_gpu + i * count, bytes, cudaMemcpyDeviceToHost, streams[i]);
    }
    bool is_right = cudaDeviceSynchronize() == cudaSuccess;
    for (float value : values) is_right &= value == 2;
    puts(is_right ? "PASS" : "FAIL");
}
