/* What the GPU engine costs: bytes on each port, driver calls, blocks and device memory. */
#include "sim/call_counts.h"
#include "sim/machine.h"
#include "support/gpu.h"
#include "support/ranks.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* Every rank count of the traffic cases divides these, and no message is small enough for flags. */
#define BRIEF_BYTES (1536 * KIB)
#define LARGE_BYTES (6 * MIB)
#define LARGER_BYTES (24 * MIB)

enum {
    MOST_GPUS = 8,
    ROOT = 1,
    LATE_MILLISECONDS = 20,
    H100_SMS = 132
};

enum operation {
    ALL_REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    BROADCAST,
    ALL_TO_ALL,
    GROUPED_SENDS,
    OPERATION_COUNT
};

static const char *const operation_names[OPERATION_COUNT] = {
    "all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "grouped sends"};

/* `bytes` is the size of the larger buffer. */
struct call {
    enum operation operation;
    rondo_type type; /* float32 or bfloat16 */
    size_t bytes;
};

static bool is_long_run(void) {
    return getenv("TEST_LONG") != NULL;
}

static rondo_status send_to_all(const struct rank *rank, const char *input, char *output,
                                size_t block_bytes) {
    rondo_group_start();
    for (int peer = 0; peer < rank->size; peer++) {
        const size_t offset = (size_t)peer * block_bytes;
        rondo_send(rank->comm, input + offset, block_bytes, RONDO_INT8, peer, rank->stream);
        rondo_recv(rank->comm, output + offset, block_bytes, RONDO_INT8, peer, rank->stream);
    }
    return rondo_group_end();
}

/* Other suites check the results, so the buffers hold whatever they happen to. */
static rondo_status issue(const struct rank *rank, struct call call) {
    const char *input = rank->workspace.base;
    char *output = rank->workspace.base + call.bytes;
    const size_t count = call.bytes / (call.type == RONDO_BFLOAT16 ? 2 : 4);
    const size_t block_count = count / (size_t)rank->size;
    rondo_comm *comm = rank->comm;
    switch (call.operation) {
    case ALL_REDUCE:
        return rondo_all_reduce(comm, input, output, count, call.type, RONDO_SUM, rank->stream);
    case ALL_GATHER:
        return rondo_all_gather(comm, input, output, block_count, call.type, rank->stream);
    case REDUCE_SCATTER:
        return rondo_reduce_scatter(comm, input, output, block_count, call.type, RONDO_SUM,
                                    rank->stream);
    case BROADCAST:
        return rondo_broadcast(comm, input, output, count, call.type, ROOT, rank->stream);
    case ALL_TO_ALL:
        return rondo_all_to_all(comm, input, output, block_count, call.type, rank->stream);
    default:
        return send_to_all(rank, input, output, call.bytes / (size_t)rank->size);
    }
}

static void run_each_operation(const struct rank *rank, size_t bytes) {
    for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
        CHECK_OK(issue(rank, (struct call){operation, RONDO_FLOAT32, bytes}));
    }
    rank_synchronize(rank);
    rank_barrier(rank);
}

static struct job job_of(int size, void (*body)(struct rank *)) {
    return (struct job){
        .size = size, .memory = MEMORY_DEVICE, .workspace_bytes = 2 * LARGER_BYTES, .body = body};
}

static void run_on(struct sim_description description, struct job job) {
    machine_create(&description);
    fprintf(stderr, "%d ranks on %d GPUs\n", job.size, description.gpus);
    test_report_progress();
    run_job(&job);
}

/* ---- Bytes on the ports ---- */

/* The bytes that have left and entered one GPU. */
struct port {
    uint64_t to_gpus;
    uint64_t from_gpus;
    uint64_t to_host;
    uint64_t from_host;
};

/* A waiting kernel keeps showing its wait in host memory, so signals to the host do not count. */
static struct port read_port(int gpu, int gpus) {
    const struct sim_traffic host = machine_traffic(0, gpu, SIM_HOST_MEMORY);
    struct port port = {.to_host = host.bytes_written - host.bytes_signalled,
                        .from_host = host.bytes_read};
    for (int peer = 0; peer < gpus; peer++) {
        if (peer != gpu) {
            const struct sim_traffic own = machine_traffic(0, gpu, peer);
            const struct sim_traffic theirs = machine_traffic(0, peer, gpu);
            port.to_gpus += own.bytes_written + theirs.bytes_read;
            port.from_gpus += own.bytes_read + theirs.bytes_written;
        }
    }
    return port;
}

/*
 * What the busiest port carries in its busier direction under the best known schedules, which are
 * rings, a chain and a direct exchange. No schedule on these machines can do with less.
 */
static uint64_t best_port_bytes(struct call call, int size) {
    const uint64_t others_blocks = call.bytes / (uint64_t)size * (uint64_t)(size - 1);
    if (call.operation == BROADCAST) {
        return call.bytes;
    }
    return call.operation == ALL_REDUCE ? 2 * others_blocks : others_blocks;
}

