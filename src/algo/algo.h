/* The algorithms, and the choice among them. */
#pragma once

#include "config/settings.h"
#include "plan/plan.h"

#include <stdint.h>

/* Columns: constant, name. */
#define FOR_EACH_ALGORITHM(X)                                                                      \
    X(ALGO_ONE_SHOT, one_shot)                                                                     \
    X(ALGO_DIRECT, direct)                                                                         \
    X(ALGO_HALVING, halving)                                                                       \
    X(ALGO_TREE, tree)                                                                             \
    X(ALGO_RING, ring)                                                                             \
    X(ALGO_CHAIN, chain)                                                                           \
    X(ALGO_STAR, star)                                                                             \
    X(ALGO_MAPPED, mapped)                                                                         \
    X(ALGO_LEADER, leader)                                                                         \
    X(ALGO_SLICED, sliced)                                                                         \
    X(ALGO_STREAMED, streamed)                                                                     \
    X(ALGO_SUBTREES, subtrees)                                                                     \
    X(ALGO_RELAY, relay)

enum algorithm {
    FOR_EACH_ALGORITHM(FIRST_COLUMN) ALGO_COUNT
};

enum {
    ALGO_ALL = (1 << ALGO_COUNT) - 1 /* as a set */
};

/* Of an operation's larger buffer. Below this, agreeing on the buffers costs more than it saves. */
#define GPU_SMALLEST_OFFER ((size_t)4 << 20)

enum {
    /* Whose data one kernel combines alone. It has a thread for each chunk of each operand. */
    GPU_MOST_RANKS_OF_ONE_KERNEL = 16,
    GPU_MOST_STEP_OPERANDS = 255 /* sources of a step, and likewise destinations */
};

/* What the user's settings allow. It has no padding, so ranks can compare it byte by byte. */
struct algo_policy {
    uint16_t algorithms[COLLECTIVE_COUNT]; /* a bit for each enum algorithm */
    bool inline_payload[COLLECTIVE_COUNT]; /* the cache-line protocol, which NCCL_PROTO calls LL */
    bool never_relays;                     /* not even where nothing allowed can serve a call */
};

/* What it may depend on where kernels run the plans. */
struct algo_device {
    bool streams_wait; /* as where processes take turns, so that each hop is dear */
    bool take_turns;
    bool may_reply;         /* into a message's own slots, since the ranks share one GPU */
    size_t tile_bytes;      /* that one message of a collective holds, over all channels */
    size_t sent_tile_bytes; /* likewise, of a send */
};

/* The links of a cluster of GPUs. Speeds are in bytes a microsecond, each way. */
struct algo_links {
    double nvlink_speed; /* of one GPU */
    double nic_speed;    /* for all ranks on its rail */
    double network_hop;  /* microseconds from one kernel to another, through both proxies */
};

/* What the library assumes, since it measures nothing. */
extern const struct algo_links algo_usual_links;

/* All that the choice may depend on: every rank passes the same values. */
struct algo_request {
    enum kind kind;
    rondo_type type;
    enum op op;
    size_t count;
    int rank_count;
    const struct placement *placement;
    int core_count; /* in the union of the ranks' affinity masks, summed over the machines */
    bool on_device;
    struct algo_device device;
    const struct algo_links *links; /* NULL for the usual ones */
};

struct algo_choice {
    enum algorithm algorithm;
    double microseconds;   /* the cost model's estimate */
    bool overrides_policy; /* nothing that the policy allows can serve this request */
};

const char *algo_name(enum algorithm algorithm);

bool algo_has_plan(enum algorithm algorithm, enum kind kind);

/* Whether its plans have at most two messages on a link for each tile, and no scratch. */
bool algo_is_direct(enum algorithm algorithm);

/* Whether its plans for this shape combine in the contract's order. */
bool algo_keeps_order(enum algorithm algorithm, const struct plan_shape *shape);

/* What a rank's plan for the request is made for. */
struct plan_shape algo_shape(const struct algo_request *request, int rank, int root);

/* The cost model's microseconds, or infinity if the algorithm cannot serve the request. */
double algo_estimate(enum algorithm algorithm, const struct algo_request *request);

/* A malformed RONDO_ALGO is an error. A malformed NCCL_ALGO or NCCL_PROTO gets a warning. */
rondo_status algo_policy_parse(const struct settings *settings, struct algo_policy *policy);

/*
 * Serves every kind, sends and receives too, and never with ALGO_MAPPED. Allocates nothing. The
 * estimate is infinite if no plan can run, as where the streams of too many ranks wait.
 */
struct algo_choice algo_choose(const struct algo_policy *policy,
                               const struct algo_request *request);

/* Whether ALGO_MAPPED takes that one's place on a device, if all the buffers are within reach. */
bool algo_prefers_mapped(const struct algo_policy *policy, const struct algo_request *request);

/* Whether the rank that comes last runs all ranks' mapped plans, since the others have to wait. */
bool algo_one_rank_works(const struct algo_device *device, enum kind kind, int rank_count);

enum {
    ALGO_ADVICE_BYTES = 256
};

/*
 * Whether this is a large float sum that would send clearly less between the same hosts if their
 * ranks were numbered differently. If so, `text` gets a sentence with the factor and the cure.
 */
bool algo_numbering_advice(const struct algo_request *request, char text[ALGO_ADVICE_BYTES]);

/* Free the plan with plan_free. */
rondo_status algo_build(enum algorithm algorithm, const struct plan_shape *shape,
                        struct plan *plan);

/* Builds the plans of all ranks for a collective (`shape->rank` is ignored), and proves them. */
rondo_status algo_check(enum algorithm algorithm, const struct plan_shape *shape);
