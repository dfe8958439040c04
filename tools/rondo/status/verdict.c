/* Sums up a communicator in one line. Each rule either gives the verdict or leaves it untouched. */
#include "monitor/stall.h"
#include "rondo/status/status.h"

#include <string.h>

/* Ranks of a healthy job wait for each other all the time, but briefly. */
#define LONG_WAIT SECOND

enum {
    MOST_RANKS_LISTED = 8
};

static struct wait_graph graph_of(const struct comm_views *all) {
    return (struct wait_graph){all->tables, all->count, LONG_WAIT};
}

static const struct wait_table *table_of(const struct comm_view *view,
                                         const struct comm_views *all) {
    return &all->tables[view - all->each];
}

static bool conclude(struct comm_view *view, enum verdict_kind kind, int rank) {
    view->verdict.kind = kind;
    view->verdict.rank = rank;
    return true;
}

static int first_with(const struct comm_view *view, enum presence presence) {
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        if (atomic_load(&view->peers.entries[rank].liveness.presence) == presence) {
            return rank;
        }
    }
    return NO_RANK;
}

static bool is_long(const struct wait_record *record) {
    return record->since != 0 && clock_now() - record->since >= LONG_WAIT;
}

static bool judge_unreadable(struct comm_view *view) {
    if (view->unreadable.length == 0) {
        return false;
    }
    text_add(&view->verdict.text, "unreadable: %s", view->unreadable.string);
    return conclude(view, VERDICT_UNREADABLE, NO_RANK);
}

static bool judge_absence(struct comm_view *view, enum presence presence, enum verdict_kind kind) {
    const int rank = first_with(view, presence);
    if (rank == NO_RANK) {
        return false;
    }
    peer_explain_absence(&view->peers, rank, &view->verdict.text);
    return conclude(view, kind, rank);
}

/* Ranks that find a deadlock fail with it, so it is mostly read from their entries. */
static bool judge_deadlock(struct comm_view *view) {
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        const char *error = view->peers.entries[rank].errors.failure.text;
        struct text cycle = {0};
        if (strncmp(error, DEADLOCK_OPENING, strlen(DEADLOCK_OPENING)) == 0) {
            text_add(&cycle, "%s", error);
        } else if (!deadlock_find(&view->peers, rank, &cycle)) {
            continue;
        }
        view->verdict.text = cycle;
        return conclude(view, VERDICT_DEADLOCK, rank);
    }
    return false;
}

static bool judge_failure(struct comm_view *view) {
    if (view->refusal.length > 0) {
        text_add(&view->verdict.text, "failed to start: %s", view->refusal.string);
        return conclude(view, VERDICT_FAILED, NO_RANK);
    }
    const int rank = first_with(view, PRESENCE_FAILED);
    if (rank == NO_RANK) {
        return judge_absence(view, PRESENCE_ABORTED, VERDICT_FAILED) ||
               judge_absence(view, PRESENCE_REVOKED, VERDICT_FAILED);
    }
    struct text explanation = {0};
    peer_explain_absence(&view->peers, rank, &explanation);
    text_add(&view->verdict.text, "failed: %s", explanation.string);
    return conclude(view, VERDICT_FAILED, NO_RANK);
}

static void add_call_of(const struct comm_view *view, int rank, struct text *text) {
    const struct rank_view *seen = &view->ranks[rank];
    if (seen->wait.since) {
        text_add(text, "; rank %d is in %s", rank, seen->wait.call);
    } else if (seen->latest_collective[0]) {
        text_add(text, "; rank %d was last known to make %s", rank, seen->latest_collective);
    }
}

static void describe_stalled_link(const struct comm_view *view, int near, int far,
                                  struct text *text) {
    text_add(text, "no bytes move on the link between ");
    peer_name(&view->peers, near, text);
    text_add(text, " and ");
    peer_name(&view->peers, far, text);
    const struct rank_view *one = &view->ranks[near];
    const struct rank_view *other = &view->ranks[far];
    if (one->wait.since && other->wait.since && strcmp(one->wait.call, other->wait.call) == 0) {
        text_add(text, "; both ranks are in %s", one->wait.call);
    } else {
        add_call_of(view, near, text);
        add_call_of(view, far, text);
    }
}

/* News may queue behind data on a slow link, while the calls go on. */
static bool advances(const struct comm_view *view, int rank) {
    const struct wait_record *record = &view->ranks[rank].wait;
    return !is_long(record) &&
           (record->since || atomic_load(&view->peers.entries[rank].calls.in_call));
}

/* The ranks of a hidden communicator have the numbers and processes of its parent's. */
static bool is_or_serves(const struct comm_view *candidate, const struct comm_view *view) {
    bool serves = candidate->is_hidden && candidate->peers.rank_count == view->peers.rank_count;
    for (int rank = 0; serves && rank < view->peers.rank_count; rank++) {
        serves =
            candidate->peers.entries[rank].identity.pid == view->peers.entries[rank].identity.pid;
    }
    return serves || candidate == view;
}

static bool judge_stalled_link(struct comm_view *view, const struct comm_views *all) {
    FOR_EACH_VIEW(each, all) {
        const int rank_count = is_or_serves(each, view) ? each->peers.rank_count : 0;
        for (int rank = 0; rank < rank_count; rank++) {
            const int near = each->ranks[rank].stalled_with;
            if (near != NO_RANK && !advances(view, near)) {
                describe_stalled_link(view, near, rank, &view->verdict.text);
                return conclude(view, VERDICT_STALLED_LINK, rank);
            }
        }
    }
    return false;
}

