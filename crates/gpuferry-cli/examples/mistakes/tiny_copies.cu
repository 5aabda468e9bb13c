// The mistake: a matrix goes to the GPU one short row at a time.

#include <cstdio>
#include <vector>

__global__ void twice(float* values) { values[blockIdx.x * blockDim.x + threadIdx.x] *= 2; }

int main() {
    const size_t rows = 5000, columns = 256, row_bytes = columns * sizeof(float);
    std::vector<std::vector<float>> matrix(rows, std::vector<float>(columns, 1));
    std::vector<float> result(rows * columns);
    float* on_gpu;
    cudaMalloc(&on_gpu, rows * row_bytes);

    for (size_t row = 0; row < rows; row++)
        cudaMemcpy(on_gpu + row * columns, matrix[row].data(), row_bytes, cudaMemcpyHostToDevice);
    twice<<<rows, columns>>>(on_gpu);
    bool is_right = cudaMemcpy(result.data(), on_gpu, rows * row_bytes, cudaMemcpyDeviceToHost) == cudaSuccess;
    for (float value : result) is_right &= value == 2;
    puts(is_right ? "PASS" : "FAIL");
}
