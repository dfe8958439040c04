/*
 * Copies a roster out of a job's memory, which may change or hold anything. Only this file looks at
 * that memory. It writes nothing there and takes no lock.
 */
#include "peers/remote/mirror.h"
#include "peers/segment.h"
#include "rondo/status/status.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Both arrays are `bytes` long, and the source need not end. */
static void copy_string(char *copy, const char *source, size_t bytes) {
    memcpy(copy, source, bytes - 1);
    copy[bytes - 1] = '\0';
}

/* Peers mark a dead rank, but they may all be stopped. The kernel's mark is there in any case. */
static bool kernel_saw_death(const struct card *card) {
#ifdef __GLIBC__
    return __atomic_load_n(&card->life.__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_OWNER_DIED;
#else
    (void)card;
    return false;
#endif
}

static enum presence read_presence(const struct card *card) {
    const bool has_died = !card->is_mirror && kernel_saw_death(card);
    const enum presence presence = atomic_load(&card->presence);
    if ((unsigned)presence > PRESENCE_UNREACHABLE) {
        return PRESENCE_AWAITED;
    }
    return presence == PRESENCE_HERE && has_died ? PRESENCE_DEAD : presence;
}

static void name_latest_call(const struct history *history, char *name) {
    struct signature signature;
    if (history_find(history, history_latest(history), &signature)) {
        signature_name_call(&signature, signature_kind(&signature), name, CALL_NAME_BYTES);
    }
}

static bool is_a_rank(const struct roster *roster, int rank) {
    return rank >= 0 && rank < roster->rank_count;
}

static bool read_notice(const struct roster *roster, const struct notice_board *board,
                        struct notice *notice) {
    if (!notice_read(board, notice)) {
        return false;
    }
    notice->call[sizeof notice->call - 1] = '\0';
    return is_a_rank(roster, notice->blocker) && is_a_rank(roster, notice->suspect) &&
           notice->since > 0 && notice->since <= clock_now() && notice->looked_at >= 0;
}

static void copy_rank(struct comm_view *view, const struct roster *shared, int rank) {
    const struct card *card = &shared->cards[rank];
    struct card *copy = &view->roster.cards[rank];
    struct rank_view *seen = &view->ranks[rank];
    const enum presence presence = read_presence(card);
    atomic_store(&copy->presence, presence);
    seen->stalled_with = NO_RANK;
    if (presence == PRESENCE_AWAITED) {
        return;
    }
    view->is_hidden |= atomic_load(&card->hiding) == CARD_HIDDEN;
    copy->pid = card->pid;
    copy->host_token = card->host_token;
    copy->comm.device = card->comm.device;
    copy_string(copy->host, card->host, sizeof copy->host);
    if (!view->name[0]) {
        copy_string(view->name, card->comm.name, sizeof view->name);
    }
    name_latest_call(&card->history, seen->latest_collective);
    name_latest_call(&card->transfers, seen->latest_transfer);
    if (presence == PRESENCE_FAILED || presence == PRESENCE_UNREACHABLE) {
        copy->failure.status = card->failure.status;
        copy_string(copy->failure.text, card->failure.text, sizeof copy->failure.text);
    }
    if (presence != PRESENCE_HERE) {
        return;
    }
    atomic_store(&copy->in_call, atomic_load(&card->in_call));
    if (mirror_is_stalled(shared, rank)) {
        const int local_rank = atomic_load(&card->link_stall.local_rank);
        seen->stalled_with = is_a_rank(shared, local_rank) ? local_rank : NO_RANK;
    }
    seen->is_silent = seen->stalled_with == NO_RANK && roster_is_silent(shared, rank);
    seen->has_stalled_key = read_notice(shared, &card->stalled_key, &seen->stalled_key) &&
                            strncmp(seen->stalled_key.call, "key ", strlen("key ")) == 0;
    if (seen->has_stalled_key) {
        seen->stalled_seconds = (double)(clock_now() - seen->stalled_key.since) / SECOND;
    }
    seen->is_waiting = read_notice(shared, &card->wait, &seen->notice);
    if (seen->is_waiting) {
        seen->waited_seconds = (double)(clock_now() - seen->notice.since) / SECOND;
        notice_post(&copy->wait, &seen->notice);
    }
}

static void copy_roster(struct comm_view *view, const struct roster *shared) {
    const size_t card_bytes = (size_t)shared->rank_count * sizeof(struct card);
    view->roster.cards = aligned_alloc(alignof(struct card), card_bytes);
    view->ranks = calloc((size_t)shared->rank_count, sizeof *view->ranks);
    if (!view->roster.cards || !view->ranks) {
        text_add(&view->unreadable, "out of memory");
        return;
    }
    memset(view->roster.cards, 0, card_bytes);
    view->roster.rank = shared->rank;
    view->roster.rank_count = shared->rank_count;
    for (int rank = 0; rank < shared->rank_count; rank++) {
        copy_rank(view, shared, rank);
    }
    const char *refusal = roster_refusal(shared);
    if (refusal) {
        text_add(&view->refusal, "%.511s", refusal);
    }
}

/* In every release the memory starts with the version, in 32 bytes. */
static void explain_unreadable(const char *memory, struct text *text) {
    char version[32];
    copy_string(version, memory, sizeof version);
    if (version[0] && strcmp(version, rondo_version()) != 0) {
        text_add(text, "it is from Rondo %s, and this is %s; ask with that release's command",
                 version, rondo_version());
    } else {
        text_add(text, "its memory is not set up yet, or is damaged");
    }
}

/* Maps the first `bytes`. If the roster is longer it reads nothing, and gives that length. */
static size_t read_within(struct comm_view *view, int file, size_t file_bytes, size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) {
        text_add(&view->unreadable, "cannot map its memory: %s", strerror(errno));
        return bytes;
    }
    struct roster shared;
    size_t needed = bytes;
    if (!roster_view(&shared, memory, file_bytes)) {
        explain_unreadable(memory, &view->unreadable);
    } else if (roster_bytes(shared.rank_count) > bytes) {
        needed = roster_bytes(shared.rank_count);
    } else {
        copy_roster(view, &shared);
    }
    munmap(memory, bytes);
    return needed;
}

void view_read(struct comm_view *view, int file, size_t file_bytes) {
    if (file_bytes < SEGMENT_ALIGNMENT) {
        text_add(&view->unreadable, "its memory is not set up yet");
        return;
    }
    for (size_t tried = 0, needed = SEGMENT_ALIGNMENT; needed > tried;) {
        tried = needed;
        needed = read_within(view, file, file_bytes, tried);
    }
}
