/*
 * The stage that tries each pair. In round k, each rank meets the one whose number differs from its
 * own in the bits of k. So neighbours come first, and a hang or a fault stays within its pair.
 */
#include "rondo/arguments.h"
#include "rondo/check/report.h"
#include "rondo/check/stages.h"

enum {
    FIRST_BYTES = 200, /* small messages have a protocol of their own */
    MOST_RANKS_IN_MATRIX = 8,
    BUDGET_PERCENT = 20 /* of the time limit, after which no further round begins */
};

static const struct {
    const char *label;
    const char *name;
} paths[PATH_COUNT] = {
    [PATH_SAME_GPU] = {"GPU", "within one GPU"},
    [PATH_NVLINK] = {"NV", "over NVLink"},
    [PATH_PCIE] = {"PCI", "over PCIe"},
    [PATH_PINNED] = {"HOST", "through pinned host memory"},
    [PATH_STAGED] = {"CPU", "staged by the CPU"},
    [PATH_SHARED_MEMORY] = {"SHM", "through shared memory"},
    [PATH_TCP] = {"TCP", "over TCP"},
    [PATH_PLUGIN] = {"NET", "through the network plugin"},
};

/* What the report needs of a pair. */
struct measurement {
    int low;
    int high;
    enum path path;
    enum host_cause cause;
    size_t bytes;
    double speed; /* in GB/s each way */
};

/* Every rank follows every pair of a round, so that all know when it is over. */
struct pair {
    struct measurement measurement;
    struct test test;
    bool is_done;
};

struct measurements {
    struct measurement *list;
    size_t count;
    size_t capacity;
};

/* ---- Measuring ---- */

static int list_round(const struct check *check, int round, struct pair *pairs) {
    const struct test test = {.kind = TEST_EXCHANGE,
                              .type = RONDO_UINT64,
                              .op = OP_COPY,
                              .bytes = FIRST_BYTES,
                              .timed_calls = 1};
    int count = 0;
    for (int low = 0; low < check->rank_count; low++) {
        const int high = low ^ round;
        if (low < high && high < check->rank_count) {
            pairs[count++] = (struct pair){.measurement = {.low = low, .high = high}, .test = test};
        }
    }
    return count;
}

static struct test own_test(const struct check *check, const struct pair *pairs, int count) {
    for (int i = 0; i < count; i++) {
        const struct measurement *pair = &pairs[i].measurement;
        if (!pairs[i].is_done && (pair->low == check->rank || pair->high == check->rank)) {
            struct test test = pairs[i].test;
            test.peer = pair->low == check->rank ? pair->high : pair->low;
            return test;
        }
    }
    return (struct test){.kind = TEST_NOTHING};
}

static void take_result(const struct check *check, struct pair *pair, bool has_time_left) {
    struct measurement *measurement = &pair->measurement;
    const struct result *low = &check->results[measurement->low];
    const int64_t time = max_time(low->time, check->results[measurement->high].time);
    measurement->path = low->path;
    measurement->cause = low->cause;
    measurement->bytes = pair->test.bytes;
    measurement->speed = gigabytes_per_second(pair->test.bytes, time);
    const bool may_stop = !has_time_left && pair->test.bytes >= FIRST_TIMED_BYTES;
    pair->is_done = may_stop || !next_timed_size(check, &pair->test, time);
}

static bool run_round(struct check *check, struct pair *pairs, int count, int64_t ends) {
    for (bool is_done = false; !is_done;) {
        const struct test test = own_test(check, pairs, count);
        if (!check_run(check, &test)) {
            return false;
        }
        is_done = true;
        for (int i = 0; i < count; i++) {
            if (!pairs[i].is_done) {
                take_result(check, &pairs[i], check->elapsed < ends);
                is_done &= pairs[i].is_done;
            }
        }
    }
    return true;
}

static void keep(struct measurements *all, const struct pair *pairs, int count) {
    if (!MAKE_ROOM(all->list, all->capacity, all->count + (size_t)count)) {
        die(EXIT_FAILURE, "out of memory");
    }
    for (int i = 0; i < count; i++) {
        all->list[all->count++] = pairs[i].measurement;
    }
}

