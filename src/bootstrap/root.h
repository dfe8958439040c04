/*
 * The root is where hosts find each other: a service, in the process that made the unique id or in
 * rank 0. Each host's local root calls it, and it passes on their gossip until the ranks have their
 * own control connections.
 */
#pragma once

#include "bootstrap/unique_id.h"
#include "peers/peer_table.h"
#include "socket/handshake.h"

/* What a caller wants: the `use` of its handshake. */
enum root_use {
    ROOT_USE_GOSSIP,
    ROOT_USE_PROBE /* the caller only learns that the root is there */
};

struct service_name root_name(const struct unique_id *id);

/* For messages: in which process it is. */
static inline const char *root_owner(const struct unique_id *id) {
    return id->maker.pid != 0 ? "the maker of the unique id" : "rank 0";
}

/* If the id has no port, it takes any and writes this process's address_list into the id. */
rondo_status root_open(struct unique_id *id, const struct settings *settings);

/* For a derived communicator: the parent's listener serves it. */
rondo_status root_open_on_parent(const struct unique_id *id, const struct settings *settings);

/* Whether this process has that root, and a rank has reached it. */
bool root_was_called(const struct unique_id *id);

/* The callers that named this job but had another key. Anyone could have been behind them. */
struct refusals {
    struct rank_set ranks; /* which they claimed to be, with this process's uid */
    int64_t latest_at;     /* when that set last grew; 0 if it is empty */
};

/* None, unless this process has that root. */
struct refusals root_refusals(const struct unique_id *id);

/* If this process has that root, gives it a host's peer table: gossip may come too late. */
void root_hear(const struct unique_id *id, const struct peer_table *peers);

/* If this process has that root. It may stay open to tell late ranks why start-up failed. */
void root_close(const struct unique_id *id, bool waits_for_late_ranks);
