/* Puts, and waits for their signals. board.h and put_ring.h argue the ordering. */
#pragma once

#include "exec/gpu/kernels/one_sided_protocol.h"
#include "exec/gpu/kernels/run.cuh"

/* ---- Copies. The whole block calls them, and they end in no barrier. ---- */

template <class Word>
__device__ __forceinline__ void copy_in_words(uint64_t to, uint64_t from, uint64_t bytes) {
    constexpr int batch = 4; /* loads that are under way at once */
    const uint64_t stride = uint64_t(blockDim.x) * sizeof(Word);
    uint64_t offset = threadIdx.x * sizeof(Word);
    for (; offset + (batch - 1) * stride < bytes; offset += batch * stride) {
        Word words[batch];
#pragma unroll
        for (int i = 0; i < batch; i++) {
            words[i] = __ldcg(&at_address<const Word>(from + offset + i * stride));
        }
#pragma unroll
        for (int i = 0; i < batch; i++) {
            __stcg(&at_address<Word>(to + offset + i * stride), words[i]);
        }
    }
    for (; offset < bytes; offset += stride) {
        __stcg(&at_address<Word>(to + offset), __ldcg(&at_address<const Word>(from + offset)));
    }
}

/* The two addresses are equal modulo the size of a Word. */
template <class Word>
__device__ __forceinline__ void copy_with_ends(uint64_t to, uint64_t from, uint64_t bytes) {
    const uint64_t head = min(bytes, uint64_t(-to % sizeof(Word)));
    const uint64_t tail = head + (bytes - head) / sizeof(Word) * sizeof(Word);
    copy_in_words<unsigned char>(to, from, head);
    copy_in_words<Word>(to + head, from + head, tail - head);
    copy_in_words<unsigned char>(to + tail, from + tail, bytes - tail);
}

__device__ inline void copy_bytes(uint64_t to, uint64_t from, uint64_t bytes) {
    if ((to ^ from) % sizeof(uint4) == 0) {
        copy_with_ends<uint4>(to, from, bytes);
    } else if ((to ^ from) % sizeof(unsigned) == 0) {
        copy_with_ends<unsigned>(to, from, bytes);
    } else {
        copy_in_words<unsigned char>(to, from, bytes);
    }
}

__device__ __forceinline__ uint64_t slot_of(put_ring &ring, uint64_t number, uint64_t address) {
    return reinterpret_cast<uint64_t>(ring.slots[number % PUT_RING_DEPTH]) +
           address % PUT_RING_ALIGNMENT;
}

/* ---- What all three kernels know of their rank ---- */

struct OneSidedRank {
    const gpu_one_sided_rank &own;

    __device__ gpu_signals &signals() const {
        return at_address<gpu_signals>(own.signals);
    }

    __device__ signal_board &board() const {
        return at_address<signal_board>(own.board);
    }

    __device__ signal_counts &counts_of(unsigned sender) const {
        return reinterpret_cast<signal_counts *>(&board() + 1)[sender];
    }

    __device__ void show_wait(uint32_t what) const {
        store_shared(signals().alerts.one_sided_wait, what);
    }

    __device__ bool is_released() const {
        return check_release(load_shared(signals().control.released));
    }

    /* One thread. */
    __device__ void leave() const {
        if (own.serial != 0) {
            store_shared(signals().finished_serial, own.serial);
        }
    }

    /* One thread. Returns whether it may copy, in which case `end_landing` must follow. */
    __device__ bool begin_landing(const put_ring &ring) const {
        if (load_shared(ring.emptied) == load_shared(ring.filled) ||
            atomicCAS(&at_address<unsigned>(own.landing_lock), 0, 1) != 0) {
            return false;
        }
        store_shared(board().landing_claim, true);
        __threadfence_system();
        if (load_shared(board().is_closed)) {
            end_landing();
            return false;
        }
        return true;
    }

    __device__ void end_landing() const {
        store_shared(board().landing_claim, false);
        __threadfence_system();
        atomicCAS(&at_address<unsigned>(own.landing_lock), 1, 0);
    }

