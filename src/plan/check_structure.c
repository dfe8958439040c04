/* The rules of plan.h that can be seen without running the plans. */
#include "plan/checker.h"
#include "plan/print.h"

#include <stdlib.h>

struct inspection {
    const struct plan *plans;
    int rank_count;
    bool saw_partials;
    int list_number; /* counts the lists of sources and of destinations */
    int *last_lists; /* for each peer, the latest list that named its link */
};

static rondo_status check_shared_field(struct site site, const char *name, int own, int first) {
    if (own != first) {
        return flaw(site, "%s is %d, but on rank 0 it is %d", name, own, first);
    }
    return RONDO_OK;
}

static rondo_status check_header(const struct inspection *inspection, int rank) {
    const struct site site = {.rank = rank, .step = WHOLE_PLAN};
    const struct plan *first = &inspection->plans[0];
    const struct plan *plan = &inspection->plans[rank];
    const struct plan_shape *shape = &plan->shape;

    if (shape->rank != rank || shape->rank_count != inspection->rank_count || shape->root < 0 ||
        shape->root >= shape->rank_count) {
        return flaw(site, "the plan is made for rank %d of %d with root %d", shape->rank,
                    shape->rank_count, shape->root);
    }
    if (!plan_is_transfer(shape->kind) || !plan_is_transfer(first->shape.kind)) {
        RETURN_IF_FAILED(check_shared_field(site, "kind", shape->kind, first->shape.kind));
        RETURN_IF_FAILED(check_shared_field(site, "root", shape->root, first->shape.root));
    }
    RETURN_IF_FAILED(check_shared_field(site, "mapped", plan->mapped, first->mapped));
    RETURN_IF_FAILED(
        check_shared_field(site, "has_partials", plan->has_partials, first->has_partials));
    RETURN_IF_FAILED(
        check_shared_field(site, "chunk_count", plan->chunk_count, first->chunk_count));
    RETURN_IF_FAILED(
        check_shared_field(site, "message_chunks", plan->message_chunks, first->message_chunks));

    if (plan->chunk_count < 1 || plan->message_chunks < 1 || plan->scratch_chunks < 0) {
        return flaw(site, "chunk_count, message_chunks or scratch_chunks is too small");
    }
    if (!plan_splits_count(shape->kind) && plan->chunk_count != shape->rank_count) {
        return flaw(site, "chunk_count is %d, but %s has a chunk for each rank", plan->chunk_count,
                    kind_table[shape->kind].name);
    }
    return RONDO_OK;
}

static rondo_status check_range(struct site site, const char *buffer, int chunk, int chunk_count,
                                int buffer_chunks) {
    if (chunk < 0 || chunk > buffer_chunks - chunk_count) {
        return flaw(site, "chunks %d to %d are outside the %s, which has %d", chunk,
                    chunk + chunk_count - 1, buffer, buffer_chunks);
    }
    return RONDO_OK;
}

static rondo_status check_link(struct inspection *inspection, struct site site,
                               const struct plan_step *step, int peer) {
    const struct plan *plan = &inspection->plans[site.rank];
    if (peer == site.rank) {
        return flaw(site, "uses a link to itself");
    }
    if (inspection->last_lists[peer] == inspection->list_number) {
        return flaw(site, "names the link with rank %d twice", peer);
    }
    inspection->last_lists[peer] = inspection->list_number;
    if (step->chunk_count > plan->message_chunks) {
        return flaw(site, "a message has %d chunks, but message_chunks is %d", step->chunk_count,
                    plan->message_chunks);
    }
    return RONDO_OK;
}

static rondo_status check_operand(struct inspection *inspection, struct site site,
                                  const struct plan_step *step, const struct plan_operand *operand,
                                  bool is_source) {
    const struct plan *plan = &inspection->plans[site.rank];
    const enum place place = operand->place;
    const char *name = plan_place_name(place);
    const bool is_peers = place == PLACE_PEER_INPUT || place == PLACE_PEER_OUTPUT;
    const bool is_input = place == PLACE_INPUT || place == PLACE_PEER_INPUT;

    if (is_peers != plan->mapped) {
        return flaw(site, "a plan %s cannot use the place \"%s\"",
                    plan->mapped ? "that is mapped" : "over links", name);
    }
    if (is_source ? place == PLACE_PEER_OUTPUT : is_input) {
        return flaw(site, "%s the %s", is_source ? "reads" : "writes", name);
    }
    if ((is_peers || place == PLACE_LINK) &&
        (operand->peer < 0 || operand->peer >= inspection->rank_count)) {
        return flaw(site, "there is no rank %d", operand->peer);
    }
    inspection->saw_partials |= operand->form == FORM_PARTIAL;

    if (place == PLACE_LINK) {
        return check_link(inspection, site, step, operand->peer);
    }
    if (plan->shape.kind == KIND_BARRIER) {
        return flaw(site, "a barrier has no %s", name);
    }
    if (place == PLACE_SCRATCH) {
        return check_range(site, name, operand->chunk, step->chunk_count, plan->scratch_chunks);
    }
    const enum form form = is_input ? FORM_INPUT : plan_output_form(plan->shape.kind);
    if (operand->form != form) {
        return flaw(site, "the %s has the form %s, not %s", name, plan_form_name(form),
                    plan_form_name(operand->form));
    }
    const struct plan *owner = is_peers ? &inspection->plans[operand->peer] : plan;
    return check_range(site, name, operand->chunk, step->chunk_count,
                       is_input ? plan_input_chunks(owner) : plan_output_chunks(owner));
}

