/*
 * Windows: a buffer from each rank, which the others may write. The ranks of a host map each
 * other's buffers where they can. comm/windows registers them, and this keeps what results.
 */
#pragma once

#include "gpu/device.h"
#include "gpu/virtual_memory.h"
#include "mem/deferred_free.h"
#include "peers/peer_table.h"
#include "util/hash_table.h"

struct gpu_allocation;
struct window_records;

/* What a rank tells the others of its buffer. */
struct window_extent {
    size_t bytes;
    size_t offset; /* in the allocation that its descriptor stands for */
    size_t allocation_bytes;
};

/* One rank's buffer, as this rank sees it. */
struct window_part {
    struct window_extent extent;
    char *address; /* NULL unless this rank can write it there */
    char *mapping; /* that holds it, or NULL */
    size_t mapping_bytes;
};

struct window {
    struct remains remains; /* its context is NULL on the host */
    uint32_t number;        /* the same on all ranks, and never used twice */
    rondo_window *handle;   /* on a GPU, the address of its record */
    char *buffer;
    int rank_count;

    /* On a GPU, the buffers that it maps lie in one range of addresses, `stride` apart. */
    cu_address range;
    size_t range_bytes;
    size_t stride;
    struct gpu_allocation *adopted; /* or NULL: see gpu_heap_adopt */
    struct virtual_memory own;      /* if the buffer is from window_allocate */

    struct window_part parts[];
};

/* One rank's windows. */
struct windows {
    /* Whoever opens the executor sets these. */
    const struct peer_table *peers;
    struct gpu_device device;
    bool are_possible;
    bool maps_peers; /* the ranks of this host may write each other's memory */
    /* Every aligned block of so many ranks maps each other's buffers. NCCL calls it an LSA team. */
    int team_size;

    uint32_t latest_number;

    /* Any thread may deregister. A window lasts for as long as its finder holds this. */
    pthread_mutex_t lock;
    struct hash_table by_handle;
    struct hash_table by_number;

    /* No driver call is made under the lock above. */
    pthread_mutex_t records_lock;
    struct window_records *records; /* NULL until the first window on a GPU */
    atomic_size_t device_bytes;     /* that they and the buffers from window_allocate take */

    bool is_listed; /* for window_address */
    TAILQ_ENTRY(windows) in_all;

    /* Pinned. It is NULL until the first window_allocate, and belongs to the records. */
    uint32_t *_Atomic abort_flag;
};

static inline bool windows_are_on_device(const struct windows *windows) {
    return windows->device.ordinal != RONDO_DEVICE_HOST;
}

/* Whether this rank tries to map that rank's buffers. */
static inline bool windows_map_rank(const struct windows *windows, int rank) {
    return rank == windows->peers->rank ||
           (windows->maps_peers && !peer_is_remote(windows->peers, rank));
}

/* These two need the lock, and give NULL if there is no such window. */
static inline struct window *windows_find(const struct windows *windows,
                                          const rondo_window *handle) {
    return hash_table_find(&windows->by_handle, (uintptr_t)handle, NULL, NULL);
}

static inline struct window *windows_find_number(const struct windows *windows, uint32_t number) {
    return hash_table_find(&windows->by_number, number, NULL, NULL);
}

/* ---- The steps of a registration. Those that give text say why they failed, or give NULL. ---- */

/* It takes the next number. NULL if memory is short. */
struct window *window_new(struct windows *windows, void *buffer, size_t bytes);

/* Instead of a buffer of the program's, on a GPU. */
const char *window_allocate(struct windows *windows, struct window *window);

/* Completes this rank's extent, and gives a descriptor of its allocation for the caller to close.
 */
const char *window_export(const struct windows *windows, struct window *window, int *file);

/* Once all extents are there, and before the first window_map. */
const char *window_reserve(const struct windows *windows, struct window *window);

const char *window_map(const struct windows *windows, struct window *window, int rank, int file);

/* On the host, after any rank has failed to map: this rank keeps only its own buffer. */
void window_unmap_peers(const struct windows *windows, struct window *window);

/* Gives the window its handle, and lets it be found. */
const char *windows_add(struct windows *windows, struct window *window);

/* ---- For programs' kernels ---- */

/* As rondo_window_address. */
rondo_status window_address(const rondo_window *handle, int peer, bool is_in_team, size_t offset,
                            void **address);

/* Any thread may call it until the close. It makes no driver call. */
static inline void windows_set_abort_flag(struct windows *windows) {
    uint32_t *flag = atomic_load(&windows->abort_flag);
    if (flag) {
        __atomic_store_n(flag, 1, __ATOMIC_SEQ_CST);
    }
}

/* ---- The end ---- */

/* Gives the window, which can no longer be found, or NULL if there is none. */
struct window *windows_remove(struct windows *windows, const rondo_window *handle);

/* For one that cannot be found. On a GPU its mappings stay until enqueued work has drained. */
void window_free(struct window *window);

/* Frees all that are left. Safe if the executor was never opened. */
void windows_close(struct windows *windows);
