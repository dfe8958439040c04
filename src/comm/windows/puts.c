/* The public one-sided calls: they check their arguments, then run or join the open group. */
#include "comm/comm.h"
#include "comm/group.h"

static rondo_status check_call(const rondo_comm *comm, const char *call, int peer, int signal) {
    const enum comm_state state = atomic_load(&comm->state);
    if (UNLIKELY(state != COMM_READY)) {
        return life_cycle_check(state, &comm->health, CALL_COMMUNICATE, call);
    }
    if (UNLIKELY(!comm_is_of_this_process(comm))) {
        return fail(RONDO_ERROR_USAGE, "%s: comm belongs to the process that forked this one",
                    call);
    }
    if (UNLIKELY((unsigned)peer >= (unsigned)comm->rank_count)) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: peer is %d, but must be from 0 to %d", call, peer,
                    comm->rank_count - 1);
    }
    if (UNLIKELY((unsigned)signal >= RONDO_SIGNAL_COUNT)) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: signal is %d, but must be from 0 to %d", call,
                    signal, RONDO_SIGNAL_COUNT - 1);
    }
    return RONDO_OK;
}

static rondo_status check_input(struct operation *operation) {
    if (UNLIKELY((unsigned)operation->type >= TYPE_COUNT)) {
        return fail(RONDO_ERROR_ARGUMENT, "put_signal: datatype is %d, which is not a type",
                    (int)operation->type);
    }
    if (UNLIKELY(__builtin_mul_overflow(operation->count, type_table[operation->type].bytes,
                                        &operation->input_bytes))) {
        return fail(RONDO_ERROR_ARGUMENT, "put_signal: count is %zu, whose size in bytes overflows",
                    operation->count);
    }
    return operation->input_bytes > 0
               ? check_not_null(operation->input, "put_signal: input (localbuff)")
               : RONDO_OK;
}

/* Under the windows' lock. */
static rondo_status check_target(const rondo_comm *comm, struct operation *operation,
                                 const rondo_window *handle) {
    const struct window *window = windows_find(&comm->executor.windows, handle);
    if (UNLIKELY(!window)) {
        return fail(RONDO_ERROR_ARGUMENT, "put_signal: window is %s",
                    handle ? "not a window of comm" : "NULL");
    }
    const size_t offset = operation->target.offset;
    const size_t bytes = operation->input_bytes;
    const size_t room = window->parts[operation->root].extent.bytes;
    if (UNLIKELY(offset > room || bytes > room - offset)) {
        return fail(
            RONDO_ERROR_ARGUMENT,
            "put_signal: %zu bytes at offset %zu do not fit the window, which has %zu bytes "
            "on rank %d",
            bytes, offset, room, operation->root);
    }
    if (operation->root == comm->rank &&
        buffers_overlap(operation->input, bytes, window->buffer + offset, bytes)) {
        return fail(RONDO_ERROR_ARGUMENT,
                    "put_signal: input (localbuff) overlaps the place that it is put to");
    }
    operation->target.window = window->number;
    return RONDO_OK;
}

static rondo_status check_put(rondo_comm *comm, struct operation *operation,
                              const rondo_window *window) {
    RETURN_IF_FAILED(check_input(operation));
    pthread_mutex_t *lock = &comm->executor.windows.lock;
    pthread_mutex_lock(lock);
    const rondo_status status = check_target(comm, operation, window);
    pthread_mutex_unlock(lock);
    return status;
}

static rondo_status run(rondo_comm *comm, struct operation *operation) {
    RETURN_IF_FAILED(executor_check_operation(&comm->executor, operation));
    RETURN_IF_FAILED(executor_prepare_one_sided(&comm->executor, operation));
    if (group_is_open()) {
        return group_add_operation(comm, operation);
    }
    const rondo_status status = executor_run_one_sided(&comm->executor, operation);
    return status == RONDO_IN_PROGRESS ? comm_run_as_group(comm, operation) : status;
}

static struct operation describe(enum kind kind, size_t count, int peer, int signal,
                                 rondo_stream stream) {
    return (struct operation){.kind = kind,
                              .type = RONDO_UINT8,
                              .op = OP_COPY,
                              .root = peer,
                              .count = count,
                              .stream = stream,
                              .is_one_sided = true,
                              .target.signal = (uint32_t)signal};
}

rondo_status rondo_put_signal(rondo_comm *comm, const void *input, size_t count, rondo_type type,
                              int peer, rondo_window *window, size_t offset, int signal,
                              rondo_stream stream) {
    rondo_comm *object;
    RETURN_IF_FAILED(group_record(comm_enter(comm, &object)));
    struct operation operation = describe(KIND_SEND, count, peer, signal, stream);
    operation.type = type;
    operation.input = input;
    operation.target.offset = offset;
    rondo_status status = check_call(object, "put_signal", peer, signal);
    if (status == RONDO_OK) {
        status = check_put(object, &operation, window);
    }
    return group_record(handle_leave(status == RONDO_OK ? run(object, &operation) : status));
}

rondo_status rondo_signal(rondo_comm *comm, int peer, int signal, rondo_stream stream) {
    rondo_comm *object;
    RETURN_IF_FAILED(group_record(comm_enter(comm, &object)));
    struct operation operation = describe(KIND_SEND, 0, peer, signal, stream);
    const rondo_status status = check_call(object, "signal", peer, signal);
    return group_record(handle_leave(status == RONDO_OK ? run(object, &operation) : status));
}

rondo_status rondo_wait_signal(rondo_comm *comm, int peer, int signal, int count,
                               rondo_stream stream) {
    rondo_comm *object;
    RETURN_IF_FAILED(group_record(comm_enter(comm, &object)));
    struct operation operation = describe(KIND_RECV, (size_t)count, peer, signal, stream);
    rondo_status status = check_call(object, "wait_signal", peer, signal);
    if (status == RONDO_OK && count < 1) {
        status = fail(RONDO_ERROR_ARGUMENT,
                      "wait_signal: count (opCnt) is %d, but must be at least 1", count);
    }
    return group_record(handle_leave(status == RONDO_OK ? run(object, &operation) : status));
}
