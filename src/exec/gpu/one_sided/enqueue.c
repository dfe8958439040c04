/* Puts one-sided calls on their streams, in the communicator's order. */
#include "exec/gpu/one_sided/one_sided.h"
#include "exec/gpu/state.h"
#include "exec/one_sided/put_thread.h"
#include "util/backoff.h"
#include "util/timeouts.h"

#define WORTH_A_BLOCK (64 * KIB)

enum {
    FEWEST_THREADS = GPU_MOST_WAITS
};

static struct gpu_one_sided *own_of(const struct executor *executor) {
    return atomic_load(&executor->gpu->one_sided);
}

static cu_address pinned_address(const struct gpu_one_sided *own, const void *on_board) {
    const size_t offset = (size_t)((const char *)on_board - own->shared->boards);
    return own->boards.address + (offset - own->first_board);
}

static rondo_status begin(struct executor *executor, const struct operation *operation,
                          struct gpu_one_sided_rank *for_kernels) {
    RETURN_IF_FAILED(order_enter(executor->gpu, operation));
    *for_kernels = own_of(executor)->for_kernels;
    for_kernels->serial = work_take_serial(executor->gpu);
    return order_wait_for_earlier(executor->gpu);
}

/* ---- Puts ---- */

static rondo_status launch_put(const struct gpu_executor *gpu, struct gpu_put_job *job,
                               size_t blocks) {
    const unsigned threads = job->bytes > KIB ? GPU_BLOCK_THREADS : FEWEST_THREADS;
    return launch_kernel(gpu->kernels.put, (unsigned)blocks, threads, gpu->main_stream, job,
                         sizeof *job);
}

/* No deferred free runs meanwhile, so the window lasts even if another thread deregisters it. */
static rondo_status find_target(struct executor *executor, const struct operation *operation,
                                cu_address *address) {
    struct windows *windows = &executor->windows;
    pthread_mutex_lock(&windows->lock);
    struct window *window = windows_find_number(windows, operation->target.window);
    if (window) {
        *address = cuda_address(window->parts[operation->root].address) + operation->target.offset;
    }
    pthread_mutex_unlock(&windows->lock);
    return window
               ? order_keep_for_graph(executor->gpu, &window->remains)
               : fail(RONDO_ERROR_USAGE, "put_signal: its window was deregistered before it ran");
}

static rondo_status put_directly(struct executor *executor, const struct operation *operation,
                                 struct gpu_put_job *job) {
    const struct gpu_executor *gpu = executor->gpu;
    const struct gpu_one_sided *own = own_of(executor);
    job->has_data = job->bytes > 0;
    RETURN_IF_FAILED(job->has_data ? find_target(executor, operation, &job->to) : RONDO_OK);
    job->target_board = pinned_address(own, one_sided_board(own->shared, job->peer));
    job->target_counts =
        pinned_address(own, one_sided_counts(own->shared, job->peer, executor->rank));
    job->opens_gate = gpu->peers.streams_wait;
    const size_t most_blocks = (size_t)min_int(gpu->layout.channel_count, PUT_MOST_BLOCKS);
    const size_t blocks = min_size(job->bytes / WORTH_A_BLOCK, most_blocks);
    if (blocks > 1) {
        struct gpu_put_job copy = *job;
        copy.signal = PUT_NO_SIGNAL;
        RETURN_IF_FAILED(launch_put(gpu, &copy, blocks));
        job->bytes = 0;
    }
    return launch_put(gpu, job, 1);
}

/* The thread must poll before the launch, which blocks once the driver's queue is full. */
static rondo_status put_over_link(struct executor *executor, const struct operation *operation,
                                  struct gpu_put_job *job) {
    struct gpu_one_sided *own = own_of(executor);
    job->is_captured = executor->gpu->is_capturing;
    job->window = operation->target.window;
    job->offset = operation->target.offset;
    job->outgoing = own->rings.address;
    job->packet_bytes = own->packet_bytes;
    if (job->is_captured) {
        atomic_store(&own->staging.has_captured_put, true);
    } else {
        atomic_fetch_add(&own->staging.enqueued_puts, 1);
    }
    doorbell_wake(put_doorbell(own->shared, executor->rank));
    return launch_put(executor->gpu, job, 1);
}

