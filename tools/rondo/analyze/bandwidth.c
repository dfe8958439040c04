/* Adds up the collectives by kind and size. Sizes and bandwidths are as in nccl-tests. */
#include "rondo/analyze/analysis.h"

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
    LIST_SORT(&analysis->bandwidths, by_kind_and_size);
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
            LIST_ADD(&analysis->bandwidths, row_of(collective));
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
