/* A request: the result of background work. The user and the worker each hold it until done. */
#pragma once

#include "rondo.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct queue_list;

/* How the user's threads can speed the work up. Any entry may be NULL. */
struct request_worker {
    /* Works on this thread until the request is done or the deadline passes. It may stop sooner. */
    void (*help)(void *context, rondo_request *request, int64_t deadline);
    /* A callback was set, so perhaps nobody will come to help. */
    void (*hurry)(void *context);
    /* It was canceled or given a timeout. NULL if the worker takes no timeouts. */
    void (*notify)(void *context);
    /* The request is being freed. */
    void (*release)(void *context);
    /* Gives an error if a wait without end, on this thread, would keep the work from being done. */
    rondo_status (*check_may_block)(void);
};

/* This thread's open groups. It runs no callback in one, since its calls would join that. */
extern _Thread_local int group_depth;

/* How many callbacks this thread is in, of work that it has finished. */
extern _Thread_local int callback_depth;

/* Its context is `bytes` of memory that last as long as it does. */
rondo_status request_new_with_room(rondo_request **request, const struct request_worker *worker,
                                   size_t bytes);

/* async.c: runs a copy of the queues' tasks. It takes `*memory` over, and frees that at the end. */
rondo_status async_start(const struct queue_list *queues, char **memory, rondo_request **request);

/* Publishes the result and wakes the waiters. `text` is for an error, and is copied. */
void request_set_result(rondo_request *request, rondo_status status, const char *text);

/* After that: calls the callback, so hold no lock, and gives up the worker's hold. */
void request_let_go(rondo_request *request);

/* One more hold, which rondo_request_free gives up. */
void request_hold(rondo_request *request);

/* Its context, or NULL if it is another worker's. */
void *request_context(const rondo_request *request, const struct request_worker *worker);

bool request_is_done(const rondo_request *request);

/* Whether the thread that made it can do nothing else until it is done. */
bool request_blocks_its_maker(const rondo_request *request);

/* Whether a wait without end, or a timeout of its own, has started its clock. */
bool request_is_awaited(const rondo_request *request);

/* Changes these if the request has a timeout of its own. */
void request_apply_timeout(const rondo_request *request, double *seconds, int64_t *since);

bool request_is_canceled(const rondo_request *request);

/* It rises after any request of the process is canceled, so workers need not ask each. */
unsigned request_cancellations(void);
