/* Sums up a communicator in one line. Each rule either gives the verdict or leaves it untouched. */
#include "monitor/stall.h"
#include "rondo/arguments.h"
#include "rondo/status/status.h"

#include <stdlib.h>
#include <string.h>

/* Ranks of a healthy job wait for each other all the time, but briefly. */
#define LONG_WAIT SECOND

enum {
    MOST_RANKS_LISTED = 8
};

/* The graph has a table for each view, in the same order. */
struct job_view {
    const struct comm_views *views;
    struct wait_graph graph;
};

static const struct wait_table *table_of(const struct job_view *job, const struct comm_view *view) {
    return &job->graph.tables[view - job->views->each];
}

static bool conclude(struct verdict *verdict, enum verdict_kind kind, int rank) {
    verdict->kind = kind;
    verdict->rank = rank;
    return true;
}

static int first_with(const struct comm_view *view, enum presence presence) {
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        if (atomic_load(&view->peers.entries[rank].presence) == presence) {
            return rank;
        }
    }
    return NO_RANK;
}

static bool is_long(const struct wait_record *record) {
    return record->since != 0 && clock_now() - record->since >= LONG_WAIT;
}

static bool judge_unreadable(const struct comm_view *view, struct verdict *verdict) {
    if (view->unreadable.length == 0) {
        return false;
    }
    text_add(&verdict->text, "unreadable: %s", view->unreadable.string);
    return conclude(verdict, VERDICT_UNREADABLE, NO_RANK);
}

static bool judge_absence(const struct comm_view *view, enum presence presence,
                          enum verdict_kind kind, struct verdict *verdict) {
    const int rank = first_with(view, presence);
    if (rank == NO_RANK) {
        return false;
    }
    peer_explain_absence(&view->peers, rank, &verdict->text);
    return conclude(verdict, kind, rank);
}

/* Ranks that find a deadlock fail with it, so it is mostly read from their entries. */
static bool judge_deadlock(const struct comm_view *view, struct verdict *verdict) {
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        const char *error = view->peers.entries[rank].failure.text;
        struct text cycle = {0};
        if (strncmp(error, DEADLOCK_OPENING, strlen(DEADLOCK_OPENING)) == 0) {
            text_add(&cycle, "%s", error);
        } else if (!deadlock_find(&view->peers, rank, &cycle)) {
            continue;
        }
        verdict->text = cycle;
        return conclude(verdict, VERDICT_DEADLOCK, rank);
    }
    return false;
}

static bool judge_failure(const struct comm_view *view, struct verdict *verdict) {
    if (view->refusal.length > 0) {
        text_add(&verdict->text, "failed to start: %s", view->refusal.string);
        return conclude(verdict, VERDICT_FAILED, NO_RANK);
    }
    const int rank = first_with(view, PRESENCE_FAILED);
    if (rank == NO_RANK) {
        return judge_absence(view, PRESENCE_ABORTED, VERDICT_FAILED, verdict) ||
               judge_absence(view, PRESENCE_REVOKED, VERDICT_FAILED, verdict);
    }
    struct text explanation = {0};
    peer_explain_absence(&view->peers, rank, &explanation);
    text_add(&verdict->text, "failed: %s", explanation.string);
    return conclude(verdict, VERDICT_FAILED, NO_RANK);
}

static void add_call_of(const struct comm_view *view, int rank, struct text *text) {
    const struct rank_view *seen = &view->ranks[rank];
    if (seen->wait.since) {
        text_add(text, "; rank %d is in %s", rank, seen->wait.call);
    } else if (seen->latest_collective[0]) {
        text_add(text, "; rank %d was last known to make %s", rank, seen->latest_collective);
    }
}

static bool conclude_stalled_link(const struct comm_view *view, int near, int far,
                                  struct verdict *verdict) {
    struct text *text = &verdict->text;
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
    return conclude(verdict, VERDICT_STALLED_LINK, far);
}

/* News may queue behind data on a slow link, while the calls go on. */
static bool advances(const struct comm_view *view, int rank) {
    const struct wait_record *record = &view->ranks[rank].wait;
    return !is_long(record) && (record->since || atomic_load(&view->peers.entries[rank].in_call));
}

/* The ranks of a hidden communicator have the numbers and processes of its parent's. */
static bool is_or_serves(const struct comm_view *candidate, const struct comm_view *view) {
    bool serves = candidate->is_hidden && candidate->peers.rank_count == view->peers.rank_count;
    for (int rank = 0; serves && rank < view->peers.rank_count; rank++) {
        serves = candidate->peers.entries[rank].pid == view->peers.entries[rank].pid;
    }
    return serves || candidate == view;
}

static bool judge_stalled_link(const struct comm_view *view, const struct job_view *job,
                               struct verdict *verdict) {
    FOR_EACH_VIEW(each, job->views) {
        const int rank_count = is_or_serves(each, view) ? each->peers.rank_count : 0;
        for (int rank = 0; rank < rank_count; rank++) {
            const int near = each->ranks[rank].stalled_with;
            if (near != NO_RANK && !advances(view, near)) {
                return conclude_stalled_link(view, near, rank, verdict);
            }
        }
    }
    return false;
}

