#include "exec/one_sided/put_thread.h"

#include "util/backoff.h"
#include "util/system.h"
#include "util/timeouts.h"

/* ---- One look, under the lock ---- */

static bool forward_packet(struct put_links *links) {
    struct put_ring *ring = links->staging->outgoing;
    const uint64_t number = LOAD(ring->emptied);
    if (number == LOAD(ring->filled) || !health_is_ok(links->one_sided->health)) {
        return false;
    }
    const struct ring_packet packet = ring->packets[number % PUT_RING_DEPTH];
    const struct put put = {.peer = packet.peer,
                            .window = packet.window,
                            .offset = packet.offset,
                            .data = ring_data(ring, number, packet.address),
                            .bytes = packet.bytes,
                            .signal = packet.signal};
    const enum run_outcome outcome = put_link_send(links, &put, &links->forwarding);
    if (outcome == RUN_DONE) {
        links->forwarding = (struct put_cursor){0};
        atomic_fetch_sub(&links->staging->enqueued_puts, packet.ends_put);
        STORE(ring->emptied, number + 1);
    }
    return outcome != RUN_BLOCKED;
}

static void open_links_of_senders(struct put_links *links) {
    const struct transport *network = links->ends->network;
    for (int peer; network->ops && (peer = transport_take_put_sender(network)) >= 0;) {
        const rondo_status status = put_link_open(links, peer);
        if (status != RONDO_OK) {
            health_fail_with_last_error(links->one_sided->health, status);
        }
    }
}

static bool look(struct put_links *links) {
    open_links_of_senders(links);
    bool has_moved = links->staging && staging_advance(links->staging);
    struct put_link *link;
    TAILQ_FOREACH(link, &links->open, in_open) {
        has_moved |= put_link_receive(links, link);
    }
    return (links->staging && forward_packet(links)) || has_moved;
}

/* Sockets and ranks of this host ring the doorbell. Kernels and plugins do not. */
static int64_t longest_sleep(const struct put_links *links, int64_t waited) {
    const struct transport_ops *network = links->ends->network->ops;
    const bool has_plugin = network && network->needs_lasting_threads && !TAILQ_EMPTY(&links->open);
    if (!has_plugin && !(links->staging && staging_needs_polling(links->staging))) {
        return LONG_SLEEP;
    }
    return waited < PROXY_POLLS_SLOWLY_AFTER ? PROXY_POLL : PROXY_SLOW_POLL;
}

/* ---- The thread ---- */

/* A wait that is awake reads its own link, and would only lose time if packets woke this thread. */
static bool leaves_it_to_a_wait(const struct put_links *links, unsigned *looks_seen) {
    const unsigned looks_before = *looks_seen;
    *looks_seen = atomic_load_explicit(&links->looks_of_waits, memory_order_relaxed);
    return *looks_seen != looks_before &&
           !atomic_load(&peers_own_entry(links->one_sided->peers)->caller_doorbell.armed);
}

static void *put_thread_main(void *argument) {
    struct put_links *links = argument;
    const struct one_sided *own = links->one_sided;
    const int rank = own->peers->rank;
    struct backoff backoff = backoff_start(put_doorbell(own, rank), LONG_SLEEP, true);
    unsigned looks_seen = 0;
    while (!atomic_load(&links->must_end)) {
        const unsigned probe = atomic_load(&links->probe);
        pthread_mutex_lock(&links->lock);
        const bool is_over = links->is_halted || LOAD(one_sided_board(own, rank)->is_closed);
        const bool has_moved = !is_over && look(links);
        backoff.longest_sleep = is_over ? LONG_SLEEP : longest_sleep(links, backoff.waited);
        if (!has_moved && !(links->staging && links->staging->full_since != 0)) {
            atomic_store(&links->answered_probe, probe);
        }
        pthread_mutex_unlock(&links->lock);
        if (!has_moved && !leaves_it_to_a_wait(links, &looks_seen)) {
            backoff_pause(&backoff);
            continue;
        }
        backoff_end(&backoff);
        backoff = backoff_start(backoff.doorbell, LONG_SLEEP, true);
        if (!has_moved) {
            clock_sleep(PROXY_DOZE);
        }
    }
    return NULL;
}

rondo_status put_thread_start(struct one_sided *own, struct links *ends,
                              struct put_staging *staging) {
    if (atomic_load(&own->links)) {
        return RONDO_OK;
    }
    const size_t rank_count = (size_t)own->peers->rank_count;
    struct put_links *links = calloc(1, sizeof *links + rank_count * sizeof *links->by_peer);
    if (!links) {
        return fail_no_memory("links");
    }
    links->one_sided = own;
    links->ends = ends;
    links->staging = staging;
    pthread_mutex_init(&links->lock, NULL);
    TAILQ_INIT(&links->open);
    const rondo_status status = thread_start(&links->thread, "rondo-puts", put_thread_main, links);
    if (status == RONDO_OK) {
        atomic_store(&own->links, links);
    } else {
        free(links);
    }
    return status;
}

rondo_status put_thread_listen(struct one_sided *own, int peer) {
    if (put_link_to(own, peer)) {
        return RONDO_OK;
    }
    struct put_links *links = atomic_load(&own->links);
    pthread_mutex_lock(&links->lock);
    const rondo_status status = put_link_open(links, peer);
    pthread_mutex_unlock(&links->lock);
    doorbell_wake(put_doorbell(own, own->peers->rank));
    return status;
}

rondo_status put_thread_listen_to_host(struct one_sided *own) {
    FOR_EACH_LOCAL_RANK(rank, own->peers) {
        RETURN_IF_FAILED(rank == own->peers->rank ? RONDO_OK : put_thread_listen(own, rank));
    }
    return RONDO_OK;
}

void put_thread_halt(struct one_sided *own) {
    struct put_links *links = atomic_load(&own->links);
    if (!links) {
        return;
    }
    pthread_mutex_lock(&links->lock);
    links->is_halted = true;
    if (links->staging) {
        staging_clear(links->staging);
    }
    pthread_mutex_unlock(&links->lock);
}

void put_thread_end(struct one_sided *own) {
    struct put_links *links = atomic_load(&own->links);
    if (!links) {
        return;
    }
    atomic_store(&links->must_end, true);
    doorbell_wake(put_doorbell(own, own->peers->rank));
    pthread_join(links->thread, NULL);
    const struct put_link *link;
    TAILQ_FOREACH(link, &links->open, in_open) {
        free(atomic_load(&link->trouble));
    }
    free(links);
    atomic_store(&own->links, NULL);
}
