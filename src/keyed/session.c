#include "keyed/session.h"

#include "comm/health.h"
#include "keyed/device.h"
#include "util/backoff.h"
#include "util/log.h"

#include <stdio.h>
#include <stdlib.h>

/* An idle rank joins a round this often, to hear of stalled keys and of failures. */
#define IDLE_PERIOD (250 * MILLISECOND)
#define LONGEST_POLL (10 * MILLISECOND)
/* Submissions come in bursts, and a sleeping manager would cost each of them a system call. */
#define STAY_AWAKE_FOR (200 * MICROSECOND)
#define PATIENCE_WHEN_CLOSING (500 * MILLISECOND)
#define TIME_TO_HEAR_OF_A_LOSS (250 * MILLISECOND)

/* After this much the ranks confer again, so that an urgent key does not wait for a long queue. */
#define BYTES_PER_ROUND (8 * MIB)

enum {
    ROUNDS_PER_CYCLE_SEARCH = 64 /* while the news never stops */
};

/* The flags are read before the generation: see manager_reset. */
static bool has_failed(const struct session *session) {
    const struct manager *manager = session->manager;
    return atomic_load(&manager->has_failed) ||
           atomic_load(&manager->generation) != session->generation;
}

bool session_was_aborted(const struct session *session) {
    const struct manager *manager = session->manager;
    return atomic_load(&manager->was_aborted) ||
           atomic_load(&manager->generation) != session->generation;
}

static bool is_closing(const struct session *session) {
    return atomic_load(&session->manager->is_closing);
}

static bool is_over(const struct session *session) {
    return has_failed(session) || is_closing(session);
}

/* Passes a result through. An error, which is the thread's last, fails the manager. */
static rondo_status note(const struct session *session, rondo_status status) {
    if (status > RONDO_IN_PROGRESS) {
        manager_fail(session->manager, session->generation, status, rondo_last_error());
    }
    return status;
}

static void check_parent(const struct session *session) {
    const rondo_status status = comm_status(session->manager->parent);
    if (status != RONDO_OK) {
        struct manager *manager = session->manager;
        manager_fail(manager, atomic_load(&manager->generation), status, rondo_last_error());
    }
}

void session_pass_on_failure(const struct session *session, rondo_comm *inner) {
    struct manager *manager = session->manager;
    pthread_mutex_lock(&manager->lock);
    const struct failure failure = manager->failure;
    pthread_mutex_unlock(&manager->lock);
    /* Of an abort, peers would hear no more than that. */
    const bool is_abort = failure.status == RONDO_ERROR_ABORTED;
    comm_record_failure(inner, is_abort ? RONDO_ERROR_USAGE : failure.status, failure.text);
}

static void sleep_unless(struct session *session, bool (*has_news)(const struct session *),
                         int64_t limit) {
    struct doorbell *doorbell = &session->manager->doorbell;
    doorbell_arm(doorbell);
    if (!has_news(session)) {
        doorbell_sleep(doorbell, limit);
    }
    doorbell_disarm(doorbell);
}

/* The mail may be a later generation's, which is taken only if that has failed too. */
static void take_mail(struct session *session, bool to_fail_it) {
    struct manager *manager = session->manager;
    pthread_mutex_lock(&manager->lock);
    if (to_fail_it ? atomic_load(&manager->has_failed) : !has_failed(session)) {
        queue_take_all(&session->unannounced, &manager->inbox);
        atomic_store(&manager->has_mail, false);
    }
    pthread_mutex_unlock(&manager->lock);
}

static void fail_unannounced(struct session *session) {
    take_mail(session, true);
    manager_fail_submissions(session->manager, &session->unannounced);
}

/* ---- Meeting the other ranks ---- */

