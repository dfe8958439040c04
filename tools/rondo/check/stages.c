#include "rondo/check/stages.h"

#include "rondo/arguments.h"
#include "rondo/check/data.h"
#include "rondo/check/report.h"
#include "util/hash_table.h"

#include <inttypes.h>

#define SMALL_BYTES 8
#define LARGE_BYTES (4 * MIB)
#define MAX_BYTES_ON_GPUS (256 * MIB)
#define MAX_BYTES_ON_HOSTS (32 * MIB)

/* ---- Start ---- */

static int count_earlier_on_host(const struct location *locations, int rank) {
    int count = 0;
    for (int other = 0; other < rank; other++) {
        count += strcmp(locations[other].host, locations[rank].host) == 0;
    }
    return count;
}

static bool is_first_on_gpu(const struct location *locations, int rank) {
    for (int other = 0; other < rank; other++) {
        if (memcmp(&locations[other].gpu, &locations[rank].gpu, sizeof(cu_uuid)) == 0) {
            return false;
        }
    }
    return true;
}

/* The head of the report describes only rank 0's host. */
static bool compare_locations(struct check *check) {
    const struct location *first = &check->locations[0];
    const struct location *own = &check->locations[check->rank];
    for (int rank = 0; rank < check->rank_count; rank++) {
        const bool is_on_gpu = check->locations[rank].device != RONDO_DEVICE_HOST;
        if (is_on_gpu != check_is_on_gpus(check)) {
            check_fail(check, "%s sees no GPU, but %s does",
                       check_name_rank(check, is_on_gpu ? 0 : rank).string,
                       check_name_rank(check, is_on_gpu ? rank : 0).string);
            return false;
        }
    }
    if (strcmp(own->gpu_name, first->gpu_name) != 0 ||
        own->driver_version != first->driver_version) {
        check_warn(check, "unlike rank 0, it has a %s with a driver for CUDA %d.%d", own->gpu_name,
                   own->driver_version / 1000, own->driver_version % 1000 / 10);
    }
    return true;
}

static void report_start(const struct check *check) {
    int hosts = 0;
    int gpus = 0;
    bool has_mps = false;
    for (int rank = 0; rank < check->rank_count; rank++) {
        hosts += count_earlier_on_host(check->locations, rank) == 0;
        gpus += is_first_on_gpu(check->locations, rank);
        has_mps |= check->locations[rank].is_under_mps;
    }
    struct text devices = {0};
    if (!check_is_on_gpus(check)) {
        text_add(&devices, "with no GPU");
    } else if (gpus == check->rank_count) {
        text_add(&devices, "with a GPU each");
    } else {
        text_add(&devices, "sharing %d GPU%s", gpus, gpus == 1 ? "" : "s");
    }
    report_stage(check->stage, true, "%d ranks on %d host%s, %s%s", check->rank_count, hosts,
                 hosts == 1 ? "" : "s", devices.string, has_mps ? ", under MPS" : "");
}

static bool share_locations(struct check *check, struct location own) {
    struct location *locations = allocate_or_die((size_t)check->rank_count, sizeof *locations);
    if (!check_all_gather(check, &own, locations, sizeof own)) {
        free(locations);
        return false;
    }
    free(check->locations);
    check->locations = locations;
    return true;
}

bool stage_start(struct check *check) {
    if (!check_connect(check) || !share_locations(check, check->own_location)) {
        return false;
    }
    /* Rondo's own timeout comes first, since its message says whom a rank waits for. */
    struct test test = {.kind = TEST_OPEN_DEVICE,
                        .rank = check->rank,
                        .rank_count = check->rank_count,
                        .local_rank = count_earlier_on_host(check->locations, check->rank),
                        .timeout = check_percent(check, TEST_PERCENT) * 3 / 4};
    if (!check_run(check, &test) || !share_locations(check, check->reply.location) ||
        !compare_locations(check)) {
        return false;
    }
    if (check->max_bytes == 0) {
        check->max_bytes = check_is_on_gpus(check) ? MAX_BYTES_ON_GPUS : MAX_BYTES_ON_HOSTS;
    }
    test.kind = TEST_JOIN;
    test.id = check->reply.id;
    if (!check_broadcast(check, &test.id, sizeof test.id) || !check_run(check, &test)) {
        return false;
    }
    if (check->rank == 0) {
        report_start(check);
    }
    return true;
}

/* ---- Hashes ---- */

static struct test reduction(enum kind collective, rondo_type type, enum op op, size_t bytes) {
    return (struct test){
        .kind = TEST_REDUCE, .collective = collective, .type = type, .op = op, .bytes = bytes};
}

