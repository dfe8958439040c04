#include "peers/remote/mirror.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#define WRITER_IS_STOPPED_AFTER (20 * MILLISECOND)
/* A stall that goes on is recorded again within this time. */
#define STALL_IS_CURRENT (1200 * MILLISECOND)

enum {
    LOCK_ATTEMPTS = 8
};

/* In this order, since a rank posts its cause before it departs, and departs before it ends. */
struct peer_state peer_state_of(const struct peer *entry) {
    struct peer_state state;
    state.has_ended = atomic_load(&entry->has_ended);
    state.is_out_of_step = atomic_load(&entry->is_out_of_step);
    state.presence = (uint8_t)atomic_load(&entry->presence);
    state.cause_state = atomic_load(&entry->cause_state);
    return state;
}

bool state_has_news(struct peer_state state, struct peer_state known) {
    return (state.presence > PRESENCE_HERE && known.presence <= PRESENCE_HERE) ||
           (state.has_ended && !known.has_ended) ||
           (state.is_out_of_step && !known.is_out_of_step) || state.cause_state > known.cause_state;
}

struct peer_state state_merged(struct peer_state one, struct peer_state other) {
    const struct peer_state merged = {
        .presence = one.presence > PRESENCE_HERE ? one.presence : other.presence,
        .has_ended = one.has_ended || other.has_ended,
        .is_out_of_step = one.is_out_of_step || other.is_out_of_step,
        .cause_state = (uint32_t)max_size(one.cause_state, other.cause_state)};
    return merged;
}

void mirror_describe_notes(const struct peer_table *peers, int rank, struct frame *frame) {
    const struct peer *entry = &peers->entries[rank];
    frame_start(frame, FRAME_NOTES);
    struct notes_frame *notes = &frame->notes;
    notes->rank = rank;
    notes->pid = entry->pid;
    notes->pid_scope = entry->pid_scope;
    notes->device = entry->comm.device;
    notes->host_token = entry->host_token;
    memcpy(notes->host, entry->host, sizeof notes->host - 1);
    memcpy(notes->comm_name, entry->comm.name, sizeof notes->comm_name - 1);
    notes->notes_posted = atomic_load(&entry->notes_posted);
    for (unsigned back = 0; back < COUNT_OF(notes->notes); back++) {
        memcpy(notes->notes[back], entry->notes[(notes->notes_posted - back) % NOTES_KEPT],
               NOTE_BYTES);
    }
}

void mirror_describe_state(const struct peer_table *peers, int rank, struct peer_state state,
                           struct frame *frame) {
    const struct peer *entry = &peers->entries[rank];
    frame_start(frame, FRAME_STATE);
    frame->state.rank = rank;
    frame->state.state = state;
    if (state.presence == PRESENCE_FAILED || state.presence == PRESENCE_UNREACHABLE) {
        frame->state.status = (int32_t)entry->failure.status;
        frame->state.refuses_calls = entry->failure.refuses_calls;
        snprintf(frame->state.failure, sizeof frame->state.failure, "%s", entry->failure.text);
    }
    if (cause_state_stands(state.cause_state)) {
        memcpy(frame->state.cause, entry->cause, sizeof entry->cause - 1);
    }
    if (state.has_ended) {
        snprintf(frame->state.child_failure, sizeof frame->state.child_failure, "%s",
                 entry->child_failure);
    }
}

/* Hosts' clocks differ, so times travel as ages. */
static struct wait_record swap_times_and_ages(struct wait_record record) {
    const int64_t now = clock_now();
    record.since = now - record.since;
    record.settled_since = now - record.settled_since;
    record.looked_at = now - record.looked_at;
    return record;
}

void mirror_describe_own_heartbeat(const struct peer_table *peers, struct frame *frame) {
    const struct peer *entry = peers_own_entry(peers);
    frame_start(frame, FRAME_HEARTBEAT);
    struct heartbeat_frame *heartbeat = &frame->heartbeat;
    heartbeat->rank = peers->rank;
    heartbeat->latest_call = history_latest(&entry->history);
    for (uint32_t back = 0; back < COUNT_OF(heartbeat->calls); back++) {
        if (!history_find(&entry->history, heartbeat->latest_call - back,
                          &heartbeat->calls[back])) {
            heartbeat->calls[back] = (struct signature){0};
        }
    }
    struct wait_record record;
    heartbeat->is_waiting = wait_record_read(&entry->wait, &record);
    if (heartbeat->is_waiting) {
        heartbeat->wait = swap_times_and_ages(record);
    }
}

