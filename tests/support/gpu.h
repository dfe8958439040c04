/* The CUDA driver, as a user's program would call it. It is found at run time. */
#pragma once

#include "rondo.h"
#include "support/harness.h"

#include <stdatomic.h>
#include <stdint.h>

/* Every argument used here is an integer or a pointer, so one type serves all the functions. */
typedef int driver_function(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

driver_function *gpu_function(const char *name);

#define GPU_CALL_6(name, a, b, c, d, e, f, ...)                                                    \
    gpu_function(name)((uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d),             \
                       (uintptr_t)(e), (uintptr_t)(f))
#define GPU_RESULT(name, ...) GPU_CALL_6(#name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define GPU(name, ...) check_equal(__FILE__, __LINE__, #name, GPU_RESULT(name, __VA_ARGS__), 0)

/* It skips the test if there is none. After either of these, the process cannot fork ranks. */
int count_gpus(void);

/* Makes the rank's GPU current on this thread, and returns it. Ranks take the GPUs in turn. */
int gpu_enter(int rank);

bool gpu_is_simulated(void);

/* Simulated GPUs are slow, so on them a run is brief unless TEST_LONG is set. */
bool is_full_run(void);

/* A size or a number of rounds. */
size_t full_or_brief(size_t full, size_t brief);

enum gpu_attribute {
    GPU_SM_COUNT = 16,
    GPU_IS_UNDER_MPS = 133
};

/* These are of the current GPU. */
rondo_stream gpu_stream_new(void);
int gpu_attribute(enum gpu_attribute attribute);
size_t gpu_free_bytes(void);

/* Holds a stream until the CPU writes 1 to the flag. A process can do so 16 times. */
atomic_uint *gpu_stream_hold(rondo_stream stream);

/* Captures in the strictest mode. The end gives an executable graph. */
void gpu_capture_begin(rondo_stream stream);
void *gpu_capture_end(rondo_stream stream);
