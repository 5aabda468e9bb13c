// Brightens a crop of an image that lies in pageable memory.
//
//   nvcc brighten.cu $(pkg-config --cflags --libs gpuferry) -o brighten

#include <gpuferry.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

__global__ void brighten(float* pixels, size_t count) {
    size_t i = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
    if (i < count) pixels[i] += 1;
}

static void check(gpuferry_status status) {
    if (status == GPUFERRY_SUCCESS) return;
    fprintf(stderr, "%s\n", gpuferry_last_error());
    exit(1);
}

int main() {
    const size_t columns = 8192, rows = 4096, left = 100, width = 6000;
    std::vector<float> image(columns * rows), crop(width * rows);
    for (size_t i = 0; i < image.size(); i++) image[i] = i % 1000;

    float* on_gpu;
    cudaStream_t stream;
    if (cudaMalloc(&on_gpu, crop.size() * sizeof(float)) || cudaStreamCreate(&stream)) {
        fprintf(stderr, "%s\n", cudaGetErrorString(cudaGetLastError()));
        return 1;
    }
    const size_t row_bytes = width * sizeof(float), pitch = columns * sizeof(float);
    check(gpuferry_memcpy_2d(on_gpu, row_bytes, &image[left], pitch, row_bytes, rows, stream));
    brighten<<<(crop.size() + 255) / 256, 256, 0, stream>>>(on_gpu, crop.size());
    check(gpuferry_memcpy(crop.data(), on_gpu, crop.size() * sizeof(float), stream));

    bool is_right = true;
    for (size_t i = 0; i < crop.size(); i++)
        is_right &= crop[i] == image[i / width * columns + left + i % width] + 1;
    puts(is_right ? "PASS" : "FAIL");
    return !is_right;
}
