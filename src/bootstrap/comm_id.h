/*
 * With NCCL_COMM_ID, each rank may make an id for itself, and all meet where rank 0 listens. Two
 * communicators that met there could not be told apart, so only a process's first one may.
 *
 * Every id is therefore an ordinary one, and a rank that was passed one just uses it. A rank that
 * brings its own to its process's first communicator cannot know whether the program has passed it
 * on. It waits until some other rank calls that id's root, or until it meets one at the address.
 *
 * These functions take the network thread's lock.
 */
#pragma once

#include "bootstrap/unique_id.h"
#include "peers/deadline.h"

/* For each rank of a communicator that is not derived, in the order of the program's calls. */
void comm_id_begin(const struct unique_id *id, int rank);

/* At the end of that rank's set-up. After a failure, the next communicator counts as the first. */
void comm_id_end(const struct unique_id *id, rondo_status status);

bool comm_id_is_unused(void);

/* Whether the program seems to pass no ids, although this one is not its first. */
bool comm_id_seems_reused(const struct unique_id *id);

/* Replaces the id if the ranks meet at the address. Rank 0 then has the root open there. */
rondo_status comm_id_settle(struct unique_id *id, int rank, int rank_count,
                            const struct settings *settings, const struct deadline *deadline);
