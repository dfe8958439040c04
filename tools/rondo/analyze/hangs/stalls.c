/* Finds who waits for whom, and follows that to the ranks that wait for nobody. */
#include "rondo/analyze/hangs/job.h"
#include "util/util.h"

/* A call that some ranks have made, and that cannot complete without others. */
struct stall {
    struct cited_call call;
    struct rank_numbers callers;
    struct rank_numbers absent;  /* these have not made it */
    struct rank_numbers unknown; /* the dumps of these do not tell */
    struct rank_numbers unstarted;
    size_t started_count;
};

struct search {
    const struct job *job;
    ARRAY(struct stall) stalls;
    struct cited_call *waits_in; /* for each rank: a call that other ranks hold up */
    const struct recorded_call *
        *stuck_in; /* for each rank: its first call that is stuck, or NULL */
    bool *is_blamed;
    struct hangs *hangs;
};

static void stall_free(struct stall *stall) {
    ARRAY_FREE(&stall->callers);
    ARRAY_FREE(&stall->absent);
    ARRAY_FREE(&stall->unknown);
    ARRAY_FREE(&stall->unstarted);
}

/* The member's first collective from this number on, if its dump has one. */
static struct cited_call call_from(const struct progress *member, int64_t sequence) {
    const struct recorded_calls calls = collectives_of(member);
    size_t first = calls.count;
    while (first > 0 && calls.items[first - 1].sequence >= sequence) {
        first--;
    }
    return (struct cited_call){first < calls.count ? &calls.items[first] : NULL, member->dump};
}

/* ---- Collectives ---- */

/* The number from which on none of the member's collectives has completed; or INT64_MAX. */
static int64_t first_incomplete(const struct progress *member) {
    const struct recorded_calls calls = collectives_of(member);
    size_t first = calls.count;
    while (first > 0 && calls.items[first - 1].state != CALL_COMPLETED) {
        first--;
    }
    return first < calls.count ? calls.items[first].sequence : INT64_MAX;
}

/* Numbers of a group's collectives, each of which may be INT64_MAX. */
struct frontier {
    int64_t uncalled;   /* the first that some members have called, and some have not */
    int64_t incomplete; /* the first that is so on some member */
    bool is_stuck;      /* all have called one that has completed nowhere */
};

static struct frontier frontier_of(const struct job_group *group) {
    int64_t slowest = INT64_MAX;
    int64_t furthest = 0;
    int64_t incomplete = INT64_MAX;
    int64_t incomplete_on_all = 0;
    FOR_EACH(member, &group->members) {
        furthest = max_time(furthest, member->last);
        incomplete = min_time(incomplete, first_incomplete(member));
        if (member->is_exact) {
            slowest = min_time(slowest, member->last);
            incomplete_on_all =
                max_time(incomplete_on_all,
                         member->dump->tells_completion ? first_incomplete(member) : INT64_MAX);
        }
    }
    return (struct frontier){.uncalled = slowest < furthest ? slowest + 1 : INT64_MAX,
                             .incomplete = incomplete,
                             .is_stuck = slowest < INT64_MAX && incomplete_on_all <= slowest};
}

/*
 * Hosts enqueue ahead of their GPUs, and stop at different places. So what they have enqueued
 * behind a collective that is stuck says nothing of who is at fault.
 */
static void find_stuck_calls(struct search *search, const struct job_group *group) {
    const struct frontier frontier = frontier_of(group);
    FOR_EACH(member, &group->members) {
        const struct recorded_call *call =
            frontier.is_stuck ? call_from(member, frontier.incomplete).call : NULL;
        const struct recorded_call **earliest = &search->stuck_in[member->rank];
        if (call && call->state != CALL_COMPLETED &&
            (!*earliest || call->order < (*earliest)->order)) {
            *earliest = call;
        }
    }
}

static bool is_behind_stuck_call(const struct search *search, struct cited_call cited) {
    const struct recorded_call *stuck = cited.call ? search->stuck_in[cited.dump->rank] : NULL;
    return stuck && stuck->order < cited.call->order;
}

static bool follows_incomplete_call(struct cited_call cited) {
    FOR_EACH(call, &cited.dump->calls) {
        if (call->order + 1 == cited.call->order) {
            return call->state != CALL_COMPLETED;
        }
    }
    return false;
}

