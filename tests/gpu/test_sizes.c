/* The sizes and counts at which the kernel changes its protocol or its loop. */
#include "exec/gpu/layout.h"
#include "support/gpu.h"
#include "support/scenarios.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum {
    RANKS = 3,
    MOST_CHANNELS = 8,
    CHANNEL_BYTES = 4096, /* of a message, beyond which it gets another channel */
    VECTOR_BYTES = 16
};

/* Of a buffer, in a brief run. */
#define LARGEST_BRIEF ((size_t)6 << 20)

static void run(int size, int threads_per_process, void (*body)(struct rank *)) {
    run_job(&(struct job){.size = size,
                          .threads_per_process = threads_per_process,
                          .shares_one_gpu = threads_per_process > 1,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 160 << 20,
                          .body = body});
}

static bool is_set_to(const char *name, const char *value) {
    const char *setting = getenv(name);
    return setting && strcmp(setting, value) == 0;
}

/* ---- Both sides of each edge ---- */

/* An edge is the largest chunk that one protocol, or one tile for each channel, can take. */
static void try_edge(struct rank *rank, enum trial_kind kind, size_t chunks, size_t edge) {
    if (!is_full_run() && chunks * edge > LARGEST_BRIEF) {
        return;
    }
    for (size_t beyond = 0; beyond <= 1; beyond++) {
        trial_run(rank, (struct trial_shape){.kind = kind,
                                             .type = RONDO_UINT64,
                                             .count = chunks * edge / sizeof(uint64_t) + beyond,
                                             .root = 1,
                                             .seed = edge + beyond});
    }
}

static void try_edges_of(struct rank *rank, enum trial_kind kind, size_t chunks,
                         const struct gpu_link_layout *links) {
    const size_t count = links->count;
    try_edge(rank, kind, chunks, CHANNEL_BYTES);
    try_edge(rank, kind, chunks, count * CHANNEL_BYTES);
    try_edge(rank, kind, chunks, links->inline_bytes);
    try_edge(rank, kind, chunks, count * links->inline_bytes);
    try_edge(rank, kind, chunks, count * links->slot_bytes);
    try_edge(rank, kind, chunks, count * links->slot_bytes * GPU_SLOTS);
}

static struct gpu_layout layout_of(const struct rank *rank) {
    const int sm_count = gpu_attribute(GPU_SM_COUNT);
    const bool streams_wait = is_set_to("RONDO_GPU_WAIT", "stream");
    const bool on_one_gpu = !streams_wait || count_gpus() == 1;
    const int channels = MIN(sm_count / (streams_wait ? 2 : rank->size), MOST_CHANNELS);
    return layout_for(rank->size, MAX(channels, 1), streams_wait, on_one_gpu);
}

static void try_edges(struct rank *rank) {
    const struct gpu_layout layout = layout_of(rank);
    const struct gpu_link_layout *collectives = &layout.links[GPU_COLLECTIVES];
    if (is_set_to("RONDO_ALGO", "direct")) {
        try_edges_of(rank, TRIAL_ALL_REDUCE, (size_t)rank->size, collectives);
    } else {
        try_edges_of(rank, TRIAL_ALL_REDUCE, 1, collectives);
        try_edges_of(rank, TRIAL_SHIFT, 1, &layout.links[GPU_TRANSFERS]);
    }
    rank_barrier(rank);
}

static void run_edges(int size, int threads_per_process) {
    char channels[16];
    snprintf(channels, sizeof channels, "%d", MOST_CHANNELS);
    setenv("NCCL_MAX_CTAS", channels, 1);
    setenv("RONDO_GPU_STAGING", "1", 1);
    setenv("RONDO_ALGO", "one_shot", 1);
    run(size, threads_per_process, try_edges);
    setenv("RONDO_ALGO", "direct", 1);
    run(size, threads_per_process, try_edges);
}

static void edges_with_kernels_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run_edges(4, 4);
}

static void edges_with_streams_that_wait(void) {
    setenv("RONDO_GPU_WAIT", "stream", 1);
    run_edges(4, 1);
}

/* ---- The star, whose messages span links ---- */

/* Rank 1's broadcast still lies in its link to rank 2, which is late, when it comes to the sum. */
static void try_the_star(struct rank *rank) {
    const int channels = MIN(gpu_attribute(GPU_SM_COUNT), MOST_CHANNELS);
    const struct gpu_layout layout = layout_for(rank->size, channels, true, true);
    const size_t chunks = (size_t)rank->size - 1;
    const size_t spanned =
        chunks * GPU_SLOTS * layout_tile_bytes(&layout, GPU_COLLECTIVES) / sizeof(uint64_t);
    const size_t counts[] = {1, 5, 100003, full_or_brief(spanned, 1000), spanned + 1};
    for (size_t i = 0; i < LENGTH(counts); i++) {
        struct trial broadcast = trial_prepare(
            rank,
            (struct trial_shape){.kind = TRIAL_BROADCAST, .count = 200000, .root = 1, .seed = i});
        struct trial sum =
            trial_prepare(rank, (struct trial_shape){.type = i == 2 ? RONDO_BFLOAT16 : RONDO_UINT64,
                                                     .count = counts[i],
                                                     .in_place = i % 2 == 0,
                                                     .seed = i});
        if (rank->rank == 2) {
            sleep_milliseconds(100);
        }
        CHECK_OK(trial_issue(&broadcast, rank->stream));
        CHECK_OK(trial_issue(&sum, rank->stream));
        rank_synchronize(rank);
        trial_verify(&broadcast);
        trial_verify(&sum);
        rank->workspace.used = 0;
        rank_barrier(rank);
    }
}

