/* The GPU executor, as the files of this folder see it. */
#pragma once

#include "exec/gpu/executor.h"
#include "exec/gpu/layout.h"
#include "exec/gpu/module.h"
#include "exec/gpu/stamps.h"
#include "gpu/device.h"
#include "transport/gpu/arenas.h"

enum {
    ALL_PEERS = -1
};

/* How many phases a rank has launched on each lane, for the ranks that share its context. */
struct launch_counts {
    alignas(PEER_SPACING) atomic_uint lanes[GPU_LANES];
};

/* Only the monitor touches these. */
struct gpu_watch {
    uint64_t stream_progress;
    struct signature awaited; /* the collective that lacked a rank at the last look */
    int64_t failed_at;        /* 0 until it has seen an error */
    int64_t remind_at;        /* of streams that stay held */
};

struct gpu_executor {
    struct remains remains;
    const struct peer_table *peer_table;
    int rank;
    int rank_count;
    int ordinal;
    unsigned resident_blocks; /* how many the GPU can run at once */
    unsigned max_blocks;
    int hardware_queues;
    bool may_fail_context; /* not under MPS, where an assertion can take other processes with it */
    struct gpu_watch watch;
    struct gpu_kernels kernels;
    struct stamps stamps;

    struct ferry *ferry; /* if not NULL, the rest of this paragraph is unused but for the context */
    struct gpu_peers peers;
    enum staging staging;
    bool shares_out; /* large collectives too, as it must across GPUs */
    bool yields;     /* see order.c */
    bool may_come_to_yield;
    struct arena_layout layout;
    struct arenas *arenas;
    struct pinned signals; /* of all ranks */
    struct pinned table;   /* of the arenas' addresses */
    cu_address desks;
    struct launch_counts *launch_counts; /* of all ranks */

    /* Order among streams */
    struct work_marker latest_work;
    uint64_t latest_stream;   /* the driver's id, plus 1, of the stream that recorded it; or 0 */
    cu_event latest_captured; /* the same, within the capture numbered `latest_capture` */
    uint64_t latest_capture;
    uint64_t remembered_capture; /* the latest whose graph keeps the executor alive */
    cu_event handoff;
    cu_stream side_streams[GPU_LANES];

    /* Of the call or group being enqueued */
    cu_stream main_stream;
    const struct gpu_lane *settling_lane; /* the last on the main stream; NULL if any is long */
    size_t lane_count;                    /* those of other communicators too */
    bool is_entered;
    bool is_capturing;
};

static inline struct gpu_signals *signals_of(const struct gpu_executor *executor, int rank) {
    return (struct gpu_signals *)executor->signals.memory + rank;
}

/* The lane on which `peer` takes part in the meetings of this rank's `lane`. */
static inline int opposite_lane(const struct gpu_executor *executor, int lane) {
    if (lane == GPU_LANE_COLLECTIVE) {
        return lane;
    }
    return (lane < GPU_LANE_RECV ? GPU_LANE_RECV : GPU_LANE_SEND) + executor->rank;
}

/* ALL_PEERS for the collectives' lane. */
static inline int peer_of_lane(int lane) {
    return lane == GPU_LANE_COLLECTIVE ? ALL_PEERS : (lane - GPU_LANE_SEND) % GPU_MAX_RANKS;
}

static inline cu_address lane_gate(const struct gpu_lane *lane) {
    const struct gpu_executor *executor = lane->executor;
    return executor->signals.address + (size_t)executor->rank * sizeof(struct gpu_signals) +
           offsetof(struct gpu_signals, gates) + (size_t)lane->number * sizeof(struct gpu_gate);
}

static inline bool phase_is_muster(const struct gpu_lane *lane) {
    return lane->tasks[lane->task].musters && lane->phase == 0;
}

static inline size_t phase_tile(const struct gpu_lane *lane) {
    return phase_is_muster(lane) ? 0 : lane->phase - lane->tasks[lane->task].musters;
}

/* A release by the program stands, whichever comes first. */
static inline void gate_release(struct gpu_gate *gate, enum gpu_release how) {
    if (how == GPU_RELEASED) {
        __atomic_store_n(&gate->released, GPU_RELEASED, __ATOMIC_SEQ_CST);
        return;
    }
    uint8_t expected = GPU_NOT_RELEASED;
    __atomic_compare_exchange_n(&gate->released, &expected, how, false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
}

static inline bool gate_is_closed(const struct gpu_gate *gate) {
    return !__atomic_load_n(&gate->open, __ATOMIC_SEQ_CST) &&
           __atomic_load_n(&gate->released, __ATOMIC_SEQ_CST) == GPU_NOT_RELEASED;
}

/* The functions below are called in the executor's context. */

/* buffers.c: cuts a task into tiles, and decides whether its buffers are staged. */
rondo_status task_place(const struct gpu_executor *executor, int lane, struct gpu_task *task);

/* attendance.c: how a task's kernels come to its meeting, once it is placed, and wait there. */
bool task_suits_trays(const struct gpu_executor *executor, const struct gpu_task *task);
void task_choose_attendance(const struct gpu_lane *lane, struct gpu_task *task);

/* launches.c: the kernels of the lane's current phase. */
rondo_status launch_staging_copy(const struct gpu_lane *lane, const struct gpu_task *task,
                                 size_t tile, bool is_output);
rondo_status launch_copy_to_self(const struct gpu_lane *lane, const struct gpu_task *task);
rondo_status launch_meeting(const struct gpu_lane *lane, const struct gpu_task *task);
rondo_status launch_at_trays(const struct gpu_lane *lane, const struct gpu_task *task, bool lays,
                             bool collects);

/* phases.c: a task is a series of phases, each some kernels and then a wait for the peers. */
size_t task_phase_count(const struct gpu_task *task);
rondo_status phase_launch(const struct gpu_lane *lane);
rondo_status phase_wait(const struct gpu_lane *lane);

/* enqueue.c: `action` sees the lanes that are due, each in its own context. */
typedef rondo_status lane_action(struct gpu_lane *lane);
rondo_status lanes_do(struct gpu_lane *lanes, size_t lane_count, lane_action *action);
void lanes_choose_all(struct gpu_lane *lanes, size_t lane_count);
rondo_status lanes_leave(struct gpu_lane *lanes, size_t lane_count);
rondo_status enqueue_phases(struct gpu_lane *lanes, size_t lane_count);

/* order.c: a communicator's operations run one after another, whatever their streams. */
rondo_status order_enter(struct gpu_executor *executor, cu_stream stream);
rondo_status order_outlive_graph(struct gpu_executor *executor, cu_stream stream,
                                 bool *is_capturing);
rondo_status order_leave(struct gpu_executor *executor);
rondo_status order_after(struct gpu_executor *executor, cu_stream later, cu_stream earlier);
rondo_status order_fork(struct gpu_lane *lane, int side_stream);

bool siblings_share_a_queue(const struct gpu_executor *executor, int ranks_in_context);
void siblings_before_launch(struct gpu_lane *lane);
void siblings_after_launch(const struct gpu_lane *lane);
bool siblings_allow_wait(const struct gpu_lane *lane, int64_t waited);
int hardware_queue_count(int ordinal);
