/* The rules of plan.h that can be seen without running the plans. */
#include "plan/checker.h"
#include "plan/print.h"

#include <stdlib.h>

struct structure_check {
    const struct plan *plans;
    int rank_count;
    bool saw_partials;
    int list_number; /* counts the lists of sources and of destinations */
    int *last_lists; /* for each peer, the latest list that named its link */
};

static rondo_status check_shared_field(struct location at, const char *name, int own, int first) {
    if (own != first) {
        return fail_at(at, "%s is %d, but on rank 0 it is %d", name, own, first);
    }
    return RONDO_OK;
}

static rondo_status check_header(const struct structure_check *check, int rank) {
    const struct location at = {.rank = rank, .step = WHOLE_PLAN};
    const struct plan *first = &check->plans[0];
    const struct plan *plan = &check->plans[rank];
    const struct plan_shape *shape = &plan->shape;

    if (shape->rank != rank || shape->rank_count != check->rank_count || shape->root < 0 ||
        shape->root >= shape->rank_count) {
        return fail_at(at, "the plan is made for rank %d of %d with root %d", shape->rank,
                       shape->rank_count, shape->root);
    }
    if (!kind_is_transfer(shape->kind) || !kind_is_transfer(first->shape.kind)) {
        RETURN_IF_FAILED(check_shared_field(at, "kind", shape->kind, first->shape.kind));
        RETURN_IF_FAILED(check_shared_field(at, "root", shape->root, first->shape.root));
    }
    RETURN_IF_FAILED(check_shared_field(at, "mapped", plan->mapped, first->mapped));
    RETURN_IF_FAILED(
        check_shared_field(at, "has_partials", plan->has_partials, first->has_partials));
    RETURN_IF_FAILED(check_shared_field(at, "chunk_count", plan->chunk_count, first->chunk_count));
    RETURN_IF_FAILED(
        check_shared_field(at, "message_chunks", plan->message_chunks, first->message_chunks));

    if (plan->chunk_count < 1 || plan->message_chunks < 1 || plan->scratch_chunks < 0) {
        return fail_at(at, "chunk_count, message_chunks or scratch_chunks is too small");
    }
    if (!plan_splits_count(shape->kind) && plan->chunk_count != shape->rank_count) {
        return fail_at(at, "chunk_count is %d, but %s has a chunk for each rank", plan->chunk_count,
                       kind_table[shape->kind].name);
    }
    return RONDO_OK;
}

static rondo_status check_range(struct location at, const char *buffer, int chunk, int chunk_count,
                                int buffer_chunks) {
    if (chunk < 0 || chunk > buffer_chunks - chunk_count) {
        return fail_at(at, "chunks %d to %d are outside the %s, which has %d", chunk,
                       chunk + chunk_count - 1, buffer, buffer_chunks);
    }
    return RONDO_OK;
}

static rondo_status check_link(struct structure_check *check, struct location at,
                               const struct plan_step *step, int peer) {
    const struct plan *plan = &check->plans[at.rank];
    if (peer == at.rank) {
        return fail_at(at, "uses a link to itself");
    }
    if (check->last_lists[peer] == check->list_number) {
        return fail_at(at, "names the link with rank %d twice", peer);
    }
    check->last_lists[peer] = check->list_number;
    if (step->chunk_count > plan->message_chunks) {
        return fail_at(at, "a message has %d chunks, but message_chunks is %d", step->chunk_count,
                       plan->message_chunks);
    }
    return RONDO_OK;
}

