#include "peers/remote/remote_entry.h"

#include "util/timeouts.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

enum {
    LOCK_ATTEMPTS = 8
};

/* In this order, since a rank posts its cause before it departs, and departs before it ends. */
struct peer_state peer_state_of(const struct peer *entry) {
    struct peer_state state;
    state.has_ended = atomic_load(&entry->liveness.has_ended);
    state.is_out_of_step = atomic_load(&entry->mailbox.is_out_of_step);
    state.presence = (uint8_t)atomic_load(&entry->liveness.presence);
    state.cause_state = atomic_load(&entry->errors.cause_state);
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

void frame_of_mailbox(const struct peer_table *peers, int rank, struct frame *frame) {
    const struct peer *entry = &peers->entries[rank];
    frame_start(frame, FRAME_MAILBOX);
    struct mailbox_frame *mailbox = &frame->mailbox;
    mailbox->rank = rank;
    mailbox->pid = entry->identity.pid;
    mailbox->pid_scope = entry->identity.pid_scope;
    mailbox->device = entry->identity.device;
    mailbox->host_token = entry->identity.host_token;
    memcpy(mailbox->host, entry->identity.host, sizeof mailbox->host - 1);
    memcpy(mailbox->comm_name, entry->identity.comm_name, sizeof mailbox->comm_name - 1);
    mailbox->post_count = atomic_load(&entry->mailbox.post_count);
    for (unsigned back = 0; back < COUNT_OF(mailbox->posts); back++) {
        memcpy(mailbox->posts[back],
               entry->mailbox.posts[(mailbox->post_count - back) % ALL_GATHERS_KEPT],
               ALL_GATHER_BYTES);
    }
}

void frame_of_state(const struct peer_table *peers, int rank, struct peer_state state,
                    struct frame *frame) {
    const struct peer *entry = &peers->entries[rank];
    frame_start(frame, FRAME_STATE);
    frame->state.rank = rank;
    frame->state.state = state;
    frame->state.bundle_count = atomic_load(&entry->network.bundle_count);
    if (state.presence == PRESENCE_FAILED || state.presence == PRESENCE_UNREACHABLE) {
        frame->state.status = (int32_t)entry->errors.failure.status;
        frame->state.refuses_calls = entry->errors.failure.refuses_calls;
        snprintf(frame->state.failure, sizeof frame->state.failure, "%s",
                 entry->errors.failure.text);
    }
    if (cause_state_stands(state.cause_state)) {
        memcpy(frame->state.cause, entry->errors.cause, sizeof entry->errors.cause - 1);
    }
    if (state.has_ended) {
        snprintf(frame->state.child_failure, sizeof frame->state.child_failure, "%s",
                 entry->errors.child_failure);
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

/* A capture is flagged before its call enters the history, so that call is never told. */
const struct history *own_told_history(const struct peer_table *peers, uint32_t *latest) {
    const struct peer_calls *calls = &peers_own_entry(peers)->calls;
    *latest = history_latest(&calls->collectives);
    if (!atomic_load(&peers->summary->has_captured)) {
        return &calls->collectives;
    }
    *latest = history_latest(&calls->executions);
    return &calls->executions;
}

void frame_of_own_heartbeat(const struct peer_table *peers, struct frame *frame) {
    const struct peer *entry = peers_own_entry(peers);
    frame_start(frame, FRAME_HEARTBEAT);
    struct heartbeat_frame *heartbeat = &frame->heartbeat;
    heartbeat->rank = peers->rank;
    const struct history *history = own_told_history(peers, &heartbeat->latest_call);
    heartbeat->is_of_executions = history == &entry->calls.executions;
    for (uint32_t back = 0; back < COUNT_OF(heartbeat->calls); back++) {
        if (!history_find(history, heartbeat->latest_call - back, &heartbeat->calls[back])) {
            heartbeat->calls[back] = (struct signature){0};
        }
    }
    struct wait_record record;
    heartbeat->is_waiting = wait_record_read(&entry->waits.call, &record);
    if (heartbeat->is_waiting) {
        heartbeat->wait = swap_times_and_ages(record);
    }
    heartbeat->bundle_count = atomic_load(&entry->network.bundle_count);
}

static void update_mailbox(struct peer *entry, const struct mailbox_frame *mailbox) {
    if (atomic_load(&entry->liveness.presence) == PRESENCE_AWAITED) {
        entry->identity.is_remote = true;
        entry->identity.pid = mailbox->pid;
        entry->identity.pid_scope = mailbox->pid_scope;
        entry->identity.device = mailbox->device;
        entry->identity.host_token = mailbox->host_token;
        memcpy(entry->identity.host, mailbox->host, sizeof entry->identity.host);
        memcpy(entry->identity.comm_name, mailbox->comm_name, sizeof entry->identity.comm_name);
        atomic_store(&entry->liveness.heartbeat, clock_now());
        atomic_store(&entry->liveness.presence, PRESENCE_HERE);
    }
    unsigned posted = atomic_load(&entry->mailbox.post_count);
    if (!entry->identity.is_remote || !call_is_before(posted, mailbox->post_count)) {
        return;
    }
    for (unsigned back = 0; back < COUNT_OF(mailbox->posts); back++) {
        const unsigned exchange = mailbox->post_count - back;
        if (call_is_before(posted, exchange)) {
            memcpy(entry->mailbox.posts[exchange % ALL_GATHERS_KEPT], mailbox->posts[back],
                   ALL_GATHER_BYTES);
        }
    }
    while (
        call_is_before(posted, mailbox->post_count) &&
        !atomic_compare_exchange_weak(&entry->mailbox.post_count, &posted, mailbox->post_count)) {
    }
}

/* Before the news that comes with it, so that nobody gives up on a bundle that is on its way. */
static void update_bundle_count(struct peer *entry, uint32_t count) {
    if (call_is_before(atomic_load(&entry->network.bundle_count), count)) {
        atomic_store(&entry->network.bundle_count, count);
    }
}

static void update_state(const struct peer_table *peers, struct peer *entry,
                         const struct state_frame *frame) {
    update_bundle_count(entry, frame->bundle_count);
    if (frame->state.cause_state > atomic_load(&entry->errors.cause_state)) {
        if (cause_state_stands(frame->state.cause_state)) {
            memcpy(entry->errors.cause, frame->cause, sizeof entry->errors.cause);
        }
        atomic_store(&entry->errors.cause_state, frame->state.cause_state);
    }
    if (frame->state.presence > PRESENCE_HERE &&
        atomic_load(&entry->liveness.presence) == PRESENCE_HERE) {
        entry->errors.failure.status =
            frame->status > RONDO_IN_PROGRESS ? frame->status : RONDO_ERROR_PEER;
        entry->errors.failure.refuses_calls = frame->refuses_calls != 0;
        memcpy(entry->errors.failure.text, frame->failure, sizeof entry->errors.failure.text);
        peer_announce(peers, frame->rank, frame->state.presence);
    }
    if (frame->state.is_out_of_step) {
        atomic_store(&entry->mailbox.is_out_of_step, true);
    }
    if (frame->state.has_ended && !atomic_load(&entry->liveness.has_ended)) {
        memcpy(entry->errors.child_failure, frame->child_failure,
               sizeof entry->errors.child_failure);
        atomic_store(&entry->liveness.has_ended, true);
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
    if (!call_is_before(entry->network.heartbeat_serial, heartbeat->serial)) {
        return;
    }
    entry->network.heartbeat_serial = heartbeat->serial;
    update_bundle_count(entry, heartbeat->bundle_count);
    atomic_store(&entry->liveness.heartbeat, clock_now());
    update_history(heartbeat->is_of_executions ? &entry->calls.executions
                                               : &entry->calls.collectives,
                   heartbeat);
    if (heartbeat->is_waiting) {
        const struct wait_record record = swap_times_and_ages(heartbeat->wait);
        wait_record_post(&entry->waits.call, &record);
    } else {
        wait_record_withdraw(&entry->waits.call);
    }
}

static bool writer_is_stopped(const struct peer *entry) {
    const int64_t since = atomic_load(&entry->network.busy_since);
    return since != 0 && clock_now() - since > WRITER_IS_STOPPED_AFTER;
}

static bool lock(struct peer *entry) {
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        const int error = pthread_mutex_trylock(&entry->liveness.life);
        if (error == 0 ||
            (error == EOWNERDEAD && pthread_mutex_consistent(&entry->liveness.life) == 0)) {
            atomic_store(&entry->network.busy_since, 0);
            return true;
        }
        if (writer_is_stopped(entry)) {
            return false;
        }
        sched_yield();
    }
    int64_t never = 0;
    atomic_compare_exchange_strong(&entry->network.busy_since, &never, clock_now());
    return false;
}

static bool is_another_claim(const struct peer_table *peers, const struct mailbox_frame *mailbox) {
    if (mailbox->host_token == peers->entries[mailbox->rank].identity.host_token) {
        return false;
    }
    struct text reason = {0};
    text_add(&reason, "duplicate rank: pid %d on host %s also claims to be ", mailbox->pid,
             mailbox->host);
    peer_name(peers, mailbox->rank, &reason);
    peers_refuse(peers, reason.string);
    return true;
}

static int rank_in(const struct frame *frame) {
    if (frame->kind == FRAME_MAILBOX) {
        return frame->mailbox.rank;
    }
    return frame->kind == FRAME_STATE ? frame->state.rank : frame->heartbeat.rank;
}

bool remote_entry_update(const struct peer_table *peers, const struct frame *frame) {
    struct peer *entry = &peers->entries[rank_in(frame)];
    const bool has_come = atomic_load(&entry->liveness.presence) != PRESENCE_AWAITED;
    if (has_come && frame->kind == FRAME_MAILBOX && is_another_claim(peers, &frame->mailbox)) {
        return true;
    }
    /* This host knows best about its own ranks. */
    if (has_come ? !entry->identity.is_remote : frame->kind != FRAME_MAILBOX) {
        return true;
    }
    const bool is_locked = lock(entry);
    if (!is_locked && !(has_come && writer_is_stopped(entry))) {
        return false;
    }
    if (frame->kind == FRAME_MAILBOX) {
        update_mailbox(entry, &frame->mailbox);
    } else if (frame->kind == FRAME_STATE) {
        update_state(peers, entry, &frame->state);
    } else if (is_locked) {
        if (frame->heartbeat.is_of_executions) {
            peers_set_captured(peers);
        }
        update_heartbeat(entry, &frame->heartbeat);
    } else {
        atomic_store(&entry->liveness.heartbeat, clock_now());
    }
    if (is_locked) {
        pthread_mutex_unlock(&entry->liveness.life);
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
    return remote_entry_update(peers, &frame);
}

bool remote_mark_lost(const struct peer_table *peers, int rank, enum presence presence,
                      const char *reason) {
    return mark_lost(peers, rank, presence, false, reason);
}

bool remote_mark_call_failed(const struct peer_table *peers, int rank, bool was_refused,
                             const char *reason) {
    return mark_lost(peers, rank, PRESENCE_UNREACHABLE, was_refused, reason);
}

bool remote_mark_host_unreachable(const struct peer_table *peers, int rank, const char *reason) {
    bool are_marked = true;
    for (int other = 0; other < peers->rank_count; other++) {
        if (peer_is_remote(peers, other) &&
            peers->entries[other].identity.host_token == peers->entries[rank].identity.host_token) {
            are_marked &= remote_mark_lost(peers, other, PRESENCE_UNREACHABLE, reason);
        }
    }
    return are_marked;
}

/* `seen_at` is stored last and loaded first. What racing ranks store here is all true. */
void remote_mark_stalled(const struct peer_table *peers, int rank) {
    struct peer *entry = &peers->entries[rank];
    const int64_t now = clock_now();
    if (!remote_is_stalled(peers, rank)) {
        atomic_store(&entry->network.link_stall.since, now);
    }
    atomic_store(&entry->network.link_stall.local_rank, peers->rank);
    atomic_store(&entry->network.link_stall.seen_at, now);
}

bool remote_is_stalled(const struct peer_table *peers, int rank) {
    return remote_stalled_since(peers, rank, STALL_IS_CURRENT) != 0;
}

int64_t remote_stalled_since(const struct peer_table *peers, int rank, int64_t age) {
    const struct peer *entry = &peers->entries[rank];
    const int64_t seen_at = atomic_load(&entry->network.link_stall.seen_at);
    return seen_at > 0 && clock_now() - seen_at <= age
               ? atomic_load(&entry->network.link_stall.since)
               : 0;
}
