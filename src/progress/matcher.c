#include "progress/matcher.h"

#include "monitor/mismatch.h"
#include "progress/request.h"
#include "progress/tagged_link.h"

#include <inttypes.h>
#include <string.h>

struct unexpected_message {
    struct envelope envelope;
    TAILQ_ENTRY(unexpected_message) link;
    char data[];
};

void matcher_init(struct matcher *matcher, struct executor *executor, task_ender *end_task,
                  void *owner) {
    *matcher = (struct matcher){.executor = executor, .end_task = end_task, .owner = owner};
    TAILQ_INIT(&matcher->tasks);
    TAILQ_INIT(&matcher->posted);
    TAILQ_INIT(&matcher->unexpected);
    TAILQ_INIT(&matcher->links);
}

void matcher_free(struct matcher *matcher) {
    FOR_EACH_REMOVABLE(struct unexpected_message, message, &matcher->unexpected, link) {
        free(message);
    }
    FOR_EACH_REMOVABLE(struct tagged_link, link, &matcher->links, in_matcher) {
        free(link);
    }
    free((void *)matcher->links_by_peer);
}

/* ---- Words ---- */

/* Of the ranks that are gone, one that did not leave in good order if there is one. Or else -1. */
static int find_gone_rank(const struct peer_table *peers) {
    int found = -1;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        const enum presence presence = atomic_load(&peers->entries[rank].liveness.presence);
        if (presence > PRESENCE_HERE && presence != PRESENCE_LEFT) {
            return rank;
        }
        found = presence == PRESENCE_LEFT ? rank : found;
    }
    return found;
}

static struct signature signature_of(rondo_type type, size_t count) {
    return (struct signature){.count = count,
                              .shape = signature_shape(KIND_SEND, type, OP_COPY, 0)};
}

/* Adds, say, "recv with tag 7 (transfer of 4 int8)". */
static void name_task(const struct task *task, struct text *text) {
    const struct operation *operation = &task->operation;
    const struct signature signature = signature_of(operation->type, operation->count);
    text_add(text, "%s%s with tag %" PRIu32 " (", kind_table[operation->kind].name,
             operation->root == RONDO_ANY_RANK ? " from any rank" : "", operation->tag);
    signature_describe(&signature, text);
    text_add(text, ")");
}

/* ---- Ending tasks ---- */

static void end_task(struct matcher *matcher, struct task *task, rondo_status status) {
    if (status == RONDO_OK && task->operation.source) {
        *task->operation.source = task->operation.root;
    }
    TAILQ_REMOVE(&matcher->tasks, task, in_matcher);
    if (task->traced) {
        host_trace_free(task->traced);
    }
    matcher->end_task(matcher->owner, task, status);
}

static void unpost(struct matcher *matcher, struct task *task) {
    const int peer = task->operation.root;
    TAILQ_REMOVE(&matcher->posted, task, link);
    if (peer == RONDO_ANY_RANK) {
        matcher->posted_for_any_rank--;
    } else if (peer != matcher->executor->rank) {
        matcher->links_by_peer[peer]->posted_receives--;
    }
}

/* The communicator has failed, so the lists that the tasks are in will never be read again. */
static void fail_all(struct matcher *matcher, rondo_status status) {
    links_recall(&matcher->executor->host.links);
    while (!matcher_is_idle(matcher)) {
        end_task(matcher, TAILQ_FIRST(&matcher->tasks), status);
    }
}

/* A receive that nobody waits for may well outlast its peer, so that alone is no news. */
static void fail_for_absence(struct matcher *matcher, struct task *task, int peer) {
    struct executor *executor = matcher->executor;
    struct tagged_link *link = matcher->links_by_peer[peer];
    const bool has_left =
        atomic_load(&executor->peers->entries[peer].liveness.presence) == PRESENCE_LEFT;
    const bool is_idle = task->operation.kind == KIND_RECV && !request_is_awaited(task->request);
    const bool is_news = !link->was_absence_reported && !(has_left && is_idle);
    link->was_absence_reported |= is_news;
    struct text name = {0};
    name_task(task, &name);
    end_task(matcher, task, health_explain_absence(executor->health, peer, name.string, is_news));
}

static void cancel(struct matcher *matcher, struct task *task, const char *reason) {
    struct text text = {0};
    name_task(task, &text);
    text_add(&text, " was canceled%s", reason);
    status_remember(text.string);
    unpost(matcher, task);
    end_task(matcher, task, RONDO_ERROR_CANCELED);
}

/* ---- Matching ---- */

