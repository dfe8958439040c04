/*
 * The root is where hosts find each other: a service, in the process that made the unique id or in
 * rank 0. Each host's hub calls it, and it passes on their gossip until the ranks have their own
 * ties.
 */
#ifndef RONDO_BOOTSTRAP_ROOT_H
#define RONDO_BOOTSTRAP_ROOT_H

#include "bootstrap/roster.h"
#include "bootstrap/unique_id.h"
#include "network/handshake.h"

struct service_name root_name(const struct unique_id *id);

/* If the id has no port, it takes any and writes this process's contact into the id. */
rondo_status root_open(struct unique_id *id, const struct settings *settings);

/* For a derived communicator: the parent's listener serves it. */
rondo_status root_open_on_parent(const struct unique_id *id, const struct settings *settings);

/* Passes on what a host knows, if this process has that root. Its hub may be too slow to. */
void root_hear(const struct unique_id *id, const struct roster *roster);

/* If this process has that root. One that lingers tells latecomers why start-up failed. */
void root_close(const struct unique_id *id, bool lingers);

#endif
