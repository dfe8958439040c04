#include "peers/remote/mirror.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#define WRITER_IS_STOPPED_AFTER (20 * MILLISECOND)
/* A stall that goes on is noted again within this time. */
#define STALL_IS_CURRENT (1200 * MILLISECOND)

enum {
    LOCK_ATTEMPTS = 8
};

/* In this order, since a rank posts its cause before it departs, and departs before it ends. */
struct fate fate_of(const struct card *card) {
    struct fate fate;
    fate.has_ended = atomic_load(&card->has_ended);
    fate.is_out_of_step = atomic_load(&card->is_out_of_step);
    fate.presence = (uint8_t)atomic_load(&card->presence);
    fate.cause_state = atomic_load(&card->cause_state);
    return fate;
}

bool fate_has_news(struct fate fate, struct fate known) {
    return (fate.presence > PRESENCE_HERE && known.presence <= PRESENCE_HERE) ||
           (fate.has_ended && !known.has_ended) || (fate.is_out_of_step && !known.is_out_of_step) ||
           fate.cause_state > known.cause_state;
}

struct fate fate_merged(struct fate one, struct fate other) {
    const struct fate merged = {
        .presence = one.presence > PRESENCE_HERE ? one.presence : other.presence,
        .has_ended = one.has_ended || other.has_ended,
        .is_out_of_step = one.is_out_of_step || other.is_out_of_step,
        .cause_state = (uint32_t)max_size(one.cause_state, other.cause_state)};
    return merged;
}

void mirror_describe_notes(const struct roster *roster, int rank, struct frame *frame) {
    const struct card *card = &roster->cards[rank];
    frame_start(frame, FRAME_NOTES);
    struct notes_frame *notes = &frame->notes;
    notes->rank = rank;
    notes->pid = card->pid;
    notes->pid_scope = card->pid_scope;
    notes->device = card->comm.device;
    notes->host_token = card->host_token;
    memcpy(notes->host, card->host, sizeof notes->host - 1);
    memcpy(notes->comm_name, card->comm.name, sizeof notes->comm_name - 1);
    notes->notes_posted = atomic_load(&card->notes_posted);
    for (unsigned back = 0; back < COUNT_OF(notes->notes); back++) {
        memcpy(notes->notes[back], card->notes[(notes->notes_posted - back) % NOTES_KEPT],
               NOTE_BYTES);
    }
}

void mirror_describe_fate(const struct roster *roster, int rank, struct fate fate,
                          struct frame *frame) {
    const struct card *card = &roster->cards[rank];
    frame_start(frame, FRAME_FATE);
    frame->fate.rank = rank;
    frame->fate.fate = fate;
    if (fate.presence == PRESENCE_FAILED || fate.presence == PRESENCE_UNREACHABLE) {
        frame->fate.status = (int32_t)card->failure.status;
        frame->fate.refuses_calls = card->failure.refuses_calls;
        snprintf(frame->fate.failure, sizeof frame->fate.failure, "%s", card->failure.text);
    }
    if (cause_state_stands(fate.cause_state)) {
        memcpy(frame->fate.cause, card->cause, sizeof card->cause - 1);
    }
    if (fate.has_ended) {
        snprintf(frame->fate.child_failure, sizeof frame->fate.child_failure, "%s",
                 card->child_failure);
    }
}

void mirror_describe_own_pulse(const struct roster *roster, struct frame *frame) {
    const struct card *card = roster_own_card(roster);
    frame_start(frame, FRAME_PULSE);
    struct pulse_frame *pulse = &frame->pulse;
    pulse->rank = roster->rank;
    pulse->latest_call = history_latest(&card->history);
    for (uint32_t back = 0; back < COUNT_OF(pulse->calls); back++) {
        if (!history_find(&card->history, pulse->latest_call - back, &pulse->calls[back])) {
            pulse->calls[back] = (struct signature){0};
        }
    }
    struct notice notice;
    if (!notice_read(&card->wait, &notice)) {
        return;
    }
    const int64_t now = clock_now();
    pulse->is_waiting = true;
    pulse->suspect_has_called = notice.suspect_has_called;
    pulse->is_settled = notice.is_settled;
    pulse->since = now - notice.since;
    pulse->settled_since = now - notice.settled_since;
    pulse->looked_at = now - notice.looked_at;
    pulse->blocker = notice.blocker;
    pulse->suspect = notice.suspect;
    pulse->blockers = notice.blockers;
    pulse->epoch = notice.epoch;
    pulse->epochs_seen = notice.epochs_seen;
    pulse->links = notice.links;
    snprintf(pulse->call, sizeof pulse->call, "%s", notice.call);
}

