/* A channel's run through its queues, and its waits. The whole block calls every function. */
#pragma once

#include "exec/gpu/kernels/queue.cuh"
#include "exec/gpu/kernels/shortcut.cuh"

/* Between two looks at the host's memory, which would slow a wait that is about to end. */
constexpr uint32_t cycles_between_looks = 200000;

/* In `left_blocks`, above the count of all that have left. */
constexpr uint32_t one_failed_block = 1 << 16;

enum class Outcome {
    done,
    unfinished, /* at the end of a piece, or released */
    paused
};

struct Run {
    const Channel channel;

    /* `action` leaves the cursors alone. */
    template <class Action>
    __device__ __forceinline__ void for_each_unfinished(Action action) const {
#pragma unroll 1
        for (int index = 0; index < channel.launch.queue_count; index++) {
            if (channel_memory.cursors[index].phase != GPU_PHASE_DONE) {
                action(Queue(channel, index));
            }
        }
    }

    /* Of the queue whose index is this thread's. */
    __device__ __forceinline__ gpu_cursor &stored_cursor() const {
        return channel.state().cursors[channel.number * channel.launch.queue_count + threadIdx.x];
    }

    /* It ends in a barrier. */
    __device__ __forceinline__ void load_work() const {
        const gpu_launch &launch = channel.launch;
        const unsigned words = launch.work_bytes / sizeof(uint4);
        for (unsigned i = threadIdx.x; i < words; i += blockDim.x) {
            reinterpret_cast<uint4 *>(channel_memory.work)[i] =
                reinterpret_cast<const uint4 *>(launch.work)[i];
        }
        __syncthreads();
    }

    /*
     * `stage` is where a shortcut has left off. A doubtful input is not sent if this communicator
     * has been given up too.
     */
    __device__ __forceinline__ void load(int stage) const {
        const gpu_launch &launch = channel.launch;
        const bool has_doubts = !channel.load_state();
        if (threadIdx.x == blockDim.x - 1) {
            channel_memory.control = RARELY(has_doubts) ? channel.read_control() : gpu_control{};
        }
        load_work();
        if (threadIdx.x < launch.queue_count) {
            const Queue queue(channel, threadIdx.x);
            if (launch.piece > 0 || launch.resumes) {
                queue.cursor() = stored_cursor();
            } else {
                queue.cursor() = {};
                queue.cursor().piece = launch.first_piece;
                queue.find_task(0);
            }
            if (stage > 0) {
                queue.enter_stage(stage);
                queue.cursor().is_stuck = channel_memory.is_torn;
            }
        }
        __syncthreads();
    }

    /* ---- Long waits ---- */

    /* For the monitor. Channels other than the first can tell the call's number only roughly. */
    __device__ void show_call(const Queue &queue) const {
        if (queue.is_proxied()) {
            return;
        }
        signature call = queue.cursor().signature;
        if (!queue.is_first()) {
            call.call =
                load_shared(queue.call_count(channel.state().counts[queue.work.first_channel]));
        }
        copy_words(&channel.own_signals().calls[queue.work.number][!queue.is_first()], &call,
                   sizeof call);
    }

    /* Returns whether no queue can go on. */
    __device__ bool find_awaited() const {
        gpu_awaited &awaited = channel_memory.awaited;
        bool all_wait = true;
        for_each_unfinished([&](const Queue &queue) {
            const bool waits = !queue.is_ready();
            if (waits && queue.peer() >= 0 && queue.peer() < GPU_PROXIED) {
                const int number = queue.work.number;
                uint64_t &set = number == GPU_QUEUE_COLLECTIVE ? awaited.collective
                                : number < GPU_QUEUE_RECV      ? awaited.sends
                                                               : awaited.receives;
                atomicOr(reinterpret_cast<unsigned long long *>(&set), 1ULL << queue.peer());
                if (queue.is_first()) {
                    queue.compare_across_sizes();
                }
            }
            if (threadIdx.x == 0 && queue.cursor().phase != GPU_PHASE_ORDER) {
                show_call(queue);
            }
            all_wait &= __syncthreads_or(waits) != 0;
        });
        return all_wait;
    }

    /* Shows the wait to the monitor, if it still holds. Returns false once released. */
    __device__ bool look(uint32_t serial) const {
        gpu_signals &signals = channel.own_signals();
        __syncthreads();
        if (threadIdx.x == 0) {
            channel_memory.control = channel.read_control();
            channel_memory.awaited = {};
            check_release(channel_memory.control.released);
            __threadfence_system();
        }
        __syncthreads();
        const gpu_control control = channel_memory.control;
        if (control.released) {
            return false;
        }
        if ((find_awaited() || control.stopped) && threadIdx.x == 0) {
            gpu_wait_record &record = signals.waits[channel.number];
            const uint32_t left_blocks = load_shared(channel.state().left_blocks);
            copy_words(&record.awaited, &channel_memory.awaited, sizeof record.awaited);
            store_shared(record.serial, serial);
            store_shared(record.blocks, gridDim.x - left_blocks % one_failed_block);
            __threadfence_system();
            store_shared(record.probe, control.probe);
            store_shared(signals.alerts.is_waiting[channel.number], true);
        }
        return true;
    }

