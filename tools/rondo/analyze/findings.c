/* Says in plain words what the figures show. */
#include "rondo/analyze/words.h"
#include "util/util.h"

#include <inttypes.h>
#include <math.h>

enum {
    MOST_NAMED = 3, /* stragglers, late arrivals or links that get a sentence each */
    MOST_REASONS_NAMED = 2,
    UNEVEN_DIVISOR = 10 /* of the step time */
};

static void add_text(struct analysis *analysis, const struct text *text) {
    add_message(&analysis->findings, "%s", text->string);
}

/* ---- Where the time went ---- */

/* Summed over the ranks. */
struct totals {
    double step;
    double communication;
    double overlap;
    double others;
    double copies;
    double host_wait;
    double transferring;
    double waiting;
    bool has_computation;
    bool has_kernels;
    bool has_matches;
};

static struct totals total_of(const struct analysis *analysis) {
    struct totals totals = {0};
    FOR_EACH(rank, &analysis->ranks) {
        totals.step += (double)rank->all.step;
        totals.communication += (double)rank->all.communication;
        totals.overlap += (double)rank->all.overlap;
        totals.others += (double)rank->all.others;
        totals.copies += (double)rank->all.copies;
        totals.host_wait += (double)rank->all.host_wait;
        totals.transferring += (double)rank->transferring;
        totals.waiting += (double)rank->waiting;
        totals.has_computation |= rank->all.computation > 0;
        totals.has_kernels |= rank->has_kernels;
        totals.has_matches |= rank->matched_calls > 0;
    }
    return totals;
}

static void describe_steps(struct messages *findings, const struct totals *totals) {
    const double share = percent(totals->communication, totals->step);
    if (totals->communication == 0 && !totals->has_kernels) {
        add_message(findings, "No communication was found: the trace has no kernels and no "
                              "collective spans. Its profiler may not record them.");
    } else if (totals->communication == 0) {
        add_message(findings,
                    "No communication was found. If a custom kernel does it, name that with "
                    "--communication.");
    } else if (!totals->has_computation) {
        add_message(
            findings,
            "Communication takes %.1f%% of the step time. No computation was recorded, so the "
            "overlap is unknown.",
            share);
    } else {
        add_message(
            findings,
            "Communication takes %.1f%% of the step time. Computation hides %.1f%% of it, which "
            "leaves %.1f%% of the step time exposed.",
            share, percent(totals->overlap, totals->communication),
            percent(totals->communication - totals->overlap, totals->step));
    }
}

static void describe_others(struct analysis *analysis, const struct totals *totals) {
    const double share = percent(totals->others, totals->step);
    if (!totals->has_computation || share < 25) {
        return;
    }
    struct text text = {0};
    text_add(&text, "%.1f%% of the step time is neither communication nor computation", share);
    if (totals->copies + totals->host_wait == 0) {
        text_add(&text, ", but idle or untraced, as in loading data.");
    } else {
        text_add(&text,
                 ": %.1f%% is copies, %.1f%% is waiting for the host to launch work, and %.1f%% is "
                 "idle or untraced.",
                 percent(totals->copies, totals->step), percent(totals->host_wait, totals->step),
                 percent(totals->others - totals->copies - totals->host_wait, totals->step));
    }
    add_text(analysis, &text);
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
        add_message(&analysis->findings,
                    "The costliest kind is %s, with %.1f%% of the time in collectives.",
                    kind_name(heaviest), percent(times[heaviest], total));
    }
}

static void describe_exposure(struct analysis *analysis) {
    const struct group_figures *worst = NULL;
    double total = 0;
    FOR_EACH(group, &analysis->groups) {
        total += (double)group->all.exposed;
        worst = !worst || group->kinds.items->exposed > worst->kinds.items->exposed ? group : worst;
    }
    if (analysis->groups.count > 1 && worst && total > 0) {
        struct text text = {0};
        text_add(&text, "The most exposed is %s in the group ",
                 kind_name(worst->kinds.items->kind));
        text_add_group(&text, worst);
        text_add(&text, ", with %.1f%% of the exposed time.",
                 percent((double)worst->kinds.items->exposed, total));
        add_text(analysis, &text);
    }
}

/* ---- Who is late, and why ---- */

