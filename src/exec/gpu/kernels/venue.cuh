/*
 * How the members of a round agree on who is present, by loads and stores alone: GPUs may lack
 * atomics on each other's memory. One whole warp calls each function that says "warp".
 *
 * Ordering. A member writes its seat, fences, and shows LINGERING. Once it sees that all have come
 * it shows PRESENT. Before it gives up it fences and looks once more, so that of members that give
 * up together the last to fence sees all the others. One that still misses somebody closes its
 * gate, fences and shows ABSENT. Once nobody is LINGERING, all see the same members present, and
 * there is at least one. Badges are loaded with acquire.
 */
#pragma once

#include "exec/gpu/kernels/protocol.h"
#include "exec/gpu/kernels/shared_words.cuh"

constexpr unsigned warp_threads = 32;
constexpr unsigned whole_warp = ~0U;

enum Presence : uint32_t {
    ABSENT,
    LINGERING,
    PRESENT
};

/* One word, so that it is written at once. */
struct alignas(8) Attendance {
    uint32_t presence : 2;
    uint32_t round : 30;
    uint32_t meeting;

    static __device__ Attendance load(const uint64_t &word) {
        const uint64_t bits = load_acquire(word);
        Attendance attendance;
        memcpy(&attendance, &bits, sizeof bits);
        return attendance;
    }

    __device__ void store(uint64_t &word) const {
        uint64_t bits;
        memcpy(&bits, this, sizeof bits);
        store_shared(word, bits);
    }
};

/* Warp: tries for up to a number of the SM's cycles, and returns whether the condition held. */
template <class Condition> __device__ bool spin_for(uint32_t cycles, Condition condition) {
    const uint32_t start = clock();
    while (!condition()) {
        if (__any_sync(whole_warp, uint32_t(clock()) - start >= cycles)) {
            return false;
        }
    }
    return true;
}

struct Venue {
    const gpu_job &job;
    uint32_t meeting;

    static __device__ unsigned place_in_warp() {
        return threadIdx.x % warp_threads;
    }

    /* Collectives have one venue, and a stride of 0. */
    __device__ uint64_t turn() const {
        return meeting % GPU_TRANSFER_VENUES;
    }

    __device__ gpu_badge *badges() const {
        return reinterpret_cast<gpu_badge *>(job.venues + turn() * job.venue_stride);
    }

    __device__ gpu_seat &seat(int member) const {
        return reinterpret_cast<gpu_seat *>(badges() + job.member_count)[member];
    }

    __device__ void fence() const {
        if (job.across_gpus) {
            __threadfence_system();
        } else {
            __threadfence();
        }
    }

    /* Warp: the set of the members that pass. */
    template <class Test> __device__ uint64_t members_where(Test test) const {
        uint64_t set = 0;
#pragma unroll 1
        for (int first = 0; first < job.member_count; first += warp_threads) {
            const int member = first + place_in_warp();
            const bool passes = member < job.member_count && test(member);
            set |= uint64_t(__ballot_sync(whole_warp, passes)) << first;
        }
        return set;
    }

    __device__ Attendance own(Presence presence) const {
        return {presence, job.round, meeting};
    }

    /* Warp. */
    __device__ void show(Presence presence) const {
        if (place_in_warp() == 0) {
            own(presence).store(badges()[job.member].attendance);
        }
        __syncwarp();
    }

    /* Warp. */
    __device__ bool all_have_come() const {
        return !members_where([&](int member) {
            const Attendance theirs = Attendance::load(badges()[member].attendance);
            return theirs.meeting != meeting || theirs.round != job.round;
        });
    }

    /* Warp: after the seat is written. Returns whether all have come. */
    __device__ bool linger() const {
        fence();
        __syncwarp();
        show(LINGERING);
        if (RARELY(!spin_for(job.linger_cycles, [&] { return all_have_come(); }))) {
            fence();
            __syncwarp();
            return all_have_come();
        }
        return true;
    }

    /* Warp: after all have come. Returns false if someone has yet to decide. */
    __device__ bool call_roll(uint64_t &present) const {
        bool is_undecided = false;
        present = members_where([&](int member) {
            const Attendance theirs = Attendance::load(badges()[member].attendance);
            const bool is_in_round = theirs.meeting == meeting && theirs.round == job.round;
            is_undecided |= is_in_round && theirs.presence == LINGERING;
            return is_in_round && theirs.presence == PRESENT;
        });
        return !__any_sync(whole_warp, is_undecided);
    }

    /* Warp: after this member's share of the work. */
    __device__ void show_finished() const {
        if (place_in_warp() == 0) {
            fence();
            own(PRESENT).store(badges()[job.member].finished);
        }
        __syncwarp();
    }

    /* Warp. */
    __device__ bool have_finished(uint64_t members) const {
        return !members_where([&](int member) {
            const Attendance theirs = Attendance::load(badges()[member].finished);
            const bool has_finished = theirs.meeting == meeting && theirs.round == job.round;
            return (members >> member & 1) && !has_finished;
        });
    }

    /* Whether the sender's latest transfer at this venue is over. Only the sender may ask. */
    __device__ bool is_free() const {
        const uint32_t latest = Attendance::load(badges()[0].attendance).meeting;
        return Attendance::load(badges()[0].finished).meeting == latest ||
               Attendance::load(badges()[1].finished).meeting == latest;
    }
};
