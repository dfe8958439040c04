/* The GPU executor, as the files of this folder see it. */
#pragma once

#include "exec/gpu/executor.h"
#include "exec/gpu/layout.h"
#include "exec/gpu/module.h"
#include "exec/gpu/program.h"
#include "exec/gpu/proxy/forward.h"
#include "exec/gpu/proxy/relay.h"
#include "exec/gpu/stamps.h"
#include "gpu/device.h"
#include "gpu/virtual_memory.h"
#include "mem/deferred_free.h"
#include "transport/gpu/inboxes.h"
#include "transport/gpu/mappings.h"

/* The offsets of what follows the struct gpu_state in its allocation. */
struct state_layout {
    size_t proxy_counts;
    size_t stored_work; /* that is too large for a launch */
    size_t kept_programs;
    size_t scratch;
    size_t bytes;
};

enum launch_step {
    LAUNCH_ANNOUNCED,
    LAUNCH_DONE,
    LAUNCH_TAKEN,    /* the piece after it, which takes its messages */
    LAUNCH_RECORDED, /* the event after the last piece */
    LAUNCH_PAUSED,   /* the first piece of the latest kernel that was told to pause */
    LAUNCH_RESUMED,  /* likewise, once it has been launched for the last time */
    LAUNCH_STEP_COUNT
};

/* How far a rank has got with each queue, for the ranks that share its context. */
struct launch_positions {
    alignas(PEER_SPACING) _Atomic(cu_stream) stream; /* stored before an announcement */
    atomic_uint queues[][LAUNCH_STEP_COUNT];         /* by queue_number */
};

static inline size_t launch_positions_bytes(int rank_count) {
    return round_up(offsetof(struct launch_positions, queues) +
                        queue_count_for(rank_count) * LAUNCH_STEP_COUNT * sizeof(atomic_uint),
                    PEER_SPACING);
}

struct courtesy {
    bool has_run_out;
    uint32_t at; /* the position that a sibling had not reached */
};

/* The kernel that is being enqueued. */
struct work {
    char *data;
    size_t bytes;
    size_t capacity;
    uint64_t serial;
    bool has_block[GPU_MOST_CHANNELS];
    unsigned block_count;
    struct program *programs_to_store;
    uint64_t local_peers; /* a bit for each */
    cu_address *proxy_gates;
    size_t proxy_gate_count;
    size_t proxy_gate_capacity;
    unsigned threads;
    size_t queue_count;
    size_t first_piece;
    size_t piece_count;
    size_t launched_pieces;
    uint16_t pause_tag; /* see struct gpu_launch */
    bool is_pausing;    /* the next resume is not the last */
    bool has_shortcut;
    bool has_last_stamp;
};

/* Whoever watches the waits keeps these: the proxy if there is one, and else the monitor. */
struct gpu_watch {
    uint64_t progress;
    uint32_t probe;
    uint64_t gone_before_probe; /* a bit for each local index */
    uint64_t moves_before_probe;
    struct gpu_awaited gated; /* at the last look */
    bool was_gated_by_proxy;
    struct signature awaiting; /* the collective in which the stream waited then */
};

struct gpu_one_sided;

struct gpu_executor {
    struct remains remains;
    const struct peer_table *peer_table;
    int rank;
    int rank_count;
    int ordinal;
    bool may_fail_context; /* not under MPS, where an assertion can take other processes with it */
    struct gpu_watch watch;
    int64_t failed_at; /* the monitor's; 0 until it has seen an error */
    int64_t remind_at; /* likewise, of streams that stay held */
    struct gpu_kernels kernels;
    struct stamps stamps;

