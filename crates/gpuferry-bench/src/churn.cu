// Takes each element through `steps` steps of a congruential generator, which sets the kernel's
// length. Its CPU twin is in job.rs.

using u64 = unsigned long long;

extern "C" __global__ void churn(const unsigned* in, unsigned* out, u64 n, unsigned steps,
                                 unsigned factor, unsigned addend) {
    const u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= n) return;
    unsigned x = in[i];
    for (unsigned step = 0; step < steps; step++) x = x * factor + addend;
    out[i] = x;
}
