/* The plans that a rank has built, and which of them it chose for its latest calls. */
#pragma once

#include "algo/algo.h"
#include "exec/host/executor.h"
#include "util/hash_table.h"

enum {
    PLAN_CACHE_BITS = 6
};

struct cached_plan {
    uint64_t count;
    uint32_t shape;                /* as a signature's, but with the peer of a send or a receive */
    struct host_schedule schedule; /* for kernels only its plan is set; NULL in an empty entry */
};

struct plan_cache {
    /* What the choice of an algorithm depends on, besides the call. */
    const struct algo_policy *policy;
    const struct placement *placement;
    int rank;
    int rank_count;
    int core_count;             /* of all the machines */
    struct host_executor *host; /* NULL where kernels run the plans */
    struct algo_device device;

    bool advised_numbering;
    struct hash_table plans; /* they last as long as the communicator */
    struct cached_plan latest[1 << PLAN_CACHE_BITS];
};

/* For plan_cache_find. */
rondo_status plan_cache_choose(struct plan_cache *cache, const struct operation *operation,
                               struct host_schedule *schedule);

/* The schedule lasts until the next look-up. */
static inline rondo_status plan_cache_find(struct plan_cache *cache,
                                           const struct operation *operation,
                                           const struct host_schedule **schedule) {
    const uint32_t shape =
        signature_shape(operation->kind, operation->type, operation->op, operation->root);
    const uint64_t golden_ratio = UINT64_C(0x9e3779b97f4a7c15);
    const uint64_t hash = (operation->count ^ (uint64_t)shape << 32) * golden_ratio;
    struct cached_plan *cached = &cache->latest[hash >> (64 - PLAN_CACHE_BITS)];
    if (UNLIKELY(!cached->schedule.plan || cached->count != operation->count ||
                 cached->shape != shape)) {
        struct cached_plan made = {.count = operation->count, .shape = shape};
        RETURN_IF_FAILED(plan_cache_choose(cache, operation, &made.schedule));
        *cached = made;
    }
    *schedule = &cached->schedule;
    return RONDO_OK;
}

/* For a device: the plan that runs if all ranks offer their buffers, or NULL if they never do. */
rondo_status plan_cache_find_mapped(struct plan_cache *cache, const struct operation *operation,
                                    const struct plan **plan);

/* The cost model's estimate, in microseconds. */
double plan_cache_estimate(const struct plan_cache *cache, const struct operation *operation);

void plan_cache_free(struct plan_cache *cache);
