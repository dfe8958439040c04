/* What the parts of the checker share. */
#ifndef RONDO_PLAN_CHECKER_H
#define RONDO_PLAN_CHECKER_H

#include "plan/check.h"
#include "plan/expression.h"
#include "util/status.h"

enum {
    WHOLE_PLAN = -1
};

/* Where a rank is in its plan. */
struct site {
    int rank;
    int step; /* or WHOLE_PLAN */
    int tile;
};

/* What one tile of one chunk holds. */
struct symbol {
    int expression;
    int chunk; /* of the inputs in the expression */
    int tile;
    enum form form;
};

struct checker {
    const struct plan *plans;
    int rank_count;
    enum plan_order order;
    struct expressions expressions;
    int contract;           /* the contract's expression over all ranks */
    int *first_results;     /* for each chunk, the expression that some rank has output; or -1 */
    struct symbol *sources; /* room for those of any step */
    int *terms;             /* likewise */
    struct rank_memory *memories;
};

/* Reports a flaw, with the site in front. */
void checker_report(struct site site, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

#define flaw(site, ...) (checker_report((site), __VA_ARGS__), RONDO_ERROR_INTERNAL)

static inline const struct plan_step *step_at(const struct checker *checker, struct site site) {
    return &checker->plans[site.rank].steps[site.step];
}

/* ---- check_structure.c: the rules that need no run. The other parts rely on them. ---- */

rondo_status check_structure(const struct plan *plans, int rank_count);

/* ---- checker.c: the ranks' buffers and the steps that work on them, for one batch of tiles ----
 */

rondo_status memory_create(struct checker *checker);
void memory_free(struct checker *checker);

/* The chunk of a rank's output that is this chunk of its input in place, or -1. */
int memory_alias_of_input(const struct plan *plan, int chunk);

/* These act on the chunk `offset` places into the operand's range, which is not a link. */
rondo_status memory_read(struct checker *checker, struct site site,
                         const struct plan_operand *source, int offset, struct symbol *symbol);
rondo_status memory_write(struct checker *checker, struct site site,
                          const struct plan_operand *destination, int offset, struct symbol symbol);

/* Whether the rank's whole output has been written for this tile. */
rondo_status memory_check_complete(const struct checker *checker, int rank, int tile);

/* What the step makes of `checker->sources`, for the chunk `offset` places into its range. */
rondo_status checker_combine(struct checker *checker, struct site site, int offset,
                             struct symbol *outcome);

/* ---- check_links.c and check_mapped.c: the two ways to run ---- */

rondo_status run_over_links(struct checker *checker);
rondo_status run_mapped(struct checker *checker);

#endif
