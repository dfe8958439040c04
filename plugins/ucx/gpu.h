/* What the plugin needs to know of CUDA and of a card before it hands UCX device memory. */
#pragma once

#include <stdbool.h>
#include <ucs/memory/memory_type.h>

/* Whether UCX's memory domain of that name, such as "mlx5_0", can register such memory. */
bool domain_registers(const char *name, ucs_memory_type_t type);

bool gpu_context_is_current(void);

/* Lets the kernels of the current context see what a card has written. False if it cannot. */
bool gpu_flush_writes(void);
