// A driver whose GPUs' memory is the host's. It is built against NVIDIA's cuda.h of CUDA 12.0, so it has
// that version's entry points and structs. Work runs within each call, but for that of cuMemsetD16Async,
// which is held until something has to come after it. Misusing a context or a handle aborts.
//
// FAKE_INIT is cuInit's status, FAKE_VERSION the version, and FAKE_PIN_LIMIT the most that may be
// pinned. FAKE_NO_POOLS takes the memory pools away. Of the kernels it knows only `copy`.
// FAKE_CAPABILITY is the compute capability, as 70 for Volta. FAKE_GPUS is the number of GPUs listed;
// number FAKE_BUSY gives no context, and number FAKE_FULL no stream. cuCtxDestroy takes FAKE_DESTROY_US.

#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MEMORY ((size_t)2 << 30)

// The id is 0 once it has ended, and handles are never freed, so that a stale one is noticed.
struct CUctx_st { CUdevice device; unsigned long long id; int references, is_green; };
struct owner { CUcontext context; unsigned long long id; };
struct CUstream_st { struct owner owner; unsigned flags; int priority, is_capturing; };
struct CUevent_st { struct owner owner; double ms; };
struct range { size_t start, size; CUmemorytype type; CUcontext context; int is_managed; struct range* next; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct range* ranges;
static size_t held[3]; // By memory type.
static long calls_to_failure;
static char token;
static int is_started, is_forked, blocking_captures;
static struct CUctx_st primary[8];
static unsigned long long last_id;
static struct { CUstream stream; unsigned short* to; unsigned short value; size_t count; } pending;
static __thread CUcontext contexts[16];
static __thread int depth;
#define CURRENT (contexts[depth])

// For the tests. The `count`th call from now that needs a context runs out of memory.
void fake_fail_at(long count) { __atomic_store_n(&calls_to_failure, count, __ATOMIC_SEQ_CST); }
long fake_calls_to_failure(void) { return calls_to_failure; }
int fake_signal_in_query;
size_t fake_held(CUmemorytype type) { return held[type]; }

static long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }

#define MISUSE(what) { fprintf(stderr, "%s has %s\n", __func__, what); abort(); }
#define NEEDS_START if (!is_started || is_forked) return CUDA_ERROR_NOT_INITIALIZED;
#define NEEDS_CONTEXT NEEDS_START if (!CURRENT || !CURRENT->id) MISUSE("no context")
#define IS_MADE(stream) ((size_t)(stream) > 2)
#define NEEDS_OWN(handle) if ((handle)->owner.context != CURRENT || (handle)->owner.id != CURRENT->id) MISUSE("another context's handle")
#define OWNER {CURRENT, CURRENT->id}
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

static struct range* add(size_t start, size_t size, CUmemorytype type) {
    struct range* made = malloc(sizeof *made);
    pthread_mutex_lock(&lock);
    *made = (struct range){start, size, type, CURRENT, 0, ranges};
    ranges = made, held[type] += size;
    pthread_mutex_unlock(&lock);
    return made;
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

static int is_within(size_t start, size_t size, struct range range) { return start + size <= range.start + range.size; }

static void* on_device(CUdeviceptr start, size_t size) {
    struct range found = find(start, 1);
    if (found.type != CU_MEMORYTYPE_DEVICE || !is_within(start, size, found)) MISUSE("no device memory")
    return (void*)start;
}

static int is_blocking(CUstream stream) { return !IS_MADE(stream) || !(stream->flags & CU_STREAM_NON_BLOCKING); }

// As in NVIDIA's driver, only real work makes a blocking stream wait for the legacy one.
static void finish_before(CUstream stream, int is_work) {
    CUstream legacy = CU_STREAM_LEGACY, its = pending.stream;
    if (!its) return;
    stream = stream ? stream : legacy;
    if (its != stream && !(stream == legacy && is_blocking(its)) && !(is_work && its == legacy && is_blocking(stream))) return;
    while (pending.count) pending.to[--pending.count] = pending.value;
    pending.stream = NULL;
}

static void end_context(CUcontext context) {
    finish_before(pending.stream, 1);
    context->id = 0;
    for (struct range *each = ranges, *next; each; each = next) {
        next = each->next;
        if (each->context == context) forget(each->start);
    }
}

static void in_child(void) { is_forked = 1; }

CUresult cuInit(unsigned flags) {
    if (setting("FAKE_INIT", 0)) return setting("FAKE_INIT", 0);
    if (!is_started) is_started = 1, pthread_atfork(NULL, NULL, in_child);
    return is_forked ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}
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

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    if (device == setting("FAKE_BUSY", -1)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    *context = &primary[device], (*context)->device = device, (*context)->references++;
    if (!(*context)->id) (*context)->id = ++last_id;
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) ALWAYS(if (!--primary[device].references) end_context(&primary[device]))
CUresult cuDevicePrimaryCtxReset(CUdevice device) ALWAYS(end_context(&primary[device]))
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) ALWAYS(*flags = 0, *is_active = !!primary[device].id)
CUresult cuCtxCreate(CUcontext* context, unsigned flags, CUdevice device)
    ALWAYS(*(contexts[++depth] = *context = malloc(sizeof **context)) = (struct CUctx_st){device, ++last_id})
