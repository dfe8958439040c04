#include "socket/tcp.h"

#include "util/util.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stddef.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    ENOUGH_RETRIES = 6,
    HEARTBEAT_SECONDS = TCP_HEARTBEAT_PERIOD / SECOND,
    MOST_HEARTBEATS_MISSED = 127 /* the most that the kernel allows */
};

int tcp_new(int family) {
    return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* TCP_USER_TIMEOUT would also end a connection whose reader is merely late. */
void tcp_configure(int socket) {
    socket_set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, HEARTBEAT_SECONDS);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, HEARTBEAT_SECONDS);
    socket_set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, MOST_HEARTBEATS_MISSED);
    socket_set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

/* Spaces unanswered heartbeats so that the kernel does not give up within `limit`. 0 is none. */
static void tcp_outlast(int socket, int64_t limit) {
    const int64_t seconds = (limit > 0 ? limit : TCP_LONGEST_OUTAGE) / SECOND;
    const int64_t interval = HEARTBEAT_SECONDS + 2 * seconds / MOST_HEARTBEATS_MISSED;
    if (interval > HEARTBEAT_SECONDS) {
        socket_set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, (int)min_time(interval, INT16_MAX));
    }
}

/* Other threads may be using the socket, and ThreadSanitizer takes connect() for a write to it. */
void tcp_reset(int socket) {
    const struct sockaddr nowhere = {.sa_family = AF_UNSPEC};
    syscall(SYS_connect, socket, &nowhere, sizeof nowhere);
}

bool tcp_would_block(void) {
    return errno == EAGAIN || errno == EINTR || errno == ENOBUFS || errno == ENOMEM;
}

bool tcp_is_reset(int error) {
    return error == ECONNRESET || error == ECONNABORTED;
}

/* ---- Health ---- */

/* The kernel's struct has outgrown the C library's. Fields that a kernel lacks stay 0. */
union info {
    struct {
        uint8_t earlier[120];
        uint64_t bytes_acknowledged;
        uint8_t counts[12];
        uint32_t segments_in;
        uint32_t unsent_bytes;
        uint8_t rates[80];
        uint32_t send_window;    /* since Linux 5.4 */
        uint32_t receive_window; /* since Linux 6.2 */
    };
    struct tcp_info basic;
};

_Static_assert(offsetof(union info, receive_window) == 232, "as tcpi_rcv_wnd");

static union info info_of(int socket) {
    union info info;
    memset(&info, 0, sizeof info);
    socklen_t length = sizeof info;
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length);
    return info;
}

/* Bytes that this host's own firewall or queue drops count as unsent, not as unacknowledged. */
static enum tcp_backlog backlog_of(const union info *info) {
    if (info->basic.tcpi_unacked == 0 && info->unsent_bytes == 0) {
        return BACKLOG_NONE;
    }
    return info->send_window > 0 ? BACKLOG_MOVING : BACKLOG_HELD;
}

struct tcp_state tcp_state_of(int socket) {
    const union info info = info_of(socket);
    int unread = 0;
    int queued = 0;
    ioctl(socket, FIONREAD, &unread);
    ioctl(socket, TIOCOUTQ, &queued);
    const struct tcp_state state = {.is_connecting = info.basic.tcpi_state == TCP_SYN_SENT,
                                    .has_ended = info.basic.tcpi_state > TCP_SYN_RECV,
                                    .is_closed = info.basic.tcpi_state == TCP_CLOSE,
                                    .backlog = backlog_of(&info),
                                    .bytes_acknowledged = info.bytes_acknowledged,
                                    .has_data_queued = queued > 1,
                                    .is_full = unread > 0 && info.receive_window == 0};
    return state;
}

void tcp_tracker_start(struct tcp_tracker *tracker, int socket, int64_t limit) {
    *tracker = (struct tcp_tracker){.limit = limit, .checked_at = clock_now()};
    socklen_t length = sizeof tracker->near;
    getsockname(socket, &tracker->near.any, &length);
    length = sizeof tracker->far;
    getpeername(socket, &tracker->far.any, &length);
    tcp_outlast(socket, limit);
}

static int64_t quiet_for(const struct tcp_info *info) {
    return min_time(info->tcpi_last_ack_recv, info->tcpi_last_data_recv) * MILLISECOND;
}

/*
 * Where only large packets are lost, answers keep coming but acknowledge nothing. Probes of a
 * closed window may be minutes apart, so meanwhile the peer's own heartbeats stand for the answer.
 */
