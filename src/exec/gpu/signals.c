/* The CPU's side of the signals: stopping kernels, releasing streams, and seeing their waits. */
#include "exec/gpu/ferry_state.h"
#include "util/timeouts.h"

/* The structs are shared with kernels, so their words cannot be declared atomic. */
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_SEQ_CST)

bool gpu_executor_is_idle(const struct gpu_executor *executor) {
    return work_marker_is_reached(&executor->latest_work);
}

void gpu_executor_stop(struct gpu_executor *executor) {
    if (executor->signals.memory) {
        STORE(signals_of(executor, executor->rank)->stopped, 1);
    }
}

static bool is_claimed(const struct gpu_executor *executor, bool by_the_dead_too) {
    for (int rank = 0; rank < executor->rank_count; rank++) {
        if (!by_the_dead_too &&
            atomic_load(&executor->peer_table->entries[rank].liveness.has_ended)) {
            continue;
        }
        for (int lane = 0; lane < GPU_LANES; lane++) {
            const int peer = peer_of_lane(lane);
            const bool involves_us =
                rank == executor->rank || peer == ALL_PEERS || peer == executor->rank;
            if (involves_us && LOAD(signals_of(executor, rank)->claims[lane])) {
                return true;
            }
        }
    }
    return false;
}

/*
 * Where buffers are staged, a late kernel writes only the arena, so the wait has a limit: its
 * process may be stopped. Otherwise it runs in this context and writes the user's buffers, however
 * long that takes. If the context fails, its claim stays, but the executor then counts as idle.
 */
static bool must_await_claims(const struct gpu_executor *executor, enum gpu_release how,
                              int64_t waited) {
    if (!is_claimed(executor, waited < TIME_FOR_CLAIMS_OF_THE_DEAD)) {
        return false;
    }
    if (waited < TIME_FOR_CLAIMS) {
        return true;
    }
    return how == GPU_RELEASED && executor->staging == STAGING_NONE &&
           !gpu_executor_is_idle(executor);
}

static void release_gates(struct gpu_executor *executor, enum gpu_release how, int64_t start) {
    if (executor->ferry) {
        ferry_release_streams(executor->ferry, how);
    }
    if (!executor->signals.memory) {
        return;
    }
    struct gpu_gate *gates = signals_of(executor, executor->rank)->gates;
    while (!LOAD(gates[0].released) && must_await_claims(executor, how, clock_now() - start)) {
        clock_sleep(QUICK_POLL_PERIOD);
    }
    for (int gate = 0; gate < GPU_LANES; gate++) {
        gate_release(&gates[gate], how);
    }
}

void gpu_executor_release_streams(struct gpu_executor *executor) {
    release_gates(executor, GPU_RELEASED, clock_now());
}

bool gpu_executor_holds_streams(const struct gpu_executor *executor) {
    if (executor->ferry) {
        return ferry_holds_streams(executor->ferry);
    }
    const struct gpu_gate *gates = signals_of(executor, executor->rank)->gates;
    for (int gate = 0; gate < GPU_LANES; gate++) {
        if (gate_is_closed(&gates[gate])) {
            return true;
        }
    }
    return false;
}

bool gpu_executor_awaits_claims(const struct gpu_executor *executor, int64_t stopped_at) {
    return executor->signals.memory &&
           must_await_claims(executor, GPU_RELEASED_TO_FAIL, clock_now() - stopped_at);
}

void gpu_executor_fail_context(struct gpu_executor *executor, int64_t stopped_at) {
    release_gates(executor, GPU_RELEASED_TO_FAIL, stopped_at);
}

bool gpu_find_disagreement(const struct gpu_executor *executor,
                           struct gpu_disagreement *disagreement) {
    const struct gpu_signals *own = signals_of(executor, executor->rank);
    const int lane = (int)LOAD(own->disagreeing_lane) - 1;
    if (lane < 0) {
        return false;
    }
    disagreement->is_transfer = lane != GPU_LANE_COLLECTIVE;
    disagreement->count = disagreement->is_transfer ? 2 : executor->rank_count;
    for (int member = 0; member < disagreement->count; member++) {
        disagreement->ranks[member] = member;
        disagreement->signatures[member] = own->signatures[member];
    }
    if (disagreement->is_transfer) {
        const int own_member = lane >= GPU_LANE_RECV;
        disagreement->ranks[own_member] = executor->rank;
        disagreement->ranks[1 - own_member] = peer_of_lane(lane);
    }
    return true;
}

/* A rank that is gone outweighs one that is late, and that outweighs one that has arrived. */
static int weight_of(const struct gpu_wait *wait) {
    return 1 + !wait->has_called + 2 * wait->peer_is_gone;
}

static bool examine(const struct gpu_executor *executor, int lane, int peer,
                    struct gpu_wait *wait) {
    /* Its presence is read first: whatever it did before it went then shows in its count. */
    const enum presence presence =
        atomic_load(&executor->peer_table->entries[peer].liveness.presence);
    const uint32_t meeting = LOAD(signals_of(executor, executor->rank)->meetings[lane]);
    const uint32_t theirs =
        LOAD(signals_of(executor, peer)->meetings[opposite_lane(executor, lane)]);
    if (LOAD(signals_of(executor, executor->rank)->gates[lane].open)) {
        return false;
    }
    const bool has_called = !call_is_before(theirs, meeting);
    const struct signature *latest = &signals_of(executor, executor->rank)->latest[lane];
    struct signature signature = {
        .count = LOAD(latest->count), .call = meeting, .shape = LOAD(latest->shape)};
    const enum kind transfer = lane < GPU_LANE_RECV ? KIND_SEND : KIND_RECV;
    *wait = (struct gpu_wait){
        .kind = lane == GPU_LANE_COLLECTIVE ? signature_kind(&signature) : transfer,
        .signature = signature,
        .peer = peer,
        .has_called = has_called,
        /* A rank leaves only after its work is done, so it has done its part in all it came to. */
        .peer_is_gone = presence > PRESENCE_HERE && !(presence == PRESENCE_LEFT && has_called)};
    return true;
}

bool gpu_find_wait(const struct gpu_executor *executor, struct gpu_wait *wait) {
    int heaviest = 0;
    uint64_t blockers = 0;
    uint64_t progress = 0;
    bool is_settled = LOAD(signals_of(executor, executor->rank)->is_settled);
    for (int peer = 0; peer < executor->rank_count; peer++) {
        const int lanes[] = {GPU_LANE_COLLECTIVE, GPU_LANE_SEND + peer, GPU_LANE_RECV + peer};
        for (size_t i = 0; peer != executor->rank && i < COUNT_OF(lanes); i++) {
            struct gpu_wait candidate;
            progress += LOAD(signals_of(executor, executor->rank)->meetings[lanes[i]]);
            if (!examine(executor, lanes[i], peer, &candidate)) {
                continue;
            }
            blockers |= (uint64_t)!candidate.has_called << peer;
            if (weight_of(&candidate) > heaviest) {
                heaviest = weight_of(&candidate);
                *wait = candidate;
            }
        }
    }
    wait->blockers = blockers;
    wait->progress = progress;
    wait->is_running = is_claimed(executor, false);
    wait->is_settled = is_settled && blockers != 0;
    return heaviest > 0;
}
