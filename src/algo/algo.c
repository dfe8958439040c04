#include "algo/algorithm.h"
#include "base/status.h"
#include "plan/check.h"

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

bool algo_reorders(enum algorithm algorithm) {
    return algorithm_table[algorithm]->reorders;
}

static bool order_matters(const struct algo_request *request) {
    return kind_table[request->kind].reduces && type_table[request->type].is_float &&
           request->op != OP_MIN && request->op != OP_MAX;
}

/* A lone rank has nobody to exchange with, so all algorithms over links come to the same. */
static const struct algorithm_info *info_for(enum algorithm algorithm, int rank_count) {
    const struct algorithm_info *info = algorithm_table[algorithm];
    return rank_count == 1 && !info->on_device ? &algo_one_shot : info;
}

double algo_estimate(enum algorithm algorithm, const struct algo_request *request) {
    const struct algorithm_info *info = info_for(algorithm, request->rank_count);
    if (!algo_has_plan(algorithm, request->kind) || info->on_device != request->on_device ||
        (info->reorders && order_matters(request))) {
        return INFINITY;
    }
    const struct algo_job job = cost_job(request);
    const struct algo_load load = info->load(&job);
    return cost_fits_slot(&load) ? cost_microseconds(request, &load) : INFINITY;
}

/* Of equals the earlier row wins, and a difference that rounding could explain is none. */
static struct algo_choice fastest(unsigned allowed, const struct algo_request *request) {
    const double margin = 0.999;
    struct algo_choice best = {.microseconds = INFINITY};
    for (int algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
        if ((allowed & (1U << algorithm)) == 0) {
            continue;
        }
        const double microseconds = algo_estimate(algorithm, request);
        if (microseconds < best.microseconds * margin) {
            best = (struct algo_choice){.algorithm = algorithm, .microseconds = microseconds};
        }
    }
    return best;
}

struct algo_choice algo_choose(const struct algo_policy *policy,
                               const struct algo_request *request) {
    if (plan_is_transfer(request->kind)) {
        return fastest(ALGO_ALL, request);
    }
    struct algo_choice choice = fastest(policy->algorithms[request->kind], request);
    if (isinf(choice.microseconds)) {
        choice = fastest(ALGO_ALL, request);
        choice.overrides_policy = true;
    }
    return choice;
}

rondo_status algo_build(enum algorithm algorithm, const struct plan_shape *shape,
                        struct plan *plan) {
    if (!algo_has_plan(algorithm, shape->kind)) {
        return fail(RONDO_ERROR_ARGUMENT, "the %s algorithm has no plan for %s",
                    algo_name(algorithm), kind_table[shape->kind].name);
    }
    const struct algorithm_info *info = info_for(algorithm, shape->rank_count);
    struct plan_builder builder = plan_start(shape);
    if (info->on_device) {
        plan_declare_mapped(&builder);
    }
    info->build[shape->kind](&builder, shape);
    return plan_finish(&builder, plan);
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
        status = plan_check(plans, shape->rank_count,
                            algo_reorders(algorithm) ? PLAN_ORDER_ANY : PLAN_ORDER_CONTRACT);
    }
    for (int rank = 0; rank < shape->rank_count; rank++) {
        plan_free(&plans[rank]);
    }
    free(plans);
    return status;
}
