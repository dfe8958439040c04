#ifndef RONDO_KEYED_REPLICAS_H
#define RONDO_KEYED_REPLICAS_H

#include "keyed/handle.h"

/* These touch only the replica's own group, whoever shares its communicator. */
void replica_abort(rondo_keyed *keyed, const char *text);
rondo_status replica_reset(rondo_keyed *keyed, const char *text);

/*
 * After a mismatch: moves a replica to the next group if its own group's disagreement is over.
 * False if it is not worth looking at the handle again. Hold no lock.
 */
bool replica_try_to_recover(rondo_keyed *keyed);

#endif
