/* One rank's keyed operations on one communicator: what users' threads share with its thread. */
#ifndef RONDO_KEYED_MANAGER_H
#define RONDO_KEYED_MANAGER_H

#include "comm/comm.h"
#include "keyed/submission.h"

/*
 * The atomics change only under `lock`, and the doorbell is woken after each change. `failure` is
 * written before `has_failed`, and stays as it is for as long as any operation is pending.
 */
struct manager {
    struct attachment attachment;
    rondo_keyed handle; /* the communicator's own */
    rondo_comm *parent; /* the thread holds a reference */
    struct comm_options options;
    struct doorbell doorbell;

    pthread_mutex_t lock;
    struct queue inbox;
    atomic_bool has_mail;
    _Atomic double timeout;      /* the parent's, at the latest submission */
    _Atomic uint64_t generation; /* counts the resets */
    atomic_bool has_failed;
    atomic_bool was_aborted; /* by the user, so that streams need no longer be held */
    atomic_bool is_closing;
    struct failure failure;
    bool is_failure_news; /* it has yet to be written to stderr */
    bool has_thread;
    pthread_t thread;

    /* The thread sets these, without the lock. */
    atomic_bool has_met_all;
    atomic_bool may_use_gpu_buffers;
};

/* Makes it on first use. */
rondo_status manager_of(rondo_comm *comm, struct manager **manager);

/* A thread that cannot be started fails the manager. */
void manager_start(struct manager *manager);

/* Takes the submission over, unless it gives false: then there is an error to recall. */
bool manager_post(struct manager *manager, struct submission *submission);

/* Gives the error that stands, if there is one. With `is_shown`, it reaches stderr once. */
rondo_status manager_recall(struct manager *manager, bool is_shown, struct failure *failure);

/* Before the user gets that error. An idle manager's, as when a peer is done, causes nothing. */
void manager_post_cause(const struct manager *manager, const struct failure *failure);

void manager_abort(struct manager *manager, const char *text);
void manager_reset(struct manager *manager, const char *text);

/* For the manager's threads. It does nothing to a later generation. */
void manager_fail(struct manager *manager, uint64_t generation, rondo_status status,
                  const char *text);

/* Fails the submissions with the error that stands. */
void manager_fail_submissions(struct manager *manager, struct queue *queue);

#endif