static void update_mailbox(struct peer *entry, const struct notes_frame *notes) {
    if (atomic_load(&entry->presence) == PRESENCE_AWAITED) {
        entry->is_mirror = true;
        entry->pid = notes->pid;
        entry->pid_scope = notes->pid_scope;
        entry->comm.device = notes->device;
        entry->host_token = notes->host_token;
        memcpy(entry->host, notes->host, sizeof entry->host);
        memcpy(entry->comm.name, notes->comm_name, sizeof entry->comm.name);
        atomic_store(&entry->heartbeat, clock_now());
        atomic_store(&entry->presence, PRESENCE_HERE);
    }
    unsigned posted = atomic_load(&entry->notes_posted);
    if (!entry->is_mirror || !call_is_before(posted, notes->notes_posted)) {
        return;
    }
    for (unsigned back = 0; back < COUNT_OF(notes->notes); back++) {
        const unsigned exchange = notes->notes_posted - back;
        if (call_is_before(posted, exchange)) {
            memcpy(entry->notes[exchange % NOTES_KEPT], notes->notes[back], NOTE_BYTES);
        }
    }
    while (call_is_before(posted, notes->notes_posted) &&
           !atomic_compare_exchange_weak(&entry->notes_posted, &posted, notes->notes_posted)) {
    }
}

static void update_state(const struct peer_table *peers, struct peer *entry,
                         const struct state_frame *frame) {
    if (frame->state.cause_state > atomic_load(&entry->cause_state)) {
        if (cause_state_stands(frame->state.cause_state)) {
            memcpy(entry->cause, frame->cause, sizeof entry->cause);
        }
        atomic_store(&entry->cause_state, frame->state.cause_state);
    }
    if (frame->state.presence > PRESENCE_HERE && atomic_load(&entry->presence) == PRESENCE_HERE) {
        entry->failure.status =
            frame->status > RONDO_IN_PROGRESS ? frame->status : RONDO_ERROR_PEER;
        entry->failure.refuses_calls = frame->refuses_calls != 0;
        memcpy(entry->failure.text, frame->failure, sizeof entry->failure.text);
        peer_announce(peers, frame->rank, frame->state.presence);
    }
    if (frame->state.is_out_of_step) {
        atomic_store(&entry->is_out_of_step, true);
    }
    if (frame->state.has_ended && !atomic_load(&entry->has_ended)) {
        memcpy(entry->child_failure, frame->child_failure, sizeof entry->child_failure);
        atomic_store(&entry->has_ended, true);
    }
}

static void update_history(struct history *history, const struct heartbeat_frame *heartbeat) {
    uint32_t missed = heartbeat->latest_call - history_latest(history);
    if (missed > COUNT_OF(heartbeat->calls)) {
        missed = COUNT_OF(heartbeat->calls);
        history_skip_to(history, heartbeat->latest_call - missed);
    }
    while (missed-- > 0) {
        history_add(history, heartbeat->latest_call - missed, &heartbeat->calls[missed]);
    }
}

static void update_heartbeat(struct peer *entry, const struct heartbeat_frame *heartbeat) {
    if (!call_is_before(entry->heartbeat_serial, heartbeat->serial)) {
        return;
    }
    entry->heartbeat_serial = heartbeat->serial;
    atomic_store(&entry->heartbeat, clock_now());
    update_history(&entry->history, heartbeat);
    if (heartbeat->is_waiting) {
        const struct wait_record record = swap_times_and_ages(heartbeat->wait);
        wait_record_post(&entry->wait, &record);
    } else {
        wait_record_withdraw(&entry->wait);
    }
}

static bool writer_is_stopped(const struct peer *entry) {
    const int64_t since = atomic_load(&entry->busy_since);
    return since != 0 && clock_now() - since > WRITER_IS_STOPPED_AFTER;
}

static bool lock(struct peer *entry) {
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        const int error = pthread_mutex_trylock(&entry->life);
        if (error == 0 || (error == EOWNERDEAD && pthread_mutex_consistent(&entry->life) == 0)) {
            atomic_store(&entry->busy_since, 0);
            return true;
        }
        if (writer_is_stopped(entry)) {
            return false;
        }
        sched_yield();
    }
    int64_t never = 0;
    atomic_compare_exchange_strong(&entry->busy_since, &never, clock_now());
    return false;
}

