/* Each version of the ABI, behind the calls of the newest. All give the plugin's result. */
#pragma once

#include "trace/profiler/abi.h"

/* What a plugin is told of a communicator. */
struct profiler_comm {
    uint64_t id;
    const char *name;
    int host_count;
    int rank_count;
    int rank;
};

/* A plugin, as it serves one communicator. */
struct profiler_binding {
    const struct profiler_table *table;
    struct profiler_comm comm;
    void *context; /* the plugin's own */
    struct profiler_config_v8 config;
};

typedef int profiler_init_function(struct profiler_binding *binding, int *mask,
                                   profiler_logger *log);
typedef int profiler_start_function(const struct profiler_binding *binding, void **handle,
                                    struct profiler_description_v8 *description);
typedef int profiler_stop_function(const struct profiler_binding *binding, void *handle,
                                   uint64_t time);
typedef int profiler_state_function(const struct profiler_binding *binding, void *handle,
                                    enum profiler_state state,
                                    struct profiler_state_details_v8 *details);

struct profiler_adapter {
    unsigned events; /* those that the version has */
    profiler_init_function *init;
    profiler_start_function *start;
    profiler_stop_function *stop;
    profiler_state_function *record_state;
};

/* Versions 6 and 7 add only what Rondo has no use for, so that of version 5 serves them. */
extern const struct profiler_adapter profiler_v1, profiler_v2, profiler_v3, profiler_v4,
    profiler_v5, profiler_v8;

/* ---- What later versions keep ---- */

profiler_init_function profiler_init_v1;
profiler_stop_function profiler_stop_v1;
profiler_state_function profiler_record_state_v1, profiler_record_state_v4;

struct profiler_transfer_v2 profiler_transfer_v2(const struct profiler_binding *binding,
                                                 const struct profiler_transfer_v4 *transfer);

/* Before version 5 an operation's parent is its group, and not its call. */
static inline void *profiler_parent_v1(const struct profiler_description_v8 *description) {
    if (description->type == PROFILER_COLLECTIVE) {
        return description->details.collective.group;
    }
    return description->type == PROFILER_TRANSFER ? description->details.transfer.group
                                                  : description->parent;
}

/* Initialises the members that a collective has in versions 2 and 3. */
#define PROFILER_COLLECTIVE_V2(binding, given)                                                     \
    .comm_name = (binding)->comm.name, .comm_id = (binding)->comm.id, .number = (given)->number,   \
    .function = (given)->function, .input = (given)->input, .output = (given)->output,             \
    .count = (given)->count, .root = (given)->root, .type = (given)->type,                         \
    .channel_count = (given)->channel_count, .algorithm = (given)->algorithm,                      \
    .protocol = (given)->protocol
