/* What the parts of the reader of PyTorch's traces share. */
#pragma once

#include "rondo/analyze/formats/format.h"

/* ---- traits.c: what an event says of its collective, and the process groups ---- */

/* Until the header has been read, a group in the traits is its number here, plus one. */
struct seen_groups {
    struct names keys; /* the list of ranks, a newline and the name */
    ARRAY(char) key;
};

struct traits kineto_traits(struct seen_groups *seen, const struct event *event);

/* Gives the rank its groups, and its collectives their groups' ids and sizes. */
void kineto_settle_groups(const struct seen_groups *seen, struct reading *reading,
                          struct rank *rank);

/* ---- host.c: the work of a trace that has no kernels ---- */

struct host_collective {
    struct call call;
    bool holds_thread; /* so the operators within it are its own */
};

struct host_work {
    struct thread_spans operators;
    ARRAY(struct host_collective) collectives;
};

/* `calls` has every span that stands for a collective, or describes one. */
void kineto_place_host_work(struct host_work *work, struct calls *calls, struct rank *rank);
