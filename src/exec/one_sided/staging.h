/*
 * Where puts wait on their way between links and a GPU. Only the holder of the links' lock uses
 * this, and it makes no driver call: a kernel may be waiting for it while the program holds the
 * driver.
 */
#pragma once

#include "exec/one_sided/put_ring.h"
#include "mem/window.h"

struct spilled_packet;

struct put_staging {
    /* The GPU executor sets these. */
    struct put_ring *outgoing;
    struct put_ring *incoming;
    struct doorbell *landing_doorbell; /* of whoever has kernels empty the incoming ring */
    const atomic_int *graphs;          /* how many may hold the rank's kernels */
    atomic_uint enqueued_puts;         /* over links, outside graphs, and not yet sent */
    atomic_bool has_captured_put;      /* over a link */

    /* Each incoming packet keeps its window mapped until it has landed. */
    struct window *windows[PUT_RING_DEPTH];
    uint64_t emptied;   /* as last seen */
    int64_t full_since; /* when a packet first found no slot, or 0 */

    /* What has come while no kernel could run. Otherwise a put would need a call of the target's.
     */
    TAILQ_HEAD(, spilled_packet) spilled;
};

static inline void *ring_data(struct put_ring *ring, uint64_t number, uint64_t address) {
    return ring->slots[number % PUT_RING_DEPTH] + address % PUT_RING_ALIGNMENT;
}

/* Under the windows' lock. RONDO_IN_PROGRESS if the packet must wait in its link for now. */
rondo_status staging_accept(struct put_staging *staging, struct window *window, cu_address address,
                            const void *data, size_t bytes);

/* Lets go of what has landed, and refills the ring. False if there was nothing to do. */
bool staging_advance(struct put_staging *staging);

/* Whether a kernel may be about to change a ring. It cannot wake a thread. */
bool staging_needs_polling(const struct put_staging *staging);

/* Once the windows are closed. */
void staging_clear(struct put_staging *staging);
