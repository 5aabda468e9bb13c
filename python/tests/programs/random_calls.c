// Makes a seeded sequence of copies, wrong ones too, and prints each one's status and the bytes after it.
// The arguments are the seed and the number of copies.

#include "driver.h"

#include <stdint.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define SIZE (6 * MIB)

static uint64_t state;
static size_t below(size_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

static uint64_t hash(const void* memory) {
    uint64_t sum = 0;
    for (size_t i = 0; i < SIZE / 8; i++) sum = (sum << 7 | sum >> 57) * 31 + ((const uint64_t*)memory)[i];
    return sum;
}

static void scramble(void* memory) {
    uint64_t step = below(1 << 30) * 0x9e3779b97f4a7c15u | 1;
    for (size_t i = 0; i < SIZE / 8; i++) ((uint64_t*)memory)[i] = step * (i + 1);
}

// A context, with all that ends with it.
static struct place {
    CUdevice gpu;
    int is_primary;
    CUcontext context;
    CUdeviceptr memory;
    CUstream blocking, non_blocking;
    char *pinned, *half_pinned;
} places[3];
static char* pageable;

static void open_place(struct place* p) {
    if (p->is_primary) MUST(CU(cuDevicePrimaryCtxRetain)(&p->context, p->gpu));
    if (!p->is_primary) {
        create_context(p->gpu);
        MUST(CU(cuCtxPopCurrent)(&p->context));
    }
    MUST(CU(cuCtxSetCurrent)(p->context));
    MUST(CU(cuMemAlloc)(&p->memory, SIZE));
    MUST(CU(cuMemsetD8Async)(p->memory, 7, SIZE, CU_STREAM_LEGACY));
    MUST(CU(cuStreamCreateWithPriority)(&p->blocking, 0, 0));
    MUST(CU(cuStreamCreateWithPriority)(&p->non_blocking, CU_STREAM_NON_BLOCKING, -1));
    MUST(CU(cuMemHostRegister)(p->pinned, SIZE, CU_MEMHOSTREGISTER_PORTABLE));
    MUST(CU(cuMemHostRegister)(p->half_pinned + (p->is_primary ? 0 : SIZE / 2), SIZE / 2, CU_MEMHOSTREGISTER_PORTABLE));
    MUST(CU(cuCtxSynchronize)());
}

static void end_place(struct place* p) {
    unsigned flags;
    int is_active = 0;
    if (!p->is_primary) {
        MUST(CU(cuCtxDestroy)(p->context));
        return;
    }
    if (below(2)) MUST(CU(cuDevicePrimaryCtxReset)(p->gpu));
    MUST(CU(cuDevicePrimaryCtxRelease)(p->gpu));
    MUST(CU(cuDevicePrimaryCtxGetState)(p->gpu, &flags, &is_active));
    printf("active %d\n", is_active);
}

struct side { CUmemorytype type; size_t start, x, y, z, pitch, height; };

// It has room for the extents, and sometimes ends with its memory.
static struct side random_side(CUmemorytype type, size_t start, size_t width, size_t rows, size_t layers) {
    struct side s = {type, start, .pitch = width + below(2) * below(width / 8 + 2), .height = rows + below(2)};
    if (rows > 1) s.x = below(s.pitch - width + 1), s.y = below(s.height - rows + 1), s.z = layers > 8 ? below(2) : 0;
    size_t end = ((s.z + layers - 1) * s.height + s.y + rows - 1) * s.pitch + s.x + width;
    s.start += below(4) ? below(SIZE - end + 1) : SIZE - end;
    return s;
}

#define SIDE(which, s) .which##MemoryType = s.type, .which##Host = (void*)s.start, .which##Device = s.start, \
    .which##XInBytes = s.x, .which##Y = s.y, .which##Pitch = s.pitch
#define CALL(name, ...) (is_async ? EITHER(name##Async, _ptsz)(__VA_ARGS__, stream) : FUNCTION(#name, name, FORM(name, _ptds))(__VA_ARGS__))

static void stall(void* unused) { usleep(3000); }

static void copy_once(struct place* p, struct place* other) {
    static const size_t widths[] = {4, 16, 200, 1000, 4096};
    size_t bytes = below(5) ? 4 * MIB + below(MIB / 4) : below(2) * below(MIB), axes = 1 + below(3);
    size_t width = axes == 1 ? bytes : widths[below(5)], layers = axes == 3 ? 1 + below(20) : 1;
    size_t rows = axes == 1 ? 1 : bytes / width / layers + 2;
    if (width < 200 && axes > 1) rows = rows / 8 + 2;

    int is_up = below(2), is_async = below(2), is_unified = !below(3), fault = below(30);
    char* memory = fault == 0 ? p->pinned : fault == 1 ? p->half_pinned : pageable;
    struct place* owner = fault == 2 ? other : p;
    struct side host = random_side(is_unified ? CU_MEMORYTYPE_UNIFIED : CU_MEMORYTYPE_HOST, (size_t)memory, width, rows, layers);
    struct side device = random_side(is_unified ? CU_MEMORYTYPE_UNIFIED : CU_MEMORYTYPE_DEVICE, owner->memory, width, rows, layers);
    if (fault == 3 && bytes > 2 * MIB && width >= 200) device.start = owner->memory + SIZE / 2;
    if (fault == 4 && axes == 1) host.start = 0;
    if (fault == 5 && axes > 1) (below(2) ? &host : &device)->pitch = width - 1;
    if (fault == 6 && layers > 1) (below(2) ? &host : &device)->height = rows - 1;
    if (fault == 7 && !is_unified && axes == 1) device.start = (size_t)pageable;
    struct side from = is_up ? host : device, to = is_up ? device : host;

    CUstream streams[] = {NULL, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, p->blocking, p->non_blocking};
    CUstream stream = is_async ? streams[below(5)] : NULL, meant = stream ? stream : DEFAULT_STREAM;
    // Earlier work on the copy's stream, or on one that CUDA makes it wait for.
    CUstream earlier = below(2) || meant == p->non_blocking ? meant : meant == CU_STREAM_LEGACY ? p->blocking : CU_STREAM_LEGACY;
    CUstream capturing = fault == 8 ? p->non_blocking : fault == 9 && meant != CU_STREAM_LEGACY ? p->blocking : NULL;
    scramble(memory);
    if (capturing) {
        MUST(CU(cuStreamBeginCapture)(capturing, CU_STREAM_CAPTURE_MODE_GLOBAL));
    } else if (below(2)) {
        MUST(CU(cuLaunchHostFunc)(earlier, stall, NULL));
        MUST(CU(cuMemsetD16Async)(p->memory + below(MIB) * 2, below(65536), MIB, earlier));
    }
    if (fault == 10 && !stream) MUST(CU(cuCtxSetCurrent)(NULL));

    CUDA_MEMCPY2D copy_2d = {SIDE(src, from), SIDE(dst, to), .WidthInBytes = width, .Height = rows};
    CUDA_MEMCPY3D copy_3d = {SIDE(src, from), SIDE(dst, to), .srcZ = from.z, .dstZ = to.z, .srcHeight = from.height,
                             .dstHeight = to.height, .WidthInBytes = width, .Height = rows, .Depth = layers};
    CUresult status = axes == 3 ? CALL(cuMemcpy3D, &copy_3d)
        : axes == 2 && !is_async && below(2) ? EITHER(cuMemcpy2DUnaligned, _ptds)(&copy_2d)
        : axes == 2 ? CALL(cuMemcpy2D, &copy_2d)
        : is_unified ? CALL(cuMemcpy, to.start, from.start, bytes)
        : is_up ? CALL(cuMemcpyHtoD, to.start, (void*)from.start, bytes)
        : CALL(cuMemcpyDtoH, (void*)to.start, from.start, bytes);

    MUST(CU(cuCtxSetCurrent)(p->context));
    CUgraph graph = NULL;
    CUresult captured = capturing ? CU(cuStreamEndCapture)(capturing, &graph) : 0;
    if (graph) MUST(CU(cuGraphDestroy)(graph));
    if (is_async) MUST(CU(cuStreamSynchronize)(meant));
    // A blocking call has finished with the host's memory.
    uint64_t on_host = hash(memory);
    scramble(memory);
    MUST(CU(cuCtxSynchronize)());
    MUST(CU(cuMemcpyDtoH)(p->pinned, owner->memory, SIZE));
    printf("%s %zux%zux%zu async %d unified %d fault %d: %d %d %016lx %016lx\n", is_up ? "up" : "down", width, rows, layers,
           is_async, is_unified, fault, status, captured, on_host, hash(p->pinned));
}

int main(int count, char** arguments) {
    int gpus;
    state = atol(arguments[1]), pageable = malloc(SIZE);
    printf("before cuInit: %d\n", EITHER(cuMemcpyHtoD, _ptds)(SIZE, pageable, SIZE));
    MUST(CU(cuInit)(0));
    MUST(CU(cuDeviceGetCount)(&gpus));
    int used = gpus > 1 ? 3 : 2;
    for (int i = 0; i < used; i++) {
        places[i] = (struct place){i / 2, i != 1, .pinned = aligned_alloc(4096, SIZE), .half_pinned = aligned_alloc(4096, SIZE)};
        open_place(&places[i]);
    }
    for (int left = atoi(arguments[2]); left--;) {
        size_t at = below(used);
        if (!below(40)) end_place(&places[at]), open_place(&places[at]);
        MUST(CU(cuCtxSetCurrent)(places[at].context));
        copy_once(&places[at], &places[(at + 1) % used]);
    }
    end_place(&places[0]);
}
