/*
 * A rank sends a pulse to its neighbours when it has made new calls, which is enough to find a
 * mismatch. A rank that waits, or looks into a mismatch, calls the roll, and then all pulses go
 * everywhere. So a healthy job pays for its neighbours alone. The network thread's lock guards it.
 */
#ifndef RONDO_MONITOR_REMOTE_QUERY_H
#define RONDO_MONITOR_REMOTE_QUERY_H

#include "peers/remote/gossip.h"

struct roll_call {
    uint32_t *serials; /* of each rank's latest pulse to pass this way */
    int64_t called_at;
    int64_t inquest_at;
    uint32_t told_call; /* the latest that this rank has told of */
    bool told_of_wait;
};

void roll_call_tick(struct roll_call *roll_call, struct gossip *gossip);

/* Tells the neighbours of calls that they have not heard of. */
void roll_call_tell_calls(struct roll_call *roll_call, struct gossip *gossip);

/* Takes a pulse or a roll call, as gossip's on_frame does. */
bool roll_call_hear(struct roll_call *roll_call, struct tie *tie, const struct frame *frame);

#endif
