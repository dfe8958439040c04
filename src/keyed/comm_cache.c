#include "keyed/replicas.h"

#include "util/backoff.h"

#include <stdlib.h>
#include <string.h>

static TAILQ_HEAD(, shared_comm) cache = TAILQ_HEAD_INITIALIZER(cache);

static struct coordinator *find_failed(const struct shared_comm *shared) {
    for (int rank = 0; rank < shared->count; rank++) {
        if (atomic_load(&shared->coordinators[rank]->has_failed)) {
            return shared->coordinators[rank];
        }
    }
    return NULL;
}

bool shared_comm_abort_if_failed(const struct shared_comm *shared, struct failure *failure) {
    struct coordinator *failed = find_failed(shared);
    if (!failed) {
        return false;
    }
    coordinator_recall(failed, false, failure);
    for (int rank = 0; rank < shared->count; rank++) {
        coordinator_abort(shared->coordinators[rank], failure->text);
    }
    return true;
}

/* Until the communicator fails, a request is complete only when the GPU has finished with it. */
void shared_comm_await_buffers(const struct shared_comm *shared) {
    struct failure failure;
    if (!shared_comm_abort_if_failed(shared, &failure)) {
        return;
    }
    struct backoff backoff = backoff_start(NULL, MILLISECOND, true);
    for (int rank = 0; rank < shared->count; rank++) {
        while (atomic_load(&shared->coordinators[rank]->may_use_gpu_buffers)) {
            backoff_pause(&backoff);
        }
    }
}

void shared_comm_destroy(struct shared_comm *shared) {
    if (!shared) {
        return;
    }
    for (int rank = 0; shared->comms && rank < shared->count; rank++) {
        rondo_comm *comm;
        if (shared->comms[rank] && comm_acquire(shared->comms[rank], &comm) == RONDO_OK) {
            comm_destroy_now(comm); /* even if this thread has an open group */
            comm_release(comm);
        }
    }
    free(shared->devices);
    free((void *)shared->comms);
    free((void *)shared->coordinators);
    free(shared);
}

/* So that a failed set-up shows now, and is never cached. */
static rondo_status await_coordinators(const struct shared_comm *shared) {
    struct backoff backoff = backoff_start(NULL, MILLISECOND, true);
    for (;;) {
        int ready = 0;
        for (int rank = 0; rank < shared->count; rank++) {
            struct failure failure;
            if (coordinator_recall(shared->coordinators[rank], false, &failure) != RONDO_OK) {
                status_remember(failure.text);
                return failure.status;
            }
            ready += atomic_load(&shared->coordinators[rank]->has_met_all);
        }
        if (ready == shared->count) {
            return RONDO_OK;
        }
        backoff_pause(&backoff);
    }
}

/* NCCL_COMM_BLOCKING=0 makes them in the background. */
static rondo_status await_comm(const rondo_comm *comm) {
    struct backoff backoff = backoff_start(NULL, MILLISECOND, true);
    while (rondo_comm_error(comm) == RONDO_IN_PROGRESS) {
        backoff_pause(&backoff);
    }
    return rondo_comm_error(comm);
}

static rondo_status set_up(struct shared_comm *shared, const int *devices) {
    const size_t count = (size_t)shared->count;
    shared->devices = calloc(count, sizeof *devices);
    shared->comms = calloc(count, sizeof(rondo_comm *));
    shared->coordinators = calloc(count, sizeof(struct coordinator *));
    if (!shared->devices || !shared->comms || !shared->coordinators) {
        return fail_no_memory("a group of replicas");
    }
    memcpy(shared->devices, devices, count * sizeof *devices);
    const rondo_status status = rondo_comm_create_all(shared->comms, shared->count, devices);
    if (status > RONDO_IN_PROGRESS) {
        return status;
    }
    for (size_t rank = 0; rank < count; rank++) {
        RETURN_IF_FAILED(await_comm(shared->comms[rank]));
        rondo_comm *comm;
        RETURN_IF_FAILED(comm_enter_usable(shared->comms[rank], &comm));
        RETURN_IF_FAILED(handle_leave(coordinator_of(comm, &shared->coordinators[rank])));
        coordinator_start(shared->coordinators[rank]);
    }
    return await_coordinators(shared);
}

rondo_status comm_cache_acquire(int count, const int *devices, struct shared_comm **shared) {
    TAILQ_FOREACH(*shared, &cache, in_cache) {
        if ((*shared)->count == count &&
            memcmp((*shared)->devices, devices, (size_t)count * sizeof *devices) == 0 &&
            !find_failed(*shared)) {
            (*shared)->users++;
            return RONDO_OK;
        }
    }
    struct shared_comm *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a group of replicas");
    }
    made->count = count;
    const rondo_status status = set_up(made, devices);
    if (status != RONDO_OK) {
        struct text reason = {0};
        text_add(&reason, "%s", rondo_last_error());
        shared_comm_destroy(made);
        status_remember(reason.string);
        return status;
    }
    made->users = 1;
    TAILQ_INSERT_HEAD(&cache, made, in_cache);
    *shared = made;
    return RONDO_OK;
}

struct shared_comm *comm_cache_release(struct shared_comm *shared) {
    if (!shared || --shared->users > 0) {
        return NULL;
    }
    TAILQ_REMOVE(&cache, shared, in_cache);
    return shared;
}

void comm_cache_forget(void) {
    TAILQ_INIT(&cache);
}
