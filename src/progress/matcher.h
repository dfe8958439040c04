/*
 * Matches one rank's tagged receives with what the ranks send it. Like the proxy's queues, it
 * belongs to the holder of the turn.
 *
 * A link is read only while a task needs something from it. What is then in the way, and matches no
 * posted receive, is kept as an unexpected message.
 */
#pragma once

#include "exec/executor.h"

struct tagged_link;
struct unexpected_message;

/* The task has left the matcher. After an error, its text is the thread's last error. */
typedef void task_ender(void *owner, struct task *task, rondo_status status);

struct matcher {
    struct executor *executor;
    task_ender *end_task;
    void *owner;

    struct task_list tasks;  /* all of them, by their `in_matcher` */
    struct task_list posted; /* the receives that have matched nothing, oldest first */
    size_t posted_for_any_rank;
    TAILQ_HEAD(, unexpected_message) unexpected;
    TAILQ_HEAD(, tagged_link) links;
    struct tagged_link **links_by_peer; /* NULL until the first task */
    int link_count;
    unsigned cancellations_seen;
    atomic_bool is_closing; /* no more tasks will come; any thread may set it */
};

void matcher_init(struct matcher *matcher, struct executor *executor, task_ender *end_task,
                  void *owner);

/* It must have no tasks. */
void matcher_free(struct matcher *matcher);

static inline bool matcher_is_idle(const struct matcher *matcher) {
    return TAILQ_EMPTY(&matcher->tasks);
}

/* The task, which is part of a request, may end at once. */
void matcher_add(struct matcher *matcher, struct task *task);

/* Gives every link that is in use one look. False if nothing got further. */
bool matcher_advance(struct matcher *matcher);

/* Adds the ranks that could take a task further. */
void matcher_add_blockers(const struct matcher *matcher, struct rank_set *blockers);

/* Fills in the record's call, its blocker and its suspect. */
void matcher_describe_wait(const struct matcher *matcher, const struct task *task,
                           struct wait_record *record);
