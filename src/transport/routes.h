/* A rank's routes. Each is opened when a plan first names its peer. */
#ifndef RONDO_TRANSPORT_ROUTES_H
#define RONDO_TRANSPORT_ROUTES_H

#include "transport/route.h"

struct routes {
    struct lines lines;
    const struct carrier *carrier;
    struct conduits *conduits;     /* with a plugin */
    const char *network;           /* its name, or TCP */
    const uint8_t *channel_counts; /* that each rank would like */
    struct route **all;            /* for each use, of each rank */
    struct doorbell unheard;       /* a far end never sleeps */
};

struct plugin;

/* They go over that device of the plugin, or over TCP if it is NULL. */
rondo_status routes_open(struct routes *routes, struct overlay *overlay,
                         const uint8_t *channel_counts, const struct plugin *plugin, int device);

/* For the thread that drives them. `states` starts as zeros. */
void routes_survey(struct routes *routes, struct link_states *states);

/* For a rank that is gone: tells the peers that nothing more will come. Any thread may call it. */
void routes_hang_up(struct routes *routes);

/* Safe if they were never opened. A rank that leaves in good order first waits for its last sends.
 */
void routes_close(struct routes *routes);

/* Makes `link` the near end of a new route. */
rondo_status routes_add(struct routes *routes, int peer, enum link_use use, size_t slot_bytes,
                        struct link *link);

#endif
