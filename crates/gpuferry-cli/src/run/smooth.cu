// The mean of three neighbours along axis 0. After a change, run scripts/build-ptx.

using u64 = unsigned long long;

// `in` has `in_len` elements of `parts` numbers each, and the output's own begin at `first`. Where
// it has no row before or after, the array ends, and the edge is repeated.
#define SMOOTH(name, T)                                                                         \
    extern "C" __global__ void name(const T* in, float* out, u64 row_len, u64 first, u64 parts, \
                                    u64 in_len, u64 out_len) {                                  \
        const u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x, own = first + i;              \
        if (i >= out_len) return;                                                               \
        const u64 before = own >= row_len ? own - row_len : own;                                \
        const u64 after = own + row_len < in_len ? own + row_len : own;                         \
        out[i] = (double(in[before * parts]) + double(in[own * parts]) +                        \
                  double(in[after * parts])) / 3;                                               \
    }

SMOOTH(smooth_u8, unsigned char)
SMOOTH(smooth_i8, signed char)
SMOOTH(smooth_u16, unsigned short)
SMOOTH(smooth_i16, short)
SMOOTH(smooth_u32, unsigned int)
SMOOTH(smooth_i32, int)
SMOOTH(smooth_u64, u64)
SMOOTH(smooth_i64, long long)
SMOOTH(smooth_f32, float)
SMOOTH(smooth_f64, double)
