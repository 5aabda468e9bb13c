// Small programs for `gpuferry exec`. Each argument names a scene, and they run in turn.

#include "driver.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE ((size_t)8 << 20)

static CUcontext context;

static void start(void) {
    MUST(CU(cuInit)(0));
    MUST(CU(cuDevicePrimaryCtxRetain)(&context, 0));
    MUST(CU(cuCtxSetCurrent)(context));
}

static void* round_trip(void* unused) {
    static int seed;
    unsigned *there = malloc(SIZE), *back = malloc(SIZE), step = 2 * __atomic_add_fetch(&seed, 1, __ATOMIC_SEQ_CST) + 1;
    CUdeviceptr memory;
    for (size_t i = 0; i < SIZE / 4; i++) there[i] = i * step;
    MUST(CU(cuCtxSetCurrent)(context));
    MUST(CU(cuMemAlloc)(&memory, SIZE));
    MUST(CU(cuMemcpyHtoD)(memory, there, SIZE));
    MUST(CU(cuMemcpyDtoH)(back, memory, SIZE));
    MUST(memcmp(there, back, SIZE));
    MUST(CU(cuMemFree)(memory));
    free(there), free(back);
    return NULL;
}

static void trip(void) { round_trip(NULL); }
static void trip_at_exit(void) { atexit(trip); }
static void reset(void) { MUST(CU(cuDevicePrimaryCtxReset)(0)); }
static void leave_at_once(void) { _exit(0); }

static void threads(void) {
    pthread_t all[6];
    for (int i = 0; i < 6; i++) pthread_create(&all[i], NULL, round_trip, NULL);
    for (int i = 0; i < 6; i++) pthread_join(all[i], NULL);
}

static void forked(void) {
    CUdeviceptr memory;
    MUST(CU(cuMemAlloc)(&memory, SIZE));
    if (!fork()) exit(CU(cuMemcpyHtoD)(memory, calloc(SIZE, 1), SIZE));
    int ending;
    wait(&ending);
    MUST(WEXITSTATUS(ending) != CUDA_ERROR_NOT_INITIALIZED);
}

static void managed(void) {
    CUdeviceptr memory;
    MUST(CU(cuMemAllocManaged)(&memory, SIZE, CU_MEM_ATTACH_GLOBAL));
    MUST(CU(cuMemcpyHtoD)(memory, calloc(SIZE, 1), SIZE));
}

static void unmapped(void) {
    CUdeviceptr memory;
    MUST(CU(cuMemAlloc)(&memory, SIZE));
    char* source = mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(source + SIZE / 2, 4096);
    CU(cuMemcpyHtoD)(memory, source, SIZE);
}

