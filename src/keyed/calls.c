/* The public calls on a handle: they check their arguments, and post to the coordinator. */
#include "keyed/replicas.h"

#include <stdalign.h>
#include <string.h>

enum {
    MOST_DEPENDENCIES = 1 << 16
};

/* A collective's arguments. An uneven one has blocks in place of a count. */
struct call {
    struct operation operation;
    rondo_op op;
    struct blocks *inputs; /* NULL for an all-gather */
    struct blocks *outputs;
};

static bool is_a_name(const char *name) {
    return name && name[0] && strnlen(name, RONDO_KEY_MAX_LENGTH + 1) <= RONDO_KEY_MAX_LENGTH;
}

static rondo_status read_key(const rondo_key *given, rondo_key *key) {
    RETURN_IF_FAILED(check_not_null(given, "key"));
    /* Programs that were built before the struct had flags pass a shorter one. */
    if (given->size < offsetof(rondo_key, flags) || given->size % alignof(rondo_key) != 0) {
        return fail(RONDO_ERROR_ARGUMENT, "key->size is %zu: start from RONDO_KEY_INIT",
                    given->size);
    }
    *key = (rondo_key){0};
    memcpy(key, given, min_size(given->size, sizeof *key));
    if (!is_a_name(key->name)) {
        return fail(RONDO_ERROR_ARGUMENT, "key->name must be a name of 1 to %d bytes",
                    RONDO_KEY_MAX_LENGTH);
    }
    if (key->flags & ~(uint64_t)RONDO_KEY_ONCE) {
        return fail(RONDO_ERROR_ARGUMENT, "key \"%s\": flags may hold only RONDO_KEY_ONCE",
                    key->name);
    }
    if (key->after_count < 0 || key->after_count > MOST_DEPENDENCIES) {
        return fail(RONDO_ERROR_ARGUMENT, "key \"%s\": after_count is %d, but must be from 0 to %d",
                    key->name, key->after_count, MOST_DEPENDENCIES);
    }
    for (int i = 0; i < key->after_count; i++) {
        if (!key->after || !is_a_name(key->after[i])) {
            return fail(RONDO_ERROR_ARGUMENT,
                        "key \"%s\": after[%d] must be a name of 1 to %d bytes", key->name, i,
                        RONDO_KEY_MAX_LENGTH);
        }
    }
    return RONDO_OK;
}

/* The handle is locked. The error becomes the thread's last. */
static rondo_status recall_error(const rondo_keyed *keyed, bool is_shown) {
    if (keyed->failure.status != RONDO_OK) {
        status_remember(keyed->failure.text);
        return keyed->failure.status;
    }
    struct failure failure;
    if (atomic_load(&keyed->coordinator->has_failed) &&
        coordinator_recall(keyed->coordinator, is_shown, &failure) != RONDO_OK) {
        coordinator_post_cause(keyed->coordinator, &failure);
        status_remember(failure.text);
        return failure.status;
    }
    return comm_current_status(keyed->coordinator->parent);
}

static rondo_status fill_transfers(struct submission *submission, const rondo_comm *comm,
                                   const struct call *call) {
    const struct operation *given = &call->operation;
    if ((unsigned)given->type >= TYPE_COUNT) {
        return fail(RONDO_ERROR_ARGUMENT, "datatype is %d, which is not a type", (int)given->type);
    }
    const int rank = comm_peers(comm)->rank;
    const int rank_count = comm_peers(comm)->rank_count;
    uint64_t *counts = uneven_counts(submission->message, rank_count);
    for (int peer = 0; peer < rank_count; peer++) {
        struct operation *send = &submission->operations[peer];
        struct operation *receive = &submission->operations[rank_count + peer];
        *send = (struct operation){
            .kind = KIND_SEND, .type = given->type, .root = peer, .stream = given->stream};
        *receive = *send;
        receive->kind = KIND_RECV;
        char *input = (char *)given->input;
        RETURN_IF_FAILED(blocks_next(call->outputs, peer, given->type, &receive->output));
        if (call->inputs) {
            RETURN_IF_FAILED(blocks_next(call->inputs, peer, given->type, &input));
        }
        send->input = input;
        send->count = call->inputs ? call->inputs->counts[peer] : call->outputs->counts[rank];
        receive->count = call->outputs->counts[peer];
        RETURN_IF_FAILED(comm_check_operation(comm, send, 0));
        RETURN_IF_FAILED(comm_check_operation(comm, receive, 0));
        counts[peer] = send->count;
        counts[rank_count + peer] = receive->count;
    }
    if (counts[rank] != counts[rank_count + rank]) {
        return fail(RONDO_ERROR_ARGUMENT, "input_counts and output_counts differ for this rank");
    }
    return uneven_check(comm, given->kind, submission->operations);
}

