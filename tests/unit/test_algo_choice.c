/* The settings that limit the choice of algorithm, and the choice itself. */
#include "algo/algo.h"
#include "plan/print.h"
#include "support/capture.h"
#include "support/harness.h"
#include "util/util.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BIT(algorithm) (1 << (algorithm))

static rondo_status parse(const char *rondo_algo, const char *nccl_algo, const char *nccl_proto,
                          struct algo_policy *policy) {
    struct settings settings = {0};
    snprintf(settings.algo, sizeof settings.algo, "%s", rondo_algo);
    snprintf(settings.nccl_algo, sizeof settings.nccl_algo, "%s", nccl_algo);
    snprintf(settings.proto, sizeof settings.proto, "%s", nccl_proto);
    return algo_policy_parse(&settings, policy);
}

static void lists_of_algorithms(void) {
    static const struct {
        const char *rondo_algo;
        const char *nccl_algo;
        int all_reduce;
        int broadcast;
    } rows[] = {
        {"", "", ALGO_ALL, ALGO_ALL},
        {"", "^NVLS", ALGO_ALL, ALGO_ALL},
        {"", "NVLS,nvlstree,PAT,COLLNET_DIRECT,CollnetChain", 0, 0},
        {"", "RING", BIT(ALGO_RING), BIT(ALGO_RING)},
        {"", "^Ring, Tree", ALGO_ALL - BIT(ALGO_RING) - BIT(ALGO_TREE),
         ALGO_ALL - BIT(ALGO_RING) - BIT(ALGO_TREE)},
        {"", "ring;allreduce:^tree", ALGO_ALL - BIT(ALGO_TREE), BIT(ALGO_RING)},
        {"", "AllReduce:Tree;", BIT(ALGO_TREE), ALGO_ALL},
        {"", "ring;allreduce:^", ALGO_ALL, BIT(ALGO_RING)},
        {"", "ring;allreduce:,", 0, BIT(ALGO_RING)},
        {"", ":ring:", BIT(ALGO_RING), BIT(ALGO_RING)},
        {"", "allreduce::tree:ring", BIT(ALGO_TREE), ALGO_ALL},
        {"one_shot,Halving", "", BIT(ALGO_ONE_SHOT) + BIT(ALGO_HALVING),
         BIT(ALGO_ONE_SHOT) + BIT(ALGO_HALVING)},
        {"direct", "Tree", BIT(ALGO_DIRECT), BIT(ALGO_DIRECT)},
        {"all_reduce:direct", "Tree", BIT(ALGO_DIRECT), BIT(ALGO_TREE)},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        struct algo_policy policy;
        CHECK_EQUAL(parse(rows[i].rondo_algo, rows[i].nccl_algo, "", &policy), RONDO_OK);
        CHECK_THAT(policy.algorithms[KIND_ALL_REDUCE] == rows[i].all_reduce &&
                       policy.algorithms[KIND_BROADCAST] == rows[i].broadcast,
                   "RONDO_ALGO=%s NCCL_ALGO=%s", rows[i].rondo_algo, rows[i].nccl_algo);
    }
}

static void lists_of_protocols(void) {
    static const struct {
        const char *nccl_proto;
        bool all_reduce;
        bool broadcast;
    } rows[] = {
        {"", true, true},    {"Simple", false, false},    {"ll", true, true},
        {"^LL", true, true}, {"^LL,LL128", false, false}, {"simple;allreduce:LL128", true, false},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        struct algo_policy policy;
        CHECK_EQUAL(parse("", "", rows[i].nccl_proto, &policy), RONDO_OK);
        CHECK_THAT(policy.inline_payload[KIND_ALL_REDUCE] == rows[i].all_reduce &&
                       policy.inline_payload[KIND_BROADCAST] == rows[i].broadcast,
                   "NCCL_PROTO=%s", rows[i].nccl_proto);
    }
}

static void malformed_settings(void) {
    static const char *const rows[][4] = {
        {"butterfly", "", "", "RONDO_ALGO: \"butterfly\" is not one of one_shot, direct"},
        {"NVLS", "", "", "RONDO_ALGO: \"NVLS\""},
        {"ring,^tree", "", "", "RONDO_ALGO: \"^tree\""},
        {"^", "", "", "RONDO_ALGO: a list is empty"},
        {"allreduce:", "", "", "RONDO_ALGO: a list is empty"},
        {"scan:ring", "", "", "RONDO_ALGO: \"scan\" is not a collective"},
        {"allreduce:ring;tree", "", "", "RONDO_ALGO: only the first list"},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        struct algo_policy policy;
        CHECK_EQUAL(parse(rows[i][0], rows[i][1], rows[i][2], &policy), RONDO_ERROR_ARGUMENT);
        CHECK_CONTAINS(rondo_last_error(), rows[i][3]);
    }
}

