#ifndef RONDO_PLAN_DEPTH_H
#define RONDO_PLAN_DEPTH_H

enum {
    /* How many messages a link holds in each direction. The plan checker runs at this depth. */
    LINK_DEPTH = 8
};

#endif
