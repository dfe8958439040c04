/* The last step in making a communicator out of another: an atomic commit. */
#ifndef RONDO_BOOTSTRAP_COMMIT_H
#define RONDO_BOOTSTRAP_COMMIT_H

#include "peers/peer_table.h"

/*
 * Called by each rank whose set-up has succeeded. It succeeds on all the ranks that live, or on
 * none, whoever dies meanwhile. Otherwise some would go on with the new communicator and the rest
 * with the old, and each side would take the other for lost.
 */
rondo_status commit_set_up(const struct peer_table *peers, struct deadline *deadline);

#endif
