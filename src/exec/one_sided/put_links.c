#include "exec/one_sided/put_links.h"

#include "monitor/mismatch.h"

rondo_status put_link_open(struct put_links *links, int peer) {
    struct put_link *own = &links->by_peer[peer];
    if (atomic_load(&own->link)) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(links_connect(links->ends, peer, LINK_FOR_PUTS));
    own->peer = peer;
    TAILQ_INSERT_TAIL(&links->open, own, in_open);
    atomic_store(&own->link, &links->ends->by_peer[LINK_FOR_PUTS][peer]);
    return RONDO_OK;
}

/* ---- Sending ---- */

/* A packet's signature has its offset, its window's number, and its signal plus 1. */
static void send_packet(struct link *link, const struct put *put, struct put_cursor *cursor) {
    const size_t bytes = min_size(put->bytes - cursor->sent, link->slot_bytes);
    cursor->has_sent_all = cursor->sent + bytes == put->bytes;
    const struct signature signature = {.count = put->offset + cursor->sent,
                                        .call = put->window,
                                        .shape = cursor->has_sent_all ? put->signal + 1 : 0};
    struct link_message *message = link_next_message(link);
    message->bytes = (uint32_t)bytes;
    enum protocol protocol = bytes <= LINK_INLINE_BYTES ? PROTOCOL_INLINE : PROTOCOL_SLOT;
    if (link->endpoint && protocol == PROTOCOL_SLOT) {
        protocol = PROTOCOL_ADDRESS;
        message->address = put->data + cursor->sent;
    } else if (bytes > 0) {
        memcpy(protocol == PROTOCOL_INLINE ? message->payload : link_next_slot(link),
               put->data + cursor->sent, bytes);
    }
    if (link->endpoint) {
        link->endpoint->messages_sent++;
        link->endpoint->bytes_sent += bytes;
    }
    link_send(link, protocol, &signature);
    cursor->sent += bytes;
}

static enum run_outcome fail_put(const struct one_sided *own, const struct put *put,
                                 rondo_status status) {
    if (peer_is_gone(own->peers, put->peer)) {
        return one_sided_lose_put(own, put->peer, put->bytes) == RONDO_OK ? RUN_DONE : RUN_FAILED;
    }
    health_fail(own->health, status, rondo_last_error());
    return RUN_FAILED;
}

/* A put to another host is done once its data would outlive this process. */
enum run_outcome put_link_send(struct put_links *links, const struct put *put,
                               struct put_cursor *cursor) {
    const struct one_sided *own = links->one_sided;
    const bool is_gone = peer_is_gone(own->peers, put->peer);
    const rondo_status status = put_link_open(links, put->peer);
    if (status != RONDO_OK || (is_gone && cursor->sent == 0 && !cursor->has_sent_all)) {
        return fail_put(own, put, status);
    }
    struct link *link = links->by_peer[put->peer].link;
    struct endpoint *endpoint = link->endpoint;
    const bool is_finished = is_gone && (!endpoint || endpoint_is_finished(endpoint, OUTGOING));
    bool has_moved = false;
    for (int i = 0; i < LINK_DEPTH && !cursor->has_sent_all && link_has_room(link); i++) {
        send_packet(link, put, cursor);
        has_moved = true;
    }
    if (has_moved && !endpoint) {
        doorbell_wake(put_doorbell(own, put->peer));
    }
    const enum flow flow = endpoint ? endpoint_push(endpoint) : FLOW_WAITS;
    if (flow == FLOW_FAILED) {
        return fail_put(own, put, endpoint->status);
    }
    if (cursor->has_sent_all && (!endpoint || link_is_drained(link))) {
        return RUN_DONE;
    }
    if (has_moved || flow == FLOW_MOVED) {
        return RUN_ADVANCED;
    }
    return is_finished ? fail_put(own, put, RONDO_ERROR_PEER) : RUN_BLOCKED;
}

/* ---- Receiving ---- */

/* Nobody may need this link any more, so its trouble is left for a wait to report. */
static void note_trouble(const struct one_sided *own, struct put_link *link, rondo_status status) {
    struct failure *trouble = atomic_load(&link->trouble) ? NULL : malloc(sizeof *trouble);
    if (trouble) {
        trouble->status = status;
        snprintf(trouble->text, sizeof trouble->text, "%s", rondo_last_error());
        atomic_store(&link->trouble, trouble);
    } else if (!atomic_load(&link->trouble)) {
        health_fail(own->health, status, rondo_last_error());
    }
    doorbell_wake(&peers_own_entry(own->peers)->caller_doorbell);
}

static rondo_status refuse_packet(const struct one_sided *own, int peer, const char *what) {
    struct text text = {0};
    peer_name(own->peers, peer, &text);
    text_add(&text, " sent rank %d a put %s", own->peers->rank, what);
    status_remember(text.string);
    return RONDO_ERROR_MISMATCH;
}