static void add_reasons(struct text *text, const struct reasons *reasons) {
    for (size_t i = 0; i < min_size(reasons->count, MOST_REASONS_NAMED); i++) {
        const struct reason *reason = &reasons->items[i];
        text_add(text, i == 0 ? " There " : "; ");
        text_add_activity(text, &reason->activity);
        text_add(text, " took %s, against %s on other ranks",
                 time_in_words(reason->activity.time).text, time_in_words(reason->usual_time).text);
    }
    text_add(text, "%s", reasons->count > 0 ? "." : "");
}

static void explain_straggler(struct analysis *analysis, const struct straggler *straggler) {
    const struct rank *rank = straggler->rank;
    struct rank_numbers steps = late_steps(rank);
    struct text text = {0};
    text_add_rank(&text, rank);
    if (is_marked(rank->steps.items)) {
        text_add(&text, " was late in ");
        text_add_steps(&text, rank, &steps);
        text_add(&text, ", by %s a step.", time_in_words(straggler->loss).text);
    } else {
        text_add(&text, " was late again and again.");
    }
    add_reasons(&text, &straggler->reasons);
    if (rank->iterations.count == 1) {
        text_add(&text, " One step cannot tell whether that recurs.");
    }
    add_text(analysis, &text);
    ARRAY_FREE(&steps);
}

/* A delay may lie between the marks of two steps, so that time counts too. */
static double share_of_delay(const struct rank *rank) {
    double length = 0;
    FOR_EACH(iteration, &rank->iterations) {
        length += iteration->part == SETUP ? 0 : (double)length_of(iteration->time);
    }
    return percent((double)rank->delay, fmax(length, (double)rank->all.step));
}

static void name_straggler(struct analysis *analysis, const struct rank *rank) {
    struct text text = {0};
    text_add_rank(&text, rank);
    text_add(&text, " is a straggler: ");
    if (rank->is_in_pipeline) {
        text_add(&text, "it took longer than the other ranks in the pipeline");
    } else if (rank->is_delay_own_time) {
        text_add(&text, "it took longer than the other ranks");
    } else if (analysis->stragglers.count > 1) {
        text_add(&text, "it held the collectives up");
    } else {
        text_add(&text, "it came last to %" PRId64 " of %" PRId64 " collectives and held them up",
                 rank->last_arrivals, rank->matched_calls);
    }
    text_add(&text, " by %s, %.1f%% of its step time.", time_in_words(rank->delay).text,
             share_of_delay(rank));
    if (analysis->stragglers.count == 1 && !rank->is_delay_own_time) {
        text_add(&text, " The other ranks waited %s for it in all.",
                 time_in_words(rank->caused_waiting).text);
    }
    add_text(analysis, &text);
}

static void name_many_stragglers(struct analysis *analysis) {
    struct rank_numbers numbers = straggler_numbers(analysis);
    const struct rank *worst = analysis->stragglers.items->rank;
    struct text text = {0};
    text_add(&text, "Ranks ");
    text_add_ranks(&text, &numbers);
    text_add(&text, " are stragglers. The worst is ");
    text_add_rank(&text, worst);
    text_add(&text, ", which held the others up by %s, %.1f%% of its step time.",
             time_in_words(worst->delay).text, share_of_delay(worst));
    add_text(analysis, &text);
    ARRAY_FREE(&numbers);
}

static void describe_stragglers(struct analysis *analysis) {
    if (analysis->stragglers.count > MOST_NAMED) {
        name_many_stragglers(analysis);
        explain_straggler(analysis, analysis->stragglers.items);
    } else {
        FOR_EACH(straggler, &analysis->stragglers) {
            name_straggler(analysis, straggler->rank);
            explain_straggler(analysis, straggler);
        }
    }
    if (analysis->slow_hosts.count > 0) {
        struct text text = {0};
        text_add(&text, "Every rank on %s ",
                 analysis->slow_hosts.count == 1 ? "the host" : "the hosts");
        for (size_t i = 0; i < min_size(analysis->slow_hosts.count, MOST_NAMED); i++) {
            text_add(&text, "%s", i == 0 ? "" : ", ");
            text_add_name(&text, analysis->slow_hosts.items[i]);
        }
        if (analysis->slow_hosts.count > MOST_NAMED) {
            text_add(&text, " and %zu more", analysis->slow_hosts.count - MOST_NAMED);
        }
        text_add(&text, " is a straggler, so look for a cause that a host's ranks share.");
        add_text(analysis, &text);
    }
}

