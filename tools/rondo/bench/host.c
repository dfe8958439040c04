/*
 * Ranks on host memory. Each input is rewritten before each call, as a real program would: an
 * untouched one stays in the peers' caches, and flatters a library that reads it in place.
 */
#include "rondo/bench/library.h"
#include "util/clock.h"
#include "util/util.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Up to this size a barrier and two clock readings would cost about as much as the call. */
#define BACK_TO_BACK_BYTES (4 * KIB)

static void do_nothing(const struct local_rank *local) {
    (void)local;
}

static void *host_alloc(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) {
        fatal("out of memory for a buffer of %zu bytes", bytes);
    }
    return memory;
}

static void host_fill(const struct local_rank *local, char *buffer, size_t bytes, const char *tile,
                      size_t tile_bytes) {
    (void)local;
    for (size_t done = 0; done < bytes; done += tile_bytes) {
        memcpy(buffer + done, tile, min_size(tile_bytes, bytes - done));
    }
}

static bool host_repeats(const struct local_rank *local, const char *buffer, size_t bytes,
                         size_t period) {
    (void)local;
    return memcmp(buffer, buffer + period, bytes - period) == 0;
}

static void host_read(const struct local_rank *local, char *to_host, const char *buffer,
                      size_t bytes) {
    (void)local;
    memcpy(to_host, buffer, bytes);
}

static void rewrite_inputs(const struct library *library) {
    const size_t tile_bytes = TILE_COUNT * type_table[library->workload.type].bytes;
    for (int i = 0; i < library->set_count; i++) {
        const struct buffer_set *set = &library->buffer_sets[i];
        host_fill(NULL, set->input, set->input_bytes, set->tile, tile_bytes);
    }
}

static void host_run_once(struct library *library) {
    library->backend->issue(library);
}

static double time_loop(struct library *library, int iterations, bool with_calls) {
    const int64_t began = clock_now();
    for (int i = 0; i < iterations; i++) {
        rewrite_inputs(library);
        if (with_calls) {
            host_run_once(library);
        }
    }
    return (double)(clock_now() - began) / iterations;
}

/* Times the whole loop, less the same loop with no calls: the least of a few, to be safe. */
static double time_back_to_back(struct library *library, int iterations) {
    double rewrite_time = INFINITY;
    for (int attempt = 0; attempt < 3; attempt++) {
        rewrite_time = fmin(rewrite_time, time_loop(library, iterations, false));
    }
    workers_barrier(library->worker);
    return fmax(time_loop(library, iterations, true) - rewrite_time, 1);
}

/* The barrier keeps one rank's slower rewrite out of the others' time. */
static double time_one_by_one(struct library *library, int iterations) {
    int64_t total = 0;
    for (int i = 0; i < iterations; i++) {
        rewrite_inputs(library);
        workers_barrier(library->worker);
        const int64_t began = clock_now();
        host_run_once(library);
        total += clock_now() - began;
    }
    return (double)total / iterations;
}

static double host_time(struct library *library, int iterations) {
    return workload_bytes(&library->workload) <= BACK_TO_BACK_BYTES
               ? time_back_to_back(library, iterations)
               : time_one_by_one(library, iterations);
}

const struct device host_device = {
    .name = "host",
    .passes = 5,
    .pass_bytes = 32 * MIB,
    .least_iterations = 2,
    .most_iterations = 2000,
    .close = do_nothing,
    .select = do_nothing,
    .alloc = host_alloc,
    .free = free,
    .fill = host_fill,
    .repeats = host_repeats,
    .read = host_read,
    .time = host_time,
    .run_once = host_run_once,
};
