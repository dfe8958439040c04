/* What the strict profiler plugin has been told. A test in the same process reads it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* NCCL's numbers, written down apart from the library's. */
enum {
    SEEN_GROUP = 1,
    SEEN_COLL = 2,
    SEEN_P2P = 4,
    SEEN_PROXY_OP = 8,
    SEEN_PROXY_STEP = 16,
    SEEN_KERNEL = 64,
    SEEN_GROUP_API = 256,
    SEEN_COLL_API = 512,
    SEEN_P2P_API = 1024,
    SEEN_LAUNCH = 2048,
    SEEN_ALL = 0xffff
};

struct seen_event {
    int type;
    const struct seen_event *parent;
    const struct seen_event *group; /* of a collective or a transfer */
    const char *function;
    const char *data_type;
    uint64_t number;
    size_t count;
    const void *input;
    const void *output;
    int peer; /* or the root */
    bool is_captured;
    bool is_send;
    int step_count;
    int child_count;
    size_t bytes; /* that a proxy operation's steps moved */
    uint64_t gpu_start;
    uint64_t gpu_end;
    uint64_t time; /* the latest that Rondo gave it */
    int last_state;
    bool is_stopped;
};

/* It serves one communicator at a time. */
struct seen {
    int *mask;
    int finalized;
    int ended_kernels; /* it may be read at any time, with acquire */
    uint64_t comm_id;
    int host_count;
    int rank_count;
    int rank;
    size_t count;
    struct seen_event events[4096];
};
