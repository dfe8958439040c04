/* How a rank that has run out of file descriptors fails, and lets the others know. */
#ifndef RONDO_COMM_SHORTAGE_H
#define RONDO_COMM_SHORTAGE_H

#include "comm/setup.h"

/* Frees the reserve, so that the rank can reach the peer table. Fails if even that is not enough.
 */
rondo_status shortage_check_before_meeting(const rondo_comm *comm);

/* Fails if the reserve cannot be had back: the next failure might then reach nobody. */
rondo_status shortage_check_on_peers(const rondo_comm *comm);

/* Fails if the network thread has lacked a descriptor for one of this rank's connections. */
rondo_status shortage_check_connections(const rondo_comm *comm);

/* After a system error in a set-up. If it is for lack of descriptors, the last error now says so.
 */
bool shortage_caused_failure(const rondo_comm *comm);

/* Then, for the ranks that cannot learn of that failure from the peer table or the root. */
void shortage_tell_others(const struct setup *setup);

#endif
