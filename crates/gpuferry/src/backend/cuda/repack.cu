// Copies and converts between any two layouts, and copies many runs at once. After a change, run
// scripts/build-ptx.

using u64 = unsigned long long;

// As `Description` in repack.rs. Axis 0 is the fastest, and counts the words of a run.
struct Description {
    u64 source, destination, word_bytes, words, rank;
    struct {
        u64 extent;
        long long source_stride, destination_stride;
    } axes[9];
};

// Calls `visit` with both addresses of each of this thread's words.
template <typename Visit>
__device__ void for_each_word(const Description& copy, Visit visit) {
    const u64 threads = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (u64 word = u64(blockIdx.x) * blockDim.x + threadIdx.x; word < copy.words; word += threads) {
        u64 rest = word, source = copy.source, destination = copy.destination;
#pragma unroll 1
        for (int axis = 0; axis < copy.rank; axis++) {
            const u64 outer = axis + 1 < copy.rank ? rest / copy.axes[axis].extent : 0;
            const u64 index = rest - outer * copy.axes[axis].extent;
            source += index * copy.axes[axis].source_stride;
            destination += index * copy.axes[axis].destination_stride;
            rest = outer;
        }
        visit(source, destination);
    }
}

template <typename Word>
__device__ void move_words(const Description& copy) {
    for_each_word(copy, [](u64 from, u64 to) { *(Word*)to = *(const Word*)from; });
}

extern "C" __global__ void repack(const Description copy) {
    switch (copy.word_bytes) {
        case 16: return move_words<uint4>(copy);
        case 8: return move_words<u64>(copy);
        case 4: return move_words<unsigned int>(copy);
        case 2: return move_words<unsigned short>(copy);
        default: return move_words<unsigned char>(copy);
    }
}

// As `ElementType` in element.rs.
enum Type { BOOL, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64 };

// As `Format` in repack.rs.
struct Format {
    int type, bytes, is_swapped;
};

__device__ bool is_one_word(u64 address, Format format) {
    return !format.is_swapped && (address & (format.bytes - 1)) == 0;
}

__device__ u64 load(u64 address, Format format) {
    switch (is_one_word(address, format) ? format.bytes : 0) {
        case 8: return *(const u64*)address;
        case 4: return *(const unsigned int*)address;
        case 2: return *(const unsigned short*)address;
        case 1: return *(const unsigned char*)address;
    }
    u64 bits = 0;
#pragma unroll 1
    for (int byte = 0; byte < format.bytes; byte++) {
        const int place = format.is_swapped ? format.bytes - 1 - byte : byte;
        bits |= u64(((const unsigned char*)address)[place]) << 8 * byte;
    }
    return bits;
}

__device__ void store(u64 address, Format format, u64 bits) {
    switch (is_one_word(address, format) ? format.bytes : 0) {
        case 8: *(u64*)address = bits; return;
        case 4: *(unsigned int*)address = bits; return;
        case 2: *(unsigned short*)address = bits; return;
        case 1: *(unsigned char*)address = bits; return;
    }
#pragma unroll 1
    for (int byte = 0; byte < format.bytes; byte++) {
        const int place = format.is_swapped ? format.bytes - 1 - byte : byte;
        ((unsigned char*)address)[place] = bits >> 8 * byte;
    }
}

// A 16-bit float, from a float that was rounded towards zero. Setting that one's last bit if it is
// inexact keeps the two roundings from giving another result than one would.
__device__ u64 narrow(float truncated, bool is_inexact, int to) {
    const unsigned int bits = __float_as_uint(truncated) | is_inexact;
    if (to == BF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(__uint_as_float(bits)));
    return half;
}

__device__ u64 from_integer(u64 bits, Format from, int to) {
    const int unused = 64 - 8 * from.bytes;
    if (from.type >= I8) bits = (long long)(bits << unused) >> unused;
    if (from.type == BOOL || to == BOOL) bits = bits != 0;
    if (to < F16) return bits;
    const bool is_negative = from.type >= I8 && (long long)bits < 0;
    const u64 magnitude = is_negative ? -bits : bits;
    if (to == F64) return u64(is_negative) << 63 | __double_as_longlong(__ull2double_rn(magnitude));
    if (to == F32) return u64(is_negative) << 31 | __float_as_uint(__ull2float_rn(magnitude));
    const float truncated = __ull2float_rz(magnitude);
    return u64(is_negative) << 15 | narrow(truncated, __float2ull_rz(truncated) != magnitude, to);
}

// The GPU's own instructions would drop the sign and the payload, which the host's keep.
__device__ u64 from_nan(u64 bits, Format from, int to) {
    const int exponent_bits = from.type == F16 ? 5 : from.type == F64 ? 11 : 8;
    const u64 sign = bits >> (8 * from.bytes - 1);
    const u64 payload = bits << (64 - 8 * from.bytes + 1 + exponent_bits);
    switch (to) {
        case F64: return sign << 63 | 0x7ff8ull << 48 | payload >> 12;
        case F32: return from.type == BF16 ? bits << 16 : sign << 31 | 0x7fc00000 | payload >> 41;
        case F16: return sign << 15 | 0x7e00 | payload >> 54;
        case BF16: return sign << 15 | 0x7fc0;
        default: return to == BOOL;
    }
}

__device__ u64 from_float(u64 bits, Format from, Format to) {
    float single = __uint_as_float(from.type == BF16 ? bits << 16 : bits);
    if (from.type == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(single) : "h"((unsigned short)bits));
    const double value = from.type == F64 ? __longlong_as_double(bits) : single;
    if (value != value) return from_nan(bits, from, to.type);
    if (to.type == BOOL) return value != 0;
    if (to.type == F64) return __double_as_longlong(value);
    if (to.type == F32) return __float_as_uint(__double2float_rn(value));
    if (to.type >= F16) {
        const float truncated = __double2float_rz(value);
        return narrow(truncated, truncated != value, to.type);
    }
    const u64 most = ~0ull >> (64 - 8 * to.bytes);
    if (to.type < I8) return min(__double2ull_rz(value), most);
    return max(min(__double2ll_rz(value), (long long)(most >> 1)), (long long)~(most >> 1));
}

// Each word is one element. The results are those of host/copy/casts.rs.
extern "C" __global__ void convert(const Description copy, const Format from, const Format to) {
    for_each_word(copy, [=](u64 source, u64 destination) {
        const u64 bits = load(source, from);
        store(destination, to, from.type < F16 ? from_integer(bits, from, to.type) : from_float(bits, from, to));
    });
}

// As `Run` in backend/mod.rs, and `RUNS_PER_LAUNCH` in repack.rs.
struct Run {
    u64 source, destination, bytes;
};
struct Runs {
    Run runs[160];
};

template <typename Word>
__device__ void move_run(const Run run) {
    const u64 threads = u64(gridDim.x) * blockDim.x, words = run.bytes / sizeof(Word);
#pragma unroll 1
    for (u64 word = u64(blockIdx.x) * blockDim.x + threadIdx.x; word < words; word += threads) {
        ((Word*)run.destination)[word] = ((const Word*)run.source)[word];
    }
}

// Each row of the grid takes one run, in the widest words that its numbers allow.
extern "C" __global__ void copy_runs(const Runs table) {
    const Run run = table.runs[blockIdx.y];
    const u64 bits = run.source | run.destination | run.bytes;
    if (bits % 16 == 0) return move_run<uint4>(run);
    if (bits % 4 == 0) return move_run<unsigned int>(run);
    move_run<unsigned char>(run);
}
