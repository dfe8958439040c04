/* The order of commands: streams, hardware queues and events. Every function here needs the
 * driver's lock. */
#pragma once

#include "sim/driver/command.h"

struct cu_stream_handle {
    cu_context context;
    unsigned long long id;
    bool is_destroyed; /* it is freed once it is idle */
    struct command_list commands;
    struct hardware_queue *queue; /* while it is busy */
    cu_graph capture;
    TAILQ_ENTRY(cu_stream_handle) in_busy;
    TAILQ_ENTRY(cu_stream_handle) in_capture;
};

struct cu_event_handle {
    cu_context context;
    struct command *after; /* NULL if its stream was idle */
    int64_t recorded_at;
    uint64_t capture_id; /* in which it was last recorded, or 0 */
    int references;
};

cu_stream stream_new(cu_context context);
void stream_destroy(cu_stream stream);

/* Turns a handle, which may stand for the legacy stream, into the stream. */
cu_result stream_find(cu_stream *stream);

/* It copies the payload. */
struct command *command_new(const struct work *work, const void *payload);
void command_release(struct command *command);

void stream_append(cu_stream stream, const struct work *work, const void *payload);

void event_record(cu_event event, cu_stream stream);
void event_release(cu_event event);
void stream_wait_for_event(cu_stream stream, cu_event event);

/* These let go of the lock while they wait. */
cu_result await_stream(cu_stream stream);
cu_result await_event(cu_event event);
cu_result await_all_streams(cu_context context);

/* ---- For the GPU's thread ---- */

/* A command may start once it is first on its stream, and in its hardware queue. */
struct command *stream_next_to_start(cu_stream stream);

/* The next in its hardware queue may then start. */
void command_issue(struct command *command);
void command_finish(struct command *command);
