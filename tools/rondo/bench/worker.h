/*
 * A worker is a thread of the benchmark, and drives one or more local ranks on a device. Workers
 * synchronise in shared memory of their own, so that the method owes nothing to the library under
 * test.
 */
#pragma once

#include "rondo/bench/options.h"

#include <stdatomic.h>
#include <stdint.h>

enum {
    BROADCAST_BYTES = 128,
    SYNC_ALIGNMENT = 128 /* two cache lines, since CPUs fetch them in pairs */
};

/* All workers map it. It starts as zeros. */
struct sync_area {
    _Alignas(SYNC_ALIGNMENT) atomic_uint_fast64_t arrivals;
    _Alignas(SYNC_ALIGNMENT) double values[MAX_RANKS];
    char message[BROADCAST_BYTES];
};

struct local_rank {
    int rank;
    rondo_stream stream;
    struct gpu_state *gpu;
};

struct library;

/* Where buffers live, and how calls on them are timed. Each function returns with its work done. */
struct device {
    const char *name;
    int passes;
    /* Without -n, a pass moves about pass_bytes, in a number of iterations between these two. */
    size_t pass_bytes;
    int least_iterations;
    int most_iterations;

    void (*open)(struct local_rank *local); /* may be NULL */
    void (*close)(const struct local_rank *local);
    /* Makes the rank's device the thread's current one, on which the next two work. */
    void (*select)(const struct local_rank *local);
    void *(*alloc)(size_t bytes);
    void (*free)(void *memory);
    /* Fills a buffer with copies of a tile in host memory. */
    void (*fill)(const struct local_rank *local, char *buffer, size_t bytes, const char *tile,
                 size_t tile_bytes);
    /* Whether each byte equals the one `period` bytes on. The buffer is longer than that. */
    bool (*repeats)(const struct local_rank *local, const char *buffer, size_t bytes,
                    size_t period);
    void (*read)(const struct local_rank *local, char *to_host, const char *buffer, size_t bytes);
    /* These two are called by all workers. The first gives nanoseconds for one iteration. */
    double (*time)(struct library *library, int iterations);
    void (*run_once)(struct library *library);
};

extern const struct device host_device;

/* Call cuda_driver_load first. */
extern const struct device cuda_device;

/* The memory in use on the rank's GPU, by anyone, over the number of our ranks on it. */
double cuda_used_bytes_per_rank(const struct local_rank *local, int rank_count);

struct worker {
    const struct options *options;
    const struct device *device;
    struct sync_area *sync;
    int index;
    void (*while_waiting)(void); /* in a barrier; may be NULL */

    struct local_rank *locals;
    int local_count;
    bool has_own_cpu;
    uint_fast64_t arrivals_so_far;
    int turn_socket;
};

/* Unless --cpus was given, picks a CPU for each worker if there are enough: whole cores first. */
void choose_cpus(struct options *options);

/* For the programs in bench/, which have no workers: moves this rank to the CPU chosen so. */
void pin_rank(int rank, int rank_count);

/* Pins the calling thread and opens its ranks. The worker's first five members are already set. */
void worker_open(struct worker *worker);
void worker_close(struct worker *worker);

/* With --turns, sleeps while other benchmarks are timed. It sends a byte and waits for one. */
void worker_await_turn(const struct worker *worker);

/* All workers make each of these calls. A broadcast is from the first. */
void workers_barrier(struct worker *worker);
double workers_reduce(struct worker *worker, double value, enum summary summary);
void workers_broadcast(struct worker *worker, void *message, size_t bytes);

/* Reorders the values. */
double median(double *values, int count);

/* ---- A rank fails by ending its process, and the launcher ends the others ---- */

/* Sets the rank that this thread's messages name. */
void fatal_set_rank(int rank);

_Noreturn void fatal(const char *format, ...) __attribute__((format(printf, 1, 2)));

static inline void check_status(rondo_status status) {
    if (status != RONDO_OK) {
        fatal("%s", rondo_last_error());
    }
}

/* Ends the process unless this is called again within `seconds`. With 0 there is no limit. */
void fatal_after(int seconds);
