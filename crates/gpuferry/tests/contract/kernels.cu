// The contract suite's kernels. Their CPU twins are in rig.rs.

using u64 = unsigned long long;

static __device__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Ends when the host sets the flag, or at the time limit.
extern "C" __global__ void stall(const volatile unsigned* flag, u64 limit_ns) {
    const u64 start = nanoseconds();
    while (!(flag && *flag) && nanoseconds() - start < limit_ns) {}
}

// x = x * factor + position, where position counts from `first`.
extern "C" __global__ void affine(unsigned* x, unsigned factor, u64 first, u64 n) {
    const u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < n) x[i] = x[i] * factor + unsigned(first + i);
}

// Writes the launch's shape.
extern "C" __global__ void shape(unsigned* out) {
    const unsigned sizes[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
    if (blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x + threadIdx.y + threadIdx.z == 0)
        for (int i = 0; i < 6; i++) out[i] = sizes[i];
}

extern "C" __global__ void fault() {
    asm volatile("trap;");
}
