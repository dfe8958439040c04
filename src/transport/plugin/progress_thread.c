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

#include <stdlib.h>
#include <time.h>

#define PLUGIN_SHORTEST_POLL (50 * MICROSECOND)
#define PLUGIN_LONGEST_POLL (10 * MILLISECOND)
/* A receiver must stay active from an acknowledgement or a reminder until the next reminder. */
#define PLUGIN_IDLE_AFTER (2 * PLUGIN_REMIND_EVERY)
#define PLUGIN_IDLE_SLEEP (3600 * SECOND) /* a doorbell needs a limit, but nothing depends on it */
/* The least time that a leaving rank waits for its last messages to arrive. */
#define PLUGIN_SHORTEST_FLUSH (5 * SECOND)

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

static struct progress_thread {
    /* Held while a transport is added or removed, and so while the thread starts or ends. */
    pthread_mutex_t membership;
    pthread_mutex_t lock;
    TAILQ_HEAD(, plugin_transport) transports; /* changed under both locks, and read under either */
    const struct plugin_transport *serving;    /* without the lock */
    pthread_cond_t has_served;
    pthread_t thread;
    struct doorbell doorbell;
} process;

void plugin_progress_wake(struct plugin_transport *owner) {
    if (atomic_load(&owner->activity) != ACTIVITY_NEWS &&
        atomic_exchange(&owner->activity, ACTIVITY_NEWS) == ACTIVITY_IDLE) {
        doorbell_wake(&process.doorbell);
    }
}

static struct connection *add_connection(struct plugin_transport *owner, int peer,
                                         enum link_use use, uint64_t name) {
    struct link_socket *out = link_sockets_find(&owner->endpoints.sockets, peer, use, OUTGOING, 0);
    struct link_socket *in = link_sockets_find(&owner->endpoints.sockets, peer, use, INCOMING, 0);
    struct connection *connection = out && in ? malloc(sizeof *connection) : NULL;
    if (!connection || !hash_table_add(&owner->by_link, name, connection)) {
        free(connection);
        return NULL;
    }
    *connection =
        (struct connection){.lock = PTHREAD_MUTEX_INITIALIZER,
                            .plugin = owner->plugin,
                            .device = owner->device,
                            .progress_doorbell = &process.doorbell,
                            .connectors = {[OUTGOING].socket = out, [INCOMING].socket = in},
                            .next = atomic_load(&owner->newest)};
    atomic_store(&owner->newest, connection);
    return connection;
}

struct connection *plugin_progress_connection(struct plugin_transport *owner, int peer,
                                              enum link_use use) {
    const uint64_t name = (uint64_t)peer * LINK_USES + use;
    pthread_mutex_lock(&owner->lock);
    struct connection *connection = hash_table_find(&owner->by_link, name, NULL, NULL);
    connection = connection ? connection : add_connection(owner, peer, use, name);
    pthread_mutex_unlock(&owner->lock);
    return connection;
}

/* ---- The thread ---- */

/* A socket that this rank did not ask for is a peer's first send. False if memory is short. */
static bool connect_new_sockets(struct plugin_transport *owner) {
    const struct link_socket *newest = link_sockets_newest(&owner->endpoints.sockets);
    for (const struct link_socket *socket = newest; socket != owner->newest_socket;
         socket = TAILQ_NEXT(socket, in_all)) {
        const bool is_collective = socket->use == SOCKET_FOR_COLLECTIVES;
        if (!plugin_progress_connection(
                owner, socket->peer, is_collective ? LINK_FOR_COLLECTIVES : LINK_FOR_TRANSFERS)) {
            return false;
        }
    }
    owner->newest_socket = newest;
    return true;
}

static bool can_go_on(const struct plugin_transport *owner, const struct connector *connector) {
    return !connector_is_in_trouble(connector) &&
           !peer_is_gone(plugin_transport_peers(owner), connector->socket->peer);
}

/* Whether one of the first `sent` messages may yet be acknowledged. */
static bool is_on_its_way(const struct plugin_transport *owner, const struct connector *out,
                          uint32_t sent) {
    return (int32_t)(sent - out->acknowledged) > 0 && can_go_on(owner, out);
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
    const bool has_news = atomic_exchange(&owner->activity, ACTIVITY_ON) == ACTIVITY_NEWS;
    if (!connect_new_sockets(owner) || has_news) {
        owner->busy_at = now;
    }
    bool has_moved = false;
    for (struct connection *each = atomic_load(&owner->newest); each; each = each->next) {
        has_moved |= serve_connection(owner, each, now);
    }
    if (has_moved) {
        doorbell_wake(&peers_own_entry(plugin_transport_peers(owner))->caller_doorbell);
    } else if (now - owner->busy_at > PLUGIN_IDLE_AFTER) {
        go_idle(owner);
    }
    return has_moved;
}

