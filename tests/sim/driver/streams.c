/*
 * A stream that gets work takes the hardware queue with the fewest busy streams. So streams hold
 * each other up only when more of them are busy than there are queues.
 */
#include "sim/driver/streams.h"

#include <stdlib.h>
#include <string.h>

/* ---- Commands ---- */

struct command *command_new(const struct work *work, const void *payload) {
    struct command *command = allocate(sizeof *command + work->payload_bytes);
    command->work = *work;
    command->references = 1;
    pthread_cond_init(&command->finished, NULL);
    TAILQ_INIT(&command->blocks);
    if (payload) {
        memcpy(command->payload, payload, work->payload_bytes);
    }
    return command;
}

void command_release(struct command *command) {
    if (command && --command->references == 0) {
        pthread_cond_destroy(&command->finished);
        free(command);
    }
}

static bool uses_hardware_queue(const struct command *command) {
    return command->work.kind <= COMMAND_WAIT_FOR_COMMAND;
}

/* With a reference, or NULL if the stream is idle. */
static struct command *take_last(cu_stream stream) {
    struct command *last = TAILQ_LAST(&stream->commands, command_list);
    if (last) {
        last->references++;
    }
    return last;
}

static void await_command(struct command *command) {
    while (command && !command->is_finished) {
        pthread_cond_wait(&command->finished, &driver_lock);
    }
    command_release(command);
}

/* ---- Streams ---- */

cu_stream stream_new(cu_context context) {
    static unsigned long long stream_count;
    cu_stream stream = allocate(sizeof *stream);
    stream->context = context;
    stream->id = ++stream_count;
    TAILQ_INIT(&stream->commands);
    return stream;
}

void stream_destroy(cu_stream stream) {
    stream->is_destroyed = true;
    if (TAILQ_EMPTY(&stream->commands)) {
        free(stream);
    }
}

cu_result stream_find(cu_stream *stream) {
    if ((uintptr_t)*stream > CU_STREAM_LEGACY) {
        return CU_SUCCESS;
    }
    cu_context context;
    const cu_result result = context_current(&context);
    *stream = context ? context->legacy_stream : NULL;
    return context ? CU_SUCCESS : result;
}

static struct hardware_queue *least_busy_queue(cu_context context) {
    struct hardware_queue *best = context->queues;
    for (int i = 1; i < context->queue_count; i++) {
        best = context->queues[i].streams < best->streams ? &context->queues[i] : best;
    }
    return best;
}

static void append(cu_stream stream, struct command *command) {
    cu_context context = stream->context;
    command->stream = stream;
    if (uses_hardware_queue(command)) {
        if (!stream->queue) {
            stream->queue = least_busy_queue(context);
            stream->queue->streams++;
        }
        command->ticket = stream->queue->tickets++;
    }
    if (TAILQ_EMPTY(&stream->commands)) {
        TAILQ_INSERT_TAIL(&context->busy_streams, stream, in_busy);
        context_notify(context);
    }
    TAILQ_INSERT_TAIL(&stream->commands, command, in_order);
}

void stream_append(cu_stream stream, const struct work *work, const void *payload) {
    append(stream, command_new(work, payload));
}

cu_result await_stream(cu_stream stream) {
    cu_context context = stream->context;
    await_command(take_last(stream));
    return context->error;
}

cu_result await_event(cu_event event) {
    cu_context context = event->context;
    if (event->after) {
        event->after->references++;
        await_command(event->after);
    }
    return context->error;
}

/* For the work that is there now, not for what other threads add meanwhile. */
cu_result await_all_streams(cu_context context) {
    size_t count = 0;
    cu_stream stream;
    TAILQ_FOREACH(stream, &context->busy_streams, in_busy) {
        count++;
    }
    struct command **lasts = allocate((count + 1) * sizeof(struct command *));
    count = 0;
    TAILQ_FOREACH(stream, &context->busy_streams, in_busy) {
        lasts[count++] = take_last(stream);
    }
    while (count > 0) {
        await_command(lasts[--count]);
    }
    free((void *)lasts);
    return context->error;
}

/* ---- Events ---- */

void event_record(cu_event event, cu_stream stream) {
    command_release(event->after);
    event->after = take_last(stream);
    event->recorded_at = clock_now();
    event->capture_id = 0;
}

void event_release(cu_event event) {
    if (--event->references == 0) {
        command_release(event->after);
        free(event);
    }
}

void stream_wait_for_event(cu_stream stream, cu_event event) {
    if (!event->after || event->after->is_finished) {
        return;
    }
    struct command *wait = command_new(&(struct work){.kind = COMMAND_WAIT_FOR_COMMAND}, NULL);
    wait->awaited = event->after;
    wait->awaited->references++;
    wait->awaited->waiting_contexts[stream->context->ordinal] = stream->context;
    append(stream, wait);
}

/* ---- Progress ---- */

struct command *stream_next_to_start(cu_stream stream) {
    struct command *first = TAILQ_FIRST(&stream->commands);
    if (first->is_started ||
        (uses_hardware_queue(first) && first->ticket != stream->queue->issued) ||
        (first->awaited && !first->awaited->is_finished)) {
        return NULL;
    }
    first->is_started = true;
    return first;
}

void command_issue(struct command *command) {
    if (uses_hardware_queue(command) && !command->is_issued) {
        command->stream->queue->issued++;
    }
    command->is_issued = true;
    command->stream->context->changes++;
}

static void become_idle(cu_stream stream) {
    TAILQ_REMOVE(&stream->context->busy_streams, stream, in_busy);
    if (stream->queue) {
        stream->queue->streams--;
        stream->queue = NULL;
    }
    if (stream->is_destroyed) {
        free(stream);
    }
}

void command_finish(struct command *command) {
    cu_stream stream = command->stream;
    command_issue(command);
    command->is_finished = true;
    command->finished_at = clock_now();
    pthread_cond_broadcast(&command->finished);
    for (int ordinal = 0; ordinal < description->gpus; ordinal++) {
        if (command->waiting_contexts[ordinal]) {
            context_notify(command->waiting_contexts[ordinal]);
        }
    }
    if (command->work.kind == COMMAND_END_OF_GRAPH) {
        command->work.function(command->work.data);
    }
    TAILQ_REMOVE(&stream->commands, command, in_order);
    if (TAILQ_EMPTY(&stream->commands)) {
        become_idle(stream);
    }
    command_release(command->awaited);
    command_release(command);
}
