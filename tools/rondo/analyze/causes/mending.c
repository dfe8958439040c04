/* Gives a late rank the own time of its peers, for the replay. */
#include "rondo/analyze/causes/causes.h"
#include "util/util.h"

#include <math.h>

enum {
    MOST_PEERS_TRIED = 16
};

/* Replaces the list. Returns a hash of the calls that end the stretches. */
static uint64_t list_stretches(struct times *stretches, const struct rank *rank,
                               const struct period *period) {
    const size_t in_step = first_issued_from(rank, period->step_start);
    const size_t end = first_issued_from(rank, period->time.end);
    uint64_t calls = 0;
    int64_t listed = 0;
    stretches->count = 0;
    for (size_t i = first_issued_from(rank, period->time.start); i <= end; i++) {
        if (i == in_step) {
            ARRAY_ADD(stretches, period->own_before_step - listed);
            listed = period->own_before_step;
            calls++;
        }
        const struct collective *collective = i < end ? &rank->collectives.items[i] : NULL;
        const int64_t own = collective ? collective->own : period->own;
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
 * No peer made the same calls, as at the end of a pipeline. Either all of the rank's work is slow,
 * or only its longest stretches are. The guess whose typical stretch is nearer to the peer's is
 * taken.
 */
static void shrink(struct times *stretches, const struct period *period, const struct cell *peer) {
    struct times sorted = sorted_copy(stretches);
    const double scale = (double)period->usual_own / (double)period->own;
    const double cap = find_cap(&sorted, period->usual_own);
    const double typical = typical_length(&sorted, period->own);
    list_stretches(&sorted, peer->rank, peer->period);
    times_sort(&sorted);
    const double wanted = typical_length(&sorted, peer->period->own);
    ARRAY_FREE(&sorted);
    const bool is_capped = fabs(fmin(typical, cap) - wanted) < fabs(scale * typical - wanted);
    FOR_EACH(stretch, stretches) {
        const double length = (double)*stretch;
        *stretch = time_of(length - (is_capped ? fmin(length, cap) : scale * length));
    }
}

void find_savings(struct times *savings, const struct rank *rank, const struct period *period,
                  const struct column *column) {
    const uint64_t calls = list_stretches(savings, rank, period);
    const size_t median = (column->count - 1) / 2;
    struct times of_peer = {0};
    bool has_twin = false;
    /* From the median down, and then up as far as the ranks lost next to nothing. */
    const size_t below = min_size(median + 1, MOST_PEERS_TRIED);
    for (size_t tried = 0; tried < below + MOST_PEERS_TRIED && !has_twin; tried++) {
        const size_t place = tried < below ? median - tried : median + 1 + tried - below;
        if (place >= column->count || column->items[place].period->own - period->usual_own >
                                          (period->own - period->usual_own) / STEP_DIVISOR) {
            break;
        }
        const struct cell *peer = &column->items[place];
        has_twin = list_stretches(&of_peer, peer->rank, peer->period) == calls &&
                   of_peer.count == savings->count;
    }
    if (has_twin) {
        for (size_t i = 0; i < savings->count; i++) {
            savings->items[i] = add_times(savings->items[i], -of_peer.items[i]);
        }
    } else {
        shrink(savings, period, &column->items[median]);
    }
    ARRAY_FREE(&of_peer);
}
