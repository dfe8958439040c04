/* `rondo plan`: shows and proves what the library would do for one call. */
#include "algo/algo.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/plan/hosts.h"
#include "rondo/plan/totals.h"
#include "util/status.h"
#include "util/util.h"

#include <getopt.h>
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
    "\n"
    "  --ranks N         the number of ranks (default 4)\n"
    "  --hosts N         spread them over N hosts, in blocks (default 1)\n"
    "  --placement TEXT  hosts x ranks as in 4x8, sizes as in 3+2, each rank's host as in\n"
    "                    0,1,0,1, or interleaved, which deals the ranks out to --hosts in turn\n"
    "  --rails N         the NICs of each host (default 1)\n"
    "  --loopback        the hosts are all one machine\n"
    "  --rank R          print only this rank's steps (default: all ranks', if at most 64)\n"
    "  --root R          the root, where there is one (default 0)\n"
    "  --bytes SIZE      the size of `count` elements, such as 512 or 16M (default 1M)\n"
    "  --type TYPE       the element type (default float32)\n"
    "  --op OP           the operator (default sum)\n"
    "  --device NAME     host or cuda (default host)\n"
    "  --cores N         the cores that the ranks share (default: one each)\n"
    "  --algo NAME       allow only this algorithm (default: as RONDO_ALGO and NCCL_ALGO say)\n"
    "  --check           check the plans even where that takes long and much memory\n";

struct options {
    struct algo_request request;
    struct host_options hosts;
    struct placement *placement;
    size_t bytes;
    int rank; /* or UNSET, for all */
    int root;
    int algorithm; /* or UNSET */
    bool always_checks;
    bool help;
};

static bool parse_algorithm(const char *text, int *algorithm) {
    const char *names[ALGO_COUNT];
    for (int i = 0; i < ALGO_COUNT; i++) {
        names[i] = algo_name(i);
    }
    return parse_choice("--algo", text, names, ALGO_COUNT, algorithm);
}

static bool parse_device(const char *text, bool *on_device) {
    static const char *const names[] = {"host", "cuda"};
    int choice = 0;
    const bool parsed = parse_choice("--device", text, names, 2, &choice);
    *on_device = choice == 1;
    return parsed;
}

static bool parse_option(int option, char **argv, struct options *options) {
    struct algo_request *request = &options->request;
    switch (option) {
    case 'n':
        return parse_integer("--ranks", optarg, 1, PLAN_MAX_RANKS, &options->hosts.rank_count);
    case 'H':
        return parse_integer("--hosts", optarg, 1, PLAN_MAX_RANKS, &options->hosts.host_count);
    case 'R':
        return parse_integer("--rails", optarg, 1, PLAN_MAX_RANKS, &options->hosts.rail_count);
    case 'p':
        options->hosts.text = optarg;
        return true;
    case 'l':
        options->hosts.is_loopback = true;
        return true;
    case 'C':
        options->always_checks = true;
        return true;
    case 'k':
        return parse_integer("--rank", optarg, 0, PLAN_MAX_RANKS - 1, &options->rank);
    case 'r':
        return parse_integer("--root", optarg, 0, PLAN_MAX_RANKS - 1, &options->root);
    case 'b':
        return parse_size("--bytes", optarg, &options->bytes);
    case 't':
        return parse_type("--type", optarg, &request->type);
    case 'o':
        return parse_op("--op", optarg, &request->op);
    case 'd':
        return parse_device(optarg, &request->on_device);
    case 'c':
        return parse_integer("--cores", optarg, 1, INT_MAX, &request->core_count);
    case 'a':
        return parse_algorithm(optarg, &options->algorithm);
    case 'h':
        options->help = true;
        return true;
    default:
        complain_about_option(option, argv);
        return false;
    }
}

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
    static const struct option known[] = {
        {"ranks", required_argument, NULL, 'n'},
        {"hosts", required_argument, NULL, 'H'},
        {"placement", required_argument, NULL, 'p'},
        {"rails", required_argument, NULL, 'R'},
        {"loopback", no_argument, NULL, 'l'},
        {"check", no_argument, NULL, 'C'},
        {"rank", required_argument, NULL, 'k'},
        {"root", required_argument, NULL, 'r'},
        {"bytes", required_argument, NULL, 'b'},
        {"type", required_argument, NULL, 't'},
        {"op", required_argument, NULL, 'o'},
        {"device", required_argument, NULL, 'd'},
        {"cores", required_argument, NULL, 'c'},
        {"algo", required_argument, NULL, 'a'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (!parse_option(option, argv, options)) {
            return false;
        }
    }
    if (options->help) {
        return true;
    }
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
        .request = {.type = RONDO_FLOAT32, .op = OP_SUM, .core_count = UNSET},
        .bytes = MIB,
        .rank = UNSET,
        .algorithm = UNSET,
    };
    int exit_status = EXIT_SUCCESS;
    if (!parse_options(argc, argv, &options)) {
        exit_status = EXIT_USAGE;
    } else if (options.help) {
        printf("%s", usage);
    } else if (show(&options) != RONDO_OK) {
        complain("%s", rondo_last_error());
        exit_status = EXIT_FAILURE;
    }
    free(options.placement);
    return exit_status;
}
