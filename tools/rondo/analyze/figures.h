/* Puts a rank's work into steps, and adds up each step's figures. */
#ifndef RONDO_ANALYZE_FIGURES_H
#define RONDO_ANALYZE_FIGURES_H

#include "rondo/analyze/model.h"

/* The time of a launch that the trace lacks. */
#define NO_LAUNCH INT64_MIN

struct marker {
    struct interval time;
    const char *label;
};

struct markers {
    struct marker *items;
    size_t count;
    size_t capacity;
};

/* Comes first. With no markers there is one step, "0", which holds everything. */
void rank_set_steps(struct rank *rank, struct markers *markers);

/*
 * Adds the span to the step that holds `launch`, if there is one. `traits` makes it a collective
 * too, which is returned; it stays in place until the next call.
 */
struct collective *rank_add_span(struct rank *rank, struct span span, int64_t launch,
                                 const struct traits *traits);

void rank_add_figures(struct rank *rank);
void rank_free(struct rank *rank);

#endif
