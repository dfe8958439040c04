#include "rondo/bench/options.h"

#include "util/util.h"

#include <limits.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>

#define NOT_GIVEN SIZE_MAX

static const char usage[] =
    "usage: rondo bench [COLLECTIVE | setup] [FLAGS]\n\n"
    "Times a collective and checks its results. `setup` measures the time and memory that a\n"
    "communicator takes. The collectives, of which the first is the default:\n"
    "  all_reduce reduce_scatter reduce all_gather broadcast gather scatter all_to_all sendrecv\n";

struct size_range {
    size_t first;
    size_t last;
    size_t step;
    int factor;
};

const char *collective_name(enum kind kind) {
    return kind == KIND_SENDRECV ? "sendrecv" : kind_table[kind].name;
}

static void add_size(struct options *options, size_t bytes) {
    if (options->size_count == MAX_SIZES) {
        die(EXIT_USAGE, "that is more than %d sizes: take a larger step, or a factor with -f",
            MAX_SIZES);
    }
    options->sizes[options->size_count++] = bytes;
}

static void parse_sizes(const char *text, void *target) {
    struct options *options = target;
    options->size_count = 0;
    for (char *rest = strdupa(text); rest;) {
        add_size(options, size_from("each of --sizes", strsep(&rest, ",")));
    }
}

static void parse_cpus(const char *text, void *target) {
    struct options *options = target;
    options->cpu_count = 0;
    for (char *rest = strdupa(text); rest;) {
        if (options->cpu_count == MAX_RANKS) {
            die(EXIT_USAGE, "--cpus names more than %d CPUs", MAX_RANKS);
        }
        options->cpus[options->cpu_count++] =
            integer_from("each of --cpus", strsep(&rest, ","), 0, CPU_SETSIZE - 1);
    }
}