static rondo_status fill(struct submission *submission, const rondo_comm *comm,
                         const struct call *call) {
    const struct operation *given = &call->operation;
    if (call->outputs) {
        RETURN_IF_FAILED(fill_transfers(submission, comm, call));
    } else {
        *submission->operations = *given;
        RETURN_IF_FAILED(comm_check_operation(comm, submission->operations, call->op));
    }
    submission->message->shape = (struct shape){.count = given->count,
                                                .root = given->root,
                                                .kind = (uint8_t)given->kind,
                                                .type = (uint8_t)given->type,
                                                .op = (uint8_t)submission->operations->op,
                                                .is_uneven = call->outputs != NULL};
    cu_context context = comm_gpu_context(comm);
    if (context) {
        RETURN_IF_FAILED(submission_mark_input(submission, context, given->stream));
    }
    return first_ref(submission->message)->is_once ? submission_add_to_once_keys(submission)
                                                   : RONDO_OK;
}

static rondo_status post(rondo_keyed *keyed, const rondo_key *key, const struct call *call,
                         rondo_request **request) {
    RETURN_IF_FAILED(recall_error(keyed, true));
    const rondo_comm *comm = keyed->coordinator->parent;
    struct submission *submission;
    RETURN_IF_FAILED(submission_new(&submission, keyed, key, call->outputs != NULL,
                                    keyed->coordinator->peers->rank_count));
    const rondo_status status = fill(submission, comm, call);
    if (status != RONDO_OK) {
        submission_discard(submission);
        return status;
    }
    if (trace_is_on()) {
        submission_trace(submission, comm_traced(comm));
    }
    *request = submission->request;
    keyed->has_submitted = true;
    atomic_fetch_add(&keyed->pending, 1);
    if (coordinator_post(keyed->coordinator, submission)) {
        return RONDO_OK;
    }
    atomic_fetch_sub(&keyed->pending, 1);
    *request = NULL;
    submission_discard(submission);
    return recall_error(keyed, true);
}

static rondo_status submit(const rondo_keyed *handle, const rondo_key *given,
                           const struct call *call, rondo_request **request) {
    RETURN_IF_FAILED(check_not_null(request, "request"));
    *request = NULL;
    rondo_key key;
    RETURN_IF_FAILED(read_key(given, &key));
    rondo_keyed *keyed;
    RETURN_IF_FAILED(handle_enter_keyed(handle, &keyed));
    pthread_mutex_lock(&keyed->lock);
    rondo_status status = post(keyed, &key, call, request);
    pthread_mutex_unlock(&keyed->lock);
    if (UNLIKELY(status == RONDO_ERROR_MISMATCH) && replica_try_to_recover(keyed)) {
        pthread_mutex_lock(&keyed->lock);
        status = post(keyed, &key, call, request);
        pthread_mutex_unlock(&keyed->lock);
    }
    if (status != RONDO_OK) {
        struct text error = {0};
        handle_name_key(keyed, key.name, &error);
        text_add(&error, ": %s", rondo_last_error());
        status_remember(error.string);
    }
    return handle_leave(status);
}

static rondo_status submit_even(enum kind kind, rondo_keyed *keyed, const rondo_key *key,
                                const void *input, void *output, size_t count, rondo_type type,
                                rondo_op op, int root, rondo_stream stream,
                                rondo_request **request) {
    const struct call call = {.operation = {.kind = kind,
                                            .type = type,
                                            .root = root,
                                            .count = count,
                                            .input = input,
                                            .output = output,
                                            .stream = stream},
                              .op = op};
    return submit(keyed, key, &call, request);
}

rondo_status rondo_keyed_all_reduce(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                    void *output, size_t count, rondo_type type, rondo_op op,
                                    rondo_stream stream, rondo_request **request) {
    return submit_even(KIND_ALL_REDUCE, keyed, key, input, output, count, type, op, 0, stream,
                       request);
}

rondo_status rondo_keyed_reduce_scatter(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                        void *output, size_t count, rondo_type type, rondo_op op,
                                        rondo_stream stream, rondo_request **request) {
    return submit_even(KIND_REDUCE_SCATTER, keyed, key, input, output, count, type, op, 0, stream,
                       request);
}

rondo_status rondo_keyed_reduce(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                void *output, size_t count, rondo_type type, rondo_op op, int root,
                                rondo_stream stream, rondo_request **request) {
    return submit_even(KIND_REDUCE, keyed, key, input, output, count, type, op, root, stream,
                       request);
}

rondo_status rondo_keyed_all_gather(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                    void *output, size_t count, rondo_type type,
                                    rondo_stream stream, rondo_request **request) {
    return submit_even(KIND_ALL_GATHER, keyed, key, input, output, count, type, 0, 0, stream,
                       request);
}

rondo_status rondo_keyed_broadcast(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                   void *output, size_t count, rondo_type type, int root,
                                   rondo_stream stream, rondo_request **request) {
    return submit_even(KIND_BROADCAST, keyed, key, input, output, count, type, 0, root, stream,
                       request);
}

