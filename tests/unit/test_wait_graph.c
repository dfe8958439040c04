/* Chains and cycles of waits among more ranks than a test can start. */
#include "monitor/stall.h"
#include "support/expect.h"

#include <string.h>
#include <sys/mman.h>

enum {
    RANKS = 300 /* several words of a rank set, and a part of one */
};

static struct peer_table peers;
static enum rank_condition conditions[RANKS];
static const struct wait_table table = {.peers = &peers, .conditions = conditions};
static const struct wait_graph graph = {&table, 1, 0};

/* `second` is another rank that its group waits for, or the same. */
static void post(int rank, int blocker, int second, int suspect) {
    struct wait_record record = {
        .since = 1, .call = "a call", .blocker = blocker, .suspect = suspect};
    rank_set_add(&record.blockers, blocker);
    rank_set_add(&record.blockers, second);
    wait_record_post(&peers.entries[rank].waits.call, &record);
}

/* Each rank waits for the next, and the last for nobody. */
static void make_chain(void) {
    void *memory = mmap(NULL, peer_table_bytes(RANKS), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    peer_table_format(memory, RANKS, 1);
    CHECK(peer_table_view(&peers, memory, peer_table_bytes(RANKS)));
    for (int rank = 0; rank + 1 < RANKS; rank++) {
        post(rank, rank + 1, rank + 1, rank + 1);
    }
}

static void a_chain_ends_where_nobody_waits_or_a_rank_is_silent(void) {
    make_chain();
    int start;
    CHECK(!wait_graph_find_cycle(&graph, &table, &start).table);
    CHECK_EQUAL(wait_table_end_of_chain(&table, 0), RANKS - 1);
    conditions[128] = RANK_SILENT;
    CHECK_EQUAL(wait_table_end_of_chain(&table, 0), 128);
    CHECK_EQUAL(wait_table_end_of_chain(&table, 129), RANKS - 1);
}

static void a_chain_goes_on_through_a_suspect_that_waits(void) {
    make_chain();
    wait_record_withdraw(&peers.entries[10].waits.call);
    post(9, 10, 10, 200);
    CHECK_EQUAL(wait_table_end_of_chain(&table, 0), RANKS - 1);
}

static void a_cycle_is_found_behind_any_blocker_of_a_group(void) {
    make_chain();
    wait_record_withdraw(&peers.entries[5].waits.call);
    post(65, 5, 63, 5);
    int start;
    const struct wait_node cycle = wait_graph_find_cycle(&graph, &table, &start);
    CHECK_EQUAL(start, 6);
    struct text text = {0};
    CHECK(wait_graph_describe_cycle(&graph, cycle, &text));
    CHECK(strcmp(text.string,
                 "rank 63 waits in a call for rank 64; rank 64 waits in a call for rank 65; "
                 "rank 65 waits in a call for rank 63") == 0);
    CHECK_EQUAL(wait_table_end_of_chain(&table, 6), -1);
}

/* The chain from the suspect ends at a rank that is well, and misses the other two. */
static void a_report_names_trouble_beside_the_chain(void) {
    make_chain();
    conditions[1] = RANK_SILENT;
    conditions[2] = RANK_LINK_STALLED;
    struct stalled_wait wait = {.since = clock_now(), .name = "a call"};
    rank_set_add(&wait.ranks, 3);
    struct text text = {0};
    stall_describe(&(struct stall_report){.table = table, .waits = &wait, .wait_count = 1}, &text);
    CHECK_CONTAINS(text.string,
                   "in a call for rank 3, which is alive but has not called; the chain of waits "
                   "ends at rank 299, which is alive; rank 1 is not responding; no bytes move on "
                   "the link to rank 2");
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_chain_ends_where_nobody_waits_or_a_rank_is_silent),
        CASE(a_chain_goes_on_through_a_suspect_that_waits),
        CASE(a_cycle_is_found_behind_any_blocker_of_a_group),
        CASE(a_report_names_trouble_beside_the_chain),
    };
    return RUN_CASES(cases, argc, argv);
}
