/*
 * A profiler plugin for the ABI version VERSION. It aborts on a call that breaks NCCL's rules.
 * STRICT_PROFILER_MASK is its mask, and STRICT_PROFILER_FAILS names a function that fails.
 */
#include "plugin/profiler.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : complain(#condition))
#define EXPORTED __attribute__((visibility("default")))

#if VERSION == 1
typedef uint8_t name;
#else
typedef const char *name;
#endif

struct description {
#if VERSION < 5
    uint8_t type;
#else
    uint64_t type;
#endif
    struct seen_event *parent;
    int rank;
#if VERSION >= 8
    uint64_t time, uncertainty;
#endif
    union {
        struct {
            bool is_captured;
            int depth;
        } group_api;
        struct {
#if VERSION < 4
            const char *comm_name;
            uint64_t comm_id;
#endif
            uint64_t number;
            name function;
            const void *input;
            void *output;
            size_t count;
            int root;
            name type;
#if VERSION == 1
            uint32_t op;
#endif
#if VERSION < 3
            size_t traffic;
#endif
            uint8_t channels, warps;
            name algorithm, protocol;
            struct seen_event *group;
        } coll;
        struct {
#if VERSION < 4
            const char *comm_name;
            uint64_t comm_id;
#endif
            name function;
            void *buffer;
            name type;
            size_t count;
            int peer;
            uint8_t channels;
            struct seen_event *group;
        } p2p;
        struct {
            pid_t pid;
            uint8_t channel;
            int peer, steps, chunk_bytes, is_send;
        } proxy_op;
        int step;
        struct {
            uint8_t channel;
            uint64_t timer;
        } kernel;
    };
};

struct state_arguments {
#if VERSION >= 8
    uint64_t time, uncertainty;
#endif
    uint64_t value;
};

enum {
    SEND_WAIT = 9,
    RECV_FLUSH_WAIT = 11,
    RECV_GPU_WAIT = 12,
    KERNEL_STOP = 22,
    SYSTEM_ERROR = 2
};

EXPORTED struct seen seen;
static bool is_open;

static _Noreturn void complain(const char *rule) {
    fprintf(stderr, "strict profiler v%d: broken rule: %s\n", VERSION, rule);
    abort();
}

static int result_of(const char *function) {
    const char *failing = getenv("STRICT_PROFILER_FAILS");
    return failing && strcmp(failing, function) == 0 ? SYSTEM_ERROR : 0;
}

#if VERSION == 1
static const char *function_name(name number) {
    static const char *const names[] = {"Broadcast", "Reduce",   "AllGather", "ReduceScatter",
                                        "AllReduce", "SendRecv", "Send",      "Recv"};
    REQUIRE(number < 8);
    return names[number];
}

static const char *type_name(name number) {
    return number == 0 ? "ncclInt8" : number == 7 ? "ncclFloat32" : "another";
}
#else
#define function_name(text) (text)
#define type_name(text) (text)
#endif

static int open_context(void **context, int *mask) {
    REQUIRE(!is_open);
    const char *wanted = getenv("STRICT_PROFILER_MASK");
    *mask = wanted ? (int)strtol(wanted, NULL, 0) : SEEN_ALL;
    *context = &seen;
    seen.mask = mask;
    is_open = result_of("init") == 0;
    return result_of("init");
}

#if VERSION >= 4
static void note_comm(uint64_t id, const char *comm_name, int hosts, int ranks, int rank,
                      void (*log)(int, unsigned long, const char *, int, const char *, ...)) {
    seen.comm_id = id;
    seen.host_count = hosts;
    seen.rank_count = ranks;
    seen.rank = rank;
    log(3, 1, __FILE__, __LINE__, "serving %s", comm_name);
}
#endif

#if VERSION < 4
#define init open_context
#elif VERSION == 4
static int init(void **context, int *mask, const char *comm_name, uint64_t id, int hosts, int ranks,
                int rank, void (*log)(int, unsigned long, const char *, int, const char *, ...)) {
    note_comm(id, comm_name, hosts, ranks, rank, log);
    return open_context(context, mask);
}
#else
static int init(void **context, uint64_t id, int *mask, const char *comm_name, int hosts, int ranks,
                int rank, void (*log)(int, unsigned long, const char *, int, const char *, ...)
#if VERSION >= 8
                              ,
                uint32_t *config
#endif
) {
#if VERSION >= 8
    config[0] = 1; /* the monotonic clock */
#endif
    note_comm(id, comm_name, hosts, ranks, rank, log);
    return open_context(context, mask);
}
#endif

static int parent_types(int type) {
    switch (type) {
    case SEEN_COLL:
        return VERSION < 5 ? SEEN_GROUP : SEEN_COLL_API;
    case SEEN_P2P:
        return VERSION < 5 ? SEEN_GROUP : SEEN_P2P_API;
    case SEEN_KERNEL:
        REQUIRE(VERSION >= 3);
        return SEEN_COLL | SEEN_P2P;
    case SEEN_PROXY_OP:
        return SEEN_COLL | SEEN_P2P;
    case SEEN_PROXY_STEP:
        return SEEN_PROXY_OP;
    case SEEN_COLL_API:
    case SEEN_P2P_API:
    case SEEN_LAUNCH:
        return SEEN_GROUP_API;
    default:
        REQUIRE(type == SEEN_GROUP || (type == SEEN_GROUP_API && VERSION >= 5));
        return 0;
    }
}

