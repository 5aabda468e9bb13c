// The CUDA C++ part of unmodified.py. It prints a name and milliseconds on each line.
//
// With `sizes` it runs under `gpuferry exec`, and times each wrapper beside the driver's own function.
// That runs a second time as a control, which shows what chance alone does to the ratio.

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <random>
#include <string>
#include <vector>

static std::mt19937_64 chance;
static const size_t MIB = 1 << 20, SLACK = 4 * MIB, LARGEST = 256 * MIB;

static double now() {
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static double median(std::vector<double> times) {
    std::sort(times.begin() + 1, times.end());
    return times[1 + (times.size() - 1) / 2];
}

static void check(bool is_right) {
    if (!is_right || cudaDeviceSynchronize()) fprintf(stderr, "wrong bytes, or a failed call\n"), exit(1);
}

// The workers go to sleep, so that waking them counts.
template <class Work> static double timed(Work work) {
    for (double since = now(); now() - since < 0.5;) {}
    double start = now();
    work();
    return now() - start;
}

__global__ void add(const float* a, const float* b, float* sum) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    sum[i] = a[i] + b[i];
}

__global__ void count_up(unsigned* count) { ++*count; }

static void vector_add() {
    const size_t count = 1 << 24, bytes = count * sizeof(float);
    std::vector<float> a(count), b(count), sum(count);
    std::vector<double> times;
    float* on_gpu;
    cudaMalloc(&on_gpu, 3 * bytes);
    for (int round = 0; round < 8; round++) {
        for (size_t i = 0; i < count; i++) a[i] = (i + round) % 999, b[i] = i % 31;
        times.push_back(timed([&] {
            cudaMemcpy(on_gpu, a.data(), bytes, cudaMemcpyHostToDevice);
            cudaMemcpy(on_gpu + count, b.data(), bytes, cudaMemcpyHostToDevice);
            add<<<count / 256, 256>>>(on_gpu, on_gpu + count, on_gpu + 2 * count);
            cudaMemcpy(sum.data(), on_gpu + 2 * count, bytes, cudaMemcpyDeviceToHost);
        }));
        size_t wrong = 0;
        for (size_t i = 0; i < count; i++) wrong += sum[i] != a[i] + b[i];
        check(!wrong);
    }
    printf("vector add %f\n", median(times));
}

static void launches() {
    unsigned *count, total;
    std::vector<double> times;
    cudaMalloc(&count, 4), cudaMemset(count, 0, 4);
    for (int round = 0; round < 16; round++)
        times.push_back(timed([&] {
            for (int i = 0; i < 10000; i++) count_up<<<1, 1>>>(count);
            cudaDeviceSynchronize();
        }));
    check(!cudaMemcpy(&total, count, 4, cudaMemcpyDeviceToHost) && total == 160000);
    printf("10,000 launches %f\n", median(times));
}

struct Copies {
    std::vector<char> data = std::vector<char>(LARGEST + SLACK), back = data;
    char* on_gpu;

    Copies() {
        std::generate_n((uint64_t*)data.data(), data.size() / 8, std::ref(chance));
        cudaMalloc(&on_gpu, LARGEST);
    }

    // Another part of the data goes up and comes back. `copy` takes a destination, a source and the way.
    template <class Copy> void trip(size_t width, size_t pitch, size_t rows, Copy copy, std::vector<double> times[2]) {
        const char* source = &data[chance() % (SLACK / 64) * 64];
        times[0].push_back(timed([&] { copy(on_gpu, source, true), cuStreamSynchronize(nullptr); }));
        times[1].push_back(timed([&] { copy(back.data(), on_gpu, false), cuStreamSynchronize(nullptr); }));
        size_t wrong = 0;
        for (size_t row = 0; row < rows; row++) wrong += !!memcmp(&back[row * pitch], source + row * pitch, width);
        check(!wrong);
    }
};

static void rows() {
    const size_t width = 200, pitch = 256, rows = 64 * MIB / width;
    Copies copies;
    std::vector<double> times[2];
    for (int round = 0; round < 4; round++)
        copies.trip(width, pitch, rows, [&](char* to, const char* from, bool is_up) {
            cudaMemcpy2D(to, pitch, from, pitch, width, rows, is_up ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost);
        }, times);
    printf("cudaMemcpy2D up %f\ncudaMemcpy2D down %f\n", median(times[0]), median(times[1]));
}

template <class Function> static Function* drivers_own(Function*, const char* name) {
    auto look_up = (void* (*)(void*, const char*))dlsym(RTLD_DEFAULT, "gpuferry_next_dlsym");
    return (Function*)look_up(dlopen("libcuda.so.1", RTLD_NOW), name);
}

static void sizes() {
    Copies copies;
    decltype(&cuMemcpyHtoD) up[] = {drivers_own(cuMemcpyHtoD, "cuMemcpyHtoD_v2"), cuMemcpyHtoD};
    decltype(&cuMemcpyDtoH) down[] = {drivers_own(cuMemcpyDtoH, "cuMemcpyDtoH_v2"), cuMemcpyDtoH};
    decltype(&cuMemcpy2D) pitched[] = {drivers_own(cuMemcpy2D, "cuMemcpy2D_v2"), cuMemcpy2D};
    auto compare = [&](size_t width, size_t pitch, size_t rows) {
        std::vector<double> times[3][2];
        int order[] = {0, 1, 2};
        for (int round = 0; round < (width * rows > 16 * MIB ? 6 : width * rows > 2 * MIB ? 32 : 152); round++) {
            std::shuffle(order, order + 3, chance);
            for (int side : order)
                copies.trip(width, pitch, rows, [&](char* to, const char* from, bool is_up) {
                    CUDA_MEMCPY2D c = {};
                    c.srcMemoryType = is_up ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
                    c.dstMemoryType = is_up ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
                    c.srcHost = from, c.srcDevice = (size_t)from, c.dstHost = to, c.dstDevice = (size_t)to;
                    c.srcPitch = c.dstPitch = pitch, c.WidthInBytes = width, c.Height = rows;
                    rows > 1 ? pitched[side % 2](&c) : is_up ? up[side % 2]((size_t)to, from, width) : down[side % 2](to, (size_t)from, width);
                }, times[side]);
        }
        for (int way : {0, 1})
            printf("%zu rows of %zu in %zu %s %f %f %f\n", rows, width, pitch, way ? "down" : "up",
                   median(times[0][way]), median(times[1][way]), median(times[2][way]));
    };
    for (size_t kib : {4, 64, 1024, 2048, 4096, 8192, 16384, 65536, 262144}) compare(kib << 10, kib << 10, 1);
    for (size_t bytes : {MIB / 8, MIB, 4 * MIB})
        for (auto [width, pitch] : {std::pair{16, 64}, {200, 256}, {512, 1024}, {4096, 8192}}) compare(width, pitch, bytes / width + 1);
}

int main(int count, char** arguments) {
    std::string part = count > 1 ? arguments[1] : "";
    if (part == "sizes") sizes();
    else if (part == "launches") launches();
    else vector_add(), rows();
}
