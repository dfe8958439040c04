#include "socket/loop.h"

#include "util/hash_table.h"
#include "util/status.h"
#include "util/system.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    EVENTS_AT_ONCE = 64
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Signalled when the thread has ended, or is held anew. */
static pthread_cond_t holders_changed = PTHREAD_COND_INITIALIZER;
static int holders;
static int poller = -1; /* open while the thread runs */
static int wake_event = -1;
static int64_t sleeps_until; /* 0 while the thread is awake */
static TAILQ_HEAD(timer_list, timer) timers = TAILQ_HEAD_INITIALIZER(timers); /* by due time */
static struct timer *last_started; /* NULL once it has stopped */

/* Events name sockets, not objects, since an object may be freed while its event is on the way. */
static struct hash_table by_socket;

void loop_lock(void) {
    pthread_mutex_lock(&lock);
}

static void unlock(void) {
    pthread_mutex_unlock(&lock);
}

void loop_unlock(void) {
    while (holders == 0 && poller >= 0) {
        pthread_cond_wait(&holders_changed, &lock);
    }
    unlock();
}

static void close_loop(void) {
    descriptor_close(&poller);
    descriptor_close(&wake_event);
    hash_table_free(&by_socket);
}

static void enter_child(void) {
    size_t cursor = 0;
    for (const struct watched *each; (each = hash_table_next(&by_socket, &cursor));) {
        close(each->socket);
    }
    close_loop();
    holders = 0;
    sleeps_until = 0;
    TAILQ_INIT(&timers);
    last_started = NULL;
    pthread_cond_init(&holders_changed, NULL);
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(loop_lock, unlock, enter_child);
}

static void wake_by(int64_t time) {
    if (time < sleeps_until) {
        sleeps_until = 0;
        eventfd_write(wake_event, 1);
    }
}

void timer_stop(struct timer *timer) {
    if (timer->due_at != 0) {
        TAILQ_REMOVE(&timers, timer, in_order);
        timer->due_at = 0;
        last_started = last_started == timer ? NULL : last_started;
    }
}

/* Timers that fire together are started again one after another, and so need no search. */
static void start_at(struct timer *timer, int64_t due_at) {
    timer_stop(timer);
    struct timer *before = last_started && last_started->due_at == due_at
                               ? last_started
                               : TAILQ_LAST(&timers, timer_list);
    while (before && before->due_at > due_at) {
        before = TAILQ_PREV(before, timer_list, in_order);
    }
    if (before) {
        TAILQ_INSERT_AFTER(&timers, before, timer, in_order);
    } else {
        TAILQ_INSERT_HEAD(&timers, timer, in_order);
    }
    timer->due_at = due_at;
    last_started = timer;
    wake_by(due_at);
}

void timer_start(struct timer *timer, int64_t delay) {
    start_at(timer, clock_now() + delay);
}

void timer_start_aligned(struct timer *timer, int64_t period) {
    start_at(timer, (clock_now() / period + 1) * period);
}

static void fire_timers(void) {
    const int64_t now = clock_now();
    for (struct timer *timer; (timer = TAILQ_FIRST(&timers)) && timer->due_at < now;) {
        timer_stop(timer);
        timer->on_due(timer);
    }
}

static void serve_events(void) {
    const struct timer *first = TAILQ_FIRST(&timers);
    sleeps_until = first ? first->due_at : INT64_MAX;
    int milliseconds = -1;
    if (first) {
        const int64_t left = sleeps_until - clock_now();
        milliseconds = left > 0 ? (int)((left + MILLISECOND - 1) / MILLISECOND) : 0;
    }
    struct epoll_event events[EVENTS_AT_ONCE];
    const int own_poller = poller;
    unlock();
    const int count = epoll_wait(own_poller, events, EVENTS_AT_ONCE, milliseconds);
    loop_lock();
    sleeps_until = 0;

    for (int i = 0; i < count; i++) {
        const int socket = events[i].data.fd;
        struct watched *watched = hash_table_find(&by_socket, (uint64_t)socket, NULL, NULL);
        if (socket == wake_event) {
            eventfd_t rings;
            eventfd_read(wake_event, &rings);
        } else if (watched) {
            watched->on_ready(watched);
        }
    }
}

static void *loop_main(void *unused) {
    loop_lock();
    while (holders > 0) {
        serve_events();
        fire_timers();
    }
    close_loop();
    pthread_cond_broadcast(&holders_changed);
    unlock();
    return unused;
}

static rondo_status open_loop(void) {
    poller = epoll_create1(EPOLL_CLOEXEC);
    if (poller < 0) {
        return fail_errno("epoll_create1");
    }
    wake_event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct epoll_event event = {.events = EPOLLIN, .data.fd = wake_event};
    if (wake_event < 0 || epoll_ctl(poller, EPOLL_CTL_ADD, wake_event, &event) != 0) {
        return fail_errno("cannot make the network thread's eventfd");
    }
    pthread_t thread;
    RETURN_IF_FAILED(thread_start(&thread, "rondo-network", loop_main, NULL));
    pthread_detach(thread);
    return RONDO_OK;
}

rondo_status loop_hold(void) {
    const rondo_status status = poller < 0 ? open_loop() : RONDO_OK;
    if (status != RONDO_OK) {
        close_loop();
        return status;
    }
    holders++;
    pthread_cond_broadcast(&holders_changed);
    return RONDO_OK;
}

void loop_release(void) {
    if (--holders == 0) {
        wake_by(0);
    }
}

rondo_status loop_watch(struct watched *watched, int socket, uint32_t events) {
    struct epoll_event event = {.events = events, .data.fd = socket};
    watched->socket = socket;
    if (!hash_table_add(&by_socket, (uint64_t)socket, watched)) {
        descriptor_close(&watched->socket);
        return fail_no_memory("a connection");
    }
    if (epoll_ctl(poller, EPOLL_CTL_ADD, socket, &event) != 0) {
        const rondo_status status = fail_errno("epoll_ctl");
        loop_close(watched);
        return status;
    }
    return RONDO_OK;
}

void loop_set_events(const struct watched *watched, uint32_t events) {
    struct epoll_event event = {.events = events, .data.fd = watched->socket};
    if (epoll_ctl(poller, EPOLL_CTL_MOD, watched->socket, &event) != 0 && errno == ENOENT) {
        epoll_ctl(poller, EPOLL_CTL_ADD, watched->socket, &event);
    }
}

void loop_ignore(const struct watched *watched) {
    epoll_ctl(poller, EPOLL_CTL_DEL, watched->socket, NULL);
}

int loop_hand_over(struct watched *watched) {
    const int socket = watched->socket;
    loop_ignore(watched);
    hash_table_remove(&by_socket, (uint64_t)socket, watched);
    watched->socket = -1;
    return socket;
}

void loop_close(struct watched *watched) {
    if (watched->socket >= 0) {
        close(loop_hand_over(watched));
    }
}
