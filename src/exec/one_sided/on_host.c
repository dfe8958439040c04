#include "exec/one_sided/on_host.h"

#include "exec/one_sided/put_thread.h"

/* Between two of these, a put looks whether it may go on. */
#define LARGEST_COPY MIB

rondo_status host_one_sided_listen(struct executor *executor, bool to_this_host) {
    struct one_sided *own = &executor->one_sided;
    if (!to_this_host && !placement_spans_hosts(own->placement)) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(put_thread_start(own, &executor->host.links, NULL));
    return to_this_host ? put_thread_listen_to_host(own) : RONDO_OK;
}

rondo_status host_one_sided_prepare(struct executor *executor, const struct operation *operation) {
    struct one_sided *own = &executor->one_sided;
    if (LIKELY(!placement_spans_hosts(own->placement))) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(host_one_sided_listen(executor, false));
    return one_sided_shares_host(own, operation->root) ? RONDO_OK
                                                       : put_thread_listen(own, operation->root);
}

static struct one_sided *one_sided_of(const struct host_run *run) {
    return &CONTAINER_OF(run->executor, struct executor, host)->one_sided;
}

static enum run_outcome end_run(struct host_run *run, rondo_status status) {
    run->status = status;
    return status == RONDO_OK ? RUN_DONE : RUN_FAILED;
}

/* ---- Puts. The run's `tile` counts the bytes that are sent. ---- */

/* Under the windows' lock. RONDO_IN_PROGRESS if this rank has not mapped the window. */
static rondo_status copy_some(struct host_run *run, const struct one_sided *own) {
    const struct operation *operation = run->operation;
    const struct window *window = windows_find_number(own->windows, operation->target.window);
    if (UNLIKELY(!window)) {
        return fail(RONDO_ERROR_USAGE, "put_signal: its window was deregistered before it ran");
    }
    char *start = window->parts[run->peer].address;
    if (!start) {
        return RONDO_IN_PROGRESS;
    }
    uint32_t *claim = one_sided_board(own, own->peers->rank)->claims;
    if (!one_sided_claim(claim, one_sided_board(own, run->peer), run->peer)) {
        return RONDO_ERROR_PEER;
    }
    const size_t bytes = min_size(operation->input_bytes - run->tile, LARGEST_COPY);
    const struct reduce_destination to = {.data = start + operation->target.offset + run->tile,
                                          .streaming = operation->input_bytes >=
                                                       run->executor->smallest_streamed_output};
    run->executor->kernels->copy(operation->input + run->tile, &to, 1, bytes);
    if (to.streaming) {
        reduce_fence();
    }
    __atomic_store_n(claim, 0, __ATOMIC_RELEASE);
    run->tile += bytes;
    return RONDO_OK;
}

/* A rank departs before it closes its windows. */
static rondo_status copy_all(struct host_run *run, const struct one_sided *own) {
    const size_t bytes = run->operation->input_bytes;
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK && run->tile < bytes) {
        RETURN_IF_FAILED(health_status(own->health));
        pthread_mutex_lock(&own->windows->lock);
        status = copy_some(run, own);
        pthread_mutex_unlock(&own->windows->lock);
    }
    return status == RONDO_ERROR_PEER ? one_sided_lose_put(own, run->peer, bytes) : status;
}

/* Nothing may overtake what is in the link. */
static bool may_go_directly(const struct one_sided *own, int peer) {
    const struct put_link *link = put_link_to(own, peer);
    if (LIKELY(!link)) {
        return one_sided_shares_host(own, peer);
    }
    struct put_links *links = atomic_load(&own->links);
    pthread_mutex_lock(&links->lock);
    const bool may_go = !link->link->endpoint && link_is_drained(link->link);
    pthread_mutex_unlock(&links->lock);
    return may_go;
}

static enum run_outcome advance_on_link(struct host_run *run, const struct one_sided *own) {
    const struct operation *operation = run->operation;
    const struct put put = {.peer = run->peer,
                            .window = operation->target.window,
                            .offset = operation->target.offset,
                            .data = operation->input,
                            .bytes = operation->input_bytes,
                            .signal = (int)operation->target.signal};
    struct put_cursor cursor = {.sent = run->tile, .has_sent_all = run->step};
    struct put_links *links = atomic_load(&own->links);
    enum run_outcome when_blocked = RUN_BLOCKED;
    enum run_outcome outcome;
    do {
        pthread_mutex_lock(&links->lock);
        outcome = put_link_send(links, &put, &cursor);
        pthread_mutex_unlock(&links->lock);
        when_blocked = outcome == RUN_ADVANCED ? outcome : when_blocked;
    } while (outcome == RUN_ADVANCED && health_is_ok(own->health));
    run->tile = cursor.sent;
    run->step = cursor.has_sent_all;
    if (outcome == RUN_FAILED) {
        return end_run(run, health_status(own->health));
    }
    return outcome == RUN_DONE ? RUN_DONE : when_blocked;
}

static uint64_t count_as_sent(const struct host_run *run, const struct one_sided *own) {
    struct signal_counts *counts = one_sided_counts(own, run->peer, own->peers->rank);
    return ++counts->sent[run->operation->target.signal];
}

