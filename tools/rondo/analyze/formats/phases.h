/* Adds up the time that a proxy spent in each phase. */
#ifndef RONDO_ANALYZE_FORMATS_PHASES_H
#define RONDO_ANALYZE_FORMATS_PHASES_H

#include "rondo/analyze/model.h"

struct phase_span {
    struct interval time;
    const char *name;
};

struct phase_spans {
    struct phase_span *items;
    size_t count;
    size_t capacity;
};

/* Whether the name is like Send-1-0: such a span holds phases, and is none. */
bool is_network_transfer(const char *name);

void rank_add_phases(struct rank *rank, struct phase_spans *spans);

#endif
