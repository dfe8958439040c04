/* NCCL's names, which plugins compare with their own. They keep the pointers. */
#pragma once

#include "util/types.h"
#include "util/util.h"

extern const char *const profiler_function_names[KIND_COUNT];

/* NULL for a type that NCCL has no name for. */
extern const char *const profiler_type_names[TYPE_COUNT];
