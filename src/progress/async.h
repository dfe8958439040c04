/* Host groups as requests. Their tasks run in their communicators' proxies. */
#ifndef RONDO_PROGRESS_ASYNC_H
#define RONDO_PROGRESS_ASYNC_H

#include "exec/executor.h"
#include "progress/proxy.h"

/* A host executor's context is its proxy. */
rondo_status async_open(struct executor *executor);
void async_close(struct executor *executor);

static inline bool async_is_busy(const struct executor *executor) {
    return proxy_is_busy(executor->context);
}

/* The request gets its own copy of the tasks. It takes `*memory` over, and frees that at its end.
 */
rondo_status async_start(const struct queue_list *queues, char **memory, rondo_request **request);

/* For a blocking group that must take its place behind requests. */
rondo_status async_run(const struct queue_list *queues);

/* Returns when the executor has no unfinished request. No more may come. */
void async_finish(struct executor *executor);

#endif
