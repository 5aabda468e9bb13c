// A driver with one GPU, whose memory is the host's and whose work runs within each call. It is built
// against NVIDIA's cuda.h of CUDA 12.0, so it has that version's entry points and structs.
//
// FAKE_INIT is cuInit's status, FAKE_VERSION the version, and FAKE_PIN_LIMIT the most that may be
// pinned. FAKE_NO_POOLS takes the memory pools away. Of the kernels it knows only `copy`.
// FAKE_CAPABILITY is the compute capability, as 70 for Volta. FAKE_GPUS is the number of GPUs listed;
// number FAKE_BUSY gives no context, and number FAKE_FULL no stream.

#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MEMORY ((size_t)2 << 30)

struct CUstream_st { unsigned flags; int priority; };
struct CUevent_st { double ms; };
struct range { size_t start, size; CUmemorytype type; struct range* next; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct range* ranges;
static size_t held[3]; // By memory type.
static long calls_to_failure;
static char token;
static CUdevice retained;
static __thread int contexts;

// For the tests. The `count`th call from now that needs a context runs out of memory.
void fake_fail_at(long count) { __atomic_store_n(&calls_to_failure, count, __ATOMIC_SEQ_CST); }
long fake_calls_to_failure(void) { return calls_to_failure; }
size_t fake_held(CUmemorytype type) { return held[type]; }

static long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }

#define NEEDS_CONTEXT if (!contexts) { fprintf(stderr, "%s has no context\n", __func__); abort(); }
#define MAY_FAIL NEEDS_CONTEXT if (__atomic_sub_fetch(&calls_to_failure, 1, __ATOMIC_SEQ_CST) == 0) return CUDA_ERROR_OUT_OF_MEMORY;
#define DOES(...) { MAY_FAIL __VA_ARGS__; return CUDA_SUCCESS; }
#define ALWAYS(...) { __VA_ARGS__; return CUDA_SUCCESS; }

static struct range find(size_t start, size_t size) {
    struct range found = {0};
    pthread_mutex_lock(&lock);
    for (struct range* each = ranges; each; each = each->next)
        if (start < each->start + each->size && each->start < start + size) found = *each;
    pthread_mutex_unlock(&lock);
    return found;
}

static void add(size_t start, size_t size, CUmemorytype type) {
    struct range* made = malloc(sizeof *made);
    pthread_mutex_lock(&lock);
    *made = (struct range){start, size, type, ranges};
    ranges = made, held[type] += size;
    pthread_mutex_unlock(&lock);
}

static void forget(size_t start) {
    pthread_mutex_lock(&lock);
    struct range** link = &ranges;
    while ((*link)->start != start) link = &(*link)->next;
    struct range* gone = *link;
    *link = gone->next, held[gone->type] -= gone->size;
    pthread_mutex_unlock(&lock);
    free(gone);
}

static void* on_device(CUdeviceptr start, size_t size) {
    struct range found = find(start, 1);
    if (found.type != CU_MEMORYTYPE_DEVICE || start + size > found.start + found.size) {
        fprintf(stderr, "%zu bytes at %llx are no device memory\n", size, start);
        abort();
    }
    return (void*)start;
}

CUresult cuInit(unsigned flags) { return setting("FAKE_INIT", 0); }
CUresult cuDriverGetVersion(int* version) ALWAYS(*version = setting("FAKE_VERSION", CUDA_VERSION))
CUresult cuGetErrorString(CUresult status, const char** text) ALWAYS(*text = "faked")
// NVRTC 13 asks for one, and crashes if it can't.
CUresult cuGetExportTable(const void** table, const CUuuid* id) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDeviceGetCount(int* count) ALWAYS(*count = setting("FAKE_GPUS", 1))
CUresult cuDeviceGet(CUdevice* device, int ordinal) ALWAYS(*device = ordinal)
CUresult cuDeviceGetName(char* name, int size, CUdevice device) ALWAYS(snprintf(name, size, "Fake GPU"))
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) ALWAYS(snprintf(id, size, "ffff:ff:ff.0"))
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) ALWAYS(*bytes = MEMORY)

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = !getenv("FAKE_NO_POOLS"); break;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: *value = 512; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = setting("FAKE_CAPABILITY", 81) / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = setting("FAKE_CAPABILITY", 81) % 10; break;
    default: *value = 1;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device)
    ALWAYS(if (device == setting("FAKE_BUSY", -1)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
           retained = device, *context = (void*)&token)
CUresult cuDevicePrimaryCtxRelease(CUdevice device) ALWAYS()
CUresult cuCtxGetCurrent(CUcontext* context) ALWAYS(*context = contexts ? (void*)&token : NULL)
CUresult cuCtxPushCurrent(CUcontext context) ALWAYS(contexts++)
CUresult cuCtxPopCurrent(CUcontext* context) ALWAYS(NEEDS_CONTEXT contexts--)
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) ALWAYS()
CUresult cuCtxGetDevice(CUdevice* device) ALWAYS(*device = 0)
CUresult cuCtxSynchronize(void) DOES()
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) DOES(*least = 0, *greatest = -5)

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority)
    DOES(if (retained == setting("FAKE_FULL", -1)) return CUDA_ERROR_OUT_OF_MEMORY;
         *(*stream = malloc(sizeof **stream)) = (struct CUstream_st){flags, priority})
