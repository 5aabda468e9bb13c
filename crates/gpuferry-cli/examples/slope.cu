// The difference between the rows after and before each, of an f4 array whose edge is repeated:
//   gpuferry run slope.cu heights.npy -o slopes.npy --halo 1
#include "gpuferry.cuh"

extern "C" __global__ void slope(const float* in, float* out, gpuferry_chunk chunk) {
    const long long i = gpuferry_index(), row_len = chunk.len / chunk.shape[0];
    if (i >= chunk.len) return;
    const unsigned long long row = i / row_len;
    const bool has_before = row + chunk.halo_before > 0;
    const bool has_after = row + 1 < chunk.shape[0] + chunk.halo_after;
    out[i] = in[has_after ? i + row_len : i] - in[has_before ? i - row_len : i];
}
