/* A plan's properties, and the builder that writes one down. */

#include "plan/builder.h"
#include "util/status.h"
#include "util/util.h"

#include <stdlib.h>

void plan_free(struct plan *plan) {
    free(plan->steps);
    free(plan->operands);
    *plan = (struct plan){0};
}

enum form plan_output_form(enum kind kind) {
    return kind_table[kind].reduces ? FORM_RESULT : FORM_INPUT;
}

bool plan_splits_count(enum kind kind) {
    return kind_table[kind].input != EXTENT_COUNT_PER_RANK &&
           kind_table[kind].output != EXTENT_COUNT_PER_RANK;
}

static int buffer_chunks(const struct plan *plan, enum extent extent, enum rooted only_on_root) {
    const struct plan_shape *shape = &plan->shape;
    const bool absent =
        kind_table[shape->kind].rooted == only_on_root && shape->rank != shape->root;
    if (extent == EXTENT_NONE || absent) {
        return 0;
    }
    return extent == EXTENT_COUNT_PER_RANK || plan_splits_count(shape->kind) ? plan->chunk_count
                                                                             : 1;
}

int plan_input_chunks(const struct plan *plan) {
    return buffer_chunks(plan, kind_table[plan->shape.kind].input, ROOTED_INPUT);
}

int plan_output_chunks(const struct plan *plan) {
    return buffer_chunks(plan, kind_table[plan->shape.kind].output, ROOTED_OUTPUT);
}

/* ---- The builder ---- */

struct plan_builder plan_start(const struct plan_shape *shape) {
    return (struct plan_builder){.plan = {.shape = *shape, .chunk_count = 1, .message_chunks = 1}};
}

void plan_declare_chunks(struct plan_builder *builder, int chunk_count, int message_chunks) {
    builder->plan.chunk_count = chunk_count;
    builder->plan.message_chunks = message_chunks;
}

void plan_declare_partials(struct plan_builder *builder, bool has_partials) {
    builder->plan.has_partials = has_partials;
}

void plan_declare_mapped(struct plan_builder *builder) {
    builder->plan.mapped = true;
}

int plan_reserve_scratch(struct plan_builder *builder, int chunk_count) {
    const int first = builder->plan.scratch_chunks;
    builder->plan.scratch_chunks += chunk_count;
    return first;
}

int *plan_new_table(struct plan_builder *builder, int length) {
    int *table = calloc((size_t)length, sizeof *table);
    builder->out_of_memory |= table == NULL;
    return table;
}

void plan_add_step(struct plan_builder *builder, int chunk, int chunk_count, enum form form) {
    struct plan *plan = &builder->plan;
    builder->out_of_memory |= !MAKE_ROOM(plan->steps, builder->step_capacity, plan->step_count + 1);
    if (builder->out_of_memory) {
        return;
    }
    plan->steps[plan->step_count++] = (struct plan_step){
        .chunk = chunk, .chunk_count = chunk_count, .first_operand = plan->operand_count};
    builder->destination_form = form;
}

/* Returns the step that took the operand, or NULL when memory has run out. */
static struct plan_step *add_operand(struct plan_builder *builder, struct plan_operand operand) {
    struct plan *plan = &builder->plan;
    builder->out_of_memory |=
        !MAKE_ROOM(plan->operands, builder->operand_capacity, plan->operand_count + 1);
    if (builder->out_of_memory) {
        return NULL;
    }
    plan->operands[plan->operand_count++] = operand;

    struct plan_step *step = &plan->steps[plan->step_count - 1];
    const int end = operand.chunk + step->chunk_count;
    if (operand.place == PLACE_SCRATCH && end > plan->scratch_chunks) {
        plan->scratch_chunks = end;
    }
    return step;
}

void plan_from(struct plan_builder *builder, enum place place, enum form form, int peer,
               int chunk) {
    struct plan_step *step = add_operand(builder, (struct plan_operand){place, form, peer, chunk});
    if (step != NULL) {
        step->source_count++;
    }
}

void plan_to(struct plan_builder *builder, enum place place, int peer, int chunk) {
    const struct plan_operand operand = {place, builder->destination_form, peer, chunk};
    struct plan_step *step = add_operand(builder, operand);
    if (step != NULL) {
        step->destination_count++;
    }
}

void plan_from_input(struct plan_builder *builder, int chunk) {
    plan_from(builder, PLACE_INPUT, FORM_INPUT, 0, chunk);
}

void plan_from_scratch(struct plan_builder *builder, int chunk, enum form form) {
    plan_from(builder, PLACE_SCRATCH, form, 0, chunk);
}

void plan_from_link(struct plan_builder *builder, int peer, enum form form) {
    plan_from(builder, PLACE_LINK, form, peer, 0);
}

void plan_to_output(struct plan_builder *builder, int chunk) {
    plan_to(builder, PLACE_OUTPUT, 0, chunk);
}

void plan_to_scratch(struct plan_builder *builder, int chunk) {
    plan_to(builder, PLACE_SCRATCH, 0, chunk);
}

void plan_to_link(struct plan_builder *builder, int peer) {
    plan_to(builder, PLACE_LINK, peer, 0);
}

/* A bit for each enum place. */
static unsigned places_of(const struct plan_operand *operands, int count) {
    unsigned places = 0;
    for (int i = 0; i < count; i++) {
        places |= 1U << operands[i].place;
    }
    return places;
}

/*
 * A step opens a round if it reads a place that the round has written (what comes from a link may
 * answer what went to any link), or if it writes scratch that the round may have used.
 */
static void number_rounds(struct plan *plan) {
    unsigned round_reads = 0;
    unsigned round_writes = 0;
    int round = 0;
    for (int i = 0; i < plan->step_count; i++) {
        struct plan_step *step = &plan->steps[i];
        const unsigned reads = places_of(plan_sources(plan, step), step->source_count);
        const unsigned writes = places_of(plan_destinations(plan, step), step->destination_count);
        const bool reuses_scratch = (writes & (round_reads | round_writes)) & (1U << PLACE_SCRATCH);
        if ((reads & round_writes) != 0 || reuses_scratch) {
            round++;
            round_reads = 0;
            round_writes = 0;
        }
        round_reads |= reads;
        round_writes |= writes;
        step->round = round;
    }
}

rondo_status plan_finish(struct plan_builder *builder, struct plan *plan) {
    if (builder->out_of_memory) {
        plan_free(&builder->plan);
        return fail_no_memory("a plan");
    }
    number_rounds(&builder->plan);
    *plan = builder->plan;
    return RONDO_OK;
}
