/*
 * What a rank tells the others when it submits a key. Only ranks of one release meet, so the format
 * needs no version. Every part is a multiple of 8 bytes long.
 */
#ifndef RONDO_KEYED_ANNOUNCEMENT_H
#define RONDO_KEYED_ANNOUNCEMENT_H

#include "util/types.h"
#include "util/util.h"

#include <stdint.h>

/* What all ranks must agree on. */
struct shape {
    uint64_t count; /* 0 if uneven */
    int32_t root;
    uint8_t kind;
    uint8_t type;
    uint8_t op;
    bool is_uneven;
};

/* One use of a key. */
struct mention {
    uint64_t hash;   /* of the scope and the name */
    uint64_t number; /* from 0 */
    uint64_t length;
    char name[]; /* ends in a zero */
};

/*
 * It is followed by a mention of its key, one of each key that it comes after and, if it is uneven,
 * how much the rank sends to each rank and then receives from each. With no mention at all, it
 * closes its scope.
 */
struct announcement {
    struct shape shape;
    uint32_t scope; /* keys of different scopes never meet */
    int32_t priority;
    uint32_t mention_count;
    uint32_t bytes; /* with all that follows */
};

static inline size_t mention_bytes(size_t length) {
    return sizeof(struct mention) + round_up(length + 1, sizeof(uint64_t));
}

static inline struct mention *first_mention(const struct announcement *announcement) {
    return (struct mention *)(announcement + 1);
}

static inline struct mention *next_mention(const struct mention *mention) {
    return (struct mention *)((const char *)mention + mention_bytes(mention->length));
}

static inline size_t uneven_counts_bytes(int rank_count) {
    return 2 * (size_t)rank_count * sizeof(uint64_t);
}

static inline uint64_t *uneven_counts(const struct announcement *announcement, int rank_count) {
    const char *end = (const char *)announcement + announcement->bytes;
    return (uint64_t *)(end - uneven_counts_bytes(rank_count));
}

/* The larger of a rank's buffers, on the rank where that is largest. */
static inline size_t shape_bytes(const struct shape *shape, int rank_count) {
    const struct kind_info *kind = &kind_table[shape->kind];
    const bool is_per_rank =
        kind->input == EXTENT_COUNT_PER_RANK || kind->output == EXTENT_COUNT_PER_RANK;
    return shape->count * type_table[shape->type].bytes * (is_per_rank ? (size_t)rank_count : 1);
}

#endif
