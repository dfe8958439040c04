/* Plans for ranks on several hosts: their proofs, what they send across, and the choice. */
#include "algo/algorithm.h"
#include "plan/print.h"
#include "support/harness.h"

#include <math.h>
#include <stdlib.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
static const bool is_sanitized = true;
#else
static const bool is_sanitized = false;
#endif

enum {
    MOST_RANKS = 4100
};

/* The placement under test, and what it is made from. */
static struct placement *placement;
static int hosts[MOST_RANKS];
static int rails[MOST_RANKS];

static void place(int rank_count) {
    free(placement);
    CHECK_EQUAL(placement_create(rank_count, hosts, rails, &placement), RONDO_OK);
}

/* The last host takes what is left. */
static void place_in_blocks(int rank_count, int host_size) {
    for (int rank = 0; rank < rank_count; rank++) {
        hosts[rank] = rank / host_size;
    }
    place(rank_count);
}

static void place_interleaved(int rank_count, int host_count) {
    for (int rank = 0; rank < rank_count; rank++) {
        hosts[rank] = rank % host_count;
    }
    place(rank_count);
}

static struct plan_shape shape_for(enum kind kind, int root, bool any_order) {
    return (struct plan_shape){.kind = kind,
                               .rank_count = placement->rank_count,
                               .root = kind_table[kind].rooted == ROOTED_NOT ? 0 : root,
                               .placement = placement,
                               .any_order = any_order};
}

static void prove(enum algorithm algorithm, struct plan_shape shape) {
    CHECK_THAT(algo_check(algorithm, &shape) == RONDO_OK,
               "%s %s on %d ranks and %d hosts, root %d, any order %d: %s", algo_name(algorithm),
               kind_table[shape.kind].name, shape.rank_count, placement->host_count, shape.root,
               shape.any_order, rondo_last_error());
}

/* Every plan that depends on the placement. */
static void prove_all(int root) {
    static const enum algorithm algorithms[] = {ALGO_LEADER, ALGO_SLICED, ALGO_STREAMED,
                                                ALGO_RELAY,  ALGO_RING,   ALGO_CHAIN};
    for (size_t i = 0; i < LENGTH(algorithms) && placement->host_count > 1; i++) {
        for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
            if (!algo_has_plan(algorithms[i], kind)) {
                continue;
            }
            prove(algorithms[i], shape_for(kind, root, true));
            if (kind_table[kind].reduces && !algorithm_table[algorithms[i]]->reorders) {
                prove(algorithms[i], shape_for(kind, root, false));
            }
        }
    }
    for (int kind = 0; kind < COLLECTIVE_COUNT && placement->host_count > 1; kind++) {
        struct plan_shape shape = shape_for(kind, root, false);
        shape.partial_width = 1 << root % 3;
        if (algo_has_plan(ALGO_SUBTREES, kind)) {
            prove(ALGO_SUBTREES, shape);
        }
    }
}

static void a_placement_is_surveyed(void) {
    static const int labels[] = {4, 4, 1, 1, 4, 4, 4};
    static const int nics[] = {7, 7, 0, 1, 2, 2, 2};
    CHECK_EQUAL(placement_create(LENGTH(labels), labels, nics, &placement), RONDO_OK);
    CHECK_EQUAL(placement->host_count, 2);
    CHECK_EQUAL(placement->smallest_host, 2);
    CHECK_EQUAL(placement->largest_host, 5);
    CHECK_EQUAL(placement->rail_count, 2);
    CHECK_EQUAL(placement->block_size, 2);

    static const int numbers[] = {0, 0, 1, 1, 0, 0, 0};
    static const int members[] = {0, 1, 4, 5, 6, 2, 3};
    static const int by_local_rank[] = {4, 0, 5, 1, 6, 2, 3};
    for (size_t i = 0; i < LENGTH(labels); i++) {
        CHECK_EQUAL(placement->hosts[i], numbers[i]);
        CHECK_EQUAL(placement->members[i], members[i]);
        CHECK_EQUAL(placement->positions[members[i]], i);
        CHECK_EQUAL(placement->by_local_rank[i], by_local_rank[i]);
        CHECK_EQUAL(placement->local_ranks[by_local_rank[i]], i % 5);
    }
}

static void blocks_are_proved(void) {
    for (int rank_count = 2; rank_count <= (is_sanitized ? 14 : 36); rank_count++) {
        for (int host_size = 1; host_size <= 8; host_size++) {
            place_in_blocks(rank_count, host_size);
            prove_all((rank_count * host_size / 3) % rank_count);
        }
    }
}

