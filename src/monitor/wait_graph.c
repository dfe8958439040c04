#include "monitor/wait_graph.h"

#include "peers/remote/remote_entry.h"
#include "util/hash_table.h"
#include "util/timeouts.h"

#include <stdlib.h>
#include <string.h>

/* A rank's wait, and the wait that holds it up in turn, if there is one. */
struct wait_edge {
    struct wait_record record;
    int blocker;
    struct wait_node next;
};

enum rank_condition wait_table_condition(const struct wait_table *table, int rank) {
    if (table->conditions) {
        return table->conditions[rank];
    }
    if (atomic_load(&table->peers->entries[rank].liveness.presence) == PRESENCE_AWAITED) {
        return RANK_ABSENT;
    }
    if (remote_is_stalled(table->peers, rank) ||
        (table->inner && remote_is_stalled(table->inner, rank))) {
        return RANK_LINK_STALLED;
    }
    return peer_is_silent(table->peers, rank) ? RANK_SILENT : RANK_ALIVE;
}

/* ---- Edges ---- */

static const struct peer *entry_of(struct wait_node node) {
    return &node.table->peers->entries[node.rank];
}

static bool is_same_node(struct wait_node a, struct wait_node b) {
    return a.table == b.table && a.rank == b.rank;
}

static bool share_a_process(struct wait_node a, struct wait_node b) {
    return entry_of(a)->identity.pid == entry_of(b)->identity.pid &&
           strcmp(entry_of(a)->identity.host, entry_of(b)->identity.host) == 0;
}

/* INT64_MAX unless the rank has waited long enough to count. */
static int64_t waits_since(const struct wait_graph *graph, struct wait_node node) {
    const int64_t since = wait_record_since(&entry_of(node)->waits.call);
    const bool counts = graph->shortest_wait == 0 || clock_now() - since >= graph->shortest_wait;
    return since != 0 && counts ? since : INT64_MAX;
}

/* The longest wait of the rank's process in another communicator. */
static struct wait_node find_other_wait(const struct wait_graph *graph, struct wait_node node) {
    struct wait_node longest = {0};
    int64_t earliest = INT64_MAX;
    for (size_t i = 0; i < graph->table_count; i++) {
        struct wait_node other = {&graph->tables[i], 0};
        for (; other.table != node.table && other.rank < other.table->peers->rank_count;
             other.rank++) {
            if (share_a_process(node, other) && waits_since(graph, other) < earliest) {
                earliest = waits_since(graph, other);
                longest = other;
            }
        }
    }
    return longest;
}

/* The wait that holds up `rank`, for which `waiter` waits, if there is one. */
static struct wait_node find_wait_behind(const struct wait_graph *graph, struct wait_node waiter,
                                         int rank) {
    const struct wait_node blocker = {waiter.table, rank};
    if (waits_since(graph, blocker) != INT64_MAX) {
        return blocker;
    }
    /* Between ranks of one process, a pid cannot tell which thread is held up where. */
    return share_a_process(waiter, blocker) ? (struct wait_node){0}
                                            : find_other_wait(graph, blocker);
}

/* False if it does not wait. A group has several blockers, and one that waits too tells most. */
static bool read_edge(const struct wait_graph *graph, struct wait_node waiter,
                      struct wait_edge *edge) {
    if (!waiter.table || waits_since(graph, waiter) == INT64_MAX ||
        !wait_record_read(&entry_of(waiter)->waits.call, &edge->record)) {
        return false;
    }
    edge->blocker = edge->record.blocker;
    edge->next = find_wait_behind(graph, waiter, edge->blocker);
    FOR_EACH_RANK_IN(rank, &edge->record.blockers, waiter.table->peers->rank_count) {
        if (edge->next.table) {
            break;
        }
        edge->next = find_wait_behind(graph, waiter, rank);
        edge->blocker = edge->next.table ? rank : edge->blocker;
    }
    return true;
}

/* ---- Chains and cycles ---- */

static size_t count_nodes(const struct wait_graph *graph) {
    size_t count = 0;
    for (size_t i = 0; i < graph->table_count; i++) {
        count += (size_t)graph->tables[i].peers->rank_count;
    }
    return count;
}

/*
 * Follows the waits from `*node`, and leaves it on the cycle that they reach, or else at the last
 * suspect. True for a cycle. It stops at the ranks of its table that are in `ends`, and adds those
 * that it passes, so that walks from all ranks together take linear time.
 */
