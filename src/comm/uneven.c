/* Collectives with uneven counts, as groups of sends and receives. */
#include "comm/comm.h"
#include "comm/group.h"

rondo_status blocks_next(struct blocks *blocks, int rank, rondo_type type, char **block) {
    if (!blocks->counts) {
        return fail(RONDO_ERROR_ARGUMENT, "%scounts is NULL", blocks->name);
    }
    const size_t offset = blocks->offsets ? blocks->offsets[rank] : blocks->packed_offset;
    ptrdiff_t end_bytes;
    if (__builtin_add_overflow(offset, blocks->counts[rank], &blocks->packed_offset) ||
        __builtin_mul_overflow(blocks->packed_offset, type_table[type].bytes, &end_bytes)) {
        return fail(RONDO_ERROR_ARGUMENT, "%scounts[%d] and its offset overflow a size in bytes",
                    blocks->name, rank);
    }
    *block = blocks->buffer ? (char *)blocks->buffer + offset * type_table[type].bytes : NULL;
    return RONDO_OK;
}

rondo_status uneven_check(const rondo_comm *comm, enum kind kind,
                          const struct operation *transfers) {
    const size_t count = 2 * (size_t)comm->rank_count;
    struct task *tasks = calloc(count, sizeof *tasks);
    if (!tasks) {
        return fail_no_memory("an uneven collective");
    }
    /* Backwards, so that the queues are checked in the order of the transfers. */
    for (size_t i = 0; i < count; i++) {
        tasks[count - 1 - i] = (struct task){.executor = (struct executor *)&comm->executor,
                                             .operation = transfers[i],
                                             .called_as = kind};
    }
    const rondo_status status = group_check(tasks, count);
    free(tasks);
    return status;
}

/* An all-gather sends every peer the same block, so its `inputs` has no counts of its own. */
static rondo_status add_transfers(rondo_comm *comm, enum kind kind, struct blocks *inputs,
                                  struct blocks *outputs, rondo_type type, rondo_stream stream) {
    if ((unsigned)type >= TYPE_COUNT) {
        return fail(RONDO_ERROR_ARGUMENT, "%s_v: datatype is %d, which is not a type",
                    kind_table[kind].name, (int)type);
    }
    RETURN_IF_FAILED(comm_check(comm, CALL_CONFIGURE));
    const bool gathers = kind == KIND_ALL_GATHER;
    for (int peer = 0; peer < comm->rank_count; peer++) {
        char *input = (char *)inputs->buffer;
        char *output;
        RETURN_IF_FAILED(gathers ? RONDO_OK : blocks_next(inputs, peer, type, &input));
        RETURN_IF_FAILED(blocks_next(outputs, peer, type, &output));
        const size_t count = gathers ? outputs->counts[comm->rank] : inputs->counts[peer];
        RETURN_IF_FAILED(rondo_send(comm->handle, input, count, type, peer, stream));
        RETURN_IF_FAILED(
            rondo_recv(comm->handle, output, outputs->counts[peer], type, peer, stream));
    }
    return RONDO_OK;
}

static rondo_status exchange(rondo_comm *handle, enum kind kind, struct blocks *inputs,
                             struct blocks *outputs, rondo_type type, rondo_stream stream) {
    rondo_comm *comm;
    RETURN_IF_FAILED(group_record(comm_enter(handle, &comm)));
    rondo_group_start();
    const size_t first = group_size();
    const rondo_status added =
        group_record(handle_leave(add_transfers(comm, kind, inputs, outputs, type, stream)));
    group_make_one_call(first, kind);
    const rondo_status ended = rondo_group_end();
    return added != RONDO_OK ? added : ended;
}

rondo_status rondo_all_gather_v(rondo_comm *comm, const void *input, void *output,
                                const size_t *counts, const size_t *offsets, rondo_type type,
                                rondo_stream stream) {
    struct blocks inputs = {.buffer = input};
    struct blocks outputs = {"", output, counts, offsets, 0};
    return exchange(comm, KIND_ALL_GATHER, &inputs, &outputs, type, stream);
}

rondo_status rondo_all_to_all_v(rondo_comm *comm, const void *input, const size_t *input_counts,
                                const size_t *input_offsets, void *output,
                                const size_t *output_counts, const size_t *output_offsets,
                                rondo_type type, rondo_stream stream) {
    struct blocks inputs = {"input_", input, input_counts, input_offsets, 0};
    struct blocks outputs = {"output_", output, output_counts, output_offsets, 0};
    return exchange(comm, KIND_ALL_TO_ALL, &inputs, &outputs, type, stream);
}
