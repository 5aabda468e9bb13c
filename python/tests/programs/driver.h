// Reaches the driver in one of three ways. CU(name) is a function, in the form for the per-thread default
// stream if PER_THREAD is defined and EITHER(name, ending) is used.

#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TEXT(name) #name
#define SYMBOL(name) TEXT(name)
#define JOINED(name, ending) name##ending
#define JOIN(name, ending) JOINED(name, ending)
#ifdef PER_THREAD
#define DEFAULT_STREAM CU_STREAM_PER_THREAD
#define FORM(name, ending) JOIN(name, ending)
#else
#define DEFAULT_STREAM CU_STREAM_LEGACY
#define FORM(name, ending) name
#endif

static inline void* by_dlsym(const char* symbol) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol); }

// As cudart does, it asks cuGetProcAddress for itself first.
static inline void* by_proc_address(const char* name, const char* symbol) {
    __typeof__(cuGetProcAddress)* ask = by_dlsym("cuGetProcAddress_v2");
    void* found = NULL;
    ask("cuGetProcAddress", (void**)&ask, 12000, 0, NULL);
    ask(name, &found, 12000, strstr(symbol, "_pt") ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM : 0, NULL);
    return found;
}

#if defined(BY_DLSYM)
#define FUNCTION(base, name, symbol) ((__typeof__(name)*)by_dlsym(SYMBOL(symbol)))
#elif defined(BY_PROC_ADDRESS)
#define FUNCTION(base, name, symbol) ((__typeof__(name)*)by_proc_address(base, SYMBOL(symbol)))
#else
#define FUNCTION(base, name, symbol) ({ extern __typeof__(name) symbol; symbol; })
#endif
#define CU(name) FUNCTION(#name, name, name)
#define EITHER(name, ending) FUNCTION(#name, name, FORM(name, ending))

#define MUST(call) do { int status = call; if (status) fprintf(stderr, "%s gave %d\n", #call, status), exit(99); } while (0)

// Later headers have given its name to other versions.
static inline CUcontext create_context(CUdevice device) {
    CUcontext context;
    MUST(((CUresult(*)(CUcontext*, unsigned, CUdevice))by_dlsym("cuCtxCreate_v2"))(&context, 0, device));
    return context;
}
