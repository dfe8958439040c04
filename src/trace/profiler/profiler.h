/*
 * Tells a profiler plugin of a communicator's operations, as the tree of events that NCCL gives it:
 * a group, its calls, their operations, and under each of those its kernel and the proxy's work.
 * Any thread may call these. What cannot get memory is left out.
 */
#pragma once

#include "util/types.h"

struct profiler_comm;
struct profiled_comm;
struct profiled_operation;

/* NULL if there is no plugin. See profiler_plugin_open. */
struct profiled_comm *profiler_open(const char *setting, const char *network_plugin,
                                    const struct profiler_comm *description, bool is_on_device);

/* Stops the events that are still open, as those of failed operations are. */
void profiler_close(struct profiled_comm *comm);

/* Operations that this thread starts between the two share a group. Others get one each. */
void profiler_begin_group(void);
void profiler_end_group(void);

/* ---- An operation, before the plugin hears of it ---- */

struct profiled_call {
    enum kind kind;
    rondo_type type;
    size_t count;
    int root; /* or the peer */
    const void *input;
    void *output;
    void *stream;
    const char *algorithm; /* a name that lasts for ever */
};

/* Numbers the call. NULL if the plugin wants none of its events. */
struct profiled_operation *profiler_describe(struct profiled_comm *comm,
                                             const struct profiled_call *call);

void profiler_note_inline(struct profiled_operation *operation);

/* Announces messages to or from a peer on another host. Only those become steps. */
bool profiler_wants_steps(const struct profiled_operation *operation);
void profiler_expect_steps(struct profiled_operation *operation, int peer, bool is_send,
                           size_t count);

/* For one that will never end. Its kernel's event, if it has begun, gets no time of ending. */
void profiler_abandon(struct profiled_operation *operation);

/* ---- On the host, the run stands for the kernel ---- */

void profiler_begin_run(struct profiled_operation *operation);
void profiler_end_run(struct profiled_operation *operation);

/* ---- On a GPU ---- */

/* The operation is then known only by `key`, which no other of the communicator has. */
void profiler_enqueue(struct profiled_operation *operation, int64_t key);

/* It then lasts until the close, and cannot be abandoned. It may be captured again. */
void profiler_capture(struct profiled_operation *operation);

/* `call` is the number in its messages. These give NULL if the kernel is not followed. */
struct profiled_operation *profiler_begin_kernel(struct profiled_comm *comm, int64_t key,
                                                 uint32_t call, int64_t gpu_time);
struct profiled_operation *profiler_begin_replay(const struct profiled_operation *captured,
                                                 uint32_t call, int64_t gpu_time);
void profiler_end_kernel(struct profiled_operation *operation, int64_t gpu_time);

/* While the proxy polls, an operation lasts until its steps are over too. */
void profiler_proxy_will_poll(struct profiled_comm *comm);
void profiler_proxy_has_looked(struct profiled_comm *comm);
void profiler_proxy_has_polled(struct profiled_comm *comm);

/* ---- Messages between hosts ---- */

enum {
    PROFILER_OPEN_STEPS = 8 /* of one link */
};

struct profiled_message {
    /* On a GPU this is NULL, and the next two find it. */
    struct profiled_operation *operation;
    uint32_t call;
    bool is_for_transfer;

    int peer;
    uint32_t number; /* on its link */
    uint32_t bytes;
    int64_t start;
    int64_t filled_at;
    int64_t flushed_at;
    int64_t end;
};

void profiler_begin_send(struct profiled_comm *comm, const struct profiled_message *message);
void profiler_end_send(struct profiled_comm *comm, const struct profiled_message *message);

/* A message may come before its operation has begun, so it is reported once it has been used. */
void profiler_add_receive(struct profiled_comm *comm, const struct profiled_message *message);
