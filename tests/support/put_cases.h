/* The cases of one-sided calls that hold on the host and on GPUs alike. */
#pragma once

#include "support/ranks.h"

/* `memory` is MEMORY_SHARED or MEMORY_GPU_HEAP. */
int run_put_cases(enum memory memory, int argc, char **argv);
