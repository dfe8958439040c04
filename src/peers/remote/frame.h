/*
 * What hosts tell each other about a communicator's ranks. On the wire a frame is its length and
 * kind, a bit for each word of its body, and the words that are not zero. So no length inside a
 * frame comes from the wire. Only ranks of one release speak it to each other.
 */
#pragma once

#include "peers/peer_table.h"

enum frame_kind {
    FRAME_GOODBYE, /* the connection ends, but not because its process does */
    FRAME_REFUSAL,
    FRAME_MAILBOX,
    FRAME_STATE,
    FRAME_HEARTBEAT,
    FRAME_QUERY,
    FRAME_CLOCK,
    FRAME_GREETING, /* opens a liveness connection, whose caller will say goodbye */
    FRAME_KINDS
};

/* Who a rank is, and the last two posts in its mailbox. */
struct mailbox_frame {
    int32_t rank;
    int32_t pid;
    int32_t device;
    uint32_t post_count;
    uint64_t pid_scope;
    uint64_t host_token;
    char host[HOST_NAME_BYTES];
    char comm_name[COMM_NAME_BYTES];
    char posts[2][ALL_GATHER_BYTES]; /* the latest first */
};

/* Each field changes once, but for `cause_state`, which only rises. */
struct peer_state {
    uint16_t presence;
    uint8_t has_ended;
    uint8_t is_out_of_step;
    uint32_t cause_state;
};

struct state_frame {
    int32_t rank;
    int32_t status;
    struct peer_state state;
    uint32_t bundle_count;
    uint8_t refuses_calls;
    alignas(uint64_t) char failure[STATUS_TEXT_BYTES];
    char child_failure[STATUS_TEXT_BYTES];
    char cause[PEERS_TEXT_BYTES];
};

/* A sign of life, with the rank's latest calls and its wait record. */
struct heartbeat_frame {
    int32_t rank;
    uint32_t serial;
    uint32_t latest_call;
    uint32_t bundle_count;
    uint16_t is_for_all; /* else for its neighbours alone */
    uint8_t is_waiting;
    uint8_t is_of_executions; /* the calls are, since some rank has captured one */
    struct signature calls[HISTORY_LENGTH - 1]; /* the latest first; zeros if forgotten */
    struct wait_record wait;                    /* its times are ages */
};

struct query_frame {
    uint32_t is_history_query;
    uint32_t hops;
};

struct clock_frame {
    uint64_t is_answer;
    int64_t asked_at;    /* by the asker's clock */
    int64_t answered_at; /* by rank 0's clock, as the answerer knows it */
    int64_t error;       /* of the sender's knowledge of that clock */
};

struct frame {
    enum frame_kind kind;
    union {
        uint64_t body; /* its first word */
        char refusal[PEERS_TEXT_BYTES];
        struct mailbox_frame mailbox;
        struct state_frame state;
        struct heartbeat_frame heartbeat;
        struct query_frame query;
        struct clock_frame clock;
    };
};

enum {
    FRAME_WIRE_BYTES = sizeof(struct frame) + sizeof(struct frame) / 64 + 8, /* at most */
    FRAME_IS_INCOMPLETE = 0,
    FRAME_IS_MALFORMED = -1
};

/* Gives it a body of zeros. */
void frame_start(struct frame *frame, enum frame_kind kind);

size_t frame_encode(const struct frame *frame, uint8_t wire[FRAME_WIRE_BYTES]);

/* Gives the bytes used. Then every rank in the frame is below `rank_count`, and every text ends. */
int frame_decode(const uint8_t *wire, size_t bytes, int rank_count, struct frame *frame);
