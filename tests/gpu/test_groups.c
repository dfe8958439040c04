/* Groups whose tasks depend on each other or are very many, and sends that must not be held up. */
#include "support/gpu.h"
#include "support/scenarios.h"

#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

static void run(int size, int threads_per_process, void (*body)(struct rank *)) {
    run_job(&(struct job){.size = size,
                          .threads_per_process = threads_per_process,
                          .shares_one_gpu = threads_per_process > 1,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 128 * MIB,
                          .body = body});
}

/* Threads let kernels wait on one GPU too, where processes would take turns. */
static void run_with_each_waiter(int size, void (*body)(struct rank *)) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(size, size, body);
    setenv("RONDO_GPU_WAIT", "stream", 1);
    run(size, 1, body);
}

/* ---- Tasks that use what earlier ones write ---- */

enum {
    MODEL_RANKS = 2,
    MODEL_COUNT = 1 << 18
};

/* One buffer of this rank, and what every rank's would hold if the calls ran one after another. */
struct model {
    struct rank *rank;
    uint32_t *data;
    uint32_t (*expected)[MODEL_COUNT];
};

static struct model model_new(struct rank *rank) {
    struct model model = {.rank = rank, .data = (uint32_t *)rank->workspace.base};
    model.expected = malloc(MODEL_RANKS * sizeof *model.expected);
    CHECK(model.expected);
    reference_fill(model.expected, (size_t)MODEL_RANKS * MODEL_COUNT, RONDO_UINT32, 1);
    workspace_copy(&rank->workspace, model.data, model.expected[rank->rank],
                   sizeof *model.expected);
    return model;
}

static void model_verify(const struct model *model) {
    const uint32_t *expected = model->expected[model->rank->rank];
    uint32_t *found = malloc(sizeof *model->expected);
    CHECK(found);
    rank_synchronize(model->rank);
    workspace_copy(&model->rank->workspace, found, model->data, sizeof *model->expected);
    CHECK_EQUAL(reference_first_difference(found, expected, MODEL_COUNT, RONDO_UINT32),
                MODEL_COUNT);
    free(found);
}

static void model_sum(const struct model *model, size_t from, size_t to, size_t count) {
    const struct rank *rank = model->rank;
    CHECK_OK(rondo_all_reduce(rank->comm, model->data + from, model->data + to, count, RONDO_UINT32,
                              RONDO_SUM, rank->stream));
    for (size_t i = 0; i < count; i++) {
        const uint32_t sum = model->expected[0][from + i] + model->expected[1][from + i];
        model->expected[0][to + i] = model->expected[1][to + i] = sum;
    }
}

static void model_all_to_all(const struct model *model, size_t from, size_t to, size_t block) {
    const struct rank *rank = model->rank;
    CHECK_OK(rondo_all_to_all(rank->comm, model->data + from, model->data + to, block, RONDO_UINT32,
                              rank->stream));
    for (size_t sender = 0; sender < MODEL_RANKS; sender++) {
        for (size_t receiver = 0; receiver < MODEL_RANKS; receiver++) {
            memcpy(&model->expected[receiver][to + sender * block],
                   &model->expected[sender][from + receiver * block], block * sizeof(uint32_t));
        }
    }
}

/* Each call reads one half of the buffer and writes the other, at places that suit no channel. */
static void chain_collectives(const struct model *model, uint64_t *seed) {
    const size_t half = MODEL_COUNT / 2;
    CHECK_OK(rondo_group_start());
    for (size_t call = 0; call < 6; call++) {
        const size_t count = 2 + random_below(seed, half >> 3 * random_below(seed, 2)) / 2 * 2;
        const size_t from = call % 2 * half + random_below(seed, half - count + 1);
        const size_t to = (call + 1) % 2 * half + random_below(seed, half - count + 1);
        if (random_below(seed, 2)) {
            model_sum(model, from, to, count);
        } else {
            model_all_to_all(model, from, to, count / 2);
        }
    }
    CHECK_OK(rondo_group_end());
}

