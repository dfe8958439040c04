/* What this process holds and does, as the kernel sees it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNDER_SANITIZER true
#else
#define UNDER_SANITIZER false
#endif

int count_descriptors(void);

/* The library names its threads, which sets them apart from a sanitizer's. */
int count_library_threads(void);
int count_threads_named(const char *start);
long count_library_sleeps(void);

/* Whether the one thread of that name does not run at all in the next 100 ms. */
bool thread_stays_asleep(const char *name);

struct mappings {
    int count;
    size_t resident_bytes;
    size_t share_bytes; /* each resident page divided among the processes that map it */
};

/* Those with `part` in their names. */
struct mappings find_mappings(const char *part);

/* In use from malloc. A sanitizer's allocator is not counted, and checks for leaks itself. */
size_t heap_bytes(void);

/* Of any thread or process: R for running, S for asleep, T for stopped. */
char state_of(int id);