static rondo_status check_operands(struct inspection *inspection, struct site site,
                                   const struct plan_step *step, bool are_sources) {
    const struct plan *plan = &inspection->plans[site.rank];
    const struct plan_operand *operands =
        are_sources ? plan_sources(plan, step) : plan_destinations(plan, step);
    const int count = are_sources ? step->source_count : step->destination_count;

    inspection->list_number++;
    for (int i = 0; i < count; i++) {
        RETURN_IF_FAILED(check_operand(inspection, site, step, &operands[i], are_sources));
        if (plan->mapped &&
            (operands[i].peer != operands[0].peer + i || operands[i].chunk != operands[0].chunk)) {
            return flaw(site, "the %s are not one chunk of consecutive ranks",
                        are_sources ? "sources" : "destinations");
        }
    }
    return RONDO_OK;
}

static rondo_status check_forms(struct site site, const struct plan *plan,
                                const struct plan_step *step) {
    const struct plan_operand *sources = plan_sources(plan, step);
    const struct plan_operand *destinations = plan_destinations(plan, step);
    const enum form form = destinations[0].form;
    for (int i = 1; i < step->destination_count; i++) {
        if (destinations[i].form != form) {
            return flaw(site, "the destinations differ in form");
        }
    }
    if (step->source_count == 1 && sources[0].form == form) {
        return RONDO_OK;
    }

    if (!kind_table[plan->shape.kind].reduces) {
        return flaw(site, "reduces, which %s does not", kind_table[plan->shape.kind].name);
    }
    if (form == FORM_INPUT) {
        return flaw(site, "gives combined elements the form input");
    }
    for (int i = 0; i < step->source_count; i++) {
        if (sources[i].form == FORM_RESULT) {
            return flaw(site, "source %d is a result, which would be rounded twice", i);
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
static rondo_status check_overlap(struct site site, const struct plan *plan,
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
                return flaw(site, "the %s that it writes partly overlaps source %d",
                            plan_place_name(destination->place), i);
            }
        }
    }
    return RONDO_OK;
}

static rondo_status check_step(struct inspection *inspection, struct site site) {
    const struct plan *plan = &inspection->plans[site.rank];
    const struct plan_step *step = &plan->steps[site.step];
    const bool is_barrier = plan->shape.kind == KIND_BARRIER;
    const int least = is_barrier ? 0 : 1;

    if (step->source_count < least || step->destination_count < least) {
        return flaw(site, "lacks a source or a destination");
    }
    if (step->first_operand < 0 ||
        step->first_operand + step->source_count + step->destination_count > plan->operand_count) {
        return flaw(site, "its operands are outside the plan");
    }
    if (step->round < (site.step == 0 ? 0 : step[-1].round)) {
        return flaw(site, "round %d is out of order", step->round);
    }
    if (step->chunk_count < least || ((is_barrier || plan->mapped) && step->chunk_count > least)) {
        return flaw(site, "cannot have %d chunks", step->chunk_count);
    }
    RETURN_IF_FAILED(check_range(site, "data", step->chunk, step->chunk_count, plan->chunk_count));
    RETURN_IF_FAILED(check_operands(inspection, site, step, true));
    RETURN_IF_FAILED(check_operands(inspection, site, step, false));
    if (is_barrier) {
        return RONDO_OK;
    }

    RETURN_IF_FAILED(check_forms(site, plan, step));
    for (int i = 0; i < step->destination_count; i++) {
        const struct plan_operand *destination = &plan_destinations(plan, step)[i];
        if (destination->place == PLACE_OUTPUT || destination->place == PLACE_SCRATCH) {
            RETURN_IF_FAILED(check_overlap(site, plan, step, destination));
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

static rondo_status inspect(struct inspection *inspection) {
    for (int rank = 0; rank < inspection->rank_count; rank++) {
        RETURN_IF_FAILED(check_header(inspection, rank));
    }
    for (int rank = 0; rank < inspection->rank_count; rank++) {
        const struct plan *plan = &inspection->plans[rank];
        for (int step = 0; step < plan->step_count; step++) {
            const struct site site = {.rank = rank, .step = step};
            if (plan->mapped && step >= most_mapped_steps(&plan->shape)) {
                return flaw(site, "too many steps for a mapped %s",
                            kind_table[plan->shape.kind].name);
            }
            RETURN_IF_FAILED(check_step(inspection, site));
        }
    }
    if (inspection->saw_partials != inspection->plans[0].has_partials) {
        const struct site site = {.rank = 0, .step = WHOLE_PLAN};
        return flaw(site, "has_partials is %s",
                    inspection->saw_partials ? "false, but some rank has a partial"
                                             : "true, but no rank has a partial");
    }
    return RONDO_OK;
}

rondo_status check_structure(const struct plan *plans, int rank_count) {
    if (rank_count < 1) {
        return fail(RONDO_ERROR_ARGUMENT, "there are no plans to check");
    }
    struct inspection inspection = {.plans = plans, .rank_count = rank_count};
    inspection.last_lists = calloc((size_t)rank_count, sizeof *inspection.last_lists);
    if (inspection.last_lists == NULL) {
        return fail_no_memory("the plan checker");
    }
    const rondo_status status = inspect(&inspection);
    free(inspection.last_lists);
    return status;
}