    /* Block. Copies what is in the incoming ring into the windows, unless another block is at it.
     */
    __device__ void land() const {
        __shared__ uint64_t first;
        __shared__ uint64_t end;
        put_ring &ring = at_address<put_ring>(own.incoming);
        const bool lands = threadIdx.x == 0 && begin_landing(ring);
        if (lands) {
            first = load_acquire(ring.emptied);
            end = load_acquire(ring.filled);
        }
        if (!__syncthreads_or(lands)) {
            return;
        }
        for (uint64_t number = first, last = end; number != last; number++) {
            const ring_packet &packet = ring.packets[number % PUT_RING_DEPTH];
            const uint64_t address = load_shared(packet.address);
            copy_bytes(address, slot_of(ring, number, address), load_shared(packet.bytes));
            __syncthreads();
            if (lands) {
                __threadfence_system();
                store_shared(ring.emptied, number + 1);
            }
        }
        __syncthreads();
        if (lands) {
            end_landing();
        }
    }
};

/* ---- A put ---- */

struct Put : OneSidedRank {
    const gpu_put_job &job;

    /* One thread. Returns false once released. */
    template <class Condition> __device__ bool await(Condition holds) const {
        bool is_shown = false;
        bool has_held = true;
        for (uint32_t looked_at = clock(); has_held && !holds();) {
            if (uint32_t(clock()) - looked_at > cycles_between_looks) {
                show_wait(GPU_PUT_WAITS + job.peer);
                is_shown = true;
                has_held = !is_released();
                looked_at = clock();
            }
        }
        if (is_shown) {
            show_wait(0);
        }
        return has_held;
    }

    /* One thread. A put that cannot be made holds its stream, like any operation that fails. */
    __device__ void hold() const {
        show_wait(GPU_PUT_WAITS + job.peer);
        while (!is_released()) {
        }
        show_wait(0);
    }

    /* After an error the input may come of an operation that has left no result. */
    __device__ bool has_stopped() const {
        const bool is_stopped = load_shared(signals().control.stopped);
        return load_shared(board().is_closed) || is_stopped;
    }

    /* One thread. */
    __device__ void send_signal() const {
        signal_counts &counts = at_address<signal_counts>(job.target_counts);
        const uint64_t arrived = load_shared(counts.arrived[job.signal]) + 1;
        __threadfence_system();
        store_shared(counts.arrived[job.signal], arrived);
        if (!job.opens_gate) {
            return;
        }
        __threadfence_system();
        if (load_shared(counts.is_gate_closed)) {
            __threadfence_system();
            const uint64_t wanted = load_shared(counts.wanted);
            if (wanted % RONDO_SIGNAL_COUNT == uint64_t(job.signal) &&
                wanted >> WANTED_SIGNAL_BITS <= arrived) {
                store_shared(counts.is_gate_closed, false);
            }
        }
    }

    /* What keeps one block from copying lasts, so the kernel with the signal then sees it too. */
    __device__ void copy_to_window() const {
        const bool leads = threadIdx.x == 0;
        uint32_t &claim = board().claims[blockIdx.x];
        if (leads && job.bytes > 0) {
            store_shared(claim, job.peer + 1);
            __threadfence_system();
        }
        const uint32_t &is_closed = at_address<signal_board>(job.target_board).is_closed;
        const bool is_refused =
            __syncthreads_or(leads && ((job.has_data && load_shared(is_closed)) | has_stopped()));
        if (!is_refused) {
            const uint64_t share =
                (job.bytes / gridDim.x / GPU_TILE_ALIGNMENT + 1) * GPU_TILE_ALIGNMENT;
            const uint64_t start = min(job.bytes, blockIdx.x * share);
            copy_bytes(job.to + start, job.from + start, min(share, job.bytes - start));
        }
        __syncthreads();
        if (!leads) {
            return;
        }
        if (job.signal != PUT_NO_SIGNAL && !is_refused) {
            send_signal();
        } else {
            __threadfence_system();
        }
        if (job.bytes > 0) {
            store_shared(claim, 0);
        }
        if (job.signal != PUT_NO_SIGNAL && is_refused) {
            hold();
        }
    }

    /* One thread. */
    __device__ void post_packet(put_ring &ring, uint64_t number, uint64_t done,
                                uint64_t bytes) const {
        const bool is_last = done + bytes == job.bytes;
        ring_packet &packet = ring.packets[number % PUT_RING_DEPTH];
        packet.address = job.from + done;
        packet.bytes = bytes;
        packet.offset = job.offset + done;
        packet.window = job.window;
        packet.peer = job.peer;
        packet.signal = is_last ? job.signal : PUT_NO_SIGNAL;
        packet.ends_put = is_last && !job.is_captured;
        __threadfence_system();
        store_shared(ring.filled, number + 1);
    }

