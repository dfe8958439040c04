/* The public calls that move data: they check their arguments, then run or join the open group. */
#include "comm/comm.h"
#include "comm/group.h"
#include "util/process.h"

/* Each call is its own copy of the checks, in which the kind is a constant. */
#define INLINE static FORCED_INLINE

#define KIND_ROW(constant, name, ...) [constant] = {#name, __VA_ARGS__},
static const struct kind_info kinds[KIND_COUNT] = {FOR_EACH_KIND(KIND_ROW)};

INLINE rondo_status check_buffer(const rondo_comm *comm, const struct operation *operation,
                                 enum extent extent, const void *buffer, const char *name,
                                 size_t *bytes) {
    const char *call = kinds[operation->kind].name;
    const size_t element_bytes = type_table[operation->type].bytes;
    if (extent == EXTENT_NONE) {
        return RONDO_OK;
    }
    *bytes = operation->count * element_bytes;
    if (extent == EXTENT_COUNT_PER_RANK) {
        *bytes *= (size_t)comm->rank_count;
    }
    if (UNLIKELY(!buffer && *bytes > 0)) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: %s is NULL", call, name);
    }
    if (UNLIKELY((uintptr_t)buffer & (element_bytes - 1)) && *bytes > 0 &&
        !(type_is_complex(operation->type) && (uintptr_t)buffer % (element_bytes / 2) == 0)) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: %s is not aligned for %s", call, name,
                    type_table[operation->type].name);
    }
    return RONDO_OK;
}

/* Buffers may overlap only as the call's in-place form has it. The host's all-to-all takes any. */
INLINE rondo_status check_overlap(const rondo_comm *comm, const struct operation *operation) {
    const struct kind_info *kind = &kinds[operation->kind];
    if (LIKELY(!operation_overlaps_itself(operation)) ||
        operation_is_in_place(operation, kind, comm->rank) ||
        (operation->kind == KIND_ALL_TO_ALL && !executor_is_on_device(&comm->executor))) {
        return RONDO_OK;
    }
    return fail(RONDO_ERROR_ARGUMENT,
                "%s: input (sendbuff) and output (recvbuff) overlap, but not as in place",
                kind->name);
}

INLINE rondo_status check_buffers(const rondo_comm *comm, struct operation *operation) {
    const struct kind_info *kind = &kinds[operation->kind];
    const bool per_rank =
        kind->input == EXTENT_COUNT_PER_RANK || kind->output == EXTENT_COUNT_PER_RANK;
    const size_t bytes_per_count =
        type_table[operation->type].bytes * (per_rank ? (size_t)comm->rank_count : 1);
    ptrdiff_t bytes;
    if (UNLIKELY(__builtin_mul_overflow(operation->count, bytes_per_count, &bytes))) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: count is %zu, whose size in bytes overflows",
                    kind->name, operation->count);
    }
    const bool is_root = comm->rank == operation->root;
    const bool has_input = kind->rooted != ROOTED_INPUT || is_root;
    const bool has_output = kind->rooted != ROOTED_OUTPUT || is_root;
    operation->input = has_input ? operation->input : NULL;
    operation->output = has_output ? operation->output : NULL;
    RETURN_IF_FAILED(check_buffer(comm, operation, has_input ? kind->input : EXTENT_NONE,
                                  operation->input, "input (sendbuff)", &operation->input_bytes));
    RETURN_IF_FAILED(check_buffer(comm, operation, has_output ? kind->output : EXTENT_NONE,
                                  operation->output, "output (recvbuff)",
                                  &operation->output_bytes));
    RETURN_IF_FAILED(check_overlap(comm, operation));
    return executor_check_operation(&comm->executor, operation);
}

static rondo_status check_unusual_op(const rondo_comm *comm, struct operation *operation,
                                     rondo_op op) {
    if (!op_is_built_in(op)) {
        return premul_apply(&comm->premuls, op, operation);
    }
    operation->op = op_built_in(op);
    if (!type_takes_op(operation->type, operation->op)) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: op is %s, which %s does not take",
                    kinds[operation->kind].name, op_names[operation->op],
                    type_table[operation->type].name);
    }
    return RONDO_OK;
}

static bool is_from_any_rank(const struct operation *operation) {
    return operation->kind == KIND_RECV && operation->is_tagged &&
           operation->root == RONDO_ANY_RANK;
}

