/* The state of the thread that plays one context's GPU. Only that thread uses it. */
#pragma once

#include "sim/driver/command.h"

#include <stdlib.h>

enum {
    TLB_ENTRIES = 1024,
    RECENT_REGIONS = 32
};

struct span {
    uintptr_t start;
    size_t bytes;
};

/* Memory that the GPU can reach. */
struct translation {
    struct span memory;
    struct sim_traffic *traffic;
};

struct gpu {
    /* What the running block has for itself. */
    struct span stacks;
    struct span shared_memory;
    struct span arguments;
    struct span constants;

    bool has_progressed; /* it has done more than poll */
    bool has_awake_block;
    bool has_worked; /* the running block has ended a thread, or stored data */
    int64_t now;     /* when the running block's round began */
    const struct command *command;
    cu_context context;
    bool has_delays;
    unsigned random_state;

    /* See blocks.c. */
    struct fiber *fiber;
    struct fiber *free_fibers;
    size_t fiber_count;
    size_t switches;
    struct block *shared_memory_owner;
    void *scheduler[5];

    /* See access.c. */
    struct span unacquired;
    uintptr_t last_written; /* by the running block */
    unsigned accesses_in_a_row;
    unsigned tlb_version;
    unsigned next_recent;
    struct translation recent[RECENT_REGIONS];
    struct translation tlb[TLB_ENTRIES];
    struct sim_traffic traffic[SIM_PLACES];
};

extern THREAD_LOCAL struct gpu *this_gpu;

/* True about once in `odds` calls if the machine has random delays, and else never. */
static inline bool by_chance(struct gpu *gpu, int odds) {
    return gpu->has_delays && rand_r(&gpu->random_state) % odds == 0;
}

/* ---- blocks.c ---- */

void blocks_prepare(struct gpu *gpu);

/* Puts the kernel's next blocks on the SMs that are free. Returns whether all have been placed. */
bool blocks_place(struct gpu *gpu, struct command *kernel);

/* Gives each of its blocks a turn. After the context has failed, it ends them instead. */
void blocks_run(struct gpu *gpu, struct command *kernel);

/* The running thread is about to poll this word. */
void block_note_poll(struct gpu *gpu, uintptr_t address);

/* Lets the other threads and blocks run. */
void fiber_yield(struct gpu *gpu);

/* ---- access.c ---- */

/* Forgets what the GPU could reach, if that has changed. */
void access_refresh(struct gpu *gpu);

/* Adds what has been counted to the machine's totals. */
void access_publish(struct gpu *gpu);

void access_copy(struct gpu *gpu, cu_address to, cu_address from, size_t bytes);
void access_fill(struct gpu *gpu, const struct work *fill);
void access_store(cu_address address, uint32_t value);
uint32_t access_poll(cu_address address);
