/* What large float sums send between hosts, against bounds that are worked out here. */
#include "algo/algorithm.h"
#include "plan/print.h"
#include "support/harness.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_RANKS = 1200,
    MOST_HOSTS = 600
};

static const enum kind sums[] = {KIND_ALL_REDUCE, KIND_REDUCE_SCATTER, KIND_REDUCE};

/* The placement under test, and what it is made from. */
static struct placement *placement;
static int labels[MOST_RANKS];

static void place(int rank_count) {
    free(placement);
    CHECK_EQUAL(placement_create(rank_count, labels, NULL, &placement), RONDO_OK);
}

/* Runs of ranks are dealt to the hosts in turn. */
struct deal {
    int rank_count;
    int host_count;
    int run;
};

static void place_dealt(struct deal deal) {
    for (int rank = 0; rank < deal.rank_count; rank++) {
        labels[rank] = rank / deal.run % deal.host_count;
    }
    place(deal.rank_count);
}

/* Runs of random lengths go to random hosts, once each host has had one. */
static void place_at_random(unsigned seed, int host_count) {
    const int run_count = host_count + 1 + rand_r(&seed) % 12;
    int rank_count = 0;
    for (int run = 0; run < run_count; run++) {
        const int host = run < host_count ? run : rand_r(&seed) % host_count;
        for (int length = 1 + rand_r(&seed) % 4; length > 0; length--) {
            labels[rank_count++] = host;
        }
    }
    place(rank_count);
}

/* ---- What the plans send. Bytes are multiples of one rank's input. ---- */

static struct algo_request large_sum(enum kind kind, rondo_type type) {
    const size_t count = (size_t)1 << 28;
    return (struct algo_request){
        .kind = kind,
        .type = type,
        .op = OP_SUM,
        .count = plan_splits_count(kind) ? count : count / (size_t)placement->rank_count,
        .rank_count = placement->rank_count,
        .placement = placement,
        .core_count = placement->rank_count};
}

static double input_bytes(const struct algo_request *request) {
    const int parts = plan_splits_count(request->kind) ? 1 : request->rank_count;
    return (double)request->count * parts * (double)type_table[request->type].bytes;
}

static enum algorithm choose(const struct algo_request *request) {
    struct algo_policy policy;
    CHECK_EQUAL(algo_policy_parse(&(struct settings){0}, &policy), RONDO_OK);
    return algo_choose(&policy, request).algorithm;
}

struct busiest {
    double host_bytes; /* sent or received, whichever are more */
    double rank_bytes;
    int links;
};

static struct busiest measure(enum algorithm algorithm, const struct algo_request *request) {
    struct busiest most = {0};
    double sent[MOST_HOSTS] = {0};
    double received[MOST_HOSTS] = {0};
    for (int rank = 0; rank < request->rank_count; rank++) {
        const struct plan_shape shape = algo_shape(request, rank, 0);
        struct plan plan;
        struct plan_summary summary;
        CHECK_EQUAL(algo_build(algorithm, &shape, &plan), RONDO_OK);
        CHECK_EQUAL(plan_summarize(&plan, request->type, request->count, &summary), RONDO_OK);
        plan_free(&plan);
        const double own_sent = summary.network.sent_bytes / input_bytes(request);
        const double own_received = summary.network.received_bytes / input_bytes(request);
        const int host = placement->hosts[rank];
        sent[host] += own_sent;
        received[host] += own_received;
        most.host_bytes = fmax(most.host_bytes, fmax(sent[host], received[host]));
        most.rank_bytes = fmax(most.rank_bytes, fmax(own_sent, own_received));
        most.links = max_int(most.links, summary.network.links);
    }
    return most;
}

static struct busiest measure_choice(enum kind kind, rondo_type type) {
    const struct algo_request request = large_sum(kind, type);
    return measure(choose(&request), &request);
}

/* ---- The bounds ---- */

static int width_of(rondo_type type, int rank_count) {
    return rank_count == 1 ? 1 : (int)(type_table[type].partial_bytes / type_table[type].bytes);
}

static int left_count(int rank_count) {
    int left = 1;
    while (2 * left < rank_count) {
        left *= 2;
    }
    return left;
}

