// Keeps each block busy for a time, and then marks it. Its CPU twin is in spin.rs.

using u64 = unsigned long long;

static __device__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

extern "C" __global__ void spin(unsigned* marks, unsigned mark, u64 length_ns) {
    const u64 start = nanoseconds();
    while (nanoseconds() - start < length_ns) {}
    if (threadIdx.x == 0) marks[blockIdx.x] = mark;
}
