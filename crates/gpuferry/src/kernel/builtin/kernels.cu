// The built-in kernels. After a change, run scripts/build-ptx.

using u64 = unsigned long long;

// Calls body(i) for each i below count, whatever the size of the grid.
template <typename Body>
__device__ void for_each(u64 count, Body body) {
    const u64 stride = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += stride) body(i);
}

// Signed integers use the unsigned kernel of their size: wrapping gives the same bits.
#define ADD(name, T)                                                         \
    extern "C" __global__ void name(const T* a, const T* b, T* sum, u64 n) { \
        for_each(n, [=](u64 i) { sum[i] = a[i] + b[i]; });                   \
    }

ADD(add_u8, unsigned char)
ADD(add_u16, unsigned short)
ADD(add_u32, unsigned int)
ADD(add_u64, u64)
ADD(add_f32, float)
ADD(add_f64, double)

extern "C" __global__ void copy(const unsigned char* source, unsigned char* destination, u64 bytes) {
    const bool aligned = (u64(source) | u64(destination)) % sizeof(uint4) == 0;
    const u64 vectors = aligned ? bytes / sizeof(uint4) : 0;
    const u64 rest = vectors * sizeof(uint4);
    for_each(vectors, [=](u64 i) { ((uint4*)destination)[i] = ((const uint4*)source)[i]; });
    for_each(bytes - rest, [=](u64 i) { destination[rest + i] = source[rest + i]; });
}
