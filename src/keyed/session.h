/* What the manager's thread holds from one reset to the next. */
#ifndef RONDO_KEYED_SESSION_H
#define RONDO_KEYED_SESSION_H

#include "keyed/agenda.h"
#include "keyed/manager.h"

struct bytes {
    char *data;
    size_t capacity;
};

struct session {
    struct manager *manager;
    uint64_t generation;
    rondo_comm *control;   /* an inner communicator on the host, on which the ranks agree */
    rondo_comm *data;      /* the same, or one on the GPU */
    struct device *device; /* NULL on the host */

    /* A submission passes through these in turn. */
    struct queue unannounced;
    struct queue announced;
    struct agenda agenda;
    struct batch batch;

    struct bytes outgoing;
    struct bytes incoming;
    struct fusion_limits limits;
    char *fusion_memory; /* for an input and an output of `batch_bytes` each */

    int64_t heard_at; /* the end of the latest round */
    int64_t next_review;
    int64_t last_warning;
    unsigned warnings;
    int64_t give_up_at; /* on the last round, once the manager is closing */
};

/* session.c. Returns once the manager has been reset, or is closing. */
void session_run(struct manager *manager, uint64_t generation);

/* Whether the user has aborted this generation. Any thread may ask. */
bool session_was_aborted(const struct session *session);

/* Gives the inner communicator the manager's error, through which the peers learn of it. */
void session_pass_on_failure(const struct session *session, rondo_comm *inner);

/* round.c. All ranks tell each other what they have submitted since the last round. */
rondo_status round_run(struct session *session, bool *has_news);

/* launch.c. Runs, or on a GPU enqueues, the session's batch. */
struct fusion_limits launch_limits(const rondo_comm *data);
rondo_status launch_batch(struct session *session);

/*
 * stalls.c. Posts, warns of and times out keys that wait. `unheard` are the ranks that keep this
 * one from hearing more, or NULL.
 */
void stalls_review(struct session *session, const struct rank_set *unheard);
void stalls_withdraw(const struct session *session);

#endif
