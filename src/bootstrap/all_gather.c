#include "bootstrap/all_gather.h"

#include "util/log.h"

#include <string.h>

enum {
    NAMED_RANKS = 16
};

static bool has_posted(const struct roster *roster, int rank, unsigned exchange) {
    return !call_is_before(atomic_load(&roster->cards[rank].notes_posted), exchange);
}

static bool all_have_posted(const struct roster *roster, unsigned exchange) {
    for (int rank = 0; rank < roster->rank_count; rank++) {
        if (!has_posted(roster, rank, exchange)) {
            return false;
        }
    }
    return true;
}

unsigned exchange_count(const struct roster *roster) {
    return atomic_load(&roster_own_card(roster)->notes_posted);
}

static void list_missing(const struct roster *roster, unsigned exchange, struct text *text) {
    /* Those who are here may be waiting too, so they count only if nobody is absent. */
    const bool some_absent = roster_count_awaited(roster) > 0;
    int missing = 0;
    for (int rank = 0; rank < roster->rank_count; rank++) {
        const bool is_missing = some_absent
                                    ? atomic_load(&roster->cards[rank].presence) == PRESENCE_AWAITED
                                    : rank != roster->rank && !has_posted(roster, rank, exchange);
        if (is_missing && missing++ < NAMED_RANKS) {
            text_add(text, "%s", missing > 1 ? ", " : "");
            roster_name(roster, rank, text);
        }
    }
    if (missing > NAMED_RANKS) {
        text_add(text, " and %d more", missing - NAMED_RANKS);
    }
    /* A stopped hub keeps the others out. */
    for (int rank = 0; some_absent && rank < roster->rank_count; rank++) {
        if (atomic_load(&roster->cards[rank].presence) == PRESENCE_HERE &&
            roster_is_silent(roster, rank)) {
            text_add(text, "; ");
            roster_name(roster, rank, text);
            text_add(text, " is not responding");
            break;
        }
    }
    const char *hint = some_absent ? roster_read_hint(roster) : NULL;
    if (hint) {
        text_add(text, " (%s)", hint);
    }
}

void exchange_describe_loss(const struct roster *roster, bool was_cut, struct text *text) {
    text_add(text, " %s during start-up",
             was_cut ? "was cut off from this host" : "died or exited");
    if (roster_count_awaited(roster) > 0) {
        text_add(text, ", before the arrival of ");
        list_missing(roster, exchange_count(roster), text);
    }
}

static bool is_out(const struct roster *roster, const struct patience *patience, int rank) {
    const struct card *card = &roster->cards[rank];
    return patience->waits_for_failed_ranks
               ? atomic_load(&card->has_ended) || atomic_load(&card->is_out_of_step)
               : roster_is_gone(roster, rank);
}

static rondo_status check_time(const struct roster *roster, struct patience *patience,
                               unsigned exchange) {
    struct text text = {0};
    const int64_t now = clock_now();
    if (now > patience->give_up_at) {
        list_missing(roster, exchange, &text);
        return fail(RONDO_ERROR_TIMEOUT, "RONDO_INIT_TIMEOUT ran out while waiting for %s",
                    text.string);
    }
    if (now > patience->warn_at) {
        patience->warn_at = INT64_MAX;
        roster_name(roster, roster->rank, &text);
        text_add(&text, " is making a communicator and still waits for ");
        list_missing(roster, exchange, &text);
        log_warn("%s", text.string);
    }
    return RONDO_OK;
}

static rondo_status check(const struct roster *roster, struct patience *patience,
                          unsigned exchange) {
    RETURN_IF_FAILED(patience_error(patience));
    const char *refusal = roster_refusal(roster);
    if (refusal) {
        return fail(RONDO_ERROR_MISMATCH, "%s", refusal);
    }
    for (int rank = 0; rank < roster->rank_count; rank++) {
        /* In this order: a rank may go in good faith as soon as all have posted. */
        if (is_out(roster, patience, rank) && !all_have_posted(roster, exchange)) {
            struct text text = {0};
            const rondo_status status = roster_explain_absence(roster, rank, &text);
            return fail(status, "%s", text.string);
        }
    }
    return check_time(roster, patience, exchange);
}

rondo_status exchange_check_next(const struct roster *roster, struct patience *patience) {
    return check(roster, patience, exchange_count(roster) + 1);
}

static rondo_status await(const struct roster *roster, struct patience *patience, unsigned exchange,
                          bool (*is_over)(const void *context), const void *context) {
    struct bell *bell = &roster_own_card(roster)->caller_bell;
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        bell_arm(bell);
        if (is_over(context)) {
            break;
        }
        status = check(roster, patience, exchange);
        if (status == RONDO_OK) {
            bell_sleep(bell, PATIENCE_TICK);
        }
    }
    bell_disarm(bell);
    return status;
}

rondo_status exchange_await(const struct roster *roster, struct patience *patience,
                            bool (*is_over)(const void *context), const void *context) {
    return await(roster, patience, exchange_count(roster) + 1, is_over, context);
}

rondo_status exchange_await_rank(const struct roster *roster, struct patience *patience, int rank,
                                 unsigned exchange) {
    struct bell *bell = &roster_own_card(roster)->caller_bell;
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        bell_arm(bell);
        if (roster_is_gone(roster, rank) || has_posted(roster, rank, exchange)) {
            break;
        }
        status = patience_error(patience);
        if (status == RONDO_OK) {
            status = check_time(roster, patience, exchange);
        }
        if (status == RONDO_OK) {
            bell_sleep(bell, PATIENCE_TICK);
        }
    }
    bell_disarm(bell);
    return status;
}

static bool is_complete(const void *roster) {
    return all_have_posted(roster, exchange_count(roster));
}

static void post(const struct roster *roster, const void *note, size_t bytes) {
    struct card *card = roster_own_card(roster);
    const unsigned exchange = exchange_count(roster) + 1;
    char *place = card->notes[exchange % NOTES_KEPT];
    memcpy(place, note, bytes);
    memset(place + bytes, 0, NOTE_BYTES - bytes); /* zeros cost nothing to send */
    atomic_store(&card->notes_posted, exchange);
    roster_send_news(roster);
}

void exchange_post(const struct roster *roster, const void *note, size_t bytes) {
    post(roster, note, bytes);
    roster_wake_callers(roster);
}

rondo_status exchange_notes(const struct roster *roster, struct patience *patience,
                            const void *note, size_t bytes) {
    post(roster, note, bytes);
    if (is_complete(roster)) {
        roster_wake_callers(roster);
        return RONDO_OK;
    }
    return await(roster, patience, exchange_count(roster), is_complete, roster);
}

void exchange_read(const struct roster *roster, int rank, void *note, size_t bytes) {
    memcpy(note, roster->cards[rank].notes[exchange_count(roster) % NOTES_KEPT], bytes);
}

bool exchange_try_read(const struct roster *roster, int rank, unsigned exchange, void *note,
                       size_t bytes) {
    const bool is_there = has_posted(roster, rank, exchange);
    if (is_there) {
        memcpy(note, roster->cards[rank].notes[exchange % NOTES_KEPT], bytes);
    }
    return is_there;
}
