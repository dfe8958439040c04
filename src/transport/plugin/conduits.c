#include "transport/plugin/conduits.h"

#include "transport/plugin/handshake.h"
#include "util/system.h"

#include <stdlib.h>
#include <time.h>

#define SHORTEST_SLEEP (50 * MICROSECOND)
#define LONGEST_SLEEP (10 * MILLISECOND)
/* A plugin may have buffers of its own, and does not say when they are full. */
#define BUFFERS_FILL_WITHIN (400 * MILLISECOND)
#define SHORTEST_LINGER (5 * SECOND)

struct conduits {
    struct lines *lines;
    const struct plugin *plugin;
    int device;

    pthread_mutex_t lock; /* for adding a conduit */
    struct conduit **all; /* for each use, of each rank */
    /* Stored after the conduit is filled in. The list only grows, at its head. */
    _Atomic(struct conduit *) newest;

    pthread_t thread;
    struct doorbell doorbell;
    atomic_bool must_stop;
    const struct line *newest_line; /* that the thread has seen */
    struct conduits *next_open;
};

/* Those of the whole process, for its exit. */
static struct {
    pthread_mutex_t lock;
    struct conduits *first;
} open_conduits = {.lock = PTHREAD_MUTEX_INITIALIZER};

static const struct peer_table *peers_of(const struct conduits *conduits) {
    return conduits->lines->overlay->peers;
}

static struct conduit *add(struct conduits *conduits, int peer, enum link_use use) {
    struct route future = {.lines = conduits->lines, .peer = peer, .use = use};
    struct line *out = route_line(&future, OUTGOING, 0);
    struct line *in = route_line(&future, INCOMING, 0);
    struct conduit *conduit = out && in ? malloc(sizeof *conduit) : NULL;
    if (conduit) {
        *conduit = (struct conduit){.lock = PTHREAD_MUTEX_INITIALIZER,
                                    .plugin = conduits->plugin,
                                    .device = conduits->device,
                                    .tenders_doorbell = &conduits->doorbell,
                                    .ways = {[OUTGOING].line = out, [INCOMING].line = in},
                                    .next = atomic_load(&conduits->newest)};
        atomic_store(&conduits->newest, conduit);
    }
    return conduit;
}

struct conduit *conduits_find(struct conduits *conduits, int peer, enum link_use use) {
    struct conduit **place = &conduits->all[(int)use * peers_of(conduits)->rank_count + peer];
    pthread_mutex_lock(&conduits->lock);
    if (!*place) {
        *place = add(conduits, peer, use);
    }
    struct conduit *conduit = *place;
    pthread_mutex_unlock(&conduits->lock);
    return conduit;
}

/* A line that this rank did not ask for is a peer's first send. */
static void wait_record_new_lines(struct conduits *conduits) {
    loop_lock();
    const struct line *newest = conduits->lines->all;
    loop_unlock();
    for (const struct line *line = newest; line != conduits->newest_line; line = line->next) {
        const bool is_collective = line->use == LINE_FOR_COLLECTIVES;
        if (!conduits_find(conduits, line->peer,
                           is_collective ? LINK_FOR_COLLECTIVES : LINK_FOR_TRANSFERS)) {
            return;
        }
    }
    conduits->newest_line = newest;
}

static bool is_connecting(const struct way *way) {
    return way->stage != STAGE_UNUSED && way->stage < STAGE_OPEN;
}

/* Returns whether it moved anything. Messages are left to a caller that is pulling them itself. */
static bool tend(struct conduit *conduit) {
    pthread_mutex_lock(&conduit->lock);
    const uint32_t before = conduit->steps;
    handshake_advance(conduit);
    if (!conduit->was_pulled) {
        conduit_receive(conduit);
    }
    conduit->was_pulled = false;
    handshake_acknowledge(conduit);
    handshake_remind(conduit);
    const bool has_moved = conduit->steps != before;
    pthread_mutex_unlock(&conduit->lock);
    return has_moved;
}

