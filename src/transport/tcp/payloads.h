/*
 * The payloads of one direction of a link, from when their headers have passed until the messages
 * are finished. Those on different channels move at the same time, and helper threads may move
 * them. Only the thread that pushes and pulls calls these.
 */
#pragma once

#include "transport/tcp/helpers.h"
#include "transport/tcp/tcp_transport.h"

#define SMALLEST_HELPED_PAYLOAD (64 * KIB)

struct payload {
    struct tcp_header header;
    char *address;
    enum direction direction;
    struct link_socket *socket; /* NULL until it is needed */
    size_t counted;             /* what the owner has seen of `moved` */

    /* These go with the job. */
    struct helper_job job;
    size_t moved;
    bool has_ended;      /* the socket has */
    int64_t finished_at; /* 0 unless a helper moved the last byte */
};

struct payloads {
    struct link_socket *sockets[MOST_CHANNELS];
    struct payload ring[LINK_DEPTH];
    unsigned first;
    unsigned count;
    uint64_t helped_bytes; /* that helper threads have moved */
};

static inline struct payload *payloads_at(struct payloads *payloads, unsigned index) {
    return &payloads->ring[(payloads->first + index) % LINK_DEPTH];
}

static inline bool payload_is_finished(const struct payload *payload) {
    return payload->counted == payload->header.bytes;
}

/* Adds one, of which `moved` bytes have passed with the header. */
void payloads_add(struct payloads *payloads, const struct tcp_header *header, char *address,
                  size_t moved);

/* The first, if it is finished. It stays valid until the next is added. */
const struct payload *payloads_take(struct payloads *payloads);

/* Whether channel 0 is taken by a payload, so that no header can pass. */
bool payloads_block_headers(struct payloads *payloads);

/* NULL with the endpoint's `status` set. */
struct link_socket *payloads_socket(struct endpoint *endpoint, struct payloads *payloads,
                                    enum direction direction, int channel);

/* Moves or hands over each that can move. It does not give FLOW_ENDED: see `has_ended`. */
enum flow payloads_advance(struct endpoint *endpoint, struct payloads *payloads,
                           enum direction direction);

/* Whether a helper has one of them. */
bool payloads_are_handed_over(const struct payloads *payloads);

/* Afterwards no helper has any. They can still be advanced. */
void payloads_recall(struct payloads *payloads);