static void describe_heavy_stages(struct analysis *analysis) {
    for (size_t i = 0; i < min_size(analysis->heavy_stages.count, MOST_NAMED); i++) {
        const struct heavy_stage *stage = &analysis->heavy_stages.items[i];
        struct text text = {0};
        text_add(&text, "The pipeline's stage on ranks ");
        text_add_ranks(&text, &stage->ranks);
        text_add(&text, " holds the others up");
        if (analysis->has_marks) {
            text_add(&text, ", by %s a step", time_in_words(stage->loss).text);
        }
        text_add(&text, ". Either it has more work, or all of its ranks are slow.");
        add_text(analysis, &text);
    }
}

static void describe_late_arrivals(struct analysis *analysis) {
    const size_t count = analysis->late_arrivals.count;
    for (size_t i = 0; i < min_size(count, MOST_NAMED); i++) {
        const struct late_arrival *late = &analysis->late_arrivals.items[i];
        const struct step *step = &late->rank->steps.items[late->iteration->step];
        struct text text = {0};
        text_add_rank(&text, late->rank);
        text_add(&text, late->is_at_start ? " started late" : " was late once");
        if (!late->is_at_start && is_marked(step)) {
            text_add(&text, ", in step ");
            text_add_name(&text, step->label);
        }
        text_add(&text, ", by %s, which is a one-off delay.", time_in_words(late->delay).text);
        add_reasons(&text, &late->reasons);
        if (i + 1 == MOST_NAMED && count > MOST_NAMED) {
            text_add(&text, " --format json lists all %zu such delays.", count);
        }
        add_text(analysis, &text);
    }
}

/* ---- Links ---- */

static bool share_host(const struct rank *a, const struct rank *b, bool by_name) {
    return a == b || (by_name && a->host && b->host && strcmp(a->host, b->host) == 0);
}

/* Whether every slow link has an end at the rank; or, by name, just one end at its host. */
static bool is_common_end(const struct analysis *analysis, const struct rank *rank, bool by_name) {
    FOR_EACH(link, &analysis->slow_links) {
        if (share_host(rank, link->from, by_name) == share_host(rank, link->to, by_name)) {
            return false;
        }
    }
    return true;
}

static void add_link(struct text *text, const struct slow_link *link) {
    text_add(text, "link from ");
    text_add_rank(text, link->from);
    text_add(text, " to ");
    text_add_rank(text, link->to);
}

static void add_rates(struct text *text, const struct slow_link *link) {
    text_add(text, " carries %.3g GB/s, where others carry %.3g.", link->rate, link->usual_rate);
}

/* Returns false if the slow links have no one end in common. */
static bool describe_common_end(struct analysis *analysis, bool by_name) {
    const struct slow_link *worst = analysis->slow_links.items;
    const bool is_sender = is_common_end(analysis, worst->from, by_name);
    if (is_sender == is_common_end(analysis, worst->to, by_name)) {
        return false;
    }
    const struct rank *rank = is_sender ? worst->from : worst->to;
    struct text text = {0};
    text_add(&text, "The network of ");
    if (by_name) {
        text_add(&text, "the host ");
        text_add_name(&text, rank->host);
    } else {
        text_add_rank(&text, rank);
    }
    text_add(&text, " is slow: all %zu slow links begin or end there. The worst",
             analysis->slow_links.count);
    add_rates(&text, worst);
    add_text(analysis, &text);
    return true;
}

static void describe_links(struct analysis *analysis) {
    const size_t count = analysis->slow_links.count;
    if (count == 0 || describe_common_end(analysis, false) || describe_common_end(analysis, true)) {
        return;
    }
    for (size_t i = 0; i < min_size(count, MOST_NAMED); i++) {
        struct text text = {0};
        text_add(&text, "The ");
        add_link(&text, &analysis->slow_links.items[i]);
        text_add(&text, " is slow: it");
        add_rates(&text, &analysis->slow_links.items[i]);
        if (i + 1 == MOST_NAMED && count > MOST_NAMED) {
            text_add(&text, " --format json lists all %zu slow links.", count);
        }
        add_text(analysis, &text);
    }
}

