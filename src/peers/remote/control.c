#include "peers/remote/control.h"

#include "socket/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct tie *tie_new(int socket, int rank_count, void (*on_ready)(struct watched *watched)) {
    struct tie *tie = calloc(1, sizeof *tie + (size_t)rank_count * sizeof *tie->known);
    if (!tie) {
        close(socket);
        return NULL;
    }
    tie->watched.on_ready = on_ready;
    tie->events = EPOLLIN;
    tie->is_new = true;
    if (loop_watch(&tie->watched, socket, tie->events) != RONDO_OK) {
        free(tie);
        return NULL;
    }
    return tie;
}

void tie_free(struct tie *tie) {
    struct frame goodbye;
    frame_start(&goodbye, FRAME_GOODBYE);
    uint8_t wire[FRAME_WIRE_BYTES];
    tie_queue(tie, wire, frame_encode(&goodbye, wire));
    tie_flush(tie);
    /* Closing with anything unread would discard what is yet to be sent. */
    recv(tie->watched.socket, NULL, INT32_MAX, MSG_TRUNC);
    loop_close(&tie->watched);
    free(tie->outbox);
    free(tie);
}

void tie_queue(struct tie *tie, const uint8_t *wire, size_t bytes) {
    if (tie->outbox_bytes + bytes > tie->outbox_capacity) {
        const size_t capacity = max_size(2 * (tie->outbox_bytes + bytes), 4 * KIB);
        uint8_t *grown = realloc(tie->outbox, capacity);
        if (!grown) {
            tie->state = TIE_CUT;
            return;
        }
        tie->outbox = grown;
        tie->outbox_capacity = capacity;
    }
    memcpy(tie->outbox + tie->outbox_bytes, wire, bytes);
    tie->outbox_bytes += bytes;
}

static void note_error(struct tie *tie) {
    if (tie->error == 0) {
        tie->error = errno;
    }
}

/* A failure is for the reader to find, after the frames that came before it. */
void tie_flush(struct tie *tie) {
    if (tie->outbox_bytes > 0) {
        const ssize_t sent =
            send(tie->watched.socket, tie->outbox, tie->outbox_bytes, MSG_NOSIGNAL);
        if (sent > 0) {
            tie->outbox_bytes -= (size_t)sent;
            memmove(tie->outbox, tie->outbox + sent, tie->outbox_bytes);
        } else if (!tcp_would_block()) {
            note_error(tie);
            tie->outbox_bytes = 0;
        }
    }
    /* A hang-up is reported whatever is asked for, so a tie that is held up asks only once. */
    const uint32_t events =
        tie->is_held_up ? EPOLLONESHOT : EPOLLIN | (tie->outbox_bytes > 0 ? EPOLLOUT : 0);
    if (events != tie->events) {
        tie->events = events;
        loop_set_events(&tie->watched, events);
    }
}

static void take_frames(struct tie *tie, int rank_count,
                        bool (*take)(struct tie *tie, const struct frame *frame)) {
    struct frame frame;
    tie->is_held_up = false;
    while (tie->state == TIE_OPEN && !tie->is_held_up) {
        const int used = frame_decode(tie->inbox + tie->inbox_start,
                                      tie->inbox_end - tie->inbox_start, rank_count, &frame);
        if (used == FRAME_IS_INCOMPLETE) {
            break;
        }
        if (used == FRAME_IS_MALFORMED || frame.kind == FRAME_GOODBYE) {
            tie->state = TIE_DISMISSED;
        } else if (take(tie, &frame)) {
            tie->inbox_start += (size_t)used;
        } else {
            tie->is_held_up = true;
        }
    }
}

/* EPIPE is a reset that came after the peer had closed. */
static enum tie_state state_at_end(const struct tie *tie) {
    const bool was_reset = tcp_is_reset(tie->error);
    if (tie->error != 0 && tie->error != EPIPE && !was_reset) {
        return TIE_CUT;
    }
    if (!tie->has_spoken && tie->peer != TIE_TO_ROOT) {
        return TIE_DISMISSED;
    }
    return was_reset ? TIE_RESET : TIE_HUNG_UP;
}

void tie_receive(struct tie *tie, int rank_count,
                 bool (*take)(struct tie *tie, const struct frame *frame)) {
    take_frames(tie, rank_count, take);
    if (tie->state != TIE_OPEN || tie->is_held_up) {
        return;
    }
    tie->inbox_end -= tie->inbox_start;
    memmove(tie->inbox, tie->inbox + tie->inbox_start, tie->inbox_end);
    tie->inbox_start = 0;
    const ssize_t received = recv(tie->watched.socket, tie->inbox + tie->inbox_end,
                                  sizeof tie->inbox - tie->inbox_end, 0);
    if (received > 0 && !tie->is_misfit) {
        tie->has_spoken = true;
        tie->inbox_end += (size_t)received;
        take_frames(tie, rank_count, take);
    } else if (received == 0) {
        tie->state = state_at_end(tie);
    } else if (received < 0 && !tcp_would_block()) {
        note_error(tie);
        tie->state = state_at_end(tie);
    }
}
