/*
 * A library under test, as one worker sees it: its buffers, its timing and the check of its
 * results. A backend makes the calls: nccl.c for `rondo bench`, and bench/mpi_twin.c for MPI.
 */
#pragma once

#include "rondo/bench/worker.h"
#include "rondo/bench/workload.h"

enum {
    INPUT_ALLOCATION,
    OUTPUT_ALLOCATION, /* in place, it holds the input too */
    ALLOCATION_COUNT
};

/* The buffers of one call in an iteration. Each local rank has a set for each -m call. */
struct buffer_set {
    int local; /* an index into the worker's local ranks */
    char *input;
    char *output;
    size_t input_bytes;
    char *allocations[ALLOCATION_COUNT];
    char tile[MAX_TILE_BYTES];
};

struct backend {
    /* Makes one iteration's calls: the library's workload, on every set of buffers. */
    void (*issue)(struct library *library);
    /* Optional: called before and after each series of iterations, outside the timing. */
    void (*begin)(struct library *library);
    void (*end)(struct library *library);
    /* The library's own memory, for -R. */
    void *(*alloc)(struct library *library, size_t bytes);
    void (*free)(struct library *library, void *memory);
};

/* A backend keeps its state in a struct that begins with this. */
struct library {
    const struct backend *backend;
    const char *name;
    struct worker *worker;
    struct workload workload;
    struct buffer_set *buffer_sets;
    int set_count;
    size_t allocation_bytes;
    uint64_t seed;
    bool has_complained;
};

/* Allocates and touches buffers that fit the largest size. */
void library_alloc_buffers(struct library *library);
void library_free_buffers(struct library *library);

/* The rest are called by all workers, and give every worker the same answer. */

/* Lays `workload` out in the buffers, with fresh inputs and poisoned outputs. */
void library_load(struct library *library, const struct workload *workload);

/* Microseconds for one call of the loaded workload. */
double library_time(struct library *library, int iterations);

/* Runs `workload` once on fresh data, and counts the wrong elements of all ranks. */
size_t library_check(struct library *library, const struct workload *workload);

/*
 * The two benchmarks, in which the first worker reports. They give the number of wrong elements.
 * The first takes libraries that are connected, and the second NCCL libraries that are not.
 */
size_t measure_collective(struct library *const *libraries, int library_count);
size_t measure_setup(struct library *const *libraries, int library_count);
