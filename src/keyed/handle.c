#include "keyed/handle.h"

#include "util/backoff.h"
#include "util/process.h"
#include "util/timeouts.h"

_Thread_local bool is_keyed_thread;

rondo_status handle_init(rondo_keyed *keyed) {
    keyed->fork_generation = fork_generation;
    pthread_mutex_init(&keyed->reset_lock, NULL);
    pthread_mutex_init(&keyed->lock, NULL);
    void *user_handle;
    RETURN_IF_FAILED(handle_open(HANDLE_KEYED, keyed, &user_handle));
    keyed->user_handle = user_handle;
    return RONDO_OK;
}

rondo_status handle_enter_keyed(const rondo_keyed *user_handle, rondo_keyed **keyed) {
    void *object;
    RETURN_IF_FAILED(handle_enter(user_handle, HANDLE_KEYED, &object));
    *keyed = object;
    if ((*keyed)->fork_generation != fork_generation) {
        return handle_leave(
            fail(RONDO_ERROR_USAGE, "keyed belongs to the process that forked this one"));
    }
    return RONDO_OK;
}

void handle_await_pending(const rondo_keyed *keyed) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    while (atomic_load(&keyed->pending) > 0) {
        backoff_pause(&backoff);
    }
}

void handle_name_key(const rondo_keyed *keyed, const char *name, struct text *text) {
    text_add(text, "key \"%s\"", name);
    if (keyed && keyed->group) {
        text_add(text, " of group \"%s\"", keyed->group);
    }
}

rondo_status refuse_on_keyed_thread(const char *call) {
    if (is_keyed_thread) {
        return fail(RONDO_ERROR_USAGE,
                    "%s waits for keyed operations, so their callbacks cannot call it", call);
    }
    return RONDO_OK;
}
