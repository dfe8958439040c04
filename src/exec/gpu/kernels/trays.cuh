/*
 * A small all-reduce in one hop, for ranks whose kernels may wait for each other. Each rank lays a
 * copy of its input on a tray in its own arena, and computes all of its output from the trays. It
 * touches no peer's buffer, so it needs no claim. Blocks work on their own slices.
 * If they wait long they give up their SMs, and the last one goes to the venue and does it all.
 *
 * Ordering. A block writes a slice, fences, and writes its label; readers load that with acquire.
 * A rank lays this tray again two meetings later. It has then seen every peer come to the meeting
 * in between, so they have finished reading.
 */
#pragma once

#include "exec/gpu/kernels/meeting.cuh"

/* Between looks at host memory, which would slow a wait that is about to end. */
constexpr uint32_t tray_deadline_cycles = 400000;

struct Trays {
    const Meeting &meeting;
    const gpu_tray_job &tray_job;
    const Venue venue;

    __device__ gpu_tray &of(int rank) const {
        return reinterpret_cast<gpu_tray *>(tray_job.trays[rank])[venue.meeting % 2];
    }

    __device__ unsigned bytes() const {
        return venue.job.tiling.total_length * venue.job.element_bytes;
    }

    /* It holds the signature but for the kind, so a peer that disagrees seems not to have come. */
    __device__ uint64_t label() const {
        static_assert(GPU_TRAY_BYTES < 1 << 24, "the count fits");
        const signature &own = venue.job.heading.signed_as;
        return uint64_t(venue.meeting) << 32 | own.count << 8 | (own.shape >> 4 & 0xff);
    }

    /* Block. */
    __device__ void copy_slice(unsigned offset) const {
        const uint8_t *from = reinterpret_cast<const uint8_t *>(tray_job.input) + offset;
        uint8_t *to = of(venue.job.rank).data + offset;
        const unsigned length = min(bytes() - offset, unsigned(GPU_TRAY_SLICE));
        const unsigned words = tray_job.input % sizeof(uint4) == 0 ? length / sizeof(uint4) : 0;
        if (threadIdx.x < words) {
            reinterpret_cast<uint4 *>(to)[threadIdx.x] =
                reinterpret_cast<const uint4 *>(from)[threadIdx.x];
        }
#pragma unroll 4
        for (unsigned i = words * sizeof(uint4) + threadIdx.x; i < length; i += blockDim.x) {
            to[i] = from[i];
        }
    }

    /* Thread. Reads of one word in host memory take turns, so one block reads it for all. */
    __device__ bool is_stopped() const {
        uint64_t &relayed = meeting.desk().relayed_stop;
        const uint64_t running = (uint64_t(venue.meeting) + 1) * 2;
        uint64_t word;
        if (blockIdx.x == 0) {
            word = running + load_shared(meeting.own_signals().stopped);
            store_shared(relayed, word);
        } else {
            do {
                word = load_shared(relayed);
            } while (word / 2 != running / 2);
        }
        return word != running;
    }

    /* Block. A released stream runs on. It must not lay garbage, or spoil what it had laid. */
    __device__ void lay() const {
        if (__syncthreads_or(threadIdx.x == 0 && is_stopped())) {
            return;
        }
        for (unsigned i = blockIdx.x; i * GPU_TRAY_SLICE < bytes(); i += gridDim.x) {
            copy_slice(i * GPU_TRAY_SLICE);
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            venue.fence();
            for (unsigned i = blockIdx.x; i * GPU_TRAY_SLICE < bytes(); i += gridDim.x) {
                store_shared(of(venue.job.rank).labels[i], label());
            }
        }
        __syncwarp();
        if (blockIdx.x == 0 && threadIdx.x < warp_threads) {
            meeting.publish(venue);
        }
    }

    /* Warp. */
    __device__ bool are_laid(unsigned index) const {
        const bool is_member = threadIdx.x < venue.job.member_count;
        return __all_sync(whole_warp,
                          !is_member || load_acquire(of(threadIdx.x).labels[index]) == label());
    }