    __device__ void withdraw_wait() const {
        if (threadIdx.x == 0) {
            store_shared(channel.own_signals().alerts.is_waiting[channel.number], false);
            __threadfence_system();
        }
    }

    /* After a look. */
    __device__ bool must_pause() const {
        const uint16_t tag = channel.launch.pause_tag;
        const uint16_t &request = channel.own_signals().pauses[tag % GPU_PAUSES];
        return tag != 0 &&
               __syncthreads_or(threadIdx.x == 0 && (load_shared(request) == tag ||
                                                     load_shared(channel.state().is_pausing)));
    }

    __device__ __forceinline__ Outcome run_queues() const {
        const gpu_launch &launch = channel.launch;
        uint32_t looked_at = clock();
        uint32_t serial = 0; /* of a wait that the monitor may have been shown */
        for (;;) {
            bool has_advanced = false;
            bool has_work = false;
#pragma unroll 1
            for (int index = 0; index < launch.queue_count; index++) {
                if (channel_memory.cursors[index].phase == GPU_PHASE_DONE) {
                    continue;
                }
                has_work = true;
                has_advanced |= !channel_memory.control.stopped && Queue(channel, index).advance();
            }
            if (RARELY(serial) && (has_advanced || !has_work)) {
                withdraw_wait();
                serial = 0;
            }
            if (!has_work || (!has_advanced && !launch.is_last_piece)) {
                return has_work ? Outcome::unfinished : Outcome::done;
            }
            if (has_advanced) {
                looked_at = clock();
                continue;
            }
            const bool is_time = uint32_t(clock()) - looked_at > cycles_between_looks;
            if (__syncthreads_or(threadIdx.x == 0 &&
                                 (is_time || channel_memory.control.released))) {
                serial = serial ? serial : looked_at | 1;
                const bool is_released = !look(serial);
                if (is_released || must_pause()) {
                    withdraw_wait();
                    return is_released ? Outcome::unfinished : Outcome::paused;
                }
                looked_at = clock();
            }
        }
    }

    /* ---- The end of a piece ---- */

    /* The piece may have ended before it came to tell the proxy what it wants. */
    __device__ void close_proxied_gate(const Queue &queue) const {
        const Link link = queue.link_of(queue.operand(), GPU_IN_SLOTS);
        uint8_t &closed = at_address<gpu_proxy_flags>(link.proxied->flags).closed[!link.receives];
        link.tell_proxy(queue.cursor().signature);
        __threadfence_system();
        store_shared(closed, true);
        __threadfence_system();
        if (channel.read_control().released) {
            store_shared(closed, false);
        }
    }

    /* An answer opens a gate as a message does, so that a mismatch between the two is seen. */
    __device__ void close_gates(const Queue &queue) const {
        if (queue.peer() < 0 || queue.is_ready()) {
            return;
        }
        const int peer = queue.peer();
        if (peer >= GPU_PROXIED) {
            close_proxied_gate(queue);
            return;
        }
        bool awaits_room = false;
        if (queue.cursor().phase == GPU_PHASE_OFFERS) {
            awaits_room = queue.sends();
            store_shared(queue.their_offer(peer).wanted, queue.answer_number());
            if (!awaits_room) {
                const Link link = queue.link_from(peer);
                store_shared(link.their_flags().wanted[0], link.wanted());
            }
        } else {
            const Link link = queue.link_of(queue.operand(), queue.task().protocol);
            awaits_room = !link.receives;
            store_shared(link.their_flags().wanted[awaits_room], link.wanted());
            store_shared(queue.their_offer(peer).wanted, queue.answer_number() + 1);
        }
        gpu_gate &gate = channel.own_signals().alerts.gates[peer];
        uint8_t &closed = gate.closed[queue.traffic()][awaits_room];
        uint8_t &confirmed =
            channel.own_signals().confirmed[peer].closed[queue.traffic()][awaits_room];
        store_shared(confirmed, false);
        store_shared(closed, true);
        __threadfence_system();
        if (channel.read_control().released || queue.is_ready()) {
            store_shared(closed, false);
        } else {
            store_shared(confirmed, true);
            queue.compare_across_sizes();
        }
    }

    __device__ __forceinline__ void show_pending(const Queue &queue) const {
        if (queue.is_first() && channel.launch.queue_count > 1) {
            uint8_t &is_pending = queue.is_proxied()
                                      ? at_address<gpu_proxy_flags>(queue.proxy_link().flags)
                                            .is_pending[queue.receives()]
                                      : channel.own_signals().is_pending[queue.work.number];
            store_shared(is_pending, !queue.is_done() && !channel.launch.is_last_piece);
        }
    }