static void every_root_is_proved(void) {
    static const int rows[][2] = {{4, 2}, {5, 3}, {7, 1}, {11, 2}, {14, 4}};
    for (size_t i = 0; i < LENGTH(rows); i++) {
        place_in_blocks(rows[i][0], rows[i][1]);
        for (int root = 0; root < rows[i][0]; root++) {
            prove_all(root);
        }
    }
}

static void interleaved_ranks_are_proved(void) {
    for (int rank_count = 3; rank_count <= (is_sanitized ? 10 : 24); rank_count++) {
        for (int host_count = 2; host_count <= min_int(rank_count, 6); host_count++) {
            place_interleaved(rank_count, host_count);
            prove_all(rank_count - host_count);
        }
    }
}

/* Runs of ranks share a host, so that some placements have blocks, and rails are random too. */
static void random_placements_are_proved(void) {
    for (int seed = 1; seed <= (is_sanitized ? 30 : 300); seed++) {
        unsigned state = (unsigned)seed;
        const int rank_count = 2 + rand_r(&state) % 40;
        const int host_count = 1 + rand_r(&state) % min_int(rank_count, 12);
        const int run = 1 << rand_r(&state) % 3;
        for (int rank = 0; rank < rank_count; rank++) {
            hosts[rank] = rank % run == 0 ? rand_r(&state) % host_count : hosts[rank - 1];
            rails[rank] = rand_r(&state) % (1 + seed % 4);
        }
        place(rank_count);
        prove_all(rand_r(&state) % rank_count);
    }
}

/* Past 512 ranks, messages travel in more than two parts. A lone last rank has the most ghosts. */
static void hundreds_of_ranks_are_proved(void) {
    if (is_sanitized) {
        test_skip("too slow under a sanitizer");
    }
    place_in_blocks(128, 8);
    prove_all(77);
    place_in_blocks(513, 8);
    for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
        if (kind != KIND_ALL_TO_ALL) {
            const bool slices = algo_has_plan(ALGO_SLICED, kind);
            const bool relays = algo_has_plan(ALGO_RELAY, kind);
            prove(slices   ? ALGO_SLICED
                  : relays ? ALGO_RELAY
                           : ALGO_LEADER,
                  shape_for(kind, 300, false));
        }
    }
    place_in_blocks(1100, 8);
    prove(ALGO_RELAY, shape_for(KIND_GATHER, 1099, false));
    prove(ALGO_RELAY, shape_for(KIND_SCATTER, 5, false));
}

static void combining_hosts_that_are_not_blocks_is_rejected(void) {
    place_in_blocks(5, 3);
    struct plan plans[5];
    struct plan_shape shape = shape_for(KIND_ALL_REDUCE, 0, true);
    for (shape.rank = 0; shape.rank < shape.rank_count; shape.rank++) {
        CHECK_EQUAL(algo_build(ALGO_SLICED, &shape, &plans[shape.rank]), RONDO_OK);
    }
    CHECK_EQUAL(plan_check(plans, 5, PLAN_ORDER_ANY), RONDO_OK);
    CHECK_EQUAL(plan_check(plans, 5, PLAN_ORDER_CONTRACT), RONDO_ERROR_INTERNAL);
    CHECK_CONTAINS(rondo_last_error(),
                   "is (((x0 + x1) + x2) + (x3 + x4)), not (((x0 + x1) + (x2 + x3)) + x4)");
    for (size_t i = 0; i < LENGTH(plans); i++) {
        plan_free(&plans[i]);
    }
}

static struct algo_request request_for(enum kind kind, rondo_type type, size_t bytes) {
    return (struct algo_request){.kind = kind,
                                 .type = type,
                                 .op = kind_table[kind].reduces ? OP_SUM : OP_COPY,
                                 .count = bytes / type_table[type].bytes,
                                 .rank_count = placement->rank_count,
                                 .placement = placement,
                                 .core_count = placement->rank_count};
}

static enum algorithm choose(const struct algo_request *request, bool never_relays) {
    struct algo_policy policy;
    CHECK_EQUAL(algo_policy_parse(&(struct settings){.pxn_disable = never_relays}, &policy),
                RONDO_OK);
    return algo_choose(&policy, request).algorithm;
}

static struct plan_traffic network_traffic(enum algorithm algorithm,
                                           const struct algo_request *request, int rank) {
    const struct plan_shape shape = algo_shape(request, rank, 0);
    struct plan plan;
    struct plan_summary summary;
    CHECK_EQUAL(algo_build(algorithm, &shape, &plan), RONDO_OK);
    CHECK(plan.message_chunks <= MOST_MESSAGE_CHUNKS);
    CHECK_EQUAL(plan_summarize(&plan, request->type, request->count, &summary), RONDO_OK);
    plan_free(&plan);
    return summary.network;
}