/* The last channel of the long receive writes what the first channel of the short one does. */
static void receive_twice_into_one_place(const struct model *model) {
    const struct rank *rank = model->rank;
    const size_t half = MODEL_COUNT / 2;
    const size_t counts[] = {half, 100};
    const int peer = 1 - rank->rank;
    CHECK_OK(rondo_group_start());
    for (size_t i = 0; i < LENGTH(counts); i++) {
        const size_t to = MODEL_COUNT - counts[i];
        CHECK_OK(rondo_send(rank->comm, model->data, counts[i], RONDO_UINT32, peer, rank->stream));
        CHECK_OK(
            rondo_recv(rank->comm, model->data + to, counts[i], RONDO_UINT32, peer, rank->stream));
        memcpy(&model->expected[0][to], model->expected[1], counts[i] * sizeof(uint32_t));
        memcpy(&model->expected[1][to], model->expected[0], counts[i] * sizeof(uint32_t));
    }
    CHECK_OK(rondo_group_end());
}

/* Only the scalar, which is the first sum's last element, ties the second sum to it. */
static void scale_by_an_earlier_result(const struct model *model) {
    const struct rank *rank = model->rank;
    const size_t half = MODEL_COUNT / 2;
    const size_t count = 100;
    rondo_op op;
    CHECK_OK(rondo_op_create_premul_sum(rank->comm, &op, &model->data[half - 1], RONDO_UINT32, 1));
    CHECK_OK(rondo_group_start());
    model_sum(model, 0, 0, half);
    CHECK_OK(rondo_all_reduce(rank->comm, model->data + half, model->data + half, count,
                              RONDO_UINT32, op, rank->stream));
    CHECK_OK(rondo_group_end());
    CHECK_OK(rondo_op_destroy(rank->comm, op));
    for (size_t i = half; i < half + count; i++) {
        const uint32_t sum = model->expected[0][i] + model->expected[1][i];
        model->expected[0][i] = model->expected[1][i] = sum * model->expected[0][half - 1];
    }
}

static void depend_in_each_way(struct rank *rank) {
    const struct model model = model_new(rank);
    receive_twice_into_one_place(&model);
    model_verify(&model);
    scale_by_an_earlier_result(&model);
    model_verify(&model);
    uint64_t seed = 1;
    for (size_t group = 0; group < full_or_brief(40, 5); group++) {
        chain_collectives(&model, &seed);
        model_verify(&model);
    }
    free(model.expected);
    rank_barrier(rank);
}

static void tasks_that_depend_on_each_other(void) {
    run_with_each_waiter(MODEL_RANKS, depend_in_each_way);
}

/* ---- Long groups ---- */

enum {
    MOST_PEERS = 4
};

struct group {
    struct trial *trials;
    size_t count;
};

/* `collectives` of every kind, and for each distance from 1 on, so many shifts. */
static struct group group_new(struct rank *rank, size_t collectives, const size_t *shifts) {
    CHECK(rank->size <= 1 + MOST_PEERS);
    struct group group = {.count = collectives};
    for (int distance = 1; distance < rank->size; distance++) {
        group.count += shifts[distance - 1];
    }
    group.trials = calloc(group.count, sizeof *group.trials);
    CHECK(group.trials);
    size_t next = 0;
    for (int distance = 0; distance < rank->size; distance++) {
        for (size_t i = 0; i < (distance ? shifts[distance - 1] : collectives); i++, next++) {
            const struct trial_shape shape = {.kind = distance ? TRIAL_SHIFT
                                                               : (enum trial_kind)(i % TRIAL_SHIFT),
                                              .type = RONDO_INT32,
                                              .count = 1 + i % 7,
                                              .root = distance,
                                              .seed = next};
            group.trials[next] = trial_prepare(rank, shape);
        }
    }
    return group;
}

static void group_issue(const struct group *group, rondo_stream stream) {
    CHECK_OK(rondo_group_start());
    for (size_t i = 0; i < group->count; i++) {
        CHECK_OK(trial_issue(&group->trials[i], stream));
    }
    CHECK_OK(rondo_group_end());
}