static bool measure(struct check *check, struct measurements *all) {
    int rounds = 2;
    while (rounds < check->rank_count) {
        rounds *= 2;
    }
    const int64_t ends = min_time(check->elapsed + check_percent(check, BUDGET_PERCENT),
                                  check->stage_ends - check_percent(check, SHARING_PERCENT));
    struct pair *pairs = allocate_or_die((size_t)check->rank_count / 2, sizeof *pairs);
    bool has_passed = true;
    for (int round = 1; round < rounds && has_passed && check->elapsed < ends; round++) {
        const int count = list_round(check, round, pairs);
        const int64_t share = (ends - check->elapsed) / (rounds - round);
        has_passed = run_round(check, pairs, count, check->elapsed + share);
        if (check->rank == 0) {
            keep(all, pairs, count);
        }
    }
    free(pairs);
    return has_passed;
}

/* ---- Reporting ---- */

static void add_cell(const struct measurements *all, int row, int column, struct text *line) {
    for (size_t i = 0; i < all->count; i++) {
        const struct measurement *pair = &all->list[i];
        if (pair->low == column && pair->high == row) {
            text_add(line, " %4s %5s", paths[pair->path].label, speed_text(pair->speed).string);
            return;
        }
    }
    text_add(line, " %10s", "-");
}

static void report_matrix(const struct measurements *all, int rank_count) {
    struct text heading = {0};
    for (int column = 0; column < rank_count - 1; column++) {
        text_add(&heading, " %10d", column);
    }
    report_detail("rank%s", heading.string);
    for (int row = 1; row < rank_count; row++) {
        struct text line = {0};
        for (int column = 0; column < row; column++) {
            add_cell(all, row, column, &line);
        }
        report_detail("%4d%s", row, line.string);
    }
}

static int compare_paths_and_speeds(const void *left, const void *right) {
    const struct measurement *one = left;
    const struct measurement *other = right;
    if (one->path != other->path) {
        return one->path < other->path ? -1 : 1;
    }
    return (one->speed > other->speed) - (one->speed < other->speed);
}

static void report_causes(const struct measurement *pairs, size_t count) {
    size_t counts[HOST_CAUSE_COUNT] = {0};
    for (size_t i = 0; i < count; i++) {
        counts[pairs[i].cause]++;
    }
    for (int cause = HOST_CAUSE_NONE + 1; cause < HOST_CAUSE_COUNT; cause++) {
        if (counts[cause] > 0) {
            report_detail("  for %zu pair%s, because %s", counts[cause],
                          counts[cause] == 1 ? "" : "s", host_cause_text(cause));
        }
    }
}

/* They share a path, and the slowest is first. */
static void report_path(const struct measurement *pairs, size_t count) {
    const struct measurement *middle = &pairs[count / 2];
    report_detail("%s: %zu pair%s %s, %s%s GB/s at %s", paths[pairs->path].label, count,
                  count == 1 ? "" : "s", paths[pairs->path].name, count == 1 ? "" : "median ",
                  speed_text(middle->speed).string, size_text(middle->bytes).string);
    report_causes(pairs, count);
    if (count > 1) {
        report_detail("  the slowest is ranks %d and %d, with %s GB/s at %s", pairs->low,
                      pairs->high, speed_text(pairs->speed).string, size_text(pairs->bytes).string);
    }
}

static void report_pairs(struct check *check, struct measurements *all) {
    const size_t total = (size_t)check->rank_count * (size_t)(check->rank_count - 1) / 2;
    report_stage(check->stage, true, "%zu of %zu, checked both ways; the path, and GB/s each way",
                 all->count, total);
    if (all->count < total) {
        check_warn(check, "there was no time for %zu pairs; --time-limit gives more",
                   total - all->count);
    }
    if (check->rank_count > 2 && check->rank_count <= MOST_RANKS_IN_MATRIX) {
        report_matrix(all, check->rank_count);
    }
    if (all->count > 1) {
        qsort(all->list, all->count, sizeof *all->list, compare_paths_and_speeds);
    }
    for (size_t first = 0, end = 0; first < all->count; first = end) {
        while (end < all->count && all->list[end].path == all->list[first].path) {
            end++;
        }
        report_path(&all->list[first], end - first);
    }
}

bool stage_pairs(struct check *check) {
    struct measurements all = {0};
    const bool has_passed = measure(check, &all);
    if (has_passed && check->rank == 0) {
        report_pairs(check, &all);
    }
    free(all.list);
    return has_passed;
}
