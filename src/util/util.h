/* Small arithmetic, compiler hints, and help with arrays and lists. */
#pragma once

#include <stddef.h>
#include <stdlib.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define FORCED_INLINE inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

enum {
    CACHE_LINE = 64
};

/* GCC takes a function that only prefetches for one without effect, and drops calls to it. */
static FORCED_INLINE void prefetch_bytes(const void *start, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += CACHE_LINE) {
        __builtin_prefetch((const char *)start + offset);
    }
    if (bytes > 0) {
        __builtin_prefetch((const char *)start + bytes - 1);
    }
}

/* For a baseline x86-64, the compiler's own would only prefetch to read. */
static FORCED_INLINE void prefetch_to_write(const void *line) {
#if defined(__x86_64__)
    __asm__ volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
}

static inline size_t min_size(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t max_size(size_t a, size_t b) {
    return a > b ? a : b;
}

static inline int min_int(int a, int b) {
    return a < b ? a : b;
}

static inline int max_int(int a, int b) {
    return a > b ? a : b;
}

static inline size_t divide_up(size_t value, size_t divisor) {
    return value / divisor + (value % divisor != 0);
}

static inline size_t round_up(size_t value, size_t multiple) {
    return divide_up(value, multiple) * multiple;
}

static inline size_t round_down(size_t value, size_t multiple) {
    return value - value % multiple;
}

static inline void *array_grow(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    const size_t larger = max_size(needed, 2 * *capacity);
    void *moved = reallocarray(items, larger, item_bytes);
    *capacity = moved ? larger : *capacity;
    return moved ? moved : items;
}

/* Makes an array hold `needed` items. False if memory is short, and then nothing has changed. */
#define MAKE_ROOM(items, capacity, needed)                                                         \
    ((size_t)(needed) <= (capacity) ||                                                             \
     ((items) = array_grow(items, &(capacity), needed, sizeof *(items)),                           \
      (size_t)(needed) <= (capacity)))

/* Walks a TAILQ of <sys/queue.h>. The body may remove the item, or free it. */
#define FOR_EACH_REMOVABLE(type, item, list, entry)                                                \
    for (type *item = TAILQ_FIRST(list), *item##_after;                                            \
         item && (item##_after = TAILQ_NEXT(item, entry), true); item = item##_after)