static void update_notes(struct card *card, const struct notes_frame *notes) {
    if (atomic_load(&card->presence) == PRESENCE_AWAITED) {
        card->is_mirror = true;
        card->pid = notes->pid;
        card->pid_scope = notes->pid_scope;
        card->comm.device = notes->device;
        card->host_token = notes->host_token;
        memcpy(card->host, notes->host, sizeof card->host);
        memcpy(card->comm.name, notes->comm_name, sizeof card->comm.name);
        atomic_store(&card->heartbeat, clock_now());
        atomic_store(&card->presence, PRESENCE_HERE);
    }
    unsigned posted = atomic_load(&card->notes_posted);
    if (!card->is_mirror || !call_is_before(posted, notes->notes_posted)) {
        return;
    }
    for (unsigned back = 0; back < COUNT_OF(notes->notes); back++) {
        const unsigned exchange = notes->notes_posted - back;
        if (call_is_before(posted, exchange)) {
            memcpy(card->notes[exchange % NOTES_KEPT], notes->notes[back], NOTE_BYTES);
        }
    }
    while (call_is_before(posted, notes->notes_posted) &&
           !atomic_compare_exchange_weak(&card->notes_posted, &posted, notes->notes_posted)) {
    }
}

static void update_fate(const struct roster *roster, struct card *card,
                        const struct fate_frame *frame) {
    if (frame->fate.cause_state > atomic_load(&card->cause_state)) {
        if (cause_state_stands(frame->fate.cause_state)) {
            memcpy(card->cause, frame->cause, sizeof card->cause);
        }
        atomic_store(&card->cause_state, frame->fate.cause_state);
    }
    if (frame->fate.presence > PRESENCE_HERE && atomic_load(&card->presence) == PRESENCE_HERE) {
        card->failure.status = frame->status > RONDO_IN_PROGRESS ? frame->status : RONDO_ERROR_PEER;
        card->failure.refuses_calls = frame->refuses_calls != 0;
        memcpy(card->failure.text, frame->failure, sizeof card->failure.text);
        roster_announce(roster, frame->rank, frame->fate.presence);
    }
    if (frame->fate.is_out_of_step) {
        atomic_store(&card->is_out_of_step, true);
    }
    if (frame->fate.has_ended && !atomic_load(&card->has_ended)) {
        memcpy(card->child_failure, frame->child_failure, sizeof card->child_failure);
        atomic_store(&card->has_ended, true);
    }
}

static void update_history(struct history *history, const struct pulse_frame *pulse) {
    uint32_t missed = pulse->latest_call - history_latest(history);
    if (missed > COUNT_OF(pulse->calls)) {
        missed = COUNT_OF(pulse->calls);
        history_skip_to(history, pulse->latest_call - missed);
    }
    while (missed-- > 0) {
        history_add(history, pulse->latest_call - missed, &pulse->calls[missed]);
    }
}

static void update_pulse(struct card *card, const struct pulse_frame *pulse) {
    if (!call_is_before(card->pulse_serial, pulse->serial)) {
        return;
    }
    card->pulse_serial = pulse->serial;
    const int64_t now = clock_now();
    atomic_store(&card->heartbeat, now);
    update_history(&card->history, pulse);
    if (!pulse->is_waiting) {
        notice_withdraw(&card->wait);
        return;
    }
    struct notice notice = {.since = now - pulse->since,
                            .settled_since = now - pulse->settled_since,
                            .looked_at = now - pulse->looked_at,
                            .blocker = pulse->blocker,
                            .suspect = pulse->suspect,
                            .suspect_has_called = pulse->suspect_has_called,
                            .is_settled = pulse->is_settled,
                            .blockers = pulse->blockers,
                            .epoch = pulse->epoch,
                            .epochs_seen = pulse->epochs_seen,
                            .links = pulse->links};
    memcpy(notice.call, pulse->call, sizeof notice.call);
    notice_post(&card->wait, &notice);
}

static bool writer_is_stopped(const struct card *card) {
    const int64_t since = atomic_load(&card->busy_since);
    return since != 0 && clock_now() - since > WRITER_IS_STOPPED_AFTER;
}

