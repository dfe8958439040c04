/*
 * Each rank sends one message to a rank on another host, over a connection that is then closed.
 * Connecting alone would prove little, since RDMA plugins do that over TCP.
 *
 * A rank whose call has failed leaves its partner waiting. So the ranks work in rounds, and after
 * each an all-gather tells them whether the step is done, has failed, or goes on.
 */
#include "transport/plugin/probe.h"

#include "bootstrap/all_gather.h"
#include "transport/plugin/region.h"
#include "util/backoff.h"
#include "util/timeouts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum step {
    STEP_LISTEN,
    STEP_CONNECT,
    STEP_TRANSFER,
    STEP_COUNT
};

/* In the order in which they count. A failure explains the delays that it causes. */
enum outcome {
    OUTCOME_DONE,
    OUTCOME_PENDING,
    OUTCOME_OVERDUE,
    OUTCOME_FAILED
};

struct report {
    uint8_t outcome;
    char handle[NET_HANDLE_BYTES];
    char trouble[ALL_GATHER_BYTES - NET_HANDLE_BYTES - 1];
};

_Static_assert(sizeof(struct report) <= ALL_GATHER_BYTES, "a report is posted whole");

/* The sending or the receiving half. */
struct side {
    int partner; /* or -1 */
    struct plugin_end end;
    struct region region;
    struct plugin_buffer buffer;
    void *request;
    bool has_transferred;
};

struct probe {
    struct plugin_instance *instance;
    const struct peer_table *peers;
    struct side sides[DIRECTIONS];
    struct report report;
};

/* ---- Partners ---- */

struct seat {
    uint64_t host;
    int rank;
};

static int compare_seats(const void *one, const void *other) {
    const struct seat *left = one;
    const struct seat *right = other;
    if (left->host != right->host) {
        return left->host < right->host ? -1 : 1;
    }
    return left->rank - right->rank;
}

/*
 * The ranks form a ring, host after host, and each sends as many places ahead as the largest host
 * has ranks. Equal hosts thus pair ranks of one rail. If one host has most of the ranks, some of
 * those would meet each other, and they send nothing.
 */
static rondo_status find_partners(struct probe *probe) {
    const struct peer_table *peers = probe->peers;
    const int count = peers->rank_count;
    struct seat *seats = malloc((size_t)count * sizeof *seats);
    if (!seats) {
        return fail_no_memory("a communicator");
    }
    for (int rank = 0; rank < count; rank++) {
        seats[rank] = (struct seat){peers->entries[rank].identity.host_token, rank};
    }
    qsort(seats, (size_t)count, sizeof *seats, compare_seats);
    int own = 0;
    int distance = 0;
    for (int place = 0, on_host = 0; place < count; place++) {
        on_host = place > 0 && seats[place].host == seats[place - 1].host ? on_host + 1 : 1;
        distance = on_host > distance ? on_host : distance;
        own = seats[place].rank == peers->rank ? place : own;
    }
    const struct seat *ahead = &seats[(own + distance) % count];
    const struct seat *behind = &seats[(own + count - distance) % count];
    probe->sides[OUTGOING].partner = ahead->host == seats[own].host ? -1 : ahead->rank;
    probe->sides[INCOMING].partner = behind->host == seats[own].host ? -1 : behind->rank;
    free(seats);
    return RONDO_OK;
}

/* ---- One rank's steps ---- */

static void give_up(struct probe *probe, enum direction direction, enum outcome outcome,
                    const char *trouble) {
    if (probe->report.outcome >= outcome) {
        return;
    }
    struct text text = {0};
    if (plugin_lacks_descriptors()) {
        text_add(&text, "rank %d ", probe->peers->rank);
        descriptors_describe_lack(&text);
        text_add(&text, ": ");
    }
    peer_name(probe->peers, probe->peers->rank, &text);
    text_add(&text, " cannot %s rank %d on %s: %s",
             direction == OUTGOING ? "send to" : "receive from", probe->sides[direction].partner,
             plugin_properties(probe->instance)->name, trouble);
    probe->report.outcome = (uint8_t)outcome;
    snprintf(probe->report.trouble, sizeof probe->report.trouble, "%.*s",
             (int)sizeof probe->report.trouble - 1, text.string);
}

