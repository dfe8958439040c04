/*
 * A rank has an inbox for each peer: memory that only that peer writes and only this rank reads. It
 * lies on the rank's GPU, or in pinned host memory if the pair has no peer access.
 */
#pragma once

#include "transport/gpu/memory.h"
#include "transport/gpu/peer_access.h"
#include "transport/gpu/probe.h"
#include "transport/gpu/shared_memory.h"

/* Peers go by their local indices. */
struct gpu_inboxes {
    cu_address own[GPU_MAX_RANKS];           /* what that peer writes and this rank reads */
    cu_address theirs[GPU_MAX_RANKS];        /* what this rank writes for that peer */
    enum gpu_pair_path paths[GPU_MAX_RANKS]; /* equal at both ends of a pair */
    enum host_cause causes[GPU_MAX_RANKS];   /* likewise; host_cause_text puts one in words */
    bool all_have_peer_access; /* no pair of this host uses host memory; equal on its ranks */

    size_t bytes; /* of each */
    struct shared_memory on_devices;
    struct pinned on_host[GPU_MAX_RANKS]; /* both inboxes of a pair */
    struct probe probe;
};

struct inbox_setup {
    const struct gpu_peers *peers;
    struct deadline *deadline;
    const struct settings *settings;
    int ordinal;
    size_t inbox_bytes; /* the same on all ranks; a multiple of SEGMENT_ALIGNMENT */
    /* From `offset`, the file has untouched room for local_count * (local_count - 1) inboxes. */
    int file;
    size_t offset;
    cu_function probe; /* the kernel of kernels/probe.cuh */
};

/*
 * Called by all ranks together, in their contexts. `inboxes` starts as zeros. Every inbox holds
 * zeros by the time it returns on any rank.
 */
rondo_status gpu_inboxes_open(struct gpu_inboxes *inboxes, const struct inbox_setup *setup);

/* Called by all ranks together, once `on_devices` has been freed and allocated anew. */
rondo_status gpu_inboxes_map_again(struct gpu_inboxes *inboxes, const struct gpu_peers *peers,
                                   struct deadline *deadline);

/* Only for a deferred free to call. Safe after an open that failed, or none. */
void gpu_inboxes_close(struct gpu_inboxes *inboxes, const struct gpu_peers *peers);
