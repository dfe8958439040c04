/* One keyed operation on this rank, from the call until its request is freed. */
#pragma once

#include "exec/tracing.h"
#include "gpu/driver.h"
#include "keyed/handle.h"
#include "util/types.h"

#include <sys/queue.h>

/*
 * ---- The message that tells the other ranks of a submission ----
 *
 * Only ranks of one release meet, so it needs no version. Every part is a multiple of 8 bytes long.
 */

/* What all ranks must agree on. */
struct shape {
    uint64_t count; /* 0 if uneven */
    int32_t root;
    uint8_t kind;
    uint8_t type;
    uint8_t op;
    bool is_uneven;
};

/* Equal for shapes that differ in nothing but their counts. */
static inline uint64_t shape_class(const struct shape *shape) {
    return (uint64_t)shape->root << 32 | (uint64_t)shape->is_uneven << 24 |
           (uint64_t)shape->kind << 16 | (uint64_t)shape->type << 8 | shape->op;
}

/* In place of a use's number, for a used-once key that has run and been forgotten. */
#define FINISHED_USE UINT64_MAX

/* Refers to one use of a key. */
struct key_ref {
    uint64_t hash;   /* seeded by the scope, so one name has another hash in each */
    uint64_t number; /* from 0 */
    uint32_t length;
    uint32_t is_once; /* the sender has submitted it with RONDO_KEY_ONCE */
    char name[];      /* ends in a zero */
};

/*
 * It is followed by a reference to its key, one to each key that it comes after and, if it is
 * uneven, how much the rank sends to each rank and then receives from each. With no reference at
 * all, it closes its scope.
 */
struct key_message {
    struct shape shape;
    uint32_t scope; /* keys of different scopes never meet */
    int32_t priority;
    uint32_t ref_count;
    uint32_t bytes; /* with all that follows */
};

static inline size_t ref_bytes(size_t length) {
    return sizeof(struct key_ref) + round_up(length + 1, sizeof(uint64_t));
}

static inline struct key_ref *first_ref(const struct key_message *message) {
    return (struct key_ref *)(message + 1);
}

static inline struct key_ref *next_ref(const struct key_ref *ref) {
    return (struct key_ref *)((const char *)ref + ref_bytes(ref->length));
}

static inline size_t uneven_counts_bytes(int rank_count) {
    return 2 * (size_t)rank_count * sizeof(uint64_t);
}

static inline uint64_t *uneven_counts(const struct key_message *message, int rank_count) {
    return (uint64_t *)((const char *)message + message->bytes - uneven_counts_bytes(rank_count));
}

/* ---- The submission ---- */

struct submission {
    TAILQ_ENTRY(submission) in_list;
    rondo_keyed *owner;          /* NULL for the closing of a scope */
    rondo_request *request;      /* in whose memory it lives */
    struct once_keys *once_keys; /* the table that it was put in, or NULL */
    int64_t since;
    struct span span;
    struct key_message *message;

    /* On a GPU. The event marks the input and then, from `is_launched` on, the result. */
    cu_context context;
    cu_event event;
    atomic_bool is_launched;
    struct doorbell launch_doorbell; /* woken at the launch, and when the request fails */

    /* The collective or, if it is uneven, a send and a receive for each rank. */
    struct operation operations[];
};

TAILQ_HEAD(submissions, submission);

/* NULL if there is none. */
static inline struct submission *submissions_pop(struct submissions *list) {
    struct submission *first = TAILQ_FIRST(list);
    if (first) {
        TAILQ_REMOVE(list, first, in_list);
    }
    return first;
}

static inline void submissions_push(struct submissions *list, struct submission *submission) {
    TAILQ_INSERT_TAIL(list, submission, in_list);
}

static inline const char *submission_key(const struct submission *submission) {
    return first_ref(submission->message)->name;
}

/* Copies the checked key, under the owner's lock. The caller fills in operations and shape. */
rondo_status submission_new(struct submission **submission, rondo_keyed *owner,
                            const rondo_key *key, bool is_uneven, int rank_count);
rondo_status submission_new_closing(struct submission **submission, uint32_t scope);

/* The last step before one with RONDO_KEY_ONCE is posted: lets later ones name it in `after`. */
rondo_status submission_add_to_once_keys(struct submission *submission);

/* For a handle that is being freed. It takes NULL too. */
void once_keys_release(struct once_keys *keys);

/* For one that the user has never seen. */
void submission_discard(struct submission *submission);

/* Once it is filled in. The span ends with its result. */
void submission_trace(struct submission *submission, const struct traced_comm *comm);

/* These call callbacks, so hold no lock. `text` follows the key's name in the error. */
void submissions_succeed(struct submissions *list);
void submission_fail(struct submission *submission, rondo_status status, const char *text);
