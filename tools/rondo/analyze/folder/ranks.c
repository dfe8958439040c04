/* Decides which traces are ranks of the job, and gives every rank a number of its own. */
#include "rondo/analyze/folder/folder.h"
#include "rondo/analyze/words.h"

#include <stdio.h>

enum {
    /* JAX adds one of these, times the process's index, to the ordinals of its CPU devices. */
    OLD_PROCESS_STRIDE = 1 << 11,
    PROCESS_STRIDE = 1 << 17
};

/* ---- Traces that are left out ---- */

typedef bool rank_test(const struct rank *rank);

static size_t count_ranks(const struct ranks *ranks, rank_test *test) {
    size_t count = 0;
    FOR_EACH(rank, ranks) {
        count += test(rank);
    }
    return count;
}

static void leave_out(struct ranks *ranks, rank_test *test) {
    size_t kept = 0;
    FOR_EACH(rank, ranks) {
        if (test(rank)) {
            rank_free(rank);
        } else {
            ranks->items[kept++] = *rank;
        }
    }
    ranks->count = kept;
}

static bool takes_part(const struct rank *rank) {
    return rank->has_kernels || rank->all.communication > 0 || rank->number != UNKNOWN;
}

/* Such as vLLM's server process, which is profiled along with its workers. */
static bool is_front_end(const struct rank *rank) {
    return rank->trace->format == &kineto_format && !takes_part(rank) &&
           rank_in_path(rank->trace->path) == UNKNOWN;
}

static void leave_out_front_ends(struct analysis *analysis) {
    if (count_ranks(&analysis->ranks, takes_part) == 0) {
        return;
    }
    FOR_EACH(rank, &analysis->ranks) {
        if (is_front_end(rank)) {
            add_message(&analysis->warnings,
                        "%s: left out as a front end, since it has no rank, no kernels and no "
                        "communication",
                        rank->trace->path);
        }
    }
    leave_out(&analysis->ranks, is_front_end);
}

static bool is_own(const struct rank *rank) {
    return rank->trace->format == &rondo_format;
}

static bool is_of_framework(const struct rank *rank) {
    return !is_own(rank);
}

/* A framework's traces show the computation too, so they are chosen unless they lack ranks. */
static void choose_profiler(struct analysis *analysis) {
    const struct ranks *ranks = &analysis->ranks;
    const struct rank *examples[2] = {NULL, NULL}; /* indexed by is_own, as are the counts */
    size_t counts[2] = {0, 0};
    bool share_a_rank = false;
    for (size_t first = 0, end = 0; first < ranks->count; first = end) {
        bool has[2] = {false, false};
        for (; end < ranks->count && ranks->items[end].number == ranks->items[first].number;
             end++) {
            const bool which = is_own(&ranks->items[end]);
            examples[which] = examples[which] ? examples[which] : &ranks->items[end];
            has[which] = true;
        }
        counts[0] += has[0];
        counts[1] += has[1];
        share_a_rank |= has[0] && has[1];
    }
    if (share_a_rank) {
        const bool drops_own = counts[0] >= counts[1];
        add_message(&analysis->warnings,
                    "two profilers recorded the same ranks, so the %s traces, such as %s, count in "
                    "no figure: name them alone to analyse them",
                    examples[drops_own]->trace->format->name, examples[drops_own]->trace->path);
        leave_out(&analysis->ranks, drops_own ? is_own : is_of_framework);
    }
}

/* ---- Numbers ---- */

/* For each process that recorded, the number that its first file got. */
struct recorders {
    struct names keys;
    struct rank_numbers numbers;
};

/* It is UNKNOWN at first sight, and stays in place until the next call. */
static int *number_of_recorder(struct recorders *recorders, const struct trace *trace) {
    char *key = recorder_of_path(trace->path);
    char address[32];
    snprintf(address, sizeof address, "%p", (const void *)trace);
    const uint32_t index = names_add(&recorders->keys, key ? key : address);
    free(key);
    if (index == recorders->numbers.count) {
        ARRAY_ADD(&recorders->numbers, UNKNOWN);
    }
    return &recorders->numbers.items[index];
}

static void recorders_free(struct recorders *recorders) {
    names_free(&recorders->keys);
    ARRAY_FREE(&recorders->numbers);
}

static bool is_device(const struct rank *rank) {
    return rank->trace->format->numbers_devices && rank->number != UNKNOWN;
}

/* Closes the gaps between the processes' ordinals. Returns whether the ordinals tell processes. */
static bool number_cpu_devices(struct ranks *ranks) {
    int stride = PROCESS_STRIDE;
    FOR_EACH(rank, ranks) {
        if (is_device(rank) && rank->number % PROCESS_STRIDE >= OLD_PROCESS_STRIDE) {
            stride = OLD_PROCESS_STRIDE;
        }
    }
    int per_process = 0;
    bool tells_processes = false;
    FOR_EACH(rank, ranks) {
        if (is_device(rank)) {
            per_process =
                rank->number % stride < per_process ? per_process : rank->number % stride + 1;
            tells_processes |= rank->number >= stride;
        }
    }
    FOR_EACH(rank, ranks) {
        if (is_device(rank)) {
            rank->number = rank->number / stride * per_process + rank->number % stride;
        }
    }
    return tells_processes;
}

