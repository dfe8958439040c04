#include "comm/comm.h"

#include "comm/health.h"

#include <stdlib.h>
#include <unistd.h>

rondo_status comm_new(rondo_comm **comm, const struct comm_options *options) {
    rondo_comm *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a communicator");
    }
    made->options = *options;
    made->process = getpid();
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

void comm_release(rondo_comm *comm) {
    if (atomic_fetch_sub(&comm->references, 1) != 1) {
        return;
    }
    proxy_stop(&comm->proxy);
    if (comm->gpu) {
        gpu_executor_close(comm->gpu);
    }
    host_executor_close(&comm->host);
    recipes_free(&comm->recipes);
    premul_table_free(&comm->premuls);
    free(comm->transfer_calls);
    free(comm->exclusions);
    if (comm->segment) {
        segment_release(comm->segment);
    }
    pthread_mutex_destroy(&comm->status_lock);
    pthread_mutex_destroy(&comm->setup_lock);
    free(comm);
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
        const enum presence presence = atomic_load(&comm->roster.cards[rank].presence);
        if (presence > PRESENCE_REVOKED) {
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
