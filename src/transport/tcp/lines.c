#include "transport/tcp/lines.h"

#include "socket/tcp.h"
#include "util/log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct peer_table *peers_of(const struct lines *lines) {
    return lines->overlay->peers;
}

static void wake_caller(const struct lines *lines) {
    doorbell_wake(&peers_own_entry(peers_of(lines))->caller_doorbell);
}

static void on_ready(struct watched *watched) {
    struct line *line = CONTAINER_OF(watched, struct line, watched);
    loop_ignore(watched);
    atomic_store(&line->awaited_events, 0);
    wake_caller(line->lines);
}

static struct line *find(struct lines *lines, int peer, enum line_use use, int channel) {
    struct line *line = lines->of_peer[peer];
    while (line && (line->use != use || line->channel != channel)) {
        line = line->next_of_peer;
    }
    if (line) {
        return line;
    }
    line = malloc(sizeof *line);
    if (!line) {
        return NULL;
    }
    *line = (struct line){.socket = -1,
                          .lines = lines,
                          .peer = peer,
                          .use = use,
                          .channel = channel,
                          .watched = {.socket = -1, .on_ready = on_ready},
                          .next_of_peer = lines->of_peer[peer],
                          .next = lines->all};
    lines->of_peer[peer] = line;
    lines->all = line;
    return line;
}

struct line *lines_find(struct lines *lines, int peer, enum line_use use, int channel) {
    loop_lock();
    struct line *line = find(lines, peer, use, channel);
    loop_unlock();
    return line;
}

static void break_line(struct line *line, const char *trouble) {
    dial_cancel(&line->dial);
    if (!atomic_load(&line->is_broken)) {
        line->trouble = strdup(trouble);
        atomic_store(&line->is_broken, true);
        wake_caller(line->lines);
    }
}

static void attach(struct line *line, int socket) {
    dial_cancel(&line->dial);
    if (loop_watch(&line->watched, socket, EPOLLONESHOT) != RONDO_OK) {
        break_line(line, rondo_last_error());
        return;
    }
    loop_ignore(&line->watched);
    tcp_monitor_start(&line->monitor, socket, line->lines->overlay->gossip.cut_after);
    if (line->lines->has_hung_up) {
        shutdown(socket, SHUT_WR);
    }
    atomic_store(&line->socket, socket);
    wake_caller(line->lines);
}

/* If the calls crossed, the peer's is on its way. */
static void on_answer(void *owner, int socket) {
    struct line *line = owner;
    line->dial = NULL;
    if (socket >= 0) {
        attach(line, socket);
    }
}

static void on_failure(void *owner, const char *tried, int64_t failing_for) {
    struct line *line = owner;
    if (overlay_gives_up(line->lines->overlay, line->dial, failing_for, false)) {
        struct text trouble = {0};
        overlay_describe_failed_call(line->lines->overlay, line->peer, tried, &trouble);
        break_line(line, trouble.string);
    }
}

void line_request(struct line *line) {
    if (atomic_exchange(&line->was_requested, true)) {
        return;
    }
    struct dial_order order = overlay_order_for(line->lines->overlay, line->peer, SERVICE_LINES);
    order.first_address = line->channel;
    order.caller.use = line->use;
    order.caller.channel = (uint32_t)line->channel;
    order.owner = line;
    order.on_answer = on_answer;
    order.on_failure = on_failure;
    loop_lock();
    if (line->watched.socket < 0 && dial_start(&order, &line->dial) != RONDO_OK) {
        break_line(line, rondo_last_error());
    }
    loop_unlock();
}

/* When both ranks call at once, the lower rank's call stands. */
static enum answer_kind consider(struct service *service, const struct caller *caller) {
    struct lines *lines = CONTAINER_OF(service, struct lines, service);
    const struct peer_table *peers = peers_of(lines);
    if (caller->rank < 0 || caller->rank >= peers->rank_count || caller->use >= LINE_USES ||
        caller->channel >= MOST_CHANNELS) {
        return ANSWER_ABSENT;
    }
    const struct line *line = find(lines, caller->rank, caller->use, (int)caller->channel);
    if (!line) {
        return ANSWER_ABSENT;
    }
    const bool ours_stands =
        line->watched.socket >= 0 || (line->dial && peers->rank < caller->rank);
    return ours_stands ? ANSWER_CROSSED : ANSWER_WELCOME;
}

static void admit(struct service *service, const struct caller *caller, int socket) {
    struct lines *lines = CONTAINER_OF(service, struct lines, service);
    attach(find(lines, caller->rank, caller->use, (int)caller->channel), socket);
}

/*
 * The network thread clears the events before it rings. So if they still stand here, after the
 * caller has armed its doorbell, that ring is yet to come.
 */
void line_await(struct line *line, bool to_read, bool to_write) {
    if (!atomic_load(&peers_own_entry(peers_of(line->lines))->caller_doorbell.armed)) {
        return;
    }
    const unsigned wanted = (to_read ? EPOLLIN : 0) | (to_write ? EPOLLOUT : 0);
    const unsigned standing = atomic_fetch_or(&line->awaited_events, wanted);
    if ((standing & wanted) != wanted) {
        loop_set_events(&line->watched, standing | wanted | EPOLLONESHOT);
    }
}

void line_note_error(struct line *line, int error) {
    int none = 0;
    if (error != EPIPE) {
        atomic_compare_exchange_strong(&line->error, &none, error);
    }
}