    /* Warp. */
    __device__ bool await_labels(unsigned index, uint32_t cycles) const {
        return spin_for(cycles, [&] { return are_laid(index); });
    }

    /* Warp. A peer takes its next seat only after it has seen every label. */
    __device__ bool finds_disagreement(unsigned index) const {
        const signature &ours = venue.job.heading.signed_as;
        const auto disagrees = [&](int member) {
            const signature theirs = load_struct(venue.seat(member).heading.signed_as);
            return theirs.count != ours.count || theirs.shape != ours.shape;
        };
        if (!venue.all_have_come() || !venue.members_where(disagrees)) {
            return false;
        }
        venue.fence();
        return !are_laid(index);
    }

    /* Warp: waits where the watcher and the peers can see it. Returns false once released. */
    __device__ bool wait_long(unsigned index) const {
        meeting.publish(venue);
        meeting.take_seat(venue);
        meeting.set_own_gate(false);
        venue.fence();
        __syncwarp();
        venue.show(ABSENT);
        bool has_reported = false;
        do {
            const gpu_gate &gate = meeting.own_signals().gates[GPU_LANE_COLLECTIVE];
            if (__any_sync(whole_warp, check_release(load_shared(gate.released)))) {
                return false;
            }
            if (!has_reported && finds_disagreement(index)) {
                meeting.report_disagreement(venue);
                has_reported = true;
            }
        } while (!await_labels(index, tray_deadline_cycles));
        return true;
    }

    /* Block. It reads only trays, so it may be done again, in place too. */
    __device__ void collect(Slice &slice, bool is_alone) const {
        const gpu_job &job = venue.job;
        const unsigned stride = is_alone ? 1 : gridDim.x;
        const uint32_t deadline = is_alone ? tray_deadline_cycles : suspicious_cycles;
        for (unsigned i = is_alone ? 0 : blockIdx.x; i * GPU_TRAY_SLICE < bytes(); i += stride) {
            const unsigned offset = i * GPU_TRAY_SLICE;
            bool gives_up = false;
            if (threadIdx.x < warp_threads) {
                if (threadIdx.x < job.member_count) {
                    slice.sources[threadIdx.x] =
                        reinterpret_cast<const char *>(of(threadIdx.x).data + offset);
                }
                slice.destinations[0] = reinterpret_cast<char *>(tray_job.output + offset);
                slice.source_count = job.member_count;
                slice.destination_count = 1;
                slice.misalignment = tray_job.output % 16;
                if (RARELY(!await_labels(i, deadline))) {
                    store_shared(meeting.desk().has_waited_long, true);
                    gives_up = !is_alone || !wait_long(i);
                }
                if (RARELY(job.is_traced && i == 0)) {
                    store_shared(meeting.own_signals().met_at[GPU_LANE_COLLECTIVE], gpu_time());
                }
            }
            if (__syncthreads_or(gives_up)) {
                return;
            }
            Reducer::run(slice, min(bytes() - offset, unsigned(GPU_TRAY_SLICE)), job);
            __syncthreads();
        }
    }

    /* Block: the last to finish. */
    __device__ bool have_others_given_up() const {
        if (threadIdx.x == 0) {
            __threadfence();
        }
        return __syncthreads_or(threadIdx.x == 0 && load_shared(meeting.desk().has_waited_long));
    }

    /* Block: after all the others. */
    __device__ void conclude() const {
        gpu_desk &desk = meeting.desk();
        if (threadIdx.x > 0) {
            return;
        }
        store_shared(desk.meetings, venue.meeting);
        if (RARELY(load_shared(desk.has_waited_long))) {
            desk.has_waited_long = false;
            __threadfence_system();
            store_shared(meeting.own_signals().gates[GPU_LANE_COLLECTIVE].open, true);
        }
    }
};
