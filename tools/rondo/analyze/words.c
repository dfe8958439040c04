/* Numbers, ranks and activities as the reports word them. */
#include "rondo/analyze/words.h"

#include <inttypes.h>
#include <stdio.h>

enum {
    MOST_RUNS = 8,
    LONGEST_NAME = 100
};

double percent(double part, double whole) {
    return whole > 0 ? 100 * part / whole : 0;
}

static struct words in_words(int64_t count, const char *const *units, double ratio) {
    double value = (double)count;
    int unit = 0;
    for (; value >= ratio - 0.5 && units[unit + 1]; unit++) {
        value /= ratio;
    }
    const int decimals = unit == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
    struct words words;
    snprintf(words.text, sizeof words.text, "%.*f %s", decimals, value, units[unit]);
    return words;
}

struct words time_in_words(int64_t time) {
    static const char *const units[] = {"ns", "us", "ms", "s", NULL};
    return in_words(time, units, 1000);
}

struct words size_in_words(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", NULL};
    return bytes < 0 ? (struct words){"-"} : in_words(bytes, units, 1024);
}

void text_add_name(struct text *text, const char *name) {
    const bool is_long = strnlen(name, LONGEST_NAME + 1) > LONGEST_NAME;
    text_add(text, "%.*s%s", (int)LONGEST_NAME, name, is_long ? "..." : "");
}

static bool is_next(const struct rank *rank, int number, int next) {
    const struct step *step = rank ? &rank->steps.items[next] : NULL;
    return next - 1 == number &&
           (!step || (!step->follows_break && step->recording == step[-1].recording));
}

static void add_number(struct text *text, const struct rank *rank, int number) {
    if (rank) {
        text_add_name(text, rank->steps.items[number].label);
    } else {
        text_add(text, "%d", number);
    }
}

/* As "0, 1 and 4 to 7". With a rank, the numbers are places among its steps. */
static void add_runs(struct text *text, const struct rank_numbers *numbers,
                     const struct rank *rank) {
    const int *items = numbers->items;
    int runs = 0;
    for (size_t first = 0, end = 0; first < numbers->count; first = end) {
        if (runs++ == MOST_RUNS) {
            text_add(text, " and %zu more", numbers->count - first);
            return;
        }
        end = first + 1;
        while (end < numbers->count && is_next(rank, items[end - 1], items[end])) {
            end++;
        }
        end = end - first == 2 ? first + 1 : end;
        text_add(text, "%s", first == 0 ? "" : end == numbers->count ? " and " : ", ");
        add_number(text, rank, items[first]);
        if (end - first > 1) {
            text_add(text, " to ");
            add_number(text, rank, items[end - 1]);
        }
    }
}

void text_add_ranks(struct text *text, const struct rank_numbers *numbers) {
    add_runs(text, numbers, NULL);
}

void text_add_steps(struct text *text, const struct rank *rank, const struct rank_numbers *places) {
    text_add(text, places->count == 1 ? "step " : "steps ");
    add_runs(text, places, rank);
}

void text_add_rank(struct text *text, const struct rank *rank) {
    const bool opens = text->length == 0;
    if (rank->is_number_guessed) {
        text_add(text, "%s process of %s", opens ? "The" : "the", rank->trace->path);
    } else {
        text_add(text, "%s %d", opens ? "Rank" : "rank", rank->number);
    }
}

void text_add_activity(struct text *text, const struct activity *activity) {
    if (activity->kind == ACTIVITY_GAP) {
        text_add(text, *activity->name ? "the gap before " : "the gap at the end of the step");
    } else if (activity->kind == ACTIVITY_ANNOTATION) {
        text_add(text, "the untraced time in ");
    }
    text_add_name(text, activity->name);
}

const char *activity_kind_name(enum activity_kind kind) {
    static const char *const names[] = {"work", "annotation", "gap"};
    return names[kind];
}

void text_add_group(struct text *text, const struct group_figures *group) {
    text_add_name(text, group->name ? group->name : "unnamed");
    text_add(text, group->ranks.count == 1 ? " (rank " : " (ranks ");
    text_add_ranks(text, &group->ranks);
    text_add(text, ")");
}

struct rank_numbers late_steps(const struct rank *rank) {
    struct rank_numbers places = {0};
    FOR_EACH(iteration, &rank->iterations) {
        if (iteration->is_late &&
            (places.count == 0 || places.items[places.count - 1] != iteration->step)) {
            ARRAY_ADD(&places, iteration->step);
        }
    }
    return places;
}

struct rank_numbers straggler_numbers(const struct analysis *analysis) {
    struct rank_numbers numbers = {0};
    FOR_EACH(rank, &analysis->ranks) {
        if (rank->is_straggler) {
            ARRAY_ADD(&numbers, rank->number);
        }
    }
    return numbers;
}
