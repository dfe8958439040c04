/* Adds up the collectives by kind and size, and says in plain words what the figures show. */
#include "rondo/analyze/analysis.h"

#include <inttypes.h>
#include <stdio.h>

/* ---- Bandwidth, with sizes and factors as in nccl-tests ---- */

static int by_kind_and_size(const void *left, const void *right) {
    const struct bandwidth *a = left;
    const struct bandwidth *b = right;
    ORDER_BY(a->kind, b->kind);
    ORDER_BY(a->group_size, b->group_size);
    ORDER_BY(a->bytes, b->bytes);
    return 0;
}

static struct bandwidth row_of(const struct collective *collective) {
    const struct traits *traits = &collective->traits;
    const int64_t time = length_of(collective->time);
    return (struct bandwidth){
        .kind = traits->kind,
        .group_size = traits->group_size,
        .bytes = multiply_sizes(traits->bytes, traits->is_per_rank ? traits->group_size : 1),
        .calls = 1,
        .time = time,
        .transfer_time = time - max_time(collective->wait, 0)};
}

static void fold_equal_rows(struct analysis *analysis) {
    ARRAY_SORT(&analysis->bandwidths, by_kind_and_size);
    size_t kept = 0;
    FOR_EACH(row, &analysis->bandwidths) {
        struct bandwidth *last = kept > 0 ? &analysis->bandwidths.items[kept - 1] : NULL;
        if (last && by_kind_and_size(last, row) == 0) {
            last->calls += row->calls;
            last->time = add_times(last->time, row->time);
            last->transfer_time = add_times(last->transfer_time, row->transfer_time);
        } else {
            analysis->bandwidths.items[kept++] = *row;
        }
    }
    analysis->bandwidths.count = kept;
}

void add_bandwidths(struct analysis *analysis) {
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(collective, &rank->collectives) {
            ARRAY_ADD(&analysis->bandwidths, row_of(collective));
        }
    }
    fold_equal_rows(analysis);
    FOR_EACH(row, &analysis->bandwidths) {
        if (row->bytes > 0 && row->transfer_time > 0) {
            row->algorithm = (double)row->bytes * (double)row->calls / (double)row->transfer_time;
        }
        if (row->kind >= COLLECTIVE_COUNT && row->kind != KIND_OTHER) {
            row->bus = row->algorithm;
        } else if (row->kind != KIND_OTHER && row->group_size > 0) {
            row->bus = row->algorithm * kind_bus_factor(row->kind, row->group_size);
        }
    }
}

/* ---- Findings ---- */

double percent(double part, double whole) {
    return whole > 0 ? 100 * part / whole : 0;
}

static struct words in_words(int64_t count, const char *const *units, double ratio) {
    double value = (double)count;
    int unit = 0;
    for (; value >= ratio && units[unit + 1]; unit++) {
        value /= ratio;
    }
    const int decimals = unit == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
    struct words words;
    snprintf(words.text, sizeof words.text, "%.*f %s", decimals, value, units[unit]);
    return words;
}

static struct words time_in_words(int64_t time) {
    static const char *const units[] = {"ns", "us", "ms", "s", NULL};
    return in_words(time, units, 1000);
}

struct words size_in_words(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", NULL};
    return bytes < 0 ? (struct words){"-"} : in_words(bytes, units, 1024);
}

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

static void describe_steps(struct messages *findings, const struct totals *totals) {
    const double share = percent(totals->communication, totals->step);
    if (totals->communication == 0) {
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
    if (totals->has_computation && percent(totals->others, totals->step) >= 25) {
        add_message(
            findings,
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
        add_message(&analysis->findings,
                    "The costliest kind is %s, with %.1f%% of the time in collectives.",
                    kind_name(heaviest), percent(times[heaviest], total));
    }
}

static void describe_stragglers(struct analysis *analysis, const struct totals *totals) {
    struct messages *findings = &analysis->findings;
    if (!totals->has_matches) {
        add_message(findings, "Stragglers cannot be told: %s.",
                    analysis->ranks.count == 1 ? "that takes the traces of two or more ranks"
                                               : "no collective could be matched across the ranks");
        return;
    }
    add_message(findings, "Waiting for the last rank is %.1f%% of the time in collectives.",
                percent(totals->waiting, totals->waiting + totals->transferring));
    FOR_EACH(straggler, &analysis->stragglers) {
        const struct rank *rank = *straggler;
        add_message(
            findings,
            "Rank %d is a straggler: it came last to %" PRId64 " of %" PRId64
            " collectives and held them up by %s, %.1f%% of its step time. The other ranks waited "
            "%s for it in all.",
            rank->number, rank->last_arrivals, rank->matched_calls, time_in_words(rank->delay).text,
            percent((double)rank->delay, (double)rank->all.step),
            time_in_words(rank->caused_waiting).text);
    }
    if (analysis->stragglers.count == 0) {
        add_message(findings, "No rank stands out as slow.");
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