static bool succeeds(struct probe *probe, enum direction direction, const char *call, int result) {
    if (result != NET_SUCCESS) {
        struct text trouble = {0};
        plugin_explain(call, result, &trouble);
        give_up(probe, direction, OUTCOME_FAILED, trouble.string);
    }
    return result == NET_SUCCESS;
}

static void start_call(struct probe *probe, enum direction direction, enum connect_kind kind) {
    if (plugin_end_start(probe->instance, &probe->sides[direction].end, kind) != RONDO_OK) {
        give_up(probe, direction, OUTCOME_FAILED, rondo_last_error());
    }
}

/* The message is the sender's rank, plus one to tell it from a fresh buffer. */
static void register_buffer(struct probe *probe, enum direction direction) {
    struct side *side = &probe->sides[direction];
    if (!region_map(&side->region, (size_t)getpagesize())) {
        give_up(probe, direction, OUTCOME_FAILED, "there is no memory for a buffer");
        return;
    }
    int *message = (int *)side->region.start;
    *message = direction == OUTGOING ? probe->peers->rank + 1 : 0;
    succeeds(probe, direction, "regMr",
             region_register(&side->region, probe->instance, side->end.net_comm));
    side->buffer = (struct plugin_buffer){
        .data = message, .bytes = sizeof *message, .region = side->region.handle};
}

static void begin(struct probe *probe, enum direction direction, enum step step) {
    struct side *side = &probe->sides[direction];
    if (step == STEP_TRANSFER) {
        register_buffer(probe, direction);
    } else if (direction == INCOMING) {
        start_call(probe, direction, step == STEP_LISTEN ? CONNECT_LISTEN : CONNECT_ACCEPT);
    } else if (step == STEP_CONNECT) {
        struct report partners;
        all_gather_read(probe->peers, side->partner, &partners, sizeof partners);
        memcpy(side->end.handle, partners.handle, sizeof partners.handle);
        start_call(probe, direction, CONNECT_CONNECT);
    }
}

static void check_message(struct probe *probe) {
    const struct side *side = &probe->sides[INCOMING];
    if (*(const int *)side->buffer.data != side->partner + 1) {
        give_up(probe, INCOMING, OUTCOME_FAILED, "a message came damaged");
    }
    succeeds(probe, INCOMING, "irecvConsumed",
             plugin_receive_consumed(probe->instance, side->end.net_comm, 1, side->request));
}

static void transfer(struct probe *probe, enum direction direction) {
    const struct plugin_instance *instance = probe->instance;
    struct side *side = &probe->sides[direction];
    if (side->request) {
        succeeds(probe, direction, "test",
                 plugin_test(instance, side->request, &side->has_transferred, NULL));
    } else if (direction == OUTGOING) {
        succeeds(probe, direction, "isend",
                 plugin_send(instance, side->end.net_comm, &side->buffer, &side->request));
        side->end.may_be_unfinished &= !side->request;
    } else {
        succeeds(probe, direction, "irecv",
                 plugin_receive(instance, side->end.net_comm, 1, &side->buffer, &side->request));
    }
    if (side->has_transferred && direction == INCOMING) {
        check_message(probe);
    }
}

static bool is_pending(const struct side *side) {
    return side->end.call || (side->region.is_registered && !side->has_transferred);
}

static void advance(struct probe *probe, enum direction direction) {
    struct side *side = &probe->sides[direction];
    struct text trouble;
    if (plugin_end_collect(probe->instance, &side->end, &trouble) && trouble.length > 0) {
        give_up(probe, direction, OUTCOME_FAILED, trouble.string);
    } else if (side->region.is_registered && !side->has_transferred) {
        transfer(probe, direction);
    }
}

