/*
 * A remote entry is that of a rank on another host, and frames keep it up. All of this host's ranks
 * share it and may write it, one at a time under its `life`, and in the order that its owner would.
 * What an entry says only ever grows, so frames may come twice, and by several ways.
 *
 * A writer whose process is stopped keeps the lock, so after a while the others write mailboxes and
 * states without it. When that writer goes on, it can only store the same posts again (see
 * ALL_GATHERS_KEPT), or another true reason for the same end; `presence` and `post_count` never go
 * back. A history and a wait record need one writer, so until then a heartbeat only shows that its
 * rank lives.
 */
#pragma once

#include "peers/remote/frame.h"

struct peer_state peer_state_of(const struct peer *entry);
bool state_has_news(struct peer_state state, struct peer_state known);
struct peer_state state_merged(struct peer_state one, struct peer_state other);

/* These describe any entry of a rank that has come, remote or not. */
void frame_of_mailbox(const struct peer_table *peers, int rank, struct frame *frame);
void frame_of_state(const struct peer_table *peers, int rank, struct peer_state state,
                    struct frame *frame);

/* The one that monitors compare, which heartbeats carry, and its latest call. */
const struct history *own_told_history(const struct peer_table *peers, uint32_t *latest);

void frame_of_own_heartbeat(const struct peer_table *peers, struct frame *frame);

/* Takes in a frame of those three kinds. False if the entry is being written: try again later. */
bool remote_entry_update(const struct peer_table *peers, const struct frame *frame);

/* For what this rank has found out itself: the rank is dead, or unreachable for `reason`. */
bool remote_mark_lost(const struct peer_table *peers, int rank, enum presence presence,
                      const char *reason);

/* Marks it unreachable. If it refused the call, what it had sent is still waited for. */
bool remote_mark_call_failed(const struct peer_table *peers, int rank, bool was_refused,
                             const char *reason);

/* Keep-alives are answered by the kernel, so a cut takes all the ranks of that one's host away. */
bool remote_mark_host_unreachable(const struct peer_table *peers, int rank, const char *reason);

/* Records that bytes do not get through between this rank and that one, in either direction. */
void remote_mark_stalled(const struct peer_table *peers, int rank);

/* Whether a rank of this host has recorded that just now. */
bool remote_is_stalled(const struct peer_table *peers, int rank);

/* When the latest stall of a link to that rank began, if it was seen within `age`; or else 0. */
int64_t remote_stalled_since(const struct peer_table *peers, int rank, int64_t age);
