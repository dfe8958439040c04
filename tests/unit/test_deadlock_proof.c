/* Two ranks on two hosts wait for each other. What must their wait records show to prove it? */
#include "monitor/wait_graph.h"
#include "support/harness.h"

#include <sys/mman.h>

enum {
    RANKS = 2
};

static struct peer_table peers;
static struct wait_record records[RANKS];

static void post(int rank) {
    wait_record_post(&peers.entries[rank].waits.call, &records[rank]);
}

static void look_again(int rank) {
    records[rank].epochs_seen = deadlock_sum_epochs(&peers, &records[rank].blockers);
    post(rank);
}

/* By their clocks, both have been stuck for a minute. */
static void wait_for_each_other(void) {
    void *memory = mmap(NULL, peer_table_bytes(RANKS), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    peer_table_format(memory, RANKS, 1);
    CHECK(peer_table_view(&peers, memory, peer_table_bytes(RANKS)));
    for (int rank = 0; rank < RANKS; rank++) {
        peers.entries[rank].identity.host_token = 1 + (uint64_t)rank;
        atomic_store(&peers.entries[rank].liveness.presence, PRESENCE_HERE);
        records[rank] = (struct wait_record){.since = 1,
                                             .settled_since = 1,
                                             .looked_at = 60 * SECOND,
                                             .blocker = !rank,
                                             .is_settled = true,
                                             .epoch = 1};
        rank_set_add(&records[rank].blockers, !rank);
        post(rank);
    }
}

static bool is_deadlock(void) {
    struct text text = {0};
    const bool is_found = deadlock_find(&peers, 0, &text);
    CHECK_EQUAL(deadlock_find(&peers, 1, &text), is_found);
    return is_found;
}

static bool is_deadlock_after_both_look(void) {
    look_again(0);
    look_again(1);
    return is_deadlock();
}

static void time_alone_proves_nothing(void) {
    wait_for_each_other();
    CHECK(!is_deadlock());
    look_again(0);
    CHECK(!is_deadlock());
    look_again(1);
    CHECK(is_deadlock());
}

/* Rank 1 has sent and waits anew. Rank 0's wait record is from before that, and has come late. */
static void a_stale_wait_record_proves_nothing(void) {
    wait_for_each_other();
    CHECK(is_deadlock_after_both_look());
    records[1].epoch++;
    look_again(1);
    CHECK(!is_deadlock());
}

static void a_busy_link_is_no_deadlock(void) {
    wait_for_each_other();
    rank_set_add(&records[1].links.busy, 0);
    CHECK(!is_deadlock_after_both_look());
}

static void a_sender_is_held_up_only_if_the_receiver_says_so(void) {
    wait_for_each_other();
    records[0].links.held_up[1] = 1 << 2;
    CHECK(!is_deadlock_after_both_look());
    records[1].links.full[0] = 1 << 3;
    CHECK(!is_deadlock_after_both_look());
    records[1].links.full[0] |= 1 << 2;
    CHECK(is_deadlock_after_both_look());
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(time_alone_proves_nothing),
        CASE(a_stale_wait_record_proves_nothing),
        CASE(a_busy_link_is_no_deadlock),
        CASE(a_sender_is_held_up_only_if_the_receiver_says_so),
    };
    return RUN_CASES(cases, argc, argv);
}
