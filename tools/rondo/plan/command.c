/* `rondo plan`: shows and proves what the library would do for one call. */
#include "algo/algo.h"
#include "exec/gpu/kernels/work.h"
#include "exec/gpu/layout.h"
#include "plan/placement.h"
#include "plan/print.h"
#include "rondo/arguments.h"
#include "rondo/commands.h"
#include "rondo/plan/estimate.h"
#include "transport/gpu/peers.h"
#include "util/util.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    PLAN_MAX_RANKS = 16384,
    DEFAULT_RANKS = 4,
    MOST_PRINTED_RANKS = 64,
    MOST_CHECKED_MOVES = 10000000, /* a few seconds' work */
    UNSET = -1
};

static const char usage[] =
    "usage: rondo plan COLLECTIVE [OPTIONS]\n"
    "\n"
    "Prints the plan that Rondo would choose for a call such as all_reduce, and checks it.\n"
    "A placement is hosts x ranks as in 4x8, sizes as in 3+2, each rank's host as in 0,1,0,1,\n"
    "or interleaved, which deals the ranks out to --hosts in turn.\n"
    "With --device cuda, each rank has a GPU of its own and ordinary buffers, unless a flag says\n"
    "otherwise. Such ranks also get a model's estimate, for the links that the flags describe.\n";

/* ---- Where the ranks are ---- */

/* A count is 0, and the text NULL, where the option was not given. */
struct host_options {
    int rank_count;
    int host_count;
    int rail_count;
    const char *text;
    bool is_loopback;
};

struct host_list {
    int rank_count;
    int hosts[PLAN_MAX_RANKS];
    int rails[PLAN_MAX_RANKS];
};

/* Moves `text` past a number. Returns -1 if there is none, or if it is beyond any rank count. */
static int read_number(const char **text) {
    if (!isdigit((unsigned char)**text)) {
        return -1;
    }
    char *end = NULL;
    const long number = strtol(*text, &end, 10);
    *text = end;
    return number <= PLAN_MAX_RANKS ? (int)number : -1;
}

static bool add_ranks(struct host_list *list, int host, int count) {
    if (host < 0 || count < 1 || count > PLAN_MAX_RANKS - list->rank_count) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        list->hosts[list->rank_count++] = host;
    }
    return true;
}

/* As in 0,1,0,1. */
static bool read_hosts_of_ranks(const char *text, struct host_list *list) {
    while (add_ranks(list, read_number(&text), 1)) {
        if (*text != ',') {
            return *text == '\0';
        }
        text++;
    }
    return false;
}

/* As in 4x8, 3+2 or 2x8+4. */
static bool read_sizes_of_hosts(const char *text, struct host_list *list) {
    for (int host = 0;; text++) {
        int repeats = 1;
        int size = read_number(&text);
        if (*text == 'x') {
            text++;
            repeats = size;
            size = read_number(&text);
        }
        do {
            if (repeats < 1 || !add_ranks(list, host++, size)) {
                return false;
            }
        } while (--repeats > 0);
        if (*text != '+') {
            return *text == '\0';
        }
    }
}

static void read_text(const struct host_options *options, struct host_list *list) {
    const char *text = options->text;
    if (!(strchr(text, ',') ? read_hosts_of_ranks(text, list) : read_sizes_of_hosts(text, list))) {
        die(EXIT_USAGE,
            "--placement must be like 4x8, 3+2, 0,1,0,1 or interleaved, with at most %d "
            "ranks, not '%s'",
            PLAN_MAX_RANKS, text);
    }
    if (options->rank_count != 0 && options->rank_count != list->rank_count) {
        die(EXIT_USAGE, "--ranks is %d, but --placement has %d", options->rank_count,
            list->rank_count);
    }
    for (int rank = 0; rank < list->rank_count; rank++) {
        if (list->hosts[rank] >= list->rank_count) {
            die(EXIT_USAGE,
                "--placement must number its hosts below the number of ranks, %d, not %d",
                list->rank_count, list->hosts[rank]);
        }
    }
}

