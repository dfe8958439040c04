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

static bool find_missed_vote(const struct peer_table *peers, unsigned decisions,
                             struct commit_note *note) {
    for (int rank = 0; rank < peers->rank_count; rank++) {
        /* In this order: the second note may never have come if the third has. */
        const bool has_posted = all_gather_try_read(peers, rank, decisions - 1, note, sizeof *note);
        all_gather_try_read(peers, rank, decisions, note, sizeof *note);
        if (has_posted && note->has_missed_a_vote) {
            return true;
        }
    }
    return false;
}

/* Leaves `decision` alone if there is none to take, or none in time. */
static void follow_lower_ranks(const struct peer_table *peers, struct deadline *deadline,
                               unsigned decisions, struct commit_note *decision) {
    for (int rank = peers->rank - 1; rank >= 0; rank--) {
        if (all_gather_await_rank(peers, deadline, rank, decisions) != RONDO_OK ||
            all_gather_try_read(peers, rank, decisions, decision, sizeof *decision)) {
            return;
        }
    }
}

rondo_status commit_set_up(const struct peer_table *peers, struct deadline *deadline) {
    struct commit_note own = {0};
    rondo_status status = all_gather_run(peers, deadline, "", 0);
    if (status == RONDO_OK) {
        status = all_gather_run(peers, deadline, &own, sizeof own);
    } else {
        own.has_missed_a_vote = true;
        take_error(&own, status, rondo_last_error());
        all_gather_post(peers, &own, sizeof own);
    }

    const unsigned decisions = all_gather_count(peers) + 1;
    struct commit_note decision;
    const bool is_in_doubt = find_missed_vote(peers, decisions, &decision);
    if (!is_in_doubt) {
        decision = (struct commit_note){0};
    }
    if (is_in_doubt || status != RONDO_OK) {
        follow_lower_ranks(peers, deadline, decisions, &decision);
    }
    RETURN_IF_FAILED(deadline_error(deadline)); /* the others pass over a rank that has aborted */
    decision.has_missed_a_vote = own.has_missed_a_vote;
    all_gather_post(peers, &decision, sizeof decision);
    return decision.status == RONDO_OK ? RONDO_OK : fail(decision.status, "%s", decision.reason);
}
