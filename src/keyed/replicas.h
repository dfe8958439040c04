#ifndef RONDO_KEYED_REPLICAS_H
#define RONDO_KEYED_REPLICAS_H

#include "keyed/handle.h"

/* These touch only the replica's own group, whoever shares its communicator. */
void replica_abort(rondo_keyed *keyed, const char *text);
rondo_status replica_reset(rondo_keyed *keyed, const char *text);

#endif
