/* Profiler plugins on device communicators. */
#include "support/capture.h"
#include "support/gpu.h"
#include "support/profiler.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    REPLAYS = 3
};

static char folder[] = "/tmp/rondo-trace-XXXXXX";

static void on_one_host(void) {
    check_profile(5, MEMORY_DEVICE, false);
}

static void across_hosts(void) {
    check_profile(NEWEST_PROFILER, MEMORY_DEVICE, true);
}

static void sum(const struct rank *rank, size_t count) {
    char *data = rank->workspace.base;
    CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, RONDO_INT32, RONDO_SUM, rank->stream));
}

static int count_in_trace(const struct rank *rank, const char *text) {
    char pattern[PATH_MAX];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/rank%d-*.json", folder, rank->rank);
    CHECK(glob(pattern, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    const int count = occurrences(text_of_file(found.gl_pathv[0]), text);
    CHECK(unlink(found.gl_pathv[0]) == 0);
    globfree(&found);
    return count;
}

static void replay(struct rank *rank) {
    CHECK_OK(rondo_trace_start(folder));
    sum(rank, 1);
    gpu_capture_begin(rank->stream);
    sum(rank, 2);
    void *graph = gpu_capture_end(rank->stream);
    for (int i = 0; i < REPLAYS; i++) {
        GPU(cuGraphLaunch, graph, rank->stream);
    }
    rank_synchronize(rank);
    GPU(cuGraphExecDestroy, graph);
    const struct seen *seen = finish_profile(rank);
    CHECK_OK(rondo_trace_stop());

    CHECK_EQUAL(count_in_trace(rank, "\"gpu_operation\""), 1 + REPLAYS);
    CHECK_EQUAL(count_seen(seen, SEEN_COLL), 1 + REPLAYS);
    uint64_t previous_end = 0;
    for (size_t i = 0; i <= REPLAYS; i++) {
        const struct seen_event *each = find_seen(seen, SEEN_COLL, "AllReduce", i);
        const struct seen_event *kernel = find_child(seen, each, SEEN_KERNEL, 0);
        CHECK_EQUAL(each->count, i == 0 ? 1 : 2);
        CHECK_EQUAL(each->number, i == 0 ? 0 : (UINT64_C(1) << 32) + i + 1);
        CHECK_EQUAL(each->parent->parent->is_captured, i > 0);
        CHECK(kernel && kernel->gpu_start >= previous_end && kernel->gpu_end > kernel->gpu_start);
        CHECK(find_child(seen, each, SEEN_PROXY_OP, 1));
        previous_end = kernel->gpu_end;
    }
}

static void each_replay_reaches_the_plugin_and_the_trace(void) {
    use_strict_profiler(7);
    CHECK(mkdtemp(folder));
    run_job(&(struct job){.size = 2, .memory = MEMORY_DEVICE, .hosts = "01", .body = replay});
    CHECK(rmdir(folder) == 0);
}

/* The harness ends the case if the wait does not end. */
static void await_kernel_event(struct rank *rank) {
    sum(rank, 1);
    while (__atomic_load_n(&strict_profile()->ended_kernels, __ATOMIC_ACQUIRE) == 0) {
        sleep_milliseconds(1);
    }
}

static void kernels_are_reported_without_a_further_call(void) {
    use_strict_profiler(4);
    run_job(&(struct job){.size = 2, .memory = MEMORY_DEVICE, .body = await_kernel_event});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(on_one_host),
        CASE(across_hosts),
        CASE(each_replay_reaches_the_plugin_and_the_trace),
        CASE(kernels_are_reported_without_a_further_call),
    };
    return RUN_CASES(cases, argc, argv);
}