static bool matches(const struct task *receive, const struct envelope *envelope) {
    const struct operation *operation = &receive->operation;
    return operation->tag == envelope->tag &&
           (operation->root == envelope->source || operation->root == RONDO_ANY_RANK);
}

/* A span has one peer, so that of a receive from any rank is opened only once it has matched. */
static void begin_span(struct task *task) {
    const int peer = task->operation.root;
    if (trace_is_on() && !task->traced && peer != RONDO_ANY_RANK && peer != task->executor->rank) {
        task->traced = host_trace_begin(&task->executor->host, &task->operation);
    }
}

/* The receive is not posted. */
static rondo_status deliver(struct matcher *matcher, struct task *task,
                            const struct envelope *envelope) {
    struct executor *executor = matcher->executor;
    struct operation *operation = &task->operation;
    const struct rank_call sender = {envelope->source,
                                     signature_of(envelope->type, envelope->count)};
    const struct rank_call receiver = {executor->rank,
                                       signature_of(operation->type, operation->count)};
    if (!signature_agrees(&sender.signature, &receiver.signature)) {
        return mismatch_fail_on_tag(executor->health, envelope->tag, &sender, &receiver);
    }
    operation->root = envelope->source;
    task->is_matched = true;
    begin_span(task);
    if (!envelope->is_eager) {
        TAILQ_INSERT_TAIL(&matcher->links_by_peer[envelope->source]->matched_receives, task, link);
        return RONDO_OK;
    }
    if (operation->output_bytes > 0) {
        memmove(operation->output, envelope->data, operation->output_bytes);
    }
    if (task->traced) {
        host_trace_end(task->traced);
    }
    end_task(matcher, task, RONDO_OK);
    return RONDO_OK;
}

static rondo_status keep(struct matcher *matcher, const struct envelope *envelope) {
    const size_t bytes =
        envelope->is_eager ? envelope->count * type_table[envelope->type].bytes : 0;
    struct unexpected_message *message = malloc(sizeof *message + bytes);
    if (!message) {
        return fail_no_memory("a message that came before its receive");
    }
    if (bytes > 0) {
        memcpy(message->data, envelope->data, bytes);
    }
    message->envelope = *envelope;
    message->envelope.data = message->data;
    TAILQ_INSERT_TAIL(&matcher->unexpected, message, link);
    return RONDO_OK;
}

static rondo_status match_send(struct matcher *matcher, const struct envelope *envelope) {
    struct task *task;
    TAILQ_FOREACH(task, &matcher->posted, link) {
        if (matches(task, envelope)) {
            unpost(matcher, task);
            return deliver(matcher, task, envelope);
        }
    }
    return keep(matcher, envelope);
}

static rondo_status match_receive(struct matcher *matcher, struct task *task) {
    const int peer = task->operation.root;
    struct unexpected_message *message;
    TAILQ_FOREACH(message, &matcher->unexpected, link) {
        if (matches(task, &message->envelope)) {
            TAILQ_REMOVE(&matcher->unexpected, message, link);
            const rondo_status status = deliver(matcher, task, &message->envelope);
            free(message);
            return status;
        }
    }
    TAILQ_INSERT_TAIL(&matcher->posted, task, link);
    if (peer == RONDO_ANY_RANK) {
        matcher->posted_for_any_rank++;
    } else if (peer != matcher->executor->rank) {
        matcher->links_by_peer[peer]->posted_receives++;
    }
    if (request_is_canceled(task->request)) {
        cancel(matcher, task, "");
    }
    return RONDO_OK;
}

/* ---- New tasks ---- */

static rondo_status open_link(struct matcher *matcher, int peer) {
    struct executor *executor = matcher->executor;
    if (peer != executor->rank && !matcher->links_by_peer[peer]) {
        RETURN_IF_FAILED(tagged_link_open(executor, peer, &matcher->links_by_peer[peer]));
        TAILQ_INSERT_TAIL(&matcher->links, matcher->links_by_peer[peer], in_matcher);
        matcher->link_count++;
    }
    return RONDO_OK;
}

static rondo_status open_links(struct matcher *matcher, int peer) {
    const int rank_count = matcher->executor->rank_count;
    if (!matcher->links_by_peer) {
        matcher->links_by_peer = calloc((size_t)rank_count, sizeof(struct tagged_link *));
        if (!matcher->links_by_peer) {
            return fail_no_memory("links");
        }
    }
    if (peer != RONDO_ANY_RANK) {
        return open_link(matcher, peer);
    }
    for (int rank = 0; matcher->link_count < rank_count - 1; rank++) {
        RETURN_IF_FAILED(open_link(matcher, rank));
    }
    return RONDO_OK;
}

