/*
 * Which replicas belong together. A name stands for a series of groups, each with a scope of its
 * own in a communicator. A replica that resets, or closes and opens again, moves to the next.
 *
 * One lock guards all groups and the cache. These calls take it, and then handles' locks.
 */
#ifndef RONDO_KEYED_GROUPS_H
#define RONDO_KEYED_GROUPS_H

#include "keyed/cache.h"

struct replica {
    rondo_keyed handle;
    char name[RONDO_KEY_MAX_LENGTH + 1];
    int index;
    int count;
    struct replica_group *group; /* NULL after a move that failed */
    uint64_t group_number;       /* in the series, of its latest group */
    struct replica *next;
    int devices[];
};

rondo_status groups_join(struct replica *replica);

/* The first error stands. Only an abort keeps a disagreement from ending by itself. */
void groups_fail(struct replica *replica, rondo_status status, const char *text);

/* Whether its group failed for a disagreement, and those who caused that have mended it or gone. */
bool groups_disagreement_is_over(const struct replica *replica);

/*
 * The group has failed, and nothing is pending on the replica. These wait until the GPU has let go
 * of its buffers, and perhaps for threads that run callbacks.
 */
void groups_leave(struct replica *replica);
rondo_status groups_move_on(struct replica *replica);

#endif
