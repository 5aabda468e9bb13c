// Copies between any two layouts, and many runs at once. After a change, run scripts/build-ptx.

using u64 = unsigned long long;

// As `Description` in repack.rs. Axis 0 is the fastest, and counts the words of a run.
struct Description {
    u64 source, destination, word_bytes, words, rank;
    struct {
        u64 extent;
        long long source_stride, destination_stride;
    } axes[9];
};

template <typename Word>
__device__ void move_words(const Description& copy) {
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
        *(Word*)destination = *(const Word*)source;
    }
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
