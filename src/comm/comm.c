/* What the user, and the keyed layer, may ask of a communicator. */
#include "comm/comm.h"

#include "util/process.h"

void comm_retain(rondo_comm *comm) {
    atomic_fetch_add(&comm->references, 1);
}

rondo_status comm_acquire(const rondo_comm *handle, rondo_comm **comm) {
    RETURN_IF_FAILED(comm_enter(handle, comm));
    comm_retain(*comm);
    return handle_leave(RONDO_OK);
}

static rondo_status enter_for(const rondo_comm *handle, enum comm_call call, rondo_comm **comm) {
    RETURN_IF_FAILED(comm_enter(handle, comm));
    const rondo_status status = comm_check(*comm, call);
    return status == RONDO_OK ? RONDO_OK : handle_leave(status);
}

rondo_status comm_enter_usable(const rondo_comm *handle, rondo_comm **comm) {
    return enter_for(handle, CALL_CONFIGURE, comm);
}

/* A split that fails its parent does so before it counts itself off, so the count is read first. */
rondo_status comm_error(const rondo_comm *comm) {
    const bool has_children_in_progress = atomic_load(&comm->children.in_progress) > 0;
    RETURN_IF_FAILED(comm_check(comm, CALL_GET_ERROR));
    return has_children_in_progress ? RONDO_IN_PROGRESS : RONDO_OK;
}

/* ---- The public queries ---- */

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
    if (status != RONDO_IN_PROGRESS) {
        executor_note_error_query(&object->executor);
    }
    /* After its watchdog has revoked, PyTorch asks this, and raises with the last error's text. */
    if (status == RONDO_OK && atomic_load(&object->health.is_revoked)) {
        status_remember(object->health.failure.text);
    }
    return handle_leave(status);
}

static rondo_status enter_query(const rondo_comm *handle, const int *answer, const char *name,
                                rondo_comm **comm) {
    RETURN_IF_FAILED(check_not_null(answer, name));
    return enter_for(handle, CALL_QUERY, comm);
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

rondo_status rondo_comm_team_size(const rondo_comm *comm, int *size) {
    rondo_comm *object;
    RETURN_IF_FAILED(enter_query(comm, size, "size", &object));
    const struct windows *windows = &object->executor.windows;
    *size = windows->are_possible ? windows->team_size : 0;
    return handle_leave(RONDO_OK);
}

rondo_status rondo_comm_lost_ranks(const rondo_comm *comm, int *ranks, int *count) {
    RETURN_IF_FAILED(check_not_null(ranks, "ranks"));
    rondo_comm *object;
    RETURN_IF_FAILED(enter_query(comm, count, "count", &object));
    peers_check_lives(&object->peers);
    *count = 0;
    for (int rank = 0; rank < object->rank_count; rank++) {
        const struct peer *entry = &object->peers.entries[rank];
        if (atomic_load(&entry->liveness.presence) > PRESENCE_REVOKED ||
            atomic_load(&entry->liveness.has_ended)) {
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
    RETURN_IF_FAILED(comm_enter_usable(comm, &object));
    pthread_mutex_lock(&object->health.lock); /* comm_dup copies it on another thread */
    object->options.settings.timeout = seconds;
    pthread_mutex_unlock(&object->health.lock);
    return handle_leave(RONDO_OK);
}

rondo_status rondo_comm_timeout(const rondo_comm *comm, double *seconds) {
    RETURN_IF_FAILED(check_not_null(seconds, "seconds"));
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter_usable(comm, &object));
    *seconds = object->options.settings.timeout;
    return handle_leave(RONDO_OK);
}

/* ---- For the keyed layer ---- */

/* The health turns OK a moment before the state allows calls. */
rondo_status comm_current_status(const rondo_comm *comm) {
    return atomic_load(&comm->state) == COMM_CREATING ? RONDO_IN_PROGRESS
                                                      : health_status(&comm->health);
}

bool comm_has_failed(const rondo_comm *comm) {
    return health_has_failed(&comm->health);
}

bool comm_is_set_up(const rondo_comm *comm) {
    const enum comm_state state = atomic_load(&comm->state);
    return state != COMM_CREATING && state != COMM_CREATE_FAILED;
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
    return comm->remote.placement || comm->ranks_per_core > 1;
}

rondo_status comm_record_failure(rondo_comm *comm, rondo_status status, const char *text) {
    return health_record(&comm->health, status, text);
}

struct extension *comm_extend(rondo_comm *comm, struct extension *extension) {
    struct extension *earlier = NULL;
    return atomic_compare_exchange_strong(&comm->extension, &earlier, extension) ? extension
                                                                                 : earlier;
}

struct extension *comm_extension(const rondo_comm *comm) {
    return atomic_load(&comm->extension);
}

void comm_set_wait_hooks(rondo_comm *inner, struct wait_hooks wait_hooks) {
    inner->wait_hooks = wait_hooks;
    atomic_store(&inner->has_wait_hooks, true);
}

void comm_set_key(rondo_comm *inner, const char *key) {
    inner->key = key;
}

void comm_keep_streams_in_step(rondo_comm *inner) {
    executor_keep_in_step(&inner->executor);
}
