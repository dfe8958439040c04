/*
 * The worker meets the other ranks, then negotiates and launches in turn. Its thread ends when
 * there is nothing to do. The next thread goes on from the same phase.
 */
#include "keyed/coordinator.h"
#include "util/backoff.h"
#include "util/log.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <stdlib.h>

/* After this much the ranks negotiate again, so that an urgent key waits for no long queue. */
#define BYTES_PER_ROUND (8 * MIB)

enum {
    ROUNDS_PER_CYCLE_SEARCH = 64 /* while the news never stops */
};

typedef bool worker_condition(const struct keyed_worker *worker);

static bool is_closing(const struct keyed_worker *worker) {
    return atomic_load(&worker->coordinator->is_closing);
}

static bool is_over(const struct keyed_worker *worker) {
    return worker_has_failed(worker) || is_closing(worker);
}

/* Passes a result through. An error, which is the thread's last, fails the coordinator. */
static rondo_status check(const struct keyed_worker *worker, rondo_status status) {
    if (status > RONDO_IN_PROGRESS) {
        coordinator_fail(worker->coordinator, worker->generation, status, rondo_last_error());
    }
    return status;
}

static void check_parent(const struct keyed_worker *worker) {
    struct coordinator *coordinator = worker->coordinator;
    const rondo_status status = comm_current_status(coordinator->parent);
    if (status != RONDO_OK) {
        coordinator_fail(coordinator, atomic_load(&coordinator->generation), status,
                         rondo_last_error());
    }
}

static void sleep_unless(const struct keyed_worker *worker, worker_condition *condition,
                         int64_t limit) {
    struct doorbell *doorbell = &worker->coordinator->doorbell;
    doorbell_arm(doorbell);
    if (!condition(worker)) {
        doorbell_sleep(doorbell, limit);
    }
    doorbell_disarm(doorbell);
}

/*
 * If the condition is still false, this thread gives the worker up and must touch it no more. Every
 * condition holds once the coordinator is closing, so a thread is either detached or joined.
 */
static bool leave_unless(const struct keyed_worker *worker, worker_condition *condition) {
    struct coordinator *coordinator = worker->coordinator;
    pthread_mutex_lock(&coordinator->lock);
    const bool leaves = !condition(worker);
    if (leaves) {
        coordinator->has_thread = false;
        pthread_detach(coordinator->thread);
    }
    pthread_mutex_unlock(&coordinator->lock);
    return leaves;
}

/* What was posted may be a later generation's, which is taken only if that has failed too. */
static void take_posted(struct keyed_worker *worker, bool to_fail_it) {
    struct coordinator *coordinator = worker->coordinator;
    pthread_mutex_lock(&coordinator->lock);
    if (to_fail_it ? atomic_load(&coordinator->has_failed) : !worker_has_failed(worker)) {
        worker->has_priorities = coordinator->has_priorities ||
                                 (worker->has_priorities && !TAILQ_EMPTY(&worker->unsent));
        TAILQ_CONCAT(&worker->unsent, &coordinator->posted, in_list);
        coordinator->has_priorities = false;
        atomic_store(&coordinator->has_posted, false);
    }
    pthread_mutex_unlock(&coordinator->lock);
}

static void fail_unsent(struct keyed_worker *worker) {
    take_posted(worker, true);
    coordinator_fail_submissions(worker->coordinator, &worker->unsent);
}

/* ---- Meeting the other ranks ---- */

/* Of the ranks that are gone, one that went of itself is blamed before one that had an error. */
static rondo_status check_ranks_are_there(const struct keyed_worker *worker,
                                          const struct peer_table *peers) {
    RETURN_IF_FAILED(comm_current_status(worker->coordinator->parent));
    int blamed = -1;
    for (int rank = peers->rank_count - 1; rank >= 0; rank--) {
        if (rank != peers->rank && peer_is_gone(peers, rank) &&
            (blamed < 0 || !cause_stands(peers, rank))) {
            blamed = rank;
        }
    }
    if (blamed < 0) {
        return RONDO_OK;
    }
    struct text text = {0};
    const rondo_status status = peer_explain_absence(peers, blamed, &text);
    status_remember(text.string);
    return status;
}