static void deal_ranks(const struct host_options *options, bool interleaves,
                       struct host_list *list) {
    const int host_count = max_int(1, options->host_count);
    const int rank_count =
        options->rank_count != 0 ? options->rank_count : max_int(DEFAULT_RANKS, host_count);
    if (interleaves && options->host_count == 0) {
        die(EXIT_USAGE, "--placement interleaved needs --hosts");
    }
    if (host_count > rank_count) {
        die(EXIT_USAGE, "--hosts must be at most the number of ranks, %d, not %d", rank_count,
            host_count);
    }
    for (int rank = 0; rank < rank_count; rank++) {
        add_ranks(list, interleaves ? rank % host_count : rank * host_count / rank_count, 1);
    }
}

static struct placement *place(const struct host_list *list, const int *rails) {
    struct placement *placement = NULL;
    if (placement_create(list->rank_count, list->hosts, rails, &placement) != RONDO_OK) {
        die(EXIT_USAGE, "%s", rondo_last_error());
    }
    return placement;
}

static struct placement *parse_placement(const struct host_options *options) {
    static struct host_list list;
    const bool interleaves = options->text && strcmp(options->text, "interleaved") == 0;
    if (options->text && !interleaves) {
        read_text(options, &list);
    } else {
        deal_ranks(options, interleaves, &list);
    }
    /* Neighbours on a host share a NIC, as they do behind one PCI switch. */
    struct placement *plain = place(&list, NULL);
    for (int rank = 0; rank < list.rank_count; rank++) {
        const int size = placement_host_size(plain, plain->hosts[rank]);
        list.rails[rank] = plain->local_ranks[rank] * max_int(1, options->rail_count) / size;
    }
    const int host_count = plain->host_count;
    free(plain);
    if (options->host_count != 0 && options->host_count != host_count) {
        die(EXIT_USAGE, "--hosts is %d, but --placement has %d", options->host_count, host_count);
    }
    struct placement *placement = place(&list, list.rails);
    placement->is_loopback = options->is_loopback;
    return placement;
}

/* ---- The command line ---- */

/* Each is 0 where the option was not given. */
struct link_options {
    int nvlink_gigabytes;
    int nic_gigabits;
    int latency;
};

struct options {
    struct algo_request request;
    struct host_options hosts;
    struct link_options links;
    size_t bytes;
    int rank; /* or UNSET, for all */
    int root;
    int algorithm; /* or UNSET */
    bool always_checks;
    bool is_brief;
    bool is_on_gpus;
    bool take_turns;
    bool side_by_side;
    bool has_mapped_buffers;
    bool has_model; /* of a cluster of GPUs */
};

static void require_rank(const char *what, int rank, int rank_count) {
    if (rank >= rank_count) {
        die(EXIT_USAGE, "%s must be below the number of ranks, %d, not %d", what, rank_count, rank);
    }
}

static bool has_a_gpu_each(const struct options *options) {
    return options->is_on_gpus && !options->take_turns && !options->side_by_side &&
           !options->hosts.is_loopback;
}

static struct algo_links described_links(const struct link_options *options) {
    struct algo_links links = algo_usual_links;
    if (options->nvlink_gigabytes) {
        links.nvlink_speed = options->nvlink_gigabytes * 1e3;
    }
    if (options->nic_gigabits) {
        links.nic_speed = options->nic_gigabits * 1e3 / 8;
    }
    if (options->latency) {
        links.network_hop = options->latency;
    }
    return links;
}

