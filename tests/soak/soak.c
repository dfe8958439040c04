/* rondo-soak: kills and stops ranks at random moments, and measures how soon the others know. */
#include "soak.h"

#include "rondo/arguments.h"
#include "support/scenarios.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>

static const char usage[] =
    "Usage: rondo-soak [OPTION...]\n"
    "Each round starts a job on the host, and kills or stops one rank at a random moment.\n"
    "\n"
    "  --rounds N      how many rounds (1000)\n"
    "  --seed N        of the first round; each later round takes the next (1)\n"
    "  --ranks N       the most ranks in a job (4)\n"
    "  --hosts N       put each rank on any of N pretended hosts, joined by TCP on loopback (1)\n"
    "  --timeout-ms N  RONDO_TIMEOUT and RONDO_INIT_TIMEOUT, in rounds that need them (500)\n"
    "  --late          instead, measure the CPU use of ranks that wait 5 s for a late one\n";

static const char *const fault_names[FAULT_COUNT] = {[FAULT_KILL] = "killed",
                                                     [FAULT_KILL_LEAVING_CHILD] =
                                                         "killed, leaving a child",
                                                     [FAULT_PAUSE] = "stopped and continued",
                                                     [FAULT_FREEZE] = "left stopped",
                                                     [FAULT_LATENESS] = "late"};

struct options {
    int rounds;
    int seed;
    int ranks;
    int hosts;
    int timeout_ms;
    bool late;
};

struct tally {
    int rounds[FAULT_COUNT];
    int at_start_up;
    int missing;
    int failed;
    int64_t *detections; /* from a kill to each survivor's error */
    size_t detection_count;
};

static bool parse_option(int option, char **argv, struct options *options) {
    switch (option) {
    case 'n':
        return parse_integer("--rounds", optarg, 1, 1000000, &options->rounds);
    case 's':
        return parse_integer("--seed", optarg, 0, INT_MAX, &options->seed);
    case 'r':
        return parse_integer("--ranks", optarg, 2, SOAK_MOST_RANKS, &options->ranks);
    case 'H':
        return parse_integer("--hosts", optarg, 1, SOAK_MOST_RANKS, &options->hosts);
    case 't':
        return parse_integer("--timeout-ms", optarg, 400, 600000, &options->timeout_ms);
    case 'l':
        options->late = true;
        return true;
    case 'h':
        fputs(usage, stdout);
        exit(0);
    default:
        complain_about_option(option, argv);
        return false;
    }
}