CUresult cuStreamDestroy(CUstream stream) ALWAYS(NEEDS_CONTEXT free(stream))
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) DOES(*context = (void*)&token)
CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) DOES(*flags = stream->flags)
CUresult cuStreamGetPriority(CUstream stream, int* priority) DOES(*priority = stream->priority)
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) DOES(*status = 0)
CUresult cuStreamQuery(CUstream stream) DOES()
CUresult cuStreamSynchronize(CUstream stream) DOES()
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) DOES()
CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback call, void* data, unsigned flags)
    DOES(call(stream, CUDA_SUCCESS, data))

CUresult cuEventCreate(CUevent* event, unsigned flags) DOES(*event = calloc(1, sizeof **event))
CUresult cuEventDestroy(CUevent event) ALWAYS(NEEDS_CONTEXT free(event))
CUresult cuEventRecord(CUevent event, CUstream stream)
    DOES(struct timespec now; clock_gettime(CLOCK_MONOTONIC, &now); event->ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6)
CUresult cuEventQuery(CUevent event) DOES()
CUresult cuEventSynchronize(CUevent event) DOES()
CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) DOES(*ms = end->ms - start->ms)

CUresult cuMemGetInfo(size_t* left, size_t* all) DOES(*left = MEMORY - held[CU_MEMORYTYPE_DEVICE], *all = MEMORY)
CUresult cuMemAlloc(CUdeviceptr* start, size_t size)
    DOES(if (held[CU_MEMORYTYPE_DEVICE] + size > MEMORY || posix_memalign((void**)start, 512, size))
             return CUDA_ERROR_OUT_OF_MEMORY;
         add(*start, size, CU_MEMORYTYPE_DEVICE))
CUresult cuMemFree(CUdeviceptr start) ALWAYS(NEEDS_CONTEXT forget(start); free((void*)start))

#ifndef BEFORE_POOLS
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties)
    DOES(if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED
             || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) abort();
         *pool = (void*)&token)
#endif
CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) DOES()
CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept) DOES()
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* start, size_t size, CUmemoryPool pool, CUstream stream) {
    if (getenv("FAKE_NO_POOLS")) abort();
    return cuMemAlloc(start, size);
}
CUresult cuMemFreeAsync(CUdeviceptr start, CUstream stream) { return cuMemFree(start); }

CUresult cuMemHostRegister(void* start, size_t size, unsigned flags)
    DOES(if (find((size_t)start, size).size) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
         if (held[CU_MEMORYTYPE_HOST] + size > (size_t)setting("FAKE_PIN_LIMIT", -1)) return CUDA_ERROR_OUT_OF_MEMORY;
         add((size_t)start, size, CU_MEMORYTYPE_HOST))
CUresult cuMemHostUnregister(void* start) ALWAYS(NEEDS_CONTEXT forget((size_t)start))

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* wanted, void** values, CUdeviceptr at) {
    NEEDS_CONTEXT
    struct range found = find(at, 1);
    for (unsigned i = 0; i < count; i++) switch (wanted[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned*)values[i] = found.type; break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long*)values[i] = found.start; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int*)values[i] = 0; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr*)values[i] = found.size ? at : 0; break;
        default: abort();
    }
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream)
    DOES(memcpy(on_device(to, size), from, size))
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream)
    DOES(memcpy(to, on_device(from, size), size))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
    DOES(memcpy(on_device(to, size), on_device(from, size), size))

#define ROW(side, row) (c->side##MemoryType == CU_MEMORYTYPE_HOST \
    ? (char*)c->side##Host + (row) * c->side##Pitch \
    : on_device(c->side##Device + (row) * c->side##Pitch, c->WidthInBytes))
#define CHECK_PITCHES if (c->srcPitch < c->WidthInBytes || c->dstPitch < c->WidthInBytes) abort();

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* c, CUstream stream)
    DOES(CHECK_PITCHES for (size_t y = 0; y < c->Height; y++) memcpy(ROW(dst, y), ROW(src, y), c->WidthInBytes))
CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D* c, CUstream stream)
    DOES(CHECK_PITCHES for (size_t z = 0; z < c->Depth; z++) for (size_t y = 0; y < c->Height; y++)
             memcpy(ROW(dst, z * c->dstHeight + y), ROW(src, z * c->srcHeight + y), c->WidthInBytes))

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream)
    DOES(memset(on_device(to, count), value, count))
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream)
    DOES(for (unsigned* words = on_device(to, 4 * count); count--;) words[count] = value)

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options, void** values)
    DOES(*module = (void*)&token)
CUresult cuModuleUnload(CUmodule module) ALWAYS(NEEDS_CONTEXT)
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name)
    DOES(if (strcmp(name, "copy")) return CUDA_ERROR_NOT_FOUND; *function = (void*)&token)
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function)
    DOES(*value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) DOES()
CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void** parameters, void** extra) {
    size_t** words = (size_t**)parameters;
    return cuMemcpyDtoDAsync(*words[1], *words[0], *words[2], stream);
}
