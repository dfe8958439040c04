/* rondo-soak: kills and stops ranks at random moments, and measures how soon the others know. */
#include "soak.h"

#include "rondo/arguments.h"
#include "support/scenarios.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>

static const char usage[] =
    "usage: rondo-soak [FLAGS]\n\n"
    "Each round starts a job on the host, and kills or stops one rank at a random moment.\n";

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

static void parse_options(int argc, char **argv, struct options *options) {
    const struct flag flags[] = {
        {0, "rounds", NUMBER("N", &options->rounds, 1, 1000000), "how many rounds (1000)"},
        {0, "seed", NUMBER("N", &options->seed, 0, INT_MAX),
         "of the first round; each later round takes the next (1)"},
        {0, "ranks", NUMBER("N", &options->ranks, 2, SOAK_MOST_RANKS),
         "the most ranks in a job (4)"},
        {0, "hosts", NUMBER("N", &options->hosts, 1, SOAK_MOST_RANKS),
         "put each rank on any of N pretended hosts, joined by TCP on loopback (1)"},
        {0, "timeout-ms", NUMBER("N", &options->timeout_ms, 400, 600000),
         "RONDO_TIMEOUT and RONDO_INIT_TIMEOUT, in rounds that need them (500)"},
        {0, "late", SWITCH(&options->late),
         "instead, measure the CPU use of ranks that wait 5 s for a late one"},
        {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
    refuse_operands(argv + optind);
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
    parse_options(argc, argv, &options);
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