static void find_stalled_collective(struct search *search, const struct job_group *group) {
    const struct frontier frontier = frontier_of(group);
    const int64_t sequence = frontier.is_stuck || frontier.uncalled == INT64_MAX
                                 ? frontier.incomplete
                                 : frontier.uncalled;
    if (sequence == INT64_MAX) {
        return;
    }
    struct stall stall = {0};
    FOR_EACH(member, &group->members) {
        if (member->last < sequence) {
            /* The recorder overwrites old calls, but hardly one that others still wait in. */
            const bool would_show =
                member->dump && !member->dump->is_cut && sequence >= frontier.incomplete;
            ARRAY_ADD(member->is_exact || would_show ? &stall.absent : &stall.unknown,
                      member->rank);
            continue;
        }
        const struct cited_call own = call_from(member, sequence);
        ARRAY_ADD(&stall.callers, member->rank);
        if (own.call && (!stall.call.call || own.call->sequence < stall.call.call->sequence)) {
            stall.call = own;
        }
        stall.started_count += own.call && own.call->state == CALL_STARTED;
        if (own.call && own.call->state == CALL_SCHEDULED && !follows_incomplete_call(own)) {
            ARRAY_ADD(&stall.unstarted, member->rank);
        }
    }
    if (stall.absent.count > 0 && is_behind_stuck_call(search, stall.call)) {
        stall_free(&stall);
        return;
    }
    const bool may_lack_members = !group->are_members_known && search->job->missing.count > 0;
    const bool is_held_up = stall.absent.count > 0 || stall.unknown.count > 0 || may_lack_members;
    FOR_EACH(member, &group->members) {
        if (is_held_up && member->last >= sequence && !search->waits_in[member->rank].dump) {
            search->waits_in[member->rank] = call_from(member, sequence);
        }
    }
    ARRAY_ADD(&search->stalls, stall);
}

/* ---- Sends and receives, whose peers only some backends record ---- */

static struct recorded_calls transfers_of(const struct progress *member) {
    const struct dump_group *recorded = member->recorded;
    if (!recorded || recorded->call_count == 0) {
        return (struct recorded_calls){0};
    }
    return (struct recorded_calls){member->dump->calls.items + recorded->first_call +
                                       recorded->collective_count,
                                   recorded->call_count - recorded->collective_count};
}

/* A batch's transfers are never marked as completed, but the entry that ends the batch is. */
static struct recorded_calls open_transfers_of(const struct progress *member) {
    struct recorded_calls calls = transfers_of(member);
    size_t first = calls.count;
    while (first > 0 && calls.items[first - 1].state != CALL_COMPLETED) {
        first--;
    }
    return first < calls.count ? (struct recorded_calls){calls.items + first, calls.count - first}
                               : (struct recorded_calls){0};
}

static bool is_answered(const struct progress *peer, const struct recorded_call *call, int place) {
    const struct recorded_calls open = open_transfers_of(peer);
    FOR_EACH(answer, &open) {
        if (answer->peer == place && strcmp(answer->name, call->name) != 0) {
            return true;
        }
    }
    return false;
}

static void find_stalled_transfer(struct search *search, const struct job_group *group,
                                  const struct progress *member) {
    enum {
        MOST_TRANSFERS = 64 /* of a rank's, since each takes a search of the peer's */
    };
    const struct recorded_calls open = open_transfers_of(member);
    for (size_t i = 0; i < open.count && i < MOST_TRANSFERS; i++) {
        const struct recorded_call *call = &open.items[i];
        if (call->peer == UNKNOWN || (size_t)call->peer >= group->members.count ||
            is_behind_stuck_call(search, (struct cited_call){call, member->dump})) {
            continue;
        }
        const struct progress *peer = &group->members.items[call->peer];
        if (!is_answered(peer, call, (int)(member - group->members.items))) {
            struct stall stall = {.call = {call, member->dump}};
            ARRAY_ADD(&stall.callers, member->rank);
            ARRAY_ADD(peer->dump && !peer->dump->is_cut ? &stall.absent : &stall.unknown,
                      peer->rank);
            ARRAY_ADD(&search->stalls, stall);
            search->waits_in[member->rank] = stall.call;
            return;
        }
    }
}

/* ---- Verdicts, from the surest on ---- */

static struct rank_numbers copy_of(const struct rank_numbers *ranks) {
    struct rank_numbers copy = {0};
    FOR_EACH(rank, ranks) {
        ARRAY_ADD(&copy, *rank);
    }
    return copy;
}

static struct cited_call last_call_of(const struct job *job, int rank) {
    const struct dump *dump = job_find_dump(job, rank);
    return (struct cited_call){dump && !dump->is_cut ? dump->last_call : NULL, dump};
}

/* Takes over the ranks, and leaves out those that have been named. */
static void blame(struct search *search, enum hang_cause cause, struct rank_numbers ranks,
                  const struct stall *stall) {
    struct hang hang = {.cause = cause, .expected = stall->call};
    FOR_EACH(rank, &ranks) {
        if (!search->is_blamed[*rank]) {
            search->is_blamed[*rank] = true;
            ARRAY_ADD(&hang.ranks, *rank);
        }
    }
    ARRAY_FREE(&ranks);
    if (hang.ranks.count > 0) {
        const int first = hang.ranks.items[0];
        hang.own =
            cause == HANG_OTHER_GROUP ? search->waits_in[first] : last_call_of(search->job, first);
        hang.others = copy_of(&stall->callers);
        ARRAY_ADD(search->hangs, hang);
    }
}

static struct rank_numbers those_not_waiting(const struct search *search,
                                             const struct rank_numbers *ranks) {
    struct rank_numbers chosen = {0};
    FOR_EACH(rank, ranks) {
        if (!search->waits_in[*rank].dump) {
            ARRAY_ADD(&chosen, *rank);
        }
    }
    return chosen;
}

