/*
 * Siblings are ranks in one context. What follows a waiting kernel on its stream can keep a
 * sibling's kernel from running: when they share the stream or a hardware queue, or when the
 * waiter's thread goes on to free memory or to load a kernel. So a rank gives its siblings a moment
 * to launch before it enqueues anything more. Where going on is sure to deadlock, it waits for as
 * long as they take.
 *
 * A queue's position counts the pieces that both of its ends have, whoever waits between them.
 */
#include "exec/gpu/state.h"
#include "util/backoff.h"
#include "util/timeouts.h"

#define ALL_LAUNCHES (SIZE_MAX / 2)
#define NO_LIMIT INT64_MAX

void gpu_executor_keep_in_step(struct gpu_executor *executor) {
    executor->peers.hardware_queues = 1;
}

static bool siblings_share_a_queue(const struct gpu_executor *executor) {
    return stream_is_legacy(executor->main_stream) ||
           executor->peers.ranks_in_context >= executor->peers.hardware_queues;
}

static bool takes_part(const struct gpu_queue *queue) {
    const struct gpu_executor *executor = queue->executor;
    return executor->peers.ranks_in_context > 1 && !executor->is_capturing &&
           queue->piece_count > 0 && queue->peer != executor->rank;
}

static struct launch_positions *positions_of(const struct gpu_executor *executor, int rank) {
    const size_t offset = (size_t)rank * launch_positions_bytes(executor->rank_count);
    return (struct launch_positions *)(executor->launch_positions + offset);
}

static size_t index_of(const struct gpu_queue *queue) {
    return queue_number(queue->kind, queue->peer, queue->executor->rank_count);
}

/* These two are by enum launch_step. */
static atomic_uint *own_steps(const struct gpu_queue *queue) {
    return positions_of(queue->executor, queue->executor->rank)->queues[index_of(queue)];
}

static const atomic_uint *opposite_steps(const struct gpu_queue *queue, int rank) {
    const struct gpu_executor *executor = queue->executor;
    const enum kind other_end = queue->kind == KIND_SEND ? KIND_RECV : KIND_SEND;
    const size_t index =
        queue->peer < 0 ? 0 : queue_number(other_end, executor->rank, executor->rank_count);
    return positions_of(executor, rank)->queues[index];
}

struct position {
    uint32_t pieces;
    const struct gpu_task *task; /* of the last of them */
};

static struct position position_after(const struct gpu_queue *queue, size_t launches) {
    struct position position = {queue->first_position, &queue->tasks[queue->task]};
    launches -= min_size(launches, queue->executor->work.first_piece);
    for (size_t i = queue->task; i < queue->end_task && launches > 0; i++) {
        position.task = &queue->tasks[i];
        launches -= min_size(launches, position.task->own_pieces);
        const size_t shared = min_size(launches, position.task->shared_pieces);
        position.pieces += (uint32_t)shared;
        launches -= shared;
    }
    return position;
}

/* What the siblings must have launched. */
struct need {
    enum launch_step step;
    uint32_t position;
};

/* A send needs no receive for as long as its link has room. */
static struct need need_after(const struct gpu_queue *queue, size_t launches) {
    if (queue->kind != KIND_SEND) {
        return (struct need){LAUNCH_DONE, position_after(queue, launches).pieces};
    }
    const struct position next = position_after(queue, launches + 1);
    const bool is_unbuffered = launches == ALL_LAUNCHES && next.task->awaits_receive;
    return (struct need){LAUNCH_TAKEN,
                         next.pieces - (is_unbuffered ? 0 : next.task->buffered_messages)};
}

/* Of a sibling. */
static bool is_peer_of(const struct gpu_queue *queue, int rank) {
    return (queue->peer < 0 || queue->peer == rank) &&
           !peer_is_gone(queue->executor->peer_table, rank);
}

static bool is_behind(const struct gpu_queue *queue, int rank, enum launch_step step,
                      uint32_t position) {
    return call_is_before(atomic_load(&opposite_steps(queue, rank)[step]), position);
}

/* A sibling in the same group may have more kernels, which only this thread can launch. */
static bool is_worth_waiting_for(const struct gpu_queue *queue, int rank, struct need need) {
    return is_peer_of(queue, rank) && !rank_set_has(&queue->executor->ranks_in_group, rank) &&
           is_behind(queue, rank, need.step, need.position);
}

/* A sibling that has used up its time gets no more until it has caught up. */
static bool was_late(const struct gpu_queue *queue, int rank, enum launch_step step) {
    const struct courtesy *courtesy = &queue->executor->courtesies[index_of(queue)];
    return courtesy->has_run_out && is_behind(queue, rank, step, courtesy->at);
}

