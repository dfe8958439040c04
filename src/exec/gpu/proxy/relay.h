/*
 * Relays an all-to-all that is spelled as a group of small sends, which NCCL calls PXN. What a host
 * has for a remote rank crosses the network as one message, a *bundle*, from the local rank on that
 * rank's rail.
 *
 * A kernel writes such a send twice: into its link's slot, and as its *part* into the relay's
 * bundle. The proxies of a host then agree on which copy travels. They relay only if each of them
 * has such a group, with a send to every rank and a receive from each. So no transfer comes to
 * depend on a rank that takes no part. The receiver has no say: its proxy points each part's link
 * at the bundle, in that link's order.
 */
#pragma once

#include "exec/gpu/proxy/links.h"
#include "trace/tracer.h"

/* ---- For the thread that enqueues ---- */

/* Whether the ranks of this host still try to relay. */
bool relay_is_on(const struct proxy_links *links);

/* For when a peer's group could wait for this rank's in vain. `cause` can follow "since". */
void relay_turn_off(const struct proxy_links *links, const char *cause);

/* ---- For the proxy: sending ---- */

enum part_outcome {
    PART_IS_HELD,
    PART_WAS_PUSHED, /* in its bundle */
    PART_GOES_ALONE
};

/* For the next message of a link, until it is no longer held. */
enum part_outcome relay_hold(struct proxy_links *links, struct proxy_link *link,
                             unsigned smallest_size);

/* For a group whose sends are too large. */
void relay_decline(struct proxy_links *links);

/* Once in each look at all links. */
void relay_agree(struct proxy_links *links);

/* ---- For the proxy: links for bundles ---- */

enum flow relay_forward(struct proxy_links *links, struct proxy_link *bundles,
                        const struct traced_comm *traced);

/* For a kernel that waits on a link of transfers: the rank that has a bundle to move, or -1. */
int relay_find_holder(const struct proxy_links *links, const struct proxy_link *link,
                      enum direction direction, struct endpoint **endpoint);
