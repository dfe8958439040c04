/* `rondo check`: starts the ranks or joins a launcher's, runs the stages, and gives the verdict. */
#include "peers/wait_record.h"
#include "rondo/arguments.h"
#include "rondo/check/stages.h"
#include "rondo/commands.h"
#include "rondo/run/launch.h"
#include "rondo/run/variables.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A launcher ends rank 0 as soon as another rank fails, and rank 0 has the report to print. */
#define TIME_FOR_RANK_0 (2 * SECOND)

enum {
    DEFAULT_SECONDS = 55,
    FEWEST_SECONDS = 5,
    MOST_SECONDS = 24 * 3600,
    FEWEST_RANKS = 2
};

static const char usage[] =
    "usage: rondo check [-n N] [FLAGS]\n\n"
    "Tries each pair of ranks, the bit contract, the speed and a kill, and prints a report with a\n"
    "verdict. It starts a rank for each GPU. Under a launcher, each process is a rank.\n";

static const struct stage {
    const char *name;
    bool (*run)(struct check *check);
    int ends_at_percent; /* of the time limit; a stage also has what the earlier ones left */
} stages[] = {
    {"start", stage_start, 60}, {"pairs", stage_pairs, 74}, {"hashes", stage_hashes, 82},
    {"speed", stage_speed, 88}, {"kill", stage_kill, 94},
};

enum verdict {
    VERDICT_NONE,
    VERDICT_PASSED,
    VERDICT_FAILED
};

/* How far rank 0 has come. The process that starts the ranks shares it with them. */
struct progress {
    const char *_Atomic stage;
    _Atomic enum verdict verdict;
};

/* The signal handler needs these. */
static struct check check;
static struct progress *progress;

/* ---- The verdict ---- */

/* Only the first caller may print it. */
static bool claim_verdict(enum verdict value) {
    enum verdict none = VERDICT_NONE;
    return check.rank == 0 && atomic_compare_exchange_strong(&progress->verdict, &none, value);
}

static void write_text(const char *text) {
    if (write(STDOUT_FILENO, text, strlen(text)) < 0) {
        return;
    }
}

static void end_on_signal(int signal_number) {
    if (claim_verdict(VERDICT_FAILED)) {
        write_text("\nVerdict: FAILED at ");
        write_text(progress->stage);
        write_text(signal_number == SIGALRM ? ": the time limit has passed\n"
                                            : ": the check was interrupted\n");
    }
    child_stop(&check.child);
    _exit(progress->verdict == VERDICT_PASSED ? EXIT_SUCCESS : EXIT_FAILURE);
}

/* Every wait has a limit of its own. The alarm is for one that has failed to keep it. */
static void catch_signals(int64_t delay) {
    static const int signals[] = {SIGALRM, SIGHUP, SIGINT, SIGTERM};
    struct sigaction action = {.sa_handler = end_on_signal};
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        sigaction(signals[i], &action, NULL);
    }
    const int64_t left = check.began + check.time_limit + delay - clock_now();
    alarm((unsigned)max_time(1, (left + SECOND / 2) / SECOND));
}

static void give_verdict(bool has_passed) {
    check_report_warnings(&check);
    if (!claim_verdict(has_passed ? VERDICT_PASSED : VERDICT_FAILED)) {
        return;
    }
    const char *cause = check.failure.string;
    if (has_passed) {
        printf("\nVerdict: PASSED in %.1f s%s\n",
               (double)(clock_now() - check.began) / (double)SECOND,
               check_is_on_gpus(&check) ? "" : ", on host memory only: no GPU was tried");
    } else {
        printf("\nVerdict: FAILED at %s: %.*s\n", check.stage, (int)strcspn(cause, "\n"), cause);
    }
    fflush(stdout);
}

/* ---- A rank ---- */

static void enter_stage(const struct stage *stage) {
    if (check.rank == 0) {
        progress->stage = stage->name;
    }
    check.stage = stage->name;
    check.stage_ends = check_percent(&check, stage->ends_at_percent);
}

