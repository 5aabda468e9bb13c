// A library with a function of the driver's name, which would load the driver at its first call.

#include "driver.h"

CUresult cuGetProcAddress(const char* name, void** found, int version, cuuint64_t flags, CUdriverProcAddressQueryResult* result) {
    return ((__typeof__(cuGetProcAddress)*)by_dlsym(__func__))(name, found, version, flags, result);
}

__attribute__((constructor)) static void construct(void) {
    void* found;
    MUST(cuGetProcAddress("cuInit", &found, 12000, 0, NULL));
}