/* The hash depends on nothing but the number of ranks. */
static bool reduce_every_type(struct check *check, uint64_t *hash) {
    for (int type = 0; type < NCCL_TYPE_COUNT; type++) {
        for (int op = 0; op < NCCL_OP_COUNT; op++) {
            const size_t bytes = PATTERN_COUNT * type_table[type].bytes;
            const struct test test = reduction(KIND_ALL_REDUCE, type, op, bytes);
            if (!check_run(check, &test)) {
                return false;
            }
            *hash = hash_bytes(*hash, &check->reply.hash, sizeof check->reply.hash);
        }
    }
    return true;
}

bool stage_hashes(struct check *check) {
    const size_t large = min_size(LARGE_BYTES, check->max_bytes);
    struct test mapped = reduction(KIND_ALL_REDUCE, RONDO_FLOAT32, OP_SUM, large);
    mapped.uses_rondo_memory = true;
    const struct test tests[] = {
        reduction(KIND_ALL_REDUCE, RONDO_FLOAT16, OP_AVG, large / 16),
        reduction(KIND_ALL_REDUCE, RONDO_BFLOAT16, OP_SUM, large),
        reduction(KIND_REDUCE_SCATTER, RONDO_FLOAT32, OP_PREMUL_SUM, large), mapped};
    uint64_t hash = 0;
    /* Peers map such memory in the background after its first use, so it is used twice. */
    if (!check_run(check, &mapped) || !reduce_every_type(check, &hash)) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        if (!check_run(check, &tests[i])) {
            return false;
        }
    }
    if (check->rank == 0) {
        report_stage(check->stage, true,
                     "%d types with %d operators, and sizes up to %s; hash %016" PRIx64,
                     NCCL_TYPE_COUNT, NCCL_OP_COUNT, size_text(large).string, hash);
    }
    return true;
}

/* ---- Speed ---- */

/* The first run only finds how many calls fill a series. */
static bool time_all_reduce(struct check *check, struct test *test) {
    test->timed_calls = 1;
    if (!check_run(check, test)) {
        return false;
    }
    test->timed_calls = calls_in_series(check_slowest(check));
    return test->timed_calls == 1 || check_run(check, test);
}

bool stage_speed(struct check *check) {
    struct test test = reduction(KIND_ALL_REDUCE, RONDO_FLOAT32, OP_SUM, SMALL_BYTES);
    const double bus_factor = kind_bus_factor(KIND_ALL_REDUCE, check->rank_count);
    struct text rows = {0};
    do {
        if (!time_all_reduce(check, &test)) {
            return false;
        }
        const int64_t time = check_slowest(check);
        const double speed = gigabytes_per_second(test.bytes, time) * bus_factor;
        text_add(&rows, "%7s %11.1f us %8s GB/s\n", size_text(test.bytes).string,
                 (double)time / MICROSECOND, speed_text(speed).string);
    } while (next_timed_size(check, &test, check_slowest(check)));
    if (check->rank == 0) {
        report_stage(check->stage, true, "all_reduce of float32: size, time and bus bandwidth");
        char *rest = NULL;
        for (char *row = strtok_r(rows.string, "\n", &rest); row;
             row = strtok_r(NULL, "\n", &rest)) {
            report_detail("%s", row);
        }
    }
    return true;
}

/* ---- Kill ---- */

static void report_kill(const struct check *check, int victim) {
    const struct location *location = &check->locations[victim];
    report_stage(check->stage, true, "rank %d was killed %s", victim,
                 location->is_under_mps       ? "while idle, as is safe under MPS"
                 : location->may_be_under_mps ? "while idle, since MPS may be on"
                                              : "during an all_reduce");
    report_detail(
        "the others named it within %.0f ms, %s", (double)check_slowest(check) / MILLISECOND,
        check_is_on_gpus(check) ? "aborted, and found 0xFF in their outputs" : "and aborted");
}

/* The others enqueue first: a call that comes after the news of a death would be refused. */
bool stage_kill(struct check *check) {
    const size_t bytes = min_size(LARGE_BYTES, check->max_bytes / 2);
    struct test test = reduction(KIND_ALL_REDUCE, RONDO_FLOAT32, OP_SUM, bytes);
    test.peer = check->rank_count - 1;
    const bool is_victim = check->rank == test.peer;
    test.kind = is_victim ? TEST_NOTHING : TEST_OUTRUN_VICTIM;
    if (!check_run(check, &test)) {
        return false;
    }
    child_read_messages(&check->child, check->messages);
    test.kind = is_victim ? TEST_DIE : TEST_SURVIVE;
    if (!check_run(check, &test)) {
        return false;
    }
    char expected_errors[MESSAGES_BYTES] = "";
    child_read_messages(&check->child, expected_errors);
    if (check->rank == 0) {
        report_kill(check, test.peer);
    }
    return true;
}