static rondo_status send_to_self(struct matcher *matcher, struct task *task) {
    const struct operation *operation = &task->operation;
    const struct envelope envelope = {.source = operation->root,
                                      .tag = operation->tag,
                                      .type = operation->type,
                                      .count = operation->count,
                                      .is_eager = true,
                                      .data = operation->input};
    RETURN_IF_FAILED(match_send(matcher, &envelope));
    end_task(matcher, task, RONDO_OK);
    return RONDO_OK;
}

static rondo_status start_task(struct matcher *matcher, struct task *task) {
    const struct operation *operation = &task->operation;
    RETURN_IF_FAILED(health_status(matcher->executor->health));
    RETURN_IF_FAILED(open_links(matcher, operation->root));
    begin_span(task);
    if (operation->kind == KIND_RECV) {
        return match_receive(matcher, task);
    }
    if (operation->root == matcher->executor->rank) {
        return send_to_self(matcher, task);
    }
    if (peer_is_gone(matcher->executor->peers, operation->root)) {
        fail_for_absence(matcher, task, operation->root);
    } else {
        TAILQ_INSERT_TAIL(&matcher->links_by_peer[operation->root]->new_sends, task, link);
    }
    return RONDO_OK;
}

static void fail_communicator(struct matcher *matcher, rondo_status status) {
    fail_all(matcher, health_fail(matcher->executor->health, status, rondo_last_error()));
}

void matcher_add(struct matcher *matcher, struct task *task) {
    TAILQ_INSERT_TAIL(&matcher->tasks, task, in_matcher);
    const rondo_status status = start_task(matcher, task);
    if (status != RONDO_OK) {
        fail_communicator(matcher, status);
    }
}

/* ---- Advancing ---- */

static bool needs_link(const struct matcher *matcher, const struct tagged_link *link,
                       enum direction direction) {
    if (direction == OUTGOING) {
        return link->runs[OUTGOING].task || !TAILQ_EMPTY(&link->new_sends) ||
               !TAILQ_EMPTY(&link->cleared_sends) || !TAILQ_EMPTY(&link->matched_receives);
    }
    return link->posted_receives > 0 || tagged_link_awaits_packet(link) ||
           (matcher->posted_for_any_rank > 0 && !link->has_ended[INCOMING]);
}

/* Fails what needs that direction of the link. The communicator goes on without it. */
static rondo_status end_link(struct matcher *matcher, struct tagged_link *link,
                             enum direction direction) {
    struct health *health = matcher->executor->health;
    mismatch_check(health); /* the peer may have left because it thought that it was done */
    RETURN_IF_FAILED(health_status(health));
    struct task_list lost = TAILQ_HEAD_INITIALIZER(lost);
    tagged_link_end(link, direction, &lost);
    FOR_EACH_REMOVABLE(struct task, task, &matcher->posted, link) {
        if (direction == INCOMING && task->operation.root == link->peer) {
            unpost(matcher, task);
            TAILQ_INSERT_TAIL(&lost, task, link);
        }
    }
    FOR_EACH_REMOVABLE(struct task, task, &lost, link) {
        fail_for_absence(matcher, task, link->peer);
    }
    return RONDO_OK;
}

static rondo_status advance_link(struct matcher *matcher, struct tagged_link *link,
                                 enum direction direction, bool *advanced) {
    if (!needs_link(matcher, link, direction)) {
        return RONDO_OK;
    }
    if (link->has_ended[direction]) {
        *advanced = true;
        return end_link(matcher, link, direction);
    }
    const bool is_finished = tagged_link_is_finished(link, direction);
    struct tagged_moves moves = {.finished = TAILQ_HEAD_INITIALIZER(moves.finished)};
    rondo_status status =
        direction == OUTGOING ? tagged_link_push(link, &moves) : tagged_link_pull(link, &moves);
    FOR_EACH_REMOVABLE(struct task, task, &moves.finished, link) {
        end_task(matcher, task, RONDO_OK);
    }
    /* As when the peer has died while this rank read its buffer in place. */
    if (status == RONDO_ERROR_PEER && peer_is_gone(matcher->executor->peers, link->peer)) {
        *advanced = true;
        return end_link(matcher, link, direction);
    }
    if (moves.has_envelope) {
        status = match_send(matcher, &moves.envelope);
        tagged_link_take(link);
    }
    const bool has_moved = moves.advanced || moves.has_envelope;
    *advanced |= has_moved || is_finished;
    const bool has_ended = status == RONDO_OK && is_finished && !has_moved;
    return has_ended ? end_link(matcher, link, direction) : status;
}