CUresult cuCtxDestroy(CUcontext context)
    ALWAYS(end_context(context), context->device = -1, usleep(setting("FAKE_DESTROY_US", 0)); if (CURRENT == context) CURRENT = NULL, depth -= depth > 0)
// These are from CUDA 12.4. Here a green context is its own CUcontext.
CUresult cuGreenCtxCreate(CUcontext* green, void* resources, CUdevice device, unsigned flags)
    ALWAYS(*(*green = malloc(sizeof **green)) = (struct CUctx_st){device, ++last_id, .is_green = 1})
CUresult cuGreenCtxDestroy(CUcontext green) ALWAYS(end_context(green), green->device = -1)
CUresult cuStreamGetGreenCtx(CUstream stream, CUcontext* green) ALWAYS(*green = CURRENT && CURRENT->is_green ? CURRENT : NULL)
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
    NEEDS_START
    if (context->device < 0) MISUSE("a destroyed context")
    return (*id = context->id) ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}
CUresult cuCtxGetCurrent(CUcontext* context) ALWAYS(NEEDS_START *context = CURRENT)
CUresult cuCtxSetCurrent(CUcontext context) ALWAYS(CURRENT = context)
CUresult cuCtxPushCurrent(CUcontext context) ALWAYS(contexts[++depth] = context)
CUresult cuCtxPopCurrent(CUcontext* context) ALWAYS(if (!depth) MISUSE("no context") *context = contexts[depth--])
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) ALWAYS()
CUresult cuCtxGetDevice(CUdevice* device) ALWAYS(NEEDS_CONTEXT *device = CURRENT->device)
CUresult cuCtxSynchronize(void) DOES(finish_before(pending.stream, 1))
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) DOES(*least = 0, *greatest = -5)

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority)
    DOES(if (CURRENT->device == setting("FAKE_FULL", -1)) return CUDA_ERROR_OUT_OF_MEMORY;
         *(*stream = malloc(sizeof **stream)) = (struct CUstream_st){OWNER, flags, priority})
CUresult cuStreamCreate(CUstream* stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }
CUresult cuStreamDestroy(CUstream stream) ALWAYS(NEEDS_CONTEXT NEEDS_OWN(stream) stream->owner.id = 0)
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) DOES(*context = stream->owner.context)
CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) DOES(*flags = stream->flags)
CUresult cuStreamGetPriority(CUstream stream, int* priority) DOES(*priority = stream->priority)
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) DOES(stream->is_capturing = 1, blocking_captures += is_blocking(stream))
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) DOES(stream->is_capturing = 0, blocking_captures -= is_blocking(stream), *graph = (void*)&token)
CUresult cuGraphDestroy(CUgraph graph) DOES()
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status)
    DOES(if (stream <= CU_STREAM_LEGACY && blocking_captures) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
         *status = IS_MADE(stream) && stream->is_capturing)
