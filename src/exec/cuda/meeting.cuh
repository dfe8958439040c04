/*
 * The kernels' side of a meeting (see protocol.h). One whole block calls each of these.
 *
 * Ordering. A member writes its seat, fences, and arrives. The last one arrives, fences, and reads
 * the seats and buffers. When the work is done it resets the venue, fences, and opens the gates.
 * The fences have system scope, since members may be other processes or other GPUs.
 */
#pragma once

#include "exec/cuda/arithmetic.cuh"

template <class T> __device__ __forceinline__ T load_shared(const T &word) {
    return *const_cast<const volatile T *>(&word);
}

template <class T, class Value> __device__ __forceinline__ void store_shared(T &word, Value value) {
    *const_cast<volatile T *>(&word) = T(value);
}

/* Copies a struct that another kernel wrote, past this SM's cache. */
template <class T> __device__ __forceinline__ T load_struct(const T &source) {
    static_assert(sizeof(T) % 8 == 0, "whole words");
    uint64_t words[sizeof(T) / 8];
#pragma unroll
    for (unsigned i = 0; i < sizeof(T) / 8; i++) {
        words[i] = load_shared(reinterpret_cast<const uint64_t *>(&source)[i]);
    }
    T copy;
    memcpy(&copy, words, sizeof copy);
    return copy;
}