/* The link that has served a receive from any rank goes last, so that it starves no other. */
static rondo_status advance_links(struct matcher *matcher, bool *advanced) {
    RETURN_IF_FAILED(health_status(matcher->executor->health));
    struct tagged_link *served = NULL;
    struct tagged_link *link;
    TAILQ_FOREACH(link, &matcher->links, in_matcher) {
        const size_t posted_before = matcher->posted_for_any_rank;
        RETURN_IF_FAILED(advance_link(matcher, link, INCOMING, advanced));
        RETURN_IF_FAILED(advance_link(matcher, link, OUTGOING, advanced));
        served = !served && matcher->posted_for_any_rank < posted_before ? link : served;
    }
    if (served) {
        TAILQ_REMOVE(&matcher->links, served, in_matcher);
        TAILQ_INSERT_TAIL(&matcher->links, served, in_matcher);
    }
    return RONDO_OK;
}

static bool have_all_links_ended(const struct matcher *matcher) {
    const struct tagged_link *link;
    TAILQ_FOREACH(link, &matcher->links, in_matcher) {
        if (!link->has_ended[INCOMING]) {
            return false;
        }
    }
    return matcher->link_count > 0;
}

/* Ends the posted receives that are not wanted any more, or that no rank is left to serve. */
static bool end_posted_receives(struct matcher *matcher, bool is_closing) {
    const unsigned cancellations = request_cancellations();
    const bool are_all_gone = matcher->posted_for_any_rank > 0 && have_all_links_ended(matcher);
    if (!is_closing && !are_all_gone && cancellations == matcher->cancellations_seen) {
        return false;
    }
    matcher->cancellations_seen = cancellations;
    bool has_ended_any = false;
    FOR_EACH_REMOVABLE(struct task, task, &matcher->posted, link) {
        if (request_is_canceled(task->request)) {
            cancel(matcher, task, "");
        } else if (is_closing) {
            cancel(matcher, task, ", since its communicator was finalized or destroyed");
        } else if (are_all_gone && task->operation.root == RONDO_ANY_RANK) {
            unpost(matcher, task);
            fail_for_absence(matcher, task, find_gone_rank(matcher->executor->peers));
        } else {
            continue;
        }
        has_ended_any = true;
    }
    return has_ended_any;
}

bool matcher_advance(struct matcher *matcher) {
    /* Read first: a receive whose message had come by then is not canceled. */
    const bool is_closing = atomic_load(&matcher->is_closing);
    bool advanced = false;
    const rondo_status status = advance_links(matcher, &advanced);
    if (status != RONDO_OK) {
        fail_communicator(matcher, status);
        return true;
    }
    return end_posted_receives(matcher, is_closing && !advanced) || advanced;
}

/* ---- Long waits ---- */

static void add_possible_senders(const struct matcher *matcher, struct rank_set *ranks) {
    const struct tagged_link *link;
    TAILQ_FOREACH(link, &matcher->links, in_matcher) {
        if (!link->has_ended[INCOMING]) {
            rank_set_add(ranks, link->peer);
        }
    }
    if (matcher->link_count == 0) {
        rank_set_add(ranks, matcher->executor->rank);
    }
}

void matcher_add_blockers(const struct matcher *matcher, struct rank_set *blockers) {
    const struct task *task;
    TAILQ_FOREACH(task, &matcher->tasks, in_matcher) {
        if (task->operation.root != RONDO_ANY_RANK) {
            rank_set_add(blockers, task->operation.root);
        }
    }
    if (matcher->posted_for_any_rank > 0) {
        add_possible_senders(matcher, blockers);
    }
}

void matcher_describe_wait(const struct matcher *matcher, const struct task *task,
                           struct wait_record *record) {
    struct text name = {0};
    name_task(task, &name);
    record->blocker = task->operation.root;
    if (task->operation.root == RONDO_ANY_RANK) {
        struct rank_set senders = {0};
        add_possible_senders(matcher, &senders);
        record->blocker = rank_set_next(&senders, 0);
        const int gone = find_gone_rank(matcher->executor->peers);
        if (gone >= 0) {
            /* It may be the one that was to send. */
            text_add(&name, ", with rank %d gone,", gone);
        }
    }
    record->suspect = record->blocker;
    record->suspect_has_called = task->is_matched;
    snprintf(record->call, sizeof record->call, "%.*s", (int)sizeof record->call - 1, name.string);
}
