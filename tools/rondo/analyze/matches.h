/* Finds the same collective on several ranks. */
#ifndef RONDO_ANALYZE_MATCHES_H
#define RONDO_ANALYZE_MATCHES_H

#include "rondo/analyze/model.h"

struct member {
    struct rank *rank;
    struct collective *collective;
    const char *step; /* a label, or empty if order counts through all steps */
    int64_t order;
};

/* Two or more members, in the order of their ranks. */
struct match {
    struct member *items;
    size_t count;
};

struct matches {
    LIST(struct member) members;
    LIST(struct match) matches;
};

void matches_find(struct matches *matches, struct analysis *analysis);
void matches_free(struct matches *matches);

/* Sets each trace's offset. */
void align_clocks(struct analysis *analysis, const struct matches *matches);

#endif
