/* Gives every rank a number of its own. */
#include "rondo/analyze/formats/format.h"

static int by_number(const void *left, const void *right) {
    const struct rank *a = left;
    const struct rank *b = right;
    ORDER_BY(a->number, b->number);
    return strverscmp(a->trace->path, b->trace->path);
}

/* Every host counts its devices from 0, so a later file's follow an earlier one's. */
static void number_devices(struct analysis *analysis) {
    const struct trace *trace = NULL;
    int free_from = 0;
    int shift = 0;
    FOR_EACH(rank, &analysis->ranks) {
        if (!rank->trace->format->numbers_devices) {
            continue;
        }
        if (rank->trace != trace) {
            trace = rank->trace;
            shift = rank->number < free_from ? free_from : 0;
            if (shift > 0) {
                add_message(
                    &analysis->warnings,
                    "%s: an earlier file has the same devices, so %d is added to these ranks",
                    trace->path, shift);
            }
        }
        rank->number = as_rank(rank->number + shift);
        free_from = rank->number < free_from ? free_from : rank->number + 1;
    }
}

static void number_the_rest(struct analysis *analysis) {
    const size_t count = analysis->ranks.count;
    bool *is_taken = allocated(calloc(count + 1, sizeof *is_taken));
    FOR_EACH(rank, &analysis->ranks) {
        if (rank->number != UNKNOWN && (size_t)rank->number < count) {
            is_taken[rank->number] = true;
        }
    }
    int next = 0;
    FOR_EACH(rank, &analysis->ranks) {
        if (rank->number == UNKNOWN) {
            while (is_taken[next]) {
                next++;
            }
            rank->number = next++;
            rank->is_number_guessed = true;
            add_message(&analysis->warnings, "%s: it names no rank, and is shown as rank %d",
                        rank->trace->path, rank->number);
        }
    }
    free(is_taken);
}

void number_ranks(struct analysis *analysis) {
    analysis->job_size = UNKNOWN;
    number_devices(analysis);
    number_the_rest(analysis);
    ARRAY_SORT(&analysis->ranks, by_number);
    for (size_t i = 1; i < analysis->ranks.count; i++) {
        const struct rank *rank = &analysis->ranks.items[i];
        if (rank->number == rank[-1].number) {
            add_message(&analysis->errors,
                        "%s and %s both claim rank %d: name the files of one recording at a time",
                        rank[-1].trace->path, rank->trace->path, rank->number);
        }
    }
}
