/* How a communicator runs each call: the plans that it has built, and its latest choices. */
#ifndef RONDO_COMM_RECIPES_H
#define RONDO_COMM_RECIPES_H

#include "algo/algo.h"
#include "exec/host/executor.h"

enum {
    RECIPE_BITS = 6,
    PLAN_BUCKETS = 64
};

struct recipe {
    uint64_t count;
    uint32_t shape;                /* as a signature's, but with the peer of a send or a receive */
    struct host_schedule schedule; /* on a device only its plan is set; NULL in an empty entry */
};

struct kept_plan;

struct recipes {
    struct recipe latest[1 << RECIPE_BITS];
    struct kept_plan *plans[PLAN_BUCKETS]; /* they last as long as the communicator */
};

rondo_status recipe_make(rondo_comm *comm, const struct operation *operation,
                         struct recipe *recipe);

/* The schedule lasts until the next look-up. */
static inline rondo_status recipes_find(struct recipes *recipes, rondo_comm *comm,
                                        const struct operation *operation,
                                        const struct host_schedule **schedule) {
    const uint32_t shape =
        signature_shape(operation->kind, operation->type, operation->op, operation->root);
    const uint64_t golden_ratio = UINT64_C(0x9e3779b97f4a7c15);
    const uint64_t hash = (operation->count ^ (uint64_t)shape << 32) * golden_ratio;
    struct recipe *recipe = &recipes->latest[hash >> (64 - RECIPE_BITS)];
    if (UNLIKELY(!recipe->schedule.plan || recipe->count != operation->count ||
                 recipe->shape != shape)) {
        struct recipe made = {.count = operation->count, .shape = shape};
        RETURN_IF_FAILED(recipe_make(comm, operation, &made));
        *recipe = made;
    }
    *schedule = &recipe->schedule;
    return RONDO_OK;
}

/* The cost model's estimate, in microseconds. */
double recipe_estimate(const rondo_comm *comm, const struct operation *operation);

void recipes_free(struct recipes *recipes);

#endif
