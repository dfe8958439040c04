#include "rondo/analyze/comparison.h"

#include "rondo/analyze/words.h"

#include <math.h>

enum {
    MOST_DETAILS = 10,
    LEAST_DETAIL_DIVISOR = 100, /* of a step */
    MOST_CHANGES_NAMED = 3
};

enum side {
    BEFORE,
    AFTER,
    SIDE_COUNT
};

/* Columns: name, and value for a step. The step's length comes first. */
#define FOR_EACH_COMPARED_FIGURE(X)                                                                \
    X("step", figures->step)                                                                       \
    X("computation", figures->computation)                                                         \
    X("communication", figures->communication)                                                     \
    X("exposed communication", figures->communication - figures->overlap)                          \
    X("copies", figures->copies)                                                                   \
    X("waiting for the host", figures->host_wait)                                                  \
    X("idle", figures->idle)

/* ---- Each quantity gives one value for each step: its mean over the ranks ---- */

struct moments {
    double sum;
    double squares;
};

struct quantity {
    struct change change;
    struct moments sides[SIDE_COUNT];
};

struct sample {
    uint32_t quantity;
    uint32_t step; /* the number of its label */
    int64_t time;
};

struct quantities {
    struct names keys;
    ARRAY(struct quantity) all; /* in the order of the keys */
    ARRAY(char) key;
    ARRAY(struct sample) samples; /* of one side */
    double steps[SIDE_COUNT];
};

static void add_sample(struct quantities *quantities, struct change change, uint32_t step,
                       int64_t time) {
    const size_t bytes = strlen(change.name) + sizeof "00";
    ARRAY_RESERVE(&quantities->key, bytes);
    snprintf(quantities->key.items, bytes, "%c%c%s", '0' + change.kind, '0' + change.activity_kind,
             change.name);
    const uint32_t quantity = names_add(&quantities->keys, quantities->key.items);
    if (quantity == quantities->all.count) {
        ARRAY_ADD(&quantities->all, (struct quantity){.change = change});
    }
    ARRAY_ADD(&quantities->samples, (struct sample){quantity, step, time});
}

/* `steps` has the number of each step's label, or UNKNOWN for a step that does not count. */
static void sample_rank(struct quantities *quantities, const struct rank *rank, const int *steps) {
    for (size_t i = 0; i < rank->steps.count; i++) {
        const struct figures *figures = &rank->steps.items[i].figures;
#define SAMPLE_FIGURE(title, value)                                                                \
    add_sample(quantities, (struct change){.name = (title)}, (uint32_t)steps[i], value);
        if (steps[i] != UNKNOWN) {
            FOR_EACH_COMPARED_FIGURE(SAMPLE_FIGURE)
        }
    }
    FOR_EACH(collective, &rank->collectives) {
        if (collective->exposed > 0 && steps[collective->step] != UNKNOWN) {
            const struct change change = {.name = kind_name(collective->traits.kind),
                                          .kind = CHANGE_EXPOSED};
            add_sample(quantities, change, (uint32_t)steps[collective->step], collective->exposed);
        }
    }
    FOR_EACH(iteration, &rank->iterations) {
        FOR_EACH(activity, &iteration->activities) {
            const struct change change = {
                .name = activity->name, .kind = CHANGE_ACTIVITY, .activity_kind = activity->kind};
            if (steps[iteration->step] != UNKNOWN) {
                add_sample(quantities, change, (uint32_t)steps[iteration->step], activity->time);
            }
        }
    }
}

static int by_quantity_and_step(const void *left, const void *right) {
    const struct sample *a = left;
    const struct sample *b = right;
    ORDER_BY(a->quantity, b->quantity);
    ORDER_BY(a->step, b->step);
    return 0;
}

