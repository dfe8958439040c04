/* What changed from one recording of a job to another, and whether by more than its steps vary. */
#pragma once

#include "rondo/analyze/analysis.h"
#include "util/text.h"

enum change_kind {
    CHANGE_FIGURE,
    CHANGE_EXPOSED, /* of a kind of collective */
    CHANGE_ACTIVITY
};

/* The times are means over the ranks and the steps. */
struct change {
    const char *name;
    enum change_kind kind;
    enum activity_kind activity_kind;
    int64_t before;
    int64_t after;
    int64_t margin; /* how far chance may move the difference; UNKNOWN with a single step */
};

/* It borrows names from the two analyses. */
struct comparison {
    struct analysis *before;
    struct analysis *after;
    ARRAY(struct change) changes; /* every figure, and then the largest of the other changes */
    struct messages findings;
};

/* The comparison starts with only its two analyses set. */
void comparison_run(struct comparison *comparison);
void comparison_free(struct comparison *comparison);

static inline bool is_significant(const struct change *change) {
    return change->margin != UNKNOWN && llabs(change->after - change->before) > change->margin;
}

/* "figure", "exposed", or the kind of the activity. */
const char *change_kind_name(const struct change *change);

/* As "exposed all_reduce". */
void text_add_change(struct text *text, const struct change *change);
