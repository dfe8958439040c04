#include "progress/request.h"

#include "peers/deadline.h"
#include "trace/recorder.h"
#include "util/doorbell.h"
#include "util/process.h"
#include "util/status.h"
#include "util/timeouts.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

_Thread_local int group_depth;
_Thread_local int callback_depth;

static atomic_uint cancellations;

enum {
    CALLBACK_CLAIMED = 1,
    CALLBACK_SET = 2,
    WORKER_LET_GO = 4
};

/*
 * Ordering: all atomics are sequentially consistent. `text` is written before `status`, and the
 * callback before CALLBACK_SET. Whoever adds the second of CALLBACK_SET and WORKER_LET_GO calls it.
 * `timeout` is stored between `timed_since` and `has_timeout`, and loaded likewise in reverse, so
 * no timeout is counted from too early a time.
 */
struct rondo_request {
    _Atomic rondo_status status;
    atomic_uint events;
    atomic_int holders;
    atomic_bool blocks_its_maker;
    atomic_bool is_awaited;
    atomic_bool is_canceled;
    atomic_bool has_timeout;
    _Atomic double timeout;
    _Atomic int64_t timed_since;
    struct doorbell doorbell; /* never disarmed by a waiter, since there may be several */
    unsigned fork_generation;
    pthread_t maker;
    char *text;
    rondo_callback callback;
    void *callback_context;
    const struct request_worker *worker;
    max_align_t context[];
};

rondo_status request_new_with_room(rondo_request **request, const struct request_worker *worker,
                                   size_t bytes) {
    rondo_request *made = malloc(sizeof *made + bytes);
    if (!made) {
        return fail_no_memory("a request");
    }
    *made = (rondo_request){.status = RONDO_IN_PROGRESS,
                            .holders = 2,
                            .fork_generation = fork_generation,
                            .maker = pthread_self(),
                            .worker = worker};
    *request = made;
    return RONDO_OK;
}

static void release(rondo_request *request) {
    if (atomic_fetch_sub(&request->holders, 1) != 1) {
        return;
    }
    if (request->worker->release) {
        request->worker->release(request->context);
    }
    free(request->text);
    free(request);
}

void request_hold(rondo_request *request) {
    atomic_fetch_add(&request->holders, 1);
}

void *request_context(const rondo_request *request, const struct request_worker *worker) {
    return request->worker == worker ? (void *)request->context : NULL;
}

bool request_is_done(const rondo_request *request) {
    return atomic_load(&request->status) != RONDO_IN_PROGRESS;
}

bool request_blocks_its_maker(const rondo_request *request) {
    return atomic_load(&request->blocks_its_maker);
}

bool request_is_awaited(const rondo_request *request) {
    return atomic_load(&request->is_awaited) || atomic_load(&request->has_timeout);
}

void request_apply_timeout(const rondo_request *request, double *seconds, int64_t *since) {
    if (atomic_load(&request->has_timeout)) {
        *seconds = atomic_load(&request->timeout);
        *since = atomic_load(&request->timed_since);
    }
}

bool request_is_canceled(const rondo_request *request) {
    return atomic_load(&request->is_canceled);
}

unsigned request_cancellations(void) {
    return atomic_load(&cancellations);
}

/* An error also becomes this thread's last error. */
static rondo_status recall_result(const rondo_request *request) {
    const rondo_status status = atomic_load(&request->status);
    if (status > RONDO_IN_PROGRESS) {
        status_remember(request->text ? request->text : rondo_status_string(status));
    }
    return status;
}

void request_set_result(rondo_request *request, rondo_status status, const char *text) {
    if (status != RONDO_OK && text) {
        request->text = strdup(text);
    }
    atomic_store(&request->status, status);
    doorbell_wake(&request->doorbell);
}

void request_let_go(rondo_request *request) {
    if (atomic_fetch_or(&request->events, WORKER_LET_GO) & CALLBACK_SET) {
        callback_depth++;
        request->callback(recall_result(request), request->callback_context);
        callback_depth--;
    }
    release(request);
}

static rondo_status check_handle(const rondo_request *request) {
    RETURN_IF_FAILED(check_not_null(request, "request"));
    if (request->fork_generation != fork_generation) {
        return fail(RONDO_ERROR_USAGE, "request belongs to the process that forked this one");
    }
    return RONDO_OK;
}

