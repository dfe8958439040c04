/*
 * One rank's end of the link that carries its tagged transfers with one peer.
 *
 * A small send goes eagerly, with its data. A large one goes by rendezvous: the sender says that it
 * is ready, the receiver answers once a receive has matched, and then the data follows. So whatever
 * is at the front of the link can be taken, and no transfer holds up one with another tag.
 *
 * Each packet is a run of the host executor, and the messages of two runs never interleave.
 */
#pragma once

#include "exec/executor.h"

enum packet {
    PACKET_EAGER,
    PACKET_READY_TO_SEND,
    PACKET_CLEAR_TO_SEND, /* for the oldest send with its tag that is ready */
    PACKET_DATA           /* these come in the order in which they were cleared */
};

/* What a receive is matched against. */
struct envelope {
    int source;
    uint32_t tag;
    rondo_type type;
    size_t count;
    bool is_eager;
    const char *data; /* if it is eager */
};

struct packet_run {
    struct task *task; /* NULL if there is no run */
    enum packet packet;
    struct operation operation;
    struct host_schedule schedule;
    struct host_run run;
};

struct tagged_link {
    struct executor *executor;
    int peer;
    struct link *link;

    /* Each task is in one of these, or in a run. */
    struct task_list new_sends;
    struct task_list ready_sends;
    struct task_list cleared_sends;
    struct task_list matched_receives;
    struct task_list cleared_receives;
    struct packet_run runs[DIRECTIONS];
    bool has_ended[DIRECTIONS]; /* the peer is gone, and nothing more will move */

    /* These are the matcher's. */
    size_t posted_receives; /* that name this peer */
    bool was_absence_reported;
    TAILQ_ENTRY(tagged_link) in_matcher;
};

/* What a push or a pull has done. */
struct tagged_moves {
    bool advanced;
    struct task_list finished;
    bool has_envelope; /* it stays at the front until tagged_link_take */
    struct envelope envelope;
};

/* The caller frees it. */
rondo_status tagged_link_open(struct executor *executor, int peer, struct tagged_link **opened);

/* Whether a task of the link's own waits for a packet. */
bool tagged_link_awaits_packet(const struct tagged_link *link);

/* Neither waits. A pull deals with one packet at most. */
rondo_status tagged_link_push(struct tagged_link *link, struct tagged_moves *moves);
rondo_status tagged_link_pull(struct tagged_link *link, struct tagged_moves *moves);
void tagged_link_take(struct tagged_link *link);

/* Ask before a push or a pull. If that then moves nothing, nothing ever will. */
bool tagged_link_is_finished(const struct tagged_link *link, enum direction direction);

/* Gives up that direction, and adds the tasks that needed it to `lost`. */
void tagged_link_end(struct tagged_link *link, enum direction direction, struct task_list *lost);
