/* The making of one communicator, which may run on a thread of its own. */
#pragma once

#include "bootstrap/rendezvous.h"
#include "comm/comm.h"

enum setup_kind {
    SETUP_NEW, /* from a unique id */
    SETUP_SPLIT,
    SETUP_GROW,
    SETUP_SHRINK,
    SETUP_DUP
};

struct setup {
    enum setup_kind kind;
    rondo_comm *comm; /* referenced; a stand-in for a rank with no color */
    rondo_comm **handle;
    struct unique_id id;

    /* For a communicator that is made from another */
    rondo_comm *parent;          /* referenced */
    int parent_rank_count;       /* how many of the first new ranks are the parent's */
    unsigned ticket;             /* of a split or a growth */
    unsigned parent_revocations; /* at the call: a later one ends it */
    bool keeps_parent_busy;      /* it counts among the parent's children in progress */
    struct shrink_record *shrink;
    int color;
    int key;

    /* For meeting the other ranks */
    struct deadline deadline;
    struct unique_id local_id; /* under which this host's ranks meet */
    struct local_root local_root;
    int file;          /* of this host's segment, or -1 */
    int64_t began_at;  /* 0 if all ranks come from the parent */
    bool needs_commit; /* some rank splits, grows or shrinks, so all succeed or none does */
    bool lacks_interface;
    bool has_called_root;

    pthread_t thread;
    struct setup *const *companions; /* all that one blocking call runs, this one included */
    size_t companion_count;
    rondo_status status;
};

/* Whether it begins with an all-gather among the parent's ranks. */
static inline bool setup_asks_parent(const struct setup *setup) {
    return setup->kind == SETUP_SPLIT || setup->kind == SETUP_GROW;
}

/* Call it before the error shows, since the user may then try again at once. */
static inline void setup_note_failure(const struct setup *setup) {
    if (setup->shrink) {
        atomic_store(&setup->shrink->has_failed, true);
    }
}

static inline struct deadline
comm_deadline(const rondo_comm *comm, rondo_status (*gives_up)(const void *), const void *context) {
    struct deadline deadline = stall_make_deadline(&comm->options.settings, comm->rank);
    deadline.check = gives_up;
    deadline.context = context;
    return deadline;
}

/* ---- setup_run.c: running set-ups ---- */

/* It makes the communicator too, in COMM_CREATING. `parent` is NULL for SETUP_NEW. */
rondo_status setup_new(struct setup **setup, enum setup_kind kind,
                       const struct comm_options *options, rondo_comm *parent, rondo_comm **handle);

/*
 * Runs one or more set-ups side by side, and frees each. It waits for the blocking ones, and clears
 * the handle of each that fails.
 */
rondo_status setups_run(struct setup *const *setups, size_t count);

/* Frees set-ups that never ran, and clears their handles. */
void setups_discard(struct setup *const *setups, size_t count);

/* ---- split.c: each finds a child's id, its rank and size, and its ranks in the parent ---- */

/* This one runs on the ticket that was taken on the caller's thread, and hands it on. */
rondo_status child_split_or_grow(struct setup *setup);
void child_take_ticket(struct setup *setup);
void child_pass_ticket(const struct setup *setup);

/* These two ask nobody, since the parent may have failed. */
rondo_status child_shrink(struct setup *setup, const struct rank_set *excluded);
void child_dup(struct setup *setup, uint64_t number);

/* Afterwards: if the ranks are a subgroup of the job, records their numbers in the job. */
rondo_status child_find_job_ranks(const struct setup *setup);

/* Likewise for a communicator that has no parent, if its config gives them. */
rondo_status comm_take_job_ranks(rondo_comm *comm, const rondo_comm_config *config);

/* ---- init.c: meets the other ranks, and ends in COMM_READY or COMM_CREATE_FAILED ---- */

rondo_status comm_init(struct setup *setup);

/* ---- multi_host.c: the steps that it takes because ranks may be on other hosts ---- */

/* Settles where the root is, and opens it if that is this rank's part. */
rondo_status multi_host_find_root(struct setup *setup);
struct unique_id multi_host_local_id(const rondo_comm *comm);

/* For the peer table's on_news, whose owner is the communicator. */
void multi_host_publish(void *owner);

/* For the local root, while ranks are awaited. They may be elsewhere, so it soon calls the root. */
rondo_status multi_host_seek_ranks(struct setup *setup, int64_t waited);

/* Fails if the root is needed and lost, or if the ranks of other hosts cannot get in. */
rondo_status multi_host_check(const struct setup *setup);

/* Once all ranks have come. If some are on other hosts, it connects to them and places them. */
rondo_status multi_host_connect(struct setup *setup, bool is_one_machine);

/* After a failure: calls the root, and stays until every rank has come there or the time is up. */
void multi_host_tell_others(struct setup *setup, int64_t until);

void multi_host_end_setup(struct setup *setup, rondo_status status);

/* After the monitor has let go of the communicator. */
void multi_host_close(rondo_comm *comm);

/* ---- tracing.c ---- */

/* Gives it a profiler plugin, if there is one. That may take long, so hold no lock but the
 * set-up's. */
void comm_open_profiler(rondo_comm *comm);

/* Makes it known to the profiler, once its executor is open. `parent` may be NULL. */
void comm_join_trace(rondo_comm *comm, const rondo_comm *parent);