/* `known` is a table of the same ranks, which tells of those that will never come. */
static rondo_status await_inner(struct keyed_worker *worker, rondo_comm *inner,
                                const struct peer_table *known, worker_condition *gives_up) {
    const int64_t start = clock_now();
    while (comm_current_status(inner) == RONDO_IN_PROGRESS && !gives_up(worker)) {
        RETURN_IF_FAILED(check_ranks_are_there(worker, known));
        struct rank_set absent = {0};
        comm_find_absent(inner, &absent);
        stalls_review(worker, &absent);
        fail_unsent(worker);
        const int64_t pause = (clock_now() - start) / 8;
        sleep_unless(worker, gives_up, pause < LONGEST_SET_UP_PAUSE ? pause : LONGEST_SET_UP_PAUSE);
    }
    /* Ranks give up on a set-up when they miss one, so its own error may name any of them. */
    const int64_t deadline = clock_now() + TIME_TO_HEAR_OF_A_LOSS;
    while (comm_current_status(inner) == RONDO_ERROR_PEER && !is_over(worker) &&
           clock_now() < deadline) {
        RETURN_IF_FAILED(check_ranks_are_there(worker, known));
        sleep_unless(worker, is_over, POLL_PERIOD);
    }
    return comm_current_status(inner);
}

/* During a long wait on the control communicator. */
static rondo_status on_long_wait(void *context, int suspect) {
    struct keyed_worker *worker = &((struct coordinator *)context)->worker;
    struct rank_set unheard = {0};
    rank_set_add(&unheard, suspect);
    check_parent(worker);
    stalls_review(worker, &unheard);
    if (is_closing(worker) && worker->give_up_at == 0) {
        worker->give_up_at = clock_now() + LAST_ROUND_LIMIT;
    }
    if (worker_has_failed(worker)) {
        worker_pass_on_failure(worker, worker->control);
    } else if (is_closing(worker) && clock_now() > worker->give_up_at) {
        comm_record_failure(worker->control, RONDO_ERROR_USAGE, "the communicator was destroyed");
    }
    return comm_current_status(worker->control);
}

/* On the monitor thread. A thread that is about to end asks the same, under the same lock. */
static void wake_for_peers(void *context) {
    struct coordinator *coordinator = context;
    pthread_mutex_lock(&coordinator->lock);
    if (!coordinator->has_thread && !atomic_load(&coordinator->is_closing) &&
        coordinator->worker.phase == WORKER_SERVING &&
        peers_need_this_rank(comm_peers(coordinator->worker.control))) {
        worker_start(coordinator);
    }
    pthread_mutex_unlock(&coordinator->lock);
}

static rondo_status open_data(struct keyed_worker *worker) {
    rondo_comm *parent = worker->coordinator->parent;
    if (!comm_gpu_context(parent)) {
        worker->data = worker->control;
        worker->limits = launch_limits(worker->data);
        worker->fusion_buffer = aligned_alloc(CACHE_LINE, 2 * worker->limits.batch_bytes);
        return worker->fusion_buffer ? RONDO_OK : fail_no_memory("fused operations");
    }
    RETURN_IF_FAILED(comm_dup(&worker->data, parent, false, 2 * worker->generation + 1));
    RETURN_IF_FAILED(await_inner(worker, worker->data, comm_peers(worker->control), is_over));
    worker->limits = launch_limits(worker->data);
    return keyed_stream_open(worker);
}

/*
 * RONDO_IN_PROGRESS means that the worker was over first. The control communicator is awaited even
 * after an abort, since the peers can be told only once they have been met.
 */
static rondo_status open_worker(struct keyed_worker *worker) {
    struct coordinator *coordinator = worker->coordinator;
    RETURN_IF_FAILED(scheduler_open(&worker->scheduler, coordinator->peers));
    RETURN_IF_FAILED(comm_dup(&worker->control, coordinator->parent, true, 2 * worker->generation));
    RETURN_IF_FAILED(await_inner(worker, worker->control, coordinator->peers, is_closing));
    comm_set_wait_hooks(
        worker->control,
        (struct wait_hooks){.check = on_long_wait, .wake = wake_for_peers, .context = coordinator});
    RETURN_IF_FAILED(is_over(worker) ? RONDO_IN_PROGRESS : open_data(worker));
    atomic_store(&coordinator->has_met_all, true);
    return RONDO_OK;
}