static void *tend_all(void *argument) {
    struct conduits *conduits = argument;
    int64_t sleep = LONGEST_SLEEP;
    while (!atomic_load(&conduits->must_stop)) {
        doorbell_arm(&conduits->doorbell);
        wait_record_new_lines(conduits);
        bool has_moved = false;
        for (struct conduit *each = atomic_load(&conduits->newest); each; each = each->next) {
            has_moved |= tend(each);
        }
        if (has_moved) {
            doorbell_wake(&peers_own_entry(peers_of(conduits))->caller_doorbell);
        }
        sleep = has_moved ? SHORTEST_SLEEP : sleep + sleep / 2;
        sleep = sleep < LONGEST_SLEEP ? sleep : LONGEST_SLEEP;
        if (!has_moved && !atomic_load(&conduits->must_stop)) {
            doorbell_sleep(&conduits->doorbell, sleep);
        }
    }
    return NULL;
}

static bool is_in_trouble(const struct way *way) {
    return way->stage == STAGE_BROKEN || way->line_ended_at != 0 ||
           atomic_load(&way->line->is_broken);
}

static void survey(struct conduit *conduit, struct link_states *states) {
    const struct way *out = &conduit->ways[OUTGOING];
    const struct way *in = &conduit->ways[INCOMING];
    const int peer = out->line->peer;
    const bool is_all_known = out->acknowledged == out->filled && out->completed == out->filled;
    if (is_connecting(out) || is_connecting(in) || is_in_trouble(out) || is_in_trouble(in) ||
        (!is_all_known && conduit_stillness(conduit, clock_now()) <= BUFFERS_FILL_WITHIN)) {
        rank_set_add(&states->busy, peer);
    }
    if (!is_all_known) {
        states->held_up[peer % WAIT_RECORD_PEERS] |= line_bit(out->line);
    }
    if (conduit_is_full(conduit)) {
        states->full[peer % WAIT_RECORD_PEERS] |= line_bit(in->line);
    }
    states->acknowledged += out->acknowledged;
}

void conduits_survey(struct conduits *conduits, struct link_states *states) {
    for (struct conduit *each = atomic_load(&conduits->newest); each; each = each->next) {
        pthread_mutex_lock(&each->lock);
        survey(each, states);
        pthread_mutex_unlock(&each->lock);
    }
}

static bool is_on_its_way(const struct conduits *conduits, const struct way *way, uint32_t sent) {
    return (int32_t)(sent - way->acknowledged) > 0 && !is_in_trouble(way) &&
           !peer_is_gone(peers_of(conduits), way->line->peer);
}

static int64_t longest_linger(const struct conduits *conduits) {
    const int64_t limit = conduits->lines->overlay->gossip.cut_after;
    return max_time(SHORTEST_LINGER, limit > 0 ? tcp_longest_delay(limit) : 0);
}

/* The wait has a limit because exit may be called from a signal handler, with the lock held. */
static bool lock_at_exit(pthread_mutex_t *lock) {
    const struct timespec limit = {.tv_sec = time(NULL) + 2};
    return pthread_mutex_timedlock(lock, &limit) == 0;
}

/* Other threads may go on sending, so only what is finished now counts. */
static void await_arrival_at_exit(struct conduits *conduits, struct conduit *conduit,
                                  int64_t deadline) {
    if (!lock_at_exit(&conduit->lock)) {
        return;
    }
    const struct way *way = &conduit->ways[OUTGOING];
    const uint32_t sent = way->completed;
    while (is_on_its_way(conduits, way, sent) && clock_now() < deadline) {
        pthread_mutex_unlock(&conduit->lock);
        doorbell_wake(&conduits->doorbell);
        clock_sleep(MILLISECOND);
        if (!lock_at_exit(&conduit->lock)) {
            return;
        }
    }
    pthread_mutex_unlock(&conduit->lock);
}

