/* Sets each rank's periods beside those of the ranks that it works with, and finds the time lost.
 */
#include "rondo/analyze/causes/causes.h"
#include "util/util.h"

static int by_column(const void *left, const void *right) {
    const struct cell *a = left;
    const struct cell *b = right;
    ORDER_BY(a->team, b->team);
    ORDER_BY(a->period->part, b->period->part);
    ORDER_BY(a->period->parts, b->period->parts);
    return strcmp(a->rank->steps.items[a->period->step].label,
                  b->rank->steps.items[b->period->step].label);
}

static int by_column_and_own_time(const void *left, const void *right) {
    const struct cell *a = left;
    const struct cell *b = right;
    const int column = by_column(a, b);
    ORDER_BY(column, 0);
    ORDER_BY(a->period->own, b->period->own);
    ORDER_BY(a->rank, b->rank);
    return 0;
}

static int64_t start_of(const struct cell *cell) {
    return on_common_clock(cell->rank, cell->period->time.start);
}

/* A rank that starts early and then idles as long, as in setting up, is neither late nor slow. */
static void find_late_starts(const struct column *column) {
    struct times starts = {0};
    struct times ends = {0};
    int64_t longest = 0;
    FOR_EACH(cell, column) {
        longest = max_time(longest, length_of(cell->period->time));
        if (cell->period->follows_break) {
            ARRAY_ADD(&starts, start_of(cell));
            ARRAY_ADD(&ends, add_times(start_of(cell), cell->period->own));
        }
    }
    const int64_t usual_start = starts.count > 0 ? times_lower_median(&starts) : 0;
    const int64_t usual_end = ends.count > 0 ? times_lower_median(&ends) : 0;
    FOR_EACH(cell, column) {
        struct period *period = cell->period;
        if (!period->follows_break || starts.count < 2) {
            continue;
        }
        const int64_t start = start_of(cell);
        const int64_t lag = length_of((struct interval){usual_end, add_times(start, period->own)});
        period->late_start = min_time(lag, length_of((struct interval){usual_start, start}));
        /* This trusts the clocks, so it is left to pipelines, where nothing else confirms a loss.
         */
        if (cell->rank->is_in_pipeline) {
            period->loss = min_time(period->loss, lag - period->late_start);
        }
        /* A clock that is off makes nobody wait, and nobody's step longer. */
        const bool has_waits = !cell->rank->is_in_pipeline || !cell->rank->has_unknown_peers;
        period->late_start = min_time(
            period->late_start, has_waits ? period->held_up : longest - length_of(period->time));
    }
    ARRAY_FREE(&starts);
    ARRAY_FREE(&ends);
}

/* The medians are those on the fast side, so up to half of the ranks can stand out. */
static void measure_column(const struct column *column, int number) {
    struct times lengths = {0};
    FOR_EACH(cell, column) {
        ARRAY_ADD(&lengths, cell->period->last_unawaited);
    }
    times_sort(&lengths);
    FOR_EACH(cell, column) {
        struct period *period = cell->period;
        period->column = number;
        period->usual_own = column->items[(column->count - 1) / 2].period->own;
        period->usual_last_unawaited = lengths.items[column->count / 2];
        period->loss = max_time(0, period->own - period->usual_own);
    }
    ARRAY_FREE(&lengths);
    find_late_starts(column);
}

/*
 * Outside a pipeline, time counts as lost only as far as others then waited for the rank. What
 * seems to be computation may cover their waits, so the period's last collective is a witness too.
 */
static void confirm_loss(struct rank *rank) {
    int64_t carried = 0; /* what was lost after a period's last collective shows in the next */
    FOR_EACH(period, &rank->periods) {
        const bool has_next = period + 1 < rank->periods.items + rank->periods.count;
        const int64_t held_up = period->held_up - period->late_start;
        const int64_t felt = add_times(held_up, has_next ? period[1].held_up : 0);
        const int64_t explained = period->follows_break ? period->late_start : carried;
        const int64_t covered =
            add_times(period->usual_last_unawaited - period->last_unawaited, -explained);
        carried = period->loss;
        period->loss = max_time(min_time(period->loss, felt), min_time(covered, held_up));
    }
}

static size_t count_compared(const struct rank *rank) {
    size_t count = 0;
    FOR_EACH(period, &rank->periods) {
        count += is_compared(period);
    }
    return count;
}

/* Such a rank's file may be cut off, or number its steps differently. It is as good as missing. */
static void find_uncompared(struct analysis *analysis) {
    size_t most = 0;
    FOR_EACH(rank, &analysis->ranks) {
        most = max_size(most, count_compared(rank));
    }
    analysis->has_compared_ranks = most > 0;
    FOR_EACH(rank, &analysis->ranks) {
        if (2 * count_compared(rank) < most) {
            ARRAY_ADD(&analysis->doubts.uncompared, rank->number);
        }
    }
}

void columns_find(struct columns *columns, struct analysis *analysis,
                  const struct matches *matches) {
    struct ranks *ranks = &analysis->ranks;
    columns->teams = find_teams(analysis, matches);
    FOR_EACH(rank, ranks) {
        FOR_EACH(period, &rank->periods) {
            ARRAY_ADD(&columns->cells,
                      (struct cell){rank, period, columns->teams[rank - ranks->items]});
        }
    }
    ARRAY_SORT(&columns->cells, by_column_and_own_time);
    struct cell *cells = columns->cells.items;
    for (size_t first = 0, end = 0; first < columns->cells.count; first = end) {
        bool has_several_ranks = false;
        for (; end < columns->cells.count && by_column(&cells[first], &cells[end]) == 0; end++) {
            has_several_ranks |= cells[end].rank != cells[first].rank;
        }
        if (has_several_ranks) {
            const struct column column = {&cells[first], end - first};
            measure_column(&column, (int)columns->columns.count);
            ARRAY_ADD(&columns->columns, column);
        }
    }
    FOR_EACH(rank, ranks) {
        if (!rank->is_in_pipeline) {
            confirm_loss(rank);
        }
    }
    find_uncompared(analysis);
}

void columns_free(struct columns *columns) {
    ARRAY_FREE(&columns->cells);
    ARRAY_FREE(&columns->columns);
    free(columns->teams);
}