/* ---- Serving ---- */

static bool has_own_work(const struct keyed_worker *worker) {
    return atomic_load(&worker->coordinator->has_posted) || is_over(worker);
}

/* A peer that has begun the next round needs this rank in it. One that is gone fails a round. */
static bool has_any_work(const struct keyed_worker *worker) {
    return has_own_work(worker) || peers_need_this_rank(comm_peers(worker->control));
}

/*
 * A round ends when every rank has joined it, so the question is who waits here for its own user,
 * and who waits in the round for the others.
 */
static int64_t time_until_round(const struct keyed_worker *worker, int64_t quiet_for) {
    const struct scheduler *scheduler = &worker->scheduler;
    if (!TAILQ_EMPTY(&worker->unsent) || ready_peek(&scheduler->ready, 0)) {
        return 0;
    }
    /* No key can become complete before a rank that is not ahead submits one. */
    if (!scheduler_is_ahead(scheduler, scheduler->peers->rank)) {
        return SLOW_ROUND_PERIOD;
    }
    for (int rank = 0; rank < scheduler->peers->rank_count; rank++) {
        if (!scheduler_is_ahead(scheduler, rank)) {
            return 0;
        }
    }
    /* Each rank has a key that another lacks, so the next move could be anyone's. */
    return quiet_for / 8 < LONGEST_ROUND_PAUSE ? quiet_for / 8 : LONGEST_ROUND_PAUSE;
}

static void await_own_work(struct keyed_worker *worker, int64_t now, int64_t due) {
    struct backoff backoff =
        backoff_start(&worker->coordinator->doorbell, KEYED_STAYS_AWAKE_FOR, true);
    for (; now < due && !has_own_work(worker); now = clock_now()) {
        if (now - worker->last_news < KEYED_STAYS_AWAKE_FOR) {
            backoff_pause(&backoff);
        } else {
            sleep_unless(worker, has_own_work, due - now);
        }
    }
    backoff_end(&backoff);
}

static bool must_stay_for_peers(const struct keyed_worker *worker) {
    return (worker->gpu && !keyed_stream_is_idle(worker->gpu)) ||
           (trace_is_on() && clock_now() - worker->last_news < IDLE_LIMIT_WHILE_TRACING);
}

/* Waits until the next round is due. False if this thread has left the worker instead. */
static bool await_round(struct keyed_worker *worker) {
    const int64_t now = clock_now();
    if (!TAILQ_EMPTY(&worker->unsent) || !TAILQ_EMPTY(&worker->scheduler.keys.uses)) {
        await_own_work(worker, now, now + time_until_round(worker, now - worker->last_news));
        return true;
    }
    await_own_work(worker, now, worker->last_news + KEYED_IDLE_LIMIT);
    while (!has_any_work(worker) && must_stay_for_peers(worker)) {
        sleep_unless(worker, has_own_work, KEYED_IDLE_LIMIT);
        check_parent(worker);
    }
    if (has_any_work(worker)) {
        return true;
    }
    stalls_withdraw(worker);
    if (worker->gpu) {
        keyed_stream_finish(worker->gpu);
        /* A failure of the last operations would leave their buffers in use. */
        if (worker_has_failed(worker)) {
            return true;
        }
        atomic_store(&worker->coordinator->may_use_gpu_buffers, false);
    }
    return !leave_unless(worker, has_any_work);
}

static void fail_dropped(struct keyed_worker *worker) {
    for (struct submission *dropped; (dropped = submissions_pop(&worker->scheduler.dropped));) {
        struct failure failure = {.status = RONDO_ERROR_ABORTED};
        if (dropped->owner) {
            pthread_mutex_lock(&dropped->owner->lock);
            failure = dropped->owner->failure;
            pthread_mutex_unlock(&dropped->owner->lock);
        }
        submission_fail(dropped, failure.status, failure.text);
    }
}

