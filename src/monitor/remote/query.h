/*
 * A rank sends a heartbeat to its neighbours when it has made new calls, which is enough to find a
 * mismatch. A rank that waits, or looks into a mismatch, sends a query, and then all heartbeats go
 * everywhere. So a healthy job pays for its neighbours alone. The network thread's lock guards it.
 */
#ifndef RONDO_MONITOR_REMOTE_QUERY_H
#define RONDO_MONITOR_REMOTE_QUERY_H

#include "peers/remote/gossip.h"

struct query {
    uint32_t *serials; /* of each rank's latest heartbeat to pass this way */
    int64_t called_at;
    int64_t history_query_at;
    uint32_t told_call; /* the latest that this rank has told of */
    bool told_of_wait;
};

/* Returns whether this rank waits, or is thought to. */
bool query_tick(struct query *query, struct gossip *gossip);

/* Tells the neighbours of calls that they have not heard of. */
void query_tell_calls(struct query *query, struct gossip *gossip);

/* Takes a heartbeat or a query, as gossip's on_frame does. */
bool query_hear(struct query *query, struct control *control, const struct frame *frame);

#endif
