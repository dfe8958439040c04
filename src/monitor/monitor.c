#include "monitor/monitor.h"

#include "monitor/remote/overlay.h"
#include "util/descriptors.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <semaphore.h>
#include <stdio.h>
#include <string.h>

/* Between two looks at a rank that is awake. No two come closer: the GPU's checks rely on that. */
#define MONITOR_PERIOD (20 * MILLISECOND)
/* Between two looks at an idle rank. */
#define HEARTBEAT_PERIOD (60 * MILLISECOND)
/* A scan of a peer table serves all of the host's ranks for this long. */
#define SCAN_HOLDS_FOR (10 * MILLISECOND)

/* On a GPU, the look that finds the death may have to be followed by another. */
_Static_assert(HEARTBEAT_PERIOD + SCAN_HOLDS_FOR + MONITOR_PERIOD < DEATH_IS_REPORTED_WITHIN,
               "an idle rank finds a death in time");
_Static_assert(3 * HEARTBEAT_PERIOD < PEER_IS_SILENT_AFTER, "a late heartbeat is no silence");

enum {
    /* The kernel marks no more than 2048 robust mutexes of a thread that dies. */
    RANKS_PER_MONITOR = 2000,
    MOST_MONITORS = 64
};

/* Only the thread that locks a robust mutex can unlock it, so the monitor adds and removes ranks.
 */
struct request {
    struct monitored_rank *rank;
    const char *comm_name; /* NULL to remove the rank */
    int device;
    struct failure outcome;
    sem_t is_done; /* which publishes the outcome */
};

struct monitor {
    pthread_t thread;
    int rank_count; /* under `lock`; the thread runs while it is above 0 */
    struct request *_Atomic request;
    struct doorbell doorbell;
    atomic_bool is_busy;                /* some rank is awake */
    TAILQ_HEAD(, monitored_rank) ranks; /* the thread's own */
};

/* It is held throughout a request. The monitors never take it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct monitor monitors[MOST_MONITORS];

static void forget_monitors(void) {
    pthread_mutex_init(&lock, NULL);
    memset(monitors, 0, sizeof monitors);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_monitors);
}

/*
 * Ordering. A waker sets the rank's flag and then the monitor's. A pass clears the monitor's, then
 * the rank's, and then looks, all sequentially consistent. So each event is followed by a look.
 */
static void wake(void *monitored) {
    struct monitored_rank *rank = monitored;
    if (!atomic_load(&rank->is_awake) && !atomic_exchange(&rank->is_awake, true) &&
        !atomic_exchange(&rank->monitor->is_busy, true)) {
        doorbell_wake(&rank->monitor->doorbell);
    }
}

/* ---- One look at a rank. It takes constant time, unless a scan is due. ---- */

/*
 * Whichever rank comes first scans the table for all of the host. It stores the time afterwards, so
 * one that is stopped halfway holds nobody up. Clocks may differ between time namespaces.
 */
static bool is_due(const _Atomic int64_t *scanned_at, int64_t now) {
    const int64_t age = now - atomic_load(scanned_at);
    return age >= SCAN_HOLDS_FOR || age <= -SCAN_HOLDS_FOR;
}

/* The sum of counts that only rise. */
static bool has_news(struct monitored_rank *rank) {
    const unsigned news = atomic_load(&rank->peers->summary->changes) +
                          history_latest(&peers_own_entry(rank->peers)->history);
    const bool is_new = news != rank->news_seen;
    rank->news_seen = news;
    return is_new;
}

static void check_descriptors(const struct monitored_rank *rank) {
    if (atomic_load(&peers_own_entry(rank->peers)->lacks_descriptors) &&
        health_is_ok(rank->health)) {
        struct text text = {0};
        text_add(&text, "rank %d ", rank->peers->rank);
        descriptors_describe_lack(&text);
        health_fail(rank->health, RONDO_ERROR_SYSTEM, text.string);
    }
}

static bool check(struct monitored_rank *rank, int64_t now) {
    check_descriptors(rank);
    _Atomic int64_t *compared_at = &rank->peers->summary->calls_compared_at;
    const bool compares = health_is_ok(rank->health) && is_due(compared_at, now);
    /* A mismatch says more than the absence or the deadlock that `watch` might take it for. */
    const bool is_disputed = mismatch_poll(rank->health, &rank->dispute, compares);
    if (compares && !is_disputed) {
        atomic_store(compared_at, now);
    }
    return is_disputed || rank->watch(rank->owner);
}

/* Returns whether the rank stays awake. */
static bool look_at(struct monitored_rank *rank, int64_t now, bool is_awake) {
    const struct peer_table *peers = rank->peers;
    atomic_store_explicit(&peers_own_entry(peers)->heartbeat, now, memory_order_relaxed);
    if (is_due(&peers->summary->lives_checked_at, now)) {
        peers_check_lives(peers);
        atomic_store(&peers->summary->lives_checked_at, now);
    }
    const bool is_new = has_news(rank);
    if (is_new || is_awake) {
        overlay_wake(rank->overlay);
    }
    pthread_mutex_lock(&rank->checks_lock);
    const bool wants_more = rank->has_checks && check(rank, now);
    pthread_mutex_unlock(&rank->checks_lock);
    return is_new || wants_more;
}

