#include "bootstrap/all_gather.h"

#include <string.h>

static bool has_posted(const struct peer_table *peers, int rank, unsigned exchange) {
    return !call_is_before(atomic_load(&peers->entries[rank].notes_posted), exchange);
}

static bool all_have_posted(const struct peer_table *peers, unsigned exchange) {
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (!has_posted(peers, rank, exchange)) {
            return false;
        }
    }
    return true;
}

unsigned all_gather_count(const struct peer_table *peers) {
    return atomic_load(&peers_own_entry(peers)->notes_posted);
}

/* Gives what is known of why they are missing, or NULL. */
static const char *find_missing(const struct peer_table *peers, unsigned exchange,
                                struct rank_set *missing) {
    /* Those who are here may be waiting too, so they count only if nobody is absent. */
    const bool some_are_absent = peers_count_awaited(peers) > 0;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (some_are_absent ? atomic_load(&peers->entries[rank].presence) == PRESENCE_AWAITED
                            : rank != peers->rank && !has_posted(peers, rank, exchange)) {
            rank_set_add(missing, rank);
        }
    }
    return some_are_absent ? peers_read_hint(peers) : NULL;
}

void all_gather_describe_loss(const struct peer_table *peers, bool was_cut, struct text *text) {
    text_add(text, " %s during start-up",
             was_cut ? "was cut off from this host" : "died or exited");
    if (peers_count_awaited(peers) > 0) {
        struct rank_set missing = {0};
        const char *hint = find_missing(peers, all_gather_count(peers), &missing);
        text_add(text, ", before the arrival of ");
        peers_name_set(peers, &missing, text);
        if (hint) {
            text_add(text, " (%s)", hint);
        }
    }
}

static bool is_out(const struct peer_table *peers, const struct deadline *deadline, int rank) {
    const struct peer *entry = &peers->entries[rank];
    return deadline->waits_for_failed_ranks
               ? atomic_load(&entry->has_ended) || atomic_load(&entry->is_out_of_step)
               : peer_is_gone(peers, rank);
}

static rondo_status check_time(const struct peer_table *peers, struct deadline *deadline,
                               unsigned exchange) {
    if (!deadline_is_due(deadline)) {
        return RONDO_OK;
    }
    struct rank_set missing = {0};
    const char *hint = find_missing(peers, exchange, &missing);
    return deadline->report(deadline, peers, &missing, hint);
}

static rondo_status check(const struct peer_table *peers, struct deadline *deadline,
                          unsigned exchange) {
    RETURN_IF_FAILED(deadline_error(deadline));
    const char *refusal = peers_refusal(peers);
    if (refusal) {
        return fail(RONDO_ERROR_MISMATCH, "%s", refusal);
    }
    for (int rank = 0; rank < peers->rank_count; rank++) {
        /* In this order: a rank may go in good faith as soon as all have posted. */
        if (is_out(peers, deadline, rank) && !all_have_posted(peers, exchange)) {
            struct text text = {0};
            const rondo_status status = peer_explain_absence(peers, rank, &text);
            return fail(status, "%s", text.string);
        }
    }
    return check_time(peers, deadline, exchange);
}

rondo_status all_gather_check_next(const struct peer_table *peers, struct deadline *deadline) {
    return check(peers, deadline, all_gather_count(peers) + 1);
}

static rondo_status await(const struct peer_table *peers, struct deadline *deadline,
                          unsigned exchange, bool (*is_over)(const void *context),
                          const void *context) {
    struct doorbell *doorbell = &peers_own_entry(peers)->caller_doorbell;
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        doorbell_arm(doorbell);
        if (is_over(context)) {
            break;
        }
        status = check(peers, deadline, exchange);
        if (status == RONDO_OK) {
            doorbell_sleep(doorbell, DEADLINE_TICK);
        }
    }
    doorbell_disarm(doorbell);
    return status;
}

rondo_status all_gather_await(const struct peer_table *peers, struct deadline *deadline,
                              bool (*is_over)(const void *context), const void *context) {
    return await(peers, deadline, all_gather_count(peers) + 1, is_over, context);
}

rondo_status all_gather_await_rank(const struct peer_table *peers, struct deadline *deadline,
                                   int rank, unsigned exchange) {
    struct doorbell *doorbell = &peers_own_entry(peers)->caller_doorbell;
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        doorbell_arm(doorbell);
        if (peer_is_gone(peers, rank) || has_posted(peers, rank, exchange)) {
            break;
        }
        status = deadline_error(deadline);
        if (status == RONDO_OK) {
            status = check_time(peers, deadline, exchange);
        }
        if (status == RONDO_OK) {
            doorbell_sleep(doorbell, DEADLINE_TICK);
        }
    }
    doorbell_disarm(doorbell);
    return status;
}

static bool is_complete(const void *peers) {
    return all_have_posted(peers, all_gather_count(peers));
}

static void post(const struct peer_table *peers, const void *note, size_t bytes) {
    struct peer *entry = peers_own_entry(peers);
    const unsigned exchange = all_gather_count(peers) + 1;
    char *place = entry->notes[exchange % NOTES_KEPT];
    memcpy(place, note, bytes);
    memset(place + bytes, 0, NOTE_BYTES - bytes); /* zeros cost nothing to send */
    atomic_store(&entry->notes_posted, exchange);
    peers_send_news(peers);
}

void all_gather_post(const struct peer_table *peers, const void *note, size_t bytes) {
    post(peers, note, bytes);
    peers_wake_callers(peers);
}

rondo_status all_gather_run(const struct peer_table *peers, struct deadline *deadline,
                            const void *note, size_t bytes) {
    post(peers, note, bytes);
    if (is_complete(peers)) {
        peers_wake_callers(peers);
        return RONDO_OK;
    }
    return await(peers, deadline, all_gather_count(peers), is_complete, peers);
}

void all_gather_read(const struct peer_table *peers, int rank, void *note, size_t bytes) {
    memcpy(note, peers->entries[rank].notes[all_gather_count(peers) % NOTES_KEPT], bytes);
}

bool all_gather_try_read(const struct peer_table *peers, int rank, unsigned exchange, void *note,
                         size_t bytes) {
    const bool is_there = has_posted(peers, rank, exchange);
    if (is_there) {
        memcpy(note, peers->entries[rank].notes[exchange % NOTES_KEPT], bytes);
    }
    return is_there;
}
