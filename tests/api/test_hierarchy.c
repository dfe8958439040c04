/* Each algorithm across hosts, against the scalar reference, and what it sends between them. */
#include "support/capture.h"
#include "support/scenarios.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
static const bool is_sanitized = true;
#else
static const bool is_sanitized = false;
#endif

static const char two_by_two[] = "0011";
static const char three_and_two[] = "00011";
static const char interleaved[] = "012012";
static const char four_by_four[] = "0000111122223333";

static void run_on(const char *hosts, void (*body)(struct rank *), enum memory memory) {
    run_job(
        &(struct job){.size = (int)strlen(hosts), .hosts = hosts, .body = body, .memory = memory});
}

/* Floats keep the contract's order, and integers let whole hosts combine first. */
static void try_kinds_briefly(struct rank *rank) {
    static const struct trial_shape shapes[] = {
        {.type = RONDO_FLOAT32, .op = RONDO_SUM, .count = 3},
        {.type = RONDO_BFLOAT16, .op = RONDO_AVG, .count = 1031, .in_place = true},
        {.type = RONDO_FLOAT16, .op = REFERENCE_PREMUL_SUM, .count = 130},
        {.type = RONDO_INT32, .op = RONDO_AVG, .count = 523, .misalignment = 1},
        {.type = RONDO_FLOAT64, .op = RONDO_MIN, .count = 67, .in_place = true},
    };
    for (int i = 0; i < TRIAL_KIND_COUNT * (int)LENGTH(shapes); i++) {
        struct trial_shape shape = shapes[i / TRIAL_KIND_COUNT];
        shape.kind = (enum trial_kind)(i % TRIAL_KIND_COUNT);
        shape.root = (i / TRIAL_KIND_COUNT * 3 + 1) % rank->size;
        shape.seed = (uint64_t)i;
        if (shape.kind != TRIAL_SHIFT) {
            trial_run(rank, shape);
        }
    }
}

/* The log shows that the algorithm ran, and not one that it fell back to. */
static void force(const char *algorithm, const char *hosts) {
    setenv("RONDO_ALGO", algorithm, 1);
    setenv("RONDO_LOG", "error", 1); /* falling back is expected */
    setenv("NCCL_DEBUG", "TRACE", 1);
    const struct capture capture = capture_begin(STDOUT_FILENO);
    run_on(hosts, try_kinds_briefly, MEMORY_MALLOC);
    const char *log = capture_end(capture);
    char words[32];
    snprintf(words, sizeof words, " uses %s\n", algorithm);
    CHECK_THAT(occurrences(log, words) > 0, "%s never ran on the hosts %s", algorithm, hosts);
}

static void force_each(const char *hosts) {
    static const char *const algorithms[] = {"leader", "sliced", "streamed", "subtrees",
                                             "relay",  "ring",   "chain",    "halving",
                                             "tree",   "direct", "one_shot"};
    const size_t made_for_hosts = 5;
    for (size_t i = 0; i < (is_sanitized ? made_for_hosts : LENGTH(algorithms)); i++) {
        force(algorithms[i], hosts);
    }
}

static void a_broadcast_never_writes_its_input(void) {
    static const char *const algorithms[] = {"leader", "sliced", "chain", "tree"};
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        setenv("RONDO_ALGO", algorithms[i], 1);
        run_on(three_and_two, try_read_only_broadcasts, MEMORY_MALLOC);
    }
}

enum {
    CROWD = 130
};

/* Each block is short, but the whole is large enough for the ranks at a host's edge to use
 * zero-copy. */
static void gather_short_blocks(struct rank *rank) {
    trial_run(rank,
              (struct trial_shape){.kind = TRIAL_ALL_GATHER, .type = RONDO_INT8, .count = 4090});
}

static void short_blocks_by_zero_copy(void) {
    if (is_sanitized) {
        test_skip("a sanitizer makes this many ranks too slow");
    }
    char hosts[CROWD + 1] = "";
    for (int rank = 0; rank < CROWD; rank++) {
        hosts[rank] = rank < CROWD / 2 ? '0' : '1';
    }
    setenv("RONDO_ALGO", "ring", 1);
    run_job(&(struct job){.size = CROWD,
                          .threads_per_process = 13,
                          .hosts = hosts,
                          .memory = MEMORY_SHARED,
                          .workspace_bytes = 1 << 20,
                          .body = gather_short_blocks});
}

