/* Plans for people to read. */
#pragma once

#include "plan/plan.h"

#include <stdio.h>

struct plan_traffic {
    int links;             /* peers whose link, or whose buffers, it uses */
    int sent_messages;     /* for one tile */
    double sent_bytes;     /* or written to peers' outputs */
    double received_bytes; /* or read from peers' inputs */
};

/* What one rank does in one operation. */
struct plan_summary {
    int steps;
    int rounds;
    double chunk_moves; /* chunks read and written for one tile, which is the checker's work */
    struct plan_traffic local;
    struct plan_traffic network;
};

const char *plan_place_name(enum place place);
const char *plan_form_name(enum form form);

/* One line for each step. The caller checks `file` for errors. */
void plan_print(FILE *file, const struct plan *plan);

/* `count` is the collective's argument. */
rondo_status plan_summarize(const struct plan *plan, rondo_type type, size_t count,
                            struct plan_summary *summary);
