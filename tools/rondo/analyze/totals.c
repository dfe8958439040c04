/* Adds up the collectives of all ranks: by kind and size, and by group. */
#include "rondo/analyze/analysis.h"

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
        .transfer_time = time - max_time(collective->wait, 0),
        .exposed = collective->exposed};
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
            last->exposed = add_times(last->exposed, row->exposed);
        } else {
            analysis->bandwidths.items[kept++] = *row;
        }
    }
    analysis->bandwidths.count = kept;
}

static void add_bandwidths(struct analysis *analysis) {
    size_t folded = 0;
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(collective, &rank->collectives) {
            if (collective->step != NO_STEP) {
                ARRAY_ADD(&analysis->bandwidths, row_of(collective));
            }
        }
        if (analysis->bandwidths.count > 2 * folded) {
            fold_equal_rows(analysis);
            folded = analysis->bandwidths.count;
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

/* ---- Groups ---- */

static void add_call(struct exposure *sum, const struct collective *collective) {
    sum->calls++;
    sum->time = add_times(sum->time, length_of(collective->time));
    sum->waiting = add_times(sum->waiting, max_time(collective->wait, 0));
    sum->exposed = add_times(sum->exposed, collective->exposed);
}

static struct exposure *exposure_of(struct group_figures *group, int kind) {
    FOR_EACH(exposure, &group->kinds) {
        if (exposure->kind == kind) {
            return exposure;
        }
    }
    ARRAY_ADD(&group->kinds, (struct exposure){.kind = kind});
    return &group->kinds.items[group->kinds.count - 1];
}

static void add_to_group(struct hash_table *groups, const struct rank *rank,
                         const struct collective *collective) {
    const uint64_t id = collective->traits.group;
    struct group_figures *group = hash_table_find(groups, id, NULL, NULL);
    if (!group) {
        const struct group *listed = rank_find_group(rank, id);
        group = NEW(struct group_figures);
        *group = (struct group_figures){.id = id,
                                        .name = listed ? listed->name : NULL,
                                        .size = listed ? listed->size : UNKNOWN};
        allocated(hash_table_add(groups, id, group) ? group : NULL);
    }
    if (group->ranks.count == 0 || group->ranks.items[group->ranks.count - 1] != rank->number) {
        ARRAY_ADD(&group->ranks, rank->number);
    }
    add_call(&group->all, collective);
    add_call(exposure_of(group, collective->traits.kind), collective);
}

static int most_exposed_first(const void *left, const void *right) {
    const struct exposure *a = left;
    const struct exposure *b = right;
    ORDER_BY(b->exposed, a->exposed);
    ORDER_BY(b->time, a->time);
    ORDER_BY(a->kind, b->kind);
    return 0;
}

static int most_exposed_group_first(const void *left, const void *right) {
    const struct group_figures *a = left;
    const struct group_figures *b = right;
    const int exposure = most_exposed_first(&a->all, &b->all);
    ORDER_BY(exposure, 0);
    ORDER_BY(a->id, b->id);
    return 0;
}

static void add_groups(struct analysis *analysis) {
    struct hash_table groups = {0};
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(collective, &rank->collectives) {
            if (collective->step != NO_STEP) {
                add_to_group(&groups, rank, collective);
            }
        }
    }
    size_t cursor = 0;
    for (struct group_figures *group; (group = hash_table_next(&groups, &cursor));) {
        ARRAY_SORT(&group->kinds, most_exposed_first);
        ARRAY_ADD(&analysis->groups, *group);
        free(group);
    }
    hash_table_free(&groups);
    ARRAY_SORT(&analysis->groups, most_exposed_group_first);
}

void add_totals(struct analysis *analysis) {
    add_bandwidths(analysis);
    add_groups(analysis);
}