/* `late_rank` may be -1. The ranks have a GPU each, and each rank checks its own port. */
static void check_own_port(const struct rank *rank, struct call call, int late_rank) {
    const struct port before = read_port(rank->rank, rank->size);
    rank_barrier(rank);
    if (rank->rank == late_rank) {
        rank_barrier(rank);
        sleep_milliseconds(LATE_MILLISECONDS);
    }
    CHECK_OK(issue(rank, call));
    if (late_rank >= 0 && rank->rank != late_rank) {
        rank_barrier(rank);
    }
    rank_synchronize(rank);
    rank_barrier(rank);
    const struct port after = read_port(rank->rank, rank->size);

    const uint64_t with_gpus =
        MAX(after.to_gpus - before.to_gpus, after.from_gpus - before.from_gpus);
    const uint64_t with_host =
        MAX(after.to_host - before.to_host, after.from_host - before.from_host);
    const bool has_peer_access = *(const enum sim_link *)rank->argument != SIM_NO_PEER_ACCESS;
    const uint64_t data = has_peer_access ? with_gpus : with_host;
    const uint64_t best = best_port_bytes(call, rank->size);
    const uint64_t strays = has_peer_access ? with_host : with_gpus;
    CHECK_THAT(data >= best && 100 * data <= 105 * best && strays == 0,
               "in %s of %zu bytes (type %d, late rank %d), GPU %d of %d exchanged %" PRIu64
               " bytes with GPUs and %" PRIu64 " with the host; the best is %" PRIu64,
               operation_names[call.operation], call.bytes, call.type, late_rank, rank->rank,
               rank->size, with_gpus, with_host, best);
}

static void check_ports(struct rank *rank) {
    run_each_operation(rank, 96); /* so that every pair has connected */
    for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
        const struct call call = {operation, RONDO_FLOAT32,
                                  full_or_brief(LARGE_BYTES, BRIEF_BYTES)};
        check_own_port(rank, call, -1);
        check_own_port(rank, call, (int)operation % rank->size);
        if (is_long_run()) {
            /* Partial sums of a narrow type would travel at twice its width. */
            check_own_port(rank, (struct call){operation, RONDO_BFLOAT16, LARGE_BYTES}, -1);
            check_own_port(rank, (struct call){operation, RONDO_FLOAT32, LARGER_BYTES}, ROOT);
            test_report_progress();
        }
    }
}

/* These counts cover the whole job: its start, the small calls and the large ones. */
static void check_that_gpus_only_write_to_peers(int gpus, enum sim_link links) {
    for (int gpu = 0; gpu < gpus; gpu++) {
        for (int peer = 0; peer < gpus; peer++) {
            if (peer != gpu) {
                const struct sim_traffic traffic = machine_traffic(0, gpu, peer);
                CHECK_EQUAL(traffic.bytes_read, 0);
                CHECK_EQUAL(traffic.polls, 0);
                CHECK_EQUAL(traffic.bytes_written > 0, links != SIM_NO_PEER_ACCESS);
            }
        }
    }
}

static void check_traffic(int gpus, enum sim_link links) {
    struct job job = job_of(gpus, check_ports);
    job.argument = &links;
    run_on(sim_describe(gpus, links), job);
    check_that_gpus_only_write_to_peers(gpus, links);
}

/* A brief run leaves out all counts but one. */
static void check_traffic_by_count(enum sim_link links, int brief_gpus) {
    static const int gpu_counts[] = {2, 3, 4, MOST_GPUS};
    for (size_t i = 0; i < LENGTH(gpu_counts); i++) {
        if (is_long_run() || gpu_counts[i] == brief_gpus) {
            check_traffic(gpu_counts[i], links);
        }
    }
}

static void traffic_over_nvlink(void) {
    check_traffic_by_count(SIM_NVLINK, MOST_GPUS);
}

static void traffic_over_pcie(void) {
    check_traffic_by_count(SIM_PCIE, 3);
}

static void traffic_without_peer_access(void) {
    check_traffic_by_count(SIM_NO_PEER_ACCESS, 4);
}

/* The calls are staged until the peers have mapped the memory. They then read the root's. */
static void broadcast_in_place(struct rank *rank) {
    const struct call call = {BROADCAST, RONDO_FLOAT32, LARGE_BYTES};
    for (bool is_mapped = false; !is_mapped;) {
        check_own_port(rank, call, -1);
        is_mapped = machine_traffic(0, 0, ROOT).bytes_read > 0;
    }
}

static void traffic_of_a_broadcast_in_place(void) {
    struct job job = job_of(3, broadcast_in_place);
    job.memory = MEMORY_GPU_HEAP;
    job.argument = &(enum sim_link){SIM_NVLINK};
    run_on(sim_describe(job.size, SIM_NVLINK), job);
}

/* ---- Driver calls and blocks ---- */

static struct sim_call_counts take_call_counts(void) {
    struct sim_call_counts counts;
    GPU(sim_take_call_counts, &counts);
    return counts;
}