static bool judge_silence(struct comm_view *view) {
    int first = NO_RANK;
    int count = 0;
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        if (view->conditions[rank] == RANK_SILENT && count++ == 0) {
            first = rank;
        }
    }
    if (count == 0) {
        return false;
    }
    peer_name(&view->peers, first, &view->verdict.text);
    text_add(&view->verdict.text, " is not responding, as when its process is stopped");
    if (count > 1) {
        text_add(&view->verdict.text, "; in all, %d of %d ranks are not", count,
                 view->peers.rank_count);
    }
    return conclude(view, VERDICT_NOT_RESPONDING, first);
}

static bool judge_start(struct comm_view *view) {
    const int missing = peers_count_awaited(&view->peers);
    if (missing == 0) {
        return false;
    }
    text_add(&view->verdict.text, "starting: missing %s", missing == 1 ? "rank" : "ranks");
    int listed = 0;
    for (int rank = 0; rank < view->peers.rank_count && listed < MOST_RANKS_LISTED; rank++) {
        if (atomic_load(&view->peers.entries[rank].liveness.presence) == PRESENCE_AWAITED) {
            text_add(&view->verdict.text, "%s %d", listed++ ? "," : "", rank);
        }
    }
    if (missing > listed) {
        text_add(&view->verdict.text, " and %d more", missing - listed);
    }
    return conclude(view, VERDICT_STARTING, first_with(view, PRESENCE_AWAITED));
}

/* Ranks that wait for each other are not to blame while a link between them is not at rest. */
static bool judge_cycle(struct comm_view *view, const struct comm_views *all) {
    const struct wait_graph graph = graph_of(all);
    int rank;
    const struct wait_node cycle = wait_graph_find_cycle(&graph, table_of(view, all), &rank);
    if (!cycle.table) {
        return false;
    }
    int blocker;
    const struct wait_node waiter = wait_graph_find_busy_link(&graph, cycle, &blocker);
    if (waiter.table) {
        const struct comm_view *home = &all->each[waiter.table - all->tables];
        describe_stalled_link(home, waiter.rank, blocker, &view->verdict.text);
        return conclude(view, VERDICT_STALLED_LINK, rank);
    }
    text_add(&view->verdict.text, "likely " DEADLOCK_OPENING);
    wait_graph_describe_cycle(&graph, cycle, &view->verdict.text);
    return conclude(view, VERDICT_LIKELY_DEADLOCK, rank);
}

/* Says what the rank itself would say in a warning. */
static void describe_stall(struct wait_node node, enum stall_kind kind, struct stalled_wait wait,
                           struct text *text) {
    const struct stall_report report = {
        .kind = kind, .rank = node.rank, .table = *node.table, .waits = &wait, .wait_count = 1};
    stall_describe(&report, text);
}

/* With no cycle, every chain of waits ends at a rank whose blocker does not wait. */
static bool judge_wait(struct comm_view *view, const struct comm_views *all) {
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        const struct wait_record *record = &view->ranks[rank].wait;
        if (is_long(record) && !is_long(&view->ranks[record->blocker].wait)) {
            const struct wait_graph graph = graph_of(all);
            const struct wait_node waiter = {table_of(view, all), rank};
            const struct wait_node suspect = {waiter.table, record->suspect};
            describe_stall(waiter, STALL_OF_CALL, stalled_call(record), &view->verdict.text);
            wait_graph_describe_other_wait(&graph, suspect, &view->verdict.text);
            return conclude(view, VERDICT_WAITING, suspect.rank);
        }
    }
    return false;
}

static bool judge_stalled_key(struct comm_view *view, const struct comm_views *all) {
    const struct wait_record *oldest = NULL;
    struct wait_node waiter = {table_of(view, all), 0};
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        const struct wait_record *key = &view->ranks[rank].stalled_key;
        if (is_long(key) && (!oldest || key->since < oldest->since)) {
            oldest = key;
            waiter.rank = rank;
        }
    }
    if (!oldest) {
        return false;
    }
    struct stalled_wait wait = stalled_call(oldest);
    wait.ranks = oldest->blockers;
    describe_stall(waiter, STALL_OF_KEY, wait, &view->verdict.text);
    return conclude(view, VERDICT_STALLED_KEY, oldest->suspect);
}

static bool judge(struct comm_view *view, const struct comm_views *all) {
    return judge_unreadable(view) || judge_absence(view, PRESENCE_DEAD, VERDICT_DIED) ||
           judge_absence(view, PRESENCE_UNREACHABLE, VERDICT_UNREACHABLE) || judge_deadlock(view) ||
           judge_failure(view) || judge_stalled_link(view, all) || judge_silence(view) ||
           judge_start(view) || judge_cycle(view, all) || judge_wait(view, all) ||
           judge_stalled_key(view, all) || judge_absence(view, PRESENCE_LEFT, VERDICT_ENDING);
}

void views_judge(const struct comm_views *views) {
    FOR_EACH_VIEW(view, views) {
        if (view->is_shown && !judge(view, views)) {
            text_add(&view->verdict.text, "healthy");
            conclude(view, VERDICT_HEALTHY, NO_RANK);
        }
    }
}