    /* It ends once all is sent, so the process may end when the stream has got past it. */
    __device__ void copy_to_ring() const {
        const bool leads = threadIdx.x == 0;
        put_ring &ring = at_address<put_ring>(job.outgoing);
        uint64_t number = load_shared(ring.filled);
        if (__syncthreads_or(leads && has_stopped())) {
            if (leads) {
                hold();
            }
            return;
        }
        const auto has_room = [&] { return number - load_acquire(ring.emptied) < PUT_RING_DEPTH; };
        uint64_t done = 0;
        do {
            if (__syncthreads_or(leads && !await(has_room))) {
                return;
            }
            const uint64_t bytes = min(job.bytes - done, job.packet_bytes);
            copy_bytes(slot_of(ring, number, job.from + done), job.from + done, bytes);
            __syncthreads();
            if (leads) {
                post_packet(ring, number, done, bytes);
            }
            number++;
            done += bytes;
        } while (done < job.bytes);
        if (leads) {
            await([&] { return load_acquire(ring.emptied) == number; });
        }
    }

    __device__ void run() const {
        if (job.outgoing) {
            copy_to_ring();
        } else {
            copy_to_window();
        }
        if (threadIdx.x == 0 && job.signal != PUT_NO_SIGNAL) {
            leave();
        }
    }
};

/* ---- A wait. Each of its peers has a thread. ---- */

struct Wait : OneSidedRank {
    const gpu_wait_job &job;

    __device__ bool has_peer() const {
        return threadIdx.x < job.wait_count;
    }

    __device__ signal_counts &counts() const {
        return counts_of(job.waits[threadIdx.x].peer);
    }

    __device__ unsigned signal() const {
        return job.waits[threadIdx.x].signal;
    }

    __device__ bool lacks(uint64_t wanted) const {
        return has_peer() && load_acquire(counts().arrived[signal()]) < wanted;
    }

    __device__ void show(uint64_t wanted) const {
        store_shared(counts().wanted, wanted << WANTED_SIGNAL_BITS | signal());
        __threadfence_system();
    }

    __device__ void close_gate(uint64_t wanted) const {
        if (!lacks(wanted)) {
            return;
        }
        show(wanted);
        store_shared(counts().is_gate_closed, true);
        __threadfence_system();
        if (!lacks(wanted) || load_shared(signals().control.released)) {
            store_shared(counts().is_gate_closed, false);
        } else {
            show_wait(GPU_AWAITS_SIGNALS);
        }
    }

    /* Block. Now and then it shows the wait to the monitor. Returns false once released. */
    __device__ bool look(uint64_t wanted, uint32_t &looked_at) const {
        if (!__syncthreads_or(threadIdx.x == 0 &&
                              uint32_t(clock()) - looked_at > cycles_between_looks)) {
            return true;
        }
        if (has_peer()) {
            show(wanted);
        }
        if (threadIdx.x == 0) {
            show_wait(GPU_AWAITS_SIGNALS);
        }
        looked_at = clock();
        return !__syncthreads_or(threadIdx.x == 0 && is_released());
    }

    /*
     * Block. A signal is counted once its packets have been accepted. The kernel that would land
     * them may stand behind this one in a hardware queue, so this one lands them too.
     */
    __device__ bool await(uint64_t wanted) const {
        uint32_t looked_at = clock();
        while (__syncthreads_or(lacks(wanted))) {
            if (own.incoming) {
                land();
            }
            if (!look(wanted, looked_at)) {
                return false;
            }
        }
        if (!own.incoming) {
            return true;
        }
        const put_ring &ring = at_address<put_ring>(own.incoming);
        const uint64_t accepted = threadIdx.x == 0 ? load_acquire(ring.accepted) : 0;
        while (__syncthreads_or(threadIdx.x == 0 && load_acquire(ring.emptied) < accepted)) {
            land();
            if (!look(wanted, looked_at)) {
                return false;
            }
        }
        return true;
    }

    __device__ void run() const {
        const uint64_t wanted =
            has_peer() ? load_shared(counts().taken[signal()]) + job.waits[threadIdx.x].count : 0;
        if (job.closes_gates) {
            close_gate(wanted);
            return;
        }
        const bool is_done = await(wanted);
        if (is_done && has_peer()) {
            store_shared(counts().taken[signal()], wanted);
        }
        if (threadIdx.x == 0) {
            if (!is_done) {
                atomicAdd(&at_address<uint32_t>(own.failures), 1U);
            }
            show_wait(0);
            leave();
        }
    }
};
