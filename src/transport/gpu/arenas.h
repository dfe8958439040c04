/*
 * A rank's arena is memory that every rank's kernels can reach: on its GPU where all ranks have
 * peer access, and else pinned on the host.
 */
#pragma once

#include "transport/gpu/deferred_free.h"
#include "transport/gpu/peers.h"

/* Host memory that this rank's kernels and streams can reach. */
struct pinned {
    void *memory; /* a mapping of its own, since the driver pins an address only once */
    size_t bytes;
    cu_address address;
};

/* Pins a part of a memory file, or fresh zeros if `file` is -1. */
rondo_status pinned_open(struct pinned *pinned, int file, size_t offset, size_t bytes);

/* Only for a deferred free to call. Safe if it was never opened. */
void pinned_close(struct pinned *pinned);

struct device_arena;

struct arenas {
    struct remains remains; /* its `release` closes them */
    cu_address addresses[GPU_MAX_RANKS];
    bool are_reachable; /* those on the GPUs, by every rank */

    struct device_arena *in_process[GPU_MAX_RANKS];
    cu_address imported[GPU_MAX_RANKS];
    struct pinned on_host;
};

/* All ranks call it. It clears `zeroed_bytes`. */
rondo_status arenas_open_on_device(struct arenas **arenas, const struct gpu_peers *peers,
                                   struct deadline *deadline, size_t bytes, size_t zeroed_bytes);

/* In `file`, from `offset`. Those on GPUs stay until the close, as a free could hold up calls. */
rondo_status arenas_open_on_host(struct arenas **arenas, const struct gpu_peers *peers, int file,
                                 size_t offset, size_t bytes);

/* The first `zeroed_bytes` are cleared before it returns. On failure *address may still be set. */
rondo_status device_memory_alloc(cu_address *address, size_t bytes, size_t zeroed_bytes);
