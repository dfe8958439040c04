/*
 * One thread serves all of a process's plugin connections while their ranks are busy elsewhere. As
 * a kernel does for TCP, it answers a peer's first send and takes in what arrives, so that a send
 * need not wait for its receive.
 *
 * Plugins have nothing to sleep on, so the thread polls a transport while it is active. A transport
 * with nothing under way goes idle, and costs nothing until its own rank uses it or a peer writes
 * to one of its sockets. A sender does that when it has heard nothing for PLUGIN_REMIND_EVERY.
 */
#include "transport/plugin/connection.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <stdlib.h>

/*
 * Ordering. A waker makes its change and then sets ACTIVITY_NEWS. The thread steps down from that
 * to ACTIVITY_ON before it looks, and from there to ACTIVITY_IDLE only by compare-and-swap. All of
 * this is sequentially consistent, so news is either seen or keeps the transport active.
 */
enum activity {
    ACTIVITY_IDLE,
    ACTIVITY_ON,
    ACTIVITY_NEWS
};

/* Neither lock is held during a plugin's call or a flush, so no abort waits for another's. */
static struct progress_thread {
    pthread_mutex_t membership; /* held while the thread starts or ends, and taken first */
    pthread_mutex_t lock;
    TAILQ_HEAD(, plugin_transport) transports; /* changed under both locks, and read under either */
    pthread_cond_t was_given_back;
    pthread_t thread;
} process;

/* Releases the process's lock. The transport stays in the list until it is given back. */
static void borrow(struct plugin_transport *owner) {
    owner->borrowers++;
    pthread_mutex_unlock(&process.lock);
}

static void give_back(struct plugin_transport *owner) {
    pthread_mutex_lock(&process.lock);
    owner->borrowers--;
    pthread_cond_broadcast(&process.was_given_back);
}

void plugin_progress_wake(struct plugin_transport *owner) {
    if (atomic_load(&owner->activity) != ACTIVITY_NEWS &&
        atomic_exchange(&owner->activity, ACTIVITY_NEWS) == ACTIVITY_IDLE) {
        doorbell_wake(&plugin_doorbell);
    }
}

/* ---- The thread ---- */

static bool can_go_on(const struct plugin_transport *owner, const struct connector *connector) {
    return !connector_is_in_trouble(connector) &&
           !peer_is_gone(owner->network.peers, connector->socket->peer);
}

/* Whether one of the first `sent` messages may yet be acknowledged. */
static bool is_on_its_way(const struct plugin_transport *owner, const struct connector *out,
                          uint32_t sent) {
    return (int32_t)(sent - out->acknowledged) > 0 && can_go_on(owner, out);
}

/* A peer may send before this rank has used the link. Without buffers, both ends must fail. */
static void provide_buffers(struct plugin_transport *owner, struct connection *connection) {
    struct connector *in = &connection->connectors[INCOMING];
    if (connection->was_denied_buffers ||
        connection_find_buffers(connection, &owner->network) == RONDO_OK) {
        return;
    }
    connection->was_denied_buffers = true;
    struct text trouble = {0};
    text_add(&trouble, "rank %d has no buffers for its link to rank %d: %s",
             owner->network.peers->rank, in->socket->peer, rondo_last_error());
    pthread_mutex_lock(&connection->lock);
    connector_break(in, trouble.string, false);
    pthread_mutex_unlock(&connection->lock);
    loop_lock();
    link_socket_cut(in->socket, trouble.string);
    loop_unlock();
}

