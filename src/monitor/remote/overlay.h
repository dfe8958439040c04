/*
 * The overlay is a rank's control connections to other hosts. It calls one rank on each of the
 * hosts that lie 1, 2, 4, … places after its own, and replaces those that end. Those ranks are as
 * far along on their hosts as it is, so it also calls one on the next host that is half as far
 * along. That joins all ranks, even if one is stopped. It has a liveness connection to the first of
 * them. During start-up a local root also has a control connection to the root, its uplink.
 *
 * These functions take the network thread's lock, unless they say otherwise.
 */
#pragma once

#include "bootstrap/unique_id.h"
#include "peers/remote/gossip.h"
#include "plan/placement.h"
#include "socket/dial.h"
#include "socket/listener.h"

enum {
    MOST_DISTANCES = 12, /* for MAX_RANKS hosts */
    MOST_NEIGHBOURS = MOST_DISTANCES + 1
};

struct neighbour {
    struct overlay *overlay;
    int rank; /* -1 if there is none */
    struct dial *dial;
};

struct query {
    uint32_t *serials; /* of each rank's latest heartbeat to pass this way */
    int64_t queried_at;
    int64_t history_query_at;
    uint32_t told_call; /* the latest that this rank has told of */
    bool told_of_wait;
};

struct clock_offset {
    bool is_exact; /* on rank 0's host */
    int64_t error;
    int64_t learnt_at; /* 0 if there is no estimate */
    int64_t ask_at;
    int rounds;
};

enum uplink_state {
    UPLINK_NONE,
    UPLINK_CALLING,
    UPLINK_OPEN,
    UPLINK_FAILED
};

/* It starts as zeros. */
struct overlay {
    atomic_bool is_open;
    const struct peer_table *peers;
    const struct settings *settings;
    struct unique_id id;
    struct interfaces interfaces;
    struct gossip gossip;
    struct query query;
    struct clock_offset clock_offset;
    struct timer timer;
    int64_t awake_until; /* after that it ticks seldom */

    enum uplink_state uplink;
    struct dial *uplink_dial;
    bool root_is_due; /* it was there before the id was given out, so a refusal is final */
    struct text uplink_trouble;
    bool root_may_close; /* its goodbye can be lost, so a hang-up no longer proves a death */
    bool root_has_died;
    bool root_was_reset; /* so that may have been the network's doing */

    struct listener *listener;
    struct service service;
    const struct placement *placement;
    const struct address_list *address_lists; /* of every rank */
    struct neighbour neighbours[MOST_NEIGHBOURS];
    struct neighbour liveness;
    int64_t liveness_is_due_at;
    bool is_established; /* every rank has its control connections */
    TAILQ_HEAD(, redial) redials;
};

/* Does nothing if it is open. Its arguments must outlive it. */
rondo_status overlay_open(struct overlay *overlay, const struct peer_table *peers,
                          const struct unique_id *id, const struct settings *settings);

/* Sends the last news and says goodbye. Safe if it is not open. */
void overlay_close(struct overlay *overlay);

/* Sends what is new in the peer table before it returns. Does nothing if it is not open. */
void overlay_publish(struct overlay *overlay);

/* Likewise, but on the network thread, which also takes up this rank's wait record. */
void overlay_wake(struct overlay *overlay);

rondo_status overlay_call_root(struct overlay *overlay);
bool overlay_is_calling_root(struct overlay *overlay);

/* While the root has not answered, adds what has been tried. */
void overlay_describe_uplink(struct overlay *overlay, struct text *text);
bool overlay_has_lost_root(struct overlay *overlay, struct text *reason);
void overlay_let_root_close(struct overlay *overlay);
void overlay_drop_uplink(struct overlay *overlay);

/* The address_list names the NIC of index `rail` first. */
rondo_status overlay_listen(struct overlay *overlay, int rail, struct address_list *address_list);

/* Starts to call the neighbours. The caller's doorbell rings as they answer. */
void overlay_connect(struct overlay *overlay, const struct placement *placement,
                     const struct address_list *address_lists);
bool overlay_is_connected(const struct overlay *overlay);

/* Needs no lock. The order lacks only its callbacks. */
struct dial_order overlay_order_for(const struct overlay *overlay, int peer,
                                    enum service_kind kind);
struct service overlay_service(const struct overlay *overlay, enum service_kind kind);

/* Needs the lock. For as long as bytes do not get through to `peer`: has both hosts know of it. */
void overlay_report_stall(struct overlay *overlay, int peer);

/*
 * For a dial's on_failure, which has the lock. An outage is waited out. A firewall's may show as
 * refusals, so those are too, unless the caller knows better.
 */
bool overlay_gives_up(const struct overlay *overlay, const struct dial *dial, int64_t failing_for,
                      bool refusal_is_final);

/* Needs no lock. Adds "rank 0 (…) cannot connect to rank 2 (…); it tried …". */
void overlay_describe_failed_call(const struct overlay *overlay, int peer, const char *tried,
                                  struct text *text);
