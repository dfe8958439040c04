/*
 * Reports the long waits of one-sided calls. The counts lie where the CPU sees them and only grow,
 * so a count that is short of what a kernel has wanted proves that the kernel still waits.
 */
#include "exec/gpu/one_sided/one_sided.h"
#include "exec/gpu/state.h"
#include "exec/one_sided/put_links.h"
#include "monitor/stall.h"

static uint32_t read_alert(const struct gpu_executor *executor) {
    return LOAD(own_signals(executor)->alerts.one_sided_wait);
}

/* A call that waits for a sibling counts only once the stream has nothing older to wait for. */
bool gpu_one_sided_is_waiting(const struct gpu_executor *executor) {
    const struct gpu_one_sided *own = atomic_load(&executor->one_sided);
    return own && (read_alert(executor) != 0 || (atomic_load(&own->awaited_sibling) != 0 &&
                                                 !gpu_executor_holds_streams(executor)));
}

static void blame(struct wait_record *record, int peer) {
    record->blocker = record->suspect = peer;
    rank_set_add(&record->blockers, peer);
}

/* Gives a number that changes when signals come. */
static uint64_t survey_signals(const struct one_sided *own, struct wait_record *record) {
    uint64_t progress = 0;
    for (int peer = own->peers->rank_count - 1; peer >= 0; peer--) {
        const struct signal_counts *counts = one_sided_counts(own, own->peers->rank, peer);
        const uint64_t wanted = LOAD(counts->wanted);
        const unsigned signal = wanted % RONDO_SIGNAL_COUNT;
        const bool has_heard_all = wanted != 0 && one_sided_has_heard_all(own, peer);
        const uint64_t arrived = LOAD(counts->arrived[signal]);
        if (arrived >= wanted >> WANTED_SIGNAL_BITS) {
            continue;
        }
        blame(record, peer);
        one_sided_name_wait(signal, (wanted >> WANTED_SIGNAL_BITS) - arrived, record->call);
        if (has_heard_all) {
            one_sided_fail_wait(own, peer, record->call);
        }
        progress = hash_bytes(progress + wanted + (uint64_t)peer, &arrived, sizeof arrived);
    }
    return progress;
}

/* The thread itself fails a put over a link. */
static uint64_t survey_put(const struct executor *executor, int peer, struct wait_record *record) {
    const struct gpu_one_sided *own = atomic_load(&executor->gpu->one_sided);
    blame(record, peer);
    one_sided_name_put(1, record->call);
    if (!windows_map_rank(&executor->windows, peer)) {
        return ~LOAD(own->staging.outgoing->emptied);
    }
    if (peer_is_gone(executor->peers, peer)) {
        one_sided_lose_put(own->shared, peer, 1);
    }
    return UINT64_MAX;
}

/*
 * A signal may lie unread in a link. So a wait is settled only if the thread has looked in vain
 * since the last time that this ran.
 */
void gpu_one_sided_watch(struct executor *executor, double timeout) {
    struct gpu_executor *gpu = executor->gpu;
    const struct one_sided *shared = &executor->one_sided;
    struct put_links *links = atomic_load(&shared->links);
    const bool are_links_read =
        !links || atomic_load(&links->answered_probe) == atomic_load(&links->probe);
    const uint32_t alert = read_alert(gpu);
    const int sibling = atomic_load(&atomic_load(&gpu->one_sided)->awaited_sibling) - 1;
    struct wait_record record = {0};
    uint64_t progress = 0;
    if (alert == GPU_AWAITS_SIGNALS) {
        progress = survey_signals(shared, &record);
        record.is_settled = are_links_read;
    } else if (alert >= GPU_PUT_WAITS) {
        progress = survey_put(executor, (int)(alert - GPU_PUT_WAITS), &record);
    } else if (sibling >= 0) {
        blame(&record, sibling);
        snprintf(record.call, sizeof record.call, "wait_signal");
        progress = UINT64_MAX - 1;
    }
    if (progress == 0 || progress != gpu->watch.progress) {
        stall_reset(executor->stall);
    }
    gpu->watch.progress = progress;
    if (progress != 0 && health_is_ok(executor->health)) {
        stall_update(executor->stall, &record, timeout);
    }
    if (links) {
        atomic_fetch_add(&links->probe, 1);
        doorbell_wake(put_doorbell(shared, executor->rank));
    }
}