static void on_two_by_two(void) {
    force_each(two_by_two);
}

static void on_three_and_two(void) {
    force_each(three_and_two);
}

static void on_interleaved_ranks(void) {
    force_each(interleaved);
}

static void on_four_by_four(void) {
    force_each(four_by_four);
}

/* More than a batch of tiles in every chunk. */
static void try_several_batches(struct rank *rank) {
    try_large(rank, is_sanitized ? 1 << 20 : 3 << 20);
}

static void all_reduce_in_waves(struct rank *rank) {
    const struct trial_shape shape = {.kind = TRIAL_ALL_REDUCE,
                                      .type = RONDO_BFLOAT16,
                                      .op = RONDO_SUM,
                                      .count = (9 << 18) + 1,
                                      .in_place = true};
    trial_run(rank, shape);
}

static void large_buffers_that_peers_read_in_place(void) {
    setenv("RONDO_ALGO", "sliced,relay", 1);
    run_on("001122", try_several_batches, MEMORY_SHARED);
    if (!is_sanitized) {
        setenv("RONDO_ALGO", "leader", 1);
        run_on(three_and_two, try_several_batches, MEMORY_SHARED);
        setenv("RONDO_ALGO", "streamed", 1);
        run_on("001", all_reduce_in_waves, MEMORY_SHARED);
    }
}

struct traffic {
    long messages;
    long bytes;
};

/* What the ranks of each host say that they sent to other hosts. */
static void count_traffic(const char *hosts, void (*body)(struct rank *),
                          struct traffic *of_hosts) {
    setenv("NCCL_DEBUG", "INFO", 1);
    const struct capture capture = capture_begin(STDOUT_FILENO);
    run_on(hosts, body, MEMORY_MALLOC);
    const char *log = capture_end(capture);
    for (size_t rank = 0; hosts[rank]; rank++) {
        char words[32];
        const int length = snprintf(words, sizeof words, "rank %zu sent ", rank);
        CHECK_EQUAL(occurrences(log, words), 1);
        struct traffic *traffic = &of_hosts[hosts[rank] - '0'];
        char *rest = NULL;
        traffic->messages += strtol(strstr(log, words) + length, &rest, 10);
        traffic->bytes += strtol(rest + strlen(" messages with "), NULL, 10);
    }
}

enum {
    LARGE_BYTES = 64 << 20
};

static void all_reduce_much(struct rank *rank) {
    const size_t count = LARGE_BYTES / sizeof(float);
    float *values = malloc(LARGE_BYTES);
    CHECK(values);
    for (size_t i = 0; i < count; i++) {
        values[i] = (float)((i % 4099) << rank->rank);
    }
    CHECK_OK(rondo_all_reduce(rank->comm, values, values, count, RONDO_FLOAT32, RONDO_SUM, NULL));
    for (size_t i = 0; i < count; i++) {
        CHECK(values[i] == (float)(i % 4099 * 15));
    }
    free(values);
}

static void a_large_all_reduce_crosses_once_each_way(void) {
    struct traffic traffic[2] = {0};
    count_traffic(two_by_two, all_reduce_much, traffic);
    CHECK_EQUAL(traffic[0].bytes, LARGE_BYTES);
    CHECK_EQUAL(traffic[1].bytes, LARGE_BYTES);
}

static void sum_floats(struct rank *rank) {
    static const enum trial_kind kinds[] = {TRIAL_ALL_REDUCE, TRIAL_REDUCE, TRIAL_REDUCE_SCATTER};
    for (size_t i = 0; i < 2 * LENGTH(kinds); i++) {
        const enum trial_kind kind = kinds[i / 2];
        const size_t parts = kind == TRIAL_REDUCE_SCATTER ? (size_t)rank->size : 1;
        trial_run(rank, (struct trial_shape){.kind = kind,
                                             .type = i % 2 ? RONDO_BFLOAT16 : RONDO_FLOAT32,
                                             .op = i % 2 ? RONDO_AVG : RONDO_SUM,
                                             .count = 4099 / parts,
                                             .root = rank->size - 2,
                                             .in_place = (rank->rank + i) % 2,
                                             .seed = i});
    }
}