static struct plan_traffic traffic_of_host(const struct algo_request *request, bool never_relays,
                                           int host) {
    struct plan_traffic total = {0};
    for (int i = placement->host_starts[host]; i < placement->host_starts[host + 1]; i++) {
        const struct plan_traffic own =
            network_traffic(choose(request, never_relays), request, placement->members[i]);
        total.sent_messages += own.sent_messages;
        total.sent_bytes += own.sent_bytes;
    }
    return total;
}

static void check_data_crosses_once(rondo_type type) {
    struct algo_request request = request_for(KIND_ALL_REDUCE, type, 64 * MIB);
    for (int variant = 0; variant < 4; variant++) {
        placement->is_loopback = variant % 2;
        request.core_count = variant / 2 ? 2 : placement->rank_count;
        CHECK_EQUAL(traffic_of_host(&request, false, 0).sent_bytes, 64 * MIB);
        CHECK_EQUAL(traffic_of_host(&request, false, 1).sent_bytes, 64 * MIB);
    }
}

static void a_large_all_reduce_crosses_once_each_way(void) {
    place_in_blocks(4, 2);
    check_data_crosses_once(RONDO_FLOAT32);
    place_in_blocks(16, 8);
    check_data_crosses_once(RONDO_FLOAT32);
    place_in_blocks(5, 3);
    check_data_crosses_once(RONDO_INT32);
    place_interleaved(6, 2);
    check_data_crosses_once(RONDO_INT32);
}

static void a_small_all_to_all_is_relayed(void) {
    place_in_blocks(16, 4);
    struct algo_request request = request_for(KIND_ALL_TO_ALL, RONDO_FLOAT32, 256);
    for (int variant = 0; variant < 4; variant++) {
        placement->is_loopback = variant % 2;
        request.core_count = variant / 2 ? 2 : 16;
        CHECK_EQUAL(traffic_of_host(&request, false, variant).sent_messages, 48 / 4);
        CHECK_EQUAL(traffic_of_host(&request, true, variant).sent_messages, 192 / 4);
    }
}

static void a_large_job_relays_at_every_size(void) {
    place_in_blocks(4096, 8);
    const struct algo_request request = request_for(KIND_ALL_TO_ALL, RONDO_FLOAT32, 16 * MIB);
    CHECK_EQUAL(network_traffic(choose(&request, false), &request, 1234).links, 511);
}

static void a_forced_relay_yields_to_pxn_disable(void) {
    place_in_blocks(16, 4);
    const struct algo_request request = request_for(KIND_GATHER, RONDO_FLOAT32, 8);
    struct algo_policy policy;
    CHECK_EQUAL(
        algo_policy_parse(&(struct settings){.algo = "relay", .pxn_disable = true}, &policy),
        RONDO_OK);
    CHECK_EQUAL(algo_choose(&policy, &request).algorithm, ALGO_ONE_SHOT);
}

static void check_stays_on_rail(enum algorithm algorithm, struct plan_shape shape) {
    for (shape.rank = 0; shape.rank < shape.rank_count; shape.rank++) {
        struct plan plan;
        CHECK_EQUAL(algo_build(algorithm, &shape, &plan), RONDO_OK);
        for (int i = 0; i < plan.operand_count; i++) {
            const int peer = plan.operands[i].peer;
            CHECK_THAT(plan.operands[i].place != PLACE_LINK || hosts[peer] == hosts[shape.rank] ||
                           rails[peer] == rails[shape.rank],
                       "%s %s links rank %d with rank %d", algo_name(algorithm),
                       kind_table[shape.kind].name, shape.rank, peer);
        }
        plan_free(&plan);
    }
}

/* Each host has two ranks on each of two rails, but in an order of its own. */
static void traffic_stays_on_its_rail(void) {
    static const int nics[] = {0, 0, 1, 1, 1, 0, 1, 0, 1, 1, 0, 0};
    for (size_t rank = 0; rank < LENGTH(nics); rank++) {
        rails[rank] = nics[rank];
    }
    place_in_blocks(LENGTH(nics), 4);
    for (int algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
        for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
            if (algorithm_table[algorithm]->needs_hosts && algo_has_plan(algorithm, kind)) {
                check_stays_on_rail(algorithm, shape_for(kind, 6, false));
            }
        }
    }
}

/* Takes the ends, where ghosts and the root are, and a sample of the ranks between. */
static void check_connections(enum algorithm algorithm, const struct algo_request *request) {
    const int rank_count = request->rank_count;
    for (int rank = 0; rank < rank_count;
         rank += rank < 2 || rank > rank_count - 3 ? 1 : (rank_count - rank) / 2) {
        const int links = network_traffic(algorithm, request, rank).links;
        CHECK_THAT(links <= 2 * doublings(rank_count) + 1,
                   "%s %s on %d ranks and %d hosts: rank %d has %d connections",
                   algo_name(algorithm), kind_table[request->kind].name, rank_count,
                   placement->host_count, rank, links);
    }
}