/* What a plugin has yet to deliver ends with the process. Later handlers may still make calls. */
static void linger_at_exit(void) {
    if (!lock_at_exit(&open_conduits.lock)) {
        return;
    }
    const int64_t now = clock_now();
    for (struct conduits *each = open_conduits.first; each; each = each->next_open) {
        const enum presence own = atomic_load(&peers_own_entry(peers_of(each))->presence);
        if (own != PRESENCE_HERE && own != PRESENCE_LEFT) {
            continue;
        }
        for (struct conduit *one = atomic_load(&each->newest); one; one = one->next) {
            await_arrival_at_exit(each, one, now + longest_linger(each));
        }
    }
    pthread_mutex_unlock(&open_conduits.lock);
}

static void forget_parents(void) {
    pthread_mutex_init(&open_conduits.lock, NULL);
    open_conduits.first = NULL;
}

/* The plugin has been loaded by now, so its own handlers run after this one. */
static void watch_exit(void) {
    pthread_atfork(NULL, NULL, forget_parents);
    atexit(linger_at_exit);
}

static void note_open(struct conduits *conduits) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_exit);
    pthread_mutex_lock(&open_conduits.lock);
    conduits->next_open = open_conduits.first;
    open_conduits.first = conduits;
    pthread_mutex_unlock(&open_conduits.lock);
}

static void note_closed(const struct conduits *conduits) {
    pthread_mutex_lock(&open_conduits.lock);
    struct conduits **place = &open_conduits.first;
    while (*place != conduits) {
        place = &(*place)->next_open;
    }
    *place = conduits->next_open;
    pthread_mutex_unlock(&open_conduits.lock);
}

rondo_status conduits_open(struct conduits **opened, struct lines *lines,
                           const struct plugin *plugin, int device) {
    const size_t count = LINK_USES * (size_t)lines->overlay->peers->rank_count;
    struct conduits *conduits = malloc(sizeof *conduits);
    struct conduit **all = calloc(count, sizeof(struct conduit *));
    rondo_status status = conduits && all ? RONDO_OK : fail_no_memory("links");
    if (status == RONDO_OK) {
        *conduits = (struct conduits){.lines = lines,
                                      .plugin = plugin,
                                      .device = device,
                                      .lock = PTHREAD_MUTEX_INITIALIZER,
                                      .all = all};
        status = thread_start(&conduits->thread, "rondo-plugin", tend_all, conduits);
    }
    if (status != RONDO_OK) {
        free(all);
        free(conduits);
        return status;
    }
    note_open(conduits);
    *opened = conduits;
    return RONDO_OK;
}

/* Once it has all, the peer is told that nothing more will come. */
static bool awaits_arrival(const struct conduits *conduits, struct conduit *conduit) {
    pthread_mutex_lock(&conduit->lock);
    const struct way *way = &conduit->ways[OUTGOING];
    const bool awaits = is_on_its_way(conduits, way, way->completed);
    if (!awaits) {
        line_hang_up(way->line);
    }
    pthread_mutex_unlock(&conduit->lock);
    return awaits;
}

/* With some plugins, a receiver that sees the connection close drops what it has yet to report. */
static void linger(struct conduits *conduits) {
    if (atomic_load(&peers_own_entry(peers_of(conduits))->presence) != PRESENCE_LEFT) {
        return;
    }
    const int64_t deadline = clock_now() + longest_linger(conduits);
    for (;;) {
        bool awaits = false;
        for (struct conduit *each = atomic_load(&conduits->newest); each; each = each->next) {
            awaits |= awaits_arrival(conduits, each);
        }
        if (!awaits || clock_now() > deadline) {
            break;
        }
        doorbell_wake(&conduits->doorbell);
        clock_sleep(MILLISECOND);
    }
    lines_hang_up(conduits->lines);
}

void conduits_close(struct conduits *conduits) {
    linger(conduits);
    note_closed(conduits);
    atomic_store(&conduits->must_stop, true);
    doorbell_wake(&conduits->doorbell);
    pthread_join(conduits->thread, NULL);
    const bool is_shielded = plugin_raise_shield(conduits->plugin);
    for (struct conduit *each = atomic_load(&conduits->newest); each;) {
        struct conduit *next = each->next;
        conduit_close(each);
        free(each);
        each = next;
    }
    plugin_lower_shield(is_shielded);
    free(conduits->all);
    free(conduits);
}
