/*
 * Writes a plan down. Declare the layout, then for each step call plan_add_step, name its sources
 * with plan_from_*, and name its destinations with plan_to_*. Rounds and the size of the scratch
 * follow from the steps. Running out of memory is reported once, by plan_finish.
 */
#pragma once

#include "plan/plan.h"

struct plan_builder {
    struct plan plan;
    size_t step_capacity;
    size_t operand_capacity;
    enum form destination_form; /* of the latest step */
    bool out_of_memory;
};

/* The plan starts as one chunk, over links, with no partial results. */
struct plan_builder plan_start(const struct plan_shape *shape);

/* Every rank must declare the same. See struct plan. */
void plan_declare_chunks(struct plan_builder *builder, int chunk_count, int message_chunks);
void plan_declare_partials(struct plan_builder *builder, bool has_partials);
void plan_declare_mapped(struct plan_builder *builder);

/* Returns the first of `chunk_count` chunks of scratch that no step has used. */
int plan_reserve_scratch(struct plan_builder *builder, int chunk_count);

/* Zeros for an algorithm to work with and then free, or NULL when memory has run out. */
int *plan_new_table(struct plan_builder *builder, int length);

/* Begins a step on `chunk_count` chunks of the data, whose destinations get `form`. */
void plan_add_step(struct plan_builder *builder, int chunk, int chunk_count, enum form form);

/* `peer` is 0 for this rank's buffers, and `chunk` for a link. The rest are short for these two. */
void plan_from(struct plan_builder *builder, enum place place, enum form form, int peer, int chunk);
void plan_to(struct plan_builder *builder, enum place place, int peer, int chunk);

void plan_from_input(struct plan_builder *builder, int chunk);
void plan_from_scratch(struct plan_builder *builder, int chunk, enum form form);
void plan_from_link(struct plan_builder *builder, int peer, enum form form);

void plan_to_output(struct plan_builder *builder, int chunk);
void plan_to_scratch(struct plan_builder *builder, int chunk);
void plan_to_link(struct plan_builder *builder, int peer);

/* Hands the plan over, or frees it and fails. */
rondo_status plan_finish(struct plan_builder *builder, struct plan *plan);