static void the_star(void) {
    char channels[16];
    snprintf(channels, sizeof channels, "%d", MOST_CHANNELS);
    setenv("NCCL_MAX_CTAS", channels, 1);
    setenv("RONDO_GPU_WAIT", "stream", 1);
    setenv("RONDO_ALGO", "allreduce:star", 1);
    run_job(&(struct job){.size = 4,
                          .shares_one_gpu = true,
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = 160 << 20,
                          .body = try_the_star});
}

/* ---- The special loop for small all-reduces, against the general one ---- */

enum twist {
    PLAIN,
    MISALIGNED, /* rank 1, which thus takes the general loop */
    LATE,       /* rank 1, so that the others hand over where they wait */
    FULL_LINKS, /* of rank 0, which thus hands over before it sends */
    TWIST_COUNT
};

static void try_twist(struct rank *rank, struct trial_shape shape, enum twist twist) {
    const bool is_twisted = rank->rank == 1;
    const size_t inline_slots = layout_of(rank).links[GPU_COLLECTIVES].inline_slots;
    const size_t broadcast_count = twist == FULL_LINKS ? inline_slots : 0;
    struct trial broadcasts[GPU_HEADERS];
    for (size_t i = 0; i < broadcast_count; i++) {
        broadcasts[i] =
            trial_prepare(rank, (struct trial_shape){.kind = TRIAL_BROADCAST, .count = 1 + i});
    }
    shape.misalignment = is_twisted && twist == MISALIGNED;
    shape.in_place = shape.seed % 2;
    struct trial trial = trial_prepare(rank, shape);
    if (is_twisted && twist >= LATE) {
        sleep_milliseconds(3);
    }
    for (size_t i = 0; i < broadcast_count; i++) {
        CHECK_OK(trial_issue(&broadcasts[i], rank->stream));
    }
    CHECK_OK(trial_issue(&trial, rank->stream));
    rank_synchronize(rank);
    trial_verify(&trial);
    for (size_t i = 0; i < broadcast_count; i++) {
        trial_verify(&broadcasts[i]);
    }
    rank->workspace.used = 0;
}

/* The last size is too long for inline messages, unless the algorithm cuts it into chunks. */
static void try_each_twist(struct rank *rank) {
    static const rondo_type types[] = {RONDO_FLOAT32, RONDO_BFLOAT16, RONDO_FLOAT16};
    const size_t channels = full_or_brief(64, 2);
    const size_t sizes[] = {8, 5000, channels * CHANNEL_BYTES + 3 * (size_t)VECTOR_BYTES};
    uint64_t turn = 0;
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        for (enum twist twist = 0; twist < TWIST_COUNT; twist++, turn++) {
            const rondo_type type = types[turn % LENGTH(types)];
            const struct trial_shape shape = {.type = type,
                                              .op = turn / 2 % 2 ? RONDO_AVG : RONDO_SUM,
                                              .count = sizes[i] / reference_type_bytes(type),
                                              .seed = turn};
            try_twist(rank, shape, twist);
        }
    }
    rank_barrier(rank);
}

/* The special loop takes only whole lines of 8 bytes. */
static void try_each_type_and_twist(struct rank *rank) {
    for (int type = 0; type < REFERENCE_TYPE_COUNT; type++) {
        for (int op = 0; op <= RONDO_AVG; op++) {
            trial_run(rank, (struct trial_shape){.type = (rondo_type)type, .op = op, .count = 104});
        }
    }
    try_each_twist(rank);
}

static void the_special_loop_for_one_shot(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    setenv("RONDO_ALGO", "one_shot", 1);
    run(RANKS, RANKS, try_each_type_and_twist);
}

/* It has more peers than the loop reads from at once. */
static void the_special_loop_for_direct(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    setenv("RONDO_ALGO", "direct", 1);
    run(RANKS, RANKS, try_each_type_and_twist);
    run_job(&(struct job){
        .size = 6, .threads_per_process = 6, .memory = MEMORY_DEVICE, .body = try_each_twist});
}

static char folder[] = "/tmp/rondo-trace-XXXXXX";

