/*
 * Ranks on host memory. Each input is rewritten before each call, as a real program would: an
 * untouched one stays in the peers' caches, and flatters a library that reads it in place.
 */
#include "rondo/bench/contender.h"
#include "rondo/bench/fatal.h"
#include "util/clock.h"
#include "util/util.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Up to this size a barrier and two clock readings would cost about as much as the call. */
#define BACK_TO_BACK_BYTES (4 * KIB)

static void do_nothing(struct seat *seat) {
    (void)seat;
}

static void host_select(const struct seat *seat) {
    (void)seat;
}

static void *host_alloc(const struct seat *seat, size_t bytes) {
    (void)seat;
    void *memory = malloc(bytes);
    if (!memory) {
        fatal("out of memory for a buffer of %zu bytes", bytes);
    }
    return memory;
}

static void host_free(const struct seat *seat, void *memory) {
    (void)seat;
    free(memory);
}

static void host_fill(const struct seat *seat, char *buffer, size_t bytes, const char *tile,
                      size_t tile_bytes) {
    (void)seat;
    for (size_t done = 0; done < bytes; done += tile_bytes) {
        memcpy(buffer + done, tile, min_size(tile_bytes, bytes - done));
    }
}

static bool host_repeats(const struct seat *seat, const char *buffer, size_t bytes, size_t period) {
    (void)seat;
    return memcmp(buffer, buffer + period, bytes - period) == 0;
}

static void host_read(const struct seat *seat, char *to_host, const char *buffer, size_t bytes) {
    (void)seat;
    memcpy(to_host, buffer, bytes);
}

static void rewrite_inputs(const struct contender *contender) {
    const size_t tile_bytes = TILE_COUNT * type_table[contender->workload.type].bytes;
    for (int i = 0; i < contender->lane_count; i++) {
        const struct lane *lane = &contender->lanes[i];
        host_fill(NULL, lane->input, lane->input_bytes, lane->tile, tile_bytes);
    }
}

static void host_run_once(struct contender *contender) {
    contender->backend->issue(contender);
}

static double time_loop(struct contender *contender, int iterations, bool with_calls) {
    const int64_t began = clock_now();
    for (int i = 0; i < iterations; i++) {
        rewrite_inputs(contender);
        if (with_calls) {
            host_run_once(contender);
        }
    }
    return (double)(clock_now() - began) / iterations;
}

/* Times the whole loop, less the same loop with no calls: the least of a few, to be safe. */
static double time_back_to_back(struct contender *contender, int iterations) {
    double rewrite_time = INFINITY;
    for (int attempt = 0; attempt < 3; attempt++) {
        rewrite_time = fmin(rewrite_time, time_loop(contender, iterations, false));
    }
    team_barrier(&contender->worker->team);
    return fmax(time_loop(contender, iterations, true) - rewrite_time, 1);
}

/* The barrier keeps one rank's slower rewrite out of the others' time. */
static double time_one_by_one(struct contender *contender, int iterations) {
    int64_t total = 0;
    for (int i = 0; i < iterations; i++) {
        rewrite_inputs(contender);
        team_barrier(&contender->worker->team);
        const int64_t began = clock_now();
        host_run_once(contender);
        total += clock_now() - began;
    }
    return (double)total / iterations;
}

static double host_time(struct contender *contender, int iterations) {
    return workload_bytes(&contender->workload) <= BACK_TO_BACK_BYTES
               ? time_back_to_back(contender, iterations)
               : time_one_by_one(contender, iterations);
}

const struct device host_device = {
    .name = "host",
    .passes = 5,
    .pass_bytes = 32 * MIB,
    .least_iterations = 2,
    .most_iterations = 2000,
    .open = do_nothing,
    .close = do_nothing,
    .select = host_select,
    .alloc = host_alloc,
    .free = host_free,
    .fill = host_fill,
    .repeats = host_repeats,
    .read = host_read,
    .time = host_time,
    .run_once = host_run_once,
};