static void add_side(struct quantities *quantities, const struct analysis *analysis,
                     enum side side) {
    struct names labels = {0};
    ARRAY(int) ranks_of_label = {0};
    FOR_EACH(rank, &analysis->ranks) {
        int *steps = allocated(calloc(rank->steps.count + 1, sizeof *steps));
        for (size_t i = 0; i < rank->steps.count; i++) {
            const struct step *step = &rank->steps.items[i];
            steps[i] =
                is_steady_step(analysis, step) ? (int)names_add(&labels, step->label) : UNKNOWN;
            while (steps[i] >= (int)ranks_of_label.count) {
                ARRAY_ADD(&ranks_of_label, 0);
            }
            if (steps[i] != UNKNOWN) {
                ranks_of_label.items[steps[i]]++;
            }
        }
        sample_rank(quantities, rank, steps);
        free(steps);
    }
    ARRAY_SORT(&quantities->samples, by_quantity_and_step);
    const struct sample *samples = quantities->samples.items;
    for (size_t first = 0, end = 0; first < quantities->samples.count; first = end) {
        double value = 0;
        for (; end < quantities->samples.count &&
               by_quantity_and_step(&samples[first], &samples[end]) == 0;
             end++) {
            value += (double)samples[end].time / ranks_of_label.items[samples[end].step];
        }
        struct moments *moments = &quantities->all.items[samples[first].quantity].sides[side];
        moments->sum += value;
        moments->squares += value * value;
    }
    quantities->steps[side] = (double)labels.texts.count;
    quantities->samples.count = 0;
    names_free(&labels);
    ARRAY_FREE(&ranks_of_label);
}

/* ---- Welch's test ---- */

/* Student's t at 95%, on both sides. From four degrees of freedom on, the series is within 1%. */
static double critical_value(double freedom) {
    static const double first[] = {12.706, 4.303, 3.182};
    if (freedom < 4) {
        return first[freedom < 1 ? 0 : (int)freedom - 1];
    }
    return 1.96 + 2.37 / freedom + 3.3 / (freedom * freedom);
}

static struct change change_of(const struct quantity *quantity, const double *steps) {
    double means[SIDE_COUNT];
    double variance = 0; /* of the difference of the means */
    double spread = 0;
    double variance_of_steps = 0;
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct moments *moments = &quantity->sides[side];
        const double freedom = fmax(steps[side] - 1, 1);
        means[side] = moments->sum / fmax(steps[side], 1);
        const double share =
            fmax(moments->squares - moments->sum * means[side], 0) / freedom / fmax(steps[side], 1);
        variance += share;
        variance_of_steps += share * steps[side] / SIDE_COUNT;
        spread += share * share / freedom;
    }
    struct change change = quantity->change;
    change.before = time_of(round(means[BEFORE]));
    change.after = time_of(round(means[AFTER]));
    change.margin =
        spread > 0 ? time_of(critical_value(variance * variance / spread) * sqrt(variance)) : 0;
    change.margin = max_time(change.margin, time_of(sqrt(variance_of_steps)));
    change.margin = steps[BEFORE] > 1 && steps[AFTER] > 1 ? change.margin : UNKNOWN;
    return change;
}

static int64_t size_of(const struct change *change) {
    return llabs(change->after - change->before);
}

static int largest_first(const void *left, const void *right) {
    ORDER_BY(size_of(right), size_of(left));
    return strcmp(((const struct change *)left)->name, ((const struct change *)right)->name);
}

static void find_changes(struct comparison *comparison) {
    struct quantities quantities = {0};
    add_side(&quantities, comparison->before, BEFORE);
    add_side(&quantities, comparison->after, AFTER);
    ARRAY(struct change) details = {0};
    FOR_EACH(quantity, &quantities.all) {
        const struct change change = change_of(quantity, quantities.steps);
        if (change.kind == CHANGE_FIGURE) {
            ARRAY_ADD(&comparison->changes, change);
        } else {
            ARRAY_ADD(&details, change);
        }
    }
    ARRAY_SORT(&details, largest_first);
    for (size_t i = 0; i < details.count && i < MOST_DETAILS; i++) {
        if (size_of(&details.items[i]) > comparison->changes.items->before / LEAST_DETAIL_DIVISOR) {
            ARRAY_ADD(&comparison->changes, details.items[i]);
        }
    }
    ARRAY_FREE(&details);
    names_free(&quantities.keys);
    ARRAY_FREE(&quantities.all);
    ARRAY_FREE(&quantities.key);
    ARRAY_FREE(&quantities.samples);
}

