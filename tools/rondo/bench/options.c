#include "rondo/bench/options.h"

#include "rondo/arguments.h"
#include "util/util.h"

#include <getopt.h>
#include <limits.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* The codes of flags that have no letter. */
enum {
    FLAG_SIZES = UCHAR_MAX + 1,
    FLAG_PLACEMENT,
    FLAG_RANKS,
    FLAG_DEVICE,
    FLAG_CPUS,
    FLAG_PASSES,
    FLAG_LIBRARY,
    FLAG_PEER,
    FLAG_TURNS
};

#define NOT_GIVEN SIZE_MAX
#define NUMBER(member, minimum, maximum) "N", offsetof(struct options, member), minimum, maximum
#define TEXT(placeholder) placeholder, 0, 0, 0

/* Letters and long names are those of nccl-tests, where it has the flag. */
static const struct flag {
    int code;
    const char *name;
    const char *placeholder;
    size_t offset; /* of the int that takes a plain number; 0 for the other flags */
    int minimum;
    int maximum;
    const char *help;
} flags[] = {
    {FLAG_SIZES, "sizes", TEXT("LIST"), "sizes in bytes (8,1K,32K,1M,16M,128M)"},
    {'b', "minbytes", TEXT("SIZE"), "or a range of sizes: its first (32M)"},
    {'e', "maxbytes", TEXT("SIZE"), "its last (32M)"},
    {'i', "stepbytes", TEXT("SIZE"), "its step (1M)"},
    {'f', "stepfactor", TEXT("N"), "or its factor"},
    {'d', "datatype", TEXT("TYPE"), "a type, or all (float32)"},
    {'o', "op", TEXT("OP"), "sum, prod, max, min, avg, premul_sum or all (sum)"},
    {'r', "root", TEXT("RANK"), "a rank, or all (0)"},
    {FLAG_PLACEMENT, "placement", TEXT("WHICH"), "out (of place), in, or all (all)"},
    {FLAG_DEVICE, "device", TEXT("WHICH"), "host or cuda (cuda if there is a GPU)"},
    {FLAG_RANKS, "ranks", NUMBER(processes, 1, MAX_RANKS),
     "processes to start, each with -t times -g ranks (2)"},
    {'t', "nthreads", NUMBER(threads, 1, MAX_RANKS), "threads in each process (1)"},
    {'g', "ngpus", NUMBER(ranks_per_thread, 1, MAX_RANKS), "ranks that each thread drives (1)"},
    {FLAG_CPUS, "cpus", TEXT("LIST"), "a CPU for each thread (on the host, distinct cores)"},
    {'n', "iters", NUMBER(iterations, 1, INT_MAX), "timed iterations in a pass (by size)"},
    {'w', "warmup_iters", NUMBER(warmups, 0, INT_MAX),
     "iterations before the first pass (by size)"},
    {FLAG_PASSES, "passes", NUMBER(passes, 1, MAX_PASSES),
     "passes, whose median is shown (host 5, cuda 3)"},
    {'m', "agg_iters", NUMBER(calls_per_group, 1, 1024), "calls grouped in each iteration (1)"},
    {'N', "run_cycles", NUMBER(cycles, 1, INT_MAX), "times to run the whole table (1)"},
    {'c', "check", NUMBER(checks, 0, INT_MAX), "checks of each result, with fresh data (1)"},
    {'z', "blocking", NUMBER(blocking, 0, 1), "1: wait for the GPU after each iteration (0)"},
    {'a', "average", NUMBER(summary, SUMMARY_FIRST, SUMMARY_MAX),
     "time shown: 0 rank 0's, 1 mean, 2 least, 3 most (1)"},
    {'u', "unalign", NUMBER(misalignment, 0, 1 << 20),
     "elements by which to shift the buffers (0)"},
    {'G', "cudagraph", NUMBER(graph_replays, 0, INT_MAX),
     "capture a pass as a graph, and replay it N times (0)"},
    {'R', "local_register", NUMBER(registration, REGISTER_NOTHING, REGISTER_WINDOWS),
     "ncclMemAlloc memory: 1 registered, 2 as windows (0)"},
    {'T', "timeout", NUMBER(timeout, 0, INT_MAX),
     "seconds that a pass may take; 0 is no limit (120)"},
    {FLAG_LIBRARY, "library", TEXT("PATH"), "the libnccl.so.2 to time (Rondo's)"},
    {FLAG_PEER, "peer", TEXT("PATH"), "another one, to time beside it"},
    {FLAG_TURNS, "turns", TEXT("SOCKET"), "take turns with other benchmarks, row by row"},
    {'J', "output_file", TEXT("FILE"), "write JSON too; - writes it instead of the table"},
    {'h', "help", TEXT(NULL), "print this text"},
};

