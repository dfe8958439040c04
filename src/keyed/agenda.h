/*
 * The agenda turns announcements into an order of launches. Every rank feeds its own agenda the
 * same announcements in the same order, and nothing else bears on the outcome, so all decide alike.
 */
#ifndef RONDO_KEYED_AGENDA_H
#define RONDO_KEYED_AGENDA_H

#include "keyed/ready.h"

struct agenda {
    const struct peer_table *peers;
    struct keys keys;
    struct ready ready;
    uint64_t wave; /* counts the batches */

    uint64_t *arrival_counts; /* of each rank */
    uint64_t complete_count;  /* of uses at which all have arrived */
    bool has_new_dependencies;
    uint64_t searches;

    struct closed_scope *closed_scopes;
    struct queue dropped; /* this rank's submissions in closed scopes, for the caller to fail */
};

rondo_status agenda_open(struct agenda *agenda, const struct peer_table *peers);

/* Gives this rank's submissions that were not launched. */
void agenda_close(struct agenda *agenda, struct queue *unlaunched);

/* Numbers the mentions in this rank's next announcement. */
rondo_status agenda_number(struct agenda *agenda, struct announcement *announcement);

/* For this rank's own announcement, it takes the submission from the front of `own`. */
rondo_status agenda_hear(struct agenda *agenda, int rank, const struct announcement *announcement,
                         struct queue *own, int64_t now);

rondo_status agenda_break_cycles(struct agenda *agenda);

/* Whether the rank has announced a use that some other rank has not. */
static inline bool agenda_is_ahead(const struct agenda *agenda, int rank) {
    return agenda->arrival_counts[rank] > agenda->complete_count;
}

/* All ranks must have the same. */
struct fusion_limits {
    size_t member_bytes;
    size_t batch_bytes;
};

/* What runs as one operation. */
struct batch {
    struct queue members;
    int member_count;
    size_t count; /* of all members */
    size_t bytes;
    rondo_status status; /* an error means that its one member is refused */
    struct text refusal;
};

/* For a use with a refused blocker: this rank if it would read a missing result, else rank_count.
 */
int agenda_vote(const struct agenda *agenda, const struct use *use);

/*
 * Takes the next batch. Something must be ready, and have been voted on if it has a refused
 * blocker. Even on failure the batch may have members.
 */
rondo_status agenda_take(struct agenda *agenda, const struct fusion_limits *limits,
                         struct batch *batch);

#endif