static void malformed_nccl_settings_are_passed_over(void) {
    static const char *const rows[][3] = {
        {"rin", "", "NCCL_ALGO: \"rin\" is not one of Ring, Tree"},
        {"%s%n", "", "NCCL_ALGO: \"%s%n\""},
        {"tree;scan:ring", "", "NCCL_ALGO: \"scan\" is not a collective"},
        {"allreduce:ring;tree", "", "NCCL_ALGO: only the first list"},
        {"", "Simple,LL64", "NCCL_PROTO: \"LL64\""},
    };
    struct algo_policy unlimited;
    CHECK_EQUAL(parse("", "", "", &unlimited), RONDO_OK);
    for (size_t i = 0; i < LENGTH(rows); i++) {
        struct algo_policy policy;
        const struct capture capture = capture_begin(STDERR_FILENO);
        const rondo_status status = parse("", rows[i][0], rows[i][1], &policy);
        CHECK_CONTAINS(capture_end(capture), rows[i][2]);
        CHECK_EQUAL(status, RONDO_OK);
        CHECK(memcmp(&policy, &unlimited, sizeof policy) == 0);
    }
}

/* A float32 sum, with a core for each rank. */
static struct algo_request request_for(enum kind kind, int rank_count, size_t bytes) {
    return (struct algo_request){.kind = kind,
                                 .type = RONDO_FLOAT32,
                                 .op = kind_table[kind].reduces ? OP_SUM : OP_COPY,
                                 .count = bytes / sizeof(float),
                                 .rank_count = rank_count,
                                 .core_count = rank_count};
}

static struct algo_choice choose(const char *rondo_algo, struct algo_request request) {
    struct algo_policy policy;
    CHECK_EQUAL(parse(rondo_algo, "", "", &policy), RONDO_OK);
    return algo_choose(&policy, &request);
}

static enum algorithm best(enum kind kind, int rank_count, size_t bytes) {
    return choose("", request_for(kind, rank_count, bytes)).algorithm;
}

static void two_ranks_change_from_one_shot_to_direct(void) {
    const rondo_type types[] = {RONDO_FLOAT32, RONDO_BFLOAT16, RONDO_INT64};
    for (size_t i = 0; i < LENGTH(types); i++) {
        struct algo_request request = request_for(KIND_ALL_REDUCE, 2, 0);
        request.type = types[i];
        for (size_t bytes = 8; bytes <= 1024 * MIB; bytes *= 2) {
            request.count = bytes / type_table[types[i]].bytes;
            const enum algorithm algorithm = choose("", request).algorithm;
            CHECK(bytes > KIB || algorithm == ALGO_ONE_SHOT);
            CHECK(bytes < 8 * KIB || algorithm == ALGO_DIRECT);
        }
    }
}

static void many_ranks_avoid_a_link_to_everyone(void) {
    const enum kind kinds[] = {KIND_ALL_REDUCE, KIND_BROADCAST, KIND_REDUCE, KIND_BARRIER};
    for (size_t i = 0; i < LENGTH(kinds); i++) {
        const enum algorithm algorithm = best(kinds[i], 256, 8);
        CHECK(algorithm == ALGO_TREE || algorithm == ALGO_HALVING);
    }
    CHECK_EQUAL(best(KIND_BROADCAST, 16, 256 * MIB), ALGO_CHAIN);
}

static void shared_cores_favour_few_hops(void) {
    struct algo_request request = request_for(KIND_BARRIER, 64, 0);
    CHECK(choose("", request).algorithm != ALGO_ONE_SHOT);
    request.core_count = 2;
    CHECK_EQUAL(choose("", request).algorithm, ALGO_ONE_SHOT);
}

static void partials_of_narrow_floats_cost_more(void) {
    const struct algo_request wide = request_for(KIND_ALL_REDUCE, 8, MIB);
    struct algo_request narrow = wide;
    narrow.type = RONDO_FLOAT8_E4M3;
    narrow.count = MIB;
    CHECK(algo_estimate(ALGO_TREE, &narrow) > 2 * algo_estimate(ALGO_TREE, &wide));
    CHECK(algo_estimate(ALGO_DIRECT, &narrow) == algo_estimate(ALGO_DIRECT, &wide));
}

