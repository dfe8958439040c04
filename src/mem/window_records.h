/*
 * What programs' own kernels read of windows. They inline NVIDIA's headers, so these structs have
 * the layouts of NCCL 2.32. A window's handle is the device address of its record.
 */
#pragma once

#include "mem/window.h"

#include <limits.h>

/* Kernels find a peer's buffer by adding to the upper half of an address. */
#define WINDOW_STRIDE_UNIT ((size_t)1 << 32)

enum {
    WINDOW_OUT_OF_REACH = INT_MIN,
    WINDOW_TABLE_ENTRIES = 32
};

/* NCCL's ncclWindow_vidmem. What is for multimem, GIN and CFT stays unset. */
struct window_record {
    uint64_t unused;
    cu_address team_base; /* the buffer of the team's first rank */
    int32_t team_rank;
    int32_t rank;
    uint32_t stride; /* in units of WINDOW_STRIDE_UNIT */
    uint32_t multimem_offset;
    uint32_t gin_offset;
    uint32_t flags;
    uint64_t gin_windows[4];
    uint64_t gin_segments;
    int32_t segment_count;
    int32_t cft_rank;
    uint32_t cft_endpoint;
    /* An int32_t for each rank: its distance from `team_base` in that unit, or out of reach. */
    cu_address distances;
};

/* NCCL's ncclDevCommWindowTable, in which a kernel finds the window that holds an address. */
struct window_table {
    struct window_table_entry {
        cu_address buffer;
        uint64_t bytes;
        cu_address record;
    } entries[WINDOW_TABLE_ENTRIES];
    cu_address next;
};

/* Writes the window's record, and makes that its handle. Gives why it failed, or NULL. */
const char *window_records_add(struct windows *windows, struct window *window);

/* Clears the buffer from window_allocate, and makes the abort flag. Gives why it failed, or NULL.
 */
const char *window_records_prepare_for_kernels(struct windows *windows, struct window *window);

/* Once that window has been added. */
void window_records_describe(struct windows *windows, const struct window *window,
                             rondo_device_window *description, const uint32_t **abort_flag);

/* It does not wait for the GPU. */
void window_records_remove(struct windows *windows, const struct window *window);

/* Likewise. */
void window_records_close(struct windows *windows);
