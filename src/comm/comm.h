/* A communicator, as the files of this folder see it. */
#ifndef RONDO_COMM_COMM_H
#define RONDO_COMM_COMM_H

#include "algo/algo.h"
#include "bootstrap/unique_id.h"
#include "comm/cluster.h"
#include "comm/inner.h"
#include "comm/premul.h"
#include "comm/recipes.h"
#include "comm/stall.h"
#include "comm/watch.h"
#include "exec/gpu/executor.h"
#include "exec/host/executor.h"
#include "monitor/health.h"
#include "monitor/monitor.h"
#include "peers/segment.h"
#include "plan/placement.h"
#include "progress/proxy.h"
#include "util/handles.h"

/* What a communicator is made with. One that is derived from it inherits these. */
struct comm_options {
    char name[COMM_NAME_BYTES];
    bool nonblocking;
    bool is_inner; /* the library's own: whoever made it reports its errors */
    int max_blocks;
    struct gpu_device device;
    struct settings settings;
    struct algo_policy policy;
};

/* A shrink that succeeded or is under way. One that failed is tried again under its number. */
struct shrinkage {
    uint64_t exclusion; /* a hash of the set */
    uint64_t number;    /* among those with that set */
    atomic_bool has_failed;
    struct shrinkage *next;
};

struct rondo_comm {
    union {
        struct health health;
        struct { /* the same, for code that has yet to use `health` */
            _Atomic rondo_status status;
            struct failure failure;
            atomic_bool revoked;
            pthread_mutex_t status_lock;
        };
    };

    rondo_comm *handle; /* what users hold, and the public calls take: see util/handles.h */
    unsigned fork_generation;
    bool finalized;
    bool revoked_by_shrink; /* which leaves it fit to be finalized */
    bool is_ferried; /* on a device, but its operations run on the host executor, by the proxy */
    int rank;
    int rank_count;
    int core_count;
    int ranks_per_core; /* on this machine, rounded up */
    struct peer *entry; /* this rank's */
    struct proxy *proxy;
    uint32_t collective_calls;
    uint32_t transfer_count;
    uint32_t *transfer_calls; /* sends to each rank, then receives from each */

    struct peer_table peers;
    struct host_executor host;
    struct gpu_executor *gpu; /* NULL on a host communicator */
    struct recipes recipes;
    struct premul_table premuls;
    struct jobs *jobs;            /* NULL until the first request */
    atomic_bool jobs_are_awaited; /* no more will come */

    struct comm_options options;
    struct segment *segment;
    struct cluster cluster;
    struct monitored_rank monitored;
    struct watch watch;
    struct stall stall;
    struct traced_comm traced;
    struct unique_id id;
    struct unique_id meeting_place; /* of this host's ranks */
    struct process vanished_hub;
    bool is_derived;   /* by a split, a shrink or a growth */
    int *parent_ranks; /* of those of its ranks that the parent has; NULL without a parent */
    struct subgroup *subgroup; /* or NULL */
    bool is_shrunk; /* until it is set up, messages then give ranks the parent's numbers */
    struct shrinkage *shrinkages;
    struct attachment *_Atomic attachment;
    struct supervisor supervisor; /* of an inner communicator */
    const char *key;              /* of the (first) keyed operation that it is running, else NULL */

    bool is_signed_in;
    atomic_bool is_set_up;

    pthread_mutex_t setup_lock; /* held throughout the set-up, and to close */
    atomic_int references;      /* the handle's, and one for each task or set-up that names it */
    atomic_bool closed;         /* whoever sets it gives up the handle's reference */
    atomic_uint revocations;
    atomic_int running_lanes;    /* of host groups; an abort waits for them, as for a call */
    atomic_uint exchanges_begun; /* of notes, to split or to grow */
    atomic_uint exchanges_done;
    atomic_int background_exchanges; /* the non-blocking ones among those not done */
};

static inline bool comm_runs_on_gpu(const rondo_comm *comm) {
    return comm->gpu && !comm->is_ferried;
}

static inline rondo_status comm_check_usable(const rondo_comm *comm) {
    const rondo_status status = health_status(&comm->health);
    if (UNLIKELY(status == RONDO_IN_PROGRESS)) {
        return fail(RONDO_ERROR_ARGUMENT, "comm is still being made");
    }
    return status;
}

/* The check of a call that moves data. */
static inline rondo_status comm_check_ready(const rondo_comm *comm, const char *call) {
    RETURN_IF_FAILED(comm_check_usable(comm));
    return UNLIKELY(comm->finalized) ? fail(RONDO_ERROR_USAGE, "%s: comm was finalized", call)
                                     : RONDO_OK;
}

/* comm.c: its memory */
rondo_status comm_new(rondo_comm **comm, const struct comm_options *options);

bool attachment_is_busy(rondo_comm *comm);
void attachment_tell(rondo_comm *comm, enum attachment_event event);
rondo_status comm_create_inner(rondo_comm **inner, rondo_comm *parent,
                               const struct comm_options *options, uint64_t number);

static inline bool comm_awaits(const rondo_comm *comm, int rank) {
    return !comm->is_signed_in ||
           atomic_load(&comm->peers.entries[rank].presence) == PRESENCE_AWAITED;
}

/* Begins a call that cannot end the communicator. handle_leave ends it. */
static FORCED_INLINE rondo_status comm_enter(const rondo_comm *handle, rondo_comm **comm) {
    void *object;
    RETURN_IF_FAILED(handle_enter(handle, HANDLE_COMM, &object));
    *comm = object;
    return RONDO_OK;
}

/* What rondo_comm_error gives. */
rondo_status comm_error(const rondo_comm *comm);

/* join.c: meeting the other ranks */
struct setup;
rondo_status comm_join(const struct setup *setup);
struct deadline comm_deadline(const rondo_comm *comm, rondo_status (*check)(const void *),
                              const void *context);

/* leave.c */
rondo_status comm_revoke(rondo_comm *comm);

#endif