/* Returns whether it moved anything. Messages are left to a caller that is pulling them itself. */
static bool serve_connection(struct plugin_transport *owner, struct connection *connection,
                             int64_t now) {
    const struct connector *out = &connection->connectors[OUTGOING];
    const struct connector *in = &connection->connectors[INCOMING];
    pthread_mutex_lock(&connection->lock);
    const uint32_t before = connection->steps;
    const int64_t reminded_before = in->reminded_at;
    control_advance(connection);
    if (!connection->was_pulled) {
        connection_receive(connection);
    }
    connection->was_pulled = false;
    control_acknowledge(connection);
    control_remind(connection);
    const bool has_moved = connection->steps != before;
    if (has_moved || in->reminded_at != reminded_before || is_on_its_way(owner, out, out->filled) ||
        (connector_is_connecting(out) && can_go_on(owner, out)) ||
        (connector_is_connecting(in) && can_go_on(owner, in))) {
        owner->busy_at = now;
    }
    pthread_mutex_unlock(&connection->lock);
    return has_moved;
}

/* From here on the network thread watches the sockets. One that has ended is always ready. */
static void go_idle(struct plugin_transport *owner) {
    for (struct connection *each = atomic_load(&owner->newest); each; each = each->next) {
        pthread_mutex_lock(&each->lock);
        for (int direction = 0; direction < DIRECTIONS; direction++) {
            const struct connector *connector = &each->connectors[direction];
            if (atomic_load(&connector->socket->descriptor) >= 0 &&
                connector->socket_ended_at == 0) {
                link_socket_watch(connector->socket, INCOMING);
            }
        }
        pthread_mutex_unlock(&each->lock);
    }
    int expected = ACTIVITY_ON;
    atomic_compare_exchange_strong(&owner->activity, &expected, ACTIVITY_IDLE);
}

/* Returns whether it moved anything. */
static bool serve(struct plugin_transport *owner) {
    const int64_t now = clock_now();
    if (atomic_exchange(&owner->activity, ACTIVITY_ON) == ACTIVITY_NEWS) {
        owner->busy_at = now;
    }
    bool has_moved = false;
    const struct plugin_entry entry = plugin_instance_enter(owner->instance);
    for (struct connection *each = atomic_load(&owner->newest); each; each = each->next) {
        provide_buffers(owner, each);
        has_moved |= serve_connection(owner, each, now);
    }
    plugin_leave(entry);
    if (has_moved) {
        doorbell_wake(&peers_own_entry(owner->network.peers)->caller_doorbell);
    } else if (now - owner->busy_at > PLUGIN_IDLE_AFTER) {
        go_idle(owner);
    }
    return has_moved;
}

static void *run(void *unused) {
    int64_t pause = PLUGIN_LONGEST_POLL;
    pthread_mutex_lock(&process.lock);
    while (!TAILQ_EMPTY(&process.transports)) {
        doorbell_arm(&plugin_doorbell);
        bool is_any_active = false;
        bool has_moved = false;
        struct plugin_transport *each;
        TAILQ_FOREACH(each, &process.transports, in_process) {
            if (each->is_closing || atomic_load(&each->activity) == ACTIVITY_IDLE) {
                continue;
            }
            is_any_active = true;
            borrow(each);
            has_moved |= serve(each);
            give_back(each);
        }
        pthread_mutex_unlock(&process.lock);
        pause = has_moved ? PLUGIN_SHORTEST_POLL : min_time(pause + pause / 2, PLUGIN_LONGEST_POLL);
        if (!has_moved) {
            doorbell_sleep(&plugin_doorbell, is_any_active ? pause : ENDLESS_SLEEP);
        }
        pthread_mutex_lock(&process.lock);
    }
    pthread_mutex_unlock(&process.lock);
    return unused;
}

/* ---- Leaving. What a plugin has yet to deliver ends with its connection or its process. ---- */

/* The wait has a limit because exit may be called from a signal handler, with the lock held. */
static bool lock_or_give_up(pthread_mutex_t *lock) {
    const struct timespec limit = {.tv_sec = time(NULL) + 2};
    return pthread_mutex_timedlock(lock, &limit) == 0;
}

static bool has_failed(const struct network *network) {
    return peer_is_gone(network->peers, network->peers->rank) && !network_has_left(network);
}