static bool walk(const struct wait_graph *graph, struct wait_node *node, struct rank_set *ends) {
    const struct wait_table *home = node->table;
    struct rank_set met = {0};
    struct wait_edge edge;
    /* The count of hops is for a cycle that lies wholly in other communicators. */
    for (size_t hops = count_nodes(graph); hops > 0; hops--) {
        if (node->table == home) {
            if (rank_set_has(ends, node->rank)) {
                return rank_set_has(&met, node->rank);
            }
            rank_set_add(&met, node->rank);
            rank_set_add(ends, node->rank);
        }
        if (!read_edge(graph, *node, &edge)) {
            return false;
        }
        if (!edge.next.table) {
            node->rank = edge.record.suspect;
            return false;
        }
        *node = edge.next;
    }
    return true;
}

int wait_table_end_of_chain(const struct wait_table *table, int rank) {
    struct rank_set ends = {0};
    for (int other = 0; other < table->peers->rank_count; other++) {
        if (wait_table_condition(table, other) != RANK_ALIVE) {
            rank_set_add(&ends, other); /* its wait record may be out of date */
        }
    }
    /* A walk may end at a suspect that waits for something else. */
    struct wait_node node = {table, rank};
    while (!rank_set_has(&ends, node.rank)) {
        if (walk(&(struct wait_graph){table, 1, 0}, &node, &ends)) {
            return -1;
        }
    }
    return node.rank;
}

struct wait_node wait_graph_find_cycle(const struct wait_graph *graph,
                                       const struct wait_table *table, int *leads_to_it) {
    struct rank_set tried = {0};
    for (*leads_to_it = 0; *leads_to_it < table->peers->rank_count; ++*leads_to_it) {
        struct wait_node node = {table, *leads_to_it};
        if (walk(graph, &node, &tried)) {
            return node;
        }
    }
    return (struct wait_node){0};
}

static void describe_edge(struct wait_node waiter, const struct wait_edge *edge,
                          struct text *text) {
    text_add(text, " waits in %s", edge->record.call);
    if (waiter.table->name) {
        text_add(text, " of %s", waiter.table->name);
    }
    text_add(text, " for rank %d", edge->blocker);
}

bool wait_graph_describe_cycle(const struct wait_graph *graph, struct wait_node cycle,
                               struct text *text) {
    struct wait_node node = cycle;
    struct wait_edge edge;
    for (size_t hops = count_nodes(graph); hops > 0 && read_edge(graph, node, &edge); hops--) {
        peer_name(node.table->peers, node.rank, text);
        describe_edge(node, &edge, text);
        node = edge.next;
        if (is_same_node(node, cycle)) {
            return true;
        }
        text_add(text, "; ");
    }
    return false;
}

void wait_graph_describe_other_wait(const struct wait_graph *graph, struct wait_node node,
                                    struct text *text) {
    const struct wait_node other = find_other_wait(graph, node);
    struct wait_edge edge;
    if (other.table && read_edge(graph, other, &edge)) {
        text_add(text, "; its process");
        describe_edge(other, &edge, text);
    }
}

/* ---- Links ---- */

/* The message that a receiver has made room can be lost, so it must say itself that it has none. */
static bool can_send(const struct link_states *senders, int sender,
                     const struct link_states *receivers, int receiver) {
    return rank_set_has(&senders->busy, receiver) ||
           (senders->held_up[receiver % WAIT_RECORD_PEERS] &
            ~receivers->full[sender % WAIT_RECORD_PEERS]);
}

/* Whether no byte can pass between two ranks, by their wait records, until one of them goes on. */
static bool links_are_at_rest(const struct link_states *ones, int one,
                              const struct link_states *others, int other) {
    return !can_send(ones, one, others, other) && !can_send(others, other, ones, one);
}

static bool share_a_host(const struct peer_table *peers, int one, int other) {
    return peers->entries[one].identity.host_token == peers->entries[other].identity.host_token;
}

static bool waits_for_link(struct wait_node waiter, const struct wait_edge *edge) {
    const struct wait_table *table = waiter.table;
    if (share_a_host(table->peers, waiter.rank, edge->blocker)) {
        return false;
    }
    if (wait_table_condition(table, waiter.rank) == RANK_LINK_STALLED ||
        wait_table_condition(table, edge->blocker) == RANK_LINK_STALLED) {
        return true;
    }
    struct wait_record blockers;
    if (!wait_record_read(&table->peers->entries[edge->blocker].waits.call, &blockers)) {
        return rank_set_has(&edge->record.links.busy, edge->blocker);
    }
    return !links_are_at_rest(&edge->record.links, waiter.rank, &blockers.links, edge->blocker);
}

