/* What a communicator's proxy looks out for, whether or not a call is under way. */
#ifndef RONDO_COMM_WATCH_H
#define RONDO_COMM_WATCH_H

#include <stdbool.h>
#include <stdint.h>

/* Whom a rank waits for. */
struct awaited {
    int peer;
    bool has_called;
    const char *what; /* the call that waits */
};

/* A wait that is not getting anywhere. Zero it whenever there is progress. */
struct stall {
    int64_t since;
    int peer;
    unsigned heartbeat;
    int64_t heartbeat_seen; /* when the peer's last changed */
    unsigned warnings;
};

/* Only the proxy touches it. */
struct watch {
    struct stall stream_stall;
    uint64_t stream_progress;
    int64_t failed_at;
};

/* `comm` is a rondo_comm. */
void watch_tick(void *comm);

#endif
