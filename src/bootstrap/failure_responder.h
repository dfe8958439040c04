/*
 * When start-up fails before every rank has come, those yet to come would wait for ranks that have
 * given up. A failure responder stays at the meeting place for a while, and hands them the peer
 * table with the news.
 */
#ifndef RONDO_BOOTSTRAP_FAILURE_RESPONDER_H
#define RONDO_BOOTSTRAP_FAILURE_RESPONDER_H

#include "bootstrap/rendezvous.h"
#include "peers/peer_table.h"

/* The hub, if this rank is it, stays on for a moment. That leaves nothing behind. */
void failure_responder_linger(struct hub *hub, const struct unique_id *id, int file,
                              const struct peer_table *peers);

/*
 * For news of a death, which must not wait: a thread takes the hub over or, if the dead rank was
 * the hub, its place. If a latecomer got there first, it tells that one.
 */
void failure_responder_start(struct hub *hub, const struct unique_id *id, int file,
                             const struct peer_table *peers);

#endif