#define NOT_CAPTURING if (IS_MADE(stream)) { NEEDS_OWN(stream) if (stream->is_capturing) MISUSE("a capturing stream") }
CUresult cuStreamQuery(CUstream stream) DOES(NOT_CAPTURING if (stream && pending.stream == stream) return CUDA_ERROR_NOT_READY)
CUresult cuStreamSynchronize(CUstream stream) DOES(NOT_CAPTURING finish_before(stream, 0))
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn call, void* data) DOES(call(data))
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) DOES()
CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback call, void* data, unsigned flags)
    DOES(call(stream, CUDA_SUCCESS, data))

CUresult cuEventCreate(CUevent* event, unsigned flags) DOES(*(*event = malloc(sizeof **event)) = (struct CUevent_st){OWNER})
CUresult cuEventDestroy(CUevent event) ALWAYS(NEEDS_CONTEXT NEEDS_OWN(event) event->owner.id = 0)
CUresult cuEventRecord(CUevent event, CUstream stream)
    DOES(NEEDS_OWN(event) NOT_CAPTURING finish_before(stream, 0);
         struct timespec now; clock_gettime(CLOCK_MONOTONIC, &now); event->ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6)
CUresult cuEventQuery(CUevent event) DOES(NEEDS_OWN(event) if (fake_signal_in_query) raise(fake_signal_in_query))
CUresult cuEventSynchronize(CUevent event) DOES()
CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) DOES(*ms = end->ms - start->ms)

CUresult cuMemGetInfo(size_t* left, size_t* all) DOES(*left = MEMORY - held[CU_MEMORYTYPE_DEVICE], *all = MEMORY)
CUresult cuMemAlloc(CUdeviceptr* start, size_t size)
    DOES(if (held[CU_MEMORYTYPE_DEVICE] + size > MEMORY || posix_memalign((void**)start, 512, size))
             return CUDA_ERROR_OUT_OF_MEMORY;
         add(*start, size, CU_MEMORYTYPE_DEVICE))
CUresult cuMemAllocManaged(CUdeviceptr* start, size_t size, unsigned flags)
    DOES(*start = (size_t)calloc(size, 1); add(*start, size, CU_MEMORYTYPE_DEVICE)->is_managed = 1)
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
    NEEDS_START
    struct range found = find(at, 1);
    for (unsigned i = 0; i < count; i++) switch (wanted[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned*)values[i] = found.type; break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long*)values[i] = found.start; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int*)values[i] = found.size ? found.context->device : -2; break;
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext*)values[i] = found.context; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned*)values[i] = found.is_managed; break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr*)values[i] = found.start; break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t*)values[i] = found.size; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr*)values[i] = found.size ? at : 0; break;
        default: abort();
    }
    return CUDA_SUCCESS;
}

struct side { CUmemorytype type; size_t start, x, y, z, pitch, height; };

// The first byte of a side, or null if the driver would refuse it.
static char* checked(struct side s, size_t width, size_t rows, size_t layers) {
    if (!s.start || s.pitch < s.x + width || (s.height < s.y + rows && (layers > 1 || s.z))) return NULL;
    size_t first = s.start + (s.z * s.height + s.y) * s.pitch + s.x;
    struct range found = find(first, 1);
    if (!found.size) return s.type == CU_MEMORYTYPE_DEVICE ? NULL : (char*)first;
    return is_within(first, ((layers - 1) * s.height + rows - 1) * s.pitch + width, found) ? (char*)first : NULL;
}

static CUresult copy(struct side from, struct side to, size_t width, size_t rows, size_t layers, CUstream stream) {
    NEEDS_START
    if (!CURRENT) return CUDA_ERROR_INVALID_CONTEXT;
    MAY_FAIL
    if (IS_MADE(stream)) NEEDS_OWN(stream)
    if (stream <= CU_STREAM_LEGACY && blocking_captures) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    if (!width || !rows || !layers) return CUDA_SUCCESS;
    char *source = checked(from, width, rows, layers), *destination = checked(to, width, rows, layers);
    if (!source || !destination) return CUDA_ERROR_INVALID_VALUE;
    if (IS_MADE(stream) && stream->is_capturing) return CUDA_SUCCESS;
    finish_before(stream, 1);
    for (size_t z = 0; z < layers; z++) for (size_t y = 0; y < rows; y++)
        memmove(destination + (z * to.height + y) * to.pitch, source + (z * from.height + y) * from.pitch, width);
    return CUDA_SUCCESS;
}