/* ---- In words ---- */

const char *change_kind_name(const struct change *change) {
    if (change->kind == CHANGE_ACTIVITY) {
        return activity_kind_name(change->activity_kind);
    }
    return change->kind == CHANGE_FIGURE ? "figure" : "exposed";
}

void text_add_change(struct text *text, const struct change *change) {
    if (change->kind == CHANGE_ACTIVITY) {
        text_add_activity(text,
                          &(struct activity){.name = change->name, .kind = change->activity_kind});
    } else {
        text_add(text, "%s%s", change->kind == CHANGE_EXPOSED ? "exposed " : "", change->name);
    }
}

static void describe_step(struct messages *findings, const struct change *step) {
    struct text text = {0};
    text_add(&text, "A step went from %s to %s (%+.1f%%)", time_in_words(step->before).text,
             time_in_words(step->after).text,
             percent((double)(step->after - step->before), (double)step->before));
    if (step->margin == UNKNOWN) {
        text_add(&text,
                 ". With a single step, it cannot be told whether that is more than steps vary.");
    } else {
        text_add(&text, ", which is %s the steps vary (%s).",
                 is_significant(step) ? "more than" : "within what",
                 time_in_words(step->margin).text);
    }
    add_message(findings, "%s", text.string);
}

static void describe_details(struct comparison *comparison) {
    struct text text = {0};
    int named = 0;
    FOR_EACH(change, &comparison->changes) {
        if (change->kind != CHANGE_FIGURE && is_significant(change) && named < MOST_CHANGES_NAMED) {
            text_add(&text, named++ == 0 ? "What changed most, in the mean of the ranks: " : "; ");
            text_add_change(&text, change);
            text_add(&text, ", from %s to %s", time_in_words(change->before).text,
                     time_in_words(change->after).text);
        }
    }
    if (named > 0) {
        add_message(&comparison->findings, "%s.", text.string);
    }
}

static void add_culprits(struct text *text, const struct analysis *analysis) {
    struct rank_numbers numbers = straggler_numbers(analysis);
    if (numbers.count > 0) {
        text_add(text, numbers.count == 1 ? "the straggler is rank " : "the stragglers are ranks ");
        text_add_ranks(text, &numbers);
    } else {
        const bool can_tell = is_whole(analysis) && !has_single_step(analysis);
        text_add(text, can_tell ? "there is no straggler" : "stragglers cannot be told");
    }
    if (analysis->slow_links.count > 0) {
        text_add(text, ", and the slow links number %zu", analysis->slow_links.count);
    }
    ARRAY_FREE(&numbers);
}

void comparison_run(struct comparison *comparison) {
    const struct analysis *before = comparison->before;
    const struct analysis *after = comparison->after;
    find_changes(comparison);
    if (comparison->changes.count > 0) {
        describe_step(&comparison->findings, comparison->changes.items);
    }
    describe_details(comparison);
    struct text text = {0};
    text_add(&text, "Before, ");
    add_culprits(&text, before);
    text_add(&text, ". After, ");
    add_culprits(&text, after);
    add_message(&comparison->findings, "%s.", text.string);
    if (before->ranks.count != after->ranks.count) {
        add_message(&comparison->findings, "The recordings have %zu and %zu ranks.",
                    before->ranks.count, after->ranks.count);
    }
    if (before->startup_step || after->startup_step) {
        add_message(&comparison->findings,
                    "A first step that holds the job's start is not counted.");
    }
}

void comparison_free(struct comparison *comparison) {
    ARRAY_FREE(&comparison->changes);
    messages_free(&comparison->findings);
}