static void check_every_choice(void) {
    static const rondo_type types[] = {RONDO_BFLOAT16, RONDO_INT32};
    for (int i = 0; i < COLLECTIVE_COUNT * 2; i++) {
        unsigned seen = 0;
        for (size_t bytes = 4; bytes <= 4096 * MIB && i / 2 != KIND_ALL_TO_ALL; bytes *= 2) {
            struct algo_request request = request_for(i / 2, types[i % 2], bytes);
            for (int variant = 0; variant < 4; variant++) {
                placement->is_loopback = variant % 2;
                request.core_count = variant / 2 ? 2 : placement->rank_count;
                const enum algorithm algorithm = choose(&request, false);
                if ((seen & 1U << algorithm) == 0) {
                    check_connections(algorithm, &request);
                }
                seen |= 1U << algorithm;
            }
        }
    }
}

static void connections_stay_logarithmic(void) {
    static const int rank_counts[] = {65, 200, 1000, 4096, 4097};
    static const int sizes[] = {1, 2, 6, 8};
    for (size_t i = 0; i < (is_sanitized ? 2 : LENGTH(rank_counts)); i++) {
        for (size_t j = 0; j < LENGTH(sizes); j++) {
            place_in_blocks(rank_counts[i], sizes[j]);
            check_every_choice();
        }
        place_interleaved(rank_counts[i], 2);
        check_every_choice();
        place_interleaved(rank_counts[i], rank_counts[i] / 8);
        check_every_choice();
    }
}

static void small_goes_to_leaders_and_large_to_slices(void) {
    for (int rank = 0; rank < 4096; rank++) {
        rails[rank] = rank % 8;
    }
    place_in_blocks(4096, 8);
    const struct algo_request small = request_for(KIND_ALL_REDUCE, RONDO_FLOAT32, 8);
    const struct algo_request large = request_for(KIND_ALL_REDUCE, RONDO_FLOAT32, 64 * MIB);
    CHECK_EQUAL(choose(&small, false), ALGO_LEADER);
    CHECK_EQUAL(choose(&large, false), ALGO_SLICED);

    place_in_blocks(4, 2);
    const struct algo_request between_two = request_for(KIND_ALL_REDUCE, RONDO_FLOAT32, 64 * MIB);
    CHECK_EQUAL(choose(&between_two, false), ALGO_STREAMED);
}

static void two_ranks_on_loopback_change_from_one_shot_to_direct(void) {
    place_in_blocks(2, 1);
    placement->is_loopback = true;
    for (size_t bytes = 8; bytes <= 16 * MIB; bytes *= 2) {
        const struct algo_request request = request_for(KIND_ALL_REDUCE, RONDO_FLOAT32, bytes);
        CHECK(bytes > MIB || choose(&request, false) == ALGO_ONE_SHOT);
        CHECK(bytes < 4 * MIB || choose(&request, false) == ALGO_DIRECT);
    }
}

static void a_placement_of_one_host_changes_nothing(void) {
    place_in_blocks(12, 12);
    for (int i = 0; i < ALGO_COUNT * KIND_COUNT; i++) {
        struct algo_request request = request_for(i % KIND_COUNT, RONDO_INT32, MIB);
        const double placed = algo_estimate(i / KIND_COUNT, &request);
        request.placement = NULL;
        CHECK(placed == algo_estimate(i / KIND_COUNT, &request));
        CHECK(isinf(placed) || !algorithm_table[i / KIND_COUNT]->needs_hosts);
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_placement_is_surveyed),
        CASE(blocks_are_proved),
        CASE(every_root_is_proved),
        CASE(interleaved_ranks_are_proved),
        CASE(random_placements_are_proved),
        CASE(hundreds_of_ranks_are_proved),
        CASE(combining_hosts_that_are_not_blocks_is_rejected),
        CASE(a_large_all_reduce_crosses_once_each_way),
        CASE(a_small_all_to_all_is_relayed),
        CASE(a_large_job_relays_at_every_size),
        CASE(a_forced_relay_yields_to_pxn_disable),
        CASE(traffic_stays_on_its_rail),
        CASE(connections_stay_logarithmic),
        CASE(small_goes_to_leaders_and_large_to_slices),
        CASE(two_ranks_on_loopback_change_from_one_shot_to_direct),
        CASE(a_placement_of_one_host_changes_nothing),
    };
    return RUN_CASES(cases, argc, argv);
}
