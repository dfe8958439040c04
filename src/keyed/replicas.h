/* Replicas: threads of one process that meet by the name of a group, and need no communicator. */
#ifndef RONDO_KEYED_REPLICAS_H
#define RONDO_KEYED_REPLICAS_H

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
 * that resets, or closes and opens again, moves to the next. One lock guards all groups and the
 * cache. These calls take it, and then handles' locks.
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

/* ---- comm_cache.c: groups with the same devices share a communicator ---- */

/* All ranks of one communicator. */
struct shared_comm {
    int count;
    int *devices;
    rondo_comm **comms;
    struct coordinator **coordinators;
    int users;
    TAILQ_ENTRY(shared_comm) in_cache;
};

/* Under the groups' lock. It makes the communicator, unless one with no error is cached. */
rondo_status comm_cache_acquire(int count, const int *devices, struct shared_comm **shared);

/* Under the groups' lock. Gives it back if this was its last user, for shared_comm_destroy. */
struct shared_comm *comm_cache_release(struct shared_comm *shared);

/* In a forked child, whose copies of the communicators are of no use. */
void comm_cache_forget(void);

/* If a rank has failed, gives its error and aborts all, which lets held streams go. */
bool shared_comm_abort_if_failed(const struct shared_comm *shared, struct failure *failure);

/* Waits until the GPU uses no buffer of a request that is complete, so hold no lock. */
void shared_comm_await_buffers(const struct shared_comm *shared);

/* It waits for threads that run callbacks, so hold no lock. It takes NULL too. */
void shared_comm_destroy(struct shared_comm *shared);

#endif
