#include "socket/tcp_health.h"

#include "socket/tcp.h"
#include "util/util.h"

#include <netinet/tcp.h>
#include <stddef.h>
#include <string.h>
#include <sys/ioctl.h>

#define STALLED_AFTER (500 * MILLISECOND)
/* A longer gap between checks means that this process or machine was stopped. */
#define LONGEST_COUNTED_GAP SECOND
#define HEARTBEAT_COMES_WITHIN (2500 * MILLISECOND)
#define SHORTEST_RETRY_PAUSE (200 * MILLISECOND)

enum {
    ENOUGH_RETRIES = 6
};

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

void tcp_monitor_start(struct tcp_monitor *monitor, int socket, int64_t limit) {
    *monitor = (struct tcp_monitor){.limit = limit, .checked_at = clock_now()};
    socklen_t length = sizeof monitor->near;
    getsockname(socket, &monitor->near.any, &length);
    length = sizeof monitor->far;
    getpeername(socket, &monitor->far.any, &length);
    tcp_outlast(socket, limit);
}

static int64_t quiet_for(const struct tcp_info *info) {
    return min_time(info->tcpi_last_ack_recv, info->tcpi_last_data_recv) * MILLISECOND;
}

/*
 * Where only large packets are lost, answers keep coming but acknowledge nothing. Probes of a
 * closed window may be minutes apart, so meanwhile the peer's own heartbeats stand for the answer.
 */
static bool is_unanswered(const struct tcp_monitor *monitor, const union info *info, int64_t gap) {
    const struct tcp_info *basic = &info->basic;
    const enum tcp_backlog backlog = backlog_of(info);
    if (basic->tcpi_state == TCP_CLOSE || info->bytes_acknowledged != monitor->bytes_acknowledged) {
        return false;
    }
    if (backlog == BACKLOG_MOVING) {
        return true;
    }
    if (basic->tcpi_unacked > 0) {
        return basic->tcpi_last_ack_recv > basic->tcpi_last_data_sent && quiet_for(basic) > gap;
    }
    const bool is_heard = clock_now() - monitor->heard_at < HEARTBEAT_COMES_WITHIN;
    return basic->tcpi_probes > 0 && quiet_for(basic) > gap &&
           !(backlog == BACKLOG_HELD && is_heard);
}

/* As many as a sound link makes in that time. On a lossy one the kernel pauses for much longer. */
static bool has_tried_enough(const union info *info, int64_t time) {
    const size_t retries = backlog_of(info) == BACKLOG_HELD
                               ? info->basic.tcpi_backoff
                               : max_size(info->basic.tcpi_retransmits, info->basic.tcpi_probes);
    return retries >= ENOUGH_RETRIES || SHORTEST_RETRY_PAUSE * ((2 << retries) - 1) > time;
}

/*
 * Retries come ever more seldom, so time alone proves nothing: one must have been made, in vain,
 * after an outage that is to be survived would have ended. Where the peer is still heard, the link
 * may only be lossy, and gets twice as long.
 */
static bool is_cut(const struct tcp_monitor *monitor, const union info *info) {
    const int64_t waited = monitor->unanswered_for;
    if (monitor->limit == 0 || waited <= monitor->limit) {
        return false;
    }
    const int64_t round_trip =
        (info->basic.tcpi_rtt + 4 * (int64_t)info->basic.tcpi_rttvar) * MICROSECOND;
    const bool retried_in_vain =
        monitor->retried_after != 0 && waited - monitor->retried_after > round_trip;
    if (retried_in_vain && monitor->is_silent) {
        return true;
    }
    const bool cannot_leave_host = info->basic.tcpi_unacked == 0;
    return backlog_of(info) == BACKLOG_MOVING && waited > 2 * monitor->limit + round_trip &&
           (has_tried_enough(info, 2 * monitor->limit) || cannot_leave_host);
}

enum tcp_health tcp_monitor_check(struct tcp_monitor *monitor, int socket) {
    const union info info = info_of(socket);
    const int64_t now = clock_now();
    const int64_t gap = now - monitor->checked_at;
    const uint32_t retry_mark =
        info.basic.tcpi_total_retrans + info.basic.tcpi_probes + info.basic.tcpi_backoff;
    const bool has_retried = retry_mark != monitor->retry_mark;
    if (info.segments_in != monitor->segments_in) {
        monitor->segments_in = info.segments_in;
        monitor->heard_at = now;
    }
    const bool is_waiting = is_unanswered(monitor, &info, gap);
    monitor->has_worked |= backlog_of(&info) == BACKLOG_NONE;
    monitor->is_silent = quiet_for(&info.basic) > monitor->limit;
    monitor->checked_at = now;
    monitor->retry_mark = retry_mark;
    monitor->bytes_acknowledged = info.bytes_acknowledged;
    if (!is_waiting) {
        monitor->unanswered_for = monitor->retried_after = 0;
        return HEALTH_GOOD;
    }

    const bool is_late = monitor->unanswered_for > monitor->limit / 2;
    /* The wait began at some time in the first gap, which therefore does not count. */
    monitor->unanswered_for += monitor->unanswered_for ? min_time(gap, LONGEST_COUNTED_GAP) : 1;
    if (has_retried && is_late && has_tried_enough(&info, monitor->limit) &&
        monitor->retried_after == 0) {
        monitor->retried_after = monitor->unanswered_for;
    }
    if (is_cut(monitor, &info)) {
        return HEALTH_CUT;
    }
    return monitor->unanswered_for > STALLED_AFTER ? HEALTH_STALLED : HEALTH_GOOD;
}

static void describe_end(union address address, struct text *text) {
    address_unmap(&address);
    address_describe(&address, text);
}

void tcp_monitor_describe(const struct tcp_monitor *monitor, struct text *text) {
    describe_end(monitor->near, text);
    if (monitor->far.any.sa_family != AF_UNSPEC) {
        text_add(text, " to ");
        describe_end(monitor->far, text);
    }
}
