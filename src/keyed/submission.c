#include "keyed/submission.h"

#include "gpu/device.h"
#include "progress/request.h"
#include "util/hash_table.h"
#include "util/timeouts.h"

#include <stdlib.h>
#include <string.h>

/*
 * A handle's used-once keys whose requests are not yet freed. The scheduler forgets such a key at
 * its launch, so only this table can tell one that has run from one that is yet to come. Requests
 * may outlive the handle, so each of them holds the table too.
 */
struct once_keys {
    pthread_mutex_t lock;
    struct hash_table submissions; /* the latest of each name */
    atomic_size_t holders;
};

static bool has_key(const void *submission, const void *name) {
    return strcmp(submission_key(submission), name) == 0;
}

/* Under the table's lock. */
static struct submission *find_once_key(const struct once_keys *keys, const struct key_ref *ref) {
    return hash_table_find(&keys->submissions, ref->hash, has_key, ref->name);
}

rondo_status submission_add_to_once_keys(struct submission *submission) {
    struct once_keys *keys = submission->owner->once_keys;
    if (!keys) {
        keys = submission->owner->once_keys = calloc(1, sizeof *keys);
        if (!keys) {
            return fail_no_memory("a key");
        }
        pthread_mutex_init(&keys->lock, NULL);
        atomic_init(&keys->holders, 1);
    }
    atomic_fetch_add(&keys->holders, 1);
    submission->once_keys = keys;
    const struct key_ref *ref = first_ref(submission->message);
    pthread_mutex_lock(&keys->lock);
    const struct submission *earlier = find_once_key(keys, ref);
    if (earlier) {
        hash_table_remove(&keys->submissions, ref->hash, earlier);
    }
    const bool is_added = hash_table_add(&keys->submissions, ref->hash, submission);
    pthread_mutex_unlock(&keys->lock);
    return is_added ? RONDO_OK : fail_no_memory("a key");
}

void once_keys_release(struct once_keys *keys) {
    if (keys && atomic_fetch_sub(&keys->holders, 1) == 1) {
        hash_table_free(&keys->submissions);
        free(keys);
    }
}

static void remove_from_once_keys(const struct submission *submission) {
    struct once_keys *keys = submission->once_keys;
    const struct key_ref *ref = first_ref(submission->message);
    pthread_mutex_lock(&keys->lock);
    if (find_once_key(keys, ref) == submission) {
        hash_table_remove(&keys->submissions, ref->hash, submission);
    }
    pthread_mutex_unlock(&keys->lock);
    once_keys_release(keys);
}

static bool is_once_key(const rondo_keyed *owner, const struct key_ref *ref) {
    if (!owner->once_keys) {
        return false;
    }
    pthread_mutex_lock(&owner->once_keys->lock);
    const bool is_there = find_once_key(owner->once_keys, ref) != NULL;
    pthread_mutex_unlock(&owner->once_keys->lock);
    return is_there;
}

static void release(void *context) {
    struct submission *submission = context;
    if (submission->once_keys) {
        remove_from_once_keys(submission);
    }
    if (submission->event) {
        const struct saved_context saved = context_enter(submission->context);
        cuda.event_destroy(submission->event);
        context_leave(saved);
    }
}

static rondo_status check_may_block(void) {
    return refuse_on_keyed_thread("rondo_request_wait");
}

static const struct request_worker worker = {.release = release,
                                             .check_may_block = check_may_block};

static rondo_status allocate(struct submission **submission, size_t operation_count,
                             size_t message_bytes) {
    const size_t head_bytes = sizeof **submission + operation_count * sizeof(struct operation);
    rondo_request *request;
    RETURN_IF_FAILED(request_new_with_room(&request, &worker, head_bytes + message_bytes));
    struct submission *made = request_context(request, &worker);
    *made = (struct submission){.request = request,
                                .since = clock_now(),
                                .message = (struct key_message *)((char *)made + head_bytes)};
    memset(made->message, 0, message_bytes);
    made->message->bytes = (uint32_t)message_bytes;
    *submission = made;
    return RONDO_OK;
}

static void write_ref(struct key_ref *ref, uint32_t scope, const char *name) {
    ref->length = (uint32_t)strlen(name);
    ref->hash = hash_bytes(scope, name, ref->length);
    memcpy(ref->name, name, ref->length);
}

