/*
 * The files that hold the driver's calls are compiled with -finstrument-functions, so no call can
 * be forgotten. A thread makes one each time that it enters those files from outside.
 */
#include "sim/call_counts.h"

#include "sim/driver/context.h"

static THREAD_LOCAL struct sim_call_counts own_counts;
static THREAD_LOCAL int depth;

/* They are hidden, or the C library's empty ones would be called. */
__attribute__((visibility("hidden"))) void __cyg_profile_func_enter(void *function, void *caller);
__attribute__((visibility("hidden"))) void __cyg_profile_func_exit(void *function, void *caller);

void __cyg_profile_func_enter(void *function, void *caller) {
    (void)function;
    (void)caller;
    if (depth++ == 0) {
        own_counts.calls++;
    }
}

void __cyg_profile_func_exit(void *function, void *caller) {
    (void)function;
    (void)caller;
    depth--;
}

void count_launch(unsigned blocks) {
    own_counts.launches++;
    if (blocks > own_counts.most_blocks) {
        own_counts.most_blocks = blocks;
    }
}

int sim_take_call_counts(struct sim_call_counts *counts) {
    *counts = own_counts;
    own_counts = (struct sim_call_counts){0};
    return CU_SUCCESS;
}
