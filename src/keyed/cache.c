#include "keyed/cache.h"

#include "util/backoff.h"

#include <stdlib.h>
#include <string.h>

static struct members *cached;

static struct manager *find_failed(const struct members *members) {
    for (int rank = 0; rank < members->count; rank++) {
        if (atomic_load(&members->managers[rank]->has_failed)) {
            return members->managers[rank];
        }
    }
    return NULL;
}

bool members_abort_if_failed(const struct members *members, struct failure *failure) {
    struct manager *failed = find_failed(members);
    if (!failed) {
        return false;
    }
    manager_recall(failed, false, failure);
    for (int rank = 0; rank < members->count; rank++) {
        manager_abort(members->managers[rank], failure->text);
    }
    return true;
}

/* Until the communicator fails, a request is complete only when the GPU has finished with it. */
void members_await_buffers(const struct members *members) {
    struct failure failure;
    if (!members_abort_if_failed(members, &failure)) {
        return;
    }
    struct backoff backoff = backoff_start(NULL, MILLISECOND, true);
    for (int rank = 0; rank < members->count; rank++) {
        while (atomic_load(&members->managers[rank]->may_use_gpu_buffers)) {
            backoff_pause(&backoff);
        }
    }
}

void members_destroy(struct members *members) {
    if (!members) {
        return;
    }
    for (int rank = 0; members->comms && rank < members->count; rank++) {
        rondo_comm *comm;
        if (members->comms[rank] && comm_acquire(members->comms[rank], &comm) == RONDO_OK) {
            comm_destroy_now(comm); /* even if this thread has an open group */
            comm_release(comm);
        }
    }
    free(members->devices);
    free((void *)members->comms);
    free((void *)members->managers);
    free(members);
}

/* So that a failed set-up shows now, and is never cached. */
static rondo_status await_managers(const struct members *members) {
    struct backoff backoff = backoff_start(NULL, MILLISECOND, true);
    for (;;) {
        int ready = 0;
        for (int rank = 0; rank < members->count; rank++) {
            struct failure failure;
            if (manager_recall(members->managers[rank], false, &failure) != RONDO_OK) {
                status_remember(failure.text);
                return failure.status;
            }
            ready += atomic_load(&members->managers[rank]->has_met_all);
        }
        if (ready == members->count) {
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

static rondo_status set_up(struct members *members, const int *devices) {
    const size_t count = (size_t)members->count;
    members->devices = calloc(count, sizeof *devices);
    members->comms = calloc(count, sizeof(rondo_comm *));
    members->managers = calloc(count, sizeof(struct manager *));
    if (!members->devices || !members->comms || !members->managers) {
        return fail_no_memory("a group of replicas");
    }
    memcpy(members->devices, devices, count * sizeof *devices);
    const rondo_status status = rondo_comm_create_all(members->comms, members->count, devices);
    if (status > RONDO_IN_PROGRESS) {
        return status;
    }
    for (size_t rank = 0; rank < count; rank++) {
        RETURN_IF_FAILED(await_comm(members->comms[rank]));
        rondo_comm *comm;
        RETURN_IF_FAILED(comm_enter(members->comms[rank], &comm));
        RETURN_IF_FAILED(handle_leave(manager_of(comm, &members->managers[rank])));
        manager_start(members->managers[rank]);
    }
    return await_managers(members);
}

rondo_status cache_acquire(int count, const int *devices, struct members **members) {
    for (*members = cached; *members; *members = (*members)->next) {
        if ((*members)->count == count &&
            memcmp((*members)->devices, devices, (size_t)count * sizeof *devices) == 0 &&
            !find_failed(*members)) {
            (*members)->users++;
            return RONDO_OK;
        }
    }
    struct members *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a group of replicas");
    }
    made->count = count;
    const rondo_status status = set_up(made, devices);
    if (status != RONDO_OK) {
        struct text reason = {0};
        text_add(&reason, "%s", rondo_last_error());
        members_destroy(made);
        status_remember(reason.string);
        return status;
    }
    made->users = 1;
    made->next = cached;
    *members = cached = made;
    return RONDO_OK;
}

struct members *cache_release(struct members *members) {
    if (!members || --members->users > 0) {
        return NULL;
    }
    struct members **place = &cached;
    while (*place != members) {
        place = &(*place)->next;
    }
    *place = members->next;
    return members;
}

void cache_forget(void) {
    cached = NULL;
}
