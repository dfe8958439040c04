/* Lets the peers of a communicator map a rank's memory from rondo_mem_alloc, to use it in place. */
#pragma once

#include "peers/segment.h"
#include "transport/gpu/peers.h"

struct gpu_mappings;

/* Of the communicator's segment. The region starts as zeros, and most of it stays untouched. */
size_t gpu_mappings_region_bytes(int rank_count);

/* After gpu_peers_meet, and only if all pairs have peer access. `region` lies in `segment`. */
rondo_status gpu_mappings_open(struct gpu_mappings **mappings, const struct gpu_peers *peers,
                               int ordinal, struct segment *segment, void *region);

/*
 * After the rank has departed from the peer table, and while its segment exists. It does not block.
 * Peers' memory stays mapped until the enqueued work has drained. It accepts NULL.
 */
void gpu_mappings_close(struct gpu_mappings *mappings);

/*
 * True if the buffer lies in memory from rondo_mem_alloc that every peer has mapped. addresses[r]
 * is then where the kernels of rank r see it. If not, the peers are asked to map it for a later
 * call. It makes no driver call, and never waits for a peer's call.
 *
 * Call it after deferred_free_pause, and enqueue the work before deferred_free_resume. In a
 * capture, call it after peers_set_captured.
 */
bool gpu_mappings_find(struct gpu_mappings *mappings, cu_address buffer, size_t bytes,
                       cu_address addresses[GPU_MAX_RANKS]);

/*
 * Asks the peers to map a buffer ahead of any call on it. If it `waits`, it gives them a moment to,
 * and they must have made this call before.
 */
void gpu_mappings_share(struct gpu_mappings *mappings, cu_address buffer, size_t bytes, bool waits);

/* For the monitor thread, after a change in the peer table. It does not block, and accepts NULL. */
void gpu_mappings_check_peers(struct gpu_mappings *mappings);
