/* What the files behind profiler.h share. */
#pragma once

#include "trace/profiler/plugin.h"
#include "trace/profiler/profiler.h"

#include <pthread.h>
#include <sys/queue.h>

/* An operation's messages in one direction, with one peer: a proxy operation to the plugin. */
struct profiled_link {
    int peer;
    bool is_send;
    uint8_t channel;
    int expected;
    int begun;
    int ended;
    void *handle;
    void *sends[PROFILER_OPEN_STEPS]; /* their handles, by their numbers on the link */
};

/* The plugin's handles. */
struct profiled_group {
    struct profiled_comm *comm;
    uint64_t serial;
    void *call;
    void *launch;
    void *group;
    TAILQ_ENTRY(profiled_group) in_thread;
};

TAILQ_HEAD(profiled_operations, profiled_operation);

struct profiled_operation {
    struct profiled_comm *comm;
    struct profiled_operations *list; /* the one that it is in */
    TAILQ_ENTRY(profiled_operation) in_list;

    struct profiled_call call;
    unsigned events; /* that were wanted when it was called */
    uint64_t number;
    bool is_inline;
    struct profiled_link *links;
    int link_count;

    struct profiled_group own_group; /* unused if its `comm` is NULL */
    uint64_t group_serial;
    void *handle;
    bool is_stopped; /* but still the parent of its kernel and of the proxy's work */
    void *kernel;

    /* On a GPU */
    int64_t key;
    uint32_t call_number;
    bool has_ended;
    int64_t gpu_end;
    int looks_left; /* of the proxy, until it has seen all that the first channel did */
};

struct profiled_comm {
    struct profiler_plugin plugin;
    bool is_on_device;

    pthread_mutex_t lock; /* for the rest, and for every call to the plugin */
    uint64_t call_counts[KIND_COUNT];
    uint64_t group_count;
    int polling_proxies; /* one's end may overlap the next one's beginning */
    struct profiled_operations described;
    struct profiled_operations captured;
    struct profiled_operations enqueued;
    struct profiled_operations begun;
};

/* steps.c. Stops the proxy's events that are still open. The caller holds the lock. */
void profiled_links_stop(struct profiled_operation *operation, int64_t time);