/* A reset discards what is unread, which a peer that has gone may have left for this rank. */
static void cut(struct line *line, const char *trouble) {
    break_line(line, trouble);
    if (!peer_is_gone(peers_of(line->lines), line->peer)) {
        tcp_reset(line->watched.socket);
    }
}

void line_cut(struct line *line, const char *trouble) {
    loop_lock();
    cut(line, trouble);
    loop_unlock();
}

static void check_line(struct line *line) {
    const int socket = line->watched.socket;
    const enum tcp_health health = tcp_monitor_check(&line->monitor, socket);
    if (health != HEALTH_GOOD) {
        overlay_report_stall(line->lines->overlay, line->peer);
    }
    if (health == HEALTH_CUT) {
        struct text trouble = {0};
        gossip_describe_cut(peers_of(line->lines), line->peer, &line->monitor, &trouble);
        cut(line, trouble.string);
    }
}

static void spill_if_late(struct line *line) {
    const int socket = line->watched.socket;
    if (line->lines->serve_plugin || !peer_is_gone(peers_of(line->lines), line->peer) ||
        line->spill.has_all || !(atomic_load(&line->spill.is_on) || tcp_state_of(socket).is_full)) {
        return;
    }
    line_note_error(line, spill_fill(&line->spill, socket));
    wake_caller(line->lines); /* the socket will not */
}

static void check_health(struct timer *timer) {
    struct lines *lines = CONTAINER_OF(timer, struct lines, timer);
    for (struct line *line = lines->all; line; line = line->next) {
        if (line->watched.socket >= 0 && !atomic_load(&line->is_broken)) {
            check_line(line);
            spill_if_late(line);
        }
    }
    timer_start(timer, TCP_CHECK_EVERY);
}

void line_hang_up(const struct line *line) {
    const int socket = atomic_load(&line->socket);
    if (socket >= 0) {
        shutdown(socket, SHUT_WR);
    }
}

void lines_hang_up(struct lines *lines) {
    loop_lock();
    lines->has_hung_up = true;
    for (const struct line *line = lines->all; line; line = line->next) {
        line_hang_up(line);
    }
    loop_unlock();
}

static bool is_delivering(const struct line *line) {
    const int socket = atomic_load(&line->socket);
    if (socket < 0 || atomic_load(&line->is_broken) ||
        peer_is_gone(peers_of(line->lines), line->peer)) {
        return false;
    }
    const struct tcp_state state = tcp_state_of(socket);
    return !state.is_closed && state.backlog == BACKLOG_MOVING && state.has_data_queued;
}

/* The list only grows, at its head, and a line that is added now has nothing to deliver. */
void lines_flush(struct lines *lines) {
    loop_lock();
    const struct line *first = lines->all;
    loop_unlock();
    for (const struct line *line = first; line; line = line->next) {
        bool has_waited = false;
        for (; is_delivering(line); has_waited = true) {
            clock_sleep(MILLISECOND);
        }
        if (has_waited && atomic_load(&line->is_broken) && line->trouble) {
            log_warn("the last sends may not have arrived, since %s", line->trouble);
        }
    }
}

static void survey_line(const struct line *line, struct link_states *states) {
    const int socket = line->watched.socket;
    if (socket < 0) {
        if (atomic_load(&line->was_requested) || atomic_load(&line->is_broken)) {
            rank_set_add(&states->busy, line->peer);
        }
        return;
    }
    const struct tcp_state state = tcp_state_of(socket);
    if (state.backlog == BACKLOG_MOVING || state.has_ended || atomic_load(&line->is_broken)) {
        rank_set_add(&states->busy, line->peer);
    }
    if (state.backlog == BACKLOG_HELD) {
        states->held_up[line->peer % WAIT_RECORD_PEERS] |= line_bit(line);
    }
    if (state.is_full) {
        states->full[line->peer % WAIT_RECORD_PEERS] |= line_bit(line);
    }
    states->acknowledged += state.bytes_acknowledged;
}

void lines_survey(struct lines *lines, struct link_states *states) {
    loop_lock();
    for (const struct line *line = lines->all; line; line = line->next) {
        survey_line(line, states);
    }
    loop_unlock();
}

rondo_status lines_open(struct lines *lines, struct overlay *overlay, bool serve_plugin) {
    struct line **of_peer = calloc((size_t)overlay->peers->rank_count, sizeof(struct line *));
    if (!of_peer) {
        return fail_no_memory("links");
    }
    loop_lock();
    lines->overlay = overlay;
    lines->serve_plugin = serve_plugin;
    lines->of_peer = of_peer;
    lines->service = overlay_service(overlay, SERVICE_LINES);
    lines->service.consider = consider;
    lines->service.admit = admit;
    service_open(&lines->service);
    lines->timer.on_due = check_health;
    timer_start(&lines->timer, TCP_CHECK_EVERY);
    loop_unlock();
    return RONDO_OK;
}

void lines_close(struct lines *lines) {
    if (!lines->overlay) {
        return;
    }
    loop_lock();
    service_close(&lines->service);
    timer_stop(&lines->timer);
    while (lines->all) {
        struct line *line = lines->all;
        lines->all = line->next;
        dial_cancel(&line->dial);
        loop_close(&line->watched);
        spill_free(&line->spill);
        free(line->trouble);
        free(line);
    }
    free(lines->of_peer);
    lines->overlay = NULL;
    loop_unlock();
}