/* Every host counts its devices from 0, so a later host's follow an earlier one's. */
static void number_devices(struct analysis *analysis) {
    if (number_cpu_devices(&analysis->ranks)) {
        return;
    }
    struct recorders hosts = {0};
    int free_from = 0;
    FOR_EACH(rank, &analysis->ranks) {
        if (!is_device(rank)) {
            continue;
        }
        int *shift = number_of_recorder(&hosts, rank->trace);
        if (*shift == UNKNOWN) {
            *shift = rank->number < free_from ? free_from : 0;
            if (*shift > 0) {
                add_message(
                    &analysis->warnings,
                    "%s: an earlier file has the same devices, so %d is added to these ranks",
                    rank->trace->path, *shift);
            }
        }
        rank->number = as_rank(rank->number + *shift);
        free_from = rank->number < free_from ? free_from : rank->number + 1;
    }
    recorders_free(&hosts);
}

static int by_value(const void *left, const void *right) {
    ORDER_BY(*(const int *)left, *(const int *)right);
    return 0;
}

static int by_number_and_time(const void *left, const void *right) {
    const struct rank *a = left;
    const struct rank *b = right;
    ORDER_BY(a->number, b->number);
    ORDER_BY(a->trace->format->clock, b->trace->format->clock);
    if (a->trace->format->clock != CLOCK_OF_FILE) {
        ORDER_BY(wall_time(a->trace).start, wall_time(b->trace).start);
    }
    return strverscmp(a->trace->path, b->trace->path);
}

/* The names may count within each host. They do not count at all if two ran at once as one rank. */
static void number_by_names(struct ranks *ranks) {
    struct ranks named = {0};
    FOR_EACH(rank, ranks) {
        struct rank copy = *rank;
        copy.number = rank->number == UNKNOWN ? rank_in_path(rank->trace->path) : rank->number;
        if (copy.number != UNKNOWN && !is_own(rank)) {
            ARRAY_ADD(&named, copy);
        }
    }
    ARRAY_SORT(&named, by_number_and_time);
    bool has_clash = false;
    for (size_t i = 1; i < named.count; i++) {
        const struct rank *rank = &named.items[i];
        has_clash |= rank->number == rank[-1].number &&
                     (rank->trace->format->clock == CLOCK_OF_FILE ||
                      wall_time(rank->trace).start < wall_time(rank[-1].trace).end);
    }
    ARRAY_FREE(&named);
    FOR_EACH(rank, ranks) {
        if (rank->number == UNKNOWN && !has_clash) {
            rank->number = rank_in_path(rank->trace->path);
        }
    }
}

static bool is_own_with_no_number(const struct rank *rank) {
    return is_own(rank) && rank->number == UNKNOWN;
}

static void number_the_rest(struct analysis *analysis) {
    struct rank_numbers taken = {0};
    const bool has_unnumbered_own = count_ranks(&analysis->ranks, is_own_with_no_number) > 0;
    FOR_EACH(rank, &analysis->ranks) {
        /* Rondo's traces may be of the same ranks as the files that name none. */
        if (!is_own(rank) || has_unnumbered_own) {
            ARRAY_ADD(&taken, rank->number);
        }
    }
    ARRAY_SORT(&taken, by_value);
    struct recorders workers = {0};
    int next = 0;
    FOR_EACH(rank, &analysis->ranks) {
        if (rank->number != UNKNOWN) {
            continue;
        }
        int *number = number_of_recorder(&workers, rank->trace);
        if (*number == UNKNOWN) {
            while (ARRAY_SEARCH(&taken, &next, by_value)) {
                next++;
            }
            *number = next++;
            add_message(&analysis->warnings, "%s: it names no rank, and is shown as rank %d",
                        rank->trace->path, *number);
        }
        rank->number = *number;
        rank->is_number_guessed = true;
    }
    recorders_free(&workers);
    ARRAY_FREE(&taken);
}

/* ---- Ranks that are missing ---- */

static void warn_of_missing_ranks(struct analysis *analysis, bool is_least) {
    struct rank_numbers missing = {0};
    size_t next = 0;
    for (int number = 0; number < analysis->job_size; number++) {
        if (next < analysis->ranks.count && analysis->ranks.items[next].number == number) {
            next++;
        } else {
            ARRAY_ADD(&missing, number);
        }
    }
    struct text list = {0};
    text_add_ranks(&list, &missing);
    add_message(
        &analysis->warnings,
        "only %zu of %s%d ranks are here, and a missing one may be the slowest. Missing: %s",
        analysis->ranks.count, is_least ? "at least " : "", analysis->job_size, list.string);
    ARRAY_FREE(&missing);
}

static void find_job_size(struct analysis *analysis) {
    const struct ranks *ranks = &analysis->ranks;
    analysis->job_size = UNKNOWN;
    FOR_EACH(rank, ranks) {
        analysis->job_size =
            rank->job_size > analysis->job_size ? rank->job_size : analysis->job_size;
    }
    /* Gaps in the numbers show ranks that are missing, but not how many follow the last. */
    const struct rank *last = ranks->count > 1 ? &ranks->items[ranks->count - 1] : NULL;
    const bool is_least = analysis->job_size == UNKNOWN && last && !is_device(last) &&
                          (size_t)last->number >= ranks->count;
    analysis->job_size = is_least ? last->number + 1 : analysis->job_size;
    if (ranks->count == 0 || analysis->job_size <= ranks->items[ranks->count - 1].number) {
        analysis->job_size = UNKNOWN;
    } else if (ranks->count > 1 && ranks->count < (size_t)analysis->job_size) {
        warn_of_missing_ranks(analysis, is_least);
    }
}

void number_ranks(struct analysis *analysis) {
    leave_out_front_ends(analysis);
    number_devices(analysis);
    number_by_names(&analysis->ranks);
    number_the_rest(analysis);
    ARRAY_SORT(&analysis->ranks, by_number_and_time);
    choose_profiler(analysis);
    join_recordings(analysis);
    find_members(analysis);
    find_job_size(analysis);
}
