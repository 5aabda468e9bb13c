// Another preloaded library. It would call itself forever if RTLD_NEXT were not relative to it.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

uid_t geteuid(void) { return ((uid_t(*)(void))dlsym(RTLD_NEXT, "geteuid"))() + 4242; }
