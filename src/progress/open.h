/* Chooses a communicator's executor, and opens it. */
#ifndef RONDO_PROGRESS_OPEN_H
#define RONDO_PROGRESS_OPEN_H

#include "exec/executor.h"
#include "gpu/device.h"
#include "peers/deadline.h"
#include "peers/segment.h"

/* What is pointed to lasts as long as the executor, but for the deadline. */
struct executor_setup {
    void *owner;
    struct health *health;
    struct stall *stall;
    const struct peer_table *peers;
    const struct traced_comm *traced;
    const struct settings *settings;
    const struct algo_policy *policy;
    struct gpu_device device;
    int max_blocks;
    int error_queries; /* after this many, the program counts as one that asks for errors */
    struct segment *segment;
    int file; /* the segment's */
    struct deadline *deadline;

    /* Known once the ranks have met. */
    const struct placement *placement; /* NULL on one host */
    const struct transport *network;
    bool has_plugin;
    int core_count;
    int ranks_per_core;
};

/* How much of the segment the executors need, behind the peer table. */
size_t executor_segment_bytes(int rank_count, bool is_on_device, bool may_span_hosts);

/* Before the ranks meet, since they then tell each other where their host executors' memory lies.
 */
rondo_status executor_begin_open(struct executor *executor, const struct executor_setup *setup);

/* All ranks call it together. Close the executor even if this fails. */
rondo_status executor_open(struct executor *executor, const struct executor_setup *setup);

/* ---- For open.c ---- */

extern const struct executor_ops host_executor_ops;
extern const struct executor_ops staging_executor_ops;

/* Ringing the doorbell tells the proxy that a call is being enqueued. */
rondo_status staging_open(struct executor *executor, struct doorbell **doorbell);

#endif
