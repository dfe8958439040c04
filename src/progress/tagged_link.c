#include "progress/tagged_link.h"

/* Up to this, a copy on the receiver's side costs less than a rendezvous. */
#define SMALLEST_RENDEZVOUS (16 * KIB)

rondo_status tagged_link_open(struct executor *executor, int peer, struct tagged_link **opened) {
    struct links *links = &executor->host.links;
    RETURN_IF_FAILED(links_connect(links, peer, LINK_FOR_TAGS));
    struct tagged_link *link = calloc(1, sizeof *link);
    if (!link) {
        return fail_no_memory("a link");
    }
    link->executor = executor;
    link->peer = peer;
    link->link = &links->by_peer[LINK_FOR_TAGS][peer];
    TAILQ_INIT(&link->new_sends);
    TAILQ_INIT(&link->ready_sends);
    TAILQ_INIT(&link->cleared_sends);
    TAILQ_INIT(&link->matched_receives);
    TAILQ_INIT(&link->cleared_receives);
    *opened = link;
    return RONDO_OK;
}

/* ---- Packets ---- */

static bool carries_data(enum packet packet) {
    return packet == PACKET_EAGER || packet == PACKET_DATA;
}

/* A packet's signature has the tag in place of a number, and the packet in place of a root. */
static struct signature sign(const struct operation *operation, enum packet packet) {
    return (struct signature){
        .count = operation->count,
        .call = operation->tag,
        .shape = signature_shape(KIND_SEND, operation->type, OP_COPY, (int)packet)};
}

/* An eager packet is one message, so that it can be taken whole. */
static bool goes_eagerly(const struct tagged_link *link, size_t bytes) {
    return bytes < SMALLEST_RENDEZVOUS && bytes <= link->link->slot_bytes;
}

/* Starts a run for the list's first task, and takes that off the list. */
static rondo_status start_run(struct tagged_link *link, enum direction direction,
                              struct task_list *tasks, enum packet packet) {
    struct packet_run *current = &link->runs[direction];
    struct executor *executor = link->executor;
    struct task *task = TAILQ_FIRST(tasks);
    struct operation *operation = &current->operation;
    if (carries_data(packet)) {
        *operation = task->operation;
    } else {
        *operation = (struct operation){
            .kind = KIND_SEND, .type = RONDO_UINT8, .op = OP_COPY, .root = link->peer};
    }
    operation->signature =
        direction == OUTGOING ? sign(&task->operation, packet) : link_front(link->link)->signature;

    const struct host_schedule *schedule;
    RETURN_IF_FAILED(plan_cache_find(&executor->plans, operation, &schedule));
    current->schedule = *schedule;
    current->schedule.links = executor->host.links.by_peer[LINK_FOR_TAGS];
    host_run_start(&current->run, &executor->host, &current->schedule, operation);
    if (!carries_data(packet)) {
        current->run.tracing = TRACING_DECLINED;
    } else if (task->traced) {
        host_run_take_span(&current->run, task->traced);
    }
    TAILQ_REMOVE(tasks, task, link);
    current->task = task;
    current->packet = packet;
    return RONDO_OK;
}

static rondo_status refuse_packet(const struct tagged_link *link) {
    return fail(RONDO_ERROR_PEER, "rank %d sent a message that belongs to no tagged transfer",
                link->peer);
}

/* Once the run is done, its task goes on to its next list. */
static rondo_status advance_run(struct tagged_link *link, enum direction direction,
                                struct tagged_moves *moves) {
    struct packet_run *current = &link->runs[direction];
    const enum run_outcome outcome = host_run_advance(&current->run);
    if (outcome == RUN_FAILED) {
        return current->run.status;
    }
    if (outcome == RUN_MISMATCH) {
        return refuse_packet(link);
    }
    moves->advanced |= outcome != RUN_BLOCKED;
    if (outcome == RUN_DONE) {
        struct task_list *next = &moves->finished;
        if (current->packet == PACKET_READY_TO_SEND) {
            next = &link->ready_sends;
        } else if (current->packet == PACKET_CLEAR_TO_SEND) {
            next = &link->cleared_receives;
        }
        TAILQ_INSERT_TAIL(next, current->task, link);
        current->task = NULL;
    }
    return RONDO_OK;
}

/* ---- Sending ---- */

/* Data comes last, since it keeps the link longest. This starts nothing if nothing waits. */
static rondo_status start_next_packet(struct tagged_link *link) {
    if (!TAILQ_EMPTY(&link->matched_receives)) {
        return start_run(link, OUTGOING, &link->matched_receives, PACKET_CLEAR_TO_SEND);
    }
    if (!TAILQ_EMPTY(&link->new_sends)) {
        const size_t bytes = TAILQ_FIRST(&link->new_sends)->operation.input_bytes;
        return start_run(link, OUTGOING, &link->new_sends,
                         goes_eagerly(link, bytes) ? PACKET_EAGER : PACKET_READY_TO_SEND);
    }
    if (!TAILQ_EMPTY(&link->cleared_sends)) {
        return start_run(link, OUTGOING, &link->cleared_sends, PACKET_DATA);
    }
    return RONDO_OK;
}

