/* One all-gather carries a few announcements from each rank, and a second any that did not fit. */
#include "keyed/session.h"

#include <stdlib.h>
#include <string.h>

/* All ranks' announcements in one round, unless each has only one. */
#define MOST_BYTES (4 * MIB)
/* One rank's, unless priorities must be weighed: these are launched while still in the cache. */
#define USUAL_SHARE (16 * KIB)

enum {
    SLIP_BYTES = 256
};

struct slip {
    uint64_t bytes;
    char announcements[SLIP_BYTES - sizeof(uint64_t)]; /* if they fit */
};

static rondo_status reserve(struct bytes *bytes, size_t needed) {
    if (needed <= bytes->capacity) {
        return RONDO_OK;
    }
    const size_t capacity = max_size(needed, 2 * bytes->capacity);
    char *data = realloc(bytes->data, capacity);
    if (!data) {
        return fail_no_memory("announcing keys");
    }
    *bytes = (struct bytes){data, capacity};
    return RONDO_OK;
}

static uint64_t hash_in(const struct announcement *announcement) {
    return announcement->mention_count > 0 ? first_mention(announcement)->hash : 0;
}

static void prefetch_unannounced(const struct session *session) {
    uint64_t hashes[KEYS_AT_ONCE];
    int count = 0;
    for (const struct submission *each = session->unannounced.first; each && count < KEYS_AT_ONCE;
         each = each->next) {
        hashes[count++] = hash_in(each->announcement);
    }
    keys_prefetch(&session->agenda.keys, hashes, count);
}

static void prefetch_heard(const struct session *session, const char *next, const char *end) {
    uint64_t hashes[KEYS_AT_ONCE];
    int count = 0;
    for (; next < end && count < KEYS_AT_ONCE; next += ((const struct announcement *)next)->bytes) {
        hashes[count++] = hash_in((const struct announcement *)next);
    }
    keys_prefetch(&session->agenda.keys, hashes, count);
}

static rondo_status write_announcements(struct session *session, size_t *bytes) {
    const size_t most = MOST_BYTES / (size_t)session->control->rank_count;
    const size_t share = session->unannounced.has_priorities ? most : min_size(most, USUAL_SHARE);
    for (size_t done = 0; session->unannounced.first && *bytes < share; done++) {
        if (done % KEYS_AT_ONCE == 0) {
            prefetch_unannounced(session);
        }
        struct announcement *announcement = session->unannounced.first->announcement;
        RETURN_IF_FAILED(agenda_number(&session->agenda, announcement));
        RETURN_IF_FAILED(reserve(&session->outgoing, *bytes + announcement->bytes));
        memcpy(session->outgoing.data + *bytes, announcement, announcement->bytes);
        *bytes += announcement->bytes;
        queue_push(&session->announced, queue_pop(&session->unannounced));
    }
    return RONDO_OK;
}

static rondo_status hear(struct session *session, int rank, const char *announcements,
                         size_t bytes) {
    for (size_t offset = 0, done = 0; offset < bytes; done++) {
        if (done % KEYS_AT_ONCE == 0) {
            prefetch_heard(session, announcements + offset, announcements + bytes);
        }
        const struct announcement *announcement =
            (const struct announcement *)(announcements + offset);
        RETURN_IF_FAILED(agenda_hear(&session->agenda, rank, announcement, &session->announced,
                                     session->heard_at));
        offset += announcement->bytes;
    }
    return RONDO_OK;
}

rondo_status round_run(struct session *session, bool *has_news) {
    rondo_comm *control = session->control;
    const size_t rank_count = (size_t)control->rank_count;
    const size_t slips_bytes = rank_count * sizeof(struct slip);
    size_t bytes = 0;
    RETURN_IF_FAILED(write_announcements(session, &bytes));
    struct slip own = {.bytes = bytes};
    if (bytes > 0 && bytes <= sizeof own.announcements) {
        memcpy(own.announcements, session->outgoing.data, bytes);
    }
    RETURN_IF_FAILED(reserve(&session->incoming, slips_bytes));
    RETURN_IF_FAILED(rondo_all_gather(control->handle, &own, session->incoming.data, sizeof own,
                                      RONDO_UINT8, NULL));

    size_t longest = 0;
    for (size_t rank = 0; rank < rank_count; rank++) {
        longest = max_size(longest, ((const struct slip *)session->incoming.data)[rank].bytes);
    }
    *has_news = longest > 0;
    const bool all_fit = longest <= sizeof own.announcements;
    if (!all_fit) {
        RETURN_IF_FAILED(reserve(&session->outgoing, longest));
        RETURN_IF_FAILED(reserve(&session->incoming, slips_bytes + rank_count * longest));
        memset(session->outgoing.data + bytes, 0, longest - bytes);
        RETURN_IF_FAILED(rondo_all_gather(control->handle, session->outgoing.data,
                                          session->incoming.data + slips_bytes, longest,
                                          RONDO_UINT8, NULL));
    }
    session->heard_at = clock_now();
    for (size_t rank = 0; rank < rank_count; rank++) {
        const struct slip *slip = (const struct slip *)session->incoming.data + rank;
        const char *announcements =
            all_fit ? slip->announcements : session->incoming.data + slips_bytes + rank * longest;
        RETURN_IF_FAILED(hear(session, (int)rank, announcements, slip->bytes));
    }
    return RONDO_OK;
}
