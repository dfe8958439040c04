#include "algo/algorithm.h"
#include "util/status.h"

#include <math.h>
#include <stdlib.h>

#define ALGORITHM_ROW(constant, name) [constant] = &algo_##name,
const struct algorithm_info *const algorithm_table[ALGO_COUNT] = {
    FOR_EACH_ALGORITHM(ALGORITHM_ROW)};

const char *algo_name(enum algorithm algorithm) {
#define ALGORITHM_NAME(constant, name) [constant] = #name,
    static const char *const names[ALGO_COUNT] = {FOR_EACH_ALGORITHM(ALGORITHM_NAME)};
    return names[algorithm];
}

bool algo_has_plan(enum algorithm algorithm, enum kind kind) {
    return algorithm_table[algorithm]->build[kind] != NULL;
}

bool algo_is_direct(enum algorithm algorithm) {
    return algorithm_table[algorithm]->is_direct;
}

bool algo_keeps_order(enum algorithm algorithm, const struct plan_shape *shape) {
    const struct algorithm_info *info = algorithm_table[algorithm];
    return !info->reorders && !(info->needs_hosts && shape->any_order);
}

struct plan_shape algo_shape(const struct algo_request *request, int rank, int root) {
    const struct algo_call call = cost_call(request);
    struct plan_shape shape = call_shape(&call);
    shape.rank = rank;
    shape.root = root;
    shape.any_order &= shape.placement != NULL; /* so that one host needs one plan for all types */
    return shape;
}

/* A lone rank has nobody to exchange with, so all algorithms over links come to the same. */
static const struct algorithm_info *info_for(enum algorithm algorithm, int rank_count) {
    const struct algorithm_info *info = algorithm_table[algorithm];
    return rank_count == 1 && !info->is_mapped ? &algo_one_shot : info;
}

/* A small call may use any plan. An all-to-all must at least reach every host. */
static int most_connections(const struct algo_call *call) {
    if (call->kind == KIND_ALL_TO_ALL) {
        return max_int(127, call->placement->host_count);
    }
    return max_int(15, 2 * doublings(call->rank_count));
}

/* Where streams wait, every rank's plan must have as many waits, and few of them. */
static bool suits_pieces(enum algorithm algorithm, enum kind kind) {
    return algo_is_direct(algorithm) && (algorithm != ALGO_DIRECT || kind == KIND_ALL_REDUCE);
}

/* PreMulSum's inputs would be too wide. */
static bool suits_star(const struct algo_request *request) {
    return request->device.streams_wait && request->device.may_reply &&
           request->rank_count <= GPU_MOST_RANKS_OF_ONE_KERNEL && request->op != OP_PREMUL_SUM;
}

bool algo_one_rank_works(const struct algo_device *device, enum kind kind, int rank_count) {
    return device->streams_wait && device->take_turns && device->may_reply &&
           !kind_is_transfer(kind) && rank_count <= GPU_MOST_RANKS_OF_ONE_KERNEL;
}

struct estimate {
    double microseconds;
    bool is_dense; /* it needs more than most_connections */
};

static struct estimate estimate(enum algorithm algorithm, const struct algo_request *request) {
    const struct estimate never = {.microseconds = INFINITY};
    const struct algorithm_info *info = info_for(algorithm, request->rank_count);
    const struct algo_call call = cost_call(request);
    if (!algo_has_plan(algorithm, request->kind) || (info->is_mapped && !request->on_device) ||
        (request->device.streams_wait && !suits_pieces(algorithm, request->kind)) ||
        (algorithm == ALGO_STAR && !suits_star(request)) || (info->reorders && !call.any_order) ||
        (algorithm_table[algorithm]->needs_hosts && !call.placement)) {
        return never;
    }
    struct algo_load load = info->load(&call);
    if (load.message_chunks > MOST_MESSAGE_CHUNKS ||
        (request->on_device && load.step_operands > GPU_MOST_STEP_OPERANDS)) {
        return never;
    }
    if (info->is_mapped &&
        algo_one_rank_works(&request->device, request->kind, request->rank_count)) {
        load.hops = 1;
    }
    if (call.placement && info->network_load) {
        load.network = info->network_load(&call, &load);
    }
    return (struct estimate){.microseconds = cost_microseconds(request, &load),
                             .is_dense =
                                 call.placement && load.network.links > most_connections(&call)};
}

double algo_estimate(enum algorithm algorithm, const struct algo_request *request) {
    return estimate(algorithm, request).microseconds;
}

