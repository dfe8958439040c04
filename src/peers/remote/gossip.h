/*
 * Gossip keeps peer tables on different hosts alike: whatever a table says is sent on each control
 * connection whose peer is not known to know it. The network thread's lock guards it.
 *
 * Ordering. A rank may leave as soon as it has everyone's posts. So a state is sent after every
 * post that was in the peer table when that state was, and nobody takes the leaving for a failure.
 */
#pragma once

#include "peers/remote/control.h"

struct gossip {
    const struct peer_table *peers;
    int64_t cut_after;
    /* For frames about more than the peer table, or NULL. False has the frame come again later. */
    bool (*on_frame)(struct gossip *gossip, struct control *control, const struct frame *frame);
    /* The connection is freed afterwards. If its peer is lost, the peer table already says so. */
    void (*on_end)(struct gossip *gossip, const struct control *control);
    /*
     * At each check that finds a connection to a rank stalled or cut; or NULL. True has the
     * connection reset, where otherwise a cut takes the peer's host away.
     */
    bool (*on_trouble)(struct gossip *gossip, const struct control *control,
                       enum tcp_health health);

    /* Something that came on a control connection may have been left for a tick; or NULL. */
    void (*on_held_up)(struct gossip *gossip);

    /* The rest is for gossip.c. */
    TAILQ_HEAD(, control) controls;
    struct known_entry *published;
    struct peer_state *states;
    unsigned changes_published;
    int64_t health_checked_at;
    bool has_taken_posts;
};

/* The body may free the control connection. */
#define FOR_EACH_CONTROL(name, gossip)                                                             \
    for (struct control *each = TAILQ_FIRST(&(gossip)->controls), *name;                           \
         ((name) = each) && (each = TAILQ_NEXT(each, in_gossip), true);)

rondo_status gossip_open(struct gossip *gossip);

/* Sends the last news, and says goodbye. */
void gossip_close(struct gossip *gossip);

/* Takes the socket and `tls` over. NULL if memory is short. Publish afterwards. */
struct control *gossip_add_control(struct gossip *gossip, int socket, struct tls *tls, int peer);
void gossip_add_liveness(struct gossip *gossip, int socket, struct tls *tls, int peer,
                         bool is_caller);

static inline bool gossip_has_controls(const struct gossip *gossip) {
    return !TAILQ_EMPTY(&gossip->controls);
}

/* One that is open, or NULL. */
const struct control *gossip_find_control(const struct gossip *gossip, int peer, bool is_liveness);

void gossip_publish(struct gossip *gossip);

/* Says goodbye on the control connections to `peer`. */
void gossip_dismiss(struct gossip *gossip, int peer);

/* These queue a frame that may be dropped: on one connection, or on all to ranks but one. */
void gossip_tell(struct control *control, const struct frame *frame);
void gossip_tell_others(struct gossip *gossip, const struct control *except,
                        const struct frame *frame);

/*
 * Looks for cut control connections, and publishes. Returns whether one is held up or gets no
 * answer: the next call must then come within a GOSSIP_TICK, and otherwise within a second.
 */
bool gossip_tick(struct gossip *gossip);

/* Adds "the link from rank 0 (…) to rank 2 (…)", and ", 10.0.0.1:1 to 10.0.0.2:2," if it can. */
void gossip_describe_link(const struct peer_table *peers, int peer,
                          const struct tcp_tracker *tracker, struct text *text);

/* Likewise, and " is cut: …". */
void gossip_describe_cut(const struct peer_table *peers, int peer,
                         const struct tcp_tracker *tracker, struct text *text);
