/* One keyed operation on this rank, from the call until its request is freed. */
#ifndef RONDO_KEYED_SUBMISSION_H
#define RONDO_KEYED_SUBMISSION_H

#include "exec/tracing.h"
#include "gpu/driver.h"
#include "keyed/announcement.h"
#include "keyed/handle.h"

struct submission {
    struct submission *next;
    rondo_keyed *owner;     /* NULL for the closing of a scope */
    rondo_request *request; /* in whose memory it lives */
    int64_t since;
    struct span span;
    struct announcement *announcement;

    /* On a device. The event marks the input and then, from `is_launched` on, the result. */
    cu_context context;
    cu_event event;
    atomic_bool is_launched;
    struct doorbell
        launch_doorbell; /* woken after `is_launched` is set, and when the request fails */

    /* The collective or, if it is uneven, a send and a receive for each rank. */
    struct operation operations[];
};

struct queue {
    struct submission *first;
    struct submission *last;
    bool has_priorities; /* among those that have joined it since it was empty */
};

static inline void queue_push(struct queue *queue, struct submission *submission) {
    submission->next = NULL;
    queue->has_priorities =
        (queue->first && queue->has_priorities) || submission->announcement->priority != 0;
    *(queue->first ? &queue->last->next : &queue->first) = submission;
    queue->last = submission;
}

static inline struct submission *queue_pop(struct queue *queue) {
    struct submission *first = queue->first;
    queue->first = first ? first->next : NULL;
    return first;
}

/* Empties `from` onto the end of `queue`. */
static inline void queue_take_all(struct queue *queue, struct queue *from) {
    if (from->first) {
        queue->has_priorities = (queue->first && queue->has_priorities) || from->has_priorities;
        *(queue->first ? &queue->last->next : &queue->first) = from->first;
        queue->last = from->last;
        from->first = NULL;
    }
}

static inline const char *submission_key(const struct submission *submission) {
    return first_mention(submission->announcement)->name;
}

/* Copies the key, which has been checked. The caller fills in the operations and the shape. */
rondo_status submission_new(struct submission **submission, rondo_keyed *owner,
                            const rondo_key *key, bool is_uneven, int rank_count);
rondo_status submission_new_closing(struct submission **submission, uint32_t scope);

/* For one that the user has never seen. */
void submission_discard(struct submission *submission);

/* Once it is filled in. The span ends with its result. */
void submission_trace(struct submission *submission, const struct traced_comm *comm);

void submission_note_launch(struct submission *submission);

/* These call callbacks, so hold no lock. `text` follows the key's name in the error. */
void submissions_succeed(struct queue *queue);
void submissions_fail(struct queue *queue, rondo_status status, const char *text);

#endif
