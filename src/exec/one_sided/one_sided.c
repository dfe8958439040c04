#include "exec/one_sided/one_sided.h"

#include "monitor/mismatch.h"
#include "peers/segment.h"
#include "util/log.h"
#include "util/timeouts.h"

#include <inttypes.h>

_Static_assert(RONDO_SIGNAL_COUNT == 1 << WANTED_SIGNAL_BITS, "a signal fills those bits");

size_t one_sided_board_bytes(int rank_count) {
    const size_t counts = (size_t)rank_count * sizeof(struct signal_counts);
    return round_up(sizeof(struct signal_board) + counts, SEGMENT_ALIGNMENT);
}

size_t one_sided_region_bytes(int rank_count) {
    return (size_t)min_int(rank_count, MOST_RANKS_ON_HOST) * one_sided_board_bytes(rank_count);
}

static bool has_claim(const struct one_sided *own, int rank) {
    const struct signal_board *board = one_sided_board(own, rank);
    bool has_one = rank == own->peers->rank && LOAD(board->landing_claim);
    for (int block = 0; block < PUT_MOST_BLOCKS; block++) {
        has_one |= LOAD(board->claims[block]) == (uint32_t)own->peers->rank + 1;
    }
    return has_one;
}

/* A claim ends without this rank's help. One that stays is of a process that is stopped or dead. */
void one_sided_close_windows(const struct one_sided *own) {
    if (!atomic_load(&own->is_in_use)) {
        return;
    }
    const struct peer_table *peers = own->peers;
    STORE(one_sided_board(own, peers->rank)->is_closed, true);
    const int64_t began = clock_now();
    FOR_EACH_LOCAL_RANK(rank, peers) {
        while (has_claim(own, rank)) {
            const int64_t waited = clock_now() - began;
            peer_check_life(peers, rank);
            if (waited >= TIME_FOR_CLAIMS_OF_THE_DEAD && peer_has_ended(peers, rank)) {
                break;
            }
            if (waited >= TIME_FOR_CLAIMS) {
                log_warn("rank %d gives up waiting for a put of rank %d to finish with its window",
                         peers->rank, rank);
                break;
            }
            clock_sleep(QUICK_POLL_PERIOD);
        }
    }
}

void one_sided_name_put(size_t bytes, char name[WAIT_RECORD_CALL_BYTES]) {
    snprintf(name, WAIT_RECORD_CALL_BYTES, "%s", bytes > 0 ? "put_signal" : "signal");
}

void one_sided_name_wait(unsigned signal, uint64_t missing, char name[WAIT_RECORD_CALL_BYTES]) {
    snprintf(name, WAIT_RECORD_CALL_BYTES, "wait_signal (%" PRIu64 " more of signal %u)", missing,
             signal);
}

rondo_status one_sided_lose_put(const struct one_sided *own, int peer, size_t bytes) {
    if (bytes == 0 && atomic_load(&own->peers->entries[peer].liveness.presence) == PRESENCE_LEFT) {
        return RONDO_OK;
    }
    char name[WAIT_RECORD_CALL_BYTES];
    one_sided_name_put(bytes, name);
    return mismatch_fail_for_absence(own->health, peer, name, false);
}