static void work_for(struct probe *probe, int64_t time) {
    struct backoff backoff = backoff_start(NULL, CONNECT_RETRY_EVERY, true);
    while (probe->report.outcome == OUTCOME_PENDING && backoff.waited < time) {
        advance(probe, INCOMING);
        advance(probe, OUTGOING);
        if (probe->report.outcome != OUTCOME_PENDING) {
            return;
        }
        if (is_pending(&probe->sides[INCOMING]) || is_pending(&probe->sides[OUTGOING])) {
            backoff_pause(&backoff);
        } else {
            probe->report.outcome = OUTCOME_DONE;
        }
    }
}

static void give_up_waiting(struct probe *probe, enum step step) {
    static const char *const troubles[STEP_COUNT] = {
        [STEP_LISTEN] = "its listen did not return within RONDO_NET_TIMEOUT",
        [STEP_CONNECT] = "it did not connect within RONDO_NET_TIMEOUT",
        [STEP_TRANSFER] = "it delivered nothing within RONDO_NET_TIMEOUT"};
    give_up(probe, is_pending(&probe->sides[OUTGOING]) ? OUTGOING : INCOMING, OUTCOME_OVERDUE,
            troubles[step]);
}

static void close_side(struct probe *probe, struct side *side) {
    region_deregister(&side->region, probe->instance, side->end.net_comm);
    plugin_end_close(probe->instance, &side->end);
    region_close(&side->region);
}

/* ---- All ranks' steps ---- */

static struct report find_worst_report(const struct peer_table *peers) {
    struct report worst = {.outcome = OUTCOME_DONE};
    for (int rank = 0; rank < peers->rank_count; rank++) {
        uint8_t outcome;
        all_gather_read(peers, rank, &outcome, sizeof outcome);
        if (outcome > worst.outcome) {
            all_gather_read(peers, rank, &worst, sizeof worst);
        }
    }
    return worst;
}

/* Only the rounds count as time, so a rank that was stopped is not blamed on the plugin. */
static rondo_status run_step(struct probe *probe, enum step step, struct deadline *deadline,
                             int64_t timeout, struct text *trouble) {
    probe->report = (struct report){.outcome = OUTCOME_PENDING};
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        if (probe->sides[direction].partner >= 0) {
            begin(probe, (enum direction)direction, step);
        }
    }
    struct report worst;
    int64_t worked = 0;
    do {
        work_for(probe, PLUGIN_PROBE_ROUND);
        worked += PLUGIN_PROBE_ROUND;
        if (probe->report.outcome == OUTCOME_PENDING && timeout > 0 && worked >= timeout) {
            give_up_waiting(probe, step);
        }
        if (step == STEP_LISTEN) {
            memcpy(probe->report.handle, probe->sides[INCOMING].end.handle, NET_HANDLE_BYTES);
        }
        RETURN_IF_FAILED(all_gather_check_next(probe->peers, deadline));
        RETURN_IF_FAILED(
            all_gather_run(probe->peers, deadline, &probe->report, sizeof probe->report));
        worst = find_worst_report(probe->peers);
    } while (worst.outcome == OUTCOME_PENDING);
    if (worst.outcome != OUTCOME_DONE) {
        text_add(trouble, "the network plugin %s does not work: %.*s",
                 probe->instance->plugin->calls.name, (int)sizeof worst.trouble, worst.trouble);
    }
    return RONDO_OK;
}

rondo_status plugin_probe(struct plugin_instance *instance, const struct peer_table *peers,
                          struct deadline *deadline, int64_t timeout, struct text *trouble) {
    struct probe probe = {.instance = instance, .peers = peers};
    RETURN_IF_FAILED(find_partners(&probe));
    const int64_t limit = timeout > 0 ? max_time(timeout, PLUGIN_SHORTEST_PROBE) : 0;
    const struct plugin_entry entry = plugin_instance_enter(instance);
    rondo_status status = RONDO_OK;
    for (int step = 0; step < STEP_COUNT && status == RONDO_OK && trouble->length == 0; step++) {
        status = run_step(&probe, (enum step)step, deadline, limit, trouble);
    }
    close_side(&probe, &probe.sides[OUTGOING]);
    close_side(&probe, &probe.sides[INCOMING]);
    plugin_leave(entry);
    return status;
}