rondo_status tagged_link_push(struct tagged_link *link, struct tagged_moves *moves) {
    const struct packet_run *current = &link->runs[OUTGOING];
    do {
        if (!current->task) {
            RETURN_IF_FAILED(start_next_packet(link));
        }
        if (!current->task) {
            break;
        }
        RETURN_IF_FAILED(advance_run(link, OUTGOING, moves));
    } while (!current->task);
    return RONDO_OK;
}

/* ---- Receiving ---- */

bool tagged_link_awaits_packet(const struct tagged_link *link) {
    return link->runs[INCOMING].task || !TAILQ_EMPTY(&link->ready_sends) ||
           !TAILQ_EMPTY(&link->cleared_receives);
}

/* The peer may answer a packet before the network has told this rank that it has left. */
static bool is_sending(const struct tagged_link *link, enum packet packet) {
    return link->runs[OUTGOING].task && link->runs[OUTGOING].packet == packet;
}

static rondo_status clear_send(struct tagged_link *link, uint32_t tag, struct tagged_moves *moves) {
    struct task *task;
    TAILQ_FOREACH(task, &link->ready_sends, link) {
        if (task->operation.tag == tag) {
            break;
        }
    }
    if (task) {
        task->is_matched = true;
        TAILQ_REMOVE(&link->ready_sends, task, link);
        TAILQ_INSERT_TAIL(&link->cleared_sends, task, link);
    } else if (!link->has_ended[OUTGOING]) {
        return is_sending(link, PACKET_READY_TO_SEND) ? RONDO_OK : refuse_packet(link);
    }
    link_take(link->link);
    moves->advanced = true;
    return RONDO_OK;
}

static rondo_status receive_data(struct tagged_link *link, struct tagged_moves *moves) {
    if (TAILQ_EMPTY(&link->cleared_receives)) {
        return is_sending(link, PACKET_CLEAR_TO_SEND) ? RONDO_OK : refuse_packet(link);
    }
    RETURN_IF_FAILED(start_run(link, INCOMING, &link->cleared_receives, PACKET_DATA));
    return advance_run(link, INCOMING, moves);
}

static rondo_status read_envelope(const struct tagged_link *link,
                                  const struct link_message *message, struct tagged_moves *moves) {
    const struct signature *signature = &message->signature;
    const bool is_eager = signature_root(signature) == PACKET_EAGER;
    if (signature_type(signature) >= TYPE_COUNT ||
        (is_eager && !(goes_eagerly(link, signature->count) &&
                       goes_eagerly(link, signature_bytes(signature))))) {
        return refuse_packet(link);
    }
    moves->has_envelope = true;
    moves->envelope = (struct envelope){.source = link->peer,
                                        .tag = signature->call,
                                        .type = (rondo_type)signature_type(signature),
                                        .count = signature->count,
                                        .is_eager = is_eager,
                                        .data = link_payload(link->link, message)};
    return RONDO_OK;
}

rondo_status tagged_link_pull(struct tagged_link *link, struct tagged_moves *moves) {
    if (link->runs[INCOMING].task) {
        return advance_run(link, INCOMING, moves);
    }
    struct endpoint *endpoint = link->link->endpoint;
    if (endpoint && !link_peek(link->link)) {
        const enum flow flow = endpoint_pull(endpoint);
        if (flow == FLOW_FAILED) {
            return endpoint->status;
        }
        moves->advanced |= flow == FLOW_MOVED;
    }
    const struct link_message *message = link_peek(link->link);
    if (!message) {
        return RONDO_OK;
    }
    switch (signature_root(&message->signature)) {
    case PACKET_EAGER:
    case PACKET_READY_TO_SEND:
        return read_envelope(link, message, moves);
    case PACKET_CLEAR_TO_SEND:
        return clear_send(link, message->signature.call, moves);
    case PACKET_DATA:
        return receive_data(link, moves);
    default:
        return refuse_packet(link);
    }
}

void tagged_link_take(struct tagged_link *link) {
    link_take(link->link);
}

/* ---- A peer that is gone ---- */

bool tagged_link_is_finished(const struct tagged_link *link, enum direction direction) {
    struct endpoint *endpoint = link->link->endpoint;
    return peer_is_gone(link->executor->peers, link->peer) &&
           (!endpoint || endpoint_is_finished(endpoint, direction));
}

/* A receive's data may have come though its answer seemed not to leave, so only that end counts. */
void tagged_link_end(struct tagged_link *link, enum direction direction, struct task_list *lost) {
    struct packet_run *current = &link->runs[direction];
    link->has_ended[direction] = true;
    if (current->task) {
        links_recall(&link->executor->host.links);
        const bool clears = current->packet == PACKET_CLEAR_TO_SEND;
        struct task_list *next = clears ? &link->cleared_receives : lost;
        TAILQ_INSERT_TAIL(next, current->task, link);
        current->task = NULL;
    }
    TAILQ_CONCAT(lost, &link->ready_sends, link);
    if (direction == OUTGOING) {
        TAILQ_CONCAT(lost, &link->cleared_sends, link);
        TAILQ_CONCAT(lost, &link->new_sends, link);
        TAILQ_CONCAT(&link->cleared_receives, &link->matched_receives, link);
    } else {
        TAILQ_CONCAT(lost, &link->cleared_receives, link);
    }
}
