#include "clients/torch_group.h"
#include "support/gpu.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    NOT_READY = 600,
    WITHOUT_TIMING = 2,
    CAPTURE_THREAD_LOCAL = 1,
    WATCHDOG_PERIOD_MS = 1000,
    POLL_MICROSECONDS = 1000
};

cudaStream_t torch_current_stream;

/* ---- Exceptions ---- */

static _Thread_local char exception[4096];

const char *torch_exception(void) {
    return exception;
}

static bool raise_text(const char *text) {
    snprintf(exception, sizeof exception, "%s", text);
    return false;
}

static bool raise_result(ncclComm_t comm, ncclResult_t result, const char *what) {
    snprintf(exception, sizeof exception, "%s: %s\nNCCL Last Error: %s", what,
             ncclGetErrorString(result), ncclGetLastError(comm));
    return false;
}

bool torch_check(ncclComm_t comm, ncclResult_t result, const char *what) {
    return result == ncclSuccess || raise_result(comm, result, what);
}

bool torch_await(ncclComm_t comm, ncclResult_t result, const char *what) {
    while (result == ncclInProgress) {
        sched_yield();
        if (!torch_check(comm, ncclCommGetAsyncError(comm, &result), "the query failed")) {
            return false;
        }
    }
    return torch_check(comm, result, what);
}

/* ---- Works ---- */

static bool is_capturing(void) {
    int status = 0;
    GPU(cuStreamGetCaptureInfo_v2, torch_current_stream, &status);
    return status != 0;
}

static bool has_happened(void *event) {
    const int result = GPU_RESULT(cuEventQuery, event);
    CHECK_THAT(result == 0 || result == NOT_READY, "the context has failed with error %d", result);
    return result == 0;
}

/* Under the lock. Once the group has failed, the end of a work proves nothing. */
static void update(struct work *work) {
    if (work->status != WORK_PENDING) {
        return;
    }
    if (work->group->failure != WORK_PENDING) {
        work->status = work->group->failure;
    } else if (has_happened(work->start_event) && has_happened(work->end_event)) {
        work->status = WORK_COMPLETED;
    }
}

enum work_status work_poll(struct work *work) {
    pthread_mutex_lock(&work->group->lock);
    update(work);
    const enum work_status status = work->status;
    pthread_mutex_unlock(&work->group->lock);
    return status;
}

void work_expire(struct work *work) {
    pthread_mutex_lock(&work->group->lock);
    update(work);
    if (work->status == WORK_PENDING) {
        work->status = WORK_TIMED_OUT;
    }
    pthread_mutex_unlock(&work->group->lock);
}

/* Gives the group's failure, which the first work that failed becomes. */
static enum work_status review_works(struct group *group) {
    pthread_mutex_lock(&group->lock);
    struct work *work;
    TAILQ_FOREACH(work, &group->works, link) {
        update(work);
        if (group->failure == WORK_PENDING && work->status > WORK_COMPLETED) {
            group->failure = work->status;
        }
    }
    const enum work_status failure = group->failure;
    pthread_mutex_unlock(&group->lock);
    return failure;
}

static void *record_new_event(cudaStream_t stream) {
    void *event = NULL;
    GPU(cuEventCreate, &event, WITHOUT_TIMING);
    GPU(cuEventRecord, event, stream);
    return event;
}

struct work *work_begin(struct group *group, bool is_async) {
    if (!is_capturing() && !group_check(group)) {
        return NULL;
    }
    struct work *work = calloc(1, sizeof *work);
    CHECK(work);
    work->group = group;
    work->stream = is_async ? group->internal_stream : torch_current_stream;
    if (is_async) {
        GPU(cuEventRecord, group->dependency_event, torch_current_stream);
        GPU(cuStreamWaitEvent, work->stream, group->dependency_event, 0);
    }
    work->start_event = record_new_event(work->stream);
    return work;
}

static void work_free(struct work *work) {
    GPU(cuEventDestroy_v2, work->start_event);
    if (work->end_event) {
        GPU(cuEventDestroy_v2, work->end_event);
    }
    free(work);
}

struct work *work_end(struct work *work, ncclResult_t result, const char *what) {
    struct group *group = work->group;
    if (!torch_await(group->comm, result, what)) {
        work_free(work);
        return NULL;
    }
    work->end_event = record_new_event(work->stream);
    if (is_capturing()) {
        work->status = WORK_COMPLETED; /* so that nobody queries its events */
    }
    pthread_mutex_lock(&group->lock);
    TAILQ_INSERT_TAIL(&group->works, work, link);
    pthread_mutex_unlock(&group->lock);
    return work;
}

bool work_wait(struct work *work) {
    if (!work) {
        return false;
    }
    GPU(cuStreamWaitEvent, torch_current_stream, work->end_event, 0);
    return work_poll(work) <= WORK_COMPLETED || raise_text("NCCL operation failed or timed out");
}