INLINE rondo_status check(const rondo_comm *comm, struct operation *operation, rondo_op op) {
    const struct kind_info *kind = &kinds[operation->kind];
    const enum comm_state state = atomic_load(&comm->state);
    if (UNLIKELY(state != COMM_READY)) {
        return life_cycle_check(state, &comm->health, CALL_COMMUNICATE, kind->name);
    }
    if (UNLIKELY(comm->fork_generation != fork_generation)) {
        return fail(RONDO_ERROR_USAGE, "%s: comm belongs to the process that forked this one",
                    kind->name);
    }
    if (UNLIKELY((unsigned)operation->type >= TYPE_COUNT)) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: datatype is %d, which is not a type", kind->name,
                    (int)operation->type);
    }
    if (UNLIKELY((unsigned)operation->root >= (unsigned)comm->rank_count) &&
        !is_from_any_rank(operation)) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: %s is %d, but must be from 0 to %d", kind->name,
                    kind_is_transfer(operation->kind) ? "peer" : "root", operation->root,
                    comm->rank_count - 1);
    }
    operation->op = kind->reduces ? (enum op)op : OP_COPY;
    if (kind->reduces && UNLIKELY((unsigned)op > RONDO_AVG || operation->type >= RONDO_BOOL)) {
        RETURN_IF_FAILED(check_unusual_op(comm, operation, op));
    }
    return check_buffers(comm, operation);
}

rondo_status comm_run_as_group(rondo_comm *comm, const struct operation *operation) {
    struct task task = {.executor = &comm->executor, .operation = *operation};
    note_queueing(&task.operation);
    /* An abort, perhaps from a callback on this thread, waits for the group instead. */
    comm_retain(comm);
    handle_drop_hazard(comm->handle);
    const rondo_status status = group_run(&task, 1, NULL);
    comm_release(comm);
    return status;
}

INLINE rondo_status run(rondo_comm *comm, struct operation *operation) {
    const rondo_status status = executor_run_call(&comm->executor, operation);
    return UNLIKELY(status == RONDO_IN_PROGRESS) ? comm_run_as_group(comm, operation) : status;
}

INLINE rondo_status dispatch(rondo_comm *comm, struct operation *operation, rondo_op op) {
    RETURN_IF_FAILED(check(comm, operation, op));
    const bool is_transfer = kind_is_transfer(operation->kind);
    if (UNLIKELY(operation->count == 0) && !is_transfer && operation->kind != KIND_BARRIER) {
        return RONDO_OK;
    }
    if (group_is_open()) {
        return group_add_operation(comm, operation);
    }
    if (is_transfer && operation->root == comm->rank) {
        return comm_run_as_group(comm, operation); /* which says why that cannot work */
    }
    return run(comm, operation);
}

rondo_status comm_check_operation(const rondo_comm *comm, struct operation *operation,
                                  rondo_op op) {
    if (op_is_built_in(op)) {
        return check(comm, operation, op);
    }
    pthread_mutex_t *lock = (pthread_mutex_t *)&comm->premuls.lock;
    pthread_mutex_lock(lock);
    const rondo_status status = check(comm, operation, op);
    pthread_mutex_unlock(lock);
    return status;
}

rondo_status comm_run_collective(rondo_comm *comm, struct operation *operation) {
    RETURN_IF_FAILED(health_status(&comm->health));
    if (operation->count == 0 && operation->kind != KIND_BARRIER) {
        return RONDO_OK;
    }
    return run(comm, operation);
}

INLINE rondo_status submit(enum kind kind, rondo_comm *handle, const void *input, void *output,
                           size_t count, rondo_type type, rondo_op op, int root,
                           rondo_stream stream) {
    rondo_comm *comm;
    RETURN_IF_FAILED(group_record(comm_enter(handle, &comm)));
    /* Field by field: clearing the whole struct first would cost a tiny call dearly. */
    struct operation operation;
    operation.kind = kind;
    operation.type = type;
    operation.root = root;
    operation.count = count;
    operation.input = input;
    operation.output = output;
    operation.input_bytes = 0;
    operation.output_bytes = 0;
    operation.scalar = 0;
    operation.scalar_on_device = false;
    operation.stream = stream;
    operation.is_queued = false;
    operation.is_tagged = false;
    operation.is_one_sided = false;
    return group_record(handle_leave(dispatch(comm, &operation, op)));
}

