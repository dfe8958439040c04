#include "comm/comm.h"

#include "base/fork.h"
#include "comm/health.h"

#include <stdlib.h>

rondo_status comm_new(rondo_comm **comm, const struct comm_options *options) {
    rondo_comm *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a communicator");
    }
    const rondo_status status = proxy_new(&made->proxy, made);
    if (status != RONDO_OK) {
        free(made);
        return status;
    }
    made->options = *options;
    made->fork_generation = fork_generation;
    atomic_init(&made->status, RONDO_IN_PROGRESS);
    atomic_init(&made->references, 1);
    pthread_mutex_init(&made->status_lock, NULL);
    pthread_mutex_init(&made->setup_lock, NULL);
    *comm = made;
    return RONDO_OK;
}

void comm_retain(rondo_comm *comm) {
    atomic_fetch_add(&comm->references, 1);
}

/*
 * An abort is meant to race with other threads' calls, and one of those may start just after it. So
 * the latest aborted communicators stay, as shells that give their error. Returns one to free.
 */
static rondo_comm *keep_shell(rondo_comm *comm) {
    static rondo_comm *_Atomic shells[4];
    static atomic_uint kept;
    return atomic_exchange(&shells[atomic_fetch_add(&kept, 1) % COUNT_OF(shells)], comm);
}

void comm_release(rondo_comm *comm) {
    if (atomic_fetch_sub(&comm->references, 1) != 1 ||
        atomic_exchange(&comm->is_dismantled, true)) {
        return;
    }
    atomic_store(&comm->is_set_up, false);
    atomic_store(&comm->revoked, false);
    watcher_stop(&comm->watcher);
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
    while (comm->shrinkages) {
        struct shrinkage *shrinkage = comm->shrinkages;
        comm->shrinkages = shrinkage->next;
        free(shrinkage);
    }
    if (comm->segment) {
        segment_release(comm->segment);
    }
    rondo_comm *unused = atomic_load(&comm->was_aborted) ? keep_shell(comm) : comm;
    if (unused) {
        attachment_tell(unused, ATTACHMENT_FREE);
        proxy_release(unused->proxy);
        free(unused);
    }
}

rondo_status rondo_comm_error(const rondo_comm *comm) {
    if (!comm) {
        return fail(RONDO_ERROR_ARGUMENT, "comm is NULL");
    }
    if (atomic_load(&comm->status) <= RONDO_IN_PROGRESS || !atomic_load(&comm->revoked)) {
        RETURN_IF_FAILED(comm_status(comm));
    }
    return atomic_load(&comm->background_exchanges) > 0 ? RONDO_IN_PROGRESS : RONDO_OK;
}

static rondo_status check_query(const rondo_comm *comm, const int *answer, const char *name) {
    if (!comm || !answer) {
        return fail(RONDO_ERROR_ARGUMENT, "%s is NULL", comm ? name : "comm");
    }
    return atomic_load(&comm->is_set_up) ? RONDO_OK : comm_check_usable(comm);
}

rondo_status rondo_comm_rank(const rondo_comm *comm, int *rank) {
    RETURN_IF_FAILED(check_query(comm, rank, "rank"));
    *rank = comm->rank;
    return RONDO_OK;
}

rondo_status rondo_comm_size(const rondo_comm *comm, int *size) {
    RETURN_IF_FAILED(check_query(comm, size, "size"));
    *size = comm->rank_count;
    return RONDO_OK;
}

rondo_status rondo_comm_lost_ranks(const rondo_comm *comm, int *ranks, int *count) {
    RETURN_IF_FAILED(check_query(comm, ranks, "ranks"));
    RETURN_IF_FAILED(check_query(comm, count, "count"));
    roster_check_lives(&comm->roster);
    *count = 0;
    for (int rank = 0; rank < comm->rank_count; rank++) {
        const struct card *card = &comm->roster.cards[rank];
        if (atomic_load(&card->presence) > PRESENCE_REVOKED || atomic_load(&card->has_ended)) {
            ranks[(*count)++] = rank;
        }
    }
    return RONDO_OK;
}

rondo_status rondo_comm_device(const rondo_comm *comm, int *device) {
    RETURN_IF_FAILED(check_query(comm, device, "device"));
    *device = comm->options.device.ordinal;
    return RONDO_OK;
}
