/*
 * Each rank estimates rank 0's wall clock from its neighbours' estimates, and keeps the one with
 * the least error. A round trip adds half its time to the error. The network thread's lock guards
 * it.
 */
#ifndef RONDO_MONITOR_REMOTE_CLOCK_OFFSET_H
#define RONDO_MONITOR_REMOTE_CLOCK_OFFSET_H

#include "peers/remote/gossip.h"

struct clock_offset {
    bool is_exact; /* on rank 0's host */
    int64_t error;
    int64_t learnt_at; /* 0 if there is no estimate */
    int64_t ask_at;
    int rounds;
};

void clock_offset_tick(struct clock_offset *offset, struct gossip *gossip);
void clock_offset_ask(const struct clock_offset *offset, struct control *control);
void clock_offset_hear(struct clock_offset *offset, struct control *control,
                       const struct clock_frame *heard);

#endif
