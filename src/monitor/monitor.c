#include "monitor/monitor.h"

#include "monitor/remote/overlay.h"
#include "util/descriptors.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <semaphore.h>
#include <stdio.h>

/* On a GPU, the look that finds the death may have to be followed by another. */
enum {
    /* The kernel marks no more than 2048 robust mutexes of a thread that dies. */
    RANKS_PER_MONITOR = 2000,
    MOST_MONITORS = 16
};

/* Only the thread that locks a robust mutex can unlock it, so ranks come and go by request. */
struct request {
    struct monitored_rank *rank;
    const char *comm_name; /* NULL to remove the rank */
    int device;
    struct failure outcome;
    sem_t is_done; /* which publishes the outcome */
};

/*
 * All that a look at an idle rank needs. Communicators are large and far apart, so that reading any
 * of one would cost several cache and TLB misses.
 */
struct polled_rank {
    struct monitored_rank *rank;
    struct peer_table peers; /* a copy */
    struct alert_words alerts;
    unsigned sum; /* of the polled counts, at the last look */
};

struct monitor {
    pthread_t thread;
    int rank_count; /* it changes only during a request; the thread runs while it is above 0 */
    struct request *_Atomic request;
    struct doorbell doorbell;
    atomic_bool is_busy; /* some rank is awake */
    struct polled_rank ranks[RANKS_PER_MONITOR];
};

/* It is held throughout a request. The monitors never take it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct monitor monitors[MOST_MONITORS];

static void forget_monitors(void) {
    pthread_mutex_init(&lock, NULL);
    for (int i = 0; i < MOST_MONITORS; i++) {
        monitors[i].rank_count = 0;
        atomic_store(&monitors[i].request, NULL);
    }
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

/* ---- One rank. It takes constant time, unless a scan of its table is due. ---- */

/*
 * Whichever rank comes first scans the table for all of the host. It stores the time afterwards, so
 * one that is stopped halfway holds nobody up. Clocks may differ between time namespaces.
 */
static bool is_due(const _Atomic int64_t *scanned_at, int64_t now) {
    const int64_t age = now - atomic_load(scanned_at);
    return age >= SCAN_HOLDS_FOR || age <= -SCAN_HOLDS_FOR;
}

/* Writes the heartbeat and marks deaths. True after a change or a call, or if a stream waits. */
static bool poll_rank(struct polled_rank *polled, int64_t now) {
    const struct peer_table *peers = &polled->peers;
    struct peer *entry = peers_own_entry(peers);
    atomic_store_explicit(&entry->liveness.heartbeat, now, memory_order_relaxed);
    if (is_due(&peers->summary->lives_checked_at, now)) {
        peers_check_lives(peers);
        atomic_store(&peers->summary->lives_checked_at, now);
    }
    /* Each of these only rises. */
    const unsigned sum = atomic_load(&peers->summary->changes) +
                         history_latest(&entry->calls.collectives) +
                         atomic_load(&entry->network.lacks_descriptors);
    bool has_news = sum != polled->sum;
    polled->sum = sum;
    for (size_t i = 0; i < polled->alerts.count; i++) {
        has_news |= __atomic_load_n(&polled->alerts.words[i], __ATOMIC_RELAXED) != 0;
    }
    return has_news;
}

static bool must_compare(const struct peer_table *peers, int64_t now) {
    if (!is_due(&peers->summary->calls_compared_at, now)) {
        return false;
    }
    const bool has_new_calls = mismatch_has_new_calls(peers);
    if (!has_new_calls) {
        atomic_store(&peers->summary->calls_compared_at, now);
    }
    return has_new_calls;
}

static bool check(struct monitored_rank *rank, bool compares, int64_t now) {
    const struct peer_table *peers = rank->peers;
    if (atomic_load(&peers_own_entry(peers)->network.lacks_descriptors) &&
        health_is_ok(rank->health)) {
        struct text text = {0};
        text_add(&text, "rank %d ", peers->rank);
        descriptors_describe_lack(&text);
        health_fail(rank->health, RONDO_ERROR_SYSTEM, text.string);
    }
    /* A mismatch says more than the absence or the deadlock that `watch` might take it for. */
    if (mismatch_poll(rank->health, &rank->dispute, compares)) {
        return true;
    }
    if (compares && health_is_ok(rank->health)) {
        atomic_store(&peers->summary->calls_compared_at, now);
    }
    return rank->watch(rank->owner);
}

static void look_at(struct monitor *monitor, struct polled_rank *polled, int64_t now,
                    bool is_awake) {
    struct monitored_rank *rank = polled->rank;
    const bool has_news = poll_rank(polled, now);
    const bool compares = must_compare(&polled->peers, now);
    if (has_news || is_awake) {
        overlay_wake(rank->overlay);
    } else if (!compares && !peers_need_this_rank(&polled->peers)) {
        return;
    }
    pthread_mutex_lock(&rank->checks_lock);
    const bool wants_more = rank->has_checks && check(rank, compares, now);
    polled->alerts = rank->has_checks ? rank->alerts : (struct alert_words){0};
    pthread_mutex_unlock(&rank->checks_lock);
    if (has_news || wants_more) {
        atomic_store(&rank->is_awake, true);
        atomic_store(&monitor->is_busy, true);
    }
}

/* ---- The thread ---- */

static FORCED_INLINE void prefetch_polled_words(const struct polled_rank *polled) {
    __builtin_prefetch(polled->peers.summary);
    __builtin_prefetch(&peers_own_entry(&polled->peers)->liveness.heartbeat);
    __builtin_prefetch(&peers_own_entry(&polled->peers)->calls.collectives);
    prefetch_bytes(polled->alerts.words, polled->alerts.count * sizeof *polled->alerts.words);
}

static void look_at_ranks(struct monitor *monitor, int64_t now, bool idle_ones_too) {
    const bool is_busy = atomic_exchange(&monitor->is_busy, false);
    for (int i = 0; i < monitor->rank_count; i++) {
        atomic_bool *flag = &monitor->ranks[i].rank->is_awake;
        const bool is_awake = is_busy && atomic_load(flag) && atomic_exchange(flag, false);
        if (idle_ones_too && i + 2 < monitor->rank_count) {
            prefetch_polled_words(&monitor->ranks[i + 2]);
        }
        if (is_awake || idle_ones_too) {
            look_at(monitor, &monitor->ranks[i], now, is_awake);
        }
    }
}

static void serve(struct monitor *monitor, struct request *request) {
    struct monitored_rank *rank = request->rank;
    if (!request->comm_name) {
        struct polled_rank *polled = monitor->ranks;
        while (polled->rank != rank) {
            polled++;
        }
        *polled = monitor->ranks[--monitor->rank_count];
        peers_detach(rank->peers);
        return;
    }
    request->outcome.status = peers_attach(rank->peers, request->comm_name, request->device);
    if (request->outcome.status == RONDO_OK) {
        monitor->ranks[monitor->rank_count++] =
            (struct polled_rank){.rank = rank, .peers = *rank->peers};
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
            const bool is_over = monitor->rank_count == 0;
            sem_post(&request->is_done);
            if (is_over) {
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
    wake(rank);
}

void monitor_end_checks(struct monitored_rank *rank) {
    set_checks(rank, false);
}