/* ---- The thread ---- */

static void look_at_ranks(struct monitor *monitor, int64_t now, bool idle_ones_too) {
    atomic_store(&monitor->is_busy, false);
    struct monitored_rank *rank;
    TAILQ_FOREACH(rank, &monitor->ranks, in_monitor) {
        const bool is_awake =
            atomic_load(&rank->is_awake) && atomic_exchange(&rank->is_awake, false);
        if ((is_awake || idle_ones_too) && look_at(rank, now, is_awake)) {
            atomic_store(&rank->is_awake, true);
            atomic_store(&monitor->is_busy, true);
        }
    }
}

static void serve(struct monitor *monitor, struct request *request) {
    struct monitored_rank *rank = request->rank;
    if (!request->comm_name) {
        TAILQ_REMOVE(&monitor->ranks, rank, in_monitor);
        peers_sign_out(rank->peers);
        return;
    }
    request->outcome.status = peers_sign_in(rank->peers, request->comm_name, request->device);
    if (request->outcome.status == RONDO_OK) {
        TAILQ_INSERT_TAIL(&monitor->ranks, rank, in_monitor);
    } else {
        snprintf(request->outcome.text, sizeof request->outcome.text, "%s", rondo_last_error());
    }
}

static void *monitor_main(void *argument) {
    struct monitor *monitor = argument;
    int64_t looked_at = clock_now();
    int64_t heartbeat_at = looked_at + HEARTBEAT_PERIOD;
    for (;;) {
        doorbell_arm(&monitor->doorbell);
        struct request *request = atomic_exchange(&monitor->request, NULL);
        if (request) {
            serve(monitor, request);
            sem_post(&request->is_done);
            if (TAILQ_EMPTY(&monitor->ranks)) {
                return NULL;
            }
        }
        const int64_t now = clock_now();
        const int64_t due_at =
            max_time(looked_at + MONITOR_PERIOD, atomic_load(&monitor->is_busy) ? 0 : heartbeat_at);
        if (now < due_at) {
            doorbell_sleep(&monitor->doorbell, due_at - now);
            continue;
        }
        /* The pass after this one would be too late for the heartbeats. */
        const bool is_heartbeat = now + MONITOR_PERIOD > heartbeat_at;
        look_at_ranks(monitor, now, is_heartbeat);
        looked_at = clock_now();
        heartbeat_at = is_heartbeat ? now + HEARTBEAT_PERIOD : heartbeat_at;
    }
}

/* ---- Requests ---- */

static void ask(struct monitor *monitor, struct request *request) {
    sem_init(&request->is_done, 0, 0);
    atomic_store(&monitor->request, request);
    doorbell_wake(&monitor->doorbell);
    while (sem_wait(&request->is_done) != 0) {
        /* interrupted by a signal */
    }
    if (request->outcome.status == RONDO_OK) {
        monitor->rank_count += request->comm_name ? 1 : -1;
    }
    if (monitor->rank_count == 0) {
        pthread_join(monitor->thread, NULL);
    }
}

static rondo_status add(struct request *request) {
    struct monitor *monitor = monitors;
    while (monitor->rank_count == RANKS_PER_MONITOR) {
        if (++monitor == monitors + MOST_MONITORS) {
            return fail(RONDO_ERROR_SYSTEM, "this process has too many communicators");
        }
    }
    if (monitor->rank_count == 0) {
        TAILQ_INIT(&monitor->ranks);
        RETURN_IF_FAILED(thread_start(&monitor->thread, "rondo-monitor", monitor_main, monitor));
    }
    struct monitored_rank *rank = request->rank;
    pthread_mutex_init(&rank->checks_lock, NULL);
    rank->monitor = monitor;
    rank->peers->wake_monitor = wake;
    rank->peers->monitored = rank;
    ask(monitor, request);
    if (request->outcome.status != RONDO_OK) {
        rank->monitor = NULL;
        rank->peers->wake_monitor = NULL;
        status_remember(request->outcome.text);
    }
    return request->outcome.status;
}

rondo_status monitor_add(struct monitored_rank *rank, const char *comm_name, int device) {
    pthread_mutex_lock(&lock);
    const rondo_status status =
        add(&(struct request){.rank = rank, .comm_name = comm_name, .device = device});
    pthread_mutex_unlock(&lock);
    return status;
}

void monitor_remove(struct monitored_rank *rank) {
    if (rank->monitor) {
        pthread_mutex_lock(&lock);
        ask(rank->monitor, &(struct request){.rank = rank});
        pthread_mutex_unlock(&lock);
    }
}

static void set_checks(struct monitored_rank *rank, bool has_checks) {
    if (rank->monitor) {
        pthread_mutex_lock(&rank->checks_lock);
        rank->has_checks = has_checks;
        pthread_mutex_unlock(&rank->checks_lock);
    }
}

void monitor_begin_checks(struct monitored_rank *rank) {
    set_checks(rank, true);
}

void monitor_end_checks(struct monitored_rank *rank) {
    set_checks(rank, false);
}