static enum run_outcome advance_put(struct host_run *run) {
    const struct one_sided *own = one_sided_of(run);
    const int peer = run->peer;
    if (UNLIKELY(run->awaits_room)) {
        return advance_on_link(run, own);
    }
    if (UNLIKELY(peer_is_gone(own->peers, peer))) {
        return end_run(run, one_sided_lose_put(own, peer, run->operation->input_bytes));
    }
    const rondo_status status = may_go_directly(own, peer) ? copy_all(run, own) : RONDO_IN_PROGRESS;
    if (status == RONDO_IN_PROGRESS) {
        if (one_sided_shares_host(own, peer)) {
            count_as_sent(run, own);
        }
        run->awaits_room = true;
        return advance_on_link(run, own);
    }
    if (status == RONDO_OK) {
        struct signal_counts *counts = one_sided_counts(own, peer, own->peers->rank);
        __atomic_store_n(&counts->arrived[run->operation->target.signal], count_as_sent(run, own),
                         __ATOMIC_RELEASE);
        doorbell_ring(&own->peers->entries[peer].caller_doorbell);
    }
    return end_run(run, status);
}

/* ---- Waits. The run's `tile` counts the signals that had come at the last look. ---- */

static uint64_t count_untaken(const struct one_sided *own, const struct operation *operation) {
    const struct signal_counts *counts = one_sided_counts(own, own->peers->rank, operation->root);
    const unsigned signal = operation->target.signal;
    return __atomic_load_n(&counts->arrived[signal], __ATOMIC_ACQUIRE) - counts->taken[signal];
}

static rondo_status fail_wait(const struct one_sided *own, const struct operation *operation) {
    const uint64_t untaken = min_size(count_untaken(own, operation), operation->count - 1);
    char name[WAIT_RECORD_CALL_BYTES];
    one_sided_name_wait(operation->target.signal, operation->count - untaken, name);
    return one_sided_fail_wait(own, operation->root, name);
}

static rondo_status check_wait(const struct one_sided *own, const struct operation *operation) {
    const bool is_in_vain = one_sided_has_heard_all(own, operation->root) &&
                            count_untaken(own, operation) < operation->count;
    return UNLIKELY(is_in_vain) ? fail_wait(own, operation) : RONDO_OK;
}

rondo_status host_one_sided_check_wait(const struct executor *executor,
                                       const struct operation *operation) {
    return check_wait(&executor->one_sided, operation);
}

static bool receive(const struct one_sided *own, struct put_link *link,
                    const struct operation *operation) {
    struct put_links *links = atomic_load(&own->links);
    atomic_fetch_add_explicit(&links->looks_of_waits, 1, memory_order_relaxed);
    bool has_moved = false;
    for (bool goes_on = true; goes_on && count_untaken(own, operation) < operation->count;) {
        pthread_mutex_lock(&links->lock);
        goes_on = put_link_receive(links, link);
        pthread_mutex_unlock(&links->lock);
        has_moved |= goes_on;
        goes_on &= health_is_ok(own->health);
    }
    return has_moved;
}

static enum run_outcome advance_wait(struct host_run *run) {
    const struct one_sided *own = one_sided_of(run);
    const struct operation *operation = run->operation;
    struct put_link *link = put_link_to(own, run->peer);
    const bool has_moved = link && receive(own, link, operation);
    const uint64_t untaken = count_untaken(own, operation);
    /* A sender that writes its own counts knows nothing of what its link has lost. */
    if (UNLIKELY(link) && atomic_load(&link->has_lost_data)) {
        return end_run(run, fail_wait(own, operation));
    }
    if (untaken >= operation->count) {
        one_sided_counts(own, own->peers->rank, run->peer)->taken[operation->target.signal] +=
            operation->count;
        return RUN_DONE;
    }
    run->status = check_wait(own, operation);
    if (run->status != RONDO_OK) {
        return RUN_FAILED;
    }
    const bool has_advanced = has_moved || untaken != run->tile;
    run->tile = untaken;
    return has_advanced ? RUN_ADVANCED : RUN_BLOCKED;
}

/* ---- Both ---- */

void host_one_sided_start(struct host_run *run, struct executor *executor,
                          struct operation *operation) {
    static const struct host_schedule put = {.shortcut = advance_put};
    static const struct host_schedule wait = {.shortcut = advance_wait};
    run->executor = &executor->host;
    run->operation = operation;
    run->schedule = operation->kind == KIND_SEND ? &put : &wait;
    run->tracing = TRACING_DECLINED;
    run->tile = 0;
    run->step = 0;
    run->awaits_room = false;
    run->peer = operation->root;
}

void host_one_sided_describe(const struct host_run *run, struct wait_record *record) {
    const struct operation *operation = run->operation;
    record->blocker = record->suspect = run->peer;
    if (operation->kind == KIND_SEND) {
        one_sided_name_put(operation->input_bytes, record->call);
    } else {
        one_sided_name_wait(operation->target.signal, operation->count - run->tile, record->call);
    }
}