/* In nanoseconds. All contexts on one GPU share this clock. */
__device__ __forceinline__ int64_t gpu_time() {
    int64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

struct Meeting {
    const gpu_job &job;

    __device__ bool is_transfer() const {
        return job.peer >= 0;
    }

    /* Each rank runs only its own steps. */
    __device__ bool is_shared_out() const {
        return job.across_gpus && !is_transfer();
    }

    __device__ gpu_desk &desk() const {
        return *reinterpret_cast<gpu_desk *>(job.desk);
    }

    __device__ int rank_of(int member) const {
        if (!is_transfer()) {
            return member;
        }
        return member == job.member ? job.rank : job.peer;
    }

    __device__ int lane_of(int member) const {
        if (!is_transfer()) {
            return GPU_LANE_COLLECTIVE;
        }
        return member == 0 ? GPU_LANE_SEND + rank_of(1) : GPU_LANE_RECV + rank_of(0);
    }

    __device__ gpu_signals &signals(int rank) const {
        return reinterpret_cast<gpu_signals *>(job.signals)[rank];
    }

    __device__ void set_gate(int rank, int gate, bool open) const {
        store_shared(signals(rank).gates[gate].open, open);
    }

    __device__ gpu_venue &venue(uint32_t meeting) const {
        const uint64_t index = meeting % job.venue_count;
        return *reinterpret_cast<gpu_venue *>(job.venues + index * job.venue_bytes);
    }

    __device__ gpu_seat &seat(uint32_t meeting, int member) const {
        return reinterpret_cast<gpu_seat *>(&venue(meeting) + 1)[member];
    }

    __device__ void claim(bool claimed) const {
        store_shared(signals(job.rank).claims[job.lane], claimed);
    }

    /* A released stream runs on. It must not send garbage, or spoil what it had sent before. */
    __device__ bool is_called_off() const {
        return is_transfer() &&
               __syncthreads_or(threadIdx.x == 0 && load_shared(signals(job.rank).stopped));
    }

    /* Writes this member's seat and closes its gates. Returns the meeting's number. */
    __device__ uint32_t take_seat(Slice &slice) const {
        const uint32_t meeting = load_shared(desk().meetings) + (job.seat.heading.tile == 0);
        gpu_heading &own = seat(meeting, job.member).heading;
        const unsigned words = sizeof own / 8 + job.seat.heading.step_count;
        if (threadIdx.x < words) {
            store_shared(reinterpret_cast<uint64_t *>(&own)[threadIdx.x],
                         reinterpret_cast<const uint64_t *>(&job.seat)[threadIdx.x]);
        }
        const uint64_t eager_offset = uint64_t(meeting % job.venue_count) * job.eager_slot_bytes;
        if (job.eager_slots) {
            copy_bytes(slice, job.eager_slots + eager_offset, job.eager_source,
                       job.tiling.total_length * job.element_bytes);
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            bool waits = true;
            if (job.eager_slots) {
                /* It may go on only if the venue of its next send is free. */
                waits = load_shared(venue(meeting + 1).arrivals) != 0;
                store_shared(own.waits, waits);
                store_shared(own.input.offset, job.seat.heading.input.offset + eager_offset);
            }
            if (job.scalar_address) {
                uint64_t scalar = 0;
                memcpy(&scalar, reinterpret_cast<void *>(job.scalar_address), job.element_bytes);
                store_shared(own.scalar, scalar);
            }
            store_shared(desk().meetings, meeting);
            signals(job.rank).latest[job.lane] = job.seat.heading.signed_as;
            store_shared(signals(job.rank).meetings[job.lane], meeting);
            store_shared(signals(job.rank).is_settled, job.settles);
            if (!is_shared_out()) {
                set_gate(job.rank, job.lane, !waits);
                claim(true);
            }
        }
        if (is_shared_out() && threadIdx.x < job.member_count) {
            set_gate(job.rank, GPU_GATE_FINISHED + threadIdx.x, false);
        }
        __syncthreads();
        return meeting;
    }

    /* Only a running kernel holds the lock, and only for these few accesses. */
    __device__ uint32_t count_under_lock(gpu_venue &place) const {
        const int other = 1 - job.member;
        store_shared(place.wants_lock[job.member], 1);
        __threadfence_system();
        store_shared(place.yielding, job.member);
        __threadfence_system();
        while (load_shared(place.wants_lock[other]) && load_shared(place.yielding) == job.member) {
            if (load_shared(signals(job.rank).stopped)) {
                return 0; /* the holder has died */
            }
        }
        __threadfence_system();
        const uint32_t arrivals = load_shared(place.arrivals) + 1;
        store_shared(place.arrivals, arrivals);
        __threadfence_system();
        store_shared(place.wants_lock[job.member], 0);
        return arrivals;
    }

    /* Returns whether this member is the last. */
    __device__ bool arrive(uint32_t meeting) const {
        bool is_last = false;
        if (threadIdx.x == 0) {
            gpu_venue &place = venue(meeting);
            __threadfence_system();
            const uint32_t arrivals =
                job.across_gpus ? count_under_lock(place) : atomicAdd(&place.arrivals, 1) + 1;
            is_last = arrivals == job.member_count;
            fence_members();
        }
        return __syncthreads_or(is_last);
    }

    __device__ void fence_members() const {
        if (job.across_gpus) {
            __threadfence_system();
        } else {
            __threadfence();
        }
    }

    /* Across GPUs: tells every rank's stream of this one's arrival. */
    __device__ void announce_arrival() const {
        if (threadIdx.x < job.member_count) {
            __threadfence_system();
            set_gate(threadIdx.x, GPU_GATE_ARRIVED + job.rank, true);
        }
    }

    /* Across GPUs: the stream has seen every arrival. Returns the meeting's number. */
    __device__ uint32_t resume() const {
        if (threadIdx.x < job.member_count) {
            set_gate(job.rank, GPU_GATE_ARRIVED + threadIdx.x, false);
            claim(true);
            __threadfence_system();
        }
        return load_shared(desk().meetings);
    }

    /* Clears `usable` if the mapping has been dropped, as when its owner is gone. */
    __device__ uint64_t locate(const gpu_buffer &buffer, uint32_t tile, bool &usable) const {
        uint64_t address = buffer.offset;
        if (buffer.mapping != GPU_SAME_CONTEXT) {
            const uint64_t *table = reinterpret_cast<const uint64_t *>(job.table);
            const uint64_t base = load_shared(table[buffer.owner * GPU_MAPPINGS + buffer.mapping]);
            usable &= base != 0;
            address += base;
        }
        return address + (buffer.is_staged ? 0 : tile * job.tiling.tile_length * job.element_bytes);
    }

    /* Checks the seats and puts them on the desk. If they will not do, the gates stay closed. */
    __device__ bool read_seats(uint32_t meeting) const {
        __shared__ uint32_t tile;

        const int member = threadIdx.x;
        const bool is_member = member < job.member_count;
        gpu_heading theirs = {};
        bool usable = true;
        if (is_member) {
            const bool is_stopped = load_shared(signals(rank_of(member)).stopped);
            theirs = load_struct(seat(meeting, member).heading);
            usable = !is_stopped || !theirs.waits; /* a finished send no longer needs its sender */
        }
        if (member == 0) {
            tile = job.seat.heading.tile;
        }
        const bool is_tiled = __syncthreads_or(theirs.is_staged || is_shared_out());
        if (theirs.is_staged) {
            atomicMax(&tile, theirs.tile);
        }
        /* Call numbers are not compared: a graph's are those of its capture. */
        const signature &ours = job.seat.heading.signed_as;
        const bool disagree = __syncthreads_or(is_member && (theirs.signed_as.count != ours.count ||
                                                             theirs.signed_as.shape != ours.shape));
        if (is_member && !disagree) {
            gpu_member &entry = desk().members[member];
            entry.input = locate(theirs.input, tile, usable);
            entry.output = locate(theirs.output, tile, usable);
            entry.input_stride = theirs.input.chunk_stride;
            entry.output_stride = theirs.output.chunk_stride;
            entry.scalar = theirs.scalar;
            entry.step_count = theirs.step_count;
            entry.is_staged = theirs.is_staged;
            entry.waits = theirs.waits;
        }
        /* Another GPU's clock would mean nothing to a member. */
        if (job.is_traced && tile == 0 && is_member && (!job.across_gpus || member == job.member)) {
            store_shared(signals(rank_of(member)).met_at[lane_of(member)], gpu_time());
        }
        if (member == 0) {
            desk().tile = tile;
            desk().is_tiled = is_tiled;
        }
        if (!__syncthreads_and(usable)) {
            return false;
        }
        if (disagree) {
            report_disagreement(theirs.signed_as);
        }
        return !disagree;
    }

    __device__ void report_disagreement(const signature &of_member) const {
        gpu_signals &own = signals(job.rank);
        if (threadIdx.x < job.member_count) {
            own.signatures[threadIdx.x] = of_member;
            __threadfence_system();
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            store_shared(own.disagreeing_lane, job.lane + 1);
        }
    }

    /* After the work. Members that are not staged stay seated until the last tile. */
    __device__ void adjourn(uint32_t meeting, const gpu_member *members, bool is_over) const {
        const int member = threadIdx.x;
        const bool is_member = member < job.member_count;
        if (is_shared_out()) {
            if (is_member) {
                __threadfence_system();
                set_gate(member, GPU_GATE_FINISHED + job.rank, true);
            }
            return;
        }
        const bool stays = is_member && !is_over && !members[member].is_staged;
        const int staying = __syncthreads_count(stays);
        if (member == 0) {
            fence_members(); /* an eager sender takes a free venue to mean that its slot was read */
            store_shared(venue(meeting).arrivals, staying);
        }
        __syncthreads();
        if (is_member && !stays && members[member].waits) {
            __threadfence_system();
            set_gate(rank_of(member), lane_of(member), true);
        }
    }
};
