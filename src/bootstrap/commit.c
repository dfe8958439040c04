/*
 * A rank posts three notes: its vote, whether it saw every vote, and its decision.
 *
 * A dying rank's notes may reach some hosts and not others. So a rank commits by itself only if all
 * say that they saw every vote. Otherwise it takes the decision of the nearest lower rank that has
 * not gone without one. With no such rank it commits, unless it knows of one that missed a vote.
 *
 * The live ranks agree. If one commits by itself, then nobody missed a vote, and every decision is
 * to commit. If none does, nobody passes over the lowest live rank, and all take its decision. A
 * rank whose set-up failed never votes, so then every rank misses a vote, and none commits.
 */
#include "bootstrap/commit.h"

#include "bootstrap/all_gather.h"

#include <stdio.h>

/* The second note and the third, which repeats the second since only a rank's last two travel. */
struct commit_note {
    bool has_missed_a_vote;
    rondo_status status; /* RONDO_OK to commit */
    char reason[NOTE_BYTES - 8];
};

_Static_assert(sizeof(struct commit_note) <= NOTE_BYTES, "it fits a note");

static void take_error(struct commit_note *note, rondo_status status, const char *reason) {
    note->status = status;
    snprintf(note->reason, sizeof note->reason, "%.*s", (int)sizeof note->reason - 1, reason);
}

static bool find_missed_vote(const struct roster *roster, unsigned decisions,
                             struct commit_note *note) {
    for (int rank = 0; rank < roster->rank_count; rank++) {
        /* In this order: the second note may never have come if the third has. */
        const bool has_posted = exchange_try_read(roster, rank, decisions - 1, note, sizeof *note);
        exchange_try_read(roster, rank, decisions, note, sizeof *note);
        if (has_posted && note->has_missed_a_vote) {
            return true;
        }
    }
    return false;
}

/* Leaves `decision` alone if there is none to take, or none in time. */
static void follow_lower_ranks(const struct roster *roster, struct patience *patience,
                               unsigned decisions, struct commit_note *decision) {
    for (int rank = roster->rank - 1; rank >= 0; rank--) {
        if (exchange_await_rank(roster, patience, rank, decisions) != RONDO_OK ||
            exchange_try_read(roster, rank, decisions, decision, sizeof *decision)) {
            return;
        }
    }
}

rondo_status commit_set_up(const struct roster *roster, struct patience *patience) {
    struct commit_note own = {0};
    rondo_status status = exchange_notes(roster, patience, "", 0);
    if (status == RONDO_OK) {
        status = exchange_notes(roster, patience, &own, sizeof own);
    } else {
        own.has_missed_a_vote = true;
        take_error(&own, status, rondo_last_error());
        exchange_post(roster, &own, sizeof own);
    }

    const unsigned decisions = exchange_count(roster) + 1;
    struct commit_note decision;
    const bool is_in_doubt = find_missed_vote(roster, decisions, &decision);
    if (!is_in_doubt) {
        decision = (struct commit_note){0};
    }
    if (is_in_doubt || status != RONDO_OK) {
        follow_lower_ranks(roster, patience, decisions, &decision);
    }
    RETURN_IF_FAILED(patience_error(patience)); /* the others pass over a rank that has aborted */
    decision.has_missed_a_vote = own.has_missed_a_vote;
    exchange_post(roster, &decision, sizeof decision);
    return decision.status == RONDO_OK ? RONDO_OK : fail(decision.status, "%s", decision.reason);
}