    /*
     * A queue that is ahead of its pieces closes no gate. So a gate waits only for the peers'
     * pieces up to this one, which no gate of theirs can keep back.
     */
    __device__ void end_piece() const {
        if (threadIdx.x < channel.launch.queue_count) {
            const Queue queue(channel, threadIdx.x);
            stored_cursor() = queue.cursor();
            show_pending(queue);
            if (queue.is_first() && !queue.is_done() && queue.cursor().phase != GPU_PHASE_ORDER) {
                show_call(queue);
                store_shared(channel.own_signals().waits[channel.number].serial, clock());
            }
        }
        for_each_unfinished([&](const Queue &queue) {
            if (queue.is_first() && queue.cursor().piece <= channel.launch.piece + 1) {
                close_gates(queue);
            }
        });
    }

    /* ---- A pause ---- */

    __device__ void pause() const {
        if (threadIdx.x < channel.launch.queue_count) {
            stored_cursor() = channel_memory.cursors[threadIdx.x];
        }
        if (threadIdx.x == 0) {
            store_shared(channel.state().has_paused[channel.number], true);
            store_shared(channel.state().is_pausing, true);
        }
    }

    /* Returns whether this block had paused. */
    __device__ bool resume() const {
        uint8_t &has_paused = channel.state().has_paused[channel.number];
        const bool resumes = __syncthreads_or(threadIdx.x == 0 && load_shared(has_paused));
        if (threadIdx.x == 0) {
            store_shared(has_paused, false);
        }
        return resumes;
    }

    /* ---- The end of the last piece ---- */

    __device__ void fill_failed_outputs() const {
        gpu_state &state = channel.state();
        for (int index = 0; index < channel.launch.queue_count; index++) {
            const Queue queue(channel, index);
            const int end = queue.work.task_count;
            for (int task = end - load_shared(state.failed_tasks[index]); task < end; task++) {
                fill_as_failed(queue.task_at(task).buffers.output,
                               queue.task_at(task).output_bytes);
            }
        }
        __syncthreads();
        if (threadIdx.x < channel.launch.queue_count) {
            const Queue queue(channel, threadIdx.x);
            store_shared(state.failed_tasks[threadIdx.x], 0);
            if (queue.work.number < GPU_QUEUE_RECV) {
                store_shared(channel.own_signals().claims[queue.work.number], false);
            }
        }
        if (threadIdx.x == 0) {
            atomicAdd(&at_address<uint32_t>(channel.launch.failures), 1U);
        }
    }

    /* The last block to leave comes after all that the others wrote: they fence, and then count. */
    __device__ __forceinline__ void leave(bool is_done) const {
        const gpu_launch &launch = channel.launch;
        gpu_state &state = channel.state();
        if (threadIdx.x < launch.queue_count && (launch.streams_wait || RARELY(!is_done))) {
            const Queue queue(channel, threadIdx.x);
            show_pending(queue);
            if (RARELY(!is_done)) {
                atomicMax(&state.failed_tasks[threadIdx.x],
                          unsigned(queue.work.task_count - queue.cursor().task));
            }
        }
        uint32_t left_blocks = is_done ? 1 : 1 + one_failed_block;
        if (gridDim.x > 1 || RARELY(!is_done)) {
            __shared__ uint32_t earlier;
            __syncthreads();
            if (threadIdx.x == 0) {
                release_fence(false);
                earlier = atomicAdd(&state.left_blocks, left_blocks);
            }
            __syncthreads();
            left_blocks += earlier;
        }
        if (left_blocks % one_failed_block != gridDim.x) {
            return;
        }
        if (threadIdx.x < launch.queue_count) {
            store_shared(state.finished[threadIdx.x], 0);
            store_shared(state.claim_users[threadIdx.x], 0);
            store_shared(state.verdicts[threadIdx.x], GPU_UNDECIDED);
        }
        if (threadIdx.x == 0) {
            store_shared(state.left_blocks, 0);
            if (RARELY(launch.serial)) {
                store_shared(channel.own_signals().finished_serial, launch.serial);
            }
            if (RARELY(launch.resumes)) {
                store_shared(state.is_pausing, false);
            }
        }
        if (RARELY(left_blocks >= one_failed_block)) {
            __syncthreads();
            load_work(); /* which a block that took the shortcut lacks */
            __threadfence();
            fill_failed_outputs();
        } else if (RARELY(launch.has_last_stamp) && threadIdx.x == 0) {
            __threadfence();
            append_stamp(launch.stamp_log, launch.stamp_counter, load_struct(state.last_stamp));
        }
    }

    __device__ __forceinline__ void run() const {
        if (RARELY(channel.launch.resumes) && !resume()) {
            return;
        }
        if (threadIdx.x == 0) {
            channel_memory.is_torn = false;
        }
        const int stage = channel.launch.has_shortcut ? Shortcut{channel}.run() : 0;
        Outcome outcome = Outcome::done;
        if (stage != no_stage_left) {
            load(stage);
            outcome = run_queues();
        }
        if (RARELY(outcome == Outcome::paused)) {
            pause();
        } else if (channel.launch.is_last_piece) {
            leave(outcome == Outcome::done);
        } else {
            end_piece();
        }
    }
};
