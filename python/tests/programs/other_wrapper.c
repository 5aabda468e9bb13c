// Another preloaded library. It would call itself forever if RTLD_NEXT were not relative to it.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

size_t strlen(const char* text) { return ((size_t(*)(const char*))dlsym(RTLD_NEXT, "strlen"))(text); }
uid_t geteuid(void) { return ((uid_t(*)(void))dlsym(RTLD_NEXT, "geteuid"))() + 4242; }
