#include "peers/remote/frame.h"

#include <string.h>

enum {
    WORD = sizeof(uint64_t)
};

struct header {
    uint16_t bytes; /* of the whole frame */
    uint16_t kind;
};

static const size_t body_words[FRAME_KINDS] = {
    [FRAME_REFUSAL] = PEERS_TEXT_BYTES / WORD,
    [FRAME_MAILBOX] = sizeof(struct mailbox_frame) / WORD,
    [FRAME_STATE] = sizeof(struct state_frame) / WORD,
    [FRAME_HEARTBEAT] = sizeof(struct heartbeat_frame) / WORD,
    [FRAME_QUERY] = sizeof(struct query_frame) / WORD,
    [FRAME_CLOCK] = sizeof(struct clock_frame) / WORD};

void frame_start(struct frame *frame, enum frame_kind kind) {
    frame->kind = kind;
    memset((char *)frame + offsetof(struct frame, body), 0, body_words[kind] * WORD);
}

size_t frame_encode(const struct frame *frame, uint8_t wire[FRAME_WIRE_BYTES]) {
    const char *body = (const char *)frame + offsetof(struct frame, body);
    const size_t word_count = body_words[frame->kind];
    uint8_t *bits = wire + sizeof(struct header);
    size_t bytes = sizeof(struct header) + divide_up(word_count, 8);
    memset(wire, 0, bytes);
    for (size_t i = 0; i < word_count; i++) {
        uint64_t word;
        memcpy(&word, body + i * WORD, WORD);
        if (word != 0) {
            bits[i / 8] |= (uint8_t)(1 << i % 8);
            memcpy(wire + bytes, &word, WORD);
            bytes += WORD;
        }
    }
    const struct header header = {(uint16_t)bytes, (uint16_t)frame->kind};
    memcpy(wire, &header, sizeof header);
    return bytes;
}

static bool is_rank(int rank, int rank_count) {
    return rank >= 0 && rank < rank_count;
}

static bool is_age(int64_t age) {
    return age >= 0 && age < INT64_MAX / 4;
}

static bool is_time(int64_t time) {
    return time >= 0 && time < INT64_MAX / 2;
}

static bool is_bool(const void *byte) {
    return *(const uint8_t *)byte <= 1;
}

#define ENDS(text) (memchr(text, '\0', sizeof(text)) != NULL)

static bool is_sound(const struct frame *frame, int rank_count) {
    const struct wait_record *wait = &frame->heartbeat.wait;
    const struct state_frame *state = &frame->state;
    switch (frame->kind) {
    case FRAME_REFUSAL:
        return ENDS(frame->refusal);
    case FRAME_MAILBOX:
        return is_rank(frame->mailbox.rank, rank_count) && ENDS(frame->mailbox.host) &&
               ENDS(frame->mailbox.comm_name);
    case FRAME_STATE:
        return is_rank(state->rank, rank_count) && state->state.presence >= PRESENCE_HERE &&
               state->state.presence <= PRESENCE_UNREACHABLE && state->status >= RONDO_OK &&
               state->status <= RONDO_ERROR_INTERNAL && ENDS(state->failure) &&
               ENDS(state->child_failure) && ENDS(state->cause);
    case FRAME_HEARTBEAT:
        return is_rank(frame->heartbeat.rank, rank_count) && is_rank(wait->blocker, rank_count) &&
               is_rank(wait->suspect, rank_count) && ENDS(wait->call) && is_age(wait->since) &&
               is_age(wait->settled_since) && is_age(wait->looked_at) &&
               is_bool(&wait->suspect_has_called) && is_bool(&wait->is_settled);
    case FRAME_CLOCK:
        return is_time(frame->clock.asked_at) && is_time(frame->clock.answered_at) &&
               is_age(frame->clock.error);
    default:
        return true;
    }
}

int frame_decode(const uint8_t *wire, size_t bytes, int rank_count, struct frame *frame) {
    struct header header;
    if (bytes < sizeof header) {
        return FRAME_IS_INCOMPLETE;
    }
    memcpy(&header, wire, sizeof header);
    if (header.kind >= FRAME_KINDS || header.bytes > FRAME_WIRE_BYTES) {
        return FRAME_IS_MALFORMED;
    }
    if (bytes < header.bytes) {
        return FRAME_IS_INCOMPLETE;
    }
    frame_start(frame, header.kind);
    char *body = (char *)frame + offsetof(struct frame, body);
    const size_t word_count = body_words[header.kind];
    const uint8_t *bits = wire + sizeof header;
    size_t used = sizeof header + divide_up(word_count, 8);
    for (size_t i = 0; i < word_count && used <= header.bytes; i++) {
        if (bits[i / 8] >> i % 8 & 1) {
            used += WORD;
            if (used <= header.bytes) {
                memcpy(body + i * WORD, wire + used - WORD, WORD);
            }
        }
    }
    return used == header.bytes && is_sound(frame, rank_count) ? header.bytes : FRAME_IS_MALFORMED;
}
