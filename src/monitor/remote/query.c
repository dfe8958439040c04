#include "monitor/remote/query.h"

#include "peers/remote/mirror.h"

#define WAIT_BEFORE_CALLING (30 * MILLISECOND)
#define INQUEST_LASTS (600 * MILLISECOND)

enum {
    MOST_HOPS = 32 /* ends an echo that slow hosts would keep alive */
};

static bool is_in_inquest(const struct roll_call *roll_call, int64_t now) {
    return roll_call->inquest_at != 0 && now - roll_call->inquest_at < INQUEST_LASTS;
}

static void send_pulse(struct roll_call *roll_call, struct gossip *gossip, bool is_for_all) {
    struct frame frame;
    mirror_describe_own_pulse(gossip->roster, &frame);
    frame.pulse.serial = ++roll_call->serials[frame.pulse.rank];
    frame.pulse.is_for_all = is_for_all;
    roll_call->told_call = frame.pulse.latest_call;
    roll_call->told_of_wait = frame.pulse.is_waiting || (roll_call->told_of_wait && !is_for_all);
    gossip_tell_others(gossip, NULL, &frame);
}

static void answer_and_pass_on(struct roll_call *roll_call, struct gossip *gossip,
                               const struct tie *source, struct roll_call_frame call) {
    const int64_t now = clock_now();
    const int64_t period = roster_roll_call_period(gossip->roster);
    if (call.is_inquest ? is_in_inquest(roll_call, now) : now - roll_call->called_at < period / 2) {
        return;
    }
    roll_call->called_at = now;
    if (call.is_inquest) {
        roll_call->inquest_at = now;
    }
    roster_note_roll_call(gossip->roster);
    if (call.hops < MOST_HOPS) {
        struct frame frame;
        frame_start(&frame, FRAME_ROLL_CALL);
        frame.roll_call = (struct roll_call_frame){call.is_inquest, call.hops + 1};
        gossip_tell_others(gossip, source, &frame);
    }
    send_pulse(roll_call, gossip, true);
}

void roll_call_tell_calls(struct roll_call *roll_call, struct gossip *gossip) {
    if (history_latest(&roster_own_card(gossip->roster)->history) != roll_call->told_call) {
        send_pulse(roll_call, gossip, is_in_inquest(roll_call, clock_now()));
    }
}

void roll_call_tick(struct roll_call *roll_call, struct gossip *gossip) {
    struct card *card = roster_own_card(gossip->roster);
    struct notice notice;
    const bool is_waiting = notice_read(&card->wait, &notice);
    const bool has_cause = is_waiting || notice_read(&card->stalled_key, &notice);
    const int64_t now = clock_now();
    if (atomic_exchange(&card->wants_inquest, false)) {
        answer_and_pass_on(roll_call, gossip, NULL, (struct roll_call_frame){.is_inquest = true});
    } else if (has_cause && now - notice.since > WAIT_BEFORE_CALLING &&
               now - roll_call->called_at > roster_roll_call_period(gossip->roster)) {
        answer_and_pass_on(roll_call, gossip, NULL, (struct roll_call_frame){0});
    } else if (roll_call->told_of_wait && !is_waiting) {
        send_pulse(roll_call, gossip, true);
    }
    roll_call_tell_calls(roll_call, gossip);
}

bool roll_call_hear(struct roll_call *roll_call, struct tie *tie, const struct frame *frame) {
    struct gossip *gossip = tie->gossip;
    if (frame->kind == FRAME_ROLL_CALL) {
        answer_and_pass_on(roll_call, gossip, tie, frame->roll_call);
        return true;
    }
    uint32_t *serial = &roll_call->serials[frame->pulse.rank];
    if (!call_is_before(*serial, frame->pulse.serial)) {
        return true;
    }
    if (!mirror_update(gossip->roster, frame)) {
        return false;
    }
    *serial = frame->pulse.serial;
    if (frame->pulse.is_for_all) {
        gossip_tell_others(gossip, tie, frame);
    }
    return true;
}
