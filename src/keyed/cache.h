/* The communicators of replicas, by their members. The caller keeps two calls from overlapping. */
#ifndef RONDO_KEYED_CACHE_H
#define RONDO_KEYED_CACHE_H

#include "keyed/manager.h"

/* All ranks of one communicator. */
struct members {
    int count;
    int *devices;
    rondo_comm **comms;
    struct manager **managers;
    int users;
    struct members *next;
};

/* Shares the communicator that has these devices, or makes it. One that has failed is passed over.
 */
rondo_status cache_acquire(int count, const int *devices, struct members **members);

/* Gives them back if this was their last user, for members_destroy. */
struct members *cache_release(struct members *members);

/* In a forked child, whose copies of the communicators are of no use. */
void cache_forget(void);

/* If a rank has failed, gives its error and aborts all, which lets held streams go. */
bool members_abort_if_failed(const struct members *members, struct failure *failure);

/* Waits until the GPU uses no buffer of a request that is complete, so hold no lock. */
void members_await_buffers(const struct members *members);

/* It waits for threads that run callbacks, so hold no lock. It takes NULL too. */
void members_destroy(struct members *members);

#endif