static void group_verify(const struct group *group) {
    rank_synchronize(group->trials->rank);
    for (size_t i = 0; i < group->count; i++) {
        trial_verify(&group->trials[i]);
    }
}

static void try_group(struct rank *rank, size_t collectives, const size_t *shifts) {
    const struct group group = group_new(rank, collectives, shifts);
    group_issue(&group, rank->stream);
    group_verify(&group);
    free(group.trials);
    rank_barrier(rank);
}

/* The first group is too large for a launch's arguments, and the second for one kernel. */
static void try_long_queues(struct rank *rank) {
    try_group(rank, 40, (size_t[MOST_PEERS]){1});
    try_group(rank, 260, (size_t[MOST_PEERS]){257});
}

static void long_queues(void) {
    run_with_each_waiter(2, try_long_queues);
}

/* A kernel takes 2,048 tasks, which is 227 for each of these nine queues. */
static void try_many_queues(struct rank *rank) {
    const size_t others = full_or_brief(230, 1);
    try_group(rank, others, (size_t[MOST_PEERS]){230, others, others, others});
}

static void many_queues(void) {
    run_with_each_waiter(5, try_many_queues);
}

/* The direct call stores other work where each replay needs its own. */
static void replay_a_long_group(struct rank *rank) {
    const struct group group = group_new(rank, 260, (size_t[MOST_PEERS]){3});
    void *graph = NULL;
    for (int turn = 0; turn < rank->size; turn++) {
        rank_barrier(rank);
        if (turn == rank->rank) {
            gpu_capture_begin(rank->stream);
            group_issue(&group, rank->stream);
            graph = gpu_capture_end(rank->stream);
        }
    }
    rank_barrier(rank);
    for (uint64_t replay = 0; replay < 2; replay++) {
        for (size_t i = 0; i < group.count && replay > 0; i++) {
            trial_refill(&group.trials[i], group.count + i);
        }
        try_group(rank, 1, (size_t[MOST_PEERS]){20});
        GPU(cuGraphLaunch, graph, rank->stream);
        group_verify(&group);
    }
    rank_barrier(rank);
    GPU(cuGraphExecDestroy, graph);
    free(group.trials);
}

static void a_long_group_in_a_graph(void) {
    run_with_each_waiter(2, replay_a_long_group);
}

/* ---- Sends and receives that must get through ---- */

/* Its 32-bit words all hold one value. */
struct message {
    uint32_t *data;
    size_t count;
};

static struct message message_of(struct rank *rank, size_t bytes, uint32_t value) {
    const struct message message = {(uint32_t *)workspace_take(&rank->workspace, bytes),
                                    bytes / sizeof value};
    GPU(cuMemsetD32Async, message.data, value, message.count, rank->stream);
    rank_synchronize(rank);
    return message;
}

static void send_to(const struct rank *rank, struct message message, int peer) {
    CHECK_OK(rondo_send(rank->comm, message.data, message.count, RONDO_UINT32, peer, rank->stream));
}

static void receive_from(const struct rank *rank, struct message message, int peer) {
    CHECK_OK(rondo_recv(rank->comm, message.data, message.count, RONDO_UINT32, peer, rank->stream));
}

static void check_message(const struct rank *rank, struct message message, uint32_t value) {
    uint32_t *found = malloc(message.count * sizeof *found);
    CHECK(found);
    rank_synchronize(rank);
    workspace_copy(&rank->workspace, found, message.data, message.count * sizeof *found);
    for (size_t i = 0; i < message.count; i++) {
        CHECK_THAT(found[i] == value, "word %zu is %u, not %u", i, found[i], value);
    }
    free(found);
}

/* No receive is posted until all the sends have finished. */
static void send_eight_ahead(struct rank *rank) {
    const uint32_t peer = 1 - (uint32_t)rank->rank;
    for (size_t bytes = 4; bytes <= 64 * KIB; bytes *= 128) {
        for (uint32_t i = 0; i < 8; i++) {
            send_to(rank, message_of(rank, bytes, 2 * i + peer), (int)peer);
        }
        rank_synchronize(rank);
        rank_barrier(rank);
        for (uint32_t i = 0; i < 8; i++) {
            const struct message message = message_of(rank, bytes, 99);
            receive_from(rank, message, (int)peer);
            check_message(rank, message, 2 * i + 1 - peer);
        }
        rank_barrier(rank);
    }
}

