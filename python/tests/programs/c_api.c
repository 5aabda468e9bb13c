// Uses each call of gpuferry.h, and prints the status and the message of each mistake.

#include "driver.h"

#include <gpuferry.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE ((size_t)16 << 20)
#define SHOW(call) do { int status = call; printf("%d %s\n", status, gpuferry_last_error()); } while (0)

static char *source, *result, *expected, *on_gpu;

// A box goes up packed, and comes down into another place with another pitch.
static void box(size_t width, size_t height, size_t depth, CUstream stream) {
    size_t pitches[] = {width + 56, width + 3}, heights[] = {height + 1, height + 2};
    memset(result, 9, SIZE), memset(expected, 9, SIZE);
    for (size_t z = 0; z < depth; z++) for (size_t y = 0; y < height; y++)
        memcpy(expected + 5 + (z * heights[1] + y) * pitches[1], source + (z * heights[0] + y) * pitches[0], width);
    if (depth == 1) {
        MUST(gpuferry_memcpy_2d(on_gpu, width, source, pitches[0], width, height, stream));
        MUST(gpuferry_memcpy_2d(result + 5, pitches[1], on_gpu, width, width, height, stream));
    } else {
        MUST(gpuferry_memcpy_3d(on_gpu, width, height, source, pitches[0], heights[0], width, height, depth, stream));
        MUST(gpuferry_memcpy_3d(result + 5, pitches[1], heights[1], on_gpu, width, height, width, height, depth, stream));
    }
    MUST(memcmp(result, expected, SIZE));
}

static void fork_after_a_small_copy(void) {
    int ending;
    MUST(gpuferry_memcpy(on_gpu, source, 1, NULL));
    if (!fork()) _exit(gpuferry_memcpy(on_gpu, source, 1, NULL));
    wait(&ending);
    MUST(WEXITSTATUS(ending) != GPUFERRY_ERROR_FORKED);
}

int main(void) {
    source = malloc(SIZE), result = malloc(SIZE), expected = malloc(SIZE);
    for (size_t i = 0; i < SIZE; i++) source[i] = i * 2654435761u >> 13;
    SHOW(gpuferry_memcpy(result, source, 1, NULL));
    if (!by_dlsym("cuInit")) return 0;

    CUcontext context;
    CUstream stream;
    CUgraph graph;
    MUST(CU(cuInit)(0));
    for (int round = 0; round < 3; round++) {
        // The first round ends with a reset that gpuferry is not told of, and the second with a trim.
        if (round < 2) MUST(CU(cuDevicePrimaryCtxReset)(0));
        MUST(CU(cuDevicePrimaryCtxRetain)(&context, 0) || CU(cuCtxSetCurrent)(context));
        MUST(CU(cuMemAlloc)((CUdeviceptr*)&on_gpu, SIZE) || CU(cuStreamCreateWithPriority)(&stream, 0, 0));
        if (round == 0) fork_after_a_small_copy();
        for (size_t bytes = 1; bytes <= SIZE / 2; bytes *= 128 * 16) {
            MUST(gpuferry_memcpy(on_gpu, source + round, bytes, stream));
            MUST(gpuferry_memcpy(on_gpu + SIZE / 2, on_gpu, bytes, NULL));
            MUST(gpuferry_memcpy(result, on_gpu + SIZE / 2, bytes, CU_STREAM_PER_THREAD));
            MUST(memcmp(result, source + round, bytes));
        }
        box(200, 30000, 1, stream), box(3, 5, 1, NULL), box(1000, 100, 70, NULL), box(8, 2, 3, stream);
        if (round == 1) MUST(gpuferry_trim());
    }
    MUST(gpuferry_memcpy(NULL, NULL, 0, NULL));
    SHOW(gpuferry_memcpy(on_gpu, NULL, 8, stream));
    SHOW(gpuferry_memcpy(on_gpu + 1, source, SIZE, stream));
    SHOW(gpuferry_memcpy_2d(on_gpu, 199, source, 256, 200, 9, stream));
    SHOW(gpuferry_memcpy_3d(on_gpu, 8, 3, source, 8, 4, 8, 4, 2, stream));
    SHOW(gpuferry_memcpy_3d(on_gpu, 8, 4, source, 8, 4, 8, 4, (size_t)-1, stream));
    MUST(CU(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    SHOW(gpuferry_memcpy(on_gpu, source, SIZE, stream));
    MUST(CU(cuStreamEndCapture)(stream, &graph));
}
