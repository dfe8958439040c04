/*
 * The kernels' side of a meeting (see protocol.h). One whole block calls each function that says
 * "block", and one whole warp each that says "warp".
 *
 * Ordering. A present member writes its share, fences, and shows that it has finished. None goes on
 * until all have, and the first of them then fences and opens the gates of the absent.
 */
#pragma once

#include "exec/gpu/kernels/arithmetic.cuh"
#include "exec/gpu/kernels/gate.cuh"
#include "exec/gpu/kernels/venue.cuh"

/* A wait for a running kernel that takes longer than this is shown to the watcher. */
constexpr uint32_t suspicious_cycles = 10000000;

enum class Wait {
    PROMPT,
    LONG,
    STOPPED
};

/* What the attending block has found out, besides the agenda. In shared memory. */
struct Findings {
    uint64_t stopped;
    bool all_have_come;
    bool agrees;
    bool works;
};

struct Meeting {
    const gpu_job &job;
    const gpu_step *steps;
    gpu_agenda &agenda; /* in shared memory */

    __device__ bool is_transfer() const {
        return job.peer >= 0;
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

    __device__ gpu_signals &signals(int member) const {
        return reinterpret_cast<gpu_signals *>(job.signals)[rank_of(member)];
    }

    __device__ gpu_signals &own_signals() const {
        return reinterpret_cast<gpu_signals *>(job.signals)[job.rank];
    }

    /* Warp. */
    __device__ void set_own_gate(bool open) const {
        if (Venue::place_in_warp() == 0) {
            store_shared(own_signals().gates[job.lane].open, open);
            __threadfence_system();
        }
        __syncwarp();
    }

    /* Warp. No peer would open an eager sender's gate, unless it has said that it waits. */
    __device__ void close_gate_for_peers() const {
        if (agenda.members[job.member].waits) {
            set_own_gate(false);
        }
    }

    /* Warp. */
    __device__ void set_claim(bool claimed) const {
        if (Venue::place_in_warp() == 0) {
            store_shared(own_signals().claims[job.lane], claimed);
        }
        __syncwarp();
    }

    /* Warp. Returns the members whose buffers the claim has come too late for. */
    __device__ uint64_t claim(const Venue &venue) const {
        set_claim(true);
        __threadfence_system();
        return venue.members_where(
            [&](int member) { return load_shared(signals(member).stopped); });
    }

    /* Warp: for the watchers. */
    __device__ void publish(const Venue &venue) const {
        if (Venue::place_in_warp() == 0) {
            copy_words(&own_signals().latest[job.lane], &job.heading.signed_as, sizeof(signature));
            store_shared(own_signals().meetings[job.lane], venue.meeting);
            store_shared(own_signals().is_settled, job.settles);
        }
    }

    /* Block. A released stream runs on. It must not send garbage, or spoil what it had sent. */
    __device__ bool is_called_off() const {
        return is_transfer() &&
               __syncthreads_or(threadIdx.x == 0 && load_shared(own_signals().stopped));
    }

    __device__ uint64_t eager_offset(const Venue &venue) const {
        return venue.turn() * job.eager_slot_bytes;
    }

    /* Warp. */
    __device__ void take_seat(const Venue &venue) const {
        gpu_heading &own = venue.seat(job.member).heading;
        copy_words(&own, &job.heading, sizeof own, threadIdx.x, warp_threads);
        copy_words(venue.seat(job.member).steps, steps, job.heading.step_count * sizeof *steps,
                   threadIdx.x, warp_threads);
        __syncwarp();
        if (threadIdx.x == 0) {
            bool waits = true;
            if (RARELY(job.eager_slots)) {
                /* It may go on only if the venue of its next send is free. */
                waits = !Venue{job, venue.meeting + 1}.is_free();
                store_shared(own.waits, waits);
                store_shared(own.input.offset, job.heading.input.offset + eager_offset(venue));
            }
            if (RARELY(job.scalar_address)) {
                uint64_t scalar = 0;
                memcpy(&scalar, reinterpret_cast<void *>(job.scalar_address), job.element_bytes);
                store_shared(own.scalar, scalar);
            }
            agenda.members[job.member].waits = waits;
        }
        __syncwarp();
    }

    __device__ uint64_t locate(const gpu_buffer &buffer) const {
        const uint64_t *arenas = reinterpret_cast<const uint64_t *>(job.table);
        return buffer.offset + (buffer.is_staged ? load_shared(arenas[buffer.owner]) : 0);
    }

    /* A byte type agrees with any other, but must not join two that disagree. */
    __device__ bool mixes_wider_types(const Venue &venue) const {
        unsigned types = 0;
#pragma unroll 1
        for (int member = 0; member < job.member_count; member++) {
            const signature theirs = load_struct(venue.seat(member).heading.signed_as);
            const unsigned type = signature_type(&theirs);
            types |= type_is_byte(type) ? 0 : 1U << type;
        }
        return __popc(types) > 1;
    }

    /* Warp. Each buffer has a thread of its own, so that their look-ups cross the bus together. */
    __device__ void read_seats(const Venue &venue, Findings &findings) const {
        const signature &ours = job.heading.signed_as;
        const bool is_output = threadIdx.x % 2;
        bool agrees = true;
        bool is_alike = true;
#pragma unroll 1
        for (int member = threadIdx.x / 2; member < job.member_count; member += warp_threads / 2) {
            const gpu_heading theirs = load_struct(venue.seat(member).heading);
            const gpu_buffer buffer = is_output ? theirs.output : theirs.input;
            /* Call numbers are not compared: a graph's are those of its capture. */
            agrees &= signature_agrees(&theirs.signed_as, &ours);
            is_alike &= theirs.signed_as.shape == ours.shape;
            gpu_member &entry = agenda.members[member];
            entry.scalar = theirs.scalar;
            entry.step_count = theirs.step_count;
            entry.waits = theirs.waits;
            (is_output ? entry.output_stride : entry.input_stride) = buffer.chunk_stride;
            (is_output ? entry.output : entry.input) = locate(buffer);
        }
        if (RARELY(!is_alike)) {
            agrees &= !mixes_wider_types(venue);
        }
        findings.agrees = __all_sync(whole_warp, agrees);
    }

    /* Warp. */
    __device__ void arrive(const Venue &venue, Findings &findings) const {
        take_seat(venue);
        const bool all_have_come = venue.linger();
        findings.all_have_come = all_have_come;
        if (RARELY(!all_have_come)) {
            close_gate_for_peers();
            venue.show(ABSENT);
            return;
        }
        venue.show(PRESENT);
        read_seats(venue, findings);
    }

    /*
     * Warp: waits for kernels that are running, unless their rank has died. The watcher looks into
     * that only behind a closed gate, and once there is no claim.
     */
    template <class Condition> __device__ Wait outlast(Condition condition) const {
        if (!RARELY(!spin_for(suspicious_cycles, condition))) {
            return Wait::PROMPT;
        }
        set_claim(false);
        set_own_gate(false);
        while (!condition()) {
            if (__any_sync(whole_warp, load_shared(own_signals().stopped))) {
                return Wait::STOPPED;
            }
        }
        set_own_gate(true);
        return Wait::LONG;
    }

    /* Warp. */
    __device__ void report_disagreement(const Venue &venue) const {
        for (int member = threadIdx.x; member < job.member_count; member += warp_threads) {
            own_signals().signatures[member] = load_struct(venue.seat(member).heading.signed_as);
        }
        __threadfence_system();
        __syncwarp();
        if (threadIdx.x == 0) {
            store_shared(own_signals().disagreeing_lane, job.lane + 1);
        }
    }

    /* Warp: its own steps, and in turn with the others that are present, those of the absent. */
    __device__ uint64_t find_duties(const Venue &venue) const {
        const uint64_t present = agenda.present;
        if (!RARELY(__popcll(present) < job.member_count)) {
            return uint64_t(1) << job.member;
        }
        const auto before = [](uint64_t set, int member) {
            return __popcll(set & ((uint64_t(1) << member) - 1));
        };
        return venue.members_where([&](int member) {
            if (present >> member & 1) {
                return member == job.member;
            }
            return before(~present, member) % __popcll(present) == before(present, job.member);
        });
    }

    /* Warp. Another GPU's clock would mean nothing to a member. */
    __device__ void note_time() const {
        for (int member = threadIdx.x; member < job.member_count; member += warp_threads) {
            if (member == job.member || (!job.across_gpus && (agenda.duties >> member & 1))) {
                store_shared(signals(member).met_at[lane_of(member)], gpu_time());
            }
        }
    }

    /* Warp: after all have come. If the seats will not do, the gates stay closed. */
    __device__ bool can_work(const Venue &venue, const Findings &findings) const {
        const Wait wait = outlast([&] { return venue.call_roll(agenda.present); });
        if (RARELY(wait == Wait::STOPPED)) {
            return false;
        }
        const uint64_t stopped = RARELY(wait == Wait::LONG) ? claim(venue) : findings.stopped;
        /* A finished send no longer needs its sender, which is member 0. */
        const bool is_usable = stopped >> !agenda.members[0].waits == 0;
        if (RARELY(!is_usable || !findings.agrees)) {
            close_gate_for_peers();
            if (is_usable) {
                report_disagreement(venue);
            }
            return false;
        }
        agenda.duties = find_duties(venue);
        if (RARELY(job.is_traced && job.round == 0)) {
            note_time();
        }
        return true;
    }

    /* Block. Returns whether this kernel is to work, and if so has filled in the agenda. */
    template <bool may_send> __device__ bool attend(Slice &slice, uint32_t meetings_so_far) const {
        __shared__ Findings findings;
        if (is_called_off()) {
            if (threadIdx.x < warp_threads) {
                set_own_gate(false); /* what follows must wait for the release */
            }
            return false;
        }
        const Venue venue{job, meetings_so_far + (job.round == 0)};
        if (may_send && RARELY(job.eager_slots)) {
            copy_bytes(slice, job.eager_slots + eager_offset(venue), job.eager_source,
                       job.tiling.total_length * job.element_bytes);
            __syncthreads();
        }
        /* The claim crosses the bus twice, so another warp makes it meanwhile. */
        const unsigned warp = threadIdx.x / warp_threads;
        if (warp == 0) {
            arrive(venue, findings);
        } else if (warp == 1) {
            publish(venue);
            findings.stopped = claim(venue);
        }
        __syncthreads();
        if (warp == 0) {
            agenda.meeting = venue.meeting;
            store_shared(desk().meetings, venue.meeting);
            findings.works = findings.all_have_come && can_work(venue, findings);
        }
        __syncthreads();
        return findings.works;
    }

    /* Warp: after the work. Returns whether this member's gate is open. */
    __device__ bool adjourn() const {
        const Venue venue{job, agenda.meeting};
        venue.show_finished();
        set_claim(false);
        const uint64_t present = agenda.present;
        const uint64_t others = present & ~(uint64_t(1) << job.member);
        const auto others_have_finished = [&] { return venue.have_finished(others); };
        if (others && outlast(others_have_finished) == Wait::STOPPED) {
            return false;
        }
        if (__popcll(present) < job.member_count && job.member + 1 == __ffsll(present)) {
            for (int member = threadIdx.x; member < job.member_count; member += warp_threads) {
                if (!(present >> member & 1) && agenda.members[member].waits) {
                    __threadfence_system();
                    store_shared(signals(member).gates[lane_of(member)].open, true);
                }
            }
        }
        return true;
    }
};