static struct sim_call_counts count_calls(const struct rank *rank, struct call call) {
    take_call_counts();
    CHECK_OK(issue(rank, call));
    return take_call_counts();
}

static struct sim_description describe_h100s(int gpus) {
    struct sim_description description = sim_describe(gpus, SIM_NVLINK);
    description.sms = H100_SMS;
    return description;
}

static struct sim_description describe_h100_with_mps(void) {
    struct sim_description description = describe_h100s(1);
    description.has_mps = true;
    return description;
}

static void make_small_calls(struct rank *rank) {
    const struct call call = {ALL_REDUCE, RONDO_FLOAT32, KIB};
    CHECK_OK(issue(rank, call));
    rank_synchronize(rank);
    /* A thread whose siblings are late launches again, so the rank that counts calls last. */
    for (int i = 0; i < 20; i++) {
        if (i % rank->size != rank->rank) {
            CHECK_OK(issue(rank, call));
            rank_barrier(rank);
            continue;
        }
        rank_barrier(rank);
        const struct sim_call_counts counts = count_calls(rank, call);
        CHECK_THAT(counts.launches > 0 && counts.calls >= counts.launches && counts.calls <= 8,
                   "call %d made %u driver calls, of which %u were launches", i, counts.calls,
                   counts.launches);
    }
    rank_synchronize(rank);
    rank_barrier(rank);
}

static void a_steady_small_call_makes_at_most_8_driver_calls(void) {
    struct job job = job_of(4, make_small_calls);
    run_on(describe_h100s(4), job);
    run_on(describe_h100_with_mps(), job);
    job.threads_per_process = job.size;
    run_on(describe_h100s(1), job);
}

static void send_in_groups(struct rank *rank) {
    for (size_t bytes = KIB; bytes <= full_or_brief(MIB, 32 * KIB); bytes *= 32) {
        const struct call call = {GROUPED_SENDS, RONDO_FLOAT32, bytes};
        CHECK_OK(issue(rank, call));
        CHECK_EQUAL(count_calls(rank, call).launches, 1);
    }
    rank_synchronize(rank);
    rank_barrier(rank);
}

static void a_group_of_sends_and_receives_is_one_launch(void) {
    const int gpus = is_long_run() ? MOST_GPUS : 4;
    run_on(describe_h100s(gpus), job_of(gpus, send_in_groups));
}

static void count_blocks(struct rank *rank) {
    if (is_long_run()) {
        run_each_operation(rank, LARGER_BYTES);
    }
    CHECK_OK(rondo_group_start());
    CHECK_OK(issue(rank, (struct call){ALL_REDUCE, RONDO_FLOAT32, LARGE_BYTES}));
    char *spare = rank->workspace.base + 2 * LARGE_BYTES;
    CHECK_OK(send_to_all(rank, spare, spare + MIB, MIB / (size_t)rank->size));
    CHECK_OK(rondo_group_end());
    rank_synchronize(rank);
    rank_barrier(rank);
    /* With few blocks, the calls would be too small to reach the limit. */
    const unsigned blocks = take_call_counts().most_blocks;
    CHECK_THAT(blocks >= 16 && blocks <= 32, "the largest launch had %u blocks", blocks);
}

static void no_launch_has_over_32_blocks(void) {
    run_on(describe_h100s(2), job_of(2, count_blocks));
    if (is_long_run()) {
        run_on(describe_h100s(MOST_GPUS), job_of(MOST_GPUS, count_blocks));
    }
}

/* ---- Device memory ---- */

static void measure_memory(struct rank *rank) {
    const size_t sharers = (size_t)(rank->size / count_gpus());
    rank_barrier(rank);
    const size_t before = gpu_free_bytes();
    rank_barrier(rank);
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, rank->device, NULL));
    run_each_operation(rank, (size_t)rank->size * full_or_brief(256 * KIB, 16));
    const size_t bytes = (before - gpu_free_bytes()) / sharers;
    CHECK_THAT(bytes > 0 && bytes <= 64 * MIB, "each of %d ranks takes %zu KiB", rank->size,
               bytes / KIB);
    rank_barrier(rank);
}

static void a_communicator_takes_at_most_64_mib_a_rank(void) {
    static const int sizes[] = {2, 8, 9};
    struct job job = job_of(0, measure_memory);
    job.without_comm = true;
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        job.size = sizes[i];
        run_on(describe_h100s(job.size), job);
    }
    job.size = 2;
    run_on(describe_h100s(1), job);
    run_on(describe_h100_with_mps(), job);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(traffic_over_nvlink),
        CASE(traffic_over_pcie),
        CASE(traffic_without_peer_access),
        CASE(traffic_of_a_broadcast_in_place),
        CASE(a_steady_small_call_makes_at_most_8_driver_calls),
        CASE(a_group_of_sends_and_receives_is_one_launch),
        CASE(no_launch_has_over_32_blocks),
        CASE(a_communicator_takes_at_most_64_mib_a_rank),
    };
    return RUN_CASES(cases, argc, argv);
}