struct size_range {
    size_t first;
    size_t last;
    size_t step;
    int factor;
};

const char *collective_name(enum kind kind) {
    return kind == KIND_SENDRECV ? "sendrecv" : kind_table[kind].name;
}

static void print_help(void) {
    fputs("usage: rondo bench [COLLECTIVE | setup] [FLAGS]\n\n"
          "Times a collective and checks its results. `setup` measures the time and memory that a\n"
          "communicator takes. The collectives, of which the first is the default:\n ",
          stdout);
    for (int kind = 0; kind <= KIND_SENDRECV; kind++) {
        if (kind != KIND_BARRIER) {
            printf(" %s", collective_name(kind));
        }
    }
    fputs("\n\n", stdout);
    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        char spelling[32];
        snprintf(spelling, sizeof spelling, "--%s %s", flag->name,
                 flag->placeholder ? flag->placeholder : "");
        if (flag->code <= UCHAR_MAX) {
            printf("  -%c, %-20s%s\n", flag->code, spelling, flag->help);
        } else {
            printf("      %-20s%s\n", spelling, flag->help);
        }
    }
}

static bool add_size(struct options *options, size_t bytes) {
    if (options->size_count == MAX_SIZES) {
        complain("that is more than %d sizes: take a larger step, or a factor with -f", MAX_SIZES);
        return false;
    }
    options->sizes[options->size_count++] = bytes;
    return true;
}

static bool parse_size_item(const char *item, struct options *options) {
    size_t bytes = 0;
    return parse_size("each of --sizes", item, &bytes) && add_size(options, bytes);
}

static bool parse_cpu_item(const char *item, struct options *options) {
    if (options->cpu_count == MAX_RANKS) {
        complain("--cpus names more than %d CPUs", MAX_RANKS);
        return false;
    }
    int *cpu = &options->cpus[options->cpu_count++];
    return parse_integer("each of --cpus", item, 0, CPU_SETSIZE - 1, cpu);
}

static bool parse_list(const char *text, bool (*parse_item)(const char *, struct options *),
                       struct options *options) {
    for (;;) {
        char item[64];
        const size_t length = strcspn(text, ",");
        snprintf(item, sizeof item, "%.*s", (int)length, text);
        if (!parse_item(item, options)) {
            return false;
        }
        if (!text[length]) {
            return true;
        }
        text += length + 1;
    }
}

static bool parse_every(const char *text, int *value) {
    *value = EVERY;
    return strcmp(text, "all") == 0;
}

static bool parse_type_flag(const char *what, const char *text, int *value) {
    rondo_type type = RONDO_FLOAT32;
    const bool parsed = parse_type(what, text, &type);
    *value = (int)type;
    return parsed;
}

static bool parse_op_flag(const char *what, const char *text, int *value) {
    enum op op = OP_SUM;
    const bool parsed = parse_op(what, text, &op);
    *value = (int)op;
    return parsed;
}

static bool parse_flag(const struct flag *flag, const char *text, struct options *options,
                       struct size_range *range) {
    static const char *const devices[] = {[DEVICE_HOST] = "host", [DEVICE_CUDA] = "cuda"};
    static const char *const placements[] = {[OUT_OF_PLACE] = "out", [IN_PLACE] = "in"};
    char what[32];
    if (flag->code <= UCHAR_MAX) {
        snprintf(what, sizeof what, "-%c", flag->code);
    } else {
        snprintf(what, sizeof what, "--%s", flag->name);
    }
    switch (flag->code) {
    case FLAG_SIZES:
        options->size_count = 0;
        return parse_list(text, parse_size_item, options);
    case FLAG_CPUS:
        options->cpu_count = 0;
        return parse_list(text, parse_cpu_item, options);
    case 'b':
        return parse_size(what, text, &range->first);
    case 'e':
        return parse_size(what, text, &range->last);
    case 'i':
        return parse_size(what, text, &range->step);
    case 'f':
        return parse_integer(what, text, 1, INT_MAX, &range->factor);
    case 'd':
        return parse_every(text, &options->type) || parse_type_flag(what, text, &options->type);
    case 'o':
        return parse_every(text, &options->op) || parse_op_flag(what, text, &options->op);
    case 'r':
        return parse_every(text, &options->root) ||
               parse_integer(what, text, 0, MAX_RANKS - 1, &options->root);
    case FLAG_PLACEMENT:
        return parse_every(text, &options->placement) ||
               parse_choice(what, text, placements, COUNT_OF(placements), &options->placement);
    case FLAG_DEVICE:
        return parse_choice(what, text, devices, COUNT_OF(devices), &options->device);
    case FLAG_LIBRARY:
        options->library = text;
        return true;
    case FLAG_PEER:
        options->peer = text;
        return true;
    case FLAG_TURNS:
        options->turns = text;
        return true;
    case 'J':
        options->json = text;
        return true;
    case 'h':
        options->help = true;
        return true;
    default:
        return parse_integer(what, text, flag->minimum, flag->maximum,
                             (int *)((char *)options + flag->offset));
    }
}