static void sleep_until_done(rondo_request *request, int64_t deadline) {
    while (!request_is_done(request)) {
        const int64_t left = deadline - clock_now();
        if (left <= 0) {
            return;
        }
        doorbell_arm(&request->doorbell);
        if (request_is_done(request)) {
            /* Another waiter may be about to sleep on our arming. */
            doorbell_wake(&request->doorbell);
        } else {
            doorbell_sleep(&request->doorbell, min_time(left, LONG_SLEEP));
        }
    }
}

rondo_status rondo_request_wait(rondo_request *request, double seconds, int flags) {
    RETURN_IF_FAILED(check_handle(request));
    if (isnan(seconds)) {
        return fail(RONDO_ERROR_ARGUMENT, "seconds is not a number");
    }
    if (flags & ~RONDO_WAIT_AGAIN) {
        return fail(RONDO_ERROR_ARGUMENT, "flags is %d, which holds an unknown flag", flags);
    }
    if (request_is_done(request)) {
        return recall_result(request);
    }
    request_hold(request); /* its callback may free it */
    const int64_t deadline = seconds == 0 ? 0 : time_after_seconds(seconds);
    const bool is_endless = deadline == INT64_MAX || (flags & RONDO_WAIT_AGAIN);
    const rondo_status refusal = is_endless && request->worker->check_may_block
                                     ? request->worker->check_may_block()
                                     : RONDO_OK;
    if (refusal != RONDO_OK) {
        release(request);
        return refusal;
    }
    if (is_endless) {
        atomic_store(&request->is_awaited, true);
    }
    const bool blocks_its_maker = is_endless && pthread_equal(request->maker, pthread_self());
    if (blocks_its_maker) {
        atomic_store(&request->blocks_its_maker, true);
    }
    const int64_t wait_start = deadline == 0 ? 0 : trace_time();
    if (request->worker->help) {
        request->worker->help(request->context, request, deadline);
    }
    sleep_until_done(request, deadline);
    trace_since(wait_start, EVENT_WAIT, 0);
    if (blocks_its_maker) {
        atomic_store(&request->blocks_its_maker, false);
    }
    const rondo_status status = recall_result(request);
    release(request);
    return status;
}

rondo_status rondo_request_test(rondo_request *request) {
    return rondo_request_wait(request, 0, 0);
}

/* These two hold the request, since its callback may free it as soon as the change is seen. */
rondo_status rondo_request_set_timeout(rondo_request *request, double seconds) {
    RETURN_IF_FAILED(check_handle(request));
    if (!(seconds >= 0)) {
        return fail(RONDO_ERROR_ARGUMENT, "the timeout is %g s, but must be 0 or more", seconds);
    }
    if (!request->worker->notify) {
        return fail(RONDO_ERROR_USAGE, "the request of a keyed operation takes no timeout");
    }
    if (request_is_done(request)) {
        return RONDO_OK;
    }
    request_hold(request);
    atomic_store(&request->timed_since, clock_now());
    atomic_store(&request->timeout, seconds);
    atomic_store(&request->has_timeout, true);
    request->worker->notify(request->context);
    release(request);
    return RONDO_OK;
}

rondo_status rondo_request_cancel(rondo_request *request) {
    RETURN_IF_FAILED(check_handle(request));
    if (request->worker->notify && !request_is_done(request)) {
        request_hold(request);
        atomic_store(&request->is_canceled, true);
        atomic_fetch_add(&cancellations, 1);
        request->worker->notify(request->context);
        release(request);
    }
    return RONDO_OK;
}

rondo_status rondo_request_set_callback(rondo_request *request, rondo_callback callback,
                                        void *context) {
    RETURN_IF_FAILED(check_handle(request));
    RETURN_IF_FAILED(check_not_null(callback, "callback"));
    if (atomic_fetch_or(&request->events, CALLBACK_CLAIMED) & CALLBACK_CLAIMED) {
        return fail(RONDO_ERROR_USAGE, "request already has a callback");
    }
    if (request_is_done(request)) {
        callback(recall_result(request), context);
        return RONDO_OK;
    }
    if (request->worker->hurry) {
        request->worker->hurry(request->context);
    }
    request->callback = callback;
    request->callback_context = context;
    if (atomic_fetch_or(&request->events, CALLBACK_SET) & WORKER_LET_GO) {
        callback(recall_result(request), context);
    }
    return RONDO_OK;
}

rondo_status rondo_request_free(rondo_request *request) {
    if (request && request->fork_generation == fork_generation) {
        release(request);
    }
    return RONDO_OK;
}