static void a_ring_serves_only_where_order_is_free(void) {
    struct algo_request request = request_for(KIND_ALL_REDUCE, 5, MIB);
    for (int type = 0; type < TYPE_COUNT; type++) {
        for (int op = 0; op < OP_COPY; op++) {
            request.type = type;
            request.op = op;
            const bool is_integer =
                type <= RONDO_UINT64 || (type >= RONDO_INT16 && type <= RONDO_BOOL);
            const bool is_free = is_integer || op == OP_MIN || op == OP_MAX;
            const struct algo_choice choice = choose("ring", request);
            CHECK_EQUAL(choice.algorithm == ALGO_RING, is_free);
            CHECK_EQUAL(choice.overrides_policy, !is_free);
        }
    }
    CHECK_EQUAL(choose("chain", request_for(KIND_BROADCAST, 5, 8)).algorithm, ALGO_CHAIN);
    CHECK(choose("chain", request_for(KIND_REDUCE, 5, 8)).overrides_policy);
}

static void messages_must_fit_a_slot(void) {
    CHECK(!choose("halving", request_for(KIND_ALL_REDUCE, 512, MIB)).overrides_policy);
    CHECK(choose("halving", request_for(KIND_ALL_REDUCE, 513, MIB)).overrides_policy);
}

static void transfers_ignore_the_policy(void) {
    const struct algo_choice choice = choose("tree", request_for(KIND_SEND, 8, MIB));
    CHECK_EQUAL(choice.algorithm, ALGO_ONE_SHOT);
    CHECK(!choice.overrides_policy);
}

static int most_operands(const struct plan *plan) {
    int most = 0;
    for (int i = 0; i < plan->step_count; i++) {
        const struct plan_step *step = &plan->steps[i];
        most = max_int(most, max_int(step->source_count, step->destination_count));
    }
    return most;
}

static void check_choice(const char *rondo_algo, struct algo_request request) {
    const struct algo_choice choice = choose(rondo_algo, request);
    if (isinf(choice.microseconds)) {
        CHECK(request.on_device && request.rank_count > 255);
        CHECK(request.device.streams_wait || request.kind == KIND_REDUCE_SCATTER);
        return;
    }
    CHECK(isfinite(choice.microseconds) && choice.microseconds >= 0);
    CHECK(choice.algorithm != ALGO_MAPPED);
    CHECK(!request.device.streams_wait || algo_is_direct(choice.algorithm));

    const struct plan_shape shape = {.kind = request.kind, .rank_count = request.rank_count};
    struct plan plan;
    CHECK_EQUAL(algo_build(choice.algorithm, &shape, &plan), RONDO_OK);
    CHECK(plan.message_chunks <= 256);
    CHECK(!request.on_device || most_operands(&plan) <= 255);
    plan_free(&plan);
}

static void every_request_gets_a_plan(void) {
    const int rank_counts[] = {1, 2, 3, 64, 255, 256, 257, 999};
    const size_t sizes[] = {0, MIB, SIZE_MAX / 1024};
    for (int kind = 0; kind < KIND_COUNT; kind++) {
        for (size_t i = 0; i < LENGTH(rank_counts) * LENGTH(sizes); i++) {
            struct algo_request request =
                request_for(kind, rank_counts[i / LENGTH(sizes)], sizes[i % LENGTH(sizes)]);
            for (int forced = 0; forced <= ALGO_COUNT; forced++) {
                const char *setting = forced == ALGO_COUNT ? "" : algo_name(forced);
                request.on_device = false;
                request.device = (struct algo_device){0};
                check_choice(setting, request);
                request.on_device = true;
                check_choice(setting, request);
                request.device = (struct algo_device){true, true, true, 4 * MIB, 4 * MIB};
                check_choice(setting, request);
            }
        }
    }
}

/* Free it with free. */
static struct placement *place_in_blocks(int host_count, int host_size, int rail_count) {
    static int hosts[4096];
    static int rails[4096];
    for (int rank = 0; rank < host_count * host_size; rank++) {
        hosts[rank] = rank / host_size;
        rails[rank] = rank % host_size % rail_count;
    }
    struct placement *placement;
    CHECK_EQUAL(placement_create(host_count * host_size, hosts, rails, &placement), RONDO_OK);
    return placement;
}

