/* The symbolic checker: proof that a set of plans computes its collective. */
#ifndef RONDO_PLAN_CHECK_H
#define RONDO_PLAN_CHECK_H

#include "plan/plan.h"

enum plan_order {
    PLAN_ORDER_CONTRACT, /* every result is exactly the contract's expression */
    PLAN_ORDER_ANY       /* it has each rank once, and is the same expression on all ranks */
};

/*
 * Runs `plans`, one for each rank, on symbols in the executor's order. The proof holds both out of
 * place and in place. A flaw is RONDO_ERROR_INTERNAL, and the message says what and where.
 */
rondo_status plan_check(const struct plan *plans, int rank_count, enum plan_order order);

#endif