static void await_siblings(const struct gpu_queue *queue, struct need need, int64_t limit,
                           struct backoff *backoff) {
    struct gpu_executor *executor = queue->executor;
    struct courtesy *courtesy = &executor->courtesies[index_of(queue)];
    bool is_in_step = true;
    FOR_EACH_RANK_IN(rank, &executor->peers.siblings, executor->rank_count) {
        while (is_worth_waiting_for(queue, rank, need) &&
               !peer_is_gone(executor->peer_table, executor->rank)) {
            if (limit != NO_LIMIT &&
                (was_late(queue, rank, need.step) || backoff->waited >= limit)) {
                *courtesy = (struct courtesy){.has_run_out = true, .at = need.position};
                is_in_step = false;
                break;
            }
            backoff_pause(backoff);
        }
    }
    courtesy->has_run_out &= !is_in_step;
}

bool siblings_must_be_awaited(const struct gpu_executor *executor) {
    const int ranks = executor->peers.ranks_in_context;
    return ranks > 1 && !executor->is_capturing &&
           (executor->shares_its_stream || siblings_share_a_queue(executor));
}

/* The ranks of a communicator share one mapping of its segment in each process. */
static void find_ranks_in_group(struct gpu_executor *executor, const struct gpu_queue *queues,
                                size_t queue_count) {
    executor->ranks_in_group = (struct rank_set){0};
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (queue->executor->launch_positions == executor->launch_positions) {
            rank_set_add(&executor->ranks_in_group, queue->executor->rank);
        }
    }
}

void siblings_announce(struct gpu_queue *queues, size_t queue_count) {
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (queue->launches && queue->executor->peers.ranks_in_context > 1) {
            find_ranks_in_group(queue->executor, queues, queue_count);
        }
        if (takes_part(queue)) {
            struct launch_positions *own = positions_of(queue->executor, queue->executor->rank);
            atomic_uint *announced = &own_steps(queue)[LAUNCH_ANNOUNCED];
            queue->first_position = atomic_load(announced);
            atomic_store(&own->stream, queue->executor->main_stream);
            atomic_store(announced, position_after(queue, ALL_LAUNCHES).pieces);
        }
    }
}

/* Siblings that are late once may be so by design, so they get the longer time only once. */
static void await_with_graphs(const struct gpu_queue *queues, size_t queue_count,
                              enum launch_step step) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, false);
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        struct gpu_executor *executor = queue->executor;
        if (!takes_part(queue) || atomic_load(&executor->remains.users) == 0) {
            continue;
        }
        const struct need need = {step, need_after(queue, ALL_LAUNCHES).position};
        const bool were_late = executor->awaited_capture == executor->latest_capture;
        await_siblings(queue, need, were_late ? SIBLINGS_COURTESY : SIBLINGS_COURTESY_WITH_GRAPHS,
                       &backoff);
        if (backoff.waited >= SIBLINGS_COURTESY_WITH_GRAPHS) {
            executor->awaited_capture = executor->latest_capture;
        }
    }
}

/*
 * The launch of a graph is not seen here. But a sibling that has come to this call has launched its
 * earlier replays, so a wait for ours cannot come before them in a hardware queue.
 */
void siblings_await_replays(const struct gpu_queue *queues, size_t queue_count) {
    await_with_graphs(queues, queue_count, LAUNCH_ANNOUNCED);
}

/*
 * A kernel must not wait on a stream that a sibling has yet to launch on. Waiting for the siblings
 * before each launch would make the threads collide in the driver, so an unshared stream is taken
 * to stay so. Likewise a shared one, if they are late.
 */
bool siblings_share_the_stream(struct gpu_executor *executor, const struct gpu_queue *queues,
                               size_t queue_count) {
    cu_stream own = executor->main_stream;
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, false);
    executor->shares_its_stream = false;
    int heard = 0;
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (queue->executor != executor || !takes_part(queue)) {
            continue;
        }
        if (!stream_is_legacy(own) && own != executor->unshared_stream) {
            const struct need need = {LAUNCH_ANNOUNCED, need_after(queue, ALL_LAUNCHES).position};
            await_siblings(queue, need, SIBLINGS_COURTESY, &backoff);
        }
        FOR_EACH_RANK_IN(rank, &executor->peers.siblings, executor->rank_count) {
            const bool has_come =
                is_peer_of(queue, rank) &&
                !is_behind(queue, rank, LAUNCH_ANNOUNCED, queue->first_position + 1);
            cu_stream theirs = has_come ? atomic_load(&positions_of(executor, rank)->stream) : NULL;
            heard += has_come && queue->number == GPU_QUEUE_COLLECTIVE;
            const bool each_has_its_own = theirs == own && (uintptr_t)own == CU_STREAM_PER_THREAD;
            executor->shares_its_stream |=
                stream_is_legacy(own) ||
                (has_come && !each_has_its_own && streams_take_turns(own, theirs));
        }
    }
    if (executor->shares_its_stream) {
        executor->unshared_stream = NULL;
        executor->shared_stream = own;
    } else if (heard > 0 && heard == executor->peers.ranks_in_context - 1) {
        executor->unshared_stream = own;
        executor->shared_stream = NULL;
    } else {
        executor->shares_its_stream = own && own == executor->shared_stream;
    }
    /* In pieces, a queue whose sibling is not ready would keep this thread from the others. */
    if (executor->work.queue_count > 1 && siblings_must_be_awaited(executor)) {
        executor->work.piece_count = 1;
    }
    return executor->shares_its_stream;
}