static bool parse_flags(int argc, char **argv, struct options *options, struct size_range *range) {
    struct option names[COUNT_OF(flags) + 1] = {{0}};
    char letters[2 * COUNT_OF(flags) + 2] = ":";
    char *letter = letters + 1;
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        const bool takes_value = flags[i].placeholder != NULL;
        names[i] = (struct option){flags[i].name, takes_value, NULL, flags[i].code};
        if (flags[i].code <= UCHAR_MAX) {
            *letter++ = (char)flags[i].code;
            if (takes_value) {
                *letter++ = ':';
            }
        }
    }
    for (int code; (code = getopt_long(argc, argv, letters, names, NULL)) != -1;) {
        const struct flag *flag = flags;
        while (flag < flags + COUNT_OF(flags) && flag->code != code) {
            flag++;
        }
        if (flag == flags + COUNT_OF(flags)) {
            complain_about_option(code, argv);
            return false;
        }
        if (!parse_flag(flag, optarg, options, range)) {
            return false;
        }
    }
    return true;
}

static bool parse_subject(const char *text, struct options *options) {
    if (strcmp(text, "setup") == 0) {
        options->setup = true;
    } else if (strcmp(text, collective_name(KIND_SENDRECV)) == 0) {
        options->kind = KIND_SENDRECV;
    } else if (!parse_collective("the collective, if not sendrecv or setup,", text,
                                 &options->kind)) {
        return false;
    }
    if (options->kind == KIND_BARRIER) {
        complain("the NCCL interface has no barrier to time");
        return false;
    }
    return true;
}

static bool add_range(struct options *options, struct size_range range) {
    if (range.first == NOT_GIVEN) {
        range.first = min_size(range.last, 32 * MIB);
    }
    if (range.last == NOT_GIVEN) {
        range.last = max_size(range.first, 32 * MIB);
    }
    if (range.first > range.last) {
        complain("-b (%zu) is larger than -e (%zu)", range.first, range.last);
        return false;
    }
    if (range.step == 0 && range.factor == 1) {
        complain("-i must be more than 0");
        return false;
    }
    for (size_t bytes = range.first; bytes <= range.last;) {
        if (!add_size(options, bytes)) {
            return false;
        }
        if (range.factor == 1) {
            bytes += range.step;
        } else if (bytes > range.last / (size_t)range.factor) {
            break;
        } else {
            bytes = max_size(bytes * (size_t)range.factor, 1);
        }
    }
    return true;
}

static bool settle_sizes(struct options *options, const struct size_range *range) {
    const bool has_range = range->first != NOT_GIVEN || range->last != NOT_GIVEN;
    if (has_range && options->size_count) {
        complain("give either --sizes, or -b and -e");
        return false;
    }
    if (has_range) {
        return add_range(options, *range);
    }
    const char *defaults = options->setup ? "8,1K,32K,1M,32M" : "8,1K,32K,1M,16M,128M";
    return options->size_count || parse_list(defaults, parse_size_item, options);
}

static bool is_consistent(const struct options *options) {
    const int ranks = options_rank_count(options);
    if (ranks > MAX_RANKS) {
        complain("--ranks, -t and -g make %d ranks, and the most is %d", ranks, MAX_RANKS);
    } else if (options->root >= ranks) {
        complain("-r is %d, but the last rank is %d", options->root, ranks - 1);
    } else if (options->cpu_count && options->cpu_count != options_worker_count(options)) {
        complain("--cpus must name %d CPUs, one for each thread", options_worker_count(options));
    } else if (options->placement == IN_PLACE && !collective_runs_in_place(options->kind)) {
        complain("%s cannot run in place", collective_name(options->kind));
    } else if (options->setup && options->registration) {
        complain("setup does not take -R");
    } else {
        return true;
    }
    return false;
}

bool options_parse(int argc, char **argv, int default_processes, struct options *options) {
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
    if (!parse_flags(argc, argv, options, &range)) {
        return false;
    }
    if (options->help) {
        print_help();
        return true;
    }
    if (optind < argc && !parse_subject(argv[optind++], options)) {
        return false;
    }
    if (optind < argc) {
        complain("unexpected argument '%s'", argv[optind]);
        return false;
    }
    return settle_sizes(options, &range) && is_consistent(options);
}
