/* Preloaded, it sets a process's wall clock ahead, which no namespace can do. */
#include <dlfcn.h>
#include <time.h>

enum {
    SECONDS_AHEAD = 1000
};

static int (*real_clock)(clockid_t, struct timespec *);

__attribute__((constructor)) static void find_real_clock(void) {
    *(void **)&real_clock = dlsym(RTLD_NEXT, "clock_gettime");
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved */
__attribute__((visibility("default"))) int clock_gettime(clockid_t clock, struct timespec *time) {
    const int result = real_clock(clock, time);
    time->tv_sec += clock == CLOCK_REALTIME ? SECONDS_AHEAD : 0;
    return result;
}
