/*
 * When start-up fails before every rank has come, those yet to come would wait for ranks that have
 * given up. A herald stays at the meeting place for a while, and hands them the roster with the
 * news.
 */
#ifndef RONDO_BOOTSTRAP_HERALD_H
#define RONDO_BOOTSTRAP_HERALD_H

#include "bootstrap/rendezvous.h"
#include "bootstrap/roster.h"

/* Takes the hub over if it is open, else the meeting place if that is free. It may do nothing. */
void herald_start(struct hub *hub, const struct unique_id *id, int file,
                  const struct roster *roster);

#endif
