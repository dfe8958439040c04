/* `rondo plan`: shows and proves what the library would do for one call. */
#include "algo/algo.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/plan/parts.h"
#include "util/status.h"
#include "util/util.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_PRINTED_RANKS = 64,
    MOST_CHECKED_MOVES = 10000000, /* a few seconds' work */
    UNSET = -1
};

static const char usage[] =
    "usage: rondo plan COLLECTIVE [OPTIONS]\n"
    "\n"
    "Prints the plan that Rondo would choose for a call such as all_reduce, and checks it.\n"
    "A placement is hosts x ranks as in 4x8, sizes as in 3+2, each rank's host as in 0,1,0,1,\n"
    "or interleaved, which deals the ranks out to --hosts in turn.\n";

struct options {
    struct algo_request request;
    struct host_options hosts;
    struct placement *placement;
    size_t bytes;
    int rank; /* or UNSET, for all */
    int root;
    int algorithm; /* or UNSET */
    bool always_checks;
};

static bool is_a_rank(const char *what, int rank, int rank_count) {
    if (rank >= rank_count) {
        complain("%s must be below the number of ranks, %d, not %d", what, rank_count, rank);
    }
    return rank < rank_count;
}

/* Checks the options against each other, and fills in what follows from them. */
static bool complete_options(struct options *options) {
    struct algo_request *request = &options->request;
    const struct kind_info *kind = &kind_table[request->kind];
    const struct type_info *type = &type_table[request->type];
    options->placement = parse_placement(&options->hosts);
    if (!options->placement) {
        return false;
    }
    request->placement = options->placement;
    request->rank_count = options->placement->rank_count;
    /* Across hosts, device buffers are staged and follow the host's plans. */
    request->on_device &= !placement_spans_hosts(options->placement);
    if (!is_a_rank("--rank", options->rank, request->rank_count) ||
        !is_a_rank("--root", options->root, request->rank_count)) {
        return false;
    }
    if (options->root != 0 && kind->rooted == ROOTED_NOT) {
        complain("--root does not apply: %s has no root", kind->name);
        return false;
    }
    if (options->bytes % type->bytes != 0) {
        complain("--bytes must be a multiple of %zu for %s", type->bytes, type->name);
        return false;
    }
    request->count = options->bytes / type->bytes;
    request->op = kind->reduces ? request->op : OP_COPY;
    request->core_count = request->core_count == UNSET ? request->rank_count : request->core_count;
    return true;
}

static bool parse_options(int argc, char **argv, struct options *options) {
    static const char *const devices[] = {"host", "cuda"};
    const char *algorithms[ALGO_COUNT];
    for (int i = 0; i < ALGO_COUNT; i++) {
        algorithms[i] = algo_name(i);
    }
    struct algo_request *request = &options->request;
    struct host_options *hosts = &options->hosts;
    int type = RONDO_FLOAT32;
    int op = OP_SUM;
    int device = 0;
    const struct flag flags[] = {
        {0, "ranks", NUMBER("N", &hosts->rank_count, 1, PLAN_MAX_RANKS), "the number of ranks (4)"},
        {0, "hosts", NUMBER("N", &hosts->host_count, 1, PLAN_MAX_RANKS),
         "spread them over N hosts, in blocks (1)"},
        {0, "placement", TEXT("TEXT", &hosts->text), "where the ranks are, as above"},
        {0, "rails", NUMBER("N", &hosts->rail_count, 1, PLAN_MAX_RANKS),
         "the NICs of each host (1)"},
        {0, "loopback", SWITCH(&hosts->is_loopback), "the hosts are all one machine"},
        {0, "rank", NUMBER("R", &options->rank, 0, PLAN_MAX_RANKS - 1),
         "print only this rank's steps (all ranks', if at most 64)"},
        {0, "root", NUMBER("R", &options->root, 0, PLAN_MAX_RANKS - 1), "the root, if any (0)"},
        {0, "bytes", SIZE(&options->bytes), "the size of `count` elements, as 512 or 16M (1M)"},
        {0, "type", CHOICE("TYPE", &type, type_names, TYPE_COUNT), "the element type (float32)"},
        {0, "op", CHOICE("OP", &op, op_names, OP_COPY), "the operator (sum)"},
        {0, "device", CHOICE("NAME", &device, devices, 2), "host or cuda (host)"},
        {0, "cores", NUMBER("N", &request->core_count, 1, INT_MAX),
         "the cores that the ranks share (one each)"},
        {0, "algo", CHOICE("NAME", &options->algorithm, algorithms, ALGO_COUNT),
         "allow only this algorithm (as RONDO_ALGO and NCCL_ALGO say)"},
        {0, "check", SWITCH(&options->always_checks),
         "check the plans even where that takes long and much memory"},
        {0}};
    if (!parse_flags(argc, argv, usage, flags, ANYWHERE)) {
        return false;
    }
    request->type = type;
    request->op = op;
    request->on_device = device == 1;
    if (argc - optind != 1) {
        complain("name one collective, such as all_reduce; see --help");
        return false;
    }
    return parse_collective("the collective", argv[optind], &options->request.kind) &&
           complete_options(options);
}

