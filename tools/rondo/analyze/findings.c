/* Says in plain words what the figures show. */
#include "rondo/analyze/analysis.h"
#include "rondo/analyze/units.h"

#include <inttypes.h>

/* Summed over the ranks. */
struct totals {
    double step;
    double communication;
    double overlap;
    double others;
    double transferring;
    double waiting;
    bool has_computation;
    bool has_matches;
};

static struct totals total_of(const struct analysis *analysis) {
    struct totals totals = {0};
    FOR_EACH(rank, &analysis->ranks) {
        totals.step += (double)rank->all.step;
        totals.communication += (double)rank->all.communication;
        totals.overlap += (double)rank->all.overlap;
        totals.others += (double)rank->all.others;
        totals.transferring += (double)rank->transferring;
        totals.waiting += (double)rank->waiting;
        totals.has_computation |= rank->all.computation > 0;
        totals.has_matches |= rank->matched_calls > 0;
    }
    return totals;
}

static void describe_steps(struct notes *findings, const struct totals *totals) {
    const double share = percent(totals->communication, totals->step);
    if (totals->communication == 0) {
        note(findings, "No communication was found. If a custom kernel does it, name that with "
                       "--communication.");
    } else if (!totals->has_computation) {
        note(findings,
             "Communication takes %.1f%% of the step time. No computation was recorded, so the "
             "overlap is unknown.",
             share);
    } else {
        note(findings,
             "Communication takes %.1f%% of the step time. Computation hides %.1f%% of it, which "
             "leaves %.1f%% of the step time exposed.",
             share, percent(totals->overlap, totals->communication),
             percent(totals->communication - totals->overlap, totals->step));
    }
    if (totals->has_computation && percent(totals->others, totals->step) >= 25) {
        note(findings,
             "%.1f%% of the step time is neither communication nor computation: look at data "
             "loading, copies and launch overhead.",
             percent(totals->others, totals->step));
    }
}

static void describe_collectives(struct analysis *analysis) {
    double times[KIND_OTHER + 1] = {0};
    double total = 0;
    int heaviest = 0;
    FOR_EACH(row, &analysis->bandwidths) {
        times[row->kind] += (double)row->time;
        total += (double)row->time;
        heaviest = times[row->kind] > times[heaviest] ? row->kind : heaviest;
    }
    if (times[heaviest] < total && heaviest != KIND_OTHER) {
        note(&analysis->findings,
             "The costliest kind is %s, with %.1f%% of the time in collectives.",
             kind_name(heaviest), percent(times[heaviest], total));
    }
}

static void describe_stragglers(struct analysis *analysis, const struct totals *totals) {
    struct notes *findings = &analysis->findings;
    if (!totals->has_matches) {
        note(findings, "Stragglers cannot be told: %s.",
             analysis->ranks.count == 1 ? "that takes the traces of two or more ranks"
                                        : "no collective could be matched across the ranks");
        return;
    }
    note(findings, "Waiting for the last rank is %.1f%% of the time in collectives.",
         percent(totals->waiting, totals->waiting + totals->transferring));
    FOR_EACH(straggler, &analysis->stragglers) {
        const struct rank *rank = *straggler;
        note(findings,
             "Rank %d is a straggler: it came last to %" PRId64 " of %" PRId64
             " collectives and held them up by %s, %.1f%% of its step time. The other ranks waited "
             "%s for it in all.",
             rank->number, rank->last_arrivals, rank->matched_calls,
             time_in_words(rank->delay).text, percent((double)rank->delay, (double)rank->all.step),
             time_in_words(rank->caused_waiting).text);
    }
    if (analysis->stragglers.count == 0) {
        note(findings, "No rank stands out as slow.");
    }
}

void add_findings(struct analysis *analysis) {
    const struct totals totals = total_of(analysis);
    describe_steps(&analysis->findings, &totals);
    if (totals.communication > 0) {
        describe_collectives(analysis);
        describe_stragglers(analysis, &totals);
    }
}
