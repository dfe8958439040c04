/* Finds uses that wait for each other. */
#ifndef RONDO_KEYED_CYCLES_H
#define RONDO_KEYED_CYCLES_H

#include "keyed/keys.h"

struct cycle {
    size_t holders;
    char text[];
};

/* Gives each use on a cycle its `cycle`. `search` is higher at each call. */
rondo_status cycles_mark(struct keys *keys, uint64_t search);

/* Takes NULL too. */
void cycle_release(struct cycle *cycle);

#endif