/* ---- What cannot be told, and what mending would gain ---- */

static void describe_doubts(struct analysis *analysis) {
    const struct rank_numbers *uncompared = &analysis->doubts.uncompared;
    if (lacks_ranks(analysis)) {
        add_message(&analysis->findings,
                    "Only %zu of %d ranks are here, so it cannot be told whether a missing one is "
                    "slow. Waits for those count as transfer.",
                    analysis->ranks.count, analysis->job_size);
    }
    if (uncompared->count > 0) {
        struct text text = {0};
        text_add(&text, "It cannot be told whether %s ", uncompared->count == 1 ? "rank" : "ranks");
        text_add_ranks(&text, uncompared);
        text_add(&text,
                 " held the job up: too few steps and collectives there match the other ranks'.");
        add_text(analysis, &text);
    }
    if (analysis->doubts.has_unmatched_transfers) {
        add_message(&analysis->findings,
                    "Sends and receives could not be matched, so it cannot be told whom they "
                    "waited for. The ranks are compared by their own work alone.");
    }
    if (analysis->doubts.has_unmatched_collectives) {
        add_message(&analysis->findings, "Some collectives could not be matched across the ranks, "
                                         "so it cannot be told whom they waited for.");
    }
}

/* Returns false if no rank is early. */
static bool describe_early_ranks(struct analysis *analysis) {
    struct rank_numbers early = {0};
    struct rank_numbers others = {0};
    FOR_EACH(rank, &analysis->ranks) {
        struct rank_numbers *list = rank->is_early ? &early : &others;
        ARRAY_ADD(list, rank->number);
    }
    const bool has_any = early.count > 0;
    if (has_any) {
        struct text text = {0};
        text_add(&text, early.count == 1 ? "Rank " : "Ranks ");
        text_add_ranks(&text, &early);
        text_add(&text, " %s for most of the others. Either there is less work there, or ranks ",
                 early.count == 1 ? "waits" : "wait");
        text_add_ranks(&text, &others);
        text_add(&text, " are slow.");
        add_text(analysis, &text);
    }
    ARRAY_FREE(&early);
    ARRAY_FREE(&others);
    return has_any;
}

/* Whether the ranks differ by enough to matter, beyond the delays that are named. */
static bool are_ranks_uneven(const struct analysis *analysis) {
    const int64_t *times = analysis->step_times;
    return times[WITH_EVEN_RANKS] != UNKNOWN &&
           times[WITHOUT_STRAGGLERS] - times[WITH_EVEN_RANKS] > times[AS_RECORDED] / UNEVEN_DIVISOR;
}

static void describe_transfers(struct analysis *analysis, const struct totals *totals) {
    if (totals->transferring <= totals->step / 2 || analysis->slow_links.count > 0) {
        return;
    }
    const struct slow_link *suspect = &analysis->suspect_link;
    struct text text = {0};
    text_add(&text, "Transfers take over half of the step time. ");
    if (suspect->from) {
        text_add(&text, "The ");
        add_link(&text, suspect);
        text_add(&text, " may be to blame: it");
        add_rates(&text, suspect);
    } else if (analysis->has_compared_links) {
        text_add(&text, "No link stands out, so the network may be slow as a whole.");
    } else {
        text_add(&text, "Only Rondo's own traces of several hosts can show whether one link is "
                        "slower than others.");
    }
    add_text(analysis, &text);
}

/* A rank may come last only because it began the step last, for a reason that is not recorded. */
static void describe_single_step(struct analysis *analysis, const struct totals *totals) {
    const struct rank *awaited = analysis->ranks.items;
    FOR_EACH(rank, &analysis->ranks) {
        awaited = rank->caused_waiting > awaited->caused_waiting ? rank : awaited;
    }
    struct text text = {0};
    text_add(&text, "One step cannot tell whether a rank is slow: record several.");
    if ((double)awaited->caused_waiting > totals->step / UNEVEN_DIVISOR &&
        !awaited->is_in_pipeline) {
        text_add(&text, " In this one the others waited most for ");
        text_add_rank(&text, awaited);
        text_add(&text, ", %s in all: it came last to %" PRId64 " of %" PRId64 " collectives.",
                 time_in_words(awaited->caused_waiting).text, awaited->last_arrivals,
                 awaited->matched_calls);
    }
    add_text(analysis, &text);
}

