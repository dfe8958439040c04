/*
 * A rank has an inbox for each peer: memory that only that peer writes and only this rank reads. It
 * lies on the rank's GPU, or in pinned host memory if the pair has no peer access.
 */
#pragma once

#include "transport/gpu/memory.h"
#include "transport/gpu/peer_access.h"
#include "transport/gpu/probe.h"

struct shared_allocation;

/* Peers go by their local indices. */
struct gpu_inboxes {
    cu_address own[GPU_MAX_RANKS];           /* what that peer writes and this rank reads */
    cu_address theirs[GPU_MAX_RANKS];        /* what this rank writes for that peer */
    enum gpu_pair_path paths[GPU_MAX_RANKS]; /* equal at both ends of a pair */
    enum host_cause causes[GPU_MAX_RANKS];   /* likewise; host_cause_text puts one in words */
    cu_address shared[GPU_MAX_RANKS]; /* each rank's `shared_bytes`, if all can reach them; or 0 */
    bool all_have_peer_access; /* no pair of this host uses host memory; equal on its ranks */

    struct shared_allocation *in_process[GPU_MAX_RANKS];
    cu_address imported[GPU_MAX_RANKS];
    struct pinned on_host[GPU_MAX_RANKS]; /* both inboxes of a pair */
    struct probe probe;
};

struct inbox_setup {
    const struct gpu_peers *peers;
    struct deadline *deadline;
    const struct settings *settings;
    int ordinal;
    size_t inbox_bytes;  /* the same on all ranks; a multiple of SEGMENT_ALIGNMENT */
    size_t shared_bytes; /* on this rank's GPU, for all its peers to write; likewise a multiple */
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

/* Only for a deferred free to call. Safe after an open that failed, or none. */
void gpu_inboxes_close(struct gpu_inboxes *inboxes);