    struct gpu_peers peers;
    struct gpu_layout layout;
    struct gpu_inboxes inboxes;
    struct proxy_links proxy_links;
    atomic_uint latest_serial;     /* see struct gpu_launch */
    struct algo_device for_choice; /* of algorithms */
    bool may_reply;                /* see GPU_REPLIES; the same on all ranks */
    bool may_use_offers;           /* the same on all ranks */
    struct gpu_mappings *mappings; /* NULL without offers, and where all ranks share a context */
    bool all_hosts_have_peer_access;
    bool yields; /* see order.c */
    bool may_come_to_yield;
    struct pinned signals; /* by local index */
    cu_address state;
    struct state_layout state_layout;
    struct virtual_memory virtual_state; /* zeros if the GPU has none, and the state is plain */
    atomic_bool is_suspended;
    char *saved;                 /* meanwhile: the state, and then the inboxes */
    char *launch_positions;      /* of all ranks */
    struct courtesy *courtesies; /* by queue_number */
    uint64_t awaited_capture;    /* after which the siblings have used up their time for graphs */
    cu_stream shared_stream;     /* see siblings.c; or NULL */
    cu_stream unshared_stream;   /* likewise */
    bool links_are_drained;      /* the latest collective had replies, unless a graph ran since */
    struct programs programs;
    size_t kept_program_bytes;
    struct plan copy_to_self;

    /* For one-sided calls, and until the communicator is closed */
    struct gpu_one_sided *_Atomic one_sided; /* or NULL; it lasts as long as the executor */
    const struct segment *segment;
    char *links_region;
    const struct transport *network;

    /* Order among streams */
    struct work_marker latest_work;
    uint64_t latest_stream;   /* the driver's id, plus 1, of the stream that recorded it; or 0 */
    cu_event latest_captured; /* the same, within the capture numbered `latest_capture` */
    uint64_t latest_capture;
    uint64_t remembered_capture; /* the latest whose graph keeps the executor alive */
    cu_event handoff;
    cu_stream side_stream;

    /* Of the call or group being enqueued */
    struct work work;
    cu_stream main_stream;
    cu_event earlier_work; /* for which that stream has yet to be told to wait; or NULL */
    bool is_entered;
    bool is_capturing;
    bool shares_its_stream;         /* with a sibling */
    struct rank_set ranks_in_group; /* of this communicator, if the rank has siblings */
};

static inline struct gpu_signals *signals_of(const struct gpu_executor *executor, int index) {
    return (struct gpu_signals *)executor->signals.memory + index;
}

static inline struct gpu_signals *own_signals(const struct gpu_executor *executor) {
    return signals_of(executor, executor->peers.local_index);
}

static inline bool stream_is_legacy(cu_stream stream) {
    return (uintptr_t)stream <= CU_STREAM_LEGACY;
}

/* Whether, in one context, work on either may wait for earlier work on the other. */
static inline bool streams_take_turns(cu_stream one, cu_stream other) {
    return one == other || stream_is_legacy(one) || stream_is_legacy(other);
}

/*
 * Cheaper than context_enter, for calls that cannot spoil another thread's capture. It returns the
 * context to come back to.
 */
static inline cu_context context_switch(cu_context context) {
    cu_context previous = NULL;
    cuda.context_current(&previous);
    if (previous != context) {
        cuda.context_set(context);
    }
    return previous;
}

static inline void context_switch_back(cu_context context, cu_context previous) {
    if (previous != context) {
        cuda.context_set(previous);
    }
}

/* The functions below are called in the executor's context, or in that of the first queue. */

/* memory.c: the state needs the inboxes. Only a deferred free may close it. */
rondo_status state_open(struct gpu_executor *executor);
void state_close(struct gpu_executor *executor);

/* batch.c: gives the executor's queues their next tasks. Returns how many queues the kernel has. */
size_t batch_choose(const struct gpu_executor *executor, struct gpu_queue *queues,
                    size_t queue_count);
bool batch_has(const struct gpu_queue *queue, const struct gpu_executor *executor);

/* work.c: takes the next tasks of the executor's queues. It has no piece if they need no kernel. */
rondo_status work_write(struct gpu_executor *executor, struct gpu_queue *queues,
                        size_t queue_count);