static void describe_job_without_stragglers(struct analysis *analysis,
                                            const struct totals *totals) {
    struct messages *findings = &analysis->findings;
    if (describe_early_ranks(analysis)) {
        return;
    }
    if (analysis->laggard) {
        struct text text = {0};
        text_add(&text, "No rank loses a tenth of the step time, but ");
        text_add_rank(&text, analysis->laggard);
        text_add(&text, " keeps losing a little: it held the others up by %s in all.",
                 time_in_words(analysis->laggard->delay).text);
        add_text(analysis, &text);
        return;
    }
    if (has_single_step(analysis)) {
        describe_single_step(analysis, totals);
    } else {
        add_message(
            findings, "No rank stands out as slow%s%s.",
            analysis->late_arrivals.count + analysis->heavy_stages.count > 0 ? " otherwise" : "",
            are_ranks_uneven(analysis) ? ", but different ranks are late in different steps" : "");
    }
    describe_transfers(analysis, totals);
}

static void describe_gains(struct analysis *analysis) {
    const int64_t *times = analysis->step_times;
    const bool has_stragglers = analysis->stragglers.count > 0;
    const bool has_late_ranks = has_stragglers || times[WITHOUT_STRAGGLERS] < times[AS_RECORDED];
    const bool applies[SCENARIO_COUNT] = {
        [WITHOUT_STRAGGLERS] = has_late_ranks,
        [WITH_EVEN_RANKS] = !has_stragglers && (analysis->laggard || are_ranks_uneven(analysis)),
        [WITHOUT_SLOW_LINKS] = analysis->slow_links.count > 0,
        [FREE_COMMUNICATION] = !lacks_ranks(analysis) || analysis->ranks.count == 1};
    const char *const conditions[SCENARIO_COUNT] = {
        [WITHOUT_STRAGGLERS] =
            has_stragglers ? "without the stragglers" : "without the one-off delays",
        [WITH_EVEN_RANKS] = "with all ranks even",
        [WITHOUT_SLOW_LINKS] = "without the slow links",
        [FREE_COMMUNICATION] = "with communication free"};
    struct text text = {0};
    for (int i = 0; i < SCENARIO_COUNT; i++) {
        if (!applies[i] || times[i] == UNKNOWN) {
            continue;
        }
        if (text.length == 0) {
            text_add(&text, "%s takes %s", analysis->has_marks ? "A step" : "The recording",
                     time_in_words(times[AS_RECORDED]).text);
            if (analysis->startup_step) {
                text_add(&text, ", not counting the first");
            }
            text_add(&text, ". It would take ");
        } else {
            text_add(&text, ", or ");
        }
        text_add(&text, "%s (%+.0f%%) %s", time_in_words(times[i]).text,
                 percent((double)(times[i] - times[AS_RECORDED]), (double)times[AS_RECORDED]),
                 conditions[i]);
    }
    if (text.length > 0) {
        text_add(&text, ".");
        add_text(analysis, &text);
    }
}

static void describe_ranks(struct analysis *analysis, const struct totals *totals) {
    if (totals->has_matches) {
        add_message(&analysis->findings,
                    "Waiting for the last rank is %.1f%% of the time in collectives.",
                    percent(totals->waiting, totals->waiting + totals->transferring));
    }
    describe_links(analysis);
    if (!analysis->has_compared_ranks) {
        add_message(&analysis->findings, "Stragglers cannot be told: %s.",
                    analysis->ranks.count == 1 ? "that takes the traces of two or more ranks"
                    : totals->has_matches      ? "the ranks have no step in common"
                                               : "no collective could be matched across the ranks");
        return;
    }
    describe_stragglers(analysis);
    describe_heavy_stages(analysis);
    describe_late_arrivals(analysis);
    describe_doubts(analysis);
    if (is_whole(analysis) && analysis->stragglers.count == 0) {
        describe_job_without_stragglers(analysis, totals);
    }
}

void add_findings(struct analysis *analysis) {
    const struct totals totals = total_of(analysis);
    describe_steps(&analysis->findings, &totals);
    describe_others(analysis, &totals);
    if (totals.communication > 0) {
        describe_collectives(analysis);
        describe_exposure(analysis);
        describe_ranks(analysis, &totals);
        describe_gains(analysis);
    }
}
