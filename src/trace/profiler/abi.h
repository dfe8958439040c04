/*
 * The ABI of NCCL's profiler plugins, versions 1 to 8, as far as Rondo's events need it. A plugin
 * exports a table as the data symbol ncclProfiler_vN. Every function returns an ncclResult_t. A
 * type is named after the version that brought it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* The types of events, which are also the bits of a plugin's mask. */
enum profiler_event {
    PROFILER_GROUP = 1 << 0,
    PROFILER_COLLECTIVE = 1 << 1,
    PROFILER_TRANSFER = 1 << 2,
    PROFILER_PROXY_OPERATION = 1 << 3,
    PROFILER_PROXY_STEP = 1 << 4,
    PROFILER_KERNEL = 1 << 6,
    PROFILER_GROUP_CALL = 1 << 8,
    PROFILER_COLLECTIVE_CALL = 1 << 9,
    PROFILER_TRANSFER_CALL = 1 << 10,
    PROFILER_LAUNCH = 1 << 11,

    PROFILER_EVENTS_V1 = PROFILER_GROUP | PROFILER_COLLECTIVE | PROFILER_TRANSFER |
                         PROFILER_PROXY_OPERATION | PROFILER_PROXY_STEP,
    PROFILER_EVENTS_V3 = PROFILER_EVENTS_V1 | PROFILER_KERNEL,
    PROFILER_EVENTS_V5 = PROFILER_EVENTS_V3 | PROFILER_GROUP_CALL | PROFILER_COLLECTIVE_CALL |
                         PROFILER_TRANSFER_CALL | PROFILER_LAUNCH
};

enum profiler_state {
    PROFILER_SEND_GPU_WAIT = 8,
    PROFILER_SEND_WAIT = 9,
    PROFILER_RECV_WAIT = 10,
    PROFILER_RECV_FLUSH_WAIT = 11,
    PROFILER_RECV_GPU_WAIT = 12,

    /* From version 4 */
    PROFILER_PROXY_IN_PROGRESS = 19,
    PROFILER_SEND_PEER_WAIT = 20,
    PROFILER_KERNEL_END = 22,

    /* From version 5 */
    PROFILER_GROUP_STARTED = 23,
    PROFILER_GROUP_ENDING = 24
};

enum profiler_clock {
    PROFILER_CLOCK_MONOTONIC = 1,
    PROFILER_CLOCK_REALTIME = 2
};

enum {
    PROFILER_LOG_TRACE = 5
};

typedef void profiler_logger(int level, unsigned long subsystems, const char *file, int line,
                             const char *format, ...);

/* ---- What an event says of itself ---- */

struct profiler_proxy_operation_v1 {
    pid_t pid;
    uint8_t channel;
    int peer;
    int step_count;
    int step_bytes;
    int is_send;
};

/* Versions 5 and 7 only added members at the ends, so this serves from version 4 on. */
union profiler_details_v4 {
    struct {
        bool is_captured;
        int depth;
    } group_call;
    struct {
        const char *function;
        size_t count;
        const char *type;
        int root;
        void *stream;
        bool is_captured;
        uint64_t user_tag;
    } collective_call;
    struct {
        const char *function;
        size_t count;
        const char *type;
        void *stream;
        bool is_captured;
        uint64_t user_tag;
    } transfer_call;
    void *launch_stream;
    struct profiler_collective_v4 {
        uint64_t number;
        const char *function;
        const void *input;
        void *output;
        size_t count;
        int root;
        const char *type;
        uint8_t channel_count;
        uint8_t warp_count;
        const char *algorithm;
        const char *protocol;
        void *group;
        const char *kernel_variant;
        bool is_symmetric;
        uint64_t user_tag;
    } collective;
    struct profiler_transfer_v4 {
        const char *function;
        void *buffer;
        const char *type;
        size_t count;
        int peer;
        uint8_t channel_count;
        void *group;
        uint64_t user_tag;
    } transfer;
    struct profiler_proxy_operation_v1 proxy_operation;
    int step;
    struct {
        uint8_t channel;
        uint64_t gpu_time;
    } kernel;
};

/* In version 4 the type is one byte, which is the first of these on a little-endian machine. */
struct profiler_description_v4 {
    uint64_t type;
    void *parent;
    int rank;
    union profiler_details_v4 details;
};

struct profiler_description_v8 {
    uint64_t type;
    void *parent;
    int rank;
    uint64_t time; /* on the clock that the plugin chose, or 0 */
    uint64_t time_uncertainty;
    union profiler_details_v4 details;
};

struct profiler_transfer_v2 {
    const char *comm_name;
    uint64_t comm_id;
    const char *function;
    void *buffer;
    const char *type;
    size_t count;
    int peer;
};

/* ---- What comes with a change of state ---- */

struct profiler_state_details_v1 {
    size_t bytes;
    int steps;
};

/* In versions 4 to 7 it is the value alone. */
struct profiler_state_details_v8 {
    uint64_t time;
    uint64_t time_uncertainty;
    uint64_t value; /* a step's bytes, or the GPU's time at the end of a kernel */
};

/* ---- The tables ---- */

struct profiler_config_v8 {
    uint32_t clock;
    uint32_t maps_gpu_times;
};

/* Every version has these members in this order. */
struct profiler_table {
    const char *name;
    union {
        int (*v1)(void **context, int *mask);
        int (*v4)(void **context, int *mask, const char *comm_name, uint64_t comm_id,
                  int host_count, int rank_count, int rank, profiler_logger *log);
        int (*v5)(void **context, uint64_t comm_id, int *mask, const char *comm_name,
                  int host_count, int rank_count, int rank, profiler_logger *log);
        int (*v8)(void **context, uint64_t comm_id, int *mask, const char *comm_name,
                  int host_count, int rank_count, int rank, profiler_logger *log,
                  struct profiler_config_v8 *config);
    } init;
    int (*start)(void *context, void **handle, void *description);
    union {
        int (*v1)(void *handle);
        int (*v8)(void *handle, struct profiler_description_v8 *description);
    } stop;
    int (*record_state)(void *handle, int state, void *details);
    int (*finalize)(void *context);
};