/* The last has two stages across the network, and a host that is no owner. */
static void subtrees_keep_the_bits(void) {
    static const char *const placements[] = {"000111",
                                             "000000111111",
                                             "000111222333",
                                             "01010101",
                                             "0111111",
                                             "0120021100",
                                             "00112233445566778899:;<=>?@@0"};
    setenv("RONDO_ALGO", "subtrees", 1);
    for (size_t i = 0; i < LENGTH(placements); i++) {
        run_on(placements[i], sum_floats, MEMORY_MALLOC);
    }
}

enum {
    ADVISED_BYTES = 6 << 20
};

static void sum_zeros(struct rank *rank, rondo_type type, size_t count) {
    void *zeros = calloc(count, 4);
    CHECK(zeros);
    CHECK_OK(rondo_all_reduce(rank->comm, zeros, zeros, count, type, RONDO_SUM, NULL));
    free(zeros);
}

/* In more than one batch. */
static void all_reduce_in_earnest(struct rank *rank) {
    trial_run(rank, (struct trial_shape){.kind = TRIAL_ALL_REDUCE,
                                         .type = RONDO_FLOAT32,
                                         .op = RONDO_SUM,
                                         .count = ADVISED_BYTES / sizeof(float),
                                         .in_place = true});
}

static void three_and_two_send_the_data_one_and_a_half_times(void) {
    struct traffic traffic[2] = {0};
    count_traffic(three_and_two, all_reduce_in_earnest, traffic);
    CHECK_EQUAL(traffic[0].bytes, ADVISED_BYTES * 3 / 2);
    CHECK_EQUAL(traffic[1].bytes, ADVISED_BYTES * 3 / 2);
}

static void sum_integers_and_few_floats(struct rank *rank) {
    sum_zeros(rank, RONDO_INT32, ADVISED_BYTES / 4);
    sum_zeros(rank, RONDO_FLOAT32, 1000);
}

static void sum_many_floats_twice(struct rank *rank) {
    sum_zeros(rank, RONDO_FLOAT32, ADVISED_BYTES / 4);
    sum_zeros(rank, RONDO_FLOAT16, ADVISED_BYTES / 2);
}

static const char *warnings_of(const char *hosts, void (*body)(struct rank *)) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    run_on(hosts, body, MEMORY_MALLOC);
    return capture_end(capture);
}

static void a_poor_numbering_is_named_once_when_it_matters(void) {
    const char *log = warnings_of("01010101", sum_many_floats_twice);
    CHECK_EQUAL(occurrences(log, "numbering"), 1);
    CHECK_CONTAINS(log, "a large all_reduce of float32 send 2.5 times as much between hosts; "
                        "number them host by host");
    CHECK_EQUAL(occurrences(warnings_of("0101", sum_integers_and_few_floats), "numbering"), 0);
    CHECK_EQUAL(occurrences(warnings_of(three_and_two, sum_many_floats_twice), "numbering"), 0);
}

static void exchange_little(struct rank *rank) {
    trial_run(rank,
              (struct trial_shape){.kind = TRIAL_ALL_TO_ALL, .type = RONDO_INT32, .count = 16});
}

static long messages_of_all_to_all(void) {
    struct traffic traffic[4] = {0};
    count_traffic(four_by_four, exchange_little, traffic);
    return traffic[0].messages + traffic[1].messages + traffic[2].messages + traffic[3].messages;
}

static void relaying_bundles_small_messages(void) {
    CHECK_EQUAL(messages_of_all_to_all(), 48);
    setenv("NCCL_PXN_DISABLE", "1", 1);
    CHECK_EQUAL(messages_of_all_to_all(), 192);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_broadcast_never_writes_its_input),
        CASE(short_blocks_by_zero_copy),
        CASE(on_two_by_two),
        CASE(on_three_and_two),
        CASE(on_interleaved_ranks),
        CASE(on_four_by_four),
        CASE(large_buffers_that_peers_read_in_place),
        CASE(a_large_all_reduce_crosses_once_each_way),
        CASE(subtrees_keep_the_bits),
        CASE(three_and_two_send_the_data_one_and_a_half_times),
        CASE(a_poor_numbering_is_named_once_when_it_matters),
        CASE(relaying_bundles_small_messages),
    };
    return RUN_CASES(cases, argc, argv);
}
