/* TCP sockets, and their health. No lock is needed. */
#pragma once

#include "socket/address_list.h"
#include "util/timeouts.h"

/* A non-blocking socket, or -1 with errno set. */
int tcp_new(int family);

/*
 * Turns off batching, and turns on heartbeats. The peer's kernel answers those, so they go on while
 * its process is busy or stopped.
 */
void tcp_configure(int socket);

/* Ends the connection for both ends, even where large packets are lost. The socket stays open. */
void tcp_reset(int socket);

/* Of the errno that a non-blocking call has left: whether to try again later. */
bool tcp_would_block(void);

/*
 * Only the first call after a reset gets such an error: later ones see a plain end. A process that
 * ends with bytes unread resets its connection, but so may anything on the way.
 */
bool tcp_is_reset(int error);

/* ---- What the kernel knows: whether a connection gets through, and what it still holds ---- */

enum tcp_health {
    HEALTH_GOOD,
    HEALTH_STALLED, /* data or heartbeats have had no answer for a while */
    HEALTH_CUT      /* and for longer than the limit */
};

/* Follows one connection. */
struct tcp_tracker {
    int64_t limit; /* 0 is none */
    union address near;
    union address far;
    int64_t checked_at;
    int64_t unanswered_for;
    int64_t retried_after; /* how far into that the kernel tried again past half the limit, or 0 */
    bool is_silent;        /* with HEALTH_CUT: nothing comes from the peer either */
    uint64_t bytes_acknowledged;
    int64_t heard_at; /* when `segments_in` was last seen to change */
    uint32_t segments_in;
    uint32_t retry_mark; /* it changes when the kernel tries again */
};

/* For a socket that is connected. */
void tcp_tracker_start(struct tcp_tracker *tracker, int socket, int64_t limit);

/* Call it every TCP_CHECK_EVERY. No outage under half the limit is a cut, nor an idle reader. */
enum tcp_health tcp_tracker_check(struct tcp_tracker *tracker, int socket);

/* Adds "10.0.0.1:40000 to 10.0.0.2:5000", even after a reset. */
void tcp_tracker_describe(const struct tcp_tracker *tracker, struct text *text);

/*
 * For one who cannot see the sender's socket: the longest that an outage of half the limit can hold
 * data up. The sender doubles its pauses, and the kernel's long timers may be an eighth late.
 */
static inline int64_t tcp_longest_delay(int64_t limit) {
    return limit > 0 ? limit + limit / 8 + TCP_HEARTBEAT_PERIOD : INT64_MAX;
}

enum tcp_backlog {
    BACKLOG_NONE,   /* all that was sent has been acknowledged */
    BACKLOG_MOVING, /* some is on its way, or should be */
    BACKLOG_HELD    /* the rest waits for the peer to open its window */
};

struct tcp_state {
    bool is_connecting;
    bool has_ended; /* in either direction */
    bool is_closed; /* in both, as by a reset */
    enum tcp_backlog backlog;
    uint64_t bytes_acknowledged;
    bool has_data_queued; /* the backlog is more than the mark of a hang-up */
    bool is_full;         /* it takes no more until it is read */
};

struct tcp_state tcp_state_of(int socket);
