#include "peers/remote/control.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

struct control *control_new(int socket, struct tls *tls, int rank_count,
                            void (*on_ready)(struct watched *watched)) {
    struct control *control =
        calloc(1, sizeof *control + (size_t)rank_count * sizeof *control->known);
    if (!control) {
        tls_free(&tls);
        close(socket);
        return NULL;
    }
    control->watched.on_ready = on_ready;
    control->events = EPOLLIN;
    control->is_new = true;
    if (loop_watch(&control->watched, socket, control->events) != RONDO_OK) {
        tls_free(&tls);
        free(control);
        return NULL;
    }
    control->tls = tls;
    return control;
}

void control_free(struct control *control) {
    struct frame goodbye;
    frame_start(&goodbye, FRAME_GOODBYE);
    uint8_t wire[FRAME_WIRE_BYTES];
    control_queue(control, wire, frame_encode(&goodbye, wire));
    control_flush(control);
    /* Closing with anything unread would discard what is yet to be sent. */
    recv(control->watched.socket, NULL, INT32_MAX, MSG_TRUNC);
    tls_free(&control->tls);
    loop_close(&control->watched);
    free(control->outbox);
    free(control);
}

void control_queue(struct control *control, const uint8_t *wire, size_t bytes) {
    const size_t needed = max_size(control->outbox_bytes + bytes, 4 * KIB);
    if (!MAKE_ROOM(control->outbox, control->outbox_capacity, needed)) {
        control->state = CONTROL_CUT;
        return;
    }
    memcpy(control->outbox + control->outbox_bytes, wire, bytes);
    control->outbox_bytes += bytes;
}

static void keep_error(struct control *control) {
    if (control->error == 0) {
        control->error = errno;
    }
}

/* As much as the socket has room for. */
static ssize_t send_outbox(const struct control *control) {
    if (!control->tls) {
        return send(control->watched.socket, control->outbox, control->outbox_bytes, MSG_NOSIGNAL);
    }
    size_t total = 0;
    while (total < control->outbox_bytes) {
        const struct iovec rest = {control->outbox + total, control->outbox_bytes - total};
        const ssize_t sent = tls_send(control->tls, &rest, 1);
        if (sent < 0) {
            return total > 0 ? (ssize_t)total : sent;
        }
        total += (size_t)sent;
    }
    return (ssize_t)total;
}

/* A failure is for the reader to find, after the frames that came before it. */
void control_flush(struct control *control) {
    if (control->outbox_bytes > 0) {
        const ssize_t sent = send_outbox(control);
        if (sent > 0) {
            control->outbox_bytes -= (size_t)sent;
            memmove(control->outbox, control->outbox + sent, control->outbox_bytes);
        } else if (!tcp_would_block()) {
            keep_error(control);
            control->outbox_bytes = 0;
        }
    }
    /* A hang-up is reported whatever is asked for, so one that is held up asks only once. */
    const uint32_t events =
        control->is_held_up ? EPOLLONESHOT : EPOLLIN | (control->outbox_bytes > 0 ? EPOLLOUT : 0);
    if (events != control->events) {
        control->events = events;
        loop_set_events(&control->watched, events);
    }
}

enum tcp_health control_check_health(struct control *control) {
    const enum tcp_health health = tcp_tracker_check(&control->tracker, control->watched.socket);
    if (control->trial_bytes == 0) {
        int queued = 0;
        ioctl(control->watched.socket, TIOCOUTQ, &queued);
        control->trial_bytes = control->tracker.bytes_acknowledged + (uint64_t)queued;
    }
    return health;
}

static void take_frames(struct control *control, int rank_count,
                        bool (*take)(struct control *control, const struct frame *frame)) {
    struct frame frame;
    control->is_held_up = false;
    while (control->state == CONTROL_OPEN && !control->is_held_up) {
        const int used =
            frame_decode(control->inbox + control->inbox_start,
                         control->inbox_end - control->inbox_start, rank_count, &frame);
        if (used == FRAME_IS_INCOMPLETE) {
            break;
        }
        if (used == FRAME_IS_MALFORMED || frame.kind == FRAME_GOODBYE) {
            control->state = CONTROL_DISMISSED;
        } else if (take(control, &frame)) {
            control->inbox_start += (size_t)used;
        } else {
            control->is_held_up = true;
        }
    }
}

/* EPIPE is a reset that came after the peer had closed. */
static enum control_state state_at_end(const struct control *control) {
    const bool was_reset = tcp_is_reset(control->error);
    if (control->error != 0 && control->error != EPIPE && !was_reset) {
        return CONTROL_CUT;
    }
    if (!control->has_spoken && control->peer != CONTROL_TO_ROOT) {
        return CONTROL_DISMISSED;
    }
    return was_reset ? CONTROL_RESET : CONTROL_HUNG_UP;
}

static void read_once(struct control *control, int rank_count,
                      bool (*take)(struct control *control, const struct frame *frame)) {
    control->inbox_end -= control->inbox_start;
    memmove(control->inbox, control->inbox + control->inbox_start, control->inbox_end);
    control->inbox_start = 0;
    const struct iovec room = {control->inbox + control->inbox_end,
                               sizeof control->inbox - control->inbox_end};
    const ssize_t received = control->tls
                                 ? tls_receive(control->tls, &room, 1)
                                 : recv(control->watched.socket, room.iov_base, room.iov_len, 0);
    if (received > 0 && !control->only_hears_refusal) {
        control->has_spoken = true;
        control->inbox_end += (size_t)received;
        take_frames(control, rank_count, take);
    } else if (received == 0) {
        control->state = state_at_end(control);
    } else if (received < 0 && !tcp_would_block()) {
        keep_error(control);
        control->state = state_at_end(control);
    }
}

/* No event comes for what TLS has read ahead. */
void control_receive(struct control *control, int rank_count,
                     bool (*take)(struct control *control, const struct frame *frame)) {
    take_frames(control, rank_count, take);
    for (bool has_more = true;
         has_more && control->state == CONTROL_OPEN && !control->is_held_up;) {
        read_once(control, rank_count, take);
        has_more = control->tls && tls_unread_bytes(control->tls) > 0;
    }
}