static void refuse_batch(struct keyed_worker *worker) {
    struct batch *batch = &worker->batch;
    struct submission *refused = submissions_pop(&batch->members);
    struct text name = {0};
    handle_name_key(refused->owner, submission_key(refused), &name);
    log_error("on rank %d: %s: %s", worker->coordinator->peers->rank, name.string,
              batch->refusal.string);
    submission_fail(refused, batch->status, batch->refusal.string);
}

/* Only each rank knows its buffers, and all must decide alike. */
static rondo_status vote(const struct keyed_worker *worker, struct use *use) {
    const int32_t own = scheduler_vote(&worker->scheduler, use);
    return rondo_all_reduce(comm_handle(worker->control), &own, &use->first_to_read_unwritten, 1,
                            RONDO_INT32, RONDO_MIN, NULL);
}

static rondo_status launch_ready(struct keyed_worker *worker) {
    struct batch *batch = &worker->batch;
    size_t bytes = 0;
    while (bytes < BYTES_PER_ROUND && ready_peek(&worker->scheduler.ready, 0) &&
           !worker_has_failed(worker)) {
        struct use *next = ready_peek(&worker->scheduler.ready, 0);
        if (next->refused_blocker) {
            RETURN_IF_FAILED(vote(worker, next));
        }
        RETURN_IF_FAILED(scheduler_take(&worker->scheduler, &worker->limits, batch));
        if (batch->status != RONDO_OK) {
            refuse_batch(worker);
            continue;
        }
        RETURN_IF_FAILED(launch_batch(worker));
        bytes += batch->bytes;
    }
    return RONDO_OK;
}

static rondo_status run_round(struct keyed_worker *worker) {
    take_posted(worker, false);
    bool has_news;
    RETURN_IF_FAILED(negotiate(worker, &has_news));
    fail_dropped(worker);
    keys_forget_stale(&worker->scheduler.keys);
    if (++worker->round_count % ROUNDS_PER_CYCLE_SEARCH == 0 || !has_news) {
        RETURN_IF_FAILED(scheduler_break_cycles(&worker->scheduler));
    }
    has_news |= ready_peek(&worker->scheduler.ready, 0) != NULL;
    RETURN_IF_FAILED(launch_ready(worker));
    if (has_news) {
        worker->last_news = clock_now();
    }
    stalls_review(worker, NULL);
    return RONDO_OK;
}

/* True once the worker is over, and false if this thread has left it. */
static bool serve(struct keyed_worker *worker) {
    while (await_round(worker)) {
        check_parent(worker);
        if (is_over(worker) || check(worker, run_round(worker)) != RONDO_OK) {
            return true;
        }
    }
    return false;
}

/* ---- Ending ---- */

static void tell_peers(const struct keyed_worker *worker, rondo_comm *inner) {
    if (inner && worker_has_failed(worker) && comm_current_status(inner) == RONDO_OK) {
        worker_pass_on_failure(worker, inner);
    }
}

static void stop(struct keyed_worker *worker) {
    stalls_withdraw(worker);
    tell_peers(worker, worker->control);
    struct submissions *unlaunched = &worker->batch.members;
    scheduler_close(&worker->scheduler, unlaunched);
    TAILQ_CONCAT(unlaunched, &worker->sent, in_list);
    coordinator_fail_submissions(worker->coordinator, unlaunched);
    fail_unsent(worker);
    if (worker->gpu) {
        keyed_stream_finish(worker->gpu); /* what was launched may need nothing more from anyone */
    }
    tell_peers(worker, worker->data);
    worker->phase = WORKER_STOPPED;
}

static void close_inner(rondo_comm *inner) {
    if (inner && comm_current_status(inner) == RONDO_IN_PROGRESS) {
        comm_abort(inner);
    } else if (inner) {
        comm_destroy_now(inner);
    }
}

