#include "exec/plan_cache.h"

#include "util/log.h"

#include <math.h>

static struct algo_request request_for(const struct plan_cache *cache,
                                       const struct operation *operation) {
    return (struct algo_request){.kind = operation->kind,
                                 .type = operation->type,
                                 .op = operation->op,
                                 .count = operation->count,
                                 .rank_count = cache->rank_count,
                                 .placement = cache->placement,
                                 .core_count = cache->core_count,
                                 .on_device = !cache->host,
                                 .device = cache->device};
}

double plan_cache_estimate(const struct plan_cache *cache, const struct operation *operation) {
    const struct algo_request request = request_for(cache, operation);
    return algo_choose(cache->policy, &request).microseconds;
}

static rondo_status find_or_build(struct plan_cache *cache, enum algorithm algorithm,
                                  const struct plan_shape *shape, struct plan **plan) {
    const uint64_t key = (uint64_t)shape->root << 32 | (uint64_t)algorithm << 16 |
                         (uint64_t)shape->partial_width << 8 | (uint64_t)shape->kind << 1 |
                         shape->any_order;
    *plan = hash_table_find(&cache->plans, key, NULL, NULL);
    if (*plan) {
        return RONDO_OK;
    }
    *plan = malloc(sizeof **plan);
    rondo_status status = *plan ? algo_build(algorithm, shape, *plan) : fail_no_memory("a plan");
    if (status == RONDO_OK && !hash_table_add(&cache->plans, key, *plan)) {
        plan_free(*plan);
        status = fail_no_memory("a plan");
    }
    if (status != RONDO_OK) {
        free(*plan);
    }
    return status;
}

static void log_choice(const struct plan_cache *cache, const struct operation *operation,
                       const struct algo_choice *choice) {
    const char *kind = kind_table[operation->kind].name;
    const char *type = type_table[operation->type].name;
    if (choice->overrides_policy && cache->rank == 0) {
        /* On a GPU, or where data is only moved, the user asked for nothing that would differ. */
        const bool for_the_contract = cache->host && operation->op != OP_COPY;
        log_once(for_the_contract ? LOG_WARN : LOG_INFO,
                 "no algorithm that RONDO_ALGO or NCCL_ALGO allows can serve %s of %s here%s, so "
                 "it falls back to another",
                 kind, type, for_the_contract ? " under the bit contract" : "");
    }
    log_trace("rank %d: %s of %zu %s uses %s", cache->rank, kind, operation->count, type,
              algo_name(choice->algorithm));
}

static void advise_numbering(struct plan_cache *cache, const struct algo_request *request) {
    char advice[ALGO_ADVICE_BYTES];
    if (cache->rank == 0 && !cache->advised_numbering && algo_numbering_advice(request, advice)) {
        cache->advised_numbering = true;
        log_once(LOG_WARN, "%s", advice);
    }
}

rondo_status plan_cache_choose(struct plan_cache *cache, const struct operation *operation,
                               struct host_schedule *schedule) {
    const struct algo_request request = request_for(cache, operation);
    const struct algo_choice choice = algo_choose(cache->policy, &request);
    if (isinf(choice.microseconds)) {
        return fail(RONDO_ERROR_USAGE, "no plan for %s among %d ranks on GPUs can run %s",
                    kind_table[operation->kind].name, cache->rank_count,
                    cache->device.streams_wait
                        ? "where streams wait, as without MPS on a shared GPU"
                        : "with so many of them on a host");
    }
    log_choice(cache, operation, &choice);
    advise_numbering(cache, &request);
    const struct plan_shape shape = algo_shape(&request, cache->rank, operation->root);
    struct plan *plan;
    RETURN_IF_FAILED(find_or_build(cache, choice.algorithm, &shape, &plan));
    if (!cache->host) {
        schedule->plan = plan;
        return RONDO_OK;
    }
    const bool inline_payload =
        kind_is_transfer(operation->kind) || cache->policy->inline_payload[operation->kind];
    return host_schedule_make(cache->host, plan, operation, inline_payload, schedule);
}

rondo_status plan_cache_find_mapped(struct plan_cache *cache, const struct operation *operation,
                                    const struct plan **plan) {
    const struct algo_request request = request_for(cache, operation);
    struct plan *found = NULL;
    if (algo_prefers_mapped(cache->policy, &request)) {
        const struct plan_shape shape = algo_shape(&request, cache->rank, operation->root);
        RETURN_IF_FAILED(find_or_build(cache, ALGO_MAPPED, &shape, &found));
    }
    *plan = found;
    return RONDO_OK;
}

void plan_cache_free(struct plan_cache *cache) {
    size_t cursor = 0;
    for (struct plan *plan; (plan = hash_table_next(&cache->plans, &cursor));) {
        plan_free(plan);
        free(plan);
    }
    hash_table_free(&cache->plans);
}
