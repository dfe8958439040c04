/*
 * The thread that takes a rank's incoming puts, so that they need no call of its own. On a GPU it
 * also sends what kernels leave in the outgoing ring. It is not the proxy: that would then always
 * be busy, and every blocking call would have to go through it.
 */
#pragma once

#include "exec/one_sided/put_links.h"

/* It does nothing the second time. Both `ends` and `staging`, which may be NULL, must outlive it.
 */
rondo_status put_thread_start(struct one_sided *own, struct links *ends,
                              struct put_staging *staging);

/* Has the thread read that peer's link. It finds by itself the other hosts' ranks that send. */
rondo_status put_thread_listen(struct one_sided *own, int peer);

/* Likewise, for all the other ranks of this host. */
rondo_status put_thread_listen_to_host(struct one_sided *own);

/* Before the network closes. The thread uses no link afterwards. Safe if it never started. */
void put_thread_halt(struct one_sided *own);

/* After the network has closed, since a plugin may use what the thread has left until then. */
void put_thread_end(struct one_sided *own);
