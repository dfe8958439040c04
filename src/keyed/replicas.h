/* Replicas: threads of one process that meet by the name of a group, and need no communicator. */
#pragma once

#include "keyed/coordinator.h"

struct replica {
    rondo_keyed handle;
    char name[RONDO_KEY_MAX_LENGTH + 1];
    int index;
    int count;
    struct replica_group *group; /* NULL after a move that failed */
    uint64_t group_number;       /* in the series, of its latest group */
    TAILQ_ENTRY(replica) in_group;
    int devices[];
};

/* ---- replicas.c: the calls on a replica ---- */

/* These touch only the replica's own group, whoever shares its communicator. */
void replica_abort(rondo_keyed *keyed, const char *text);
rondo_status replica_reset(rondo_keyed *keyed, const char *text);

/*
 * After a mismatch: moves a replica to the next group if its own group's disagreement is over.
 * False if it is not worth looking at the handle again. Hold no lock.
 */
bool replica_try_to_recover(rondo_keyed *keyed);

/*
 * ---- replica_groups.c: which replicas belong together ----
 *
 * A name stands for a series of groups, each with a scope of its own in a communicator. A replica
 * that resets, or closes and opens again, moves to the next. Groups with the same devices share a
 * communicator. One lock guards all of that. These calls take it, and then handles' locks.
 */

rondo_status replica_join(struct replica *replica);

/* The first error stands. Only an abort keeps a disagreement from ending by itself. */
void replica_fail(struct replica *replica, rondo_status status, const char *text);

/* Whether its group failed for a disagreement, and those who caused that have mended it or gone. */
bool replica_disagreement_is_over(const struct replica *replica);

/*
 * The group has failed, and nothing is pending on the replica. These wait until the GPU has let go
 * of its buffers, and perhaps for threads that run callbacks.
 */
void replica_leave(struct replica *replica);
rondo_status replica_move_on(struct replica *replica);
