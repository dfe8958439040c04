/* A communicator, as the files of this folder see it. */
#pragma once

#include "algo/algo.h"
#include "bootstrap/unique_id.h"
#include "comm/extension.h"
#include "comm/life_cycle.h"
#include "comm/saved_inputs.h"
#include "exec/executor.h"
#include "gpu/device.h"
#include "monitor/monitor.h"
#include "monitor/remote/overlay.h"
#include "monitor/stall.h"
#include "peers/segment.h"
#include "plan/placement.h"
#include "transport/transport.h"
#include "util/handles.h"

/* What a communicator is made with. Its children inherit these. */
struct comm_options {
    char name[COMM_NAME_BYTES];
    bool nonblocking;
    bool is_inner; /* the library's own: whoever made it reports its errors */
    int max_blocks;
    struct gpu_device device;
    struct settings settings;
    struct algo_policy policy;
};

/* What it has because its ranks may be on several hosts. */
struct multi_host {
    struct overlay overlay;
    struct transport network;
    struct placement *placement;           /* NULL on one host */
    struct address_list *address_lists;    /* of every rank */
    struct channel_wishes *channel_wishes; /* likewise */
    int spare_cores;
    struct plugin_instance *plugin; /* NULL for TCP */
    bool has_given_up_plugin;       /* it did not work here, or in an ancestor */
};

/* Its PreMulSum operators. */
struct premul_table {
    /* Against keyed calls, which any thread may make. Ordinary ones read without it. */
    pthread_mutex_t lock;
    struct premul *entries;
    int capacity;
    int first_handle; /* differs between communicators, so that a stray handle is caught */
};

/* A shrink that succeeded or is under way. One that failed is tried again under its number. */
struct shrink_record {
    uint64_t exclusion; /* a hash of the set */
    uint64_t number;    /* among those with that set */
    atomic_bool has_failed;
    TAILQ_ENTRY(shrink_record) link;
};

/* How it keeps track of the communicators that are made from it. */
struct children {
    /* Splits and growths take tickets, and run their all-gathers in that order. */
    atomic_uint next_ticket;
    atomic_uint serving;
    atomic_uint revocations; /* each ends the splits and growths that began before it */
    atomic_int in_progress;  /* non-blocking ones, for which it gives RONDO_IN_PROGRESS */
    TAILQ_HEAD(, shrink_record) shrinks;
};

struct rondo_comm {
    _Atomic enum comm_state state;
    rondo_comm *handle; /* what users hold, and the public calls take: see util/handles.h */
    unsigned fork_generation;
    int rank;
    int rank_count;
    int ranks_per_core; /* on this machine, rounded up */

    /* What the monitor reads of an idle communicator lies together, for fewer cache misses. */
    struct monitored_rank monitored;
    struct wait_hooks wait_hooks; /* of an inner communicator */
    atomic_bool has_wait_hooks;   /* set after it, since the monitor is already looking */
    struct peer_table peers;
    struct health health;
    struct executor executor;

    struct premul_table premuls;
    struct comm_options options;
    struct segment *segment;
    struct multi_host remote;
    struct stall stall;
    struct traced_comm traced;
    struct unique_id id;

    struct subgroup *subgroup; /* or NULL */
    struct children children;

    struct extension *_Atomic extension;
    const char *key; /* of the (first) keyed operation that it is running, else NULL */

    pthread_mutex_t setup_lock; /* held throughout the set-up */
    /* One for each task or set-up that names it, and the handle's, which EVENT_CLOSE gives up. */
    atomic_int references;
    int parent_ranks[]; /* of those of its ranks that the parent has, if there is one */
};

/* Ask on the set-up's thread, under the health's lock, or after the set-up. */
static inline bool comm_is_attached(const rondo_comm *comm) {
    return comm->health.peers != NULL;
}

/* Likewise. */
static inline bool comm_awaits(const rondo_comm *comm, int rank) {
    return !comm_is_attached(comm) ||
           atomic_load(&comm->peers.entries[rank].liveness.presence) == PRESENCE_AWAITED;
}

/* Begins a call that cannot end the communicator. handle_leave ends it. */
static FORCED_INLINE rondo_status comm_enter(const rondo_comm *handle, rondo_comm **comm) {
    void *object;
    RETURN_IF_FAILED(handle_enter(handle, HANDLE_COMM, &object));
    *comm = object;
    return RONDO_OK;
}

/* Whether its state allows the call. */
static inline rondo_status comm_check(const rondo_comm *comm, enum comm_call call) {
    return life_cycle_check(atomic_load(&comm->state), &comm->health, call, "");
}

/* calls.c: for a call that cannot run by itself. It ends the wait of an abort for the call. */
rondo_status comm_run_as_group(rondo_comm *comm, const struct operation *operation);

/* comm.c: what rondo_comm_error gives. */
rondo_status comm_error(const rondo_comm *comm);

/* What it takes for a group whose buffers overlap to come out right. */
struct remedy {
    struct saved_inputs saved; /* which the sends read */
    bool runs_local_first;     /* the queues that need no peer must end before the others start */
};

/*
 * overlap.c: refuses an overlap that has no remedy. Transfers with oneself must be paired. With a
 * NULL `remedy` it only checks, and touches no buffer.
 */
rondo_status overlap_resolve(const struct task_queue *queues, size_t queue_count, size_t task_count,
                             struct remedy *remedy);

/* premul.c: copies the operator into the operation, which may then outlive it. */
rondo_status premul_apply(const struct premul_table *table, rondo_op op,
                          struct operation *operation);

/* teardown.c: waits until its work is done or has failed, and gives comm_error. */
rondo_status comm_drain(rondo_comm *comm);

/* teardown.c: ends its work, once EVENT_REVOKE or EVENT_REVOKE_BY_SHRINK has happened. */
void comm_finish_revocation(rondo_comm *comm);
