#include "bootstrap/exchange.h"

#include "base/log.h"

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

static unsigned own_posts(const struct roster *roster) {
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
        list_missing(roster, own_posts(roster), text);
    }
}

static bool is_out(const struct roster *roster, const struct patience *patience, int rank) {
    const struct card *card = &roster->cards[rank];
    return patience->waits_for_failed_ranks
               ? atomic_load(&card->has_ended) || atomic_load(&card->is_out_of_step)
               : roster_is_gone(roster, rank);
}

static rondo_status check(const struct roster *roster, struct patience *patience,
                          unsigned exchange) {
    RETURN_IF_FAILED(patience_error(patience));
    const char *refusal = roster_refusal(roster);
    if (refusal) {
        return fail(RONDO_ERROR_MISMATCH, "%s", refusal);
    }
    struct text text = {0};
    for (int rank = 0; rank < roster->rank_count; rank++) {
        /* In this order: a rank may go in good faith as soon as all have posted. */
        if (is_out(roster, patience, rank) && !all_have_posted(roster, exchange)) {
            const rondo_status status = roster_explain_absence(roster, rank, &text);
            return fail(status, "%s", text.string);
        }
    }
    const int64_t now = clock_now();
    if (now > patience->give_up_at) {
        list_missing(roster, exchange, &text);
        return fail(RONDO_ERROR_TIMEOUT, "RONDO_INIT_TIMEOUT ran out while waiting for %s",
                    text.string);
    }
    if (now > patience->warn_at) {
        patience->warn_at = INT64_MAX;
        list_missing(roster, exchange, &text);
        log_warn("rank %d is making a communicator and still waits for %s", roster->rank,
                 text.string);
    }
    return RONDO_OK;
}

rondo_status exchange_check_next(const struct roster *roster, struct patience *patience) {
    return check(roster, patience, own_posts(roster) + 1);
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
    return await(roster, patience, own_posts(roster) + 1, is_over, context);
}

static bool is_complete(const void *roster) {
    return all_have_posted(roster, own_posts(roster));
}

rondo_status exchange_notes(const struct roster *roster, struct patience *patience,
                            const void *note, size_t bytes) {
    struct card *card = roster_own_card(roster);
    const unsigned exchange = own_posts(roster) + 1;
    char *place = card->notes[exchange % NOTES_KEPT];
    memcpy(place, note, bytes);
    memset(place + bytes, 0, NOTE_BYTES - bytes); /* zeros cost nothing to send */
    atomic_store(&card->notes_posted, exchange);
    roster_send_news(roster);

    if (all_have_posted(roster, exchange)) {
        roster_wake_callers(roster);
        return RONDO_OK;
    }
    return await(roster, patience, exchange, is_complete, roster);
}

void exchange_read(const struct roster *roster, int rank, void *note, size_t bytes) {
    memcpy(note, roster->cards[rank].notes[own_posts(roster) % NOTES_KEPT], bytes);
}
