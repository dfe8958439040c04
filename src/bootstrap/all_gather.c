#include "bootstrap/all_gather.h"

#include "util/timeouts.h"

#include <stdio.h>
#include <string.h>

static bool has_posted(const struct peer_table *peers, int rank, unsigned number) {
    return !call_is_before(atomic_load(&peers->entries[rank].mailbox.post_count), number);
}

static bool all_have_posted(const struct peer_table *peers, unsigned number) {
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (!has_posted(peers, rank, number)) {
            return false;
        }
    }
    return true;
}

/* The number of the latest all-gather to which this rank has posted. */
static unsigned all_gather_count(const struct peer_table *peers) {
    return atomic_load(&peers_own_entry(peers)->mailbox.post_count);
}

/* Gives what is known of why they are missing, or NULL. */
static const char *find_missing(const struct peer_table *peers, unsigned number,
                                struct rank_set *missing) {
    /* Those who are here may be waiting too, so they count only if nobody is absent. */
    const bool some_are_absent = peers_count_awaited(peers) > 0;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (some_are_absent
                ? atomic_load(&peers->entries[rank].liveness.presence) == PRESENCE_AWAITED
                : rank != peers->rank && !has_posted(peers, rank, number)) {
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

static bool cannot_post(const struct peer_table *peers, const struct deadline *deadline, int rank) {
    const struct peer *entry = &peers->entries[rank];
    return deadline->waits_for_failed_ranks ? atomic_load(&entry->liveness.has_ended) ||
                                                  atomic_load(&entry->mailbox.is_out_of_step)
                                            : peer_is_gone(peers, rank);
}

static rondo_status check_ranks(const struct peer_table *peers, const struct deadline *deadline,
                                unsigned number) {
    const char *refusal = peers_refusal(peers);
    if (refusal) {
        return fail(RONDO_ERROR_MISMATCH, "%s", refusal);
    }
    for (int rank = 0; rank < peers->rank_count; rank++) {
        /* In this order: a rank may go in good faith as soon as all have posted. */
        if (cannot_post(peers, deadline, rank) && !all_have_posted(peers, number)) {
            struct text text = {0};
            const rondo_status status = peer_explain_absence(peers, rank, &text);
            return fail(status, "%s", text.string);
        }
    }
    return RONDO_OK;
}

static rondo_status report_missing(const struct peer_table *peers, struct deadline *deadline,
                                   unsigned number) {
    struct rank_set missing = {0};
    const char *hint = find_missing(peers, number, &missing);
    return deadline->report(deadline, peers, &missing, hint);
}

/* The program may have aborted by a timeout of its own, and cannot know who is missing. */
static void warn_of_long_wait(const struct peer_table *peers, struct deadline *deadline,
                              unsigned number) {
    const int64_t now = clock_now();
    const bool warnings_are_on = deadline->warn_at != INT64_MAX;
    if (warnings_are_on && now - deadline->since >= ENDED_WAIT_IS_REPORTED_AFTER) {
        deadline->warn_at = now;
        deadline->give_up_at = INT64_MAX;
        report_missing(peers, deadline, number);
    }
}

static rondo_status check(const struct peer_table *peers, struct deadline *deadline,
                          unsigned number, bool needs_all_ranks) {
    const rondo_status status = deadline_error(deadline);
    if (status == RONDO_ERROR_ABORTED) {
        warn_of_long_wait(peers, deadline, number);
    }
    RETURN_IF_FAILED(status);
    if (needs_all_ranks) {
        RETURN_IF_FAILED(check_ranks(peers, deadline, number));
    }
    return deadline_is_due(deadline) ? report_missing(peers, deadline, number) : RONDO_OK;
}

rondo_status all_gather_check_next(const struct peer_table *peers, struct deadline *deadline) {
    return check(peers, deadline, all_gather_count(peers) + 1, true);
}

/*
 * The last post, a death and an error all ring the doorbell, so little is polled. Each look reads
 * every entry, and all ranks together must leave the cores to those that have work.
 */
static int64_t sleep_limit(const struct peer_table *peers) {
    return min_time(DEADLINE_TICK * (1 + peers->rank_count / 16), ALL_GATHER_LONGEST_SLEEP);
}

static rondo_status await(const struct peer_table *peers, struct deadline *deadline,
                          unsigned number, bool needs_all_ranks,
                          bool (*is_over)(const void *context), const void *context) {
    struct doorbell *doorbell = &peers_own_entry(peers)->caller_doorbell;
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        doorbell_arm(doorbell);
        if (is_over(context)) {
            break;
        }
        status = check(peers, deadline, number, needs_all_ranks);
        if (status == RONDO_OK) {
            doorbell_sleep(doorbell, sleep_limit(peers));
        }
    }
    doorbell_disarm(doorbell);
    return status;
}

rondo_status all_gather_await(const struct peer_table *peers, struct deadline *deadline,
                              bool (*is_over)(const void *context), const void *context) {
    return await(peers, deadline, all_gather_count(peers) + 1, true, is_over, context);
}

struct awaited_rank {
    const struct peer_table *peers;
    int rank;
    unsigned number;
};

static bool has_posted_or_gone(const void *context) {
    const struct awaited_rank *awaited = context;
    return peer_is_gone(awaited->peers, awaited->rank) ||
           has_posted(awaited->peers, awaited->rank, awaited->number);
}

static bool is_complete(const void *peers) {
    return all_have_posted(peers, all_gather_count(peers));
}

static void post(const struct peer_table *peers, const void *data, size_t bytes) {
    struct peer *entry = peers_own_entry(peers);
    const unsigned number = all_gather_count(peers) + 1;
    char *slot = entry->mailbox.posts[number % ALL_GATHERS_KEPT];
    memcpy(slot, data, bytes);
    memset(slot + bytes, 0, ALL_GATHER_BYTES - bytes); /* zeros cost nothing to send */
    atomic_store(&entry->mailbox.post_count, number);
    peers_send_news(peers);
}

static void all_gather_post(const struct peer_table *peers, const void *data, size_t bytes) {
    post(peers, data, bytes);
    peers_wake_callers(peers);
}

rondo_status all_gather_run(const struct peer_table *peers, struct deadline *deadline,
                            const void *data, size_t bytes) {
    post(peers, data, bytes);
    if (is_complete(peers)) {
        peers_wake_callers(peers);
        return RONDO_OK;
    }
    return await(peers, deadline, all_gather_count(peers), true, is_complete, peers);
}

void all_gather_read(const struct peer_table *peers, int rank, void *data, size_t bytes) {
    memcpy(data, peers->entries[rank].mailbox.posts[all_gather_count(peers) % ALL_GATHERS_KEPT],
           bytes);
}

/* A rank's data must be read before it has posted twice more. */
static bool all_gather_try_read(const struct peer_table *peers, int rank, unsigned number,
                                void *data, size_t bytes) {
    const bool is_there = has_posted(peers, rank, number);
    if (is_there) {
        memcpy(data, peers->entries[rank].mailbox.posts[number % ALL_GATHERS_KEPT], bytes);
    }
    return is_there;
}

/*
 * The atomic commit. A rank posts to three all-gathers: its vote, whether it saw every vote, and
 * its decision.
 *
 * A dying rank's posts may reach some hosts and not others. So a rank commits by itself only if all
 * say that they saw every vote. Otherwise it takes the decision of the nearest lower rank that has
 * not gone without one. With no such rank it commits, unless it knows of one that missed a vote.
 *
 * The live ranks agree. If one commits by itself, then nobody missed a vote, and every decision is
 * to commit. If none does, nobody passes over the lowest live rank, and all take its decision. A
 * rank whose set-up failed never votes, so then every rank misses a vote, and none commits.
 */

/* The second post and the third, which repeats the second since only a rank's last two travel. */
struct decision {
    bool has_missed_a_vote;
    rondo_status status; /* RONDO_OK to commit */
    char reason[ALL_GATHER_BYTES - 8];
};

_Static_assert(sizeof(struct decision) <= ALL_GATHER_BYTES, "it fits an all-gather");

static void take_error(struct decision *decision, rondo_status status, const char *reason) {
    decision->status = status;
    snprintf(decision->reason, sizeof decision->reason, "%.*s", (int)sizeof decision->reason - 1,
             reason);
}

static bool find_missed_vote(const struct peer_table *peers, unsigned decisions,
                             struct decision *decision) {
    for (int rank = 0; rank < peers->rank_count; rank++) {
        /* In this order: the second post may never have come if the third has. */
        const bool has_posted =
            all_gather_try_read(peers, rank, decisions - 1, decision, sizeof *decision);
        all_gather_try_read(peers, rank, decisions, decision, sizeof *decision);
        if (has_posted && decision->has_missed_a_vote) {
            return true;
        }
    }
    return false;
}

/* Leaves `decision` alone if there is none to take, or none in time. */
static void follow_lower_ranks(const struct peer_table *peers, struct deadline *deadline,
                               unsigned decisions, struct decision *decision) {
    for (int rank = peers->rank - 1; rank >= 0; rank--) {
        const struct awaited_rank awaited = {peers, rank, decisions};
        if (await(peers, deadline, decisions, false, has_posted_or_gone, &awaited) != RONDO_OK ||
            all_gather_try_read(peers, rank, decisions, decision, sizeof *decision)) {
            return;
        }
    }
}

rondo_status commit_set_up(const struct peer_table *peers, struct deadline *deadline) {
    struct decision own = {0};
    rondo_status status = all_gather_run(peers, deadline, "", 0);
    if (status == RONDO_OK) {
        status = all_gather_run(peers, deadline, &own, sizeof own);
    } else {
        own.has_missed_a_vote = true;
        take_error(&own, status, rondo_last_error());
        all_gather_post(peers, &own, sizeof own);
    }

    const unsigned decisions = all_gather_count(peers) + 1;
    struct decision decision;
    const bool is_in_doubt = find_missed_vote(peers, decisions, &decision);
    if (!is_in_doubt) {
        decision = (struct decision){0};
    }
    if (is_in_doubt || status != RONDO_OK) {
        follow_lower_ranks(peers, deadline, decisions, &decision);
    }
    RETURN_IF_FAILED(deadline_error(deadline)); /* the others pass over a rank that has aborted */
    decision.has_missed_a_vote = own.has_missed_a_vote;
    all_gather_post(peers, &decision, sizeof decision);
    return decision.status == RONDO_OK ? RONDO_OK : fail(decision.status, "%s", decision.reason);
}
