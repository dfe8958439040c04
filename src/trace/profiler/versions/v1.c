/* Version 1 has numbers where later ones have names. */
#include "trace/profiler/names.h"
#include "trace/profiler/versions/adapter.h"

#include <string.h>

enum {
    FUNCTION_SEND = 6,
    FUNCTION_RECV = 7,
    ALGORITHM_TREE = 0,
    ALGORITHM_RING = 1,
    PROTOCOL_LL = 0,
    PROTOCOL_SIMPLE = 2
};

struct collective_v1 {
    const char *comm_name;
    uint64_t comm_id;
    uint64_t number;
    uint8_t function;
    const void *input;
    void *output;
    size_t count;
    int root;
    uint8_t type;
    uint32_t op;
    size_t traffic_bytes;
    uint8_t channel_count;
    uint8_t warp_count;
    uint8_t algorithm;
    uint8_t protocol;
    int is_collnet;
    int is_nvls;
};

struct transfer_v1 {
    const char *comm_name;
    uint64_t comm_id;
    uint8_t function;
    void *buffer;
    uint8_t type;
    size_t count;
    int peer;
};

struct description_v1 {
    uint8_t type;
    void *parent;
    int rank;
    union {
        struct collective_v1 collective;
        struct transfer_v1 transfer;
        struct profiler_proxy_operation_v1 proxy_operation;
        int step;
    };
};

/* Gives -1 for a function that this version lacks. */
static int number_function(const char *name) {
    static const enum kind kinds[] = {KIND_BROADCAST, KIND_REDUCE, KIND_ALL_GATHER,
                                      KIND_REDUCE_SCATTER, KIND_ALL_REDUCE};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (name == profiler_function_names[kinds[i]]) {
            return (int)i;
        }
    }
    return -1;
}

static uint8_t number_type(const char *name) {
    uint8_t type = 0;
    while (type < NCCL_TYPE_COUNT && name != profiler_type_names[type]) {
        type++;
    }
    return type;
}

static struct collective_v1 convert_collective(const struct profiler_binding *binding,
                                               const struct profiler_collective_v4 *given) {
    return (struct collective_v1){
        .comm_name = binding->comm.name,
        .comm_id = binding->comm.id,
        .number = given->number,
        .function = (uint8_t)number_function(given->function),
        .input = given->input,
        .output = given->output,
        .count = given->count,
        .root = given->root,
        .type = number_type(given->type),
        .channel_count = given->channel_count,
        .algorithm = strcmp(given->algorithm, "tree") == 0 ? ALGORITHM_TREE : ALGORITHM_RING,
        .protocol = strcmp(given->protocol, "LL") == 0 ? PROTOCOL_LL : PROTOCOL_SIMPLE};
}

static struct transfer_v1 convert_transfer(const struct profiler_binding *binding,
                                           const struct profiler_transfer_v4 *given) {
    const bool is_send = given->function == profiler_function_names[KIND_SEND];
    return (struct transfer_v1){.comm_name = binding->comm.name,
                                .comm_id = binding->comm.id,
                                .function = is_send ? FUNCTION_SEND : FUNCTION_RECV,
                                .buffer = given->buffer,
                                .type = number_type(given->type),
                                .count = given->count,
                                .peer = given->peer};
}

/* A function that this version lacks has no events under it either. */
static bool is_left_out(const struct profiler_description_v8 *given) {
    if (given->type == PROFILER_COLLECTIVE) {
        return number_function(given->details.collective.function) < 0;
    }
    return given->type & (PROFILER_PROXY_OPERATION | PROFILER_PROXY_STEP) && !given->parent;
}

static int start(const struct profiler_binding *binding, void **handle,
                 struct profiler_description_v8 *given) {
    struct description_v1 description = {
        .type = (uint8_t)given->type, .parent = profiler_parent_v1(given), .rank = given->rank};
    if (is_left_out(given)) {
        return 0;
    }
    if (given->type == PROFILER_COLLECTIVE) {
        description.collective = convert_collective(binding, &given->details.collective);
    } else if (given->type == PROFILER_TRANSFER) {
        description.transfer = convert_transfer(binding, &given->details.transfer);
    } else if (given->type == PROFILER_PROXY_OPERATION) {
        description.proxy_operation = given->details.proxy_operation;
    } else if (given->type == PROFILER_PROXY_STEP) {
        description.step = given->details.step;
    }
    return binding->table->start(binding->context, handle, &description);
}

int profiler_init_v1(struct profiler_binding *binding, int *mask, profiler_logger *log) {
    (void)log;
    return binding->table->init.v1(&binding->context, mask);
}

int profiler_stop_v1(const struct profiler_binding *binding, void *handle, uint64_t time) {
    (void)time;
    return binding->table->stop.v1(handle);
}

int profiler_record_state_v1(const struct profiler_binding *binding, void *handle,
                             enum profiler_state state, struct profiler_state_details_v8 *details) {
    (void)details;
    if (state >= PROFILER_PROXY_IN_PROGRESS) {
        return 0;
    }
    return binding->table->record_state(handle, (int)state, &(struct profiler_state_details_v1){0});
}

const struct profiler_adapter profiler_v1 = {PROFILER_EVENTS_V1, profiler_init_v1, start,
                                             profiler_stop_v1, profiler_record_state_v1};
