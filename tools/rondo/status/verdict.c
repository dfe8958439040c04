/* Sums up a communicator in one line. Each rule either gives the verdict or leaves it untouched. */
#include "monitor/deadlock.h"
#include "rondo/status/status.h"

#include <stdint.h>
#include <string.h>

/* Ranks of a healthy job wait for each other all the time, but briefly. */
#define LONG_WAIT_SECONDS 1.0
#define DEADLOCK_OPENING "deadlock: "

enum {
    MOST_RANKS_LISTED = 8
};

/* A rank of some communicator. There is none if `view` is NULL. */
struct member {
    const struct comm_view *view;
    int rank;
};

void view_name(const struct comm_view *view, struct text *text) {
    text_add(text, "communicator %ju", (uintmax_t)view->inode);
    if (view->name[0]) {
        text_add(text, " \"%s\"", view->name);
    }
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

static bool waits_long(const struct comm_view *view, int rank) {
    return view->ranks[rank].is_waiting && view->ranks[rank].waited_seconds >= LONG_WAIT_SECONDS;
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
    if (seen->is_waiting) {
        text_add(text, "; rank %d is in %s", rank, seen->record.call);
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
    if (one->is_waiting && other->is_waiting && strcmp(one->record.call, other->record.call) == 0) {
        text_add(text, "; both ranks are in %s", one->record.call);
    } else {
        add_call_of(view, near, text);
        add_call_of(view, far, text);
    }
    return conclude(verdict, VERDICT_STALLED_LINK, far);
}

/* News may queue behind data on a slow link, while the calls go on. */
static bool advances(const struct comm_view *view, int rank) {
    return !waits_long(view, rank) &&
           (view->ranks[rank].is_waiting || atomic_load(&view->peers.entries[rank].in_call));
}

/* The ranks of a hidden communicator have the numbers and processes of its parent's. */
static bool is_or_serves(const struct comm_view *candidate, const struct comm_view *view) {
    bool serves = candidate->is_hidden && candidate->peers.rank_count == view->peers.rank_count;
    for (int rank = 0; serves && rank < view->peers.rank_count; rank++) {
        serves = candidate->peers.entries[rank].pid == view->peers.entries[rank].pid;
    }
    return serves || candidate == view;
}

static bool judge_stalled_link(const struct comm_view *view, const struct comm_view *all,
                               struct verdict *verdict) {
    for (const struct comm_view *each = all; each; each = each->next) {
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
        if (view->ranks[rank].is_silent && count++ == 0) {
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

static const struct rank_view *seen(struct member member) {
    return &member.view->ranks[member.rank];
}

static bool is_same_member(struct member a, struct member b) {
    return a.view == b.view && a.rank == b.rank;
}

static bool share_a_process(struct member a, struct member b) {
    const struct peer *left = &a.view->peers.entries[a.rank];
    const struct peer *right = &b.view->peers.entries[b.rank];
    return left->pid == right->pid && strcmp(left->host, right->host) == 0;
}

/* The longest wait of the member's process in another communicator. */
static struct member wait_elsewhere(struct member member, const struct comm_view *all) {
    struct member longest = {0};
    for (const struct comm_view *view = all; view; view = view->next) {
        for (int rank = 0; view != member.view && rank < view->peers.rank_count; rank++) {
            const struct member other = {view, rank};
            if (waits_long(view, rank) && share_a_process(member, other) &&
                (!longest.view || seen(other)->record.since < seen(longest)->record.since)) {
                longest = other;
            }
        }
    }
    return longest;
}

/* The wait that holds up `rank`, for which `waiter` waits, if there is one. */
static struct member wait_behind(struct member waiter, int rank, const struct comm_view *all) {
    const struct member blocker = {waiter.view, rank};
    if (waits_long(blocker.view, blocker.rank)) {
        return blocker;
    }
    /* Between ranks of one process, a pid cannot tell which thread is held up where. */
    return share_a_process(waiter, blocker) ? (struct member){0} : wait_elsewhere(blocker, all);
}

/* A group has several blockers. One that is itself held up tells most. */
static int main_blocker(struct member waiter, const struct comm_view *all) {
    const struct wait_record *record = &seen(waiter)->record;
    if (wait_behind(waiter, record->blocker, all).view) {
        return record->blocker;
    }
    for (int rank = 0; rank < waiter.view->peers.rank_count; rank++) {
        if (rank_set_has(&record->blockers, rank) && wait_behind(waiter, rank, all).view) {
            return rank;
        }
    }
    return record->blocker;
}

static struct member next_wait(struct member waiter, const struct comm_view *all) {
    return wait_behind(waiter, main_blocker(waiter, all), all);
}

/* A wait on the cycle to which `start` leads, if it does. The fast walker laps the slow one. */
static struct member find_cycle(struct member start, const struct comm_view *all) {
    struct member slow = start;
    struct member fast = next_wait(start, all);
    for (bool both_move = false; fast.view && !is_same_member(slow, fast); both_move = !both_move) {
        fast = next_wait(fast, all);
        slow = both_move ? next_wait(slow, all) : slow;
    }
    return fast;
}

static void describe_wait(struct member waiter, const struct comm_view *all, struct text *text) {
    text_add(text, "waits in %s of ", seen(waiter)->record.call);
    view_name(waiter.view, text);
    text_add(text, " for rank %d", main_blocker(waiter, all));
}

/* Whether the link would let it go on, if only that worked. */
static bool waits_for_link(struct member waiter, int blocker) {
    const struct comm_view *view = waiter.view;
    if (view->peers.entries[waiter.rank].host_token == view->peers.entries[blocker].host_token) {
        return false;
    }
    if (seen(waiter)->stalled_with != NO_RANK || view->ranks[blocker].stalled_with != NO_RANK) {
        return true;
    }
    const struct link_states *own = &seen(waiter)->record.links;
    if (!view->ranks[blocker].is_waiting) {
        return rank_set_has(&own->busy, blocker);
    }
    return !deadlock_links_are_at_rest(own, waiter.rank, &view->ranks[blocker].record.links,
                                       blocker);
}

/* Ranks that wait for each other are not to blame while a link between them is not at rest. */
static bool judge_links_of_cycle(struct member first, const struct comm_view *all,
                                 struct verdict *verdict) {
    struct member waiter = first;
    do {
        const int blocker = main_blocker(waiter, all);
        if (waits_for_link(waiter, blocker)) {
            return conclude_stalled_link(waiter.view, waiter.rank, blocker, verdict);
        }
        waiter = next_wait(waiter, all);
    } while (waiter.view && !is_same_member(waiter, first));
    return false;
}

static bool judge_cycle(const struct comm_view *view, const struct comm_view *all,
                        struct verdict *verdict) {
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        if (!waits_long(view, rank)) {
            continue;
        }
        const struct member first = find_cycle((struct member){view, rank}, all);
        if (!first.view) {
            continue;
        }
        if (judge_links_of_cycle(first, all, verdict)) {
            return conclude(verdict, VERDICT_STALLED_LINK, rank);
        }
        const char *opening = "likely deadlock: ";
        struct member waiter = first;
        do {
            text_add(&verdict->text, "%s", opening);
            peer_name(&waiter.view->peers, waiter.rank, &verdict->text);
            text_add(&verdict->text, " ");
            describe_wait(waiter, all, &verdict->text);
            opening = "; ";
            waiter = next_wait(waiter, all);
        } while (waiter.view && !is_same_member(waiter, first));
        return conclude(verdict, VERDICT_LIKELY_DEADLOCK, rank);
    }
    return false;
}

/* With no cycle, every chain of waits ends at a rank whose blocker does not wait. */
static bool judge_wait(const struct comm_view *view, const struct comm_view *all,
                       struct verdict *verdict) {
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        const struct wait_record *record = &view->ranks[rank].record;
        if (!waits_long(view, rank) || waits_long(view, record->blocker)) {
            continue;
        }
        struct text *text = &verdict->text;
        text_add(text, "rank %d has waited %.1f s in %s for ", rank,
                 view->ranks[rank].waited_seconds, record->call);
        peer_name(&view->peers, record->suspect, text);
        text_add(text, ", which is alive %s",
                 record->suspect_has_called ? "and has made that call" : "but has not called");
        const struct member suspect = {view, record->suspect};
        const struct member elsewhere = wait_elsewhere(suspect, all);
        if (elsewhere.view) {
            text_add(text, "; its process ");
            describe_wait(elsewhere, all, text);
        }
        return conclude(verdict, VERDICT_WAITING, suspect.rank);
    }
    return false;
}

static bool judge_stalled_key(const struct comm_view *view, struct verdict *verdict) {
    const struct rank_view *longest = view->ranks;
    for (int rank = 1; rank < view->peers.rank_count; rank++) {
        if (view->ranks[rank].stalled_seconds > longest->stalled_seconds) {
            longest = &view->ranks[rank];
        }
    }
    if (longest->stalled_seconds < LONG_WAIT_SECONDS) {
        return false;
    }
    text_add(&verdict->text, "%s has waited %.1f s for ", longest->stalled_key.call,
             longest->stalled_seconds);
    peers_name_set(&view->peers, &longest->stalled_key.blockers, &verdict->text);
    return conclude(verdict, VERDICT_STALLED_KEY, longest->stalled_key.suspect);
}

void view_judge(const struct comm_view *view, const struct comm_view *all,
                struct verdict *verdict) {
    *verdict = (struct verdict){.kind = VERDICT_HEALTHY, .rank = NO_RANK};
    const bool has_news = judge_unreadable(view, verdict) ||
                          judge_absence(view, PRESENCE_DEAD, VERDICT_DIED, verdict) ||
                          judge_absence(view, PRESENCE_UNREACHABLE, VERDICT_UNREACHABLE, verdict) ||
                          judge_deadlock(view, verdict) || judge_failure(view, verdict) ||
                          judge_stalled_link(view, all, verdict) || judge_silence(view, verdict) ||
                          judge_start(view, verdict) || judge_cycle(view, all, verdict) ||
                          judge_wait(view, all, verdict) || judge_stalled_key(view, verdict) ||
                          judge_absence(view, PRESENCE_LEFT, VERDICT_ENDING, verdict);
    if (!has_news) {
        text_add(&verdict->text, "healthy");
    }
}