struct wait_node wait_graph_find_busy_link(const struct wait_graph *graph, struct wait_node cycle,
                                           int *blocker) {
    struct wait_node node = cycle;
    struct wait_edge edge;
    for (size_t hops = count_nodes(graph); hops > 0 && read_edge(graph, node, &edge); hops--) {
        if (waits_for_link(node, &edge)) {
            *blocker = edge.blocker;
            return node;
        }
        node = edge.next;
    }
    return (struct wait_node){0};
}

/* ---- The proof of a deadlock ---- */

static bool read_settled(const struct peer_table *peers, int rank, struct wait_record *record) {
    return !peer_is_gone(peers, rank) &&
           wait_record_read(&peers->entries[rank].waits.call, record) && record->is_settled;
}

static uint64_t add_epoch(uint64_t sum, int rank, const struct wait_record *record) {
    return hash_bytes(sum + (uint64_t)rank, &record->epoch, sizeof record->epoch);
}

uint64_t deadlock_sum_epochs(const struct peer_table *peers, const struct rank_set *blockers) {
    uint64_t sum = 0;
    FOR_EACH_RANK_IN(rank, blockers, peers->rank_count) {
        struct wait_record record;
        if (!read_settled(peers, rank, &record)) {
            return 0;
        }
        sum = add_epoch(sum, rank, &record);
    }
    return sum;
}

/* Reads the wait records of all whom `start` waits for, in the end. False if one is not stuck. */
static bool gather(const struct peer_table *peers, int start, struct wait_record *records,
                   struct rank_set *visited) {
    struct rank_set unread = {0};
    int64_t latest_since = 0;
    int64_t earliest_look = INT64_MAX;
    for (int rank = start; rank < peers->rank_count; rank = rank_set_next(&unread, 0)) {
        struct wait_record *record = &records[rank];
        if (!read_settled(peers, rank, record)) {
            return false;
        }
        latest_since = max_time(latest_since, record->settled_since);
        earliest_look = min_time(earliest_look, record->looked_at);
        if (earliest_look - latest_since < STUCK_TOGETHER_FOR) {
            return false;
        }
        rank_set_add(visited, rank);
        for (size_t i = 0; i < COUNT_OF(unread.words); i++) {
            unread.words[i] = (unread.words[i] | record->blockers.words[i]) & ~visited->words[i];
        }
    }
    return true;
}

static bool is_proven_stuck(const struct peer_table *peers, const struct wait_record *records,
                            int rank) {
    const struct wait_record *own = &records[rank];
    uint64_t sum = 0;
    FOR_EACH_RANK_IN(peer, &own->blockers, peers->rank_count) {
        if (!share_a_host(peers, rank, peer) &&
            !links_are_at_rest(&own->links, rank, &records[peer].links, peer)) {
            return false;
        }
        sum = add_epoch(sum, peer, &records[peer]);
    }
    return sum == own->epochs_seen;
}

static bool all_are_stuck(const struct peer_table *peers, int start) {
    struct wait_record first;
    if (!read_settled(peers, start, &first) || first.epochs_seen == 0) {
        return false;
    }
    struct wait_record *records = malloc((size_t)peers->rank_count * sizeof *records);
    struct rank_set visited = {0};
    bool are_stuck = records && gather(peers, start, records, &visited);
    FOR_EACH_RANK_IN(rank, &visited, peers->rank_count) {
        are_stuck = are_stuck && is_proven_stuck(peers, records, rank);
    }
    free(records);
    return are_stuck;
}

bool deadlock_find(const struct peer_table *peers, int rank, struct text *text) {
    if (!all_are_stuck(peers, rank)) {
        return false;
    }
    const struct wait_table table = {.peers = peers};
    const struct wait_graph graph = {&table, 1, 0};
    struct wait_node node = {&table, rank};
    text_add(text, DEADLOCK_OPENING);
    /* If the cycle is gone, one of them has given up meanwhile, and its error will reach us. */
    return walk(&graph, &node, &(struct rank_set){0}) &&
           wait_graph_describe_cycle(&graph, node, text);
}