static void blame_the_absent(struct search *search) {
    FOR_EACH(stall, &search->stalls) {
        struct rank_numbers absent = those_not_waiting(search, &stall->absent);
        const size_t rest =
            stall->callers.count + stall->unknown.count + stall->absent.count - absent.count;
        /* A call that is new to its few callers is likelier their fault than that of all the rest.
         */
        if (absent.count > rest && stall->call.call && !stall->call.call->is_habit) {
            ARRAY_ADD(search->hangs, (struct hang){.cause = HANG_LONE_CALL,
                                                   .ranks = copy_of(&stall->callers),
                                                   .own = stall->call,
                                                   .others = absent});
        } else {
            blame(search, HANG_NO_CALL, absent, stall);
        }
    }
}

static void blame_the_unknown(struct search *search) {
    FOR_EACH(stall, &search->stalls) {
        if (stall->absent.count == 0) {
            blame(search, HANG_NO_DUMP, those_not_waiting(search, &stall->unknown), stall);
        }
        /* A dump may be missing only because nobody copied it. */
        if (stall->absent.count == 0 && stall->unknown.count > 0 && stall->started_count > 0) {
            blame(search, HANG_NOT_STARTED, copy_of(&stall->unstarted), stall);
        }
    }
}

/* The absent ranks are likelier at fault if they wait in a call that is new to them, and few. */
static double suspicion_of(const struct search *search, const struct stall *stall) {
    if (stall->absent.count == 0) {
        return 0;
    }
    const struct recorded_call *instead = search->waits_in[stall->absent.items[0]].call;
    const size_t ranks = stall->callers.count + stall->absent.count;
    return (instead && !instead->is_habit) + (double)stall->callers.count / (double)ranks;
}

/* Every absent rank waits elsewhere. */
static void blame_in_deadlock(struct search *search) {
    double highest = 0;
    FOR_EACH(stall, &search->stalls) {
        const double suspicion = suspicion_of(search, stall);
        highest = suspicion > highest ? suspicion : highest;
    }
    FOR_EACH(stall, &search->stalls) {
        if (highest > 0 && suspicion_of(search, stall) == highest) {
            blame(search, HANG_OTHER_GROUP, copy_of(&stall->absent), stall);
        }
    }
}

/* A call fails, and so seems complete, when a rank dies. And some backends record no completion. */
static void blame_the_missing(struct search *search) {
    const struct stall none = {0};
    blame(search, HANG_NO_DUMP, copy_of(&search->job->missing),
          search->stalls.count > 0 ? search->stalls.items : &none);
}

static void blame_the_gpus(struct search *search) {
    FOR_EACH(stall, &search->stalls) {
        if (stall->started_count > 0 && search->hangs->count == 0) {
            blame(search, HANG_NOT_STARTED, those_not_waiting(search, &stall->unstarted), stall);
        }
    }
}

static void blame_nobody(struct search *search) {
    const struct stall *stall = search->stalls.items;
    if (search->stalls.count > 0 && stall->call.call) {
        ARRAY_ADD(search->hangs, (struct hang){.cause = HANG_INCOMPLETE,
                                               .others = copy_of(&stall->callers),
                                               .expected = stall->call});
    }
}

static int earliest_first(const void *left, const void *right) {
    const struct recorded_call *a = ((const struct stall *)left)->call.call;
    const struct recorded_call *b = ((const struct stall *)right)->call.call;
    ORDER_BY(a ? a->time : INT64_MAX, b ? b->time : INT64_MAX);
    return 0;
}

void job_find_stalls(const struct job *job, struct hangs *hangs) {
    static void (*const verdicts[])(struct search *) = {blame_the_absent,  blame_the_unknown,
                                                        blame_in_deadlock, blame_the_missing,
                                                        blame_the_gpus,    blame_nobody};
    struct search search = {
        .job = job,
        .waits_in = allocated(calloc((size_t)job->size, sizeof(struct cited_call))),
        .stuck_in = allocated(calloc((size_t)job->size, sizeof(const struct recorded_call *))),
        .is_blamed = allocated(calloc((size_t)job->size, sizeof(bool))),
        .hangs = hangs};
    FOR_EACH(group, &job->groups) {
        find_stuck_calls(&search, group);
    }
    FOR_EACH(group, &job->groups) {
        find_stalled_collective(&search, group);
        FOR_EACH(member, &group->members) {
            if (group->are_members_known) {
                find_stalled_transfer(&search, group, member);
            }
        }
    }
    ARRAY_SORT(&search.stalls, earliest_first);
    for (size_t i = 0; i < COUNT_OF(verdicts) && hangs->count == 0; i++) {
        verdicts[i](&search);
    }
    FOR_EACH(stall, &search.stalls) {
        stall_free(stall);
    }
    ARRAY_FREE(&search.stalls);
    free(search.waits_in);
    free(search.stuck_in);
    free(search.is_blamed);
}
