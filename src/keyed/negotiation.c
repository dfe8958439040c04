/* One all-gather carries a few messages from each rank, and a second follows if any has more. */
#include "keyed/coordinator.h"

#include <stdlib.h>
#include <string.h>

/* All ranks' messages in one round, unless each has only one. */
#define MOST_BYTES (4 * MIB)
/* One rank's, unless priorities must be weighed: these are launched while still in the cache. */
#define USUAL_SHARE (16 * KIB)

enum {
    HEADER_BYTES = 256,
    TO_BE_SENT = -1 /* in place of a rank */
};

struct round_header {
    uint64_t bytes;
    char messages[HEADER_BYTES - sizeof(uint64_t)]; /* if they fit */
};

static rondo_status reserve(struct bytes *bytes, size_t needed) {
    return MAKE_ROOM(bytes->data, bytes->capacity, needed) ? RONDO_OK
                                                           : fail_no_memory("negotiating keys");
}

static struct key_message *message_at(const char *place) {
    return (struct key_message *)place;
}

/* Prefetches the keys of the next few messages, and gives the end of those. */
static const char *prefetch(const struct keyed_worker *worker, const char *next, const char *end) {
    uint64_t hashes[KEYS_AT_ONCE];
    int count = 0;
    for (; next < end && count < KEYS_AT_ONCE; next += message_at(next)->bytes) {
        hashes[count++] = message_at(next)->ref_count > 0 ? first_ref(message_at(next))->hash : 0;
    }
    keys_prefetch(&worker->scheduler.keys, hashes, count);
    return next;
}

/* Shows a rank's messages to the scheduler. It numbers those of TO_BE_SENT, and adds any others. */
static rondo_status feed(struct keyed_worker *worker, int rank, const char *messages,
                         size_t bytes) {
    struct scheduler *scheduler = &worker->scheduler;
    const char *prefetched = messages;
    for (size_t offset = 0; offset < bytes; offset += message_at(messages + offset)->bytes) {
        if (messages + offset == prefetched) {
            prefetched = prefetch(worker, prefetched, messages + bytes);
        }
        struct key_message *message = message_at(messages + offset);
        RETURN_IF_FAILED(rank == TO_BE_SENT ? scheduler_number(scheduler, message)
                                            : scheduler_add(scheduler, rank, message, &worker->sent,
                                                            worker->last_round));
    }
    return RONDO_OK;
}

static rondo_status write_messages(struct keyed_worker *worker, size_t *bytes) {
    const size_t most = MOST_BYTES / (size_t)worker->coordinator->peers->rank_count;
    const size_t share = worker->has_priorities ? most : min_size(most, USUAL_SHARE);
    while (!TAILQ_EMPTY(&worker->unsent) && *bytes < share) {
        const struct key_message *message = TAILQ_FIRST(&worker->unsent)->message;
        RETURN_IF_FAILED(reserve(&worker->outgoing, *bytes + message->bytes));
        memcpy(worker->outgoing.data + *bytes, message, message->bytes);
        *bytes += message->bytes;
        submissions_push(&worker->sent, submissions_pop(&worker->unsent));
    }
    return feed(worker, TO_BE_SENT, worker->outgoing.data, *bytes);
}

rondo_status negotiate(struct keyed_worker *worker, bool *has_news) {
    rondo_comm *control = comm_handle(worker->control);
    const size_t rank_count = (size_t)worker->coordinator->peers->rank_count;
    const size_t headers_bytes = rank_count * sizeof(struct round_header);
    size_t bytes = 0;
    RETURN_IF_FAILED(write_messages(worker, &bytes));
    struct round_header own = {.bytes = bytes};
    if (bytes > 0 && bytes <= sizeof own.messages) {
        memcpy(own.messages, worker->outgoing.data, bytes);
    }
    RETURN_IF_FAILED(reserve(&worker->incoming, headers_bytes));
    RETURN_IF_FAILED(
        rondo_all_gather(control, &own, worker->incoming.data, sizeof own, RONDO_UINT8, NULL));

    size_t longest = 0;
    for (size_t rank = 0; rank < rank_count; rank++) {
        longest =
            max_size(longest, ((const struct round_header *)worker->incoming.data)[rank].bytes);
    }
    *has_news = longest > 0;
    const bool all_fit = longest <= sizeof own.messages;
    if (!all_fit) {
        RETURN_IF_FAILED(reserve(&worker->outgoing, longest));
        RETURN_IF_FAILED(reserve(&worker->incoming, headers_bytes + rank_count * longest));
        memset(worker->outgoing.data + bytes, 0, longest - bytes);
        RETURN_IF_FAILED(rondo_all_gather(control, worker->outgoing.data,
                                          worker->incoming.data + headers_bytes, longest,
                                          RONDO_UINT8, NULL));
    }
    worker->last_round = clock_now();
    for (size_t rank = 0; rank < rank_count; rank++) {
        const struct round_header *header =
            (const struct round_header *)worker->incoming.data + rank;
        const char *messages =
            all_fit ? header->messages : worker->incoming.data + headers_bytes + rank * longest;
        RETURN_IF_FAILED(feed(worker, (int)rank, messages, header->bytes));
    }
    return RONDO_OK;
}
