#include "comm/comm.h"

#include "comm/health.h"
#include "util/process.h"

#include <stdlib.h>

static void name_rank(const void *owner, struct text *text) {
    const rondo_comm *comm = owner;
    if (comm->is_shrunk && !atomic_load(&comm->is_set_up)) {
        text_add(text, "rank %d" OF_THE_PARENT, comm->parent_ranks[comm->rank]);
    } else {
        text_add(text, "rank %d", comm->rank);
    }
}

rondo_status comm_new(rondo_comm **comm, const struct comm_options *options) {
    rondo_comm *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a communicator");
    }
    rondo_status status = proxy_new(&made->proxy, made);
    if (status != RONDO_OK) {
        free(made);
        return status;
    }
    void *handle;
    status = handle_open(HANDLE_COMM, made, &handle);
    if (status != RONDO_OK) {
        proxy_release(made->proxy);
        free(made);
        return status;
    }
    made->handle = handle;
    made->options = *options;
    made->fork_generation = fork_generation;
    made->health.name = made->options.name;
    made->health.is_silent = options->is_inner;
    made->health.traced = &made->traced;
    made->health.name_rank = name_rank;
    made->health.owner = made;
    made->stall.health = &made->health;
    made->stall.warn_after = options->settings.warn_after;
    made->stall.supervisor = &made->supervisor;
    atomic_init(&made->status, RONDO_IN_PROGRESS);
    atomic_init(&made->references, 1);
    pthread_mutex_init(&made->status_lock, NULL);
    pthread_mutex_init(&made->setup_lock, NULL);
    pthread_mutex_init(&made->premuls.lock, NULL);
    *comm = made;
    return RONDO_OK;
}

void comm_retain(rondo_comm *comm) {
    atomic_fetch_add(&comm->references, 1);
}

rondo_status comm_acquire(const rondo_comm *handle, rondo_comm **comm) {
    RETURN_IF_FAILED(comm_enter(handle, comm));
    comm_retain(*comm);
    return handle_leave(RONDO_OK);
}

void comm_release(rondo_comm *comm) {
    if (atomic_fetch_sub(&comm->references, 1) != 1) {
        return;
    }
    if (comm->is_signed_in) {
        cause_remove_peers(&comm->peers);
    }
    monitor_remove(&comm->monitored);
    trace_leave(&comm->traced);
    free(comm->jobs);
    if (comm->gpu) {
        gpu_executor_close(comm->gpu);
        comm->gpu = NULL;
    }
    cluster_close(&comm->cluster);
    host_executor_close(&comm->host);
    recipes_free(&comm->recipes);
    premul_table_free(&comm->premuls);
    free(comm->transfer_calls);
    free(comm->parent_ranks);
    free(comm->subgroup);
    while (comm->shrinkages) {
        struct shrinkage *shrinkage = comm->shrinkages;
        comm->shrinkages = shrinkage->next;
        free(shrinkage);
    }
    if (comm->segment) {
        segment_release(comm->segment);
    }
    attachment_tell(comm, ATTACHMENT_FREE);
    proxy_release(comm->proxy);
    free(comm);
}

rondo_status comm_error(const rondo_comm *comm) {
    if (atomic_load(&comm->status) <= RONDO_IN_PROGRESS || !atomic_load(&comm->revoked)) {
        RETURN_IF_FAILED(comm_status(comm));
    }
    return atomic_load(&comm->background_exchanges) > 0 ? RONDO_IN_PROGRESS : RONDO_OK;
}

rondo_status rondo_comm_check(const rondo_comm *comm) {
    if (!handle_has_kind(comm, HANDLE_COMM)) {
        handle_report(comm, HANDLE_COMM);
        return RONDO_ERROR_ARGUMENT;
    }
    return RONDO_OK;
}

rondo_status rondo_comm_error(const rondo_comm *comm) {
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    const rondo_status status = comm_error(object);
    watch_note_error_query(object, status);
    return handle_leave(status);
}

static rondo_status enter_query(const rondo_comm *handle, const int *answer, const char *name,
                                rondo_comm **comm) {
    if (!answer) {
        return fail(RONDO_ERROR_ARGUMENT, "%s is NULL", name);
    }
    RETURN_IF_FAILED(comm_enter(handle, comm));
    const rondo_status status =
        atomic_load(&(*comm)->is_set_up) ? RONDO_OK : comm_check_usable(*comm);
    return status == RONDO_OK ? RONDO_OK : handle_leave(status);
}

rondo_status rondo_comm_rank(const rondo_comm *comm, int *rank) {
    rondo_comm *object;
    RETURN_IF_FAILED(enter_query(comm, rank, "rank", &object));
    *rank = object->rank;
    return handle_leave(RONDO_OK);
}

rondo_status rondo_comm_size(const rondo_comm *comm, int *size) {
    rondo_comm *object;
    RETURN_IF_FAILED(enter_query(comm, size, "size", &object));
    *size = object->rank_count;
    return handle_leave(RONDO_OK);
}

rondo_status rondo_comm_lost_ranks(const rondo_comm *comm, int *ranks, int *count) {
    if (!ranks) {
        return fail(RONDO_ERROR_ARGUMENT, "ranks is NULL");
    }
    rondo_comm *object;
    RETURN_IF_FAILED(enter_query(comm, count, "count", &object));
    peers_check_lives(&object->peers);
    *count = 0;
    for (int rank = 0; rank < object->rank_count; rank++) {
        const struct peer *entry = &object->peers.entries[rank];
        if (atomic_load(&entry->presence) > PRESENCE_REVOKED || atomic_load(&entry->has_ended)) {
            ranks[(*count)++] = rank;
        }
    }
    return handle_leave(RONDO_OK);
}

rondo_status rondo_comm_device(const rondo_comm *comm, int *device) {
    rondo_comm *object;
    RETURN_IF_FAILED(enter_query(comm, device, "device", &object));
    *device = object->options.device.ordinal;
    return handle_leave(RONDO_OK);
}

rondo_status rondo_comm_set_timeout(rondo_comm *comm, double seconds) {
    if (!(seconds >= 0)) {
        return fail(RONDO_ERROR_ARGUMENT, "the timeout is %g s, but must be 0 or more", seconds);
    }
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    const rondo_status status = comm_check_usable(object);
    if (status == RONDO_OK) {
        object->options.settings.timeout = seconds;
    }
    return handle_leave(status);
}

rondo_status rondo_comm_timeout(const rondo_comm *comm, double *seconds) {
    if (!seconds) {
        return fail(RONDO_ERROR_ARGUMENT, "seconds is NULL");
    }
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    const rondo_status status = comm_check_usable(object);
    if (status == RONDO_OK) {
        *seconds = object->options.settings.timeout;
    }
    return handle_leave(status);
}
