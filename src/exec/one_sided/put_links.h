/*
 * The links that carry puts to windows which the sender has not mapped. A put is cut into *packets*
 * of a slot each, and its last packet has its signal. The target takes them in order, on a thread
 * of its own (put_thread.h) or in a wait.
 */
#pragma once

#include "exec/one_sided/one_sided.h"
#include "exec/one_sided/staging.h"

struct put {
    int peer;
    uint32_t window; /* its number */
    size_t offset;
    const char *data;
    size_t bytes;
    int signal; /* or PUT_NO_SIGNAL */
};

/* It starts as zeros. */
struct put_cursor {
    size_t sent; /* of the data */
    bool has_sent_all;
};

struct put_link {
    struct link *_Atomic link; /* NULL until it is opened */
    int peer;
    TAILQ_ENTRY(put_link) in_open;

    /* Any thread may read these. Each is stored after the counts of all that came before. */
    atomic_bool has_ended;           /* the peer is gone, and nothing more will come */
    struct failure *_Atomic trouble; /* why no more of its signals are counted, or NULL */
    atomic_bool has_lost_data;       /* set after the trouble: a later signal would be a lie */
};

struct put_links {
    struct one_sided *one_sided;
    struct links *ends;
    struct put_staging *staging; /* NULL on the host */

    pthread_mutex_t lock; /* for the links, and the staging; it comes before the windows' */
    bool is_halted;
    TAILQ_HEAD(, put_link) open;
    struct put_cursor forwarding; /* of the packet at the front of the outgoing ring */

    pthread_t thread;
    atomic_bool must_end;
    atomic_uint looks_of_waits; /* so far */
    atomic_uint probe;          /* the thread repeats it after a look that found nothing */
    atomic_uint answered_probe;

    struct put_link by_peer[];
};

static inline struct doorbell *put_doorbell(const struct one_sided *own, int rank) {
    return &own->peers->entries[rank].put_doorbell;
}

/* NULL unless it is open. */
static inline struct put_link *put_link_to(const struct one_sided *own, int peer) {
    struct put_links *links = atomic_load_explicit(&own->links, memory_order_acquire);
    return links && atomic_load(&links->by_peer[peer].link) ? &links->by_peer[peer] : NULL;
}

/* ---- These need the lock ---- */

/* It does nothing the second time. */
rondo_status put_link_open(struct put_links *links, int peer);

/* Goes as far as it can without waiting. With RUN_FAILED the communicator has failed. */
enum run_outcome put_link_send(struct put_links *links, const struct put *put,
                               struct put_cursor *cursor);

/* Takes a few packets. False if nothing has moved. */
bool put_link_receive(struct put_links *links, struct put_link *link);

/* ---- For a wait, on any thread ---- */

/* Whether no more signals will come from the peer. Ask before looking at the counts. */
bool one_sided_has_heard_all(const struct one_sided *own, int peer);

/* If that is so and signals are missing: fails the communicator. */
rondo_status one_sided_fail_wait(const struct one_sided *own, int peer, const char *call);
