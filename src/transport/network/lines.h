/*
 * A line is a TCP connection that carries data between two ranks. Either may ask for it, on first
 * use, and the network thread makes it. The ranks' own threads then read and write it.
 *
 * Ordering. The network thread stores `socket` once, and `is_broken` once after `trouble`. Both are
 * sequentially consistent, and a socket stays open until the communicator is dismantled.
 */
#ifndef RONDO_TRANSPORT_NETWORK_LINES_H
#define RONDO_TRANSPORT_NETWORK_LINES_H

#include "bootstrap/overlay.h"

enum {
    MOST_CHANNELS = 8
};

/* What a line is for. Both ends give it the same name. */
enum line_use {
    LINE_FOR_COLLECTIVES,
    LINE_FOR_TRANSFERS_UP, /* from the lower rank to the higher */
    LINE_FOR_TRANSFERS_DOWN,
    LINE_USES
};

struct line {
    atomic_int socket; /* non-blocking; -1 until it is connected */
    atomic_bool is_broken;
    char *trouble;

    /* The rest is for lines.c. */
    struct lines *lines;
    int peer;
    enum line_use use;
    int channel;
    atomic_bool was_requested;
    atomic_uint awaited_events;
    struct watched watched;
    struct dial *dial;
    struct line *next_of_peer;
    struct line *next;
};

/* All the lines of one rank. */
struct lines {
    struct overlay *overlay;
    struct line **of_peer;
    struct line *all;
    struct service service;
    struct timer timer;
    bool has_hung_up;
};

/* The overlay must be open, and outlive them. Closing is safe if they were never opened. */
rondo_status lines_open(struct lines *lines, struct overlay *overlay);
void lines_close(struct lines *lines);

/* Takes a lock, so keep the result. NULL if memory is short. */
struct line *lines_find(struct lines *lines, int peer, enum line_use use, int channel);

/* Has the line made, unless that is done or under way. The caller's bell rings when it is. */
void line_request(struct line *line);

/* If the caller is about to sleep, has its bell rung when the socket is ready. */
void line_await(struct line *line, bool to_read, bool to_write);

/* Tells the peers that nothing more will come, after what has been sent. Any thread may call it. */
void lines_hang_up(struct lines *lines);

/* Whether all that was sent has been acknowledged, and no line is being made. */
bool lines_are_settled(struct lines *lines);

#endif
