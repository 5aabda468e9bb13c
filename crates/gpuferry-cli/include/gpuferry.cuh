// What `gpuferry run` passes to a kernel, after the pointers and before any --arg:
//
//   __global__ void kernel(const In0* in0, ..., Out* out, gpuferry_chunk chunk, scalars...)
//
// The arrays are cut along axis 0. Each pointer is to the chunk's first element, in C order.
// With --halo, an input also has rows before that element, at negative indices, and after its last.
// The grid has one thread along x for each element, rounded up to whole blocks.
#ifndef GPUFERRY_CUH
#define GPUFERRY_CUH

struct gpuferry_chunk {
    unsigned long long len;         // The elements in this chunk.
    unsigned long long offset;      // The elements before it in the whole array.
    unsigned long long row_offset;  // Its first index along axis 0 of the whole array.
    unsigned long long total_rows;  // The whole array's extent along axis 0.
    unsigned long long ndim;
    unsigned long long shape[8];    // This chunk's shape; 1 beyond ndim.
    unsigned long long halo_before; // The rows that inputs have before the chunk: --halo, or fewer
    unsigned long long halo_after;  // at the array's start. Likewise after it.
    unsigned long long reserved[9]; // Zeros, so that new fields leave compiled kernels working.
};

// This thread's element in the chunk. It may be chunk.len or more: then do nothing.
static __device__ inline unsigned long long gpuferry_index() {
    return blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x;
}

#endif