// Each copy has a blocking and an Async form, for both kinds of default stream.
#define COPIES(name, version, parameters, ...) \
    CUresult name##Async##version(LIST parameters, CUstream stream) { return copy(__VA_ARGS__, stream); } \
    CUresult name##Async##version##_ptsz(LIST parameters, CUstream stream) { return copy(__VA_ARGS__, stream ? stream : CU_STREAM_PER_THREAD); } \
    BLOCKING(name##version, parameters, __VA_ARGS__)
#define BLOCKING(name, parameters, ...) \
    CUresult name parameters { return copy(__VA_ARGS__, CU_STREAM_LEGACY); } \
    CUresult name##_ptds parameters { return copy(__VA_ARGS__, CU_STREAM_PER_THREAD); }
#define LIST(...) __VA_ARGS__
#define FLAT(type, start) (struct side){CU_MEMORYTYPE_##type, (size_t)start, .pitch = size}
#define PITCHED(s, ...) (struct side){c->s##MemoryType, c->s##MemoryType == CU_MEMORYTYPE_HOST ? (size_t)c->s##Host : c->s##Device, \
    c->s##XInBytes, c->s##Y, .pitch = c->s##Pitch, __VA_ARGS__}

COPIES(cuMemcpy, , (CUdeviceptr to, CUdeviceptr from, size_t size), FLAT(UNIFIED, from), FLAT(UNIFIED, to), size, 1, 1)
COPIES(cuMemcpyHtoD, _v2, (CUdeviceptr to, const void* from, size_t size), FLAT(HOST, from), FLAT(DEVICE, to), size, 1, 1)
COPIES(cuMemcpyDtoH, _v2, (void* to, CUdeviceptr from, size_t size), FLAT(DEVICE, from), FLAT(HOST, to), size, 1, 1)
COPIES(cuMemcpyDtoD, _v2, (CUdeviceptr to, CUdeviceptr from, size_t size), FLAT(DEVICE, from), FLAT(DEVICE, to), size, 1, 1)
COPIES(cuMemcpy2D, _v2, (const CUDA_MEMCPY2D* c), PITCHED(src), PITCHED(dst), c->WidthInBytes, c->Height, 1)
BLOCKING(cuMemcpy2DUnaligned_v2, (const CUDA_MEMCPY2D* c), PITCHED(src), PITCHED(dst), c->WidthInBytes, c->Height, 1)
COPIES(cuMemcpy3D, _v2, (const CUDA_MEMCPY3D* c), PITCHED(src, .z = c->srcZ, .height = c->srcHeight),
       PITCHED(dst, .z = c->dstZ, .height = c->dstHeight), c->WidthInBytes, c->Height, c->Depth)

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream)
    DOES(finish_before(pending.stream, 1);
         pending = (__typeof__(pending)){stream ? stream : CU_STREAM_LEGACY, on_device(to, 2 * count), value, count})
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

// It gives the newest version, and the per-thread form if that is asked for and there is one.
CUresult cuGetProcAddress(const char* symbol, void** found, int version, cuuint64_t flags, CUdriverProcAddressQueryResult* result) {
    static const char* endings[] = {"_v2_ptds", "_v2_ptsz", "_ptds", "_ptsz", "_v2", ""};
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    // The real driver needs no dlsym, so no wrapper of that may see these questions.
    void* (*look_up)(void*, const char*) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5") ?: dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
    *found = NULL;
    for (int i = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? 0 : 4; i < 6 && !*found && !strchr(symbol, '_'); i++) {
        char name[99];
        snprintf(name, sizeof name, "%s%s", symbol, endings[i]);
        *found = look_up(driver, name);
    }
    return *found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