static void close_worker(struct keyed_worker *worker) {
    if (worker->data != worker->control) {
        close_inner(worker->data);
    }
    close_inner(worker->control);
    if (worker->gpu) {
        keyed_stream_close(worker->gpu);
    } else {
        free(worker->fusion_buffer);
    }
    free(worker->outgoing.data);
    free(worker->incoming.data);
    worker->phase = WORKER_CLOSED;
}

/* Closing a communicator on the GPU lets held streams go, which only the user may ask for. */
static bool may_close(const struct keyed_worker *worker) {
    return worker->data == worker->control || worker_was_aborted(worker) || is_closing(worker);
}

static bool is_replaced(const struct keyed_worker *worker) {
    return atomic_load(&worker->coordinator->generation) != worker->generation ||
           is_closing(worker);
}

/* True at the generation's end, and false if this thread has left the worker. */
static bool run_generation(struct keyed_worker *worker) {
    if (worker->phase == WORKER_NEW && check(worker, open_worker(worker)) != RONDO_OK) {
        stop(worker);
    } else if (worker->phase <= WORKER_SERVING) {
        worker->phase = WORKER_SERVING;
        if (!serve(worker)) {
            return false;
        }
        stop(worker);
    }
    if (worker->phase == WORKER_STOPPED) {
        /* An abort waits for the buffers, and must not depend on a thread that may not start. */
        while (atomic_load(&worker->coordinator->may_use_gpu_buffers) && !may_close(worker)) {
            sleep_unless(worker, may_close, ENDLESS_SLEEP);
        }
        if (leave_unless(worker, may_close)) {
            return false;
        }
        close_worker(worker);
    }
    return !leave_unless(worker, is_replaced);
}

/* ---- The thread ---- */

static void begin_generation(struct coordinator *coordinator, uint64_t generation) {
    struct keyed_worker *worker = &coordinator->worker;
    *worker = (struct keyed_worker){.coordinator = coordinator, .generation = generation};
    TAILQ_INIT(&worker->unsent);
    TAILQ_INIT(&worker->sent);
    TAILQ_INIT(&worker->batch.members);
}

/* Peers may be waiting in any generation, so none is skipped. */
static void run(struct coordinator *coordinator) {
    struct keyed_worker *worker = &coordinator->worker;
    while (worker->phase != WORKER_NEW || !is_closing(worker)) {
        if (!run_generation(worker)) {
            return;
        }
        fail_unsent(worker);
        begin_generation(coordinator, worker->generation + 1);
    }
    pthread_mutex_lock(&coordinator->lock);
    TAILQ_CONCAT(&worker->unsent, &coordinator->posted, in_list);
    pthread_mutex_unlock(&coordinator->lock);
    coordinator_fail_submissions(coordinator, &worker->unsent);
    comm_release(coordinator->parent);
}

static void *thread_main(void *coordinator) {
    is_keyed_thread = true;
    run(coordinator);
    return NULL;
}

void worker_start(struct coordinator *coordinator) {
    if (coordinator->has_thread || atomic_load(&coordinator->is_closing)) {
        return;
    }
    if (!coordinator->has_begun) {
        coordinator->has_begun = true;
        comm_retain(coordinator->parent);
        begin_generation(coordinator, 0);
    }
    const rondo_status status =
        thread_start(&coordinator->thread, "rondo-keyed", thread_main, coordinator);
    coordinator->has_thread = status == RONDO_OK;
    if (status != RONDO_OK) {
        coordinator_record_failure(coordinator, status, rondo_last_error());
    }
}

/* A worker without a thread has nothing pending, so the caller can end it without a callback. */
void worker_close(struct coordinator *coordinator) {
    pthread_mutex_lock(&coordinator->lock);
    atomic_store(&coordinator->is_closing, true);
    const bool has_thread = coordinator->has_thread;
    pthread_mutex_unlock(&coordinator->lock);
    doorbell_wake(&coordinator->doorbell);
    if (has_thread && is_keyed_thread) {
        pthread_detach(coordinator->thread);
    } else if (has_thread) {
        pthread_join(coordinator->thread, NULL);
    } else if (coordinator->has_begun) {
        run(coordinator);
    }
}