static bool judge_silence(const struct comm_view *view, struct verdict *verdict) {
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
    peer_name(&view->peers, first, &verdict->text);
    text_add(&verdict->text, " is not responding, as when its process is stopped");
    if (count > 1) {
        text_add(&verdict->text, "; in all, %d of %d ranks are not", count, view->peers.rank_count);
    }
    return conclude(verdict, VERDICT_NOT_RESPONDING, first);
}

static bool judge_start(const struct comm_view *view, struct verdict *verdict) {
    const int missing = peers_count_awaited(&view->peers);
    if (missing == 0) {
        return false;
    }
    text_add(&verdict->text, "starting: missing %s", missing == 1 ? "rank" : "ranks");
    int listed = 0;
    for (int rank = 0; rank < view->peers.rank_count && listed < MOST_RANKS_LISTED; rank++) {
        if (atomic_load(&view->peers.entries[rank].presence) == PRESENCE_AWAITED) {
            text_add(&verdict->text, "%s %d", listed++ ? "," : "", rank);
        }
    }
    if (missing > listed) {
        text_add(&verdict->text, " and %d more", missing - listed);
    }
    return conclude(verdict, VERDICT_STARTING, first_with(view, PRESENCE_AWAITED));
}

/* Ranks that wait for each other are not to blame while a link between them is not at rest. */
static bool judge_cycle(const struct comm_view *view, const struct job_view *job,
                        struct verdict *verdict) {
    int rank;
    const struct wait_node cycle = wait_graph_find_cycle(&job->graph, table_of(job, view), &rank);
    if (!cycle.table) {
        return false;
    }
    int blocker;
    const struct wait_node waiter = wait_graph_find_busy_link(&job->graph, cycle, &blocker);
    if (waiter.table) {
        const struct comm_view *home = &job->views->each[waiter.table - job->graph.tables];
        conclude_stalled_link(home, waiter.rank, blocker, verdict);
        return conclude(verdict, VERDICT_STALLED_LINK, rank);
    }
    text_add(&verdict->text, "likely " DEADLOCK_OPENING);
    wait_graph_describe_cycle(&job->graph, cycle, &verdict->text);
    return conclude(verdict, VERDICT_LIKELY_DEADLOCK, rank);
}

/* Says what the rank itself would say in a warning. */
static void describe_stall(struct wait_node node, enum stall_kind kind, struct stalled_wait wait,
                           struct text *text) {
    const struct stall_report report = {
        .kind = kind, .rank = node.rank, .table = *node.table, .waits = &wait, .wait_count = 1};
    stall_describe(&report, text);
}

/* With no cycle, every chain of waits ends at a rank whose blocker does not wait. */
static bool judge_wait(const struct comm_view *view, const struct job_view *job,
                       struct verdict *verdict) {
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        const struct wait_record *record = &view->ranks[rank].wait;
        if (is_long(record) && !is_long(&view->ranks[record->blocker].wait)) {
            const struct wait_node waiter = {table_of(job, view), rank};
            const struct wait_node suspect = {waiter.table, record->suspect};
            describe_stall(waiter, STALL_OF_CALL, stalled_call(record), &verdict->text);
            wait_graph_describe_other_wait(&job->graph, suspect, &verdict->text);
            return conclude(verdict, VERDICT_WAITING, suspect.rank);
        }
    }
    return false;
}

static bool judge_stalled_key(const struct comm_view *view, const struct job_view *job,
                              struct verdict *verdict) {
    const struct wait_record *oldest = NULL;
    struct wait_node waiter = {table_of(job, view), 0};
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
    describe_stall(waiter, STALL_OF_KEY, wait, &verdict->text);
    return conclude(verdict, VERDICT_STALLED_KEY, oldest->suspect);
}

static void judge(const struct comm_view *view, const struct job_view *job,
                  struct verdict *verdict) {
    *verdict = (struct verdict){.kind = VERDICT_HEALTHY, .rank = NO_RANK};
    const bool has_news = judge_unreadable(view, verdict) ||
                          judge_absence(view, PRESENCE_DEAD, VERDICT_DIED, verdict) ||
                          judge_absence(view, PRESENCE_UNREACHABLE, VERDICT_UNREACHABLE, verdict) ||
                          judge_deadlock(view, verdict) || judge_failure(view, verdict) ||
                          judge_stalled_link(view, job, verdict) || judge_silence(view, verdict) ||
                          judge_start(view, verdict) || judge_cycle(view, job, verdict) ||
                          judge_wait(view, job, verdict) || judge_stalled_key(view, job, verdict) ||
                          judge_absence(view, PRESENCE_LEFT, VERDICT_ENDING, verdict);
    if (!has_news) {
        text_add(&verdict->text, "healthy");
    }
}

bool views_judge(const struct comm_views *views) {
    struct wait_table *tables = calloc(views->count + 1, sizeof *tables);
    if (!tables) {
        complain("out of memory");
        return false;
    }
    FOR_EACH_VIEW(view, views) {
        tables[view - views->each] = (struct wait_table){
            .peers = &view->peers, .conditions = view->conditions, .name = view->title};
    }
    const struct job_view job = {views, {tables, views->count, LONG_WAIT}};
    FOR_EACH_VIEW(view, views) {
        if (view->is_shown) {
            judge(view, &job, &view->verdict);
        }
    }
    free(tables);
    return true;
}