static rondo_status check_operand(struct structure_check *check, struct location at,
                                  const struct plan_step *step, const struct plan_operand *operand,
                                  bool is_source) {
    const struct plan *plan = &check->plans[at.rank];
    const enum place place = operand->place;
    const char *name = plan_place_name(place);
    const bool is_peers = place == PLACE_PEER_INPUT || place == PLACE_PEER_OUTPUT;
    const bool is_input = place == PLACE_INPUT || place == PLACE_PEER_INPUT;

    if (is_peers != plan->mapped) {
        return fail_at(at, "a plan %s cannot use the place \"%s\"",
                       plan->mapped ? "that is mapped" : "over links", name);
    }
    if (is_source ? place == PLACE_PEER_OUTPUT : is_input) {
        return fail_at(at, "%s the %s", is_source ? "reads" : "writes", name);
    }
    if ((is_peers || place == PLACE_LINK) &&
        (operand->peer < 0 || operand->peer >= check->rank_count)) {
        return fail_at(at, "there is no rank %d", operand->peer);
    }
    check->saw_partials |= operand->form == FORM_PARTIAL;

    if (place == PLACE_LINK) {
        return check_link(check, at, step, operand->peer);
    }
    if (plan->shape.kind == KIND_BARRIER) {
        return fail_at(at, "a barrier has no %s", name);
    }
    if (place == PLACE_SCRATCH) {
        return check_range(at, name, operand->chunk, step->chunk_count, plan->scratch_chunks);
    }
    const enum form form = is_input ? FORM_INPUT : plan_output_form(plan->shape.kind);
    if (operand->form != form) {
        return fail_at(at, "the %s has the form %s, not %s", name, plan_form_name(form),
                       plan_form_name(operand->form));
    }
    const struct plan *owner = is_peers ? &check->plans[operand->peer] : plan;
    return check_range(at, name, operand->chunk, step->chunk_count,
                       is_input ? plan_input_chunks(owner) : plan_output_chunks(owner));
}

static rondo_status check_operands(struct structure_check *check, struct location at,
                                   const struct plan_step *step, bool are_sources) {
    const struct plan *plan = &check->plans[at.rank];
    const struct plan_operand *operands =
        are_sources ? plan_sources(plan, step) : plan_destinations(plan, step);
    const int count = are_sources ? step->source_count : step->destination_count;

    check->list_number++;
    for (int i = 0; i < count; i++) {
        RETURN_IF_FAILED(check_operand(check, at, step, &operands[i], are_sources));
        if (plan->mapped &&
            (operands[i].peer != operands[0].peer + i || operands[i].chunk != operands[0].chunk)) {
            return fail_at(at, "the %s are not one chunk of consecutive ranks",
                           are_sources ? "sources" : "destinations");
        }
    }
    return RONDO_OK;
}

static rondo_status check_forms(struct location at, const struct plan *plan,
                                const struct plan_step *step) {
    const struct plan_operand *sources = plan_sources(plan, step);
    const struct plan_operand *destinations = plan_destinations(plan, step);
    const enum form form = destinations[0].form;
    for (int i = 1; i < step->destination_count; i++) {
        if (destinations[i].form != form) {
            return fail_at(at, "the destinations differ in form");
        }
    }
    if (step->source_count == 1 && sources[0].form == form) {
        return RONDO_OK;
    }

    if (!kind_table[plan->shape.kind].reduces) {
        return fail_at(at, "reduces, which %s does not", kind_table[plan->shape.kind].name);
    }
    if (form == FORM_INPUT) {
        return fail_at(at, "gives combined elements the form input");
    }
    for (int i = 0; i < step->source_count; i++) {
        if (sources[i].form == FORM_RESULT) {
            return fail_at(at, "source %d is a result, which would be rounded twice", i);
        }
    }
    return RONDO_OK;
}

/* The chunk of the destination's buffer that a chunk of the source is, in place; or -1. */
static int chunk_within(const struct plan *plan, const struct plan_operand *destination,
                        const struct plan_operand *source, int offset) {
    if (source->place == destination->place) {
        return source->chunk + offset;
    }
    if (source->place == PLACE_INPUT && destination->place == PLACE_OUTPUT) {
        return memory_alias_of_input(plan, source->chunk + offset);
    }
    return -1;
}