/*
 * Every connection holds memory and a socket for good, so a dense plan is a last resort. Of equals
 * the earlier row wins, and a difference that rounding could explain is none.
 */
static struct algo_choice fastest(unsigned allowed, const struct algo_request *request) {
    const double margin = 0.999;
    struct algo_choice sparse = {.microseconds = INFINITY};
    struct algo_choice dense = sparse;
    for (int algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
        if ((allowed & (1U << algorithm)) == 0 || algorithm_table[algorithm]->is_mapped) {
            continue;
        }
        const struct estimate own = estimate(algorithm, request);
        struct algo_choice *best = own.is_dense ? &dense : &sparse;
        if (own.microseconds < best->microseconds * margin) {
            *best = (struct algo_choice){.algorithm = algorithm, .microseconds = own.microseconds};
        }
    }
    return isinf(sparse.microseconds) ? dense : sparse;
}

struct algo_choice algo_choose(const struct algo_policy *policy,
                               const struct algo_request *request) {
    if (kind_is_transfer(request->kind)) {
        return fastest(ALGO_ALL, request);
    }
    const unsigned usable = policy->never_relays ? ALGO_ALL & ~(1U << ALGO_RELAY) : ALGO_ALL;
    struct algo_choice choice = fastest(policy->algorithms[request->kind] & usable, request);
    if (isinf(choice.microseconds)) {
        choice = fastest(usable, request);
        choice.overrides_policy = !algo_prefers_mapped(policy, request);
    }
    return choice;
}

/* A peer would lack this rank's scalar for PreMulSum. */
bool algo_prefers_mapped(const struct algo_policy *policy, const struct algo_request *request) {
    if (!request->on_device || request->rank_count == 1 || request->op == OP_PREMUL_SUM ||
        !algo_has_plan(ALGO_MAPPED, request->kind)) {
        return false;
    }
    const unsigned allowed =
        kind_is_transfer(request->kind) ? ALGO_ALL : policy->algorithms[request->kind];
    const size_t chunks = plan_splits_count(request->kind) ? 1 : (size_t)request->rank_count;
    const size_t bytes = request->count * type_table[request->type].bytes * chunks;
    if (allowed == 1U << ALGO_MAPPED) {
        return true;
    }
    return (allowed & 1U << ALGO_MAPPED) && bytes >= GPU_SMALLEST_OFFER &&
           (!request->device.streams_wait ||
            algo_estimate(ALGO_MAPPED, request) < fastest(allowed, request).microseconds);
}

rondo_status algo_build(enum algorithm algorithm, const struct plan_shape *shape,
                        struct plan *plan) {
    if (!algo_has_plan(algorithm, shape->kind)) {
        return fail(RONDO_ERROR_ARGUMENT, "the %s algorithm has no plan for %s",
                    algo_name(algorithm), kind_table[shape->kind].name);
    }
    if (algorithm_table[algorithm]->needs_hosts && !placement_spans_hosts(shape->placement)) {
        return fail(RONDO_ERROR_ARGUMENT, "the %s algorithm needs ranks on several hosts",
                    algo_name(algorithm));
    }
    const struct algorithm_info *info = info_for(algorithm, shape->rank_count);
    struct plan_builder builder = plan_start(shape);
    if (info->is_mapped) {
        plan_declare_mapped(&builder);
    }
    info->build[shape->kind](&builder, shape);
    RETURN_IF_FAILED(plan_finish(&builder, plan));
    plan->algorithm = algorithm;
    return RONDO_OK;
}

rondo_status algo_check(enum algorithm algorithm, const struct plan_shape *shape) {
    struct plan *plans = calloc((size_t)shape->rank_count, sizeof *plans);
    if (plans == NULL) {
        return fail_no_memory("the plans of all ranks");
    }
    rondo_status status = RONDO_OK;
    struct plan_shape own = *shape;
    for (own.rank = 0; own.rank < shape->rank_count && status == RONDO_OK; own.rank++) {
        status = algo_build(algorithm, &own, &plans[own.rank]);
    }
    if (status == RONDO_OK) {
        status =
            plan_check(plans, shape->rank_count,
                       algo_keeps_order(algorithm, shape) ? PLAN_ORDER_CONTRACT : PLAN_ORDER_ANY);
    }
    for (int rank = 0; rank < shape->rank_count; rank++) {
        plan_free(&plans[rank]);
    }
    free(plans);
    return status;
}