/* Checks the options against each other, and fills in what follows from them. */
static void complete_options(struct options *options) {
    struct algo_request *request = &options->request;
    const struct kind_info *kind = &kind_table[request->kind];
    const struct type_info *type = &type_table[request->type];
    request->placement = parse_placement(&options->hosts);
    request->rank_count = request->placement->rank_count;
    const char *gpu_flag = options->take_turns           ? "--take-turns"
                           : options->side_by_side       ? "--side-by-side"
                           : options->has_mapped_buffers ? "--mapped-buffers"
                                                         : NULL;
    if (gpu_flag && !options->is_on_gpus) {
        die(EXIT_USAGE, "%s needs --device cuda", gpu_flag);
    }
    if (options->take_turns && options->side_by_side) {
        die(EXIT_USAGE, "the ranks cannot both --take-turns and run --side-by-side");
    }
    const struct link_options *links = &options->links;
    if ((links->nvlink_gigabytes || links->nic_gigabits || links->latency) &&
        !has_a_gpu_each(options)) {
        die(EXIT_USAGE, "--nvlink, --nic and --latency need --device cuda with a GPU for each "
                        "rank, and no --loopback");
    }
    if (options->is_brief && options->always_checks) {
        die(EXIT_USAGE, "--brief leaves out the check that --check asks for");
    }
    require_rank("--rank", options->rank, request->rank_count);
    require_rank("--root", options->root, request->rank_count);
    if (options->root != 0 && kind->rooted == ROOTED_NOT) {
        die(EXIT_USAGE, "--root does not apply: %s has no root", kind->name);
    }
    if (options->bytes % type->bytes != 0) {
        die(EXIT_USAGE, "--bytes must be a multiple of %zu for %s", type->bytes, type->name);
    }
    request->count = options->bytes / type->bytes;
    request->op = kind->reduces ? request->op : OP_COPY;
    request->core_count = request->core_count == UNSET ? request->rank_count : request->core_count;
}

static void parse_options(int argc, char **argv, struct options *options) {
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
        {0, "take-turns", SWITCH(&options->take_turns),
         "the ranks are processes that share a GPU without MPS"},
        {0, "side-by-side", SWITCH(&options->side_by_side),
         "the ranks share a GPU as threads, or under MPS"},
        {0, "mapped-buffers", SWITCH(&options->has_mapped_buffers),
         "peers reach them: one context, or ncclMemAlloc"},
        {0, "nvlink", NUMBER("GBYTES", &options->links.nvlink_gigabytes, 1, INT_MAX),
         "a GPU's NVLink, in GB/s each way (300)"},
        {0, "nic", NUMBER("GBITS", &options->links.nic_gigabits, 1, INT_MAX),
         "a NIC, in Gbit/s (400)"},
        {0, "latency", NUMBER("US", &options->links.latency, 1, INT_MAX),
         "from a kernel to one on another host, in microseconds (10)"},
        {0, "cores", NUMBER("N", &request->core_count, 1, INT_MAX),
         "the cores that the ranks share (one each)"},
        {0, "algo", CHOICE("NAME", &options->algorithm, algorithms, ALGO_COUNT),
         "allow only this algorithm (as RONDO_ALGO and NCCL_ALGO say)"},
        {0, "brief", SWITCH(&options->is_brief), "stop after the choice and the estimates"},
        {0, "check", SWITCH(&options->always_checks),
         "check the plans even where that takes long and much memory"},
        {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
    request->type = type;
    request->op = op;
    options->is_on_gpus = device == 1;
    if (argc - optind != 1) {
        die(EXIT_USAGE, "name one collective, such as all_reduce; see --help");
    }
    request->kind = collective_from("the collective", argv[optind]);
    complete_options(options);
}

/* ---- The choice ---- */

/* As progress/open.c and transport/gpu/peers.c decide for a real communicator. */
static void apply_settings(const struct settings *settings, struct options *options) {
    struct algo_request *request = &options->request;
    const enum gpu_waiter waiter = settings->gpu_waiter;
    const int ranks = request->rank_count;
    const int local_count = gpu_largest_local_count(request->placement, ranks, settings);
    const bool has_proxy = local_count < ranks;
    const bool streams_wait =
        ranks <= GPU_MOST_SOURCES &&
        (waiter == GPU_WAITER_AUTO ? options->take_turns : waiter != GPU_WAITER_KERNEL);
    const bool on_one_gpu = (options->take_turns || options->side_by_side) && !has_proxy &&
                            settings->gpu_schedule != GPU_SCHEDULE_EACH;
    const bool forbids_mapping = has_proxy || settings->gpu_staging ||
                                 (settings->p2p_disable && !on_one_gpu) ||
                                 settings->gpu_schedule == GPU_SCHEDULE_EACH;
    request->on_device = options->is_on_gpus;
    request->device.may_reply = request->on_device && on_one_gpu;
    if (request->on_device && streams_wait) {
        const int channels = layout_most_channels(ranks);
        const struct gpu_layout layout = has_proxy
                                             ? layout_with_proxy(ranks, local_count, channels, true)
                                             : layout_for(ranks, channels, true, on_one_gpu);
        request->device.streams_wait = true;
        request->device.take_turns = options->take_turns;
        request->device.tile_bytes = layout_tile_bytes(&layout, GPU_COLLECTIVES);
        request->device.sent_tile_bytes = layout_tile_bytes(&layout, GPU_TRANSFERS);
    }
    options->has_mapped_buffers |= options->algorithm == ALGO_MAPPED;
    options->has_mapped_buffers &= request->on_device && !forbids_mapping;
    /* The model knows no proxy among the ranks of one host. */
    options->has_model = has_a_gpu_each(options) && !streams_wait && ranks > 1 &&
                         local_count == request->placement->largest_host;
}

static struct algo_choice choose(const struct algo_policy *policy, const struct options *options) {
    if (options->has_mapped_buffers && algo_prefers_mapped(policy, &options->request)) {
        return (struct algo_choice){.algorithm = ALGO_MAPPED};
    }
    struct algo_choice choice = algo_choose(policy, &options->request);
    choice.overrides_policy = !(policy->algorithms[options->request.kind] & 1U << choice.algorithm);
    return choice;
}

/* ---- The output ---- */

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
        printf(", device cuda%s%s\n", request->device.streams_wait ? ", streams wait" : "",
               options->has_mapped_buffers ? ", mapped buffers" : "");
    } else {
        printf(", cores %d\n", request->core_count);
    }
}

