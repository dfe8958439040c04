/* Runs a batch. Fusing changes no bits, since by the bit contract offsets and counts do not. */
#include "gpu/device.h"
#include "keyed/coordinator.h"

#include <string.h>

/* Fusing pays while copying a member twice costs less than an operation of its own. */
struct fusion_limits launch_limits(const rondo_comm *data) {
    if (comm_gpu_context(data)) {
        return (struct fusion_limits){.member_bytes = 256 * KIB, .batch_bytes = 4 * MIB};
    }
    if (comm_has_slow_links(data)) {
        return (struct fusion_limits){.member_bytes = 64 * KIB, .batch_bytes = MIB};
    }
    return (struct fusion_limits){.member_bytes = 2 * KIB, .batch_bytes = 64 * KIB};
}

static rondo_status copy(const struct keyed_worker *worker, void *to, const void *from,
                         size_t bytes) {
    if (worker->gpu) {
        RETURN_IF_CUDA_FAILED(
            cuda.copy_async(cuda_address(to), cuda_address(from), bytes, worker->stream));
    } else {
        memcpy(to, from, bytes);
    }
    return RONDO_OK;
}

/* Block b of the fused buffer holds block b of every member. */
static rondo_status copy_members(const struct keyed_worker *worker, char *fused, bool is_input) {
    const struct submission *first = TAILQ_FIRST(&worker->batch.members);
    const struct kind_info *kind = &kind_table[first->operations->kind];
    const bool is_per_rank = (is_input ? kind->input : kind->output) == EXTENT_COUNT_PER_RANK;
    const size_t blocks = is_per_rank ? (size_t)worker->coordinator->peers->rank_count : 1;
    const size_t element_bytes = type_table[first->operations->type].bytes;
    const struct submission *member;
    TAILQ_FOREACH(member, &worker->batch.members, in_list) {
        const struct operation *operation = member->operations;
        const size_t bytes = operation->count * element_bytes;
        for (size_t block = 0; bytes > 0 && block < blocks; block++) {
            char *place = fused + block * worker->batch.count * element_bytes;
            RETURN_IF_FAILED(is_input
                                 ? copy(worker, place, operation->input + block * bytes, bytes)
                                 : copy(worker, operation->output + block * bytes, place, bytes));
        }
        fused += bytes;
    }
    return RONDO_OK;
}

static rondo_status run_fused(struct keyed_worker *worker) {
    struct operation fused = *TAILQ_FIRST(&worker->batch.members)->operations;
    const struct kind_info *kind = &kind_table[fused.kind];
    const bool is_in_place = kind->input == EXTENT_COUNT && kind->output == EXTENT_COUNT;
    char *input = worker->fusion_buffer;
    char *output = is_in_place ? input : input + worker->limits.batch_bytes;
    fused.count = worker->batch.count;
    fused.input_bytes = 0;
    fused.output_bytes = 0;
    const struct submission *member;
    TAILQ_FOREACH(member, &worker->batch.members, in_list) {
        fused.input_bytes += member->operations->input_bytes;
        fused.output_bytes += member->operations->output_bytes;
    }
    fused.input = fused.input_bytes > 0 ? input : NULL;
    fused.output = fused.output_bytes > 0 ? output : NULL;
    fused.stream = worker->stream;

    if (fused.input) {
        RETURN_IF_FAILED(copy_members(worker, input, true));
    }
    RETURN_IF_FAILED(comm_run_collective(worker->data, &fused));
    return fused.output ? copy_members(worker, output, false) : RONDO_OK;
}

/* An error in the group comes back at its end. */
static rondo_status run_uneven(struct keyed_worker *worker, enum kind kind,
                               const struct operation *transfers) {
    rondo_comm *data = comm_handle(worker->data);
    const int rank_count = worker->coordinator->peers->rank_count;
    rondo_group_start();
    for (int peer = 0; peer < rank_count; peer++) {
        const struct operation *send = &transfers[peer];
        const struct operation *receive = &transfers[rank_count + peer];
        rondo_send(data, send->input, send->count, send->type, peer, worker->stream);
        rondo_recv(data, receive->output, receive->count, receive->type, peer, worker->stream);
    }
    group_make_one_call(0, kind);
    return rondo_group_end();
}

static rondo_status run(struct keyed_worker *worker) {
    struct submission *first = TAILQ_FIRST(&worker->batch.members);
    if (TAILQ_NEXT(first, in_list)) {
        return run_fused(worker);
    }
    if (first->message->shape.is_uneven) {
        return run_uneven(worker, first->message->shape.kind, first->operations);
    }
    first->operations->stream = worker->stream;
    return comm_run_collective(worker->data, first->operations);
}

static rondo_status run_traced(struct keyed_worker *worker) {
    comm_set_key(worker->data, submission_key(TAILQ_FIRST(&worker->batch.members)));
    for (struct submission *member = TAILQ_FIRST(&worker->batch.members); member && trace_is_on();
         member = TAILQ_NEXT(member, in_list)) {
        member->span.event.arrived = trace_now();
        member->span.event.sequence = (uint32_t)first_ref(member->message)->number + 1;
    }
    const rondo_status status = run(worker);
    comm_set_key(worker->data, NULL);
    return status;
}

static rondo_status enqueue(struct keyed_worker *worker) {
    RETURN_IF_FAILED(keyed_stream_begin_batch(worker->gpu, &worker->batch.members));
    RETURN_IF_FAILED(run_traced(worker));
    return keyed_stream_end_batch(worker->gpu, &worker->batch.members);
}

rondo_status launch_batch(struct keyed_worker *worker) {
    if (!worker->gpu) {
        RETURN_IF_FAILED(run_traced(worker));
        submissions_succeed(&worker->batch.members);
        return RONDO_OK;
    }
    const struct saved_context saved = context_enter(comm_gpu_context(worker->data));
    const rondo_status status = enqueue(worker);
    context_leave(saved);
    return status;
}