/*
 * Waits until the peers have what had been sent at `began`; at exit other threads may go on
 * sending. With some plugins, a receiver that sees the connection close drops what it has yet to
 * report. So a peer is told that nothing more will come only once it has all.
 */
static void flush(struct plugin_transport *owner, int64_t began, bool hangs_up) {
    const struct network *network = &owner->network;
    const int64_t limit = max_time(PLUGIN_SHORTEST_FLUSH,
                                   network->timeout > 0 ? tcp_longest_delay(network->timeout) : 0);
    for (bool is_first = true; !has_failed(network); is_first = false) {
        bool waits = false;
        for (struct connection *each = atomic_load(&owner->newest); each; each = each->next) {
            if (!lock_or_give_up(&each->lock)) {
                return;
            }
            struct connector *out = &each->connectors[OUTGOING];
            out->to_flush = is_first ? out->completed : out->to_flush;
            if (is_on_its_way(owner, out, out->to_flush)) {
                waits = true;
            } else if (hangs_up && atomic_load(&out->socket->descriptor) >= 0) {
                shutdown(atomic_load(&out->socket->descriptor), SHUT_WR);
            }
            pthread_mutex_unlock(&each->lock);
        }
        if (!waits || clock_now() - began > limit) {
            return;
        }
        doorbell_wake(&plugin_doorbell);
        clock_sleep(POLL_PERIOD);
    }
}

/* It closes nothing, since later handlers may still make calls. */
static void flush_at_exit(void) {
    if (!lock_or_give_up(&process.lock)) {
        return;
    }
    const int64_t now = clock_now();
    struct plugin_transport *owner;
    TAILQ_FOREACH(owner, &process.transports, in_process) {
        if (!owner->is_closing && atomic_load(&owner->newest)) {
            borrow(owner);
            flush(owner, now, false);
            give_back(owner);
        }
    }
    pthread_mutex_unlock(&process.lock);
}

/* ---- The thread's life ---- */

/* A forked child has neither the thread nor its parent's transports. */
static void reset(void) {
    pthread_mutex_init(&process.membership, NULL);
    pthread_mutex_init(&process.lock, NULL);
    pthread_cond_init(&process.was_given_back, NULL);
    TAILQ_INIT(&process.transports);
}

/* The plugin has been loaded by now, so its own exit handlers run after this one. */
static void set_up_process(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
    atexit(flush_at_exit);
}

rondo_status plugin_progress_add(struct plugin_transport *owner) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up_process);
    pthread_mutex_lock(&process.membership);
    pthread_mutex_lock(&process.lock);
    const rondo_status status = TAILQ_EMPTY(&process.transports)
                                    ? thread_start(&process.thread, "rondo-plugin", run, NULL)
                                    : RONDO_OK;
    if (status == RONDO_OK) {
        TAILQ_INSERT_TAIL(&process.transports, owner, in_process);
    }
    pthread_mutex_unlock(&process.lock);
    pthread_mutex_unlock(&process.membership);
    return status;
}

void plugin_progress_remove(struct plugin_transport *owner) {
    if (network_has_left(&owner->network)) {
        flush(owner, clock_now(), true);
        loop_lock();
        sockets_hang_up(&owner->network);
        loop_unlock();
    }
    pthread_mutex_lock(&process.lock);
    owner->is_closing = true;
    while (owner->borrowers > 0) {
        pthread_cond_wait(&process.was_given_back, &process.lock);
    }
    pthread_mutex_unlock(&process.lock);

    pthread_mutex_lock(&process.membership);
    pthread_mutex_lock(&process.lock);
    TAILQ_REMOVE(&process.transports, owner, in_process);
    pthread_mutex_unlock(&process.lock);
    if (TAILQ_EMPTY(&process.transports)) {
        doorbell_wake(&plugin_doorbell);
        pthread_join(process.thread, NULL);
    }
    pthread_mutex_unlock(&process.membership);
}
