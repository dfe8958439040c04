#include "plan/plan.h"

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

bool plan_is_transfer(enum kind kind) {
    return kind == KIND_SEND || kind == KIND_RECV;
}