/* Of the ranks that are gone, one that went of itself is blamed before one that had an error. */
static rondo_status check_ranks_are_there(const rondo_comm *comm) {
    int blamed = -1;
    for (int rank = comm->rank_count - 1; rank >= 0; rank--) {
        if (rank != comm->rank && peer_is_gone(&comm->peers, rank) &&
            (blamed < 0 || !cause_stands(&comm->peers, rank))) {
            blamed = rank;
        }
    }
    if (blamed < 0) {
        return RONDO_OK;
    }
    struct text text = {0};
    const rondo_status status = peer_explain_absence(&comm->peers, blamed, &text);
    status_remember(text.string);
    return status;
}

/* Ranks give up on a set-up when they miss one, so its own error may name any of them. */
static rondo_status explain_failed_set_up(struct session *session, const rondo_comm *inner,
                                          const rondo_comm *known) {
    const int64_t deadline = clock_now() + TIME_TO_HEAR_OF_A_LOSS;
    while (!is_over(session) && clock_now() < deadline) {
        RETURN_IF_FAILED(comm_status(session->manager->parent));
        RETURN_IF_FAILED(check_ranks_are_there(known));
        sleep_unless(session, is_over, MILLISECOND);
    }
    return comm_status(inner);
}

static void find_latecomers(rondo_comm *inner, struct rank_set *late) {
    pthread_mutex_lock(&inner->status_lock);
    for (int rank = 0; rank < inner->rank_count; rank++) {
        if (rank != inner->rank &&
            (!inner->is_signed_in ||
             atomic_load(&inner->peers.entries[rank].presence) == PRESENCE_AWAITED)) {
            rank_set_add(late, rank);
        }
    }
    pthread_mutex_unlock(&inner->status_lock);
}

/* `known` is a communicator of the same ranks, which tells of those that will never come. */
static rondo_status await_inner(struct session *session, rondo_comm *inner, const rondo_comm *known,
                                bool (*gives_up)(const struct session *)) {
    const int64_t start = clock_now();
    while (atomic_load(&inner->status) == RONDO_IN_PROGRESS && !gives_up(session)) {
        RETURN_IF_FAILED(comm_status(session->manager->parent));
        RETURN_IF_FAILED(check_ranks_are_there(known));
        struct rank_set late = {0};
        find_latecomers(inner, &late);
        stalls_review(session, &late);
        fail_unannounced(session);
        const int64_t pause = (clock_now() - start) / 8;
        sleep_unless(session, gives_up, pause < 5 * LONGEST_POLL ? pause : 5 * LONGEST_POLL);
    }
    const rondo_status status = comm_status(inner);
    return status == RONDO_ERROR_PEER ? explain_failed_set_up(session, inner, known) : status;
}

static rondo_status supervise(void *context, int suspect) {
    struct session *session = context;
    struct rank_set unheard = {0};
    rank_set_add(&unheard, suspect);
    check_parent(session);
    stalls_review(session, &unheard);
    if (is_closing(session) && session->give_up_at == 0) {
        session->give_up_at = clock_now() + PATIENCE_WHEN_CLOSING;
    }
    if (has_failed(session)) {
        session_pass_on_failure(session, session->control);
    } else if (is_closing(session) && clock_now() > session->give_up_at) {
        comm_record_failure(session->control, RONDO_ERROR_USAGE, "the communicator was destroyed");
    }
    return comm_status(session->control);
}

/* It goes on after an abort, since the peers can be told only once they have been met. */
static rondo_status open_control(struct session *session, struct comm_options options) {
    rondo_comm *parent = session->manager->parent;
    options.device = (struct gpu_device){.ordinal = RONDO_DEVICE_HOST};
    options.settings.warn_after = 0;
    options.settings.init_timeout = 0;
    RETURN_IF_FAILED(
        comm_create_inner(&session->control, parent, &options, 2 * session->generation));
    RETURN_IF_FAILED(await_inner(session, session->control, parent, is_closing));
    session->control->supervisor = (struct supervisor){.check = supervise, .context = session};
    return RONDO_OK;
}