static bool find_rank(void) {
    child_start(&check.child);
    if (!check_run_alone(&check, TEST_READ_LAUNCHER)) {
        return false;
    }
    check.rank = check.reply.rank;
    check.rank_count = check.reply.rank_count;
    check.own_location = check.reply.location;
    return true;
}

static bool describe_machine(void) {
    const bool is_described = check_run_alone(&check, TEST_PRINT_MACHINE);
    if (is_described) {
        putchar('\n');
    }
    return is_described;
}

static bool run_stages(void) {
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        enter_stage(&stages[i]);
        if (!stages[i].run(&check)) {
            return false;
        }
    }
    return true;
}

/* The ranks leave together, once rank 0 has printed the verdict. */
static int finish(bool has_passed) {
    give_verdict(has_passed);
    const bool is_told = check.comm && check_broadcast(&check, &has_passed, sizeof has_passed);
    if (is_told) {
        rondo_comm_destroy(check.comm);
    }
    child_stop(&check.child);
    if (!is_told && check.rank != 0) {
        clock_sleep(TIME_FOR_RANK_0);
    }
    return has_passed ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* ---- Without a launcher ---- */

/* A status other than 0 would only make the launcher add a line to the verdict. */
static int rank_main(int rank, void *context) {
    (void)context;
    check.child.pid = 0;
    check.rank = rank;
    catch_signals(0);
    variables_set_for_rank(rank, rank);
    finish(find_rank() && run_stages());
    return EXIT_SUCCESS;
}

/* This process's child stays, which spares the ranks a second slow start of the driver. */
static int start_ranks(int rank_count) {
    variables_set_for_job(rank_count);
    catch_signals(2 * CHILD_ENDS_WITHIN);
    const struct job job = {
        .process_count = rank_count, .noun = "rank", .grace_seconds = 2, .main = rank_main};
    launch(&job);
    if (claim_verdict(VERDICT_FAILED)) {
        printf("\nVerdict: FAILED at %s: rank 0 ended without a verdict\n", progress->stage);
    }
    child_stop(&check.child);
    return progress->verdict == VERDICT_PASSED ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int parse_options(int argc, char **argv) {
    int rank_count = 0;
    int seconds = DEFAULT_SECONDS;
    const struct flag flags[] = {{'n', "ranks", NUMBER("N", &rank_count, FEWEST_RANKS, MAX_RANKS),
                                  "start N ranks (one for each GPU, and at least two)"},
                                 {0, "max-bytes", SIZE(&check.max_bytes),
                                  "of each of a rank's two buffers (256M on a GPU, else 32M)"},
                                 {0, "time-limit",
                                  NUMBER("SECONDS", &seconds, FEWEST_SECONDS, MOST_SECONDS),
                                  "give a verdict within this time (55)"},
                                 {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
    refuse_operands(argv + optind);
    if (check.max_bytes != 0 && check.max_bytes < FIRST_TIMED_BYTES) {
        die(EXIT_USAGE, "--max-bytes must be at least %zuK", FIRST_TIMED_BYTES / KIB);
    }
    check.max_bytes = round_down(check.max_bytes, KIB);
    check.time_limit = seconds * SECOND;
    return rank_count;
}

int check_command(int argc, char **argv) {
    const int ranks_asked_for = parse_options(argc, argv);
    progress =
        mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (progress == MAP_FAILED) {
        die(EXIT_FAILURE, "cannot map shared memory: %s", strerror(errno));
    }
    check.began = clock_now();
    enter_stage(&stages[0]);
    catch_signals(0);
    if (!find_rank()) {
        return finish(false);
    }
    const bool has_launcher = check.rank_count > 1;
    if (has_launcher && ranks_asked_for) {
        child_stop(&check.child);
        die(EXIT_USAGE, "-n does not apply: a launcher has started %d ranks", check.rank_count);
    }
    if (check.rank == 0 && !describe_machine()) {
        return finish(false);
    }
    if (has_launcher) {
        return finish(run_stages());
    }
    const int gpu_count = check.reply.gpu_count;
    return start_ranks(ranks_asked_for ? ranks_asked_for : max_int(FEWEST_RANKS, gpu_count));
}
