/* What passes between the driver and a module, which is kernel source compiled for the CPU. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    SIM_MOST_PARAMETERS = 8
};

/* A module exports an array of these as `sim_kernels`, which ends in one without a name. */
struct sim_kernel {
    const char *name;
    void (*run)(void *const *arguments);         /* as one thread */
    size_t parameter_bytes[SIM_MOST_PARAMETERS]; /* 0 after the last */
};

#pragma GCC visibility push(default)

/* Each stays the same for as long as a thread runs. The axes are 0 to 2. */
__attribute__((const)) unsigned sim_thread_index(void);
__attribute__((const)) unsigned sim_block_size(void);
__attribute__((const)) unsigned sim_block_index(int axis);
__attribute__((const)) unsigned sim_grid_size(int axis);

/* Waits for the block's threads, and returns whether any of them passed a value other than 0. */
int sim_block_barrier(int predicate);

/* Waits for the warp's threads, and returns a bit for each that passed a value other than 0. */
unsigned sim_warp_barrier(unsigned mask, int predicate);

void sim_pause(void);
void sim_fence(void);

/* Comes before an atomic operation, which the compiler does not announce. */
void sim_before_atomic(const void *address, size_t bytes);

__attribute__((noreturn)) void sim_misaligned(const void *address, size_t bytes);

int64_t sim_cycles(void);
int64_t sim_nanoseconds(void);

/* The linker puts these in place of the C library's. */
void *__wrap_memcpy(void *to, const void *from, size_t bytes);
void *__wrap_memset(void *to, int value, size_t bytes);
void __wrap___assert_fail(const char *text, const char *file, unsigned line, const char *function);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