static void *run(void *unused) {
    int64_t pause = PLUGIN_LONGEST_POLL;
    pthread_mutex_lock(&process.lock);
    while (!TAILQ_EMPTY(&process.transports)) {
        doorbell_arm(&process.doorbell);
        bool is_any_active = false;
        bool has_moved = false;
        struct plugin_transport *each;
        TAILQ_FOREACH(each, &process.transports, in_process) {
            if (each->is_closing || atomic_load(&each->activity) == ACTIVITY_IDLE) {
                continue;
            }
            is_any_active = true;
            process.serving = each;
            pthread_mutex_unlock(&process.lock);
            has_moved |= serve(each);
            pthread_mutex_lock(&process.lock);
            process.serving = NULL;
            pthread_cond_signal(&process.has_served);
        }
        pthread_mutex_unlock(&process.lock);
        pause = has_moved ? PLUGIN_SHORTEST_POLL : min_time(pause + pause / 2, PLUGIN_LONGEST_POLL);
        if (!has_moved) {
            doorbell_sleep(&process.doorbell, is_any_active ? pause : PLUGIN_IDLE_SLEEP);
        }
        pthread_mutex_lock(&process.lock);
    }
    pthread_mutex_unlock(&process.lock);
    return unused;
}

/* ---- Leaving. What a plugin has yet to deliver ends with its connection or its process. ---- */

static int64_t flush_limit(const struct plugin_transport *owner) {
    const int64_t limit = owner->endpoints.sockets.overlay->gossip.cut_after;
    return max_time(PLUGIN_SHORTEST_FLUSH, limit > 0 ? tcp_longest_delay(limit) : 0);
}

/* Once it has all, the peer is told that nothing more will come. */
static bool awaits_arrival(const struct plugin_transport *owner, struct connection *connection) {
    pthread_mutex_lock(&connection->lock);
    const struct connector *out = &connection->connectors[OUTGOING];
    const bool awaits = is_on_its_way(owner, out, out->completed);
    if (!awaits) {
        link_socket_hang_up(out->socket);
    }
    pthread_mutex_unlock(&connection->lock);
    return awaits;
}

/* With some plugins, a receiver that sees the connection close drops what it has yet to report. */
static void flush(struct plugin_transport *owner) {
    const int64_t deadline = clock_now() + flush_limit(owner);
    for (;;) {
        bool awaits = false;
        for (struct connection *each = atomic_load(&owner->newest); each; each = each->next) {
            awaits |= awaits_arrival(owner, each);
        }
        if (!awaits || clock_now() > deadline) {
            break;
        }
        doorbell_wake(&process.doorbell);
        clock_sleep(MILLISECOND);
    }
    loop_lock();
    link_sockets_hang_up(&owner->endpoints.sockets);
    loop_unlock();
}

/* The wait has a limit because exit may be called from a signal handler, with the lock held. */
static bool lock_at_exit(pthread_mutex_t *lock) {
    const struct timespec limit = {.tv_sec = time(NULL) + 2};
    return pthread_mutex_timedlock(lock, &limit) == 0;
}

/* Other threads may go on sending, so only what is finished now counts. */
static void flush_connection_at_exit(const struct plugin_transport *owner,
                                     struct connection *connection, int64_t deadline) {
    if (!lock_at_exit(&connection->lock)) {
        return;
    }
    const struct connector *out = &connection->connectors[OUTGOING];
    const uint32_t sent = out->completed;
    while (is_on_its_way(owner, out, sent) && clock_now() < deadline) {
        pthread_mutex_unlock(&connection->lock);
        doorbell_wake(&process.doorbell);
        clock_sleep(MILLISECOND);
        if (!lock_at_exit(&connection->lock)) {
            return;
        }
    }
    pthread_mutex_unlock(&connection->lock);
}

/* It closes nothing, since later handlers may still make calls. */
static void flush_at_exit(void) {
    if (!lock_at_exit(&process.membership)) {
        return;
    }
    const int64_t now = clock_now();
    const struct plugin_transport *owner;
    TAILQ_FOREACH(owner, &process.transports, in_process) {
        const struct peer *entry = peers_own_entry(plugin_transport_peers(owner));
        const enum presence own = atomic_load(&entry->presence);
        if (own != PRESENCE_HERE && own != PRESENCE_LEFT) {
            continue;
        }
        for (struct connection *each = atomic_load(&owner->newest); each; each = each->next) {
            flush_connection_at_exit(owner, each, now + flush_limit(owner));
        }
    }
    pthread_mutex_unlock(&process.membership);
}

/* ---- The thread's life ---- */

/* A forked child has neither the thread nor its parent's transports. */
static void reset(void) {
    pthread_mutex_init(&process.membership, NULL);
    pthread_mutex_init(&process.lock, NULL);
    pthread_cond_init(&process.has_served, NULL);
    TAILQ_INIT(&process.transports);
    process.serving = NULL;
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
    doorbell_wake(&process.doorbell); /* a peer may have connected already */
    return status;
}

void plugin_progress_remove(struct plugin_transport *owner) {
    if (link_sockets_owner_has_left(&owner->endpoints.sockets)) {
        flush(owner);
    }
    pthread_mutex_lock(&process.membership);
    pthread_mutex_lock(&process.lock);
    owner->is_closing = true;
    while (process.serving == owner) {
        pthread_cond_wait(&process.has_served, &process.lock);
    }
    TAILQ_REMOVE(&process.transports, owner, in_process);
    pthread_mutex_unlock(&process.lock);
    if (TAILQ_EMPTY(&process.transports)) {
        doorbell_wake(&process.doorbell);
        pthread_join(process.thread, NULL);
    }
    pthread_mutex_unlock(&process.membership);
}
