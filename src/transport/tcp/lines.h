/*
 * A line is a TCP connection that carries data between two ranks. Either may ask for it, on first
 * use, and the network thread makes it. The ranks' own threads then read and write it.
 *
 * Ordering. The network thread stores `socket` once after the monitor's addresses, and `is_broken`
 * once after `trouble`. Both are sequentially consistent, and a socket stays open until the
 * communicator is dismantled.
 */
#ifndef RONDO_TRANSPORT_TCP_LINES_H
#define RONDO_TRANSPORT_TCP_LINES_H

#include "monitor/remote/overlay.h"
#include "transport/tcp/spill.h"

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
    atomic_int error; /* the first that the socket gave, unless the peer had closed it; or 0 */
    struct tcp_monitor monitor;
    struct spill spill;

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
    bool serve_plugin; /* so they carry its remarks, and no data */
    bool has_hung_up;
};

/* The overlay must be open, and outlive them. Closing is safe if they were never opened. */
rondo_status lines_open(struct lines *lines, struct overlay *overlay, bool serve_plugin);
void lines_close(struct lines *lines);

/* Takes a lock, so keep the result. NULL if memory is short. */
struct line *lines_find(struct lines *lines, int peer, enum line_use use, int channel);

/* Has the line made, unless that is done or under way. The caller's doorbell rings when it is. */
void line_request(struct line *line);

/* If the caller is about to sleep, has its doorbell rung when the socket is ready. */
void line_await(struct line *line, bool to_read, bool to_write);

/* For the errno of a call on the socket that failed for good. Any thread may call it. */
void line_note_error(struct line *line, int error);

/* Fails the line at both ends. It takes the network thread's lock. */
void line_cut(struct line *line, const char *trouble);

/* These tell peers that nothing more will come, after what has been sent. Any thread may call. */
void line_hang_up(const struct line *line);
void lines_hang_up(struct lines *lines);

/*
 * Waits until the peers' kernels have all that was sent and that they have room for, or their links
 * fail. This kernel would go on by itself, but not for long, and not if its container goes.
 */
void lines_flush(struct lines *lines);

/* Adds how the lines stand. */
void lines_survey(struct lines *lines, struct link_states *states);

/* In a `struct link_states`. */
static inline uint16_t line_bit(const struct line *line) {
    return (
        uint16_t)(1 << (line->channel + (line->use == LINE_FOR_COLLECTIVES ? 0 : MOST_CHANNELS)));
}

#endif