/* Letters and long names are those of nccl-tests, where it has the flag. */
static void read_flags(int argc, char **argv, struct options *options, struct size_range *range) {
    static const char *const devices[] = {[DEVICE_HOST] = "host", [DEVICE_CUDA] = "cuda"};
    static const char *const placements[] = {[OUT_OF_PLACE] = "out", [IN_PLACE] = "in"};
    static const char *const betweens[] = {
        [BETWEEN_KERNEL] = "kernel", [BETWEEN_NOTHING] = "nothing"};
    const struct flag flags[] = {
        {0, "sizes", CUSTOM("LIST", parse_sizes, options), "sizes in bytes (8,1K,32K,1M,16M,128M)"},
        {'b', "minbytes", SIZE(&range->first), "or a range of sizes: its first (32M)"},
        {'e', "maxbytes", SIZE(&range->last), "its last (32M)"},
        {'i', "stepbytes", SIZE(&range->step), "its step (1M)"},
        {'f', "stepfactor", NUMBER("N", &range->factor, 1, INT_MAX), "or its factor"},
        {'d', "datatype", CHOICE_OR_ALL("TYPE", &options->type, type_names, NCCL_TYPE_COUNT),
         "a type, or all (float32)"},
        {'o', "op", CHOICE_OR_ALL("OP", &options->op, op_names, NCCL_OP_COUNT),
         "sum, prod, max, min, avg, premul_sum or all (sum)"},
        {'r', "root", CHOICE_OR_ALL("RANK", &options->root, NULL, MAX_RANKS), "a rank, or all (0)"},
        {0, "placement", CHOICE_OR_ALL("WHICH", &options->placement, placements, PLACEMENT_COUNT),
         "out (of place), in, or all (all)"},
        {0, "device", CHOICE("WHICH", &options->device, devices, COUNT_OF(devices)),
         "host or cuda (cuda if there is a GPU)"},
        {0, "ranks", NUMBER("N", &options->processes, 1, MAX_RANKS),
         "processes to start, each with -t times -g ranks (2)"},
        {'t', "nthreads", NUMBER("N", &options->threads, 1, MAX_RANKS),
         "threads in each process (1)"},
        {'g', "ngpus", NUMBER("N", &options->ranks_per_thread, 1, MAX_RANKS),
         "ranks that each thread drives (1)"},
        {0, "cpus", CUSTOM("LIST", parse_cpus, options),
         "a CPU for each thread (on the host, distinct cores)"},
        {'n', "iters", NUMBER("N", &options->iterations, 1, INT_MAX),
         "timed iterations in a pass (by size)"},
        {'w', "warmup_iters", NUMBER("N", &options->warmups, 0, INT_MAX),
         "iterations before the first pass (by size)"},
        {0, "passes", NUMBER("N", &options->passes, 1, MAX_PASSES),
         "passes, whose median is shown (host 5, cuda 3)"},
        {'m', "agg_iters", NUMBER("N", &options->calls_per_group, 1, 1024),
         "calls grouped in each iteration (1)"},
        {'N', "run_cycles", NUMBER("N", &options->cycles, 1, INT_MAX),
         "times to run the whole table (1)"},
        {'c', "check", NUMBER("N", &options->checks, 0, INT_MAX),
         "checks of each result, with fresh data (1)"},
        {'z', "blocking", NUMBER("N", &options->blocking, 0, 1),
         "1: wait for the GPU after each iteration (0)"},
        {0, "between", CHOICE("WHAT", &options->between, betweens, COUNT_OF(betweens)),
         "kernel or nothing, between calls on a GPU (kernel)"},
        {'a', "average", NUMBER("N", &options->summary, SUMMARY_FIRST, SUMMARY_MAX),
         "time shown: 0 rank 0's, 1 mean, 2 least, 3 most (1)"},
        {'u', "unalign", NUMBER("N", &options->misalignment, 0, 1 << 20),
         "elements by which to shift the buffers (0)"},
        {'G', "cudagraph", NUMBER("N", &options->graph_replays, 0, INT_MAX),
         "capture a pass as a graph, and replay it N times (0)"},
        {'R', "local_register",
         NUMBER("N", &options->registration, REGISTER_NOTHING, REGISTER_WINDOWS),
         "ncclMemAlloc memory: 1 registered, 2 as windows (0)"},
        {'T', "timeout", NUMBER("N", &options->timeout, 0, INT_MAX),
         "seconds that a pass may take; 0 is no limit (120)"},
        {0, "library", TEXT("PATH", &options->library), "the libnccl.so.2 to time (Rondo's)"},
        {0, "peer", TEXT("PATH", &options->peer), "another one, to time beside it"},
        {0, "turns", TEXT("SOCKET", &options->turns),
         "take turns with other benchmarks, row by row"},
        {'J', "output_file", TEXT("FILE", &options->json),
         "write JSON too; - writes it instead of the table"},
        {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
}

static void parse_subject(const char *text, struct options *options) {
    if (strcmp(text, "setup") == 0) {
        options->setup = true;
    } else if (strcmp(text, collective_name(KIND_SENDRECV)) == 0) {
        options->kind = KIND_SENDRECV;
    } else {
        options->kind = collective_from("the collective, if not sendrecv or setup,", text);
    }
    if (options->kind == KIND_BARRIER) {
        die(EXIT_USAGE, "the NCCL interface has no barrier to time");
    }
}

static void add_range(struct options *options, struct size_range range) {
    if (range.first == NOT_GIVEN) {
        range.first = min_size(range.last, 32 * MIB);
    }
    if (range.last == NOT_GIVEN) {
        range.last = max_size(range.first, 32 * MIB);
    }
    if (range.first > range.last) {
        die(EXIT_USAGE, "-b (%zu) is larger than -e (%zu)", range.first, range.last);
    }
    if (range.step == 0 && range.factor == 1) {
        die(EXIT_USAGE, "-i must be more than 0");
    }
    for (size_t bytes = range.first; bytes <= range.last;) {
        add_size(options, bytes);
        if (range.factor == 1) {
            bytes += range.step;
        } else if (bytes > range.last / (size_t)range.factor) {
            break;
        } else {
            bytes = max_size(bytes * (size_t)range.factor, 1);
        }
    }
}

static void check_consistency(const struct options *options) {
    const int ranks = options_rank_count(options);
    if (ranks > MAX_RANKS) {
        die(EXIT_USAGE, "--ranks, -t and -g make %d ranks, and the most is %d", ranks, MAX_RANKS);
    } else if (options->root >= ranks) {
        die(EXIT_USAGE, "-r is %d, but the last rank is %d", options->root, ranks - 1);
    } else if (options->cpu_count && options->cpu_count != options_worker_count(options)) {
        die(EXIT_USAGE, "--cpus must name %d CPUs, one for each thread",
            options_worker_count(options));
    } else if (options->placement == IN_PLACE && !collective_runs_in_place(options->kind)) {
        die(EXIT_USAGE, "%s cannot run in place", collective_name(options->kind));
    } else if (options->setup && options->registration) {
        die(EXIT_USAGE, "setup does not take -R");
    }
}

void options_parse(int argc, char **argv, int default_processes, struct options *options) {
    struct size_range range = {.first = NOT_GIVEN, .last = NOT_GIVEN, .step = MIB, .factor = 1};
    *options = (struct options){
        .kind = KIND_ALL_REDUCE,
        .type = RONDO_FLOAT32,
        .op = OP_SUM,
        .placement = EVERY,
        .device = AUTOMATIC,
        .processes = default_processes,
        .threads = 1,
        .ranks_per_thread = 1,
        .iterations = AUTOMATIC,
        .warmups = AUTOMATIC,
        .passes = AUTOMATIC,
        .cycles = 1,
        .calls_per_group = 1,
        .checks = 1,
        .summary = SUMMARY_MEAN,
        .timeout = 120,
    };
    read_flags(argc, argv, options, &range);
    if (optind < argc) {
        parse_subject(argv[optind], options);
        refuse_operands(argv + optind + 1);
    }
    const bool has_range = range.first != NOT_GIVEN || range.last != NOT_GIVEN;
    if (has_range && options->size_count) {
        die(EXIT_USAGE, "give either --sizes, or -b and -e");
    } else if (has_range) {
        add_range(options, range);
    } else if (!options->size_count) {
        parse_sizes(options->setup ? "8,1K,32K,1M,32M" : "8,1K,32K,1M,16M,128M", options);
    }
    check_consistency(options);
}