static rondo_status open_data(struct session *session, const struct comm_options *options) {
    if (options->device.ordinal == RONDO_DEVICE_HOST) {
        session->data = session->control;
        session->limits = launch_limits(session->data);
        session->fusion_memory = aligned_alloc(CACHE_LINE, 2 * session->limits.batch_bytes);
        return session->fusion_memory ? RONDO_OK : fail_no_memory("fused operations");
    }
    RETURN_IF_FAILED(comm_create_inner(&session->data, session->manager->parent, options,
                                       2 * session->generation + 1));
    RETURN_IF_FAILED(await_inner(session, session->data, session->control, is_over));
    session->limits = launch_limits(session->data);
    return device_open(session);
}

/* RONDO_IN_PROGRESS means that the session ended first. */
static rondo_status open_session(struct session *session) {
    struct comm_options options = session->manager->options;
    const char *name = session->manager->options.name;
    snprintf(options.name, sizeof options.name, "%.100s%s(keyed)", name, name[0] ? " " : "");
    RETURN_IF_FAILED(open_control(session, options));
    if (is_over(session)) {
        return RONDO_IN_PROGRESS;
    }
    RETURN_IF_FAILED(open_data(session, &options));
    return agenda_open(&session->agenda, &session->manager->parent->peers);
}

/* ---- Serving ---- */

static bool has_work(const struct session *session) {
    return atomic_load(&session->manager->has_mail) || is_over(session);
}

/*
 * A round ends when every rank has joined it, so the question is who waits here for its own user,
 * and who waits in the round for the others.
 */
static int64_t time_until_round(const struct session *session, int64_t quiet_for) {
    const struct agenda *agenda = &session->agenda;
    if (session->unannounced.first || ready_peek(&agenda->ready)) {
        return 0;
    }
    /* No key can become complete before a rank that is not ahead submits one. */
    if (!agenda_is_ahead(agenda, session->control->rank)) {
        return IDLE_PERIOD;
    }
    for (int rank = 0; rank < session->control->rank_count; rank++) {
        if (!agenda_is_ahead(agenda, rank)) {
            return 0;
        }
    }
    /* Each rank has a key that another lacks, so the next move could be anyone's. */
    return quiet_for / 8 < LONGEST_POLL ? quiet_for / 8 : LONGEST_POLL;
}

static void await_round(struct session *session, int64_t last_news) {
    int64_t now = clock_now();
    const int64_t due = now + time_until_round(session, now - last_news);
    struct backoff backoff = backoff_start(&session->manager->doorbell, STAY_AWAKE_FOR, true);
    for (; now < due && !has_work(session); now = clock_now()) {
        if (now - last_news < STAY_AWAKE_FOR) {
            backoff_pause(&backoff);
        } else {
            sleep_unless(session, has_work, due - now);
        }
    }
    backoff_end(&backoff);
}

static void fail_dropped(struct session *session) {
    for (struct submission *dropped; (dropped = queue_pop(&session->agenda.dropped));) {
        struct failure failure = {.status = RONDO_ERROR_ABORTED};
        if (dropped->owner) {
            pthread_mutex_lock(&dropped->owner->lock);
            failure = dropped->owner->failure;
            pthread_mutex_unlock(&dropped->owner->lock);
        }
        struct queue alone = {0};
        queue_push(&alone, dropped);
        submissions_fail(&alone, failure.status, failure.text);
    }
}

static void refuse_batch(struct session *session) {
    struct batch *batch = &session->batch;
    const struct submission *refused = batch->members.first;
    struct text name = {0};
    handle_name_key(refused->owner, submission_key(refused), &name);
    log_error("on rank %d: %s: %s", session->control->rank, name.string, batch->refusal.string);
    submissions_fail(&batch->members, batch->status, batch->refusal.string);
}

/* Only each rank knows its buffers, and all must decide alike. */
static rondo_status vote(const struct session *session, struct use *use) {
    const int32_t own = agenda_vote(&session->agenda, use);
    return rondo_all_reduce(session->control->handle, &own, &use->first_to_read_unwritten, 1,
                            RONDO_INT32, RONDO_MIN, NULL);
}