/* Under the windows' lock. RONDO_IN_PROGRESS if it must stay in its link for now. */
static rondo_status write_data(const struct put_links *links, int peer, const struct link *link,
                               const struct link_message *message) {
    const struct one_sided *own = links->one_sided;
    const int rank = own->peers->rank;
    struct window *window = windows_find_number(own->windows, message->signature.call);
    if (!window) {
        return refuse_packet(own, peer, "that came after its window was deregistered");
    }
    const struct window_part *part = &window->parts[rank];
    const uint64_t offset = message->signature.count;
    if (offset > part->extent.bytes || message->bytes > part->extent.bytes - offset ||
        (links->staging && message->bytes > PUT_RING_PACKET_BYTES)) {
        return refuse_packet(own, peer, "that does not fit");
    }
    const char *data = link_payload(link, message);
    if (links->staging) {
        return staging_accept(links->staging, window, cuda_address(part->address) + offset, data,
                              message->bytes);
    }
    struct signal_board *board = one_sided_board(own, rank);
    if (!one_sided_claim(&board->landing_claim, board, rank)) {
        return RONDO_IN_PROGRESS;
    }
    memcpy(part->address + offset, data, message->bytes);
    STORE(board->landing_claim, 0);
    return RONDO_OK;
}

static void count_signal(const struct one_sided *own, int peer, unsigned signal) {
    struct signal_counts *counts = one_sided_counts(own, own->peers->rank, peer);
    const uint64_t arrived = LOAD(counts->arrived[signal]) + 1;
    STORE(counts->arrived[signal], arrived);
    if (LOAD(counts->is_gate_closed)) {
        const uint64_t wanted = LOAD(counts->wanted);
        if (wanted % RONDO_SIGNAL_COUNT == signal && wanted >> WANTED_SIGNAL_BITS <= arrived) {
            STORE(counts->is_gate_closed, false);
        }
    }
    doorbell_ring(&peers_own_entry(own->peers)->caller_doorbell);
}

/* False if the packet must stay in its link for now. */
static bool deliver(const struct put_links *links, struct put_link *own_link,
                    const struct link_message *message) {
    const struct one_sided *own = links->one_sided;
    const uint32_t shape = message->signature.shape;
    rondo_status status = RONDO_OK;
    if (shape > RONDO_SIGNAL_COUNT) {
        status = refuse_packet(own, own_link->peer, "with a signal that does not exist");
    } else if (message->bytes > 0) {
        pthread_mutex_lock(&own->windows->lock);
        status = write_data(links, own_link->peer, own_link->link, message);
        pthread_mutex_unlock(&own->windows->lock);
    }
    if (status == RONDO_IN_PROGRESS) {
        return false;
    }
    if (status != RONDO_OK) {
        note_trouble(own, own_link, status);
        atomic_store(&own_link->has_lost_data, true);
    } else if (shape > 0 && !atomic_load(&own_link->has_lost_data)) {
        count_signal(own, own_link->peer, shape - 1);
    }
    return true;
}

bool put_link_receive(struct put_links *links, struct put_link *own_link) {
    const struct one_sided *own = links->one_sided;
    struct link *link = own_link->link;
    struct endpoint *endpoint = link->endpoint;
    if (atomic_load(&own_link->has_ended)) {
        return false;
    }
    /* Looked at first: whatever the peer sent before it went is then there to be found. */
    bool has_ended = peer_is_gone(own->peers, own_link->peer) &&
                     (!endpoint || endpoint_is_finished(endpoint, INCOMING));
    const enum flow flow = endpoint && !link_peek(link) ? endpoint_pull(endpoint) : FLOW_WAITS;
    if (flow == FLOW_FAILED) {
        note_trouble(own, own_link, endpoint->status);
        has_ended = true;
    }
    bool has_moved = flow == FLOW_MOVED;
    for (int i = 0; i < LINK_DEPTH && link_peek(link); i++) {
        if (!deliver(links, own_link, link_front(link))) {
            return has_moved;
        }
        link_take(link);
        has_moved = true;
    }
    if (has_ended && !has_moved) {
        atomic_store(&own_link->has_ended, true);
        doorbell_wake(&peers_own_entry(own->peers)->caller_doorbell);
    }
    return has_moved;
}

/* ---- Waits ---- */

bool one_sided_has_heard_all(const struct one_sided *own, int peer) {
    const bool is_gone = peer_is_gone(own->peers, peer);
    const struct put_link *link = put_link_to(own, peer);
    if (!link) {
        return is_gone;
    }
    if (is_gone) {
        doorbell_ring(put_doorbell(own, own->peers->rank));
    }
    return atomic_load(&link->has_ended) || atomic_load(&link->trouble);
}

rondo_status one_sided_fail_wait(const struct one_sided *own, int peer, const char *call) {
    const struct put_link *link = put_link_to(own, peer);
    const struct failure *trouble = link ? atomic_load(&link->trouble) : NULL;
    return trouble ? health_fail(own->health, trouble->status, trouble->text)
                   : mismatch_fail_for_absence(own->health, peer, call, false);
}