/* `mapped` has no estimate to show, since the size alone decides on it. */
static void print_choice(const struct algo_request *request, const struct algo_choice *choice) {
    printf("algorithm: %s%s\n", algo_name(choice->algorithm),
           choice->overrides_policy ? ", since nothing that is allowed can serve this call" : "");
    const char *separator = "estimates: ";
    for (int algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
        const double microseconds = algo_estimate(algorithm, request);
        if (algorithm != ALGO_MAPPED && !isinf(microseconds)) {
            printf("%s%s %.2f us", separator, algo_name(algorithm), microseconds);
            separator = ", ";
        }
    }
    printf("\n");
}

static void print_advice(const struct algo_request *request) {
    char advice[ALGO_ADVICE_BYTES];
    if (algo_numbering_advice(request, advice)) {
        printf("warning: %s\n", advice);
    }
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

/* One figure's values, over ranks or hosts. */
struct spread {
    double least;
    double most;
    double total;
};

static const char *const figure_labels[] = {"steps",
                                            "rounds",
                                            "local links",
                                            "local bytes sent",
                                            "network connections",
                                            "network messages a tile",
                                            "network bytes sent",
                                            "network bytes received"};

enum {
    FIRST_NETWORK_FIGURE = 4,
    FIGURE_COUNT = COUNT_OF(figure_labels)
};

static double value_of(int figure, const struct plan_summary *summary) {
    const struct plan_traffic *network = &summary->network;
    const double values[FIGURE_COUNT] = {
        summary->steps, summary->rounds,        summary->local.links, summary->local.sent_bytes,
        network->links, network->sent_messages, network->sent_bytes,  network->received_bytes};
    return values[figure];
}

static void print_totals(const struct plan_summary *summaries, const struct placement *placement,
                         bool is_per_host) {
    const int end = placement_spans_hosts(placement) ? FIGURE_COUNT : FIRST_NETWORK_FIGURE;
    printf("\n%-26s %14s %14s %16s\n", is_per_host ? "per host" : "per rank", "least", "most",
           "total");
    for (int figure = is_per_host ? FIRST_NETWORK_FIGURE : 0; figure < end; figure++) {
        struct spread spread = {.least = INFINITY};
        for (int i = 0; i < (is_per_host ? placement->host_count : placement->rank_count); i++) {
            double value = is_per_host ? 0 : value_of(figure, &summaries[i]);
            for (int local = 0; is_per_host && local < placement_host_size(placement, i); local++) {
                value += value_of(
                    figure, &summaries[placement->members[placement->host_starts[i] + local]]);
            }
            spread = (struct spread){fmin(value, spread.least), fmax(value, spread.most),
                                     spread.total + value};
        }
        printf("  %-24s %14.0f %14.0f %16.0f\n", figure_labels[figure], spread.least, spread.most,
               spread.total);
    }
}

static void require(rondo_status status) {
    if (status != RONDO_OK) {
        die(EXIT_FAILURE, "%s", rondo_last_error());
    }
}

/* Gives the number of chunks that all ranks move, on which the cost of a check depends. */
static double print_ranks(const struct options *options, enum algorithm algorithm) {
    const struct algo_request *request = &options->request;
    const bool is_too_many = request->rank_count > MOST_PRINTED_RANKS;
    struct plan_summary *summaries =
        allocate_or_die((size_t)request->rank_count, sizeof *summaries);
    double chunk_moves = 0;
    for (int rank = 0; rank < request->rank_count; rank++) {
        const struct plan_shape shape = algo_shape(request, rank, options->root);
        struct plan plan;
        require(algo_build(algorithm, &shape, &plan));
        require(plan_summarize(&plan, request->type, request->count, &summaries[rank]));
        if (rank == options->rank || (options->rank == UNSET && !is_too_many)) {
            print_rank(&plan, &summaries[rank]);
        }
        plan_free(&plan);
        chunk_moves += summaries[rank].chunk_moves;
    }
    if (placement_spans_hosts(request->placement) || is_too_many) {
        print_totals(summaries, request->placement, false);
    }
    if (placement_spans_hosts(request->placement)) {
        print_totals(summaries, request->placement, true);
    }
    free(summaries);
    return chunk_moves;
}

static void check(const struct options *options, enum algorithm algorithm) {
    const struct plan_shape shape = algo_shape(&options->request, 0, options->root);
    fflush(stdout);
    const rondo_status verdict = algo_check(algorithm, &shape);
    printf("\ncheck: %s", verdict == RONDO_OK ? "passed" : "failed");
    if (verdict == RONDO_OK && kind_table[options->request.kind].reduces) {
        printf(", in %s order", algo_keeps_order(algorithm, &shape) ? "the contract's" : "its own");
    }
    printf("\n");
    require(verdict);
}

int plan_command(int argc, char **argv) {
    /* Its placement lasts until the exit. */
    static struct options options = {
        .request = {.core_count = UNSET}, .bytes = MIB, .rank = UNSET, .algorithm = UNSET};
    parse_options(argc, argv, &options);
    struct settings settings;
    struct algo_policy policy;
    require(settings_load(&settings));
    require(algo_policy_parse(&settings, &policy));
    if (options.algorithm != UNSET) {
        policy.algorithms[options.request.kind] = (uint16_t)(1U << options.algorithm);
    }
    apply_settings(&settings, &options);
    const struct algo_choice choice = choose(&policy, &options);
    if (isinf(choice.microseconds)) {
        die(EXIT_FAILURE, "no plan for %s among %d ranks on GPUs can run, so the call would fail",
            kind_table[options.request.kind].name, options.request.rank_count);
    }
    print_request(&options);
    print_choice(&options.request, &choice);
    print_advice(&options.request);
    if (options.has_model && choice.algorithm != ALGO_MAPPED) {
        const struct algo_links links = described_links(&options.links);
        print_estimate(&options.request, choice.algorithm, &links);
    }
    if (options.is_brief) {
        return EXIT_SUCCESS;
    }
    if (print_ranks(&options, choice.algorithm) <= MOST_CHECKED_MOVES || options.always_checks) {
        check(&options, choice.algorithm);
    } else {
        printf("\ncheck: skipped, since it would take long; --check runs it\n");
    }
    return EXIT_SUCCESS;
}