static void eight_small_sends_need_no_receive(void) {
    run_with_each_waiter(2, send_eight_ahead);
}

/* As PyTorch does for a pipeline: a communicator and a stream each way, and an event after a call.
 */
static void receive_and_then_send(struct rank *rank) {
    const int peer = 1 - rank->rank;
    struct rank towards[] = {*rank, *rank};
    CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &towards[1].comm, NULL));
    towards[1].stream = gpu_stream_new();
    void *event = NULL;
    const unsigned no_timing = 2;
    GPU(cuEventCreate, &event, no_timing); /* one with timing holds up the queue */
    for (uint32_t round = 0; round < 2; round++) {
        const struct message sent = message_of(rank, MIB, 2 * round + (uint32_t)rank->rank);
        const struct message received = message_of(rank, MIB, 99);
        receive_from(&towards[rank->rank], received, peer);
        GPU(cuEventRecord, event, towards[rank->rank].stream);
        send_to(&towards[peer], sent, peer);
        GPU(cuEventRecord, event, towards[peer].stream);
        GPU(cuCtxSynchronize, 0);
        check_message(rank, received, 2 * round + (uint32_t)peer);
    }
    GPU(cuEventDestroy_v2, event);
    CHECK_OK(rondo_comm_destroy(towards[1].comm));
}

static void a_receive_leaves_the_only_hardware_queue_free(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(2, 1, receive_and_then_send);
}

/* Each message is more than its links hold. The receives come first. */
static void exchange_with_all(struct rank *rank) {
    const size_t bytes = 11 * MIB;
    const struct message sent = message_of(rank, bytes, (uint32_t)rank->rank);
    struct message received[3];
    for (int peer = 0; peer < rank->size; peer++) {
        received[peer] = message_of(rank, bytes, 99);
    }
    rank_barrier(rank);
    CHECK_OK(rondo_group_start());
    for (int distance = 1; distance < rank->size; distance++) {
        const int peer = (rank->rank + distance) % rank->size;
        receive_from(rank, received[peer], peer);
        send_to(rank, sent, peer);
    }
    CHECK_OK(rondo_group_end());
    for (int distance = 1; distance < rank->size; distance++) {
        const int peer = (rank->rank + distance) % rank->size;
        check_message(rank, received[peer], (uint32_t)peer);
    }
    rank_barrier(rank);
}

static void a_large_exchange_with_one_hardware_queue(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    run_with_each_waiter((int)full_or_brief(3, 2), exchange_with_all);
}

/*
 * Rank 0 groups its sends with the receive of what they cause. Its stream waits for that receive
 * after the first piece, though the sends are more than their link holds and need further pieces.
 */
static void pass_round_a_ring(struct rank *rank, size_t bytes, uint32_t message_count) {
    struct message messages[20];
    for (uint32_t i = 0; i < message_count; i++) {
        messages[i] = message_of(rank, bytes, rank->rank == 0 ? i + 1 : 0);
    }
    const struct message last = messages[message_count - 1];
    const struct message answer = message_of(rank, bytes, 0);
    if (rank->rank == 0) {
        CHECK_OK(rondo_group_start());
        receive_from(rank, answer, 2);
        for (uint32_t i = 0; i < message_count; i++) {
            send_to(rank, messages[i], 1);
        }
        CHECK_OK(rondo_group_end());
        check_message(rank, answer, message_count);
    } else if (rank->rank == 1) {
        sleep_milliseconds(50); /* so that the link fills */
        for (uint32_t i = 0; i < message_count; i++) {
            receive_from(rank, messages[i], 0);
        }
        send_to(rank, last, 2);
    } else {
        receive_from(rank, answer, 1);
        send_to(rank, answer, 0);
    }
    rank_synchronize(rank);
    CHECK_OK(rondo_comm_error(rank->comm));
}