static void print_request(const struct options *options) {
    const struct algo_request *request = &options->request;
    const struct kind_info *kind = &kind_table[request->kind];
    printf("%s: ranks %d", kind->name, request->rank_count);
    if (placement_spans_hosts(request->placement)) {
        printf(", hosts %d, rails %d", request->placement->host_count,
               request->placement->rail_count);
    }
    if (kind->rooted != ROOTED_NOT) {
        printf(", root %d", options->root);
    }
    if (request->kind != KIND_BARRIER) {
        printf(", count %zu, type %s", request->count, type_table[request->type].name);
    }
    if (kind->reduces) {
        printf(", op %s", op_names[request->op]);
    }
    if (request->on_device) {
        printf(", device cuda\n");
    } else {
        printf(", cores %d\n", request->core_count);
    }
}

static void print_choice(const struct algo_request *request, const struct algo_choice *choice) {
    printf("algorithm: %s%s\n", algo_name(choice->algorithm),
           choice->overrides_policy ? ", since nothing that is allowed can serve this call" : "");
    const char *separator = "estimates: ";
    for (int algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
        const double microseconds = algo_estimate(algorithm, request);
        if (!isinf(microseconds)) {
            printf("%s%s %.2f us", separator, algo_name(algorithm), microseconds);
            separator = ", ";
        }
    }
    printf("\n");
}

static void print_rank(const struct plan *plan, const struct plan_summary *summary) {
    const struct plan_traffic *local = &summary->local;
    const struct plan_traffic *network = &summary->network;
    const struct plan_shape *shape = &plan->shape;
    printf("\nrank %d: steps %d, rounds %d, links %d, bytes sent %.0f, bytes received %.0f\n",
           shape->rank, summary->steps, summary->rounds, local->links + network->links,
           local->sent_bytes + network->sent_bytes,
           local->received_bytes + network->received_bytes);
    if (shape->placement) {
        printf("  on host %d; over the network: connections %d, bytes sent %.0f, bytes received "
               "%.0f\n",
               shape->placement->hosts[shape->rank], network->links, network->sent_bytes,
               network->received_bytes);
    }
    plan_print(stdout, plan);
}

static rondo_status visit_rank(const struct options *options, enum algorithm algorithm, int rank,
                               struct plan_summary *summary) {
    const struct algo_request *request = &options->request;
    const struct plan_shape shape = algo_shape(request, rank, options->root);
    struct plan plan;
    RETURN_IF_FAILED(algo_build(algorithm, &shape, &plan));
    const rondo_status status = plan_summarize(&plan, request->type, request->count, summary);
    const bool prints_all = options->rank == UNSET && request->rank_count <= MOST_PRINTED_RANKS;
    if (status == RONDO_OK && (prints_all || rank == options->rank)) {
        print_rank(&plan, summary);
    }
    plan_free(&plan);
    return status;
}

static rondo_status print_ranks(const struct options *options, enum algorithm algorithm,
                                double *chunk_moves) {
    const int rank_count = options->request.rank_count;
    struct plan_summary *summaries = calloc((size_t)rank_count, sizeof *summaries);
    if (!summaries) {
        return fail_no_memory("the plans' summaries");
    }
    rondo_status status = RONDO_OK;
    for (int rank = 0; rank < rank_count && status == RONDO_OK; rank++) {
        status = visit_rank(options, algorithm, rank, &summaries[rank]);
        *chunk_moves += summaries[rank].chunk_moves;
    }
    if (status == RONDO_OK &&
        (placement_spans_hosts(options->placement) || rank_count > MOST_PRINTED_RANKS)) {
        print_totals(summaries, options->placement);
    }
    free(summaries);
    return status;
}

static rondo_status load_policy(const struct options *options, struct algo_policy *policy) {
    struct settings settings;
    RETURN_IF_FAILED(settings_load(&settings));
    RETURN_IF_FAILED(algo_policy_parse(&settings, policy));
    if (options->algorithm != UNSET) {
        policy->algorithms[options->request.kind] = (uint16_t)(1U << options->algorithm);
    }
    return RONDO_OK;
}

static rondo_status show(const struct options *options) {
    const struct algo_request *request = &options->request;
    struct algo_policy policy;
    RETURN_IF_FAILED(load_policy(options, &policy));
    const struct algo_choice choice = algo_choose(&policy, request);
    print_request(options);
    print_choice(request, &choice);

    double chunk_moves = 0;
    RETURN_IF_FAILED(print_ranks(options, choice.algorithm, &chunk_moves));
    if (chunk_moves > MOST_CHECKED_MOVES && !options->always_checks) {
        printf("\ncheck: skipped, since it would take long; --check runs it\n");
        return RONDO_OK;
    }

    fflush(stdout);
    const struct plan_shape shape = algo_shape(request, 0, options->root);
    const rondo_status verdict = algo_check(choice.algorithm, &shape);
    printf("\ncheck: %s", verdict == RONDO_OK ? "passed" : "failed");
    if (verdict == RONDO_OK && kind_table[request->kind].reduces) {
        printf(", in %s order",
               algo_keeps_order(choice.algorithm, &shape) ? "the contract's" : "its own");
    }
    printf("\n");
    return verdict;
}

int plan_command(int argc, char **argv) {
    struct options options = {
        .request = {.core_count = UNSET},
        .bytes = MIB,
        .rank = UNSET,
        .algorithm = UNSET,
    };
    int exit_status = EXIT_SUCCESS;
    if (!parse_options(argc, argv, &options)) {
        exit_status = EXIT_USAGE;
    } else if (show(&options) != RONDO_OK) {
        complain("%s", rondo_last_error());
        exit_status = EXIT_FAILURE;
    }
    free(options.placement);
    return exit_status;
}
