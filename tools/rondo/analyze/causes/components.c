/*
 * Ranks are compared within their connected component: the ranks that collectives link them with.
 * Components, pipelines and stages are kept as disjoint sets.
 */
#include "rondo/analyze/causes/causes.h"

static int set_of(int *sets, int rank) {
    while (sets[rank] != rank) {
        sets[rank] = sets[sets[rank]];
        rank = sets[rank];
    }
    return rank;
}

static void unite(int *sets, int one, int other) {
    const int set = set_of(sets, one);
    sets[set] = set_of(sets, other);
}

static bool has_transfers(const struct rank *rank, bool to_unknown_peers) {
    FOR_EACH(collective, &rank->collectives) {
        const struct traits *traits = &collective->traits;
        if (is_transfer(traits->kind) && collective->step != NO_STEP && !traits->is_unmatched &&
            (!to_unknown_peers || traits->peer == UNKNOWN)) {
            return true;
        }
    }
    return false;
}

/* A few sends, as for logging, make no pipeline. */
static bool has_pipeline(const struct ranks *ranks) {
    double steps = 0;
    double in_transfers = 0;
    FOR_EACH(rank, ranks) {
        steps += (double)rank->all.step;
        FOR_EACH(collective, &rank->collectives) {
            in_transfers += is_transfer(collective->traits.kind) ? (double)collective->blocked : 0;
        }
    }
    return in_transfers > steps / NOTABLE_DIVISOR;
}

static int *new_sets(size_t count) {
    int *sets = allocated(calloc(count, sizeof *sets));
    for (size_t i = 0; i < count; i++) {
        sets[i] = (int)i;
    }
    return sets;
}

static void unite_members(int *sets, const struct ranks *ranks, const struct match *match) {
    FOR_EACH(member, match) {
        unite(sets, (int)(match->items->rank - ranks->items), (int)(member->rank - ranks->items));
    }
}

/* ---- Stages of several ranks ---- */

/* A stage's ranks make as many calls as each other, and no two of them are in one pipeline. */
static bool is_within_stage(const struct match *match, const struct ranks *ranks, int *pipelines,
                            const struct match **seen_in) {
    bool is_within =
        match->count < ranks->count && !is_transfer(match->items->collective->traits.kind);
    for (size_t i = 0; i < match->count && is_within; i++) {
        const struct rank *rank = match->items[i].rank;
        const int pipeline = set_of(pipelines, (int)(rank - ranks->items));
        is_within = rank->is_in_pipeline && seen_in[pipeline] != match &&
                    rank->collectives.count == match->items->rank->collectives.count;
        seen_in[pipeline] = match;
    }
    return is_within;
}

static int *find_stages(const struct ranks *ranks, const struct matches *matches) {
    int *pipelines = new_sets(ranks->count);
    FOR_EACH(match, &matches->matches) {
        if (is_transfer(match->items->collective->traits.kind)) {
            unite_members(pipelines, ranks, match);
        }
    }
    int *stages = new_sets(ranks->count);
    const struct match **seen_in = allocated(calloc(ranks->count, sizeof(const struct match *)));
    FOR_EACH(match, &matches->matches) {
        if (is_within_stage(match, ranks, pipelines, seen_in)) {
            unite_members(stages, ranks, match);
        }
    }
    free(seen_in);
    free(pipelines);
    return stages;
}

/* The medians of a rank's iterations. */
struct load {
    int rank; /* an index */
    int component;
    int stage;
    int64_t own;
    int64_t length;
};

NAMED_ARRAY(loads, struct load);

static struct load load_of(const struct rank *rank) {
    struct times own = {0};
    struct times lengths = {0};
    FOR_EACH(iteration, &rank->iterations) {
        ARRAY_ADD(&own, iteration->own);
        ARRAY_ADD(&lengths, length_of(iteration->time));
    }
    const struct load load = {.own = times_lower_median(&own),
                              .length = times_lower_median(&lengths)};
    ARRAY_FREE(&own);
    ARRAY_FREE(&lengths);
    return load;
}

static int by_component_and_own_time(const void *left, const void *right) {
    const struct load *a = left;
    const struct load *b = right;
    ORDER_BY(a->component, b->component);
    ORDER_BY(a->own, b->own);
    return 0;
}

static int by_stage_and_rank(const void *left, const void *right) {
    const struct load *a = left;
    const struct load *b = right;
    ORDER_BY(a->stage, b->stage);
    ORDER_BY(a->rank, b->rank);
    return 0;
}

/* A stage whose ranks are all slow more likely has more work, so it is compared apart. */
static void set_heavy_stages_apart(struct analysis *analysis, struct loads component,
                                   int *components) {
    const struct load usual = component.items[(component.count - 1) / 2];
    ARRAY_SORT(&component, by_stage_and_rank);
    for (size_t first = 0, end = 0; first < component.count; first = end) {
        int64_t least = INT64_MAX;
        for (; end < component.count && component.items[end].stage == component.items[first].stage;
             end++) {
            least = min_time(least, component.items[end].own);
        }
        if (end - first < 2 || least - usual.own <= usual.length / STEP_DIVISOR) {
            continue;
        }
        struct heavy_stage stage = {.loss = least - usual.own};
        for (size_t i = first; i < end; i++) {
            components[component.items[i].rank] =
                (int)analysis->ranks.count + component.items[i].stage;
            ARRAY_ADD(&stage.ranks, analysis->ranks.items[component.items[i].rank].number);
        }
        ARRAY_ADD(&analysis->heavy_stages, stage);
    }
}

static void find_heavy_stages(struct analysis *analysis, const struct matches *matches,
                              int *components) {
    const struct ranks *ranks = &analysis->ranks;
    int *stages = find_stages(ranks, matches);
    struct loads all = {0};
    for (int i = 0; i < (int)ranks->count; i++) {
        if (ranks->items[i].iterations.count > 0) {
            struct load load = load_of(&ranks->items[i]);
            load.rank = i;
            load.component = components[i];
            load.stage = set_of(stages, i);
            ARRAY_ADD(&all, load);
        }
    }
    ARRAY_SORT(&all, by_component_and_own_time);
    for (size_t first = 0, end = 0; first < all.count; first = end) {
        while (end < all.count && all.items[end].component == all.items[first].component) {
            end++;
        }
        set_heavy_stages_apart(analysis, (struct loads){&all.items[first], end - first, 0},
                               components);
    }
    ARRAY_FREE(&all);
    free(stages);
}

/* ---- Components ---- */

int *find_components(struct analysis *analysis, const struct matches *matches) {
    struct ranks *ranks = &analysis->ranks;
    int *components = new_sets(ranks->count);
    FOR_EACH(match, &matches->matches) {
        unite_members(components, ranks, match);
    }
    /* Ranks that send to peers unknown are taken to form one pipeline. */
    const bool is_pipeline = has_pipeline(ranks);
    const struct rank *previous = NULL;
    FOR_EACH(rank, ranks) {
        rank->is_in_pipeline = is_pipeline && has_transfers(rank, false);
        rank->has_unknown_peers = rank->is_in_pipeline && has_transfers(rank, true);
        if (rank->has_unknown_peers && previous && previous->trace->format == rank->trace->format) {
            unite(components, (int)(previous - ranks->items), (int)(rank - ranks->items));
        }
        previous = rank->has_unknown_peers ? rank : previous;
    }
    for (size_t i = 0; i < ranks->count; i++) {
        components[i] = set_of(components, (int)i);
    }
    if (is_pipeline) {
        find_heavy_stages(analysis, matches, components);
    }
    return components;
}