/* Hosts, or one host and all the others taken as one. */
struct sides {
    int count;
    int of_ranks[MOST_RANKS];
};

/* For each side, the fewest bytes that must cross for it to have the sum of these ranks. */
static void find_fewest_bytes(const struct sides *sides, rondo_type type, int first, int count,
                              int *fewest) {
    if (count == 1) {
        for (int side = 0; side < sides->count; side++) {
            fewest[side] = side != sides->of_ranks[first];
        }
        return;
    }
    int right[MOST_HOSTS];
    const int left = left_count(count);
    find_fewest_bytes(sides, type, first, left, fewest);
    find_fewest_bytes(sides, type, first + left, count - left, right);
    int anywhere = INT_MAX;
    for (int side = 0; side < sides->count; side++) {
        fewest[side] += right[side];
        anywhere = min_int(anywhere, fewest[side]);
    }
    for (int side = 0; side < sides->count; side++) {
        fewest[side] = min_int(fewest[side], anywhere + width_of(type, count));
    }
}

/* Some side gets the sum first, and each of the others then needs one more message. */
static double bytes_for_each_side(const struct sides *sides, rondo_type type) {
    int fewest[MOST_HOSTS];
    find_fewest_bytes(sides, type, 0, placement->rank_count, fewest);
    int anywhere = INT_MAX;
    for (int side = 0; side < sides->count; side++) {
        anywhere = min_int(anywhere, fewest[side]);
    }
    return (anywhere + sides->count - 1.0) / sides->count;
}

/* For the busiest host of any all-reduce. */
static double lower_bound(rondo_type type) {
    struct sides sides = {.count = placement->host_count};
    memcpy(sides.of_ranks, placement->hosts, (size_t)placement->rank_count * sizeof(int));
    double bound = bytes_for_each_side(&sides, type);
    sides.count = 2;
    for (int host = 0; host < placement->host_count; host++) {
        for (int rank = 0; rank < placement->rank_count; rank++) {
            sides.of_ranks[rank] = placement->hosts[rank] == host;
        }
        bound = fmax(bound, bytes_for_each_side(&sides, type));
    }
    return bound;
}

/* Adds to each host's weight the bytes of its largest subtrees among these ranks. */
static void weigh_subtrees(rondo_type type, int first, int count, int *weights) {
    for (int rank = first; rank < first + count; rank++) {
        if (placement->hosts[rank] != placement->hosts[first]) {
            const int left = left_count(count);
            weigh_subtrees(type, first, left, weights);
            weigh_subtrees(type, first + left, count - left, weights);
            return;
        }
    }
    weights[placement->hosts[first]] += width_of(type, count);
}

/* If a host owns `part` of the data, and gets the others' largest subtrees of it. */
static double bytes_of_owner(enum kind kind, const int *weights, int host, double part) {
    double sent = weights[host] * (1 - part);
    double received = 0;
    for (int other = 0; other < placement->host_count; other++) {
        if (other != host) {
            received += weights[other] * part;
            sent += kind == KIND_ALL_REDUCE || (kind == KIND_REDUCE && other == 0) ? part : 0;
        }
    }
    received += kind == KIND_ALL_REDUCE || (kind == KIND_REDUCE && host == 0) ? 1 - part : 0;
    return fmax(sent, received);
}

/* The best of all ways to divide the data among owners in 48ths, or as near as is even. */
static double best_with_owners(enum kind kind, rondo_type type) {
    enum {
        MOST_SHARES = 64
    };
    int weights[MOST_HOSTS] = {0};
    weigh_subtrees(type, 0, placement->rank_count, weights);
    const int total = kind == KIND_REDUCE_SCATTER
                          ? placement->rank_count
                          : (int)round_up(48, (size_t)placement->host_count);
    double most = 0;
    for (int host = 0; host < placement->host_count && kind == KIND_REDUCE_SCATTER; host++) {
        const double part = (double)placement_host_size(placement, host) / total;
        most = fmax(most, bytes_of_owner(kind, weights, host, part));
    }
    if (kind == KIND_REDUCE_SCATTER) {
        return most;
    }
    double best[MOST_SHARES] = {0}; /* for the hosts so far, by how many shares they have */
    for (int host = 0; host < placement->host_count; host++) {
        for (int shares = total; shares >= 0; shares--) {
            double least = INFINITY;
            for (int own = host == 0 ? shares : 0; own <= shares; own++) {
                const double bytes = bytes_of_owner(kind, weights, host, (double)own / total);
                least = fmin(least, fmax(bytes, best[shares - own]));
            }
            best[shares] = least;
        }
    }
    return best[total];
}

