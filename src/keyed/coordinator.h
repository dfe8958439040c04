/*
 * One rank's keyed operations on one communicator. Users' threads post submissions to the
 * coordinator. Its worker negotiates them with the other ranks, and launches them.
 */
#pragma once

#include "comm/extension.h"
#include "keyed/scheduler.h"

struct bytes {
    char *data;
    size_t capacity;
};

enum worker_phase {
    WORKER_NEW,
    WORKER_SERVING,
    WORKER_STOPPED, /* its operations have ended, but streams may be held */
    WORKER_CLOSED   /* it waits for a reset */
};

/*
 * What the worker holds from one reset to the next. It belongs to the worker's thread or, while
 * there is none, to the holder of the coordinator's lock.
 */
struct keyed_worker {
    struct coordinator *coordinator;
    uint64_t generation;
    enum worker_phase phase;
    rondo_comm *control;      /* an inner communicator on the host, on which the ranks negotiate */
    rondo_comm *data;         /* the same, or one on the GPU */
    struct keyed_stream *gpu; /* NULL on the host */
    cu_stream stream;         /* likewise */

    /* A submission passes through these in turn. */
    struct submissions unsent;
    struct submissions sent;
    struct scheduler scheduler;
    struct batch batch;

    bool has_priorities; /* among the unsent */
    struct bytes outgoing;
    struct bytes incoming;
    struct fusion_limits limits;
    char *fusion_buffer; /* for an input and an output of `batch_bytes` each */

    uint64_t round_count;
    int64_t last_round; /* when the latest ended */
    int64_t last_news;  /* when a round last brought or launched something */
    int64_t next_review;
    int64_t warn_at;    /* see stall_review */
    int64_t give_up_at; /* on the last round, once the coordinator is closing */
};

/*
 * The atomics change only under `lock`. After each change the doorbell is woken, and a thread is
 * started if the last has ended. A thread ends only if it finds nothing to do while it holds the
 * lock, so no change is missed. `failure` is written before `has_failed`, and stays as it is for as
 * long as any operation is pending.
 */
struct coordinator {
    struct extension extension;
    rondo_keyed handle;             /* the communicator's own */
    rondo_comm *parent;             /* a worker that has begun holds a reference */
    const struct peer_table *peers; /* the parent's */
    struct doorbell doorbell;

    pthread_mutex_t lock;
    struct submissions posted;
    bool has_priorities; /* among the posted */
    atomic_bool has_posted;
    _Atomic double timeout;      /* the parent's, at the latest submission */
    _Atomic uint64_t generation; /* counts the resets */
    atomic_bool has_failed;
    atomic_bool was_aborted; /* by the user, so that streams need no longer be held */
    atomic_bool is_closing;
    struct failure failure;
    bool is_failure_news; /* it has yet to be written to stderr */
    bool has_begun;
    bool has_thread;
    pthread_t thread;

    /* The worker sets these, without the lock. */
    atomic_bool has_met_all;
    atomic_bool may_use_gpu_buffers;
    struct keyed_worker worker;
};

/* ---- coordinator.c: for users' threads ---- */

/* Makes it on first use. */
rondo_status coordinator_of(rondo_comm *comm, struct coordinator **coordinator);

/* Has it meet the other ranks' coordinators, which its first submission does too. */
void coordinator_start(struct coordinator *coordinator);

/* Takes the submission over, unless it gives false: then there is an error to recall. */
bool coordinator_post(struct coordinator *coordinator, struct submission *submission);

void coordinator_abort(struct coordinator *coordinator, const char *text);
void coordinator_reset(struct coordinator *coordinator, const char *text);

/* ---- worker.c ---- */

/* Under the lock: sees that a thread runs the worker. If none can start, the coordinator fails. */
void worker_start(struct coordinator *coordinator);

/* Ends the worker for good. It waits for that, unless a callback is the caller. */
void worker_close(struct coordinator *coordinator);

/* ---- negotiation.c: one round, in which all ranks say what they have submitted ---- */

rondo_status negotiate(struct keyed_worker *worker, bool *has_news);

/* ---- launch.c: runs, or on a GPU enqueues, the worker's batch ---- */

struct fusion_limits launch_limits(const rondo_comm *data);
rondo_status launch_batch(struct keyed_worker *worker);

/* ---- gpu.c: the worker's stream, and the thread that completes what was launched on it ---- */

/* On the submitting thread: records how far `stream` must get before the operation may run. */
rondo_status submission_mark_input(struct submission *submission, cu_context context,
                                   cu_stream stream);

/* Sets the worker's stream and fusion buffer. Even on failure there may be a stream to close. */
rondo_status keyed_stream_open(struct keyed_worker *worker);

/* In the GPU's context, before and after a batch is enqueued. The second takes the batch over. */
rondo_status keyed_stream_begin_batch(struct keyed_stream *gpu, const struct submissions *batch);
rondo_status keyed_stream_end_batch(struct keyed_stream *gpu, struct submissions *batch);

bool keyed_stream_is_idle(const struct keyed_stream *gpu);

/* Waits until all that was launched has finished or failed, and ends the thread until the next. */
void keyed_stream_finish(struct keyed_stream *gpu);

/* After that, and after the data communicator has let the stream go. */
void keyed_stream_close(struct keyed_stream *gpu);

/* ---- stalls.c: hands the keys that wait to the stall reporter ---- */

/* `unheard` are the ranks that keep this one from hearing more, or NULL. */
void stalls_review(struct keyed_worker *worker, const struct rank_set *unheard);
void stalls_withdraw(struct keyed_worker *worker);

/* ---- failure.c: the one error that stands until a reset ---- */

/* Under the lock. The first error stands. */
void coordinator_record_failure(struct coordinator *coordinator, rondo_status status,
                                const char *text);

/* For the worker's threads. It does nothing to a later generation. */
void coordinator_fail(struct coordinator *coordinator, uint64_t generation, rondo_status status,
                      const char *text);

/* Gives the error that stands, if there is one. With `is_shown`, it reaches stderr once. */
rondo_status coordinator_recall(struct coordinator *coordinator, bool is_shown,
                                struct failure *failure);

/* Before the user gets that error. An idle rank's, as when a peer is done, causes nothing. */
void coordinator_post_cause(const struct coordinator *coordinator, const struct failure *failure);

/* Fails the submissions with the error that stands. */
void coordinator_fail_submissions(struct coordinator *coordinator, struct submissions *list);

/* Whether this generation has failed, and whether the user has aborted it. */
bool worker_has_failed(const struct keyed_worker *worker);
bool worker_was_aborted(const struct keyed_worker *worker);

/* Gives the inner communicator the coordinator's error, through which the peers learn of it. */
void worker_pass_on_failure(const struct keyed_worker *worker, rondo_comm *inner);