rondo_status submission_new(struct submission **submission, rondo_keyed *owner,
                            const rondo_key *key, bool is_uneven, int rank_count) {
    size_t bytes = sizeof(struct key_message) + ref_bytes(strlen(key->name));
    for (int i = 0; i < key->after_count; i++) {
        bytes += ref_bytes(strlen(key->after[i]));
    }
    bytes += is_uneven ? uneven_counts_bytes(rank_count) : 0;
    RETURN_IF_FAILED(allocate(submission, is_uneven ? 2 * (size_t)rank_count : 1, bytes));

    (*submission)->owner = owner;
    struct key_message *message = (*submission)->message;
    message->scope = owner->scope;
    message->priority = key->priority;
    message->ref_count = 1 + (uint32_t)key->after_count;
    struct key_ref *ref = first_ref(message);
    write_ref(ref, owner->scope, key->name);
    ref->is_once = (key->flags & RONDO_KEY_ONCE) != 0;
    for (int i = 0; i < key->after_count; i++) {
        ref = next_ref(ref);
        write_ref(ref, owner->scope, key->after[i]);
        ref->is_once = is_once_key(owner, ref);
    }
    return RONDO_OK;
}

rondo_status submission_new_closing(struct submission **submission, uint32_t scope) {
    RETURN_IF_FAILED(allocate(submission, 0, sizeof(struct key_message)));
    (*submission)->message->scope = scope;
    return RONDO_OK;
}

void submission_trace(struct submission *submission, const struct traced_comm *comm) {
    const struct shape *shape = &submission->message->shape;
    note_queueing(submission->operations);
    submission->span.event = (struct event){.type = EVENT_KEYED,
                                            .start = submission->operations->queueing.time,
                                            .comm = comm->index,
                                            .peer = (uint16_t)shape->root,
                                            .count = shape->count,
                                            .kind = shape->kind,
                                            .data_type = shape->type,
                                            .op = shape->op,
                                            .algorithm = UNKNOWN_ALGORITHM};
    if (submission->span.event.start != 0) {
        span_open(&submission->span, submission_key(submission));
    }
}

static void end_span(struct submission *submission) {
    if (trace_is_on() && span_is_open(&submission->span)) {
        submission->span.event.end = trace_now();
        span_close(&submission->span, submission_key(submission));
    }
}

void submission_discard(struct submission *submission) {
    end_span(submission);
    request_let_go(submission->request);
    rondo_request_free(submission->request);
}

static void let_go(struct submission *submission) {
    rondo_keyed *owner = submission->owner;
    request_let_go(submission->request);
    atomic_fetch_sub(&owner->pending, 1);
}

/* Results go out last first: a thread that waits for each in turn is then woken only once. */
void submissions_succeed(struct submissions *list) {
    struct submission *submission;
    TAILQ_FOREACH_REVERSE(submission, list, submissions, in_list) {
        end_span(submission);
        request_set_result(submission->request, RONDO_OK, NULL);
    }
    while ((submission = submissions_pop(list))) {
        let_go(submission);
    }
}

void submission_fail(struct submission *submission, rondo_status status, const char *text) {
    if (!submission->owner) {
        submission_discard(submission);
        return;
    }
    /* One that raced with a destroy or a second reset finds no error standing, but has not run. */
    if (status == RONDO_OK) {
        status = RONDO_ERROR_ABORTED;
        text = "its handle was destroyed or reset meanwhile";
    }
    struct text error = {0};
    handle_name_key(submission->owner, submission_key(submission), &error);
    text_add(&error, ": %s", text);
    end_span(submission);
    request_set_result(submission->request, status, error.string);
    doorbell_wake(&submission->launch_doorbell);
    let_go(submission);
}

static bool is_launched_or_done(const struct submission *submission) {
    return atomic_load(&submission->is_launched) || request_is_done(submission->request);
}

static void await_launch(struct submission *submission) {
    while (!is_launched_or_done(submission)) {
        doorbell_arm(&submission->launch_doorbell);
        if (is_launched_or_done(submission)) {
            /* Another thread may sleep on our arming. */
            doorbell_wake(&submission->launch_doorbell);
        } else {
            doorbell_sleep(&submission->launch_doorbell, LONG_SLEEP);
        }
    }
}

rondo_status rondo_request_hand_to_stream(rondo_request *request, rondo_stream stream) {
    rondo_status status = rondo_request_test(request);
    if (status != RONDO_IN_PROGRESS) {
        return status;
    }
    struct submission *submission = request_context(request, &worker);
    if (submission && !atomic_load(&submission->is_launched)) {
        RETURN_IF_FAILED(refuse_on_keyed_thread("rondo_request_hand_to_stream"));
    }
    if (!submission || !submission->event) {
        return rondo_request_wait(request, RONDO_NO_TIMEOUT, 0);
    }
    /* A stream must not wait for a launch that is yet to be made: a cudaFree could block that. */
    request_hold(request); /* its callback may free it */
    await_launch(submission);
    status = rondo_request_test(request);
    if (status == RONDO_IN_PROGRESS) {
        const struct saved_context saved = context_enter(submission->context);
        const cu_result result = cuda.stream_wait_event(stream, submission->event, 0);
        context_leave(saved);
        status = result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "stream cannot be used");
    }
    rondo_request_free(request);
    return status;
}
