// The examples' kernels. Their CPU twins are in mod.rs.

using u64 = unsigned long long;

static __device__ u64 thread_index() {
    return u64(blockIdx.x) * blockDim.x + threadIdx.x;
}

static __device__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

extern "C" __global__ void twice(float* x, u64 n) {
    const u64 i = thread_index();
    if (i < n) x[i] *= 2;
}

// Multiplies each row of `width` elements by the weights.
extern "C" __global__ void weigh(const float* in, float* out, const float* weights, u64 width, u64 n) {
    const u64 i = thread_index();
    if (i < n) out[i] = in[i] * weights[i % width];
}

extern "C" __global__ void pause(u64 length_ns) {
    const u64 start = nanoseconds();
    while (nanoseconds() - start < length_ns) {}
}
