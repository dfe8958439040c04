/* One piece of work on a stream or in a graph. */
#pragma once

#include "sim/cuda/kernel_abi.h"
#include "sim/driver/context.h"

enum command_kind {
    /* These go through a hardware queue. */
    COMMAND_KERNEL,
    COMMAND_FILL,
    COMMAND_WAIT_FOR_VALUE, /* or a later one */
    COMMAND_WAIT_FOR_EQUAL,
    COMMAND_WRITE_VALUE,
    COMMAND_WAIT_FOR_COMMAND,
    /* These wait only for their stream. Copies have engines of their own. */
    COMMAND_COPY,
    COMMAND_HOST_FUNCTION,
    COMMAND_END_OF_GRAPH, /* its function is called with the driver's lock held */
    /* Only graphs hold these. */
    COMMAND_RECORD_EVENT,
    COMMAND_WAIT_FOR_EVENT
};

/* A loaded module's code and constants, and the size of its shared memory. */
struct cu_module_handle {
    cu_context context;
    void *library;
    uintptr_t start;
    size_t bytes;
    size_t shared_bytes;
    struct cu_function_handle *functions;
    struct cu_module_handle *next;
};

struct cu_function_handle {
    cu_module module;
    const struct sim_kernel *kernel;
};

struct launch {
    cu_function function;
    unsigned grid[3];
    unsigned block_threads;
    size_t argument_offsets[SIM_MOST_PARAMETERS]; /* into the payload */
};

/* What a command does. It stays as it is once enqueued. */
struct work {
    enum command_kind kind;
    struct launch launch;
    cu_address to;
    cu_address from; /* 0 for the payload */
    size_t bytes;
    uint32_t value;
    size_t value_bytes;
    void (*function)(void *data);
    void *data;
    cu_event event;
    size_t payload_bytes;
};

struct command {
    struct work work;
    TAILQ_ENTRY(command) in_order;

    /* Under the driver's lock. */
    int references;
    cu_stream stream;
    uint64_t ticket;
    struct command *awaited;
    cu_context waiting_contexts[SIM_MOST_GPUS]; /* by ordinal */
    bool is_started;
    bool is_issued;
    bool is_finished;
    int64_t finished_at;
    pthread_cond_t finished;

    /* The GPU's thread owns these. */
    TAILQ_ENTRY(command) in_started;
    int64_t delayed_until;
    size_t placed_blocks;
    TAILQ_HEAD(, block) blocks;
    bool has_called;
    atomic_bool has_returned; /* the host function */

    _Alignas(16) char payload[];
};

TAILQ_HEAD(command_list, command);
