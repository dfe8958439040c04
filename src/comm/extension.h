/*
 * A communicator as the layer above sees it: opaque, and used only through these functions. Unlike
 * the public calls they take the object, which comm_acquire or comm_enter_usable finds.
 */
#pragma once

#include "comm/group.h"
#include "exec/operation.h"
#include "gpu/driver.h"
#include "monitor/stall.h"
#include "rondo.h"

struct peer_table;
struct rank_set;
struct settings;
struct traced_comm;

/* ---- Holding it ---- */

/* Gives a reference, which keeps the memory but keeps no abort waiting. */
rondo_status comm_acquire(const rondo_comm *handle, rondo_comm **comm);
void comm_retain(rondo_comm *comm);
void comm_release(rondo_comm *comm);

/* Begins a call on one that is made and has no error. If it succeeds, handle_leave ends it. */
rondo_status comm_enter_usable(const rondo_comm *handle, rondo_comm **comm);

/* ---- Asking it ---- */

/* RONDO_IN_PROGRESS, RONDO_OK, or the error, which then becomes this thread's last error. */
rondo_status comm_current_status(const rondo_comm *comm);

/* These two leave the thread's last error alone. */
bool comm_has_failed(const rondo_comm *comm);
bool comm_is_set_up(const rondo_comm *comm);

/* While it is being made: adds the ranks that have yet to come. */
void comm_find_absent(rondo_comm *comm, struct rank_set *absent);

rondo_comm *comm_handle(const rondo_comm *comm);
const struct peer_table *comm_peers(const rondo_comm *comm);
const struct settings *comm_settings(const rondo_comm *comm);
const struct traced_comm *comm_traced(const rondo_comm *comm);
cu_context comm_gpu_context(const rondo_comm *comm);  /* NULL on the host */
bool comm_is_of_this_process(const rondo_comm *comm); /* false in a forked child */

/* Whether its ranks are on several hosts, or share cores. */
bool comm_has_slow_links(const rondo_comm *comm);

/* ---- Running on it: the two halves of a public call. Any thread may check. ---- */

rondo_status comm_check_operation(const rondo_comm *comm, struct operation *operation, rondo_op op);
rondo_status comm_run_collective(rondo_comm *comm, struct operation *operation);

/* ---- Collectives with uneven counts ---- */

/* One buffer, cut into a block for each rank. */
struct blocks {
    const char *name;
    const char *buffer;
    const size_t *counts;
    const size_t *offsets; /* NULL: packed in rank order */
    size_t packed_offset;
};

/* Call it for each rank in turn. A NULL buffer is left for the send or receive to refuse. */
rondo_status blocks_next(struct blocks *blocks, int rank, rondo_type type, char **block);

/* Refuses what a group would, of a send to each rank and then a receive from each. */
rondo_status uneven_check(const rondo_comm *comm, enum kind kind,
                          const struct operation *transfers);

/* ---- Ending it ---- */

/* Keeps the first error, tells the other ranks, and returns the error that stands. */
rondo_status comm_record_failure(rondo_comm *comm, rondo_status status, const char *text);

void comm_release_streams_if_failed(rondo_comm *comm);
rondo_status comm_destroy_now(rondo_comm *comm); /* even in a group */
rondo_status comm_abort(rondo_comm *comm);

/* ---- Following its life cycle, as an MPI attribute does ---- */

enum extension_event {
    EXTENSION_END_WORK,        /* the communicator was revoked, or has failed and is being closed */
    EXTENSION_RELEASE_STREAMS, /* of work that has failed */
    EXTENSION_CLOSE,
    EXTENSION_FREE
};

struct extension {
    bool (*is_busy)(struct extension *extension); /* finalize and destroy wait while it is */
    void (*hear)(struct extension *extension, enum extension_event event);
};

/* A communicator takes only one. Both give the one that it has, or NULL. */
struct extension *comm_extend(rondo_comm *comm, struct extension *extension);
struct extension *comm_extension(const rondo_comm *comm);

/* ---- Inner communicators: the library's own, whose maker reports their errors ---- */

/*
 * Starts to make one of the parent's ranks, as MPI_Comm_idup does, but with no use of the parent's
 * links. Poll comm_current_status until it is made. All ranks give the same `number`, and never
 * again. One that `is_on_host` waits for its ranks without a warning or a time limit.
 */
rondo_status comm_dup(rondo_comm **inner, rondo_comm *parent, bool is_on_host, uint64_t number);

void comm_set_wait_hooks(rondo_comm *inner, struct wait_hooks wait_hooks);

/* For the trace: the key of the operations that follow, or NULL. */
void comm_set_key(rondo_comm *inner, const char *key);

/* For GPU ranks that are sure to make each call together: none outruns another in its context. */
void comm_keep_streams_in_step(rondo_comm *inner);
