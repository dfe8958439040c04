#include "comm/recipes.h"

#include "comm/comm.h"
#include "util/log.h"

#include <stdlib.h>

struct kept_plan {
    enum algorithm algorithm;
    struct plan plan;
    struct kept_plan *next;
};

static struct algo_request request_for(const rondo_comm *comm, const struct operation *operation) {
    return (struct algo_request){.kind = operation->kind,
                                 .type = operation->type,
                                 .op = operation->op,
                                 .count = operation->count,
                                 .rank_count = comm->rank_count,
                                 .placement = comm->cluster.placement,
                                 .core_count = comm->core_count,
                                 .on_device = comm_runs_on_gpu(comm)};
}

static struct algo_choice choose(const rondo_comm *comm, const struct operation *operation) {
    const struct algo_request request = request_for(comm, operation);
    return algo_choose(&comm->options.policy, &request);
}

double recipe_estimate(const rondo_comm *comm, const struct operation *operation) {
    return choose(comm, operation).microseconds;
}

static rondo_status find_plan(rondo_comm *comm, enum algorithm algorithm,
                              const struct operation *operation, const struct plan **plan) {
    const struct algo_request request = request_for(comm, operation);
    const struct plan_shape shape = algo_shape(&request, comm->rank, operation->root);
    struct kept_plan **bucket = &comm->recipes.plans[(shape.kind + shape.root) % PLAN_BUCKETS];
    for (struct kept_plan *kept = *bucket; kept; kept = kept->next) {
        if (kept->algorithm == algorithm && kept->plan.shape.kind == shape.kind &&
            kept->plan.shape.root == shape.root && kept->plan.shape.any_order == shape.any_order) {
            *plan = &kept->plan;
            return RONDO_OK;
        }
    }
    struct kept_plan *kept = malloc(sizeof *kept);
    if (!kept) {
        return fail_no_memory("a plan");
    }
    const rondo_status status = algo_build(algorithm, &shape, &kept->plan);
    if (status != RONDO_OK) {
        free(kept);
        return status;
    }
    kept->algorithm = algorithm;
    kept->next = *bucket;
    *bucket = kept;
    *plan = &kept->plan;
    return RONDO_OK;
}

static void log_choice(const rondo_comm *comm, const struct operation *operation,
                       const struct algo_choice *choice) {
    const char *kind = kind_table[operation->kind].name;
    const char *type = type_table[operation->type].name;
    if (choice->overrides_policy && comm->rank == 0) {
        /* On a GPU, or where data is only moved, the user has asked for nothing that would differ.
         */
        const bool for_the_contract = !comm_runs_on_gpu(comm) && operation->op != OP_COPY;
        log_once(for_the_contract ? LOG_WARN : LOG_INFO,
                 "no algorithm that RONDO_ALGO or NCCL_ALGO allows can serve %s of %s here%s, so "
                 "it falls back to another",
                 kind, type, for_the_contract ? " under the bit contract" : "");
    }
    log_trace("rank %d: %s of %zu %s uses %s", comm->rank, kind, operation->count, type,
              algo_name(choice->algorithm));
}

rondo_status recipe_make(rondo_comm *comm, const struct operation *operation,
                         struct recipe *recipe) {
    const struct algo_choice choice = choose(comm, operation);
    log_choice(comm, operation, &choice);
    const struct plan *plan;
    RETURN_IF_FAILED(find_plan(comm, choice.algorithm, operation, &plan));
    if (comm_runs_on_gpu(comm)) {
        recipe->schedule.plan = plan;
        return RONDO_OK;
    }
    const bool inline_payload =
        operation_is_transfer(operation) || comm->options.policy.inline_payload[operation->kind];
    return host_schedule_make(&comm->host, plan, operation, inline_payload, &recipe->schedule);
}

void recipes_free(struct recipes *recipes) {
    for (size_t i = 0; i < PLAN_BUCKETS; i++) {
        while (recipes->plans[i]) {
            struct kept_plan *kept = recipes->plans[i];
            recipes->plans[i] = kept->next;
            plan_free(&kept->plan);
            free(kept);
        }
    }
}
