/* The parts of the overlay, for each other. All of these need the network thread's lock. */
#pragma once

#include "monitor/remote/overlay.h"
#include "peers/remote/remote_entry.h"

/* ---- dialing.c ---- */

/* The `use` on the caller of a call to the overlay. */
enum overlay_call {
    CALL_FOR_CONTROL,
    CALL_FOR_LIVENESS,
    CALL_OF_STALL,
    CALL_OF_CUT
};

/* Has it tick soon, and often for a while. */
void overlay_stay_awake(struct overlay *overlay);

/* Takes the socket and `tls` over. */
void overlay_add_control(struct overlay *overlay, int socket, struct tls *tls, int peer);

/* Does nothing while that call is under way. A stall must be told again for as long as it lasts. */
void redial_start(struct overlay *overlay, int peer, enum overlay_call purpose);
bool redial_is_reconnecting(const struct overlay *overlay, int peer);
bool redial_on_trouble(struct gossip *gossip, const struct control *control,
                       enum tcp_health health);

/* Makes the calls that were put off, and drops those that have served their purpose. */
void redial_tick(struct overlay *overlay);
void redial_cancel_all(struct overlay *overlay);

/* Takes in a peer's call of a stall or a cut. False if it should call again. */
bool redial_hear(struct overlay *overlay, const struct caller *caller);

/* ---- neighbours.c ---- */

/* Replaces those that have ended, and calls those that lack a connection. */
void neighbours_tick(struct overlay *overlay);
bool neighbours_are_connected(const struct overlay *overlay);

/* ---- query.c ---- */

/* Returns whether this rank waits, or is thought to. */
bool query_tick(struct overlay *overlay);

/* Tells the neighbours of calls that they have not heard of. */
void query_tell_calls(struct overlay *overlay);

/* Takes a heartbeat or a query, as gossip's on_frame does. */
bool query_hear(struct overlay *overlay, struct control *control, const struct frame *frame);

/* ---- clock_offset.c ---- */

void clock_offset_tick(struct overlay *overlay);
void clock_offset_ask(const struct overlay *overlay, struct control *control);
void clock_offset_hear(struct overlay *overlay, struct control *control,
                       const struct clock_frame *heard);
