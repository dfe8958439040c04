#include "keyed/submission.h"

#include "gpu/context.h"
#include "progress/request.h"
#include "util/hash_table.h"

#include <stdlib.h>
#include <string.h>

static void release(void *context) {
    struct submission *submission = context;
    if (submission->event) {
        const struct context_visit visit = context_enter(submission->context);
        cuda.event_destroy(submission->event);
        context_leave(visit);
    }
}

static rondo_status check_may_block(void) {
    return refuse_on_keyed_thread("rondo_request_wait");
}

static const struct request_worker worker = {.release = release,
                                             .check_may_block = check_may_block};

static rondo_status allocate(struct submission **submission, size_t operation_count,
                             size_t announcement_bytes) {
    const size_t head_bytes = sizeof **submission + operation_count * sizeof(struct operation);
    rondo_request *request;
    RETURN_IF_FAILED(request_new_with_room(&request, &worker, head_bytes + announcement_bytes));
    struct submission *made = request_context(request, &worker);
    *made = (struct submission){.request = request,
                                .since = clock_now(),
                                .announcement = (struct announcement *)((char *)made + head_bytes)};
    memset(made->announcement, 0, announcement_bytes);
    made->announcement->bytes = (uint32_t)announcement_bytes;
    *submission = made;
    return RONDO_OK;
}

static struct mention *write_mention(struct mention *mention, uint32_t scope, const char *name) {
    mention->length = strlen(name);
    mention->hash = hash_bytes(scope, name, mention->length);
    memcpy(mention->name, name, mention->length);
    return next_mention(mention);
}

rondo_status submission_new(struct submission **submission, rondo_keyed *owner,
                            const rondo_key *key, bool is_uneven, int rank_count) {
    size_t bytes = sizeof(struct announcement) + mention_bytes(strlen(key->name));
    for (int i = 0; i < key->after_count; i++) {
        bytes += mention_bytes(strlen(key->after[i]));
    }
    bytes += is_uneven ? uneven_counts_bytes(rank_count) : 0;
    RETURN_IF_FAILED(allocate(submission, is_uneven ? 2 * (size_t)rank_count : 1, bytes));

    (*submission)->owner = owner;
    struct announcement *announcement = (*submission)->announcement;
    announcement->scope = owner->scope;
    announcement->priority = key->priority;
    announcement->mention_count = 1 + (uint32_t)key->after_count;
    struct mention *mention = write_mention(first_mention(announcement), owner->scope, key->name);
    for (int i = 0; i < key->after_count; i++) {
        mention = write_mention(mention, owner->scope, key->after[i]);
    }
    return RONDO_OK;
}

rondo_status submission_new_closing(struct submission **submission, uint32_t scope) {
    RETURN_IF_FAILED(allocate(submission, 0, sizeof(struct announcement)));
    (*submission)->announcement->scope = scope;
    return RONDO_OK;
}

void submission_trace(struct submission *submission, const struct traced_comm *comm) {
    const struct shape *shape = &submission->announcement->shape;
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
    rondo_request *request = submission->request;
    request_let_go(request);
    rondo_request_free(request);
}

void submission_note_launch(struct submission *submission) {
    atomic_store(&submission->is_launched, true);
    doorbell_wake(&submission->launch_doorbell);
}

static void let_go(struct submission *submission) {
    rondo_keyed *owner = submission->owner;
    request_let_go(submission->request);
    atomic_fetch_sub(&owner->pending, 1);
}

/* Results go out last first: a thread that waits for each in turn is then woken only once. */
void submissions_succeed(struct queue *queue) {
    struct submission *reversed = NULL;
    for (struct submission *submission; (submission = queue_pop(queue));) {
        submission->next = reversed;
        reversed = submission;
    }
    while (reversed) {
        struct submission *submission = reversed;
        reversed = submission->next;
        submission->next = queue->first;
        queue->first = submission;
        end_span(submission);
        request_set_result(submission->request, RONDO_OK, NULL);
    }
    for (struct submission *submission; (submission = queue_pop(queue));) {
        let_go(submission);
    }
}

void submissions_fail(struct queue *queue, rondo_status status, const char *text) {
    /* One that raced with a destroy or a second reset finds no error standing, but has not run. */
    if (status == RONDO_OK) {
        status = RONDO_ERROR_ABORTED;
        text = "its handle was destroyed or reset meanwhile";
    }
    for (struct submission *submission; (submission = queue_pop(queue));) {
        if (!submission->owner) {
            submission_discard(submission);
            continue;
        }
        struct text error = {0};
        handle_name_key(submission->owner, submission_key(submission), &error);
        text_add(&error, ": %s", text);
        end_span(submission);
        request_set_result(submission->request, status, error.string);
        doorbell_wake(&submission->launch_doorbell);
        let_go(submission);
    }
}

static bool is_launched_or_done(const struct submission *submission) {
    return atomic_load(&submission->is_launched) || request_is_done(submission->request);
}

static void await_launch(struct submission *submission) {
    while (!is_launched_or_done(submission)) {
        doorbell_arm(&submission->launch_doorbell);
        if (is_launched_or_done(submission)) {
            doorbell_wake(
                &submission->launch_doorbell); /* another thread may sleep on our arming */
        } else {
            doorbell_sleep(&submission->launch_doorbell, SECOND);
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
        const struct context_visit visit = context_enter(submission->context);
        const cu_result result = cuda.stream_wait_event(stream, submission->event, 0);
        context_leave(visit);
        status = result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "stream cannot be used");
    }
    rondo_request_free(request);
    return status;
}