static void group_on_one_rank_alone(struct rank *rank) {
    pass_round_a_ring(rank, 100, 20);
    if (is_full_run()) {
        pass_round_a_ring(rank, 25 * MIB, 1);
    }
}

static void a_group_against_separate_calls(void) {
    setenv("RONDO_GPU_WAIT", "stream", 1);
    run(3, 1, group_on_one_rank_alone);
}

/*
 * Rank 1 is still taking earlier messages when rank 0's group begins. So the group's sends may find
 * room on their first channel alone, and finish on the others only after the wait for the answer.
 */
static void ask_behind_earlier_sends(struct rank *rank) {
    const struct message question = message_of(rank, 100 * KIB, 1);
    const struct message answer = message_of(rank, 4, (uint32_t)rank->rank);
    for (int round = 0; round < 20; round++) {
        if (rank->rank == 0) {
            send_to(rank, question, 1);
            CHECK_OK(rondo_group_start());
            send_to(rank, question, 1);
            send_to(rank, question, 1);
            receive_from(rank, answer, 1);
            CHECK_OK(rondo_group_end());
        } else {
            for (int i = 0; i < 3; i++) {
                receive_from(rank, question, 0);
            }
            send_to(rank, answer, 0);
        }
    }
    check_message(rank, answer, 1);
}

static void a_group_whose_channels_are_out_of_step(void) {
    setenv("RONDO_GPU_WAIT", "stream", 1);
    run(2, 1, ask_behind_earlier_sends);
}

/* Rank 0 has ten queues, so it takes two kernels for the sends that rank 1 receives in one. */
static void drive_unequal_groups(struct rank *driver) {
    enum {
        SIZE = 6,
        MANY = 250,
        TOTAL = MANY + 2 * SIZE - 3
    };
    static const int devices[SIZE] = {0};
    rondo_comm *comms[SIZE];
    CHECK_OK(rondo_comm_create_all(comms, SIZE, devices));
    int32_t *sent = (int32_t *)driver->workspace.base;
    int32_t *next = sent + 1;
    GPU(cuMemsetD32Async, sent, 7, 1, driver->stream);
    GPU(cuMemsetD32Async, next, 0, TOTAL, driver->stream);
    rondo_group_start();
    for (int peer = 1; peer < SIZE; peer++) {
        for (int i = 0; i < (peer == 1 ? MANY : 1); i++) {
            rondo_send(comms[0], sent, 1, RONDO_INT32, peer, driver->stream);
            rondo_recv(comms[peer], next++, 1, RONDO_INT32, 0, driver->stream);
        }
        rondo_send(comms[peer], sent, 1, RONDO_INT32, 0, driver->stream);
        rondo_recv(comms[0], next++, 1, RONDO_INT32, peer, driver->stream);
    }
    CHECK_OK(rondo_group_end());
    rank_synchronize(driver);
    int32_t received[TOTAL];
    workspace_copy(&driver->workspace, received, sent + 1, sizeof received);
    for (int i = 0; i < TOTAL; i++) {
        CHECK_EQUAL(received[i], 7);
    }
    for (int i = 0; i < SIZE; i++) {
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void one_thread_whose_ranks_differ_in_kernels(void) {
    run_job(&(struct job){
        .size = 1, .memory = MEMORY_DEVICE, .without_comm = true, .body = drive_unequal_groups});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(tasks_that_depend_on_each_other),
        CASE(long_queues),
        CASE(many_queues),
        CASE(a_long_group_in_a_graph),
        CASE(eight_small_sends_need_no_receive),
        CASE(a_receive_leaves_the_only_hardware_queue_free),
        CASE(a_large_exchange_with_one_hardware_queue),
        CASE(a_group_against_separate_calls),
        CASE(a_group_whose_channels_are_out_of_step),
        CASE(one_thread_whose_ranks_differ_in_kernels),
    };
    return RUN_CASES(cases, argc, argv);
}
