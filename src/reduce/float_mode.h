/* The thread's floating-point control register: rounding, flushing to zero, and traps. */
#ifndef RONDO_REDUCE_FLOAT_MODE_H
#define RONDO_REDUCE_FLOAT_MODE_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__)

typedef uint32_t float_mode;

enum {
    FLOAT_MODE_DEFAULT = 0x1f80,
    FLOAT_MODE_FLAGS = 0x3f /* they record exceptions and control nothing */
};

static inline float_mode float_mode_get(void) {
    float_mode mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}

static inline void float_mode_set(float_mode mode) {
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}

#elif defined(__aarch64__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__

typedef uint64_t float_mode;

enum {
    FLOAT_MODE_DEFAULT = 0,
    FLOAT_MODE_FLAGS = 0
};

static inline float_mode float_mode_get(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void float_mode_set(float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "Rondo needs x86-64 or little-endian AArch64"
#endif

static inline bool float_mode_is_default(float_mode mode) {
    return (mode & ~(float_mode)FLOAT_MODE_FLAGS) == FLOAT_MODE_DEFAULT;
}

#endif
