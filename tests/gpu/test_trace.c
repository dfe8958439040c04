/* The times that a trace gives for work on the GPU. */
#include "support/gpu.h"
#include "support/ranks.h"

#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    ROUNDS = 7,
    DELAY_MILLISECONDS = 20,
    MOST_SPANS = 64,
    LINE_BYTES = 1024
};

/* Times are microseconds, as in the file. */
struct span {
    double start;
    double end;
    double submitted;
    double arrived;
    char line[LINE_BYTES];
};

struct trace {
    long long base;
    int count;
    struct span spans[MOST_SPANS];
};

static char folder[] = "/tmp/rondo-trace-XXXXXX";

static double value_of(const char *line, const char *key) {
    const char *found = strstr(line, key);
    return found ? strtod(found + strlen(key), NULL) : NAN;
}

/* Gives the spans whose lines hold `part`. Rondo writes one event a line. */
static void read_trace(const struct rank *rank, const char *part, struct trace *trace) {
    char line[LINE_BYTES];
    glob_t found;
    snprintf(line, sizeof line, "%s/rank%d-*.json", folder, rank->rank);
    CHECK(glob(line, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    FILE *file = fopen(found.gl_pathv[0], "re");
    CHECK(file);
    trace->count = 0;
    while (fgets(line, sizeof line, file)) {
        if (strstr(line, "\"baseTimeNanoseconds\":")) {
            trace->base = strtoll(strchr(line, ':') + 1, NULL, 10);
        }
        if (strstr(line, part)) {
            CHECK_THAT(trace->count < MOST_SPANS && !strstr(line, "unfinished"), "%s", line);
            struct span *span = &trace->spans[trace->count++];
            span->start = value_of(line, "\"ts\":");
            span->end = span->start + value_of(line, "\"dur\":");
            span->submitted = value_of(line, "\"submitted\":");
            span->arrived = value_of(line, "\"arrived\":");
            memcpy(span->line, line, sizeof line);
        }
    }
    fclose(file);
    globfree(&found);
}

static long long wall_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static double in_file(const struct trace *trace, long long wall_time) {
    return (double)(wall_time - trace->base) / 1000;
}

static void stop_tracing(struct rank *rank) {
    rank_synchronize(rank);
    rank_barrier(rank);
    CHECK_OK(rondo_trace_stop());
}

static void run(int threads_per_process, void (*body)(struct rank *)) {
    strcpy(folder + strlen(folder) - 6, "XXXXXX"); /* NOLINT: it is as long as what it replaces */
    CHECK(mkdtemp(folder));
    setenv("RONDO_TRACE", folder, 1);
    setenv("RONDO_TRACE_MEMORY", "1", 1);
    run_job(&(struct job){.size = 2,
                          .threads_per_process = threads_per_process,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 130 << 20,
                          .body = body});
    char pattern[sizeof folder + 2];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/*", folder);
    CHECK(glob(pattern, 0, NULL, &found) == 0 && found.gl_pathc == 2);
    CHECK(unlink(found.gl_pathv[0]) == 0 && unlink(found.gl_pathv[1]) == 0 && rmdir(folder) == 0);
    globfree(&found);
}

/* A fill that stands for computation, and then a sum. */
static void enqueue_step(struct rank *rank, char *data, size_t count) {
    CHECK_OK(rondo_trace_stream_range_begin(rank->comm, "fill", rank->stream));
    GPU(cuMemsetD32Async, data, 1, count, rank->stream);
    CHECK_OK(rondo_trace_stream_range_end(rank->comm, rank->stream));
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, RONDO_INT32, RONDO_SUM, rank->stream));
}

/* Even rounds are direct calls and odd ones replays. Rank 1 calls only after rank 0 has. */
static void trace_calls_and_replays(struct rank *rank) {
    enum {
        COUNT = 1000,
        WARM_UPS = 8, /* on a busy machine, the clocks take a few calls to compare */
        CLOCK_DOUBT = 1000
    };
    char *data = workspace_take(&rank->workspace, COUNT * sizeof(int32_t));
    long long called[ROUNDS];
    long long released[ROUNDS];
    long long ended[ROUNDS];
    for (int i = 0; i < WARM_UPS; i++) {
        CHECK_OK(rondo_barrier(rank->comm, rank->stream));
        rank_synchronize(rank);
    }
    void *graph = NULL;
    for (int turn = 0; turn < rank->size; turn++) { /* a capture restricts the other threads */
        rank_barrier(rank);
        if (turn == rank->rank) {
            gpu_capture_begin(rank->stream);
            enqueue_step(rank, data, COUNT);
            graph = gpu_capture_end(rank->stream);
        }
    }
    rank_barrier(rank);
    for (int round = 0; round < ROUNDS; round++) {
        if (rank->rank == 1) {
            rank_barrier(rank);
        }
        called[round] = wall_clock();
        if (round % 2) {
            GPU(cuGraphLaunch, graph, rank->stream);
        } else {
            enqueue_step(rank, data, COUNT);
        }
        if (rank->rank == 0) {
            sleep_milliseconds(DELAY_MILLISECONDS);
        }
        released[round] = rank->rank == 0 ? wall_clock() : called[round];
        if (rank->rank == 0) {
            rank_barrier(rank);
        }
        rank_synchronize(rank);
        ended[round] = wall_clock();
    }
    stop_tracing(rank);
    GPU(cuGraphExecDestroy, graph);

    struct trace sums;
    struct trace fills;
    read_trace(rank, "\"cat\":\"gpu_operation\",\"name\":\"all_reduce\"", &sums);
    read_trace(rank, "\"cat\":\"gpu_compute\",\"name\":\"fill\"", &fills);
    CHECK(sums.count == ROUNDS && fills.count == ROUNDS);
    for (int round = 0; round < ROUNDS; round++) {
        const struct span *sum = &sums.spans[round];
        const struct span *fill = &fills.spans[round];
        CHECK_EQUAL(value_of(sum->line, "\"seq\":"), WARM_UPS + round + 1);
        CHECK_EQUAL(value_of(sum->line, "\"bytes\":"), COUNT * sizeof(int32_t));
        CHECK_EQUAL(strstr(sum->line, "\"replay\":true") != NULL, round % 2);
        CHECK_THAT(round % 2 || sum->submitted <= sum->start, "%s", sum->line);
        /* A simulated GPU waits for a CPU to run on, so its clock may be set too early. */
        const bool is_not_early =
            gpu_is_simulated() ||
            (in_file(&sums, called[round]) < fill->start + CLOCK_DOUBT &&
             !(sum->arrived + CLOCK_DOUBT <= in_file(&sums, released[round])));
        CHECK_THAT(!isnan(sum->arrived) || count_gpus() > 1, "%s", sum->line);
        CHECK_THAT(is_not_early && fill->start <= fill->end &&
                       fill->end <= sum->start + CLOCK_DOUBT &&
                       sum->end < in_file(&sums, ended[round]) + CLOCK_DOUBT,
                   "from %f to %f:\n%s%s", in_file(&sums, called[round]),
                   in_file(&sums, ended[round]), fill->line, sum->line);
    }
}

static void calls_and_replays_are_traced(void) {
    run(1, trace_calls_and_replays);
}

static void kernels_that_wait_are_traced(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(1, trace_calls_and_replays);
}

static void threads_are_traced(void) {
    run(2, trace_calls_and_replays);
}

static void trace_a_group(struct rank *rank) {
    const size_t counts[] = {5, 3 << 20};
    const int peer = 1 - rank->rank;
    char *input = workspace_take(&rank->workspace, counts[1] * sizeof(int32_t));
    char *output = workspace_take(&rank->workspace, counts[1] * sizeof(int32_t));
    CHECK_OK(rondo_group_start());
    for (size_t i = 0; i < LENGTH(counts); i++) {
        CHECK_OK(rondo_send(rank->comm, input, counts[i], RONDO_INT32, peer, rank->stream));
        CHECK_OK(rondo_recv(rank->comm, output, counts[i], RONDO_INT32, peer, rank->stream));
    }
    CHECK_OK(rondo_group_end());
    stop_tracing(rank);
    const char *const kinds[] = {"gpu_operation\",\"name\":\"send",
                                 "gpu_operation\",\"name\":\"recv"};
    for (size_t kind = 0; kind < LENGTH(kinds); kind++) {
        struct trace trace;
        read_trace(rank, kinds[kind], &trace);
        CHECK_EQUAL(trace.count, LENGTH(counts));
        for (size_t i = 0; i < LENGTH(counts); i++) {
            CHECK_EQUAL(value_of(trace.spans[i].line, "\"seq\":"), i + 1);
            CHECK_EQUAL(value_of(trace.spans[i].line, "\"peer\":"), peer);
            CHECK_EQUAL(value_of(trace.spans[i].line, "\"count\":"), counts[i]);
        }
    }
}

static void the_queues_of_a_group_are_traced(void) {
    run(1, trace_a_group);
}

/* Until the last event is enqueued. A kernel would also hold up the stamps of a rank beside it. */
static void hold_stream(void *unused) {
    (void)unused;
    sleep_milliseconds(3);
}

/* The events stand outside the stamps, and another process may get the GPU in between. */
static void compare_with_events(struct rank *rank) {
    enum {
        COUNT = 32 << 20,
        TIMER_DOUBT = 5,
        STAMP_TIME = 30
    };
    char *data = workspace_take(&rank->workspace, COUNT * sizeof(int32_t));
    void *events[2];
    float milliseconds[ROUNDS];
    GPU(cuEventCreate, &events[0], 0);
    GPU(cuEventCreate, &events[1], 0);
    for (int round = 0; round < ROUNDS; round++) {
        rank_barrier(rank);
        sleep_milliseconds(rank->rank == 1 && round % 2 ? 5 : 0);
        GPU(cuLaunchHostFunc, rank->stream, hold_stream, NULL);
        GPU(cuEventRecord, events[0], rank->stream);
        CHECK_OK(
            rondo_all_reduce(rank->comm, data, data, COUNT, RONDO_INT32, RONDO_SUM, rank->stream));
        GPU(cuEventRecord, events[1], rank->stream);
        rank_synchronize(rank);
        GPU(cuEventElapsedTime, &milliseconds[round], events[0], events[1]);
    }
    stop_tracing(rank);
    struct trace trace;
    read_trace(rank, "\"gpu_operation\"", &trace);
    CHECK_EQUAL(trace.count, ROUNDS);
    int agreeing = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const double traced = trace.spans[round].end - trace.spans[round].start;
        const double by_events = 1000.0 * milliseconds[round];
        fprintf(stderr, "rank %d: %.1f us in the trace, %.1f by events\n", rank->rank, traced,
                by_events);
        CHECK(traced < by_events + TIMER_DOUBT);
        agreeing += by_events - traced < STAMP_TIME;
    }
    CHECK(agreeing > ROUNDS / 2);
}

static void times_agree_with_cuda_events(void) {
    if (gpu_is_simulated()) {
        test_skip("a simulated GPU does not keep time to microseconds");
    }
    run(1, compare_with_events);
    run(2, compare_with_events);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(calls_and_replays_are_traced), CASE(kernels_that_wait_are_traced),
        CASE(threads_are_traced),           CASE(the_queues_of_a_group_are_traced),
        CASE(times_agree_with_cuda_events),
    };
    return RUN_CASES(cases, argc, argv);
}
