/* Finds uses that wait for each other. */
#ifndef RONDO_KEYED_CYCLES_H
#define RONDO_KEYED_CYCLES_H

#include "keyed/keys.h"

struct cycle {
    size_t holders;
    char text[];
};

/* Gives uses their `cycle` until none is left unbroken. `searches` counts on from call to call. */
rondo_status cycles_mark(struct keys *keys, uint64_t *searches);

/* Takes NULL too. */
void cycle_release(struct cycle *cycle);

#endif