rondo_status rondo_keyed_gather(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                void *output, size_t count, rondo_type type, int root,
                                rondo_stream stream, rondo_request **request) {
    return submit_even(KIND_GATHER, keyed, key, input, output, count, type, 0, root, stream,
                       request);
}

rondo_status rondo_keyed_scatter(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                 void *output, size_t count, rondo_type type, int root,
                                 rondo_stream stream, rondo_request **request) {
    return submit_even(KIND_SCATTER, keyed, key, input, output, count, type, 0, root, stream,
                       request);
}

rondo_status rondo_keyed_all_to_all(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                    void *output, size_t count, rondo_type type,
                                    rondo_stream stream, rondo_request **request) {
    return submit_even(KIND_ALL_TO_ALL, keyed, key, input, output, count, type, 0, 0, stream,
                       request);
}

rondo_status rondo_keyed_barrier(rondo_keyed *keyed, const rondo_key *key, rondo_stream stream,
                                 rondo_request **request) {
    return submit_even(KIND_BARRIER, keyed, key, NULL, NULL, 0, RONDO_UINT8, 0, 0, stream, request);
}

rondo_status rondo_keyed_all_gather_v(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                      void *output, const size_t *counts, const size_t *offsets,
                                      rondo_type type, rondo_stream stream,
                                      rondo_request **request) {
    struct blocks outputs = {"", output, counts, offsets, 0};
    const struct call call = {
        .operation = {.kind = KIND_ALL_GATHER, .type = type, .input = input, .stream = stream},
        .outputs = &outputs};
    return submit(keyed, key, &call, request);
}

rondo_status rondo_keyed_all_to_all_v(rondo_keyed *keyed, const rondo_key *key, const void *input,
                                      const size_t *input_counts, const size_t *input_offsets,
                                      void *output, const size_t *output_counts,
                                      const size_t *output_offsets, rondo_type type,
                                      rondo_stream stream, rondo_request **request) {
    struct blocks inputs = {"input_", input, input_counts, input_offsets, 0};
    struct blocks outputs = {"output_", output, output_counts, output_offsets, 0};
    const struct call call = {
        .operation = {.kind = KIND_ALL_TO_ALL, .type = type, .stream = stream},
        .inputs = &inputs,
        .outputs = &outputs};
    return submit(keyed, key, &call, request);
}

rondo_status rondo_comm_keyed(rondo_comm *comm, rondo_keyed **keyed) {
    RETURN_IF_FAILED(check_not_null(keyed, "keyed"));
    *keyed = NULL;
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter_usable(comm, &object));
    struct coordinator *coordinator;
    const rondo_status status = coordinator_of(object, &coordinator);
    *keyed = status == RONDO_OK ? coordinator->handle.user_handle : NULL;
    return handle_leave(status);
}

static rondo_status standing_error(rondo_keyed *keyed) {
    pthread_mutex_lock(&keyed->lock);
    const rondo_status status = recall_error(keyed, false);
    pthread_mutex_unlock(&keyed->lock);
    return status;
}

rondo_status rondo_keyed_error(rondo_keyed *keyed) {
    rondo_keyed *object;
    RETURN_IF_FAILED(handle_enter_keyed(keyed, &object));
    const rondo_status status = standing_error(object);
    const bool may_be_over = status == RONDO_ERROR_MISMATCH && replica_try_to_recover(object);
    return handle_leave(may_be_over ? standing_error(object) : status);
}

rondo_status rondo_keyed_abort(rondo_keyed *keyed, const char *reason) {
    rondo_keyed *object;
    RETURN_IF_FAILED(handle_enter_keyed(keyed, &object));
    struct text text = {0};
    text_add(&text, "keyed operations were aborted%s%s", reason ? ": " : "", reason ? reason : "");
    if (object->group) {
        replica_abort(object, text.string);
    } else {
        coordinator_abort(object->coordinator, text.string);
    }
    return handle_leave(RONDO_OK);
}

rondo_status rondo_keyed_reset(rondo_keyed *keyed) {
    static const char text[] = "keyed operations were reset";
    RETURN_IF_FAILED(refuse_on_keyed_thread("rondo_keyed_reset"));
    rondo_keyed *object;
    RETURN_IF_FAILED(handle_enter_keyed(keyed, &object));
    if (object->group) {
        return handle_leave(replica_reset(object, text));
    }
    /* It waits for callbacks, and one of those may abort the communicator. */
    struct coordinator *coordinator = object->coordinator;
    rondo_comm *comm = coordinator->parent;
    comm_retain(comm);
    handle_leave(RONDO_OK);
    coordinator_reset(coordinator, text);
    const rondo_status status = comm_current_status(comm);
    comm_release(comm);
    return status;
}