bool works_finish(struct group *group) {
    struct work *work;
    TAILQ_FOREACH(work, &group->works, link) {
        while (work_poll(work) == WORK_PENDING) {
            usleep(POLL_MICROSECONDS);
        }
    }
    const bool has_failed = review_works(group) != WORK_PENDING;
    while ((work = TAILQ_FIRST(&group->works))) {
        TAILQ_REMOVE(&group->works, work, link);
        work_free(work);
    }
    return !has_failed;
}

/* ---- Failures ---- */

void group_revoke(struct group *group) {
    pthread_mutex_lock(&group->failure_lock);
    if (!group->is_revoked) {
        group->is_revoked = true;
        allocator_detach(group);
        CHECK_EQUAL(ncclCommRevoke(group->comm, NCCL_REVOKE_DEFAULT), ncclSuccess);
    }
    pthread_mutex_unlock(&group->failure_lock);
}

void group_abort(struct group *group) {
    pthread_mutex_lock(&group->failure_lock);
    allocator_detach(group);
    if (group->comm) {
        CHECK_THAT(torch_await(group->comm, ncclCommAbort(group->comm), "abort"), "%s", exception);
        group->comm = NULL;
    }
    pthread_mutex_unlock(&group->failure_lock);
}

static void handle_failure(struct group *group) {
    const enum error_handling handling = group->options.error_handling;
    if (handling == REVOKE) {
        group_revoke(group);
        return;
    }
    if (handling != END_PROCESS) {
        group_abort(group);
    }
    if (handling != ABORT_ONLY) {
        fprintf(stderr, "client: ending the process of rank %d\n", group->rank);
        abort();
    }
}

bool group_check(struct group *group) {
    const enum work_status failure = review_works(group);
    if (failure == WORK_PENDING) {
        return true;
    }
    ncclComm_t comm = group->comm;
    ncclResult_t error = ncclSuccess;
    if (failure == WORK_TIMED_OUT) {
        raise_text("NCCL operation timed out");
    } else if (!comm) {
        raise_text("NCCL communicator was aborted after a previous error");
    } else if (torch_check(comm, ncclCommGetAsyncError(comm, &error), "the query failed")) {
        raise_result(comm, error, "NCCL Async Error");
    }
    handle_failure(group);
    return false;
}

/* ---- The watchdog ---- */

/* Returns false if the watchdog must stop. */
static bool sleep_for_a_period(struct group *group) {
    const int chosen_ms = group->options.watchdog_period_ms;
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    const long nanoseconds =
        until.tv_nsec + (chosen_ms ? chosen_ms : WATCHDOG_PERIOD_MS) * 1000000L;
    until.tv_sec += nanoseconds / 1000000000;
    until.tv_nsec = nanoseconds % 1000000000;
    pthread_mutex_lock(&group->lock);
    int error = 0;
    while (!group->watchdog_must_stop && error == 0) {
        error = pthread_cond_timedwait(&group->watchdog_wake, &group->lock, &until);
    }
    const bool goes_on = !group->watchdog_must_stop;
    pthread_mutex_unlock(&group->lock);
    return goes_on;
}

/* The log gets the name of the result, and never the text of ncclGetLastError. */
static bool find_async_error(struct group *group) {
    ncclResult_t error = ncclSuccess;
    CHECK_EQUAL(ncclCommGetAsyncError(group->comm, &error), ncclSuccess);
    if (error == ncclSuccess || error == ncclInProgress) {
        return false;
    }
    pthread_mutex_lock(&group->lock);
    group->failure = WORK_FAILED;
    pthread_mutex_unlock(&group->lock);
    fprintf(stderr, "client: async error on rank %d: %s\n", group->rank, ncclGetErrorString(error));
    return true;
}

static void *watch(void *argument) {
    struct group *group = argument;
    int capture_mode = CAPTURE_THREAD_LOCAL;
    GPU(cuCtxSetCurrent, group->context);
    GPU(cuThreadExchangeStreamCaptureMode, &capture_mode);
    while (sleep_for_a_period(group)) {
        if (review_works(group) != WORK_PENDING || find_async_error(group)) {
            handle_failure(group);
            break;
        }
    }
    return NULL;
}

void watchdog_start(struct group *group) {
    group->watchdog_must_stop = false;
    CHECK(pthread_create(&group->watchdog, NULL, watch, group) == 0);
    group->has_watchdog = true;
}

void watchdog_stop(struct group *group) {
    if (!group->has_watchdog) {
        return;
    }
    pthread_mutex_lock(&group->lock);
    group->watchdog_must_stop = true;
    pthread_cond_signal(&group->watchdog_wake);
    pthread_mutex_unlock(&group->lock);
    pthread_join(group->watchdog, NULL);
    group->has_watchdog = false;
}