/* A traced call takes the general loop. */
static void trace_rank_one(struct rank *rank) {
    if (rank->rank == 1) {
        setenv("RONDO_TRACE", folder, 1);
    }
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, rank->device, NULL));
    try_each_twist(rank);
}

static void the_special_loop_beside_a_traced_rank(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    CHECK(mkdtemp(folder));
    run_job(&(struct job){
        .size = 2, .memory = MEMORY_DEVICE, .without_comm = true, .body = trace_rank_one});
    char pattern[sizeof folder + 2];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/*", folder);
    CHECK(glob(pattern, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    CHECK(unlink(found.gl_pathv[0]) == 0 && rmdir(folder) == 0);
    globfree(&found);
}

/* ---- Many messages, and many ranks ---- */

static void need_a_full_run(void) {
    if (!is_full_run()) {
        test_skip("simulated GPUs run it only with TEST_LONG");
    }
}

/* Each round triples the words, which loses no bit of them, so any wrong one shows at the end. */
static void triple(struct rank *rank, size_t rounds) {
    enum {
        COUNT = 64
    };
    uint32_t expected[COUNT];
    uint32_t found[COUNT];
    reference_fill(expected, COUNT, RONDO_UINT32, 1);
    char *data = workspace_take(&rank->workspace, sizeof expected);
    char *sums = workspace_take(&rank->workspace, sizeof expected);
    workspace_copy(&rank->workspace, data, expected, sizeof expected);
    for (size_t round = 0; round < rounds; round++) {
        const size_t count = round % 5 ? 2 : COUNT;
        CHECK_OK(
            rondo_all_reduce(rank->comm, data, sums, count, RONDO_UINT32, RONDO_SUM, rank->stream));
        CHECK_OK(rondo_group_start());
        CHECK_OK(rondo_send(rank->comm, sums, count, RONDO_UINT32, (rank->rank + 1) % RANKS,
                            rank->stream));
        CHECK_OK(rondo_recv(rank->comm, data, count, RONDO_UINT32, (rank->rank + RANKS - 1) % RANKS,
                            rank->stream));
        CHECK_OK(rondo_group_end());
        for (size_t i = 0; i < count; i++) {
            expected[i] *= RANKS;
        }
        if (round % 100 == 0) {
            rank_synchronize(rank);
            test_report_progress();
        }
    }
    rank_synchronize(rank);
    workspace_copy(&rank->workspace, found, data, sizeof found);
    CHECK(memcmp(found, expected, sizeof found) == 0);
    rank_barrier(rank);
}

static void triple_until_slots_are_cleared(struct rank *rank) {
    triple(rank, (1 << 14) + 100);
}

static void triple_until_headers_wrap(struct rank *rank) {
    triple(rank, (1 << 16) + 100);
}

static void many_messages_with_kernels_that_wait(void) {
    need_a_full_run();
    setenv("RONDO_GPU_WAIT", "kernel", 1);
    run(RANKS, RANKS, triple_until_headers_wrap);
}

static void many_messages_with_streams_that_wait(void) {
    need_a_full_run();
    setenv("RONDO_GPU_WAIT", "stream", 1);
    run(RANKS, RANKS, triple_until_slots_are_cleared);
}

static void try_few_sizes(struct rank *rank) {
    try_each_kind_once(rank, 301);
    trial_run(rank, (struct trial_shape){.type = RONDO_BFLOAT16, .count = 1000});
    trial_run(rank, (struct trial_shape){.type = RONDO_INT64, .count = 30001});
    trial_run(rank, (struct trial_shape){.kind = TRIAL_REDUCE, .type = RONDO_INT64, .count = 9001});
    rank_barrier(rank);
}

/* With a hardware queue for each, kernels wait, and so every algorithm can be used. */
static void sixteen_ranks_with_each_algorithm(void) {
    static const char *const choices[] = {"", "direct", "halving", "tree", "ring,chain", "mapped"};
    need_a_full_run();
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    for (size_t i = 0; i < LENGTH(choices); i++) {
        setenv("RONDO_ALGO", choices[i], 1);
        run_job(&(struct job){
            .size = 16, .threads_per_process = 16, .memory = MEMORY_DEVICE, .body = try_few_sizes});
        test_report_progress();
    }
}

static void sixty_four_ranks(void) {
    need_a_full_run();
    run_job(&(struct job){
        .size = 64, .threads_per_process = 64, .memory = MEMORY_DEVICE, .body = try_few_sizes});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(edges_with_kernels_that_wait),
        CASE(edges_with_streams_that_wait),
        CASE(the_star),
        CASE(the_special_loop_for_one_shot),
        CASE(the_special_loop_for_direct),
        CASE(the_special_loop_beside_a_traced_rank),
        CASE(many_messages_with_kernels_that_wait),
        CASE(many_messages_with_streams_that_wait),
        CASE(sixteen_ranks_with_each_algorithm),
        CASE(sixty_four_ranks),
    };
    return RUN_CASES(cases, argc, argv);
}
