#include "monitor/remote/query.h"

#include "peers/remote/mirror.h"

#define WAIT_BEFORE_CALLING (30 * MILLISECOND)
#define HISTORY_QUERY_LASTS (600 * MILLISECOND)

enum {
    MOST_HOPS = 32 /* ends an echo that slow hosts would keep alive */
};

static bool is_in_history_query(const struct query *query, int64_t now) {
    return query->history_query_at != 0 && now - query->history_query_at < HISTORY_QUERY_LASTS;
}

static void send_heartbeat(struct query *query, struct gossip *gossip, bool is_for_all) {
    struct frame frame;
    mirror_describe_own_heartbeat(gossip->peers, &frame);
    frame.heartbeat.serial = ++query->serials[frame.heartbeat.rank];
    frame.heartbeat.is_for_all = is_for_all;
    query->told_call = frame.heartbeat.latest_call;
    query->told_of_wait = frame.heartbeat.is_waiting || (query->told_of_wait && !is_for_all);
    gossip_tell_others(gossip, NULL, &frame);
}

static void answer_and_pass_on(struct query *query, struct gossip *gossip,
                               const struct control *source, struct query_frame call) {
    const int64_t now = clock_now();
    const int64_t period = peers_query_period(gossip->peers);
    if (call.is_history_query ? is_in_history_query(query, now)
                              : now - query->called_at < period / 2) {
        return;
    }
    query->called_at = now;
    if (call.is_history_query) {
        query->history_query_at = now;
    }
    peers_note_query(gossip->peers);
    if (call.hops < MOST_HOPS) {
        struct frame frame;
        frame_start(&frame, FRAME_QUERY);
        frame.query = (struct query_frame){call.is_history_query, call.hops + 1};
        gossip_tell_others(gossip, source, &frame);
    }
    send_heartbeat(query, gossip, true);
}

void query_tell_calls(struct query *query, struct gossip *gossip) {
    if (history_latest(&peers_own_entry(gossip->peers)->history) != query->told_call) {
        send_heartbeat(query, gossip, is_in_history_query(query, clock_now()));
    }
}

bool query_tick(struct query *query, struct gossip *gossip) {
    struct peer *entry = peers_own_entry(gossip->peers);
    struct wait_record record;
    const bool is_waiting = wait_record_read(&entry->wait, &record);
    const bool has_cause = is_waiting || wait_record_read(&entry->stalled_key, &record);
    const int64_t now = clock_now();
    if (atomic_exchange(&entry->wants_history_query, false)) {
        answer_and_pass_on(query, gossip, NULL, (struct query_frame){.is_history_query = true});
    } else if (has_cause && now - record.since > WAIT_BEFORE_CALLING &&
               now - query->called_at > peers_query_period(gossip->peers)) {
        answer_and_pass_on(query, gossip, NULL, (struct query_frame){0});
    } else if (query->told_of_wait && !is_waiting) {
        send_heartbeat(query, gossip, true);
    }
    query_tell_calls(query, gossip);
    return has_cause || query->told_of_wait;
}

bool query_hear(struct query *query, struct control *control, const struct frame *frame) {
    struct gossip *gossip = control->gossip;
    if (frame->kind == FRAME_QUERY) {
        answer_and_pass_on(query, gossip, control, frame->query);
        return true;
    }
    uint32_t *serial = &query->serials[frame->heartbeat.rank];
    if (!call_is_before(*serial, frame->heartbeat.serial)) {
        return true;
    }
    if (!mirror_update(gossip->peers, frame)) {
        return false;
    }
    *serial = frame->heartbeat.serial;
    if (frame->heartbeat.is_for_all) {
        gossip_tell_others(gossip, control, frame);
    }
    return true;
}