rondo_status rondo_all_reduce(rondo_comm *comm, const void *input, void *output, size_t count,
                              rondo_type type, rondo_op op, rondo_stream stream) {
    return submit(KIND_ALL_REDUCE, comm, input, output, count, type, op, 0, stream);
}

rondo_status rondo_reduce_scatter(rondo_comm *comm, const void *input, void *output, size_t count,
                                  rondo_type type, rondo_op op, rondo_stream stream) {
    return submit(KIND_REDUCE_SCATTER, comm, input, output, count, type, op, 0, stream);
}

rondo_status rondo_reduce(rondo_comm *comm, const void *input, void *output, size_t count,
                          rondo_type type, rondo_op op, int root, rondo_stream stream) {
    return submit(KIND_REDUCE, comm, input, output, count, type, op, root, stream);
}

rondo_status rondo_all_gather(rondo_comm *comm, const void *input, void *output, size_t count,
                              rondo_type type, rondo_stream stream) {
    return submit(KIND_ALL_GATHER, comm, input, output, count, type, 0, 0, stream);
}

rondo_status rondo_broadcast(rondo_comm *comm, const void *input, void *output, size_t count,
                             rondo_type type, int root, rondo_stream stream) {
    return submit(KIND_BROADCAST, comm, input, output, count, type, 0, root, stream);
}

rondo_status rondo_gather(rondo_comm *comm, const void *input, void *output, size_t count,
                          rondo_type type, int root, rondo_stream stream) {
    return submit(KIND_GATHER, comm, input, output, count, type, 0, root, stream);
}

rondo_status rondo_scatter(rondo_comm *comm, const void *input, void *output, size_t count,
                           rondo_type type, int root, rondo_stream stream) {
    return submit(KIND_SCATTER, comm, input, output, count, type, 0, root, stream);
}

rondo_status rondo_all_to_all(rondo_comm *comm, const void *input, void *output, size_t count,
                              rondo_type type, rondo_stream stream) {
    return submit(KIND_ALL_TO_ALL, comm, input, output, count, type, 0, 0, stream);
}

rondo_status rondo_barrier(rondo_comm *comm, rondo_stream stream) {
    return submit(KIND_BARRIER, comm, NULL, NULL, 0, RONDO_UINT8, 0, 0, stream);
}

rondo_status rondo_send(rondo_comm *comm, const void *input, size_t count, rondo_type type,
                        int peer, rondo_stream stream) {
    return submit(KIND_SEND, comm, input, NULL, count, type, 0, peer, stream);
}

rondo_status rondo_recv(rondo_comm *comm, void *output, size_t count, rondo_type type, int peer,
                        rondo_stream stream) {
    return submit(KIND_RECV, comm, NULL, output, count, type, 0, peer, stream);
}

static rondo_status dispatch_tagged(rondo_comm *comm, struct operation *operation) {
    if (comm->options.device.ordinal != RONDO_DEVICE_HOST) {
        return fail(RONDO_ERROR_USAGE,
                    "%s: a device communicator takes no tags, since its sends and receives match "
                    "in the order of their streams",
                    kinds[operation->kind].name);
    }
    RETURN_IF_FAILED(comm_check_operation(comm, operation, RONDO_SUM));
    return group_is_open() ? group_add_operation(comm, operation)
                           : comm_run_as_group(comm, operation);
}

static rondo_status submit_tagged(rondo_comm *handle, struct operation *operation) {
    rondo_comm *comm;
    RETURN_IF_FAILED(group_record(comm_enter(handle, &comm)));
    operation->is_tagged = true;
    return group_record(handle_leave(dispatch_tagged(comm, operation)));
}

rondo_status rondo_send_tagged(rondo_comm *comm, const void *input, size_t count, rondo_type type,
                               int peer, uint32_t tag) {
    struct operation operation = {
        .kind = KIND_SEND, .type = type, .root = peer, .count = count, .input = input, .tag = tag};
    return submit_tagged(comm, &operation);
}

rondo_status rondo_recv_tagged(rondo_comm *comm, void *output, size_t count, rondo_type type,
                               int peer, uint32_t tag, int *source) {
    struct operation operation = {.kind = KIND_RECV,
                                  .type = type,
                                  .root = peer,
                                  .count = count,
                                  .output = output,
                                  .tag = tag};
    operation.source = source;
    return submit_tagged(comm, &operation);
}