static const double ROUNDING = 1.001;

/* ---- The cases ---- */

static void check_near_lower_bound(rondo_type type, double factor) {
    const struct busiest busiest = measure_choice(KIND_ALL_REDUCE, type);
    const double bound = lower_bound(type);
    CHECK_THAT(busiest.host_bytes * ROUNDING >= bound &&
                   busiest.host_bytes <= bound * factor * ROUNDING,
               "%s on %d ranks and %d hosts: %.3f, but the bound is %.3f", type_table[type].name,
               placement->rank_count, placement->host_count, busiest.host_bytes, bound);
    CHECK(busiest.rank_bytes <= busiest.host_bytes / placement->smallest_host * ROUNDING);
    CHECK(busiest.links <= max_int(15, 2 * doublings(placement->rank_count)));
}

static void an_all_reduce_is_near_the_lower_bound(void) {
    static const struct {
        struct deal deal;
        double wide_factor;
        double narrow_factor;
    } rows[] = {
        {{6, 2, 3}, 1, 1},          {{5, 2, 3}, 1, 1.12},        {{12, 2, 6}, 1, 1},
        {{8, 2, 1}, 1, 1},          {{16, 2, 1}, 1, 1},          {{24, 3, 1}, 1, 1},
        {{40, 5, 8}, 1, 1},         {{24, 4, 6}, 1.125, 1.16},   {{12, 4, 3}, 1.125, 1.1},
        {{384, 128, 3}, 1.21, 1.2}, {{600, 100, 6}, 1.25, 1.31}, {{512, 64, 1}, 1, 1.1},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        place_dealt(rows[i].deal);
        check_near_lower_bound(RONDO_FLOAT32, rows[i].wide_factor);
        check_near_lower_bound(RONDO_BFLOAT16, rows[i].narrow_factor);
    }
}

static void check_owners_are_balanced(rondo_type type) {
    for (size_t i = 0; i < LENGTH(sums); i++) {
        const struct algo_request request = large_sum(sums[i], type);
        const double bytes = measure(ALGO_SUBTREES, &request).host_bytes;
        const double best = best_with_owners(sums[i], type);
        CHECK_THAT(bytes <= best * ROUNDING, "%s of %s on %d ranks and %d hosts: %.3f, not %.3f",
                   kind_table[sums[i]].name, type_table[type].name, placement->rank_count,
                   placement->host_count, bytes, best);
    }
}

static void owners_divide_the_data_as_well_as_they_can(void) {
    static const struct deal deals[] = {{6, 2, 3},  {5, 2, 3}, {12, 2, 6}, {24, 4, 6},
                                        {12, 4, 3}, {8, 2, 1}, {16, 2, 1}};
    for (size_t i = 0; i < LENGTH(deals); i++) {
        place_dealt(deals[i]);
        check_owners_are_balanced(RONDO_FLOAT32);
        check_owners_are_balanced(RONDO_BFLOAT16);
    }
    for (unsigned seed = 0; seed < 100; seed++) {
        place_at_random(seed, 2 + (int)seed % 14);
        check_owners_are_balanced(seed % 3 ? RONDO_FLOAT32 : RONDO_FLOAT8_E4M3);
        const struct algo_request request = large_sum(KIND_ALL_REDUCE, RONDO_FLOAT32);
        const double bytes = measure(ALGO_SUBTREES, &request).host_bytes;
        const double factor = bytes / lower_bound(RONDO_FLOAT32);
        CHECK_THAT(factor * ROUNDING >= 1 && factor <= 2 * ROUNDING, "seed %u: %.2f", seed, factor);
    }
}