static rondo_status launch_ready(struct session *session) {
    struct batch *batch = &session->batch;
    size_t bytes = 0;
    while (bytes < BYTES_PER_ROUND && ready_peek(&session->agenda.ready) && !has_failed(session)) {
        struct use *next = ready_peek(&session->agenda.ready);
        if (next->refused_blocker) {
            RETURN_IF_FAILED(vote(session, next));
        }
        RETURN_IF_FAILED(agenda_take(&session->agenda, &session->limits, batch));
        if (batch->status != RONDO_OK) {
            refuse_batch(session);
            continue;
        }
        RETURN_IF_FAILED(launch_batch(session));
        bytes += batch->bytes;
    }
    return RONDO_OK;
}

static rondo_status serve(struct session *session) {
    int64_t last_news = clock_now();
    for (uint64_t round = 1; !is_over(session); round++) {
        take_mail(session, false);
        bool has_news;
        RETURN_IF_FAILED(round_run(session, &has_news));
        fail_dropped(session);
        keys_forget_stale(&session->agenda.keys);
        if (!has_news || round % ROUNDS_PER_CYCLE_SEARCH == 0) {
            RETURN_IF_FAILED(agenda_break_cycles(&session->agenda));
        }
        has_news |= ready_peek(&session->agenda.ready) != NULL;
        RETURN_IF_FAILED(launch_ready(session));
        if (has_news) {
            last_news = clock_now();
        }
        stalls_review(session, NULL);
        await_round(session, last_news);
        check_parent(session);
    }
    return RONDO_OK;
}

/* ---- Ending ---- */

static void fail_unlaunched(struct session *session) {
    struct queue unlaunched = {0};
    queue_take_all(&unlaunched, &session->batch.members);
    agenda_close(&session->agenda, &unlaunched);
    queue_take_all(&unlaunched, &session->announced);
    manager_fail_submissions(session->manager, &unlaunched);
    fail_unannounced(session);
}

static bool is_released(const struct session *session) {
    return session_was_aborted(session) || is_closing(session);
}

static bool is_replaced(const struct session *session) {
    return atomic_load(&session->manager->generation) != session->generation || is_closing(session);
}

static void sleep_until(struct session *session, bool (*condition)(const struct session *)) {
    while (!condition(session)) {
        sleep_unless(session, condition, 3600 * SECOND);
    }
}

static void tell_peers(const struct session *session, rondo_comm *inner) {
    if (inner && has_failed(session) && atomic_load(&inner->status) == RONDO_OK) {
        session_pass_on_failure(session, inner);
    }
}

static void close_inner(rondo_comm *inner) {
    if (inner && atomic_load(&inner->status) == RONDO_IN_PROGRESS) {
        comm_abort(inner);
    } else if (inner) {
        comm_destroy_now(inner);
    }
}

static void close_session(struct session *session) {
    stalls_withdraw(session);
    tell_peers(session, session->control);
    fail_unlaunched(session);
    if (session->device) {
        device_finish(session->device); /* what was launched may need nothing more from anyone */
    }
    if (session->data != session->control) {
        tell_peers(session, session->data);
        sleep_until(session, is_released); /* closing it lets held streams go */
        close_inner(session->data);
    }
    close_inner(session->control);
    if (session->device) {
        device_close(session->device);
    } else {
        free(session->fusion_memory);
    }
    free(session->outgoing.data);
    free(session->incoming.data);
}

void session_run(struct manager *manager, uint64_t generation) {
    struct session session = {.manager = manager, .generation = generation};
    if (note(&session, open_session(&session)) == RONDO_OK) {
        atomic_store(&manager->has_met_all, true);
        note(&session, serve(&session));
    }
    close_session(&session);
    sleep_until(&session, is_replaced);
    fail_unannounced(&session);
}
