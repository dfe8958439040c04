/*
 * The network thread. A process has one, for as long as anything holds it. It serves listeners,
 * makes connections and keeps ranks informed, but moves none of their data.
 *
 * One lock guards all that it touches. Callbacks run under that lock, and every other function in
 * this folder needs it too, unless it says otherwise.
 */
#pragma once

#include "rondo.h"
#include "util/clock.h"
#include "util/util.h"

#include <stddef.h>
#include <sys/epoll.h>
#include <sys/queue.h>

enum {
    LOOP_DESCRIPTORS = 2 /* that the thread itself holds */
};

void loop_lock(void);

/* After the last release, it first waits for the thread to close its descriptors. */
void loop_unlock(void);

rondo_status loop_hold(void);
void loop_release(void);

/* A socket. A forked child closes its copy, so that it cannot hide this process's death. */
struct watched {
    int socket;
    void (*on_ready)(struct watched *watched); /* it may be called needlessly */
};

/* Takes the socket over, and closes it on failure. */
rondo_status loop_watch(struct watched *watched, int socket, uint32_t events);

/* Needs no lock. */
void loop_set_events(const struct watched *watched, uint32_t events);

/* Until events are set again. Even with none set, a polled socket's packets cost more. */
void loop_ignore(const struct watched *watched);

/* Gives up the socket without closing it. It must be watched again before the lock is released. */
int loop_hand_over(struct watched *watched);

/* Does nothing if the socket is -1. */
void loop_close(struct watched *watched);

struct timer {
    void (*on_due)(struct timer *timer);
    int64_t due_at; /* 0 while it is stopped */
    TAILQ_ENTRY(timer) in_order;
};

/* It fires once. Starting one that runs moves it. */
void timer_start(struct timer *timer, int64_t delay);
void timer_stop(struct timer *timer);

/* Fires at the clock's next multiple of `period`, so that all such timers share one wake-up. */
void timer_start_aligned(struct timer *timer, int64_t period);
