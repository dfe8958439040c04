/*
 * A rank sends a heartbeat to its neighbours when it has made new calls, which is enough to find a
 * mismatch. A rank that waits, or looks into a mismatch, sends a query, and then all heartbeats go
 * everywhere. So a healthy job pays for its neighbours alone.
 */
#include "monitor/remote/internal.h"
#include "util/timeouts.h"

enum {
    MOST_HOPS = 32 /* ends an echo that slow hosts would keep alive */
};

static bool is_in_history_query(const struct query *query, int64_t now) {
    return query->history_query_at != 0 && now - query->history_query_at < HISTORY_QUERY_LASTS;
}

static void send_heartbeat(struct query *query, struct gossip *gossip, bool is_for_all) {
    struct frame frame;
    frame_of_own_heartbeat(gossip->peers, &frame);
    frame.heartbeat.serial = ++query->serials[frame.heartbeat.rank];
    frame.heartbeat.is_for_all = is_for_all;
    query->told_call = frame.heartbeat.latest_call;
    query->told_of_wait = frame.heartbeat.is_waiting || (query->told_of_wait && !is_for_all);
    gossip_tell_others(gossip, NULL, &frame);
}

static void answer_and_pass_on(struct query *query, struct gossip *gossip,
                               const struct control *source, struct query_frame asked) {
    const int64_t now = clock_now();
    const int64_t period = peers_query_period(gossip->peers);
    if (asked.is_history_query ? is_in_history_query(query, now)
                               : now - query->queried_at < period / 2) {
        return;
    }
    query->queried_at = now;
    if (asked.is_history_query) {
        query->history_query_at = now;
    }
    peers_record_query(gossip->peers);
    if (asked.hops < MOST_HOPS) {
        struct frame frame;
        frame_start(&frame, FRAME_QUERY);
        frame.query = (struct query_frame){asked.is_history_query, asked.hops + 1};
        gossip_tell_others(gossip, source, &frame);
    }
    send_heartbeat(query, gossip, true);
}

void query_tell_calls(struct overlay *overlay) {
    struct query *query = &overlay->query;
    struct gossip *gossip = &overlay->gossip;
    uint32_t latest;
    own_told_history(gossip->peers, &latest);
    if (latest != query->told_call) {
        send_heartbeat(query, gossip, is_in_history_query(query, clock_now()));
    }
}

bool query_tick(struct overlay *overlay) {
    struct query *query = &overlay->query;
    struct gossip *gossip = &overlay->gossip;
    struct peer *entry = peers_own_entry(gossip->peers);
    const bool is_waiting = wait_record_since(&entry->waits.call) != 0;
    const int64_t since = wait_record_since(is_waiting ? &entry->waits.call : &entry->waits.key);
    const int64_t now = clock_now();
    if (atomic_exchange(&entry->network.wants_history_query, false)) {
        answer_and_pass_on(query, gossip, NULL, (struct query_frame){.is_history_query = true});
    } else if (since != 0 && now - since > QUERY_AFTER_WAITING_FOR &&
               now - query->queried_at > peers_query_period(gossip->peers)) {
        answer_and_pass_on(query, gossip, NULL, (struct query_frame){0});
    } else if (query->told_of_wait && !is_waiting) {
        send_heartbeat(query, gossip, true);
    }
    query_tell_calls(overlay);
    return since != 0 || query->told_of_wait;
}

bool query_hear(struct overlay *overlay, struct control *control, const struct frame *frame) {
    struct query *query = &overlay->query;
    struct gossip *gossip = &overlay->gossip;
    if (frame->kind == FRAME_QUERY) {
        answer_and_pass_on(query, gossip, control, frame->query);
        return true;
    }
    uint32_t *serial = &query->serials[frame->heartbeat.rank];
    if (!call_is_before(*serial, frame->heartbeat.serial)) {
        return true;
    }
    if (!remote_entry_update(gossip->peers, frame)) {
        return false;
    }
    *serial = frame->heartbeat.serial;
    if (frame->heartbeat.is_for_all) {
        gossip_tell_others(gossip, control, frame);
    }
    return true;
}
