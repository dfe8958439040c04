/* Runs a batch. Fusing changes no bits, since by the bit contract offsets and counts do not. */
#include "comm/group.h"
#include "gpu/context.h"
#include "keyed/device.h"
#include "keyed/session.h"

#include <string.h>

/* Fusing pays while copying a member twice costs less than an operation of its own. */
struct fusion_limits launch_limits(const rondo_comm *data) {
    if (data->gpu) {
        return (struct fusion_limits){.member_bytes = 256 * KIB, .batch_bytes = 4 * MIB};
    }
    if (data->cluster.placement || data->ranks_per_core > 1) {
        return (struct fusion_limits){.member_bytes = 64 * KIB, .batch_bytes = MIB};
    }
    return (struct fusion_limits){.member_bytes = 2 * KIB, .batch_bytes = 64 * KIB};
}

static rondo_stream stream_of(const struct session *session) {
    return session->device ? device_stream(session->device) : NULL;
}

static rondo_status copy(const struct session *session, void *to, const void *from, size_t bytes) {
    if (session->device) {
        RETURN_IF_CUDA_FAILED(
            cuda.copy_async(cuda_address(to), cuda_address(from), bytes, stream_of(session)));
    } else {
        memcpy(to, from, bytes);
    }
    return RONDO_OK;
}

static size_t block_count(const struct session *session, enum extent extent) {
    return extent == EXTENT_COUNT_PER_RANK ? (size_t)session->data->rank_count : 1;
}

/* Block b of the fused buffer holds block b of every member. */
static rondo_status copy_members(const struct session *session, char *fused, bool is_input) {
    const struct submission *first = session->batch.members.first;
    const struct kind_info *kind = &kind_table[first->operations->kind];
    const size_t blocks = block_count(session, is_input ? kind->input : kind->output);
    const size_t element_bytes = type_table[first->operations->type].bytes;
    for (const struct submission *member = first; member; member = member->next) {
        const struct operation *operation = member->operations;
        const size_t bytes = operation->count * element_bytes;
        for (size_t block = 0; bytes > 0 && block < blocks; block++) {
            char *place = fused + block * session->batch.count * element_bytes;
            RETURN_IF_FAILED(is_input
                                 ? copy(session, place, operation->input + block * bytes, bytes)
                                 : copy(session, operation->output + block * bytes, place, bytes));
        }
        fused += bytes;
    }
    return RONDO_OK;
}

static rondo_status run_fused(struct session *session) {
    struct operation fused = *session->batch.members.first->operations;
    const struct kind_info *kind = &kind_table[fused.kind];
    const bool is_in_place = kind->input == EXTENT_COUNT && kind->output == EXTENT_COUNT;
    char *input = session->fusion_memory;
    char *output = is_in_place ? input : input + session->limits.batch_bytes;
    fused.count = session->batch.count;
    fused.input_bytes = 0;
    fused.output_bytes = 0;
    for (const struct submission *member = session->batch.members.first; member;
         member = member->next) {
        fused.input_bytes += member->operations->input_bytes;
        fused.output_bytes += member->operations->output_bytes;
    }
    fused.input = fused.input_bytes > 0 ? input : NULL;
    fused.output = fused.output_bytes > 0 ? output : NULL;
    fused.stream = stream_of(session);

    if (fused.input) {
        RETURN_IF_FAILED(copy_members(session, input, true));
    }
    RETURN_IF_FAILED(comm_run_collective(session->data, &fused));
    return fused.output ? copy_members(session, output, false) : RONDO_OK;
}

/* An error in the group comes back at its end. */
static rondo_status run_uneven(struct session *session, enum kind kind,
                               const struct operation *transfers) {
    rondo_comm *data = session->data;
    rondo_group_start();
    for (int peer = 0; peer < data->rank_count; peer++) {
        const struct operation *send = &transfers[peer];
        const struct operation *receive = &transfers[data->rank_count + peer];
        rondo_send(data->handle, send->input, send->count, send->type, peer, stream_of(session));
        rondo_recv(data->handle, receive->output, receive->count, receive->type, peer,
                   stream_of(session));
    }
    group_make_one_call(0, kind);
    return rondo_group_end();
}

static rondo_status run(struct session *session) {
    struct submission *first = session->batch.members.first;
    if (session->batch.member_count > 1) {
        return run_fused(session);
    }
    if (first->announcement->shape.is_uneven) {
        return run_uneven(session, first->announcement->shape.kind, first->operations);
    }
    first->operations->stream = stream_of(session);
    return comm_run_collective(session->data, first->operations);
}

static rondo_status run_traced(struct session *session) {
    session->data->key = submission_key(session->batch.members.first);
    for (struct submission *member = session->batch.members.first; member && trace_is_on();
         member = member->next) {
        member->span.event.arrived = trace_now();
        member->span.event.sequence = (uint32_t)first_mention(member->announcement)->number + 1;
    }
    const rondo_status status = run(session);
    session->data->key = NULL;
    return status;
}

static rondo_status enqueue(struct session *session) {
    RETURN_IF_FAILED(device_await_inputs(session->device, &session->batch.members));
    RETURN_IF_FAILED(run_traced(session));
    return device_follow(session->device, &session->batch.members);
}

rondo_status launch_batch(struct session *session) {
    if (!session->device) {
        RETURN_IF_FAILED(run_traced(session));
        submissions_succeed(&session->batch.members);
        return RONDO_OK;
    }
    const struct context_visit visit = context_enter(session->data->options.device.context);
    const rondo_status status = enqueue(session);
    context_leave(visit);
    return status;
}
