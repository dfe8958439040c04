/* Ranges for Nsight and other NVTX tools, in the domain "Rondo". */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Whether this build had NVTX's headers. */
bool nvtx_is_built_in(void);

/* Sends events to NVTX if a tool has asked to be loaded. */
void nvtx_look_for_profiler(void);

/* The rest is for when it has. These two nest on a thread; tools tie kernels to them. */
void nvtx_push(const char *name, uint64_t payload);
void nvtx_pop(void);

/* These may overlap, and end on another thread. */
uint64_t nvtx_start(const char *name, uint64_t payload);
void nvtx_end(uint64_t range);
