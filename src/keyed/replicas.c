/* The calls on a replica: a thread that meets others by the name of a group. */
#include "keyed/replicas.h"

#include "util/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void replica_abort(rondo_keyed *keyed, const char *text) {
    struct replica *replica = (struct replica *)keyed;
    struct text error = {0};
    text_add(&error, "on replica %d, %s", replica->index, text);
    replica_fail(replica, RONDO_ERROR_ABORTED, error.string);
}

static rondo_status refuse_in_group(const char *call) {
    return group_is_open() ? fail(RONDO_ERROR_USAGE, "%s cannot be called in a group", call)
                           : RONDO_OK;
}

rondo_status replica_reset(rondo_keyed *keyed, const char *text) {
    RETURN_IF_FAILED(refuse_in_group("rondo_keyed_reset"));
    pthread_mutex_lock(&keyed->reset_lock);
    replica_abort(keyed, text);
    handle_await_pending(keyed);
    const rondo_status status = replica_move_on((struct replica *)keyed);
    pthread_mutex_unlock(&keyed->reset_lock);
    return status;
}

/* It waits only for the callbacks of operations that have failed, which a callback cannot. */
bool replica_try_to_recover(rondo_keyed *keyed) {
    if (!keyed->group || is_keyed_thread || group_is_open()) {
        return false;
    }
    struct replica *replica = (struct replica *)keyed;
    pthread_mutex_lock(&keyed->reset_lock);
    if (replica_disagreement_is_over(replica)) {
        handle_await_pending(keyed);
        replica_move_on(replica);
    }
    pthread_mutex_unlock(&keyed->reset_lock);
    return true;
}

static rondo_status check_arguments(const char *group, int index, int count) {
    if (!group || !group[0] || strnlen(group, RONDO_KEY_MAX_LENGTH + 1) > RONDO_KEY_MAX_LENGTH) {
        return fail(RONDO_ERROR_ARGUMENT, "group must be a name of 1 to %d bytes",
                    RONDO_KEY_MAX_LENGTH);
    }
    if (count < 1 || count > MAX_RANKS) {
        return fail(RONDO_ERROR_ARGUMENT, "count is %d, but must be from 1 to %d", count,
                    MAX_RANKS);
    }
    if (index < 0 || index >= count) {
        return fail(RONDO_ERROR_ARGUMENT, "index is %d, but must be from 0 to %d", index,
                    count - 1);
    }
    return refuse_in_group("rondo_replica_open");
}

rondo_status rondo_replica_open(rondo_keyed **keyed, const char *group, int index, int count,
                                const int *devices) {
    RETURN_IF_FAILED(check_not_null(keyed, "keyed"));
    *keyed = NULL;
    RETURN_IF_FAILED(check_arguments(group, index, count));
    struct replica *replica = calloc(1, sizeof *replica + (size_t)count * sizeof *devices);
    if (!replica) {
        return fail_no_memory("a replica");
    }
    snprintf(replica->name, sizeof replica->name, "%s", group);
    replica->handle.group = replica->name;
    replica->index = index;
    replica->count = count;
    for (int rank = 0; rank < count; rank++) {
        replica->devices[rank] = devices ? devices[rank] : RONDO_DEVICE_HOST;
    }
    rondo_status status = handle_init(&replica->handle);
    if (status == RONDO_OK && (status = replica_join(replica)) != RONDO_OK) {
        handle_close(replica->handle.user_handle);
    }
    if (status != RONDO_OK) {
        free(replica);
        return status;
    }
    *keyed = replica->handle.user_handle;
    return RONDO_OK;
}

rondo_status rondo_replica_close(rondo_keyed *keyed) {
    if (!keyed) {
        return RONDO_OK;
    }
    void *object;
    RETURN_IF_FAILED(handle_enter(keyed, HANDLE_KEYED, &object));
    struct replica *replica = object;
    const bool is_inherited = replica->handle.fork_generation != fork_generation;
    const bool is_a_replica = replica->handle.group != NULL;
    handle_leave(RONDO_OK);
    if (is_inherited) {
        return RONDO_OK;
    }
    if (!is_a_replica) {
        return fail(RONDO_ERROR_ARGUMENT, "keyed is a communicator's handle, not a replica's");
    }
    RETURN_IF_FAILED(refuse_on_keyed_thread("rondo_replica_close"));
    /* Until nothing is pending, callbacks may submit more and other threads may abort. */
    handle_await_pending(&replica->handle);
    handle_close(keyed);
    handle_await_pending(&replica->handle);
    struct text text = {0};
    text_add(&text, "replica %d was closed", replica->index);
    replica_fail(replica, RONDO_ERROR_PEER, text.string);
    replica_leave(replica);
    once_keys_release(replica->handle.once_keys);
    free(replica);
    return RONDO_OK;
}
