/* The benchmark's command line. */
#pragma once

#include "rondo/arguments.h"

enum {
    MAX_RANKS = 1024,
    MAX_SIZES = 4096,
    MAX_PASSES = 1000,
    MAX_LIBRARIES = 2,
    AUTOMATIC = -2 /* an option that was not given, and whose default is found later */
};

/* Every rank sends to the next and receives from the previous. */
#define KIND_SENDRECV KIND_SEND

enum device_kind {
    DEVICE_HOST,
    DEVICE_CUDA
};

enum placement {
    OUT_OF_PLACE,
    IN_PLACE,
    PLACEMENT_COUNT
};

/* How the workers' values become one. The first four are the values of -a. */
enum summary {
    SUMMARY_FIRST,
    SUMMARY_MEAN,
    SUMMARY_MIN,
    SUMMARY_MAX,
    SUMMARY_SUM
};

enum registration {
    REGISTER_NOTHING,
    REGISTER_BUFFERS,
    REGISTER_WINDOWS
};

/* What each rank launches on its GPU between two calls. */
enum between {
    BETWEEN_KERNEL,
    BETWEEN_NOTHING
};

struct options {
    bool setup; /* measure the making of communicators, not a collective */
    enum kind kind;
    int type; /* this and the next three may be EVERY */
    int op;
    int root;
    int placement;
    size_t sizes[MAX_SIZES];
    int size_count;

    int device;
    int processes;
    int threads;
    int ranks_per_thread;
    int cpus[MAX_RANKS];
    int cpu_count;

    int iterations;
    int warmups;
    int passes;
    int cycles;
    int calls_per_group;
    int checks;
    int blocking;
    int between;
    int summary;
    int misalignment;
    int graph_replays;
    int registration;
    int timeout;

    const char *library;
    const char *peer;
    const char *turns;
    const char *json;
};

/* It exits if the command line is bad, or asks for help. */
void options_parse(int argc, char **argv, int default_processes, struct options *options);

static inline int options_worker_count(const struct options *options) {
    return options->processes * options->threads;
}

static inline int options_rank_count(const struct options *options) {
    return options_worker_count(options) * options->ranks_per_thread;
}

const char *collective_name(enum kind kind);

static inline bool collective_runs_in_place(enum kind kind) {
    return kind != KIND_ALL_TO_ALL && kind != KIND_SENDRECV;
}