static bool lock(struct card *card) {
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        const int error = pthread_mutex_trylock(&card->life);
        if (error == 0 || (error == EOWNERDEAD && pthread_mutex_consistent(&card->life) == 0)) {
            atomic_store(&card->busy_since, 0);
            return true;
        }
        if (writer_is_stopped(card)) {
            return false;
        }
        sched_yield();
    }
    int64_t never = 0;
    atomic_compare_exchange_strong(&card->busy_since, &never, clock_now());
    return false;
}

static bool is_another_claim(const struct roster *roster, const struct notes_frame *notes) {
    if (notes->host_token == roster->cards[notes->rank].host_token) {
        return false;
    }
    struct text reason = {0};
    text_add(&reason, "duplicate rank: pid %d on host %s also claims to be ", notes->pid,
             notes->host);
    roster_name(roster, notes->rank, &reason);
    roster_refuse(roster, reason.string);
    return true;
}

static int rank_in(const struct frame *frame) {
    if (frame->kind == FRAME_NOTES) {
        return frame->notes.rank;
    }
    return frame->kind == FRAME_FATE ? frame->fate.rank : frame->pulse.rank;
}

bool mirror_update(const struct roster *roster, const struct frame *frame) {
    struct card *card = &roster->cards[rank_in(frame)];
    const bool has_come = atomic_load(&card->presence) != PRESENCE_AWAITED;
    if (has_come && frame->kind == FRAME_NOTES && is_another_claim(roster, &frame->notes)) {
        return true;
    }
    /* This host knows best about its own ranks. */
    if (has_come ? !card->is_mirror : frame->kind != FRAME_NOTES) {
        return true;
    }
    const bool is_locked = lock(card);
    if (!is_locked && !(has_come && writer_is_stopped(card))) {
        return false;
    }
    if (frame->kind == FRAME_NOTES) {
        update_notes(card, &frame->notes);
    } else if (frame->kind == FRAME_FATE) {
        update_fate(roster, card, &frame->fate);
    } else if (is_locked) {
        update_pulse(card, &frame->pulse);
    } else {
        atomic_store(&card->heartbeat, clock_now());
    }
    if (is_locked) {
        pthread_mutex_unlock(&card->life);
    }
    return true;
}

static bool mark_lost(const struct roster *roster, int rank, enum presence presence,
                      bool refuses_calls, const char *reason) {
    struct frame frame;
    frame_start(&frame, FRAME_FATE);
    frame.fate.rank = rank;
    frame.fate.fate = (struct fate){.presence = (uint8_t)presence, .has_ended = true};
    frame.fate.refuses_calls = refuses_calls;
    snprintf(frame.fate.failure, sizeof frame.fate.failure, "%s", reason);
    return mirror_update(roster, &frame);
}

bool mirror_mark_lost(const struct roster *roster, int rank, enum presence presence,
                      const char *reason) {
    return mark_lost(roster, rank, presence, false, reason);
}

bool mirror_mark_call_failed(const struct roster *roster, int rank, bool was_refused,
                             const char *reason) {
    return mark_lost(roster, rank, PRESENCE_UNREACHABLE, was_refused, reason);
}

bool mirror_mark_host_unreachable(const struct roster *roster, int rank, const char *reason) {
    bool are_marked = true;
    for (int other = 0; other < roster->rank_count; other++) {
        if (roster_is_remote(roster, other) &&
            roster->cards[other].host_token == roster->cards[rank].host_token) {
            are_marked &= mirror_mark_lost(roster, other, PRESENCE_UNREACHABLE, reason);
        }
    }
    return are_marked;
}

/* `seen_at` is stored last and loaded first. Ranks that race here store things that are all true.
 */
void mirror_note_stall(const struct roster *roster, int rank) {
    struct card *card = &roster->cards[rank];
    const int64_t now = clock_now();
    if (!mirror_is_stalled(roster, rank)) {
        atomic_store(&card->link_stall.since, now);
    }
    atomic_store(&card->link_stall.local_rank, roster->rank);
    atomic_store(&card->link_stall.seen_at, now);
}

bool mirror_is_stalled(const struct roster *roster, int rank) {
    return mirror_stalled_since(roster, rank, STALL_IS_CURRENT) != 0;
}

int64_t mirror_stalled_since(const struct roster *roster, int rank, int64_t age) {
    const struct card *card = &roster->cards[rank];
    const int64_t seen_at = atomic_load(&card->link_stall.seen_at);
    return seen_at > 0 && clock_now() - seen_at <= age ? atomic_load(&card->link_stall.since) : 0;
}