static bool is_another_claim(const struct peer_table *peers, const struct notes_frame *notes) {
    if (notes->host_token == peers->entries[notes->rank].host_token) {
        return false;
    }
    struct text reason = {0};
    text_add(&reason, "duplicate rank: pid %d on host %s also claims to be ", notes->pid,
             notes->host);
    peer_name(peers, notes->rank, &reason);
    peers_refuse(peers, reason.string);
    return true;
}

static int rank_in(const struct frame *frame) {
    if (frame->kind == FRAME_NOTES) {
        return frame->notes.rank;
    }
    return frame->kind == FRAME_STATE ? frame->state.rank : frame->heartbeat.rank;
}

bool mirror_update(const struct peer_table *peers, const struct frame *frame) {
    struct peer *entry = &peers->entries[rank_in(frame)];
    const bool has_come = atomic_load(&entry->presence) != PRESENCE_AWAITED;
    if (has_come && frame->kind == FRAME_NOTES && is_another_claim(peers, &frame->notes)) {
        return true;
    }
    /* This host knows best about its own ranks. */
    if (has_come ? !entry->is_mirror : frame->kind != FRAME_NOTES) {
        return true;
    }
    const bool is_locked = lock(entry);
    if (!is_locked && !(has_come && writer_is_stopped(entry))) {
        return false;
    }
    if (frame->kind == FRAME_NOTES) {
        update_mailbox(entry, &frame->notes);
    } else if (frame->kind == FRAME_STATE) {
        update_state(peers, entry, &frame->state);
    } else if (is_locked) {
        update_heartbeat(entry, &frame->heartbeat);
    } else {
        atomic_store(&entry->heartbeat, clock_now());
    }
    if (is_locked) {
        pthread_mutex_unlock(&entry->life);
    }
    if (frame->kind == FRAME_HEARTBEAT) {
        atomic_fetch_add(&peers->summary->remote_calls, 1);
        peers_wake_monitor(peers);
    } else {
        peers_count_change(peers);
    }
    return true;
}

static bool mark_lost(const struct peer_table *peers, int rank, enum presence presence,
                      bool refuses_calls, const char *reason) {
    struct frame frame;
    frame_start(&frame, FRAME_STATE);
    frame.state.rank = rank;
    frame.state.state = (struct peer_state){.presence = (uint8_t)presence, .has_ended = true};
    frame.state.refuses_calls = refuses_calls;
    snprintf(frame.state.failure, sizeof frame.state.failure, "%s", reason);
    return mirror_update(peers, &frame);
}

bool mirror_mark_lost(const struct peer_table *peers, int rank, enum presence presence,
                      const char *reason) {
    return mark_lost(peers, rank, presence, false, reason);
}

bool mirror_mark_call_failed(const struct peer_table *peers, int rank, bool was_refused,
                             const char *reason) {
    return mark_lost(peers, rank, PRESENCE_UNREACHABLE, was_refused, reason);
}

bool mirror_mark_host_unreachable(const struct peer_table *peers, int rank, const char *reason) {
    bool are_marked = true;
    for (int other = 0; other < peers->rank_count; other++) {
        if (peer_is_remote(peers, other) &&
            peers->entries[other].host_token == peers->entries[rank].host_token) {
            are_marked &= mirror_mark_lost(peers, other, PRESENCE_UNREACHABLE, reason);
        }
    }
    return are_marked;
}

/* `seen_at` is stored last and loaded first. What racing ranks store here is all true. */
void mirror_note_stall(const struct peer_table *peers, int rank) {
    struct peer *entry = &peers->entries[rank];
    const int64_t now = clock_now();
    if (!mirror_is_stalled(peers, rank)) {
        atomic_store(&entry->link_stall.since, now);
    }
    atomic_store(&entry->link_stall.local_rank, peers->rank);
    atomic_store(&entry->link_stall.seen_at, now);
}

bool mirror_is_stalled(const struct peer_table *peers, int rank) {
    return mirror_stalled_since(peers, rank, STALL_IS_CURRENT) != 0;
}

int64_t mirror_stalled_since(const struct peer_table *peers, int rank, int64_t age) {
    const struct peer *entry = &peers->entries[rank];
    const int64_t seen_at = atomic_load(&entry->link_stall.seen_at);
    return seen_at > 0 && clock_now() - seen_at <= age ? atomic_load(&entry->link_stall.since) : 0;
}