static void resize(void) {
    CUdeviceptr memory;
    CUstream streams[2] = {0};
    MUST(CU(cuMemAlloc)(&memory, SIZE) || CU(cuStreamCreateWithPriority)(&streams[1], CU_STREAM_NON_BLOCKING, 0));
    for (int i = 0; i < 2; i++) {
        // The protected pages keep it from joining a neighbour that has been written to.
        char* mapping = (char*)mmap(NULL, 5 * SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + SIZE;
        mprotect(mapping, 3 * SIZE, PROT_READ | PROT_WRITE);
        MUST(CU(cuMemcpyDtoHAsync)(mapping + SIZE + 4096, memory, SIZE, streams[i]));
        MUST(mremap(mapping, 3 * SIZE, 9 * SIZE, MREMAP_MAYMOVE) == MAP_FAILED);
    }
}

// Only for the fake driver.
static void green(void) {
    CUcontext primary = context;
    MUST(((CUresult(*)(CUcontext*, void*, CUdevice, unsigned))by_dlsym("cuGreenCtxCreate"))(&context, NULL, 0, 0));
    trip();
    MUST(CU(cuCtxSetCurrent)(primary) || ((CUresult(*)(CUcontext))by_dlsym("cuGreenCtxDestroy"))(context));
    context = primary;
}

static void* release_often(void* is_done) {
    for (CUcontext same; !__atomic_load_n((int*)is_done, __ATOMIC_SEQ_CST);)
        MUST(CU(cuDevicePrimaryCtxRetain)(&same, 0) || CU(cuDevicePrimaryCtxRelease)(0));
    return NULL;
}

static void destroy_beside_releases(void) {
    pthread_t other;
    int is_done = 0;
    pthread_create(&other, NULL, release_often, &is_done);
    for (int i = 0; i < 3; i++) {
        context = create_context(0);
        trip();
        MUST(CU(cuCtxDestroy)(context));
    }
    __atomic_store_n(&is_done, 1, __ATOMIC_SEQ_CST);
    pthread_join(other, NULL);
}

// The driver takes such rows in at once, so they may not wait for the legacy stream.
static void rows_behind_work(void) {
    CUdeviceptr memory;
    CUstream blocking;
    MUST(CU(cuMemAlloc)(&memory, SIZE) || CU(cuStreamCreateWithPriority)(&blocking, 0, 0));
    CUDA_MEMCPY2D rows = {.srcMemoryType = CU_MEMORYTYPE_HOST, .srcHost = calloc(SIZE, 1), .srcPitch = 256, .WidthInBytes = 200,
                          .dstMemoryType = CU_MEMORYTYPE_DEVICE, .dstDevice = memory, .dstPitch = 256, .Height = 2000};
    MUST(CU(cuMemsetD16Async)(memory, 1, 8, CU_STREAM_LEGACY));
    MUST(CU(cuMemcpy2DAsync)(&rows, blocking) || CU(cuMemcpy2DAsync)(&rows, blocking));
}

// The recorder holds its lock while it asks about an event.
static void exit_in_a_handler(void) {
    CUdeviceptr memory;
    MUST(CU(cuMemAlloc)(&memory, 8) || CU(cuMemcpyHtoD)(memory, &memory, 8));
    __typeof__(cuMemcpyHtoD)* copy = CU(cuMemcpyHtoD);
    signal(SIGALRM, exit), *(int*)by_dlsym("fake_signal_in_query") = SIGALRM;
    for (;;) copy(memory, &memory, 8);
}

static void print_at_exit(void) { printf("flushed after the summary"); }

#ifdef AS_LIBRARY
__attribute__((constructor)) static void construct(void) {
    CUdeviceptr memory;
    start();
    MUST(CU(cuMemAlloc)(&memory, 8 * SIZE) || CU(cuMemcpyDtoH)(malloc(8 * SIZE), memory, 8 * SIZE));
}
#endif

static void load(void) { MUST(!dlopen(getenv("LIBRARY"), RTLD_NOW)); }

static void launch(void) {
    CUdeviceptr from, to;
    CUmodule module;
    CUfunction copy;
    size_t size = SIZE;
    MUST(CU(cuMemAlloc)(&from, SIZE) || CU(cuMemAlloc)(&to, SIZE));
    MUST(CU(cuModuleLoadDataEx)(&module, "", 0, NULL, NULL) || CU(cuModuleGetFunction)(&copy, module, "copy"));
    MUST(CU(cuMemsetD8Async)(from, 1, SIZE, NULL));
    MUST(CU(cuLaunchKernel)(copy, 1, 1, 1, 1, 1, 1, 0, NULL, (void*[]){&from, &to, &size}, NULL));
    MUST(CU(cuCtxSynchronize)());
}

// A thread of ours that took the signal would end the process.
static void await_signal(void) {
    sigset_t signals;
    int got;
    sigemptyset(&signals), sigaddset(&signals, SIGUSR1), sigprocmask(SIG_BLOCK, &signals, NULL);
    kill(getpid(), SIGUSR1), usleep(20000), sigwait(&signals, &got);
}

static void count_threads(void) {
    int count = -2;
    for (DIR* tasks = opendir("/proc/self/task"); readdir(tasks);) count++;
    printf("threads %d, driver %d\n", count, !!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));
}

static void look_up(void) {
    void* absent = dlsym(RTLD_DEFAULT, "cuMemcpyHtoD_v2") ?: dlsym(dlopen(NULL, RTLD_NOW), "cuMemcpyHtoD_v2");
    const char* error = dlerror();
    printf("%d %d %d\n", !absent, !!error, dlsym(RTLD_DEFAULT, "getpid") == getpid && !dlerror());
}

#define SCENE(name) if (!strcmp(*arguments, #name)) name(); else

int main(int count, char** arguments) {
    while (*++arguments) {
        SCENE(start) SCENE(trip) SCENE(trip_at_exit) SCENE(reset) SCENE(leave_at_once) SCENE(threads) SCENE(forked) SCENE(managed)
        SCENE(unmapped) SCENE(launch) SCENE(await_signal) SCENE(count_threads) SCENE(look_up) SCENE(resize) SCENE(load) SCENE(green)
        SCENE(destroy_beside_releases) SCENE(rows_behind_work) SCENE(exit_in_a_handler) SCENE(print_at_exit) return 98;
    }
}