static bool is_unanswered(const struct tcp_tracker *tracker, const union info *info, int64_t gap) {
    const struct tcp_info *basic = &info->basic;
    const enum tcp_backlog backlog = backlog_of(info);
    if (basic->tcpi_state == TCP_CLOSE || info->bytes_acknowledged != tracker->bytes_acknowledged) {
        return false;
    }
    if (backlog == BACKLOG_MOVING) {
        return true;
    }
    if (basic->tcpi_unacked > 0) {
        return basic->tcpi_last_ack_recv > basic->tcpi_last_data_sent && quiet_for(basic) > gap;
    }
    const bool is_heard = clock_now() - tracker->heard_at < TCP_HEARTBEAT_COMES_WITHIN;
    return basic->tcpi_probes > 0 && quiet_for(basic) > gap &&
           !(backlog == BACKLOG_HELD && is_heard);
}

/* As many as a sound link makes in that time. On a lossy one the kernel pauses for much longer. */
static bool has_tried_enough(const union info *info, int64_t time) {
    const size_t retries = backlog_of(info) == BACKLOG_HELD
                               ? info->basic.tcpi_backoff
                               : max_size(info->basic.tcpi_retransmits, info->basic.tcpi_probes);
    return retries >= ENOUGH_RETRIES || TCP_SHORTEST_RETRY_PAUSE * ((2 << retries) - 1) > time;
}

/*
 * Retries come ever more seldom, so time alone proves nothing: one must have been made, in vain,
 * after an outage that is to be survived would have ended. Where the peer is still heard, the link
 * may only be lossy, and gets twice as long.
 */
static bool is_cut(const struct tcp_tracker *tracker, const union info *info) {
    const int64_t waited = tracker->unanswered_for;
    if (tracker->limit == 0 || waited <= tracker->limit) {
        return false;
    }
    const int64_t round_trip =
        (info->basic.tcpi_rtt + 4 * (int64_t)info->basic.tcpi_rttvar) * MICROSECOND;
    const bool retried_in_vain =
        tracker->retried_after != 0 && waited - tracker->retried_after > round_trip;
    if (retried_in_vain && tracker->is_silent) {
        return true;
    }
    const bool cannot_leave_host = info->basic.tcpi_unacked == 0;
    return backlog_of(info) == BACKLOG_MOVING && waited > 2 * tracker->limit + round_trip &&
           (has_tried_enough(info, 2 * tracker->limit) || cannot_leave_host);
}

enum tcp_health tcp_tracker_check(struct tcp_tracker *tracker, int socket) {
    const union info info = info_of(socket);
    const int64_t now = clock_now();
    const int64_t gap = now - tracker->checked_at;
    const uint32_t retry_mark =
        info.basic.tcpi_total_retrans + info.basic.tcpi_probes + info.basic.tcpi_backoff;
    const bool has_retried = retry_mark != tracker->retry_mark;
    if (info.segments_in != tracker->segments_in) {
        tracker->segments_in = info.segments_in;
        tracker->heard_at = now;
    }
    const bool is_waiting = is_unanswered(tracker, &info, gap);
    tracker->is_silent = quiet_for(&info.basic) > tracker->limit;
    tracker->checked_at = now;
    tracker->retry_mark = retry_mark;
    tracker->bytes_acknowledged = info.bytes_acknowledged;
    if (!is_waiting) {
        tracker->unanswered_for = tracker->retried_after = 0;
        return HEALTH_GOOD;
    }

    const bool is_late = tracker->unanswered_for > tracker->limit / 2;
    /* The wait began at some time in the first gap, which therefore does not count. */
    tracker->unanswered_for += tracker->unanswered_for ? min_time(gap, TCP_LONGEST_COUNTED_GAP) : 1;
    if (has_retried && is_late && has_tried_enough(&info, tracker->limit) &&
        tracker->retried_after == 0) {
        tracker->retried_after = tracker->unanswered_for;
    }
    if (is_cut(tracker, &info)) {
        return HEALTH_CUT;
    }
    return tracker->unanswered_for > TCP_STALLED_AFTER ? HEALTH_STALLED : HEALTH_GOOD;
}

static void describe_end(union address address, struct text *text) {
    address_unmap(&address);
    address_describe(&address, text);
}

void tcp_tracker_describe(const struct tcp_tracker *tracker, struct text *text) {
    describe_end(tracker->near, text);
    if (tracker->far.any.sa_family != AF_UNSPEC) {
        text_add(text, " to ");
        describe_end(tracker->far, text);
    }
}