static size_t launches_so_far(const struct gpu_queue *queue) {
    const struct work *work = &queue->executor->work;
    return work->launched_pieces == work->piece_count ? ALL_LAUNCHES : work->launched_pieces;
}

void siblings_note_launches(const struct gpu_queue *queues, size_t queue_count) {
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (takes_part(queue)) {
            atomic_uint *own = own_steps(queue);
            const size_t launches = launches_so_far(queue);
            atomic_store(&own[LAUNCH_DONE], position_after(queue, launches).pieces);
            atomic_store(&own[LAUNCH_TAKEN], position_after(queue, launches - 1).pieces);
        }
    }
}

static bool awaits_a_launch(const struct gpu_queue *queue, bool have_time) {
    struct gpu_executor *executor = queue->executor;
    if (!takes_part(queue) || executor->work.pause_tag == 0 ||
        peer_is_gone(executor->peer_table, executor->rank)) {
        return false;
    }
    const struct need need = need_after(queue, ALL_LAUNCHES);
    FOR_EACH_RANK_IN(rank, &executor->peers.siblings, executor->rank_count) {
        if (!is_worth_waiting_for(queue, rank, need)) {
            continue;
        }
        if (siblings_must_be_awaited(executor) ||
            (have_time && !was_late(queue, rank, need.step))) {
            return true;
        }
        executor->courtesies[index_of(queue)] = (struct courtesy){true, need.position};
    }
    return false;
}

bool siblings_launch_within(const struct gpu_queue *queues, size_t queue_count, int64_t limit,
                            bool have_time) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, false);
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        while (awaits_a_launch(queue, have_time)) {
            if (backoff.waited >= limit) {
                return false;
            }
            backoff_pause(&backoff);
        }
    }
    return true;
}

/*
 * Ordering. A rank notes a pause, and then looks at its siblings' launches once more. A sibling
 * notes its launch, and then looks for pauses. So either there is no pause, or the sibling sees it.
 */
void siblings_note_pause(const struct gpu_queue *queues, size_t queue_count,
                         enum launch_step step) {
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (takes_part(queue)) {
            atomic_store(&own_steps(queue)[step], queue->first_position + 1);
        }
    }
}

/* A pause in a call that this rank has yet to make does not count. */
static bool has_paused(const struct gpu_queue *queue, int rank) {
    const atomic_uint *theirs = opposite_steps(queue, rank);
    const uint32_t paused = atomic_load(&theirs[LAUNCH_PAUSED]);
    return paused != atomic_load(&theirs[LAUNCH_RESUMED]) &&
           !call_is_before(position_after(queue, launches_so_far(queue)).pieces, paused);
}

void siblings_await_launches(const struct gpu_queue *queues, size_t queue_count) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, false);
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        const struct gpu_executor *executor = queue->executor;
        if (!takes_part(queue)) {
            continue;
        }
        const int64_t limit = siblings_must_be_awaited(executor) ? NO_LIMIT : SIBLINGS_COURTESY;
        await_siblings(queue, need_after(queue, launches_so_far(queue)), limit, &backoff);
        FOR_EACH_RANK_IN(rank, &executor->peers.siblings, executor->rank_count) {
            while (is_peer_of(queue, rank) && has_paused(queue, rank) &&
                   backoff.waited < SIBLINGS_COURTESY) {
                backoff_pause(&backoff);
            }
        }
    }
}

void siblings_note_record(const struct gpu_queue *queues, size_t queue_count) {
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (takes_part(queue)) {
            atomic_uint *own = own_steps(queue);
            atomic_store(&own[LAUNCH_RECORDED], atomic_load(&own[LAUNCH_DONE]));
        }
    }
}

/* A graph waits for its rank's event, so that record must not come behind a sibling's graph. */
void siblings_await_records(const struct gpu_queue *queues, size_t queue_count) {
    await_with_graphs(queues, queue_count, LAUNCH_RECORDED);
}

void siblings_show_stream(const struct gpu_executor *executor, cu_stream stream) {
    if (executor->peers.ranks_in_context > 1) {
        atomic_store(&positions_of(executor, executor->rank)->stream, stream);
    }
}

bool siblings_may_hold_up(const struct gpu_executor *executor, cu_stream stream, int sibling) {
    return stream_is_legacy(stream) ||
           executor->peers.ranks_in_context >= executor->peers.hardware_queues ||
           ((uintptr_t)stream != CU_STREAM_PER_THREAD &&
            stream == atomic_load(&positions_of(executor, sibling)->stream));
}