void work_describe_launch(const struct gpu_executor *executor, struct gpu_launch *launch);

/* For a kernel that has no work: its serial, as in a struct gpu_launch. */
uint32_t work_take_serial(struct gpu_executor *executor);

/* enqueue.c */
rondo_status enqueue_queues(struct gpu_queue *queues, size_t queue_count);

/* Whole words of 8 bytes, by way of kernels' arguments, which a graph keeps. */
rondo_status upload(const struct gpu_executor *executor, cu_stream stream, cu_address to,
                    const void *data, size_t bytes);

rondo_status launch_kernel(cu_function kernel, unsigned blocks, unsigned threads, cu_stream stream,
                           void *argument, size_t bytes);

/* The stream goes on once all these words are 0. */
rondo_status stream_wait_at_gates(cu_stream stream, const cu_address *gates, size_t count);

/* order.c: a communicator's operations run one after another, whatever their streams. */
rondo_status order_enter(struct gpu_executor *executor, const struct operation *operation);
rondo_status order_wait_for_earlier(struct gpu_executor *executor);

/* After order_enter. If the call is being captured, the remains outlive its graph. */
rondo_status order_keep_for_graph(const struct gpu_executor *executor, struct remains *remains);

rondo_status order_outlive_graph(struct gpu_executor *executor, cu_stream stream,
                                 bool *is_capturing);
rondo_status order_leave(struct gpu_executor *executor);
rondo_status order_after(struct gpu_executor *executor, cu_stream later, cu_stream earlier);
rondo_status order_fork(struct gpu_queue *queue);

/* siblings.c: from `announce` on they are called in this order, those on launches for each piece.
 */
bool siblings_must_be_awaited(const struct gpu_executor *executor);
void siblings_announce(struct gpu_queue *queues, size_t queue_count);
void siblings_await_replays(const struct gpu_queue *queues, size_t queue_count);
bool siblings_share_the_stream(struct gpu_executor *executor, const struct gpu_queue *queues,
                               size_t queue_count);
void siblings_note_launches(const struct gpu_queue *queues, size_t queue_count);
void siblings_await_launches(const struct gpu_queue *queues, size_t queue_count);
void siblings_note_record(const struct gpu_queue *queues, size_t queue_count);
void siblings_await_records(const struct gpu_queue *queues, size_t queue_count);

/* Of kernels that may pause. Without `have_time`, only siblings that must be awaited count. */
bool siblings_launch_within(const struct gpu_queue *queues, size_t queue_count, int64_t limit,
                            bool have_time);
void siblings_note_pause(const struct gpu_queue *queues, size_t queue_count, enum launch_step step);

/* For one-sided calls. A wait on that stream may hold up that sibling, by the stream it last
 * showed. */
void siblings_show_stream(const struct gpu_executor *executor, cu_stream stream);
bool siblings_may_hold_up(const struct gpu_executor *executor, cu_stream stream, int sibling);

/* ---- waits.c: what kernels wait for, found without entering the driver ---- */

struct gpu_wait {
    enum kind kind;
    struct signature signature; /* its number counts executions, so each replay has a new one */
    int peer;
    bool has_called;
    bool is_in_vain;             /* the peer is gone, and what it would have sent has not come */
    struct rank_set blockers;    /* that any queue waits for */
    bool is_settled;             /* nothing but one of them can get this rank further */
    uint64_t progress;           /* changes whenever this rank's kernels get further */
    struct signature collective; /* if its first channel waits in one; else zeros */
};

/* Of all that this rank's kernels wait for, finds what is most likely to hold them up. */
bool waits_find(struct gpu_executor *executor, struct gpu_wait *wait);

void waits_open_gates(const struct gpu_executor *executor);

/* watch.c: reports what the streams wait for. Returns whether one does. */
bool watch_streams(struct executor *executor);