static void check_load(enum algorithm algorithm, const struct algo_request *request, double least,
                       double most) {
    const struct algo_call call = cost_call(request);
    const struct network_load load = algorithm_table[algorithm]->load(&call).network;
    const struct busiest busiest = measure(algorithm, request);
    const double ratio = load.host_bytes / input_bytes(request) / busiest.host_bytes;
    CHECK_THAT(ratio * ROUNDING >= least && ratio <= most * ROUNDING && load.links >= busiest.links,
               "%s %s on %d ranks and %d hosts: the load has %.2f times the bytes, and %d of %d "
               "links",
               algo_name(algorithm), kind_table[request->kind].name, request->rank_count,
               placement->host_count, ratio, load.links, busiest.links);
}

/* Sliced's is an estimate, for a root on any host. Among a few ranks it is too high. */
static void loads_are_true_to_the_plans(void) {
    static const struct deal deals[] = {{5, 2, 3},   {24, 4, 6},  {16, 2, 1},   {40, 8, 5},
                                        {96, 16, 6}, {69, 23, 3}, {160, 20, 1}, {216, 36, 6}};
    for (size_t i = 0; i < LENGTH(deals) * LENGTH(sums); i++) {
        place_dealt(deals[i / LENGTH(sums)]);
        const struct algo_request request =
            large_sum(sums[i % LENGTH(sums)], i % 2 ? RONDO_FLOAT32 : RONDO_BFLOAT16);
        check_load(ALGO_SUBTREES, &request, request.kind == KIND_REDUCE_SCATTER ? 0.9 : 1, 1);
        if (placement->rank_count > 8) {
            check_load(ALGO_SLICED, &request, 0.95, request.kind == KIND_REDUCE ? 1.6 : 1.2);
        }
    }
}

static void prove_subtrees(enum kind kind, int root) {
    const struct algo_request request = large_sum(kind, RONDO_FLOAT32);
    const struct plan_shape shape = algo_shape(&request, 0, kind == KIND_REDUCE ? root : 0);
    CHECK_THAT(algo_check(ALGO_SUBTREES, &shape) == RONDO_OK, "%s on %d ranks and %d hosts: %s",
               kind_table[kind].name, shape.rank_count, placement->host_count, rondo_last_error());
}

/* Groups of unequal sizes have members that are no owners, and such a one may have the root. */
static void several_stages_are_proved(void) {
    for (int host_count = 16; host_count <= 72; host_count += 7) {
        place_at_random((unsigned)host_count, host_count);
        for (size_t i = 0; i < LENGTH(sums); i++) {
            prove_subtrees(sums[i], placement->members[placement->rank_count - 1]);
        }
    }
}

/* The last stage has one owner, and a reduce-scatter's slice takes more than two messages. */
static void hundreds_of_hosts_are_proved(void) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    test_skip("too slow under a sanitizer");
#endif
    for (int rank = 0; rank < 523; rank++) {
        labels[rank] = max_int(0, rank - 2);
    }
    place(523);
    for (size_t i = 0; i < LENGTH(sums); i++) {
        prove_subtrees(sums[i], 300);
    }
}

/* Where hosts are teams and their number is a power of two, subtrees has nothing to add. */
static void good_placements_keep_their_plans(void) {
    static const struct deal deals[] = {{4, 2, 2}, {16, 2, 8}, {28, 4, 8}, {512, 64, 8}};
    for (size_t i = 0; i < LENGTH(deals) * LENGTH(sums); i++) {
        place_dealt(deals[i / LENGTH(sums)]);
        struct algo_request request = large_sum(sums[i % LENGTH(sums)], RONDO_FLOAT32);
        for (; request.count > 0; request.count /= 4) {
            CHECK(choose(&request) != ALGO_SUBTREES);
        }
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(an_all_reduce_is_near_the_lower_bound),
        CASE(owners_divide_the_data_as_well_as_they_can),
        CASE(loads_are_true_to_the_plans),
        CASE(several_stages_are_proved),
        CASE(hundreds_of_hosts_are_proved),
        CASE(good_placements_keep_their_plans),
    };
    return RUN_CASES(cases, argc, argv);
}
