// Scales a u1 image to f4 and darkens it towards the bottom:
//   gpuferry run shade.cu image.npy -o shaded.npy --out-dtype f4 --arg f4:0.5
#include "gpuferry.cuh"

extern "C" __global__ void shade(const unsigned char* in, float* out, gpuferry_chunk chunk, float gain) {
    const unsigned long long i = gpuferry_index();
    if (i >= chunk.len) return;
    const unsigned long long row = chunk.row_offset + i / (chunk.len / chunk.shape[0]);
    out[i] = in[i] * gain * float(chunk.total_rows - row);
}
