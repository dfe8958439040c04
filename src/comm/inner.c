#include "comm/comm.h"

#include "util/process.h"

rondo_status comm_enter_usable(const rondo_comm *handle, rondo_comm **comm) {
    RETURN_IF_FAILED(comm_enter(handle, comm));
    const rondo_status status = comm_check_usable(*comm);
    return status == RONDO_OK ? RONDO_OK : handle_leave(status);
}

rondo_status comm_current_status(const rondo_comm *comm) {
    return health_status(&comm->health);
}

bool comm_has_failed(const rondo_comm *comm) {
    return health_has_failed(&comm->health);
}

bool comm_is_set_up(const rondo_comm *comm) {
    return atomic_load(&comm->is_set_up);
}

void comm_find_absent(rondo_comm *comm, struct rank_set *absent) {
    pthread_mutex_lock(&comm->health.lock);
    for (int rank = 0; rank < comm->rank_count; rank++) {
        if (rank != comm->rank && comm_awaits(comm, rank)) {
            rank_set_add(absent, rank);
        }
    }
    pthread_mutex_unlock(&comm->health.lock);
}

rondo_comm *comm_handle(const rondo_comm *comm) {
    return comm->handle;
}

const struct peer_table *comm_peers(const rondo_comm *comm) {
    return &comm->peers;
}

const struct settings *comm_settings(const rondo_comm *comm) {
    return &comm->options.settings;
}

const struct traced_comm *comm_traced(const rondo_comm *comm) {
    return &comm->traced;
}

cu_context comm_gpu_context(const rondo_comm *comm) {
    return comm->options.device.context;
}

bool comm_is_of_this_process(const rondo_comm *comm) {
    return comm->fork_generation == fork_generation;
}

bool comm_has_slow_links(const rondo_comm *comm) {
    return comm->cluster.placement || comm->ranks_per_core > 1;
}

rondo_status comm_record_failure(rondo_comm *comm, rondo_status status, const char *text) {
    return health_record(&comm->health, status, text);
}

struct attachment *comm_attach(rondo_comm *comm, struct attachment *attachment) {
    struct attachment *earlier = NULL;
    return atomic_compare_exchange_strong(&comm->attachment, &earlier, attachment) ? attachment
                                                                                   : earlier;
}

struct attachment *comm_attachment(const rondo_comm *comm) {
    return atomic_load(&comm->attachment);
}

void comm_supervise(rondo_comm *inner, struct supervisor supervisor) {
    inner->supervisor = supervisor;
}

void comm_set_key(rondo_comm *inner, const char *key) {
    inner->key = key;
}

void comm_keep_streams_in_step(rondo_comm *inner) {
    gpu_executor_keep_in_step(inner->gpu);
}

bool attachment_is_busy(rondo_comm *comm) {
    struct attachment *attachment = atomic_load(&comm->attachment);
    return attachment && attachment->is_busy(attachment);
}

void attachment_tell(rondo_comm *comm, enum attachment_event event) {
    struct attachment *attachment = atomic_load(&comm->attachment);
    if (attachment) {
        attachment->hear(attachment, event);
    }
}