/* Arithmetic lets a destination overlap a source only exactly, and with elements as wide. */
static rondo_status check_overlap(struct location at, const struct plan *plan,
                                  const struct plan_step *step,
                                  const struct plan_operand *destination) {
    for (int i = 0; i < step->source_count; i++) {
        const struct plan_operand *source = &plan_sources(plan, step)[i];
        const bool same_width =
            (source->form == FORM_PARTIAL) == (destination->form == FORM_PARTIAL);
        for (int offset = 0; offset < step->chunk_count; offset++) {
            const int written =
                chunk_within(plan, destination, source, offset) - destination->chunk;
            if (written >= 0 && written < step->chunk_count && (written != offset || !same_width)) {
                return fail_at(at, "the %s that it writes partly overlaps source %d",
                               plan_place_name(destination->place), i);
            }
        }
    }
    return RONDO_OK;
}

static rondo_status check_step(struct structure_check *check, struct location at) {
    const struct plan *plan = &check->plans[at.rank];
    const struct plan_step *step = &plan->steps[at.step];
    const bool is_barrier = plan->shape.kind == KIND_BARRIER;
    const int least = is_barrier ? 0 : 1;

    if (step->source_count < least || step->destination_count < least) {
        return fail_at(at, "lacks a source or a destination");
    }
    if (step->first_operand < 0 ||
        step->first_operand + step->source_count + step->destination_count > plan->operand_count) {
        return fail_at(at, "its operands are outside the plan");
    }
    if (step->round < (at.step == 0 ? 0 : step[-1].round)) {
        return fail_at(at, "round %d is out of order", step->round);
    }
    if (step->chunk_count < least || ((is_barrier || plan->mapped) && step->chunk_count > least)) {
        return fail_at(at, "cannot have %d chunks", step->chunk_count);
    }
    RETURN_IF_FAILED(check_range(at, "data", step->chunk, step->chunk_count, plan->chunk_count));
    RETURN_IF_FAILED(check_operands(check, at, step, true));
    RETURN_IF_FAILED(check_operands(check, at, step, false));
    if (is_barrier) {
        return RONDO_OK;
    }

    RETURN_IF_FAILED(check_forms(at, plan, step));
    for (int i = 0; i < step->destination_count; i++) {
        const struct plan_operand *destination = &plan_destinations(plan, step)[i];
        if (destination->place == PLACE_OUTPUT || destination->place == PLACE_SCRATCH) {
            RETURN_IF_FAILED(check_overlap(at, plan, step, destination));
        }
    }
    return RONDO_OK;
}

static int most_mapped_steps(const struct plan_shape *shape) {
    if (shape->kind == KIND_ALL_TO_ALL) {
        return shape->rank_count;
    }
    return shape->kind == KIND_BARRIER ? 0 : 1;
}

static rondo_status check_all(struct structure_check *check) {
    for (int rank = 0; rank < check->rank_count; rank++) {
        RETURN_IF_FAILED(check_header(check, rank));
    }
    for (int rank = 0; rank < check->rank_count; rank++) {
        const struct plan *plan = &check->plans[rank];
        for (int step = 0; step < plan->step_count; step++) {
            const struct location at = {.rank = rank, .step = step};
            if (plan->mapped && step >= most_mapped_steps(&plan->shape)) {
                return fail_at(at, "too many steps for a mapped %s",
                               kind_table[plan->shape.kind].name);
            }
            RETURN_IF_FAILED(check_step(check, at));
        }
    }
    if (check->saw_partials != check->plans[0].has_partials) {
        const struct location at = {.rank = 0, .step = WHOLE_PLAN};
        return fail_at(at, "has_partials is %s",
                       check->saw_partials ? "false, but some rank has a partial"
                                           : "true, but no rank has a partial");
    }
    return RONDO_OK;
}

rondo_status check_structure(const struct plan *plans, int rank_count) {
    if (rank_count < 1) {
        return fail(RONDO_ERROR_ARGUMENT, "there are no plans to check");
    }
    struct structure_check check = {.plans = plans, .rank_count = rank_count};
    check.last_lists = calloc((size_t)rank_count, sizeof *check.last_lists);
    if (check.last_lists == NULL) {
        return fail_no_memory("the plan checker");
    }
    const rondo_status status = check_all(&check);
    free(check.last_lists);
    return status;
}