static rondo_status enqueue_put(struct executor *executor, const struct operation *operation) {
    const struct one_sided *shared = &executor->one_sided;
    const int peer = operation->root;
    if (peer_is_gone(executor->peers, peer)) {
        RETURN_IF_FAILED(one_sided_lose_put(shared, peer, operation->input_bytes));
    }
    struct gpu_put_job job = {.from = cuda_address(operation->input),
                              .bytes = operation->input_bytes,
                              .peer = peer,
                              .signal = (int)operation->target.signal};
    RETURN_IF_FAILED(begin(executor, operation, &job.own));
    RETURN_IF_FAILED(windows_map_rank(&executor->windows, peer)
                         ? put_directly(executor, operation, &job)
                         : put_over_link(executor, operation, &job));
    RETURN_IF_FAILED(order_leave(executor->gpu));
    if (one_sided_shares_host(shared, peer)) {
        struct signal_counts *counts = one_sided_counts(shared, peer, executor->rank);
        if (operation->is_uncaptured) {
            __atomic_fetch_add(&counts->sent[job.signal], 1, __ATOMIC_SEQ_CST);
        } else {
            __atomic_fetch_add(&counts->captured_signals[job.signal], 1, __ATOMIC_SEQ_CST);
        }
    }
    return RONDO_OK;
}

/* ---- Waits ---- */

static struct signal_counts *counts_of(const struct task *task) {
    return one_sided_counts(&task->executor->one_sided, task->executor->rank, task->operation.root);
}

/*
 * Whether a sibling has yet to enqueue the signals. A wait that came first could hold them up, in a
 * stream or a hardware queue that the two share. Replays send signals that nobody has counted.
 */
static bool is_ahead_of_sibling(const struct task *task) {
    const struct operation *operation = &task->operation;
    if (operation->kind == KIND_SEND ||
        !rank_set_has(&task->executor->gpu->peers.siblings, operation->root)) {
        return false;
    }
    const struct signal_counts *counts = counts_of(task);
    const unsigned signal = operation->target.signal;
    if (!operation->is_uncaptured) {
        const int spare = LOAD(counts->captured_signals[signal]) - counts->captured_waits[signal];
        return (int16_t)spare < (int64_t)operation->count;
    }
    const uint64_t wanted = counts->enqueued_waits[signal] + operation->count;
    return LOAD(counts->sent[signal]) < wanted && LOAD(counts->arrived[signal]) < wanted;
}

/* As siblings.c does: where going on is sure to deadlock, it waits for as long as they take. */
static void await_sibling(const struct task *task) {
    struct executor *executor = task->executor;
    const struct operation *operation = &task->operation;
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, false);
    while (operation->is_uncaptured && is_ahead_of_sibling(task) &&
           health_is_ok(executor->health) && !peer_is_gone(executor->peers, operation->root)) {
        if (backoff.waited >= SIBLINGS_COURTESY) {
            if (!siblings_may_hold_up(executor->gpu, operation->stream, operation->root)) {
                break;
            }
            atomic_store(&own_of(executor)->awaited_sibling, operation->root + 1);
            peers_wake_monitor(executor->peers);
        }
        backoff_pause(&backoff);
    }
    atomic_store(&own_of(executor)->awaited_sibling, 0);
}

static bool can_join(const struct gpu_wait_job *job, const struct task *first,
                     const struct task *task) {
    if (!task || task->operation.kind != KIND_RECV || job->wait_count == GPU_MOST_WAITS ||
        task->operation.stream != first->operation.stream || is_ahead_of_sibling(task)) {
        return false;
    }
    for (uint32_t i = 0; i < job->wait_count; i++) {
        if (job->waits[i].peer == (uint32_t)task->operation.root) {
            return false;
        }
    }
    return true;
}

static rondo_status add_wait(struct gpu_wait_job *job, const struct task *task) {
    const struct operation *operation = &task->operation;
    job->waits[job->wait_count].peer = (uint32_t)operation->root;
    job->waits[job->wait_count].signal = operation->target.signal;
    job->waits[job->wait_count++].count = operation->count;
    if (operation->is_uncaptured) {
        counts_of(task)->enqueued_waits[operation->target.signal] += operation->count;
    } else {
        counts_of(task)->captured_waits[operation->target.signal] += (uint16_t)operation->count;
    }
    return windows_map_rank(&task->executor->windows, operation->root)
               ? RONDO_OK
               : put_thread_listen(&task->executor->one_sided, operation->root);
}

