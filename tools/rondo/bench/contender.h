/*
 * The benchmark's parts. A worker is a thread, and drives one or more ranks, each from a seat on a
 * device. A contender is a library under test, reached through a backend. The files of this folder
 * know no library and no GPU, so `rondo bench` and its MPI twin are both built from all of them.
 */
#ifndef RONDO_BENCH_CONTENDER_H
#define RONDO_BENCH_CONTENDER_H

#include "rondo/bench/options.h"
#include "rondo/bench/pattern.h"
#include "rondo/bench/team.h"
#include "rondo/bench/workload.h"

struct contender;

struct seat {
    int rank;
    rondo_stream stream;
    struct gpu_seat *gpu;
};

/* Where buffers live, and how calls on them are timed. Each function returns with its work done. */
struct device {
    const char *name;
    int passes;
    /* Without -n, a pass moves about pass_bytes, in a number of iterations between these two. */
    size_t pass_bytes;
    int least_iterations;
    int most_iterations;

    void (*open)(struct seat *seat);
    void (*close)(struct seat *seat);
    /* Makes the seat's device the thread's current one. */
    void (*select)(const struct seat *seat);
    void *(*alloc)(const struct seat *seat, size_t bytes);
    void (*free)(const struct seat *seat, void *memory);
    /* Fills a buffer with copies of a tile in host memory. */
    void (*fill)(const struct seat *seat, char *buffer, size_t bytes, const char *tile,
                 size_t tile_bytes);
    /* Whether each byte equals the one `period` bytes on. The buffer is longer than that. */
    bool (*repeats)(const struct seat *seat, const char *buffer, size_t bytes, size_t period);
    void (*read)(const struct seat *seat, char *to_host, const char *buffer, size_t bytes);
    /* These two are called by the whole team. The first gives nanoseconds for one iteration. */
    double (*time)(struct contender *contender, int iterations);
    void (*run_once)(struct contender *contender);
};

struct worker {
    const struct options *options;
    const struct device *device;
    struct team team;
    struct seat *seats;
    int seat_count;
    int turns; /* the socket of --turns */
};

enum {
    INPUT_ALLOCATION,
    OUTPUT_ALLOCATION, /* in place, it holds the input too */
    ALLOCATIONS_PER_LANE
};

/* The buffers of one call in an iteration. Each seat has a lane for each of its -m calls. */
struct lane {
    int seat;
    char *input;
    char *output;
    size_t input_bytes;
    char *allocations[ALLOCATIONS_PER_LANE];
    char tile[MAX_TILE_BYTES];
};

struct backend {
    /* Makes one iteration's calls: the contender's workload, on every lane. */
    void (*issue)(struct contender *contender);
    /* Optional: called before and after each series of iterations, outside the timing. */
    void (*begin)(struct contender *contender);
    void (*end)(struct contender *contender);
    /* The library's own memory, for -R. */
    void *(*alloc)(struct contender *contender, size_t bytes);
    void (*free)(struct contender *contender, void *memory);
};

/* One worker's view of a library. A backend keeps its state in a struct that begins with this. */
struct contender {
    const struct backend *backend;
    const char *name;
    struct worker *worker;
    struct workload workload;
    struct lane *lanes;
    int lane_count;
    size_t allocation_bytes;
    uint64_t seed;
    bool has_complained;
};

extern const struct device host_device;

/* Pins the calling thread and takes its seats. The options, device and team are already set. */
void worker_open(struct worker *worker);
void worker_close(struct worker *worker);

/* Allocates and touches buffers that fit the largest size. */
void contender_alloc_lanes(struct contender *contender);
void contender_free_lanes(struct contender *contender);

/* The rest are called by the whole team, and give every worker the same answer. */

/* Lays `workload` out in the lanes, with fresh inputs and poisoned outputs. */
void contender_load(struct contender *contender, const struct workload *workload);

/* Microseconds for one call of the loaded workload. */
double contender_time(struct contender *contender, int iterations);

/* Runs `workload` once on fresh data, and counts the wrong elements of all ranks. */
size_t contender_check(struct contender *contender, const struct workload *workload);

#endif
