// An NVRTC 13, which knows no GPU before Turing. It refuses every program, with status 77.

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 2, 0; }
int nvrtcGetSupportedArchs(int* known) { return known[0] = 75, known[1] = 80, 0; }

#define REFUSES(name) int name(void) { return 77; }
REFUSES(nvrtcCreateProgram) REFUSES(nvrtcDestroyProgram) REFUSES(nvrtcCompileProgram)
REFUSES(nvrtcGetProgramLogSize) REFUSES(nvrtcGetProgramLog)
REFUSES(nvrtcGetPTXSize) REFUSES(nvrtcGetPTX) REFUSES(nvrtcGetCUBINSize) REFUSES(nvrtcGetCUBIN)
