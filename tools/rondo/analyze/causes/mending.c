/* Gives a late rank the own time of the others, for the replay. */
#include "rondo/analyze/causes/causes.h"
#include "util/util.h"

#include <math.h>

enum {
    MOST_OTHERS_TRIED = 16
};

/* Replaces the list. Returns a hash of the calls that end the stretches. */
static uint64_t list_stretches(struct times *stretches, const struct rank *rank,
                               const struct iteration *iteration) {
    const size_t in_step = first_issued_from(rank, iteration->step_start);
    const size_t end = first_issued_from(rank, iteration->time.end);
    uint64_t calls = 0;
    int64_t listed = 0;
    stretches->count = 0;
    for (size_t i = first_issued_from(rank, iteration->time.start); i <= end; i++) {
        if (i == in_step) {
            ARRAY_ADD(stretches, iteration->own_before_step - listed);
            listed = iteration->own_before_step;
            calls++;
        }
        const struct collective *collective = i < end ? &rank->collectives.items[i] : NULL;
        const int64_t own = collective ? collective->own : iteration->own;
        ARRAY_ADD(stretches, own - listed);
        listed = own;
        calls = collective
                    ? hash_bytes(calls, &collective->traits.kind, sizeof collective->traits.kind)
                    : calls;
    }
    return calls;
}

static struct times sorted_copy(const struct times *times) {
    struct times sorted = {0};
    FOR_EACH(time, times) {
        ARRAY_ADD(&sorted, *time);
    }
    times_sort(&sorted);
    return sorted;
}

/* Half of the time is spent in stretches that are no longer than this. The list is sorted. */
static double typical_length(const struct times *stretches, int64_t total) {
    int64_t sum = 0;
    FOR_EACH(stretch, stretches) {
        sum = add_times(sum, *stretch);
        if (sum >= total / 2) {
            return (double)*stretch;
        }
    }
    return 0;
}

/* The length to which the longest stretches must be cut, for all to add up to `total`. */
static double find_cap(const struct times *sorted, int64_t total) {
    double left = (double)total;
    double cap = INFINITY;
    for (size_t i = 0; i < sorted->count; i++) {
        cap = left / (double)(sorted->count - i);
        if ((double)sorted->items[i] >= cap) {
            break;
        }
        left -= (double)sorted->items[i];
    }
    return cap;
}

/*
 * No other rank made the same calls, as at the end of a pipeline. Either all of the rank's work is
 * slow, or only its longest stretches are. The guess whose typical stretch is nearer to the other's
 * is taken.
 */
static void shrink(struct times *stretches, const struct iteration *iteration,
                   const struct rank_iteration *other) {
    struct times sorted = sorted_copy(stretches);
    const double scale = (double)iteration->usual_own / (double)iteration->own;
    const double cap = find_cap(&sorted, iteration->usual_own);
    const double typical = typical_length(&sorted, iteration->own);
    list_stretches(&sorted, other->rank, other->iteration);
    times_sort(&sorted);
    const double wanted = typical_length(&sorted, other->iteration->own);
    ARRAY_FREE(&sorted);
    const bool is_capped = fabs(fmin(typical, cap) - wanted) < fabs(scale * typical - wanted);
    FOR_EACH(stretch, stretches) {
        const double length = (double)*stretch;
        *stretch = time_of(length - (is_capped ? fmin(length, cap) : scale * length));
    }
}

void find_savings(struct times *savings, const struct rank *rank, const struct iteration *iteration,
                  const struct job_iteration *job_iteration) {
    const uint64_t calls = list_stretches(savings, rank, iteration);
    const size_t median = (job_iteration->count - 1) / 2;
    struct times of_other = {0};
    bool has_twin = false;
    /* From the median down, and then up as far as the ranks lost next to nothing. */
    const size_t below = min_size(median + 1, MOST_OTHERS_TRIED);
    for (size_t tried = 0; tried < below + MOST_OTHERS_TRIED && !has_twin; tried++) {
        const size_t place = tried < below ? median - tried : median + 1 + tried - below;
        if (place >= job_iteration->count ||
            job_iteration->items[place].iteration->own - iteration->usual_own >
                (iteration->own - iteration->usual_own) / STEP_DIVISOR) {
            break;
        }
        const struct rank_iteration *other = &job_iteration->items[place];
        has_twin = list_stretches(&of_other, other->rank, other->iteration) == calls &&
                   of_other.count == savings->count;
    }
    if (has_twin) {
        for (size_t i = 0; i < savings->count; i++) {
            savings->items[i] = add_times(savings->items[i], -of_other.items[i]);
        }
    } else {
        shrink(savings, iteration, &job_iteration->items[median]);
    }
    ARRAY_FREE(&of_other);
}
