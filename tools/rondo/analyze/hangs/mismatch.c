/* Finds the first collective for which the ranks of a group made different calls. */
#include "rondo/analyze/hangs/job.h"

enum {
    /* After so many completed calls that agree, an earlier mismatch cannot be what hangs. */
    CALLS_TO_RECOVER = 16
};

struct vote {
    const struct recorded_call *call;
    const struct dump *dump;
};

NAMED_ARRAY(votes, struct vote);

static int by_call(const struct recorded_call *a, const struct recorded_call *b) {
    ORDER_BY(a->sequence, b->sequence);
    ORDER_BY(a->count, b->count);
    const int name = strcmp(a->name, b->name);
    return name ? name : strcmp(a->type, b->type);
}

static int by_call_and_rank(const void *left, const void *right) {
    const struct vote *a = left;
    const struct vote *b = right;
    const int call = by_call(a->call, b->call);
    ORDER_BY(call, 0);
    ORDER_BY(a->dump->rank, b->dump->rank);
    return 0;
}

/* Calls that NCCL has coalesced share a number, and the first stands for them. */
static struct votes list_votes(const struct job_group *group) {
    struct votes votes = {0};
    FOR_EACH(member, &group->members) {
        const struct recorded_calls calls = collectives_of(member);
        FOR_EACH(call, &calls) {
            if (call == calls.items || call[-1].sequence != call->sequence) {
                ARRAY_ADD(&votes, (struct vote){call, member->dump});
            }
        }
    }
    ARRAY_SORT(&votes, by_call_and_rank);
    return votes;
}

/* Takes from `rest` the leading votes for one number or, with `is_by_call`, for one call. */
static struct votes take_run(struct votes *rest, bool is_by_call) {
    struct votes run = {.items = rest->items, .count = 1};
    const struct recorded_call *first = run.items->call;
    while (run.count < rest->count && run.items[run.count].call->sequence == first->sequence &&
           (!is_by_call || by_call(run.items[run.count].call, first) == 0)) {
        run.count++;
    }
    rest->items += run.count;
    rest->count -= run.count;
    return run;
}

static bool have_one_source(const struct recorded_call *a, const struct recorded_call *b) {
    return a->file && b->file && a->line == b->line && strcmp(a->file, b->file) == 0 &&
           strcmp(a->name, b->name) == 0;
}

/* Whether all ranks completed the same call, with only its type differing. */
static bool is_harmless(struct votes parting) {
    FOR_EACH(vote, &parting) {
        const struct recorded_call *first = parting.items->call;
        if (vote->call->state != CALL_COMPLETED || vote->call->count != first->count ||
            !have_one_source(vote->call, first)) {
            return false;
        }
    }
    return true;
}

/* The votes for the number at which the ranks parted for good; or none. */
static struct votes find_parting(struct votes rest) {
    struct votes parting = {0};
    int agreeing = 0;
    while (rest.count > 0) {
        const struct votes run = take_run(&rest, false);
        if (by_call(run.items->call, run.items[run.count - 1].call) != 0) {
            parting = parting.count > 0 ? parting : run;
            agreeing = 0;
        } else if (run.count >= parting.count && run.items->call->state == CALL_COMPLETED &&
                   (++agreeing == CALLS_TO_RECOVER || is_harmless(parting))) {
            parting = (struct votes){0};
        }
    }
    return parting;
}

/* The most ranks win. Of as many, those win that have kept to their habit. */
static size_t weight_of(struct votes party) {
    return party.count == 0 ? 0 : 2 * party.count + party.items->call->is_habit;
}

static void add_ranks(struct rank_numbers *ranks, struct votes party) {
    FOR_EACH(vote, &party) {
        ARRAY_ADD(ranks, vote->dump->rank);
    }
}

static void blame_minorities(struct votes parting, struct hangs *hangs) {
    struct votes winner = {0};
    for (struct votes rest = parting; rest.count > 0;) {
        const struct votes party = take_run(&rest, true);
        winner = weight_of(party) > weight_of(winner) ? party : winner;
    }
    for (struct votes rest = parting; rest.count > 0 && winner.items;) {
        const struct votes party = take_run(&rest, true);
        if (party.items == winner.items) {
            continue;
        }
        const bool is_tie = weight_of(party) == weight_of(winner);
        struct hang hang = {.cause = is_tie ? HANG_DISAGREEMENT : HANG_OTHER_CALL,
                            .own = {party.items->call, party.items->dump},
                            .expected = {winner.items->call, winner.items->dump}};
        add_ranks(is_tie ? &hang.rivals : &hang.ranks, party);
        add_ranks(&hang.others, winner);
        ARRAY_ADD(hangs, hang);
    }
}

/* One mismatch leads to others, so only the earliest counts. */
void job_find_mismatch(const struct job *job, struct hangs *hangs) {
    struct votes kept = {0};
    struct votes earliest = {0};
    FOR_EACH(group, &job->groups) {
        struct votes votes = list_votes(group);
        const struct votes parting = find_parting(votes);
        if (parting.count > 0 &&
            (earliest.count == 0 || parting.items->call->time < earliest.items->call->time)) {
            ARRAY_FREE(&kept);
            kept = votes;
            earliest = parting;
        } else {
            ARRAY_FREE(&votes);
        }
    }
    blame_minorities(earliest, hangs);
    ARRAY_FREE(&kept);
}

/* ---- Calls that match in all but their source lines ---- */

static struct recorded_calls calls_in(const struct job_group *group, const struct dump *dump) {
    FOR_EACH(member, &group->members) {
        if (member->dump == dump) {
            return collectives_of(member);
        }
    }
    return (struct recorded_calls){0};
}

static const struct job_group *group_of(const struct job *job, struct cited_call cited) {
    FOR_EACH(group, &job->groups) {
        FOR_EACH(member, &group->members) {
            if (member->recorded == &cited.dump->groups.items[cited.call->group]) {
                return group;
            }
        }
    }
    return NULL;
}

void job_find_shift(const struct job *job, struct hang *hang) {
    const struct recorded_call *ahead = hang->expected.call;
    if (hang->cause != HANG_NO_CALL || !ahead || ahead->is_transfer || !hang->own.call ||
        hang->ranks.count == hang->others.count) {
        return;
    }
    const struct job_group *group = group_of(job, hang->expected);
    if (!group) {
        return;
    }
    const struct recorded_calls more = calls_in(group, hang->expected.dump);
    const struct recorded_calls fewer = calls_in(group, hang->own.dump);
    /* Goes back for as long as the rank that is behind made each call one number earlier. */
    size_t end = fewer.count;
    while (end > 0 && ahead > more.items && fewer.items[end - 1].sequence + 1 == ahead->sequence &&
           have_one_source(&fewer.items[end - 1], ahead)) {
        end--;
        ahead--;
    }
    if (end == fewer.count || !ahead->file || have_one_source(&fewer.items[end], ahead) ||
        fewer.items[end].sequence != ahead->sequence ||
        (end > 0 && ahead > more.items && !have_one_source(&fewer.items[end - 1], ahead - 1))) {
        return;
    }
    hang->cause = HANG_OTHER_CALL;
    hang->own.call = &fewer.items[end];
    hang->expected.call = ahead;
    if (hang->others.count < hang->ranks.count) {
        *hang = (struct hang){.cause = HANG_OTHER_CALL,
                              .ranks = hang->others,
                              .own = hang->expected,
                              .others = hang->ranks,
                              .expected = hang->own};
    }
}
