/*
 * Some traces list a rank's groups, but do not say which of them a collective used. Those are
 * matched over all ranks first. Ranks that were never in it at the same time cannot have shared it.
 */
#include "rondo/analyze/causes/causes.h"

/* A member, in one of the groups that it may have used. */
struct candidate {
    const struct group *group;
    struct member *member;
};

NAMED_ARRAY(candidates, struct candidate);

static bool has_unknown_group(const struct member *member) {
    const struct traits *traits = &member->collective->traits;
    return traits->group == 0 && traits->group_size == UNKNOWN && member->rank->groups.count > 0;
}

/* Only the ranks of one host are sure to share a clock. */
static bool is_on_one_host(const struct match *match) {
    const char *first = match->items->rank->host;
    FOR_EACH(member, match) {
        if (!first || !member->rank->host || strcmp(first, member->rank->host) != 0) {
            return false;
        }
    }
    return true;
}

static struct interval on_wall_clock(const struct member *member) {
    const struct trace *trace = member->rank->trace;
    const int64_t shift = add_times(trace->span_shift, trace->base_time);
    const struct interval time = member->collective->time;
    return (struct interval){add_times(time.start, shift), add_times(time.end, shift)};
}

static bool were_together(const struct match *match) {
    struct interval shared = on_wall_clock(match->items);
    FOR_EACH(member, match) {
        shared = intersection(shared, on_wall_clock(member));
    }
    return shared.start <= shared.end;
}

static int largest_group_first(const void *left, const void *right) {
    const struct candidate *a = left;
    const struct candidate *b = right;
    ORDER_BY(b->group->size, a->group->size);
    ORDER_BY(a->group->id, b->group->id);
    return 0;
}

/* Gives the members their group, if all of it was together and none has another yet. */
static void try_group(const struct candidate *first, size_t count) {
    struct interval shared = on_wall_clock(first->member);
    bool is_free = true;
    for (size_t i = 0; i < count; i++) {
        shared = intersection(shared, on_wall_clock(first[i].member));
        is_free &= first[i].member->collective->traits.group == 0;
    }
    for (size_t i = 0; i < count && is_free && shared.start <= shared.end; i++) {
        first[i].member->collective->traits.group = first->group->id;
        first[i].member->collective->traits.group_size = first->group->size;
    }
}

static void assign_groups(const struct match *match) {
    struct candidates all = {0};
    FOR_EACH(member, match) {
        FOR_EACH(group, &member->rank->groups) {
            if (group->size > 1) {
                ARRAY_ADD(&all, (struct candidate){group, member});
            }
        }
    }
    ARRAY_SORT(&all, largest_group_first);
    for (size_t first = 0, end = 0; first < all.count; first = end) {
        while (end < all.count && all.items[end].group->id == all.items[first].group->id) {
            end++;
        }
        try_group(&all.items[first], end - first);
    }
    ARRAY_FREE(&all);
}

static int by_group_and_rank(const void *left, const void *right) {
    const struct member *a = left;
    const struct member *b = right;
    ORDER_BY(a->collective->traits.group, b->collective->traits.group);
    ORDER_BY(a->rank, b->rank);
    return 0;
}

void infer_groups(struct matches *matches, struct analysis *analysis) {
    struct matches split = {0};
    FOR_EACH(match, &matches->matches) {
        const bool is_unknown = has_unknown_group(match->items) && match->count > 2;
        analysis->doubts.has_unknown_groups |= is_unknown;
        if (!is_unknown || !is_synchronising(match->items->collective->traits.kind) ||
            !is_on_one_host(match) || were_together(match)) {
            ARRAY_ADD(&split.matches, *match);
            continue;
        }
        assign_groups(match);
        ARRAY_SORT(match, by_group_and_rank);
        for (size_t first = 0, end = 0; first < match->count; first = end) {
            const uint64_t group = match->items[first].collective->traits.group;
            while (end < match->count && match->items[end].collective->traits.group == group) {
                end++;
            }
            if (group != 0 && end - first > 1) {
                ARRAY_ADD(&split.matches, (struct match){&match->items[first], end - first});
            }
        }
    }
    ARRAY_FREE(&matches->matches);
    matches->matches = split.matches;
    if (analysis->doubts.has_unknown_groups) {
        add_message(&analysis->warnings,
                    "the groups of some collectives are unknown, as the traces do not name them: "
                    "each is taken to be among all the ranks, unless its times rule that out");
    }
}