static bool parse_options(int argc, char **argv, struct options *options) {
    static const struct option known[] = {{"rounds", required_argument, NULL, 'n'},
                                          {"seed", required_argument, NULL, 's'},
                                          {"ranks", required_argument, NULL, 'r'},
                                          {"hosts", required_argument, NULL, 'H'},
                                          {"timeout-ms", required_argument, NULL, 't'},
                                          {"late", no_argument, NULL, 'l'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (!parse_option(option, argv, options)) {
            return false;
        }
    }
    if (optind < argc) {
        complain("unexpected argument \"%s\"", argv[optind]);
    }
    return optind == argc;
}

/* A round that ends in a timeout takes ten times as long as the others, so it is rare. */
static enum fault draw_fault(uint64_t *state) {
    const uint64_t percent = random_below(state, 100);
    if (percent < 75) {
        return percent < 50 ? FAULT_KILL : FAULT_KILL_LEAVING_CHILD;
    }
    return percent < 94 ? FAULT_PAUSE : FAULT_FREEZE;
}

static void draw_round(struct round *round, const struct options *options, uint64_t seed) {
    uint64_t state = series_of(seed, SERIES_ROUND);
    *round = (struct round){
        .seed = seed, .host_count = options->hosts, .timeout_ms = options->timeout_ms};
    round->size = 2 + (int)random_below(&state, (uint64_t)options->ranks - 1);
    round->fault = draw_fault(&state);
    round->victim = (int)random_below(&state, (uint64_t)round->size);
    if (round->fault == FAULT_KILL_LEAVING_CHILD && options->hosts > 1) {
        round->fault = FAULT_KILL; /* a child made without fork() keeps the connections open */
    }
    round->rank_0_makes_id = random_below(&state, 2);
    round->strikes_at_start_up = random_below(&state, 5) == 0;
    round->delay =
        (int64_t)random_below(&state, (round->strikes_at_start_up ? 5 : 30) * MILLISECOND);
    /* A long pause outlasts the time after which a cycle of waits counts as a deadlock. */
    const bool is_long = random_below(&state, 20) == 0;
    round->duration = is_long ? SECOND : (int64_t)random_below(&state, 30 * MILLISECOND);
}

static void count_round(struct tally *tally, const struct round *round) {
    tally->rounds[round->fault]++;
    tally->at_start_up += round->strikes_at_start_up;
    if (soak_victim_was_missing(round)) {
        tally->missing++;
        return;
    }
    for (int rank = 0; fault_kills(round->fault) && rank < round->size; rank++) {
        if (rank != round->victim) {
            tally->detections[tally->detection_count++] =
                round->reports[rank].failed_at - atomic_load(&round->struck_at);
        }
    }
}

static int compare_times(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

static double percentile_ms(const struct tally *tally, size_t percent) {
    const size_t place = (tally->detection_count * percent + 99) / 100 - 1;
    return (double)tally->detections[place] / MILLISECOND;
}

static void print_tally(const struct tally *tally) {
    for (int fault = 0; fault < FAULT_LATENESS; fault++) {
        printf("%6d %s\n", tally->rounds[fault], fault_names[fault]);
    }
    printf("%6d of these were aimed at start-up\n", tally->at_start_up);
    printf("%6d killed before meeting any rank, and reported missing (not timed)\n",
           tally->missing);
    printf("%6d rounds went wrong\n", tally->failed);
    if (tally->detection_count > 0) {
        qsort(tally->detections, tally->detection_count, sizeof *tally->detections, compare_times);
        printf("From the kill to the error, over %zu survivors: median %.1f ms, 99th percentile "
               "%.1f ms, worst %.1f ms\n",
               tally->detection_count, percentile_ms(tally, 50), percentile_ms(tally, 99),
               percentile_ms(tally, 100));
    }
}

static bool soak(struct round *round, const struct options *options) {
    static struct tally tally; /* static, so that a rank's leak checker still sees the array */
    tally.detections = calloc((size_t)options->rounds * SOAK_MOST_RANKS, sizeof(int64_t));
    CHECK(tally.detections);
    for (int i = 0; i < options->rounds; i++) {
        const uint64_t seed = (uint64_t)options->seed + (uint64_t)i;
        draw_round(round, options, seed);
        if (soak_round_run(round)) {
            count_round(&tally, round);
            continue;
        }
        tally.failed++;
        complain("that was --seed %llu: rank %d of %d (pid %d) was %s%s", (unsigned long long)seed,
                 round->victim, round->size, round->reports[round->victim].pid,
                 fault_names[round->fault], round->strikes_at_start_up ? " at start-up" : "");
    }
    print_tally(&tally);
    free(tally.detections);
    return tally.failed == 0;
}

static bool measure_waiting(struct round *round, const struct options *options) {
    *round = (struct round){.size = options->ranks,
                            .host_count = options->hosts,
                            .fault = FAULT_LATENESS,
                            .duration = 5 * SECOND};
    if (!soak_round_run(round)) {
        return false;
    }
    for (int rank = 1; rank < round->size; rank++) {
        printf("rank %d waited for rank 0 at %.2f%% of a core\n", rank,
               100 * round->reports[rank].share_of_core);
    }
    return true;
}

int main(int argc, char **argv) {
    struct options options = {.rounds = 1000, .seed = 1, .ranks = 4, .hosts = 1, .timeout_ms = 500};
    if (!parse_options(argc, argv, &options)) {
        return EXIT_USAGE;
    }
    if (options.hosts > 1) {
        setenv("RONDO_NETWORK", "1", 1);
        setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    }
    prctl(PR_SET_NAME, "soak"); /* a thread named "rondo..." is taken for the library's */
    struct round *round =
        mmap(NULL, sizeof *round, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(round != MAP_FAILED);
    return (options.late ? measure_waiting(round, &options) : soak(round, &options)) ? 0 : 1;
}