static rondo_status wait_at_gates(const struct executor *executor, struct gpu_wait_job *job) {
    const struct gpu_executor *gpu = executor->gpu;
    cu_address gates[GPU_MOST_WAITS];
    for (uint32_t i = 0; i < job->wait_count; i++) {
        const struct signal_counts *counts =
            one_sided_counts(&executor->one_sided, executor->rank, (int)job->waits[i].peer);
        gates[i] = pinned_address(own_of(executor), &counts->is_gate_closed);
    }
    job->closes_gates = true;
    RETURN_IF_FAILED(
        launch_kernel(gpu->kernels.wait, 1, FEWEST_THREADS, gpu->main_stream, job, sizeof *job));
    job->closes_gates = false;
    return stream_wait_at_gates(gpu->main_stream, gates, job->wait_count);
}

/* Takes the waits that one kernel can have, and leaves `*next` at the task after them. */
static rondo_status enqueue_waits(const struct task **next) {
    const struct task *first = *next;
    struct executor *executor = first->executor;
    struct gpu_executor *gpu = executor->gpu;
    struct gpu_wait_job job = {0};
    do {
        RETURN_IF_FAILED(add_wait(&job, *next));
        *next = TAILQ_NEXT(*next, link);
    } while (can_join(&job, first, *next));
    RETURN_IF_FAILED(begin(executor, &first->operation, &job.own));
    RETURN_IF_FAILED(gpu->peers.streams_wait ? wait_at_gates(executor, &job) : RONDO_OK);
    const unsigned threads = job.own.incoming ? GPU_BLOCK_THREADS : FEWEST_THREADS;
    RETURN_IF_FAILED(
        launch_kernel(gpu->kernels.wait, 1, threads, gpu->main_stream, &job, sizeof job));
    return order_leave(gpu);
}

/* ---- The order ---- */

static rondo_status enqueue_next(const struct task **next) {
    const struct task *task = *next;
    struct executor *executor = task->executor;
    RETURN_IF_FAILED(health_status(executor->health));
    cu_context context = executor->gpu->peers.context;
    cu_context previous = context_switch(context);
    deferred_free_pause();
    rondo_status status;
    if (task->operation.kind == KIND_SEND) {
        *next = TAILQ_NEXT(task, link);
        status = enqueue_put(executor, &task->operation);
    } else {
        status = enqueue_waits(next);
    }
    deferred_free_resume();
    context_switch_back(context, previous);
    return status;
}

static bool is_in_group(const struct task *const *nexts, size_t count, const struct task *waiter) {
    for (size_t i = 0; i < count; i++) {
        if (nexts[i] && nexts[i]->executor->rank == waiter->operation.root &&
            nexts[i]->executor->one_sided.boards == waiter->executor->one_sided.boards) {
            return true;
        }
    }
    return false;
}

/* A wait that is ahead of a sibling goes only when nothing else can. */
static rondo_status enqueue_all(const struct task **nexts, size_t count) {
    for (;;) {
        const struct task **blocked = NULL;
        bool has_advanced = false;
        for (const struct task **next = nexts; next < nexts + count; next++) {
            if (*next && !is_ahead_of_sibling(*next)) {
                RETURN_IF_FAILED(enqueue_next(next));
                has_advanced = true;
            } else if (*next && (!blocked || is_in_group(nexts, count, *blocked))) {
                blocked = next;
            }
        }
        if (has_advanced) {
            continue;
        }
        if (!blocked) {
            return RONDO_OK;
        }
        if (!is_in_group(nexts, count, *blocked)) {
            await_sibling(*blocked);
        }
        RETURN_IF_FAILED(enqueue_next(blocked));
    }
}

static rondo_status run(const struct queue_list *queues, const struct task **nexts) {
    size_t count = 0;
    const struct task_queue *queue;
    TAILQ_FOREACH(queue, queues, link) {
        struct executor *executor = queue_executor(queue);
        RETURN_IF_FAILED(gpu_one_sided_open(executor));
        siblings_show_stream(executor->gpu, queue_first(queue)->operation.stream);
        nexts[count++] = queue_first(queue);
    }
    return enqueue_all(nexts, count);
}

rondo_status gpu_one_sided_run(const struct queue_list *queues, size_t count) {
    const struct task **nexts = (const struct task **)calloc(count + 1, sizeof(struct task *));
    const rondo_status status = nexts ? run(queues, nexts) : fail_no_memory("a group");
    free((void *)nexts);
    return status;
}