static void read_collective(struct seen_event *event, const struct description *given) {
    REQUIRE(given->coll.channels == 1);
    event->function = function_name(given->coll.function);
    event->data_type = type_name(given->coll.type);
    event->number = given->coll.number;
    event->count = given->coll.count;
    event->input = given->coll.input;
    event->output = given->coll.output;
    event->peer = given->coll.root;
    event->group = VERSION < 5 ? given->parent : given->coll.group;
#if VERSION > 1
    REQUIRE(*given->coll.algorithm);
    REQUIRE(strcmp(given->coll.protocol, "LL") == 0 || strcmp(given->coll.protocol, "SIMPLE") == 0);
#endif
#if VERSION < 4
    seen.comm_id = given->coll.comm_id;
#endif
}

static void read_details(struct seen_event *event, const struct description *given) {
    if (event->type == SEEN_COLL) {
        read_collective(event, given);
    } else if (event->type == SEEN_P2P) {
        event->function = function_name(given->p2p.function);
        event->data_type = type_name(given->p2p.type);
        event->count = given->p2p.count;
        event->input = given->p2p.buffer;
        event->peer = given->p2p.peer;
        event->group = VERSION < 5 ? given->parent : given->p2p.group;
    } else if (event->type == SEEN_PROXY_OP) {
        REQUIRE(given->proxy_op.pid == getpid() && given->proxy_op.channel < 32);
        event->peer = given->proxy_op.peer;
        event->step_count = given->proxy_op.steps;
        event->is_send = given->proxy_op.is_send;
    } else if (event->type == SEEN_PROXY_STEP) {
        REQUIRE(!given->parent->is_stopped && given->step == given->parent->child_count);
    } else if (event->type == SEEN_KERNEL) {
        REQUIRE(given->kernel.channel == 0);
        event->gpu_start = VERSION >= 4 ? given->kernel.timer : 0;
    } else if (event->type == SEEN_GROUP_API) {
        event->is_captured = given->group_api.is_captured;
    }
}

static int start(void *context, void **handle, const struct description *given) {
    REQUIRE(is_open && context == &seen && seen.count < sizeof seen.events / sizeof *seen.events);
    if (result_of("startEvent") != 0) {
        *handle = &is_open; /* which must not come back */
        return result_of("startEvent");
    }
    struct seen_event *event = &seen.events[seen.count++];
    *event = (struct seen_event){.type = (int)given->type, .parent = given->parent};
    const int parents = parent_types(event->type);
    REQUIRE(parents ? given->parent && (given->parent->type & parents) : !given->parent);
    REQUIRE(VERSION < 4 || given->rank == seen.rank);
    read_details(event, given);
    if (given->parent) {
        REQUIRE(given->parent->gpu_end == 0); /* a plugin may have reused it since */
        given->parent->child_count++;
    }
#if VERSION >= 8
    event->time = given->time;
#endif
    *handle = event;
    return 0;
}

static void check_handle(const struct seen_event *event) {
    REQUIRE(is_open && event >= seen.events && event < seen.events + seen.count);
    REQUIRE(!event->is_stopped);
}

static int record(struct seen_event *event, int state, const struct state_arguments *arguments) {
    check_handle(event);
    REQUIRE(VERSION >= 4 || state <= RECV_GPU_WAIT);
    struct seen_event *parent = (struct seen_event *)event->parent;
    event->last_state = state;
    if (state == KERNEL_STOP) {
        REQUIRE(event->type == SEEN_KERNEL && arguments->value >= event->gpu_start);
        event->gpu_end = parent->gpu_end = arguments->value;
        __atomic_fetch_add(&seen.ended_kernels, 1, __ATOMIC_RELEASE);
    } else if (state == SEND_WAIT || state == RECV_FLUSH_WAIT) {
        REQUIRE(event->type == SEEN_PROXY_STEP && parent->is_send == (state == SEND_WAIT));
        parent->bytes += arguments->value;
    }
#if VERSION >= 8
    REQUIRE(arguments->time >= event->time);
    event->time = arguments->time;
#endif
    return result_of("recordEventState");
}

#if VERSION >= 8
static int stop(struct seen_event *event, const struct description *given) {
    REQUIRE(given->time >= event->time && (given->time > 0 || event->type == SEEN_KERNEL));
#else
static int stop(struct seen_event *event) {
#endif
    check_handle(event);
    REQUIRE(event->type != SEEN_PROXY_STEP || event->last_state == SEND_WAIT ||
            event->last_state == RECV_GPU_WAIT);
    event->is_stopped = true;
    return result_of("stopEvent");
}

static int finalize(void *context) {
    REQUIRE(is_open && context == &seen);
    for (size_t i = 0; i < seen.count; i++) {
        REQUIRE(seen.events[i].is_stopped);
    }
    is_open = false;
    seen.finalized++;
    return result_of("finalize");
}

#define SYMBOL_OF(version) ncclProfiler_v##version
#define SYMBOL(version) SYMBOL_OF(version)

EXPORTED const struct {
    const char *name;
    __typeof__(init) *init_function;
    __typeof__(start) *start;
    __typeof__(stop) *stop;
    __typeof__(record) *record;
    __typeof__(finalize) *finalize;
} SYMBOL(VERSION) = {"Strict", init, start, stop, record, finalize};
