/*
 * One rank's puts, signals and waits. A put is a copy into a window that this rank has mapped, or
 * else packets on a link (put_links.h). Either way it ends by raising a count on the target's
 * board.
 */
#pragma once

#include "exec/host/executor.h"
#include "exec/one_sided/board.h"
#include "exec/shared_words.h"
#include "mem/window.h"
#include "monitor/health.h"

struct put_links;

struct one_sided {
    /* Whoever opens the executor sets these. */
    const struct peer_table *peers;
    const struct placement *placement;
    struct health *health;
    struct windows *windows;
    char *boards; /* of this host's ranks, in their order */

    atomic_bool is_in_use; /* set before any peer can know of a window; else no board is touched */
    struct put_links *_Atomic links; /* NULL until some rank is out of reach */
};

size_t one_sided_board_bytes(int rank_count);

/* The boards lie at the end of the segment, and most of them stays untouched. */
size_t one_sided_region_bytes(int rank_count);

/* Of a rank on this host. */
static inline size_t one_sided_board_offset(const struct one_sided *own, int rank) {
    return (size_t)placement_position_on_host(own->placement, rank) *
           one_sided_board_bytes(own->peers->rank_count);
}

static inline struct signal_board *one_sided_board(const struct one_sided *own, int rank) {
    return (struct signal_board *)(own->boards + one_sided_board_offset(own, rank));
}

static inline struct signal_counts *one_sided_counts(const struct one_sided *own, int target,
                                                     int sender) {
    return (struct signal_counts *)(one_sided_board(own, target) + 1) + sender;
}

static inline bool one_sided_shares_host(const struct one_sided *own, int rank) {
    return placement_shares_host(own->placement, own->peers->rank, rank);
}

/* Whether the target's windows may be written. If so, the caller then stores 0 in the claim. */
static inline bool one_sided_claim(uint32_t *claim, const struct signal_board *board, int target) {
    STORE(*claim, (uint32_t)target + 1);
    if (UNLIKELY(LOAD(board->is_closed))) {
        STORE(*claim, 0);
        return false;
    }
    return true;
}

/* After the rank has departed. Once it returns, nobody writes the rank's windows. */
void one_sided_close_windows(const struct one_sided *own);

/* ---- Words and errors ---- */

void one_sided_name_put(size_t bytes, char name[WAIT_RECORD_CALL_BYTES]);
void one_sided_name_wait(unsigned signal, uint64_t missing, char name[WAIT_RECORD_CALL_BYTES]);

/*
 * For a put to a peer that is gone: fails the communicator. But nothing is lost if a rank has left
 * in good order without a signal that brings no data, so that gives RONDO_OK.
 */
rondo_status one_sided_lose_put(const struct one_sided *own, int peer, size_t bytes);
