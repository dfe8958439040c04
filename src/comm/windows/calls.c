/* The public calls that make, ask about and end windows. */
#include "comm/comm.h"
#include "comm/group.h"
#include "comm/windows/registration.h"

static rondo_status check_registration(const struct registration *registration) {
    RETURN_IF_FAILED(check_not_null(registration->window, "window_register: window"));
    RETURN_IF_FAILED(check_not_null(registration->buffer, "window_register: buffer"));
    if (registration->flags & ~RONDO_WINDOW_OPTIONAL) {
        return fail(RONDO_ERROR_ARGUMENT, "window_register: flags is %d, which has an unknown bit",
                    registration->flags);
    }
    return RONDO_OK;
}

static rondo_status check_allocation(const struct registration *registration) {
    RETURN_IF_FAILED(check_not_null(registration->allocated, "window_allocate: made"));
    RETURN_IF_FAILED(check_not_null(registration->abort_flag, "window_allocate: abort_flag"));
    return windows_are_on_device(&registration->call.comm->executor.windows)
               ? RONDO_OK
               : fail(RONDO_ERROR_USAGE, "window_allocate: comm is a host communicator");
}

static rondo_status check_arguments(const struct registration *registration) {
    const enum purpose purpose = registration->call.purpose;
    RETURN_IF_FAILED(bootstrap_call_check(&registration->call, CALL_COMMUNICATE));
    RETURN_IF_FAILED(purpose == PURPOSE_WINDOW ? check_registration(registration)
                                               : check_allocation(registration));
    if (registration->bytes == 0 || registration->bytes > PTRDIFF_MAX) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: bytes is %zu", purpose_name(purpose),
                    registration->bytes);
    }
    return RONDO_OK;
}

static rondo_status submit(const rondo_comm *comm, struct registration *registration) {
    if (registration->window) {
        *registration->window = NULL;
    }
    RETURN_IF_FAILED(group_record(comm_acquire(comm, &registration->call.comm)));
    rondo_status status = check_arguments(registration);
    if (status == RONDO_OK) {
        status = group_run_or_add_bootstrap_call(&registration->call, sizeof *registration);
    }
    comm_release(registration->call.comm);
    return group_record(status);
}

rondo_status rondo_window_register(rondo_comm *comm, void *buffer, size_t bytes, int flags,
                                   rondo_window **window) {
    struct registration registration = {
        .call = {.purpose = PURPOSE_WINDOW, .run = registration_run},
        .buffer = buffer,
        .bytes = bytes,
        .flags = flags,
        .window = window};
    return submit(comm, &registration);
}

rondo_status rondo_window_allocate(rondo_comm *comm, size_t bytes, rondo_device_window *made,
                                   const uint32_t **abort_flag) {
    struct registration registration = {
        .call = {.purpose = PURPOSE_ALLOCATION, .run = registration_run},
        .bytes = bytes,
        .window = made ? &made->window : NULL,
        .allocated = made,
        .abort_flag = abort_flag};
    return submit(comm, &registration);
}

static rondo_status refuse_window(const char *call, const rondo_window *window) {
    return fail(RONDO_ERROR_ARGUMENT, "%s: window is %p, which is not a window of comm", call,
                (const void *)window);
}

/* A forked child leaves its parent's windows alone. */
static rondo_status deregister(rondo_comm *comm, const rondo_window *handle) {
    if (!handle || !comm_is_of_this_process(comm)) {
        return RONDO_OK;
    }
    struct window *window = windows_remove(&comm->executor.windows, handle);
    if (!window) {
        return refuse_window("window_deregister", handle);
    }
    window_free(window);
    return RONDO_OK;
}

/* It holds a reference and no hazard pointer, so that an abort does not wait for the driver. */
rondo_status rondo_window_deregister(rondo_comm *comm, rondo_window *window) {
    rondo_comm *object;
    const rondo_status found = comm_acquire(comm, &object);
    if (found == RONDO_ERROR_ABORTED) {
        return RONDO_OK; /* its windows have ended with it */
    }
    RETURN_IF_FAILED(group_record(found));
    const rondo_status status = deregister(object, window);
    comm_release(object);
    return group_record(status);
}

rondo_status rondo_window_buffer(const rondo_comm *comm, const rondo_window *window,
                                 void **buffer) {
    RETURN_IF_FAILED(check_not_null(buffer, "window_buffer: buffer"));
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    struct windows *windows = &object->executor.windows;
    pthread_mutex_lock(&windows->lock);
    const struct window *found = windows_find(windows, window);
    *buffer = found ? found->buffer : NULL;
    pthread_mutex_unlock(&windows->lock);
    return handle_leave(*buffer ? RONDO_OK : refuse_window("window_buffer", window));
}

rondo_status rondo_window_address(const rondo_window *window, int peer, int flags, size_t offset,
                                  void **address) {
    RETURN_IF_FAILED(check_not_null(window, "window_address: window"));
    RETURN_IF_FAILED(check_not_null(address, "window_address: address"));
    if (flags & ~RONDO_RANK_IN_TEAM) {
        return fail(RONDO_ERROR_ARGUMENT, "window_address: flags is %d, which has an unknown bit",
                    flags);
    }
    return window_address(window, peer, flags == RONDO_RANK_IN_TEAM, offset, address);
}
