// Preloaded, it makes a small machine start as many workers as a large one.

#define _GNU_SOURCE
#include <sched.h>
#include <string.h>

int sched_getaffinity(pid_t process, size_t size, cpu_set_t* cores) {
    memset(cores, 0, size);
    for (int core = 0; core < 16; core++) CPU_SET(core, cores);
    return 0;
}
