/*
 * A rank calls a peer afresh when a connection to it is in trouble. After a reset that makes a new
 * control connection. After a stall or a cut it tells the peer, who cannot see one that is only in
 * this direction: the handshake is the whole message, and passes where large packets do not.
 *
 * The network thread's lock guards it.
 */
#ifndef RONDO_MONITOR_REMOTE_REDIAL_H
#define RONDO_MONITOR_REMOTE_REDIAL_H

#include "socket/handshake.h"

/* The `use` on the caller of a call to the overlay. */
enum overlay_call {
    CALL_FOR_CONTROL,
    CALL_FOR_CANARY,
    CALL_OF_STALL,
    CALL_OF_CUT
};

struct overlay;

/* Does nothing while that call is under way. A stall must be told again for as long as it lasts. */
void redial_start(struct overlay *overlay, int peer, enum overlay_call purpose);

bool redial_is_tying(const struct overlay *overlay, int peer);

/* Whether the calls that tell of a stall are being answered. */
bool redial_gets_through(const struct overlay *overlay, int peer);

/* Makes the calls for control connections that were put off, and drops those that are no longer
 * needed. */
void redial_tick(struct overlay *overlay);
void redial_cancel_all(struct overlay *overlay);

/* Takes in a peer's call of a stall or a cut. False if it should call again. */
bool redial_hear(struct overlay *overlay, const struct caller *caller);

#endif