static struct algo_request on_gpus(enum kind kind, const struct placement *placement,
                                   size_t bytes) {
    struct algo_request request = request_for(kind, placement->rank_count, bytes);
    request.placement = placement;
    request.on_device = true;
    return request;
}

static struct plan chosen_plan(const char *rondo_algo, struct algo_request request, int rank) {
    const struct algo_choice choice = choose(rondo_algo, request);
    CHECK(isfinite(choice.microseconds));
    const struct plan_shape shape = algo_shape(&request, rank, 0);
    struct plan plan;
    CHECK_EQUAL(algo_build(choice.algorithm, &shape, &plan), RONDO_OK);
    return plan;
}

static struct plan_traffic network_traffic(struct algo_request request, int rank) {
    struct plan plan = chosen_plan("", request, rank);
    struct plan_summary summary;
    CHECK_EQUAL(plan_summarize(&plan, request.type, request.count, &summary), RONDO_OK);
    plan_free(&plan);
    return summary.network;
}

/* Each row is tried with one NIC and with one for each GPU, in a cluster and on loopback. */
static void gpus_on_two_hosts_send_each_byte_once(void) {
    const int host_sizes[] = {1, 2, 4, 8};
    for (size_t i = 0; i < 4 * LENGTH(host_sizes); i++) {
        const int size = host_sizes[i / 4];
        struct placement *placement = place_in_blocks(2, size, i % 2 ? size : 1);
        placement->is_loopback = i & 2;
        for (size_t bytes = 4 * MIB; bytes <= 4096 * MIB; bytes *= 2) {
            for (int rank = 0; rank < 2 * size; rank++) {
                const struct algo_request request = on_gpus(KIND_ALL_REDUCE, placement, bytes);
                CHECK_THAT(network_traffic(request, rank).sent_bytes == (double)bytes / size,
                           "row %zu, %zu bytes", i, bytes);
            }
        }
        free(placement);
    }
}

static void gpus_relay_a_small_all_to_all(void) {
    for (int i = 0; i < 4; i++) {
        struct placement *placement = place_in_blocks(4, 4, i % 2 ? 4 : 1);
        placement->is_loopback = i & 2;
        for (size_t bytes = 4; bytes <= 4 * KIB; bytes *= 4) {
            const struct algo_request request = on_gpus(KIND_ALL_TO_ALL, placement, bytes);
            CHECK_EQUAL(choose("", request).algorithm, ALGO_RELAY);
        }
        CHECK(algo_is_direct(choose("", on_gpus(KIND_ALL_TO_ALL, placement, 16 * MIB)).algorithm));
        free(placement);
    }
}

static void steps_across_hosts_fit_a_kernel(void) {
    const int layouts[][2] = {{32, 8}, {512, 8}, {2, 256}, {300, 1}};
    for (size_t i = 0; i < LENGTH(layouts); i++) {
        struct placement *placement = place_in_blocks(layouts[i][0], layouts[i][1], 1);
        for (int kind = 0; kind < COLLECTIVE_COUNT; kind++) {
            for (int forced = 0; forced < ALGO_COUNT; forced++) {
                struct plan plan = chosen_plan(algo_name(forced), on_gpus(kind, placement, KIB), 0);
                CHECK_THAT(most_operands(&plan) <= 255, "%s of %s on %dx%d",
                           algo_name(plan.algorithm), kind_table[kind].name, layouts[i][0],
                           layouts[i][1]);
                plan_free(&plan);
            }
        }
        free(placement);
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(lists_of_algorithms),
        CASE(lists_of_protocols),
        CASE(malformed_settings),
        CASE(malformed_nccl_settings_are_passed_over),
        CASE(two_ranks_change_from_one_shot_to_direct),
        CASE(many_ranks_avoid_a_link_to_everyone),
        CASE(shared_cores_favour_few_hops),
        CASE(partials_of_narrow_floats_cost_more),
        CASE(a_ring_serves_only_where_order_is_free),
        CASE(messages_must_fit_a_slot),
        CASE(transfers_ignore_the_policy),
        CASE(every_request_gets_a_plan),
        CASE(gpus_on_two_hosts_send_each_byte_once),
        CASE(gpus_relay_a_small_all_to_all),
        CASE(steps_across_hosts_fit_a_kernel),
    };
    return RUN_CASES(cases, argc, argv);
}
