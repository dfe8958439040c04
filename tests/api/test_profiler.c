/* Profiler plugins on host communicators. */
#include "support/capture.h"
#include "support/plugins.h"
#include "support/profiler.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void every_version_across_hosts(void) {
    for (int version = 1; version <= NEWEST_PROFILER; version++) {
        check_profile(version, MEMORY_MALLOC, true);
    }
}

static void on_one_host(void) {
    check_profile(NEWEST_PROFILER, MEMORY_MALLOC, false);
}

static void sum_ranks(const struct rank *rank) {
    int32_t value = rank->rank + 1;
    CHECK_OK(rondo_all_reduce(rank->comm, &value, &value, 1, RONDO_INT32, RONDO_SUM, NULL));
    CHECK_EQUAL(value, rank->size * (rank->size + 1) / 2);
}

static void change_the_mask(struct rank *rank) {
    struct seen *seen = strict_profile();
    sum_ranks(rank);
    CHECK_EQUAL(seen->count, 0);
    *seen->mask = SEEN_P2P;
    sum_ranks(rank);
    CHECK_EQUAL(count_seen(seen, SEEN_COLL) + count_seen(seen, SEEN_COLL_API), 0);
    *seen->mask = SEEN_COLL;
    sum_ranks(rank);
    CHECK_EQUAL(find_seen(seen, SEEN_COLL, NULL, 0)->number, 2);
    CHECK_EQUAL(count_seen(seen, SEEN_KERNEL), 0);
    *seen->mask = SEEN_KERNEL;
    sum_ranks(rank);
    CHECK_EQUAL(find_seen(finish_profile(rank), SEEN_KERNEL, NULL, 0)->parent->number, 3);
    CHECK_EQUAL(count_seen(seen, SEEN_PROXY_OP), 0);
}

static void the_mask_is_obeyed_as_it_changes(void) {
    use_strict_profiler(5);
    setenv("STRICT_PROFILER_MASK", "0", 1);
    run_job(&(struct job){.size = 2, .hosts = "01", .body = change_the_mask});
}

static void transfer_with_tags(struct rank *rank) {
    static char data[1 << 20];
    const int peer = 1 - rank->rank;
    rondo_request *request;
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_recv_tagged(rank->comm, data, 1, RONDO_INT8, peer, 9, NULL));
    CHECK_OK(rondo_group_end_async(&request));
    for (size_t count = 1; count <= sizeof data; count *= sizeof data) {
        CHECK_OK(rank->rank == 0
                     ? rondo_send_tagged(rank->comm, data, count, RONDO_INT8, peer, 7)
                     : rondo_recv_tagged(rank->comm, data, count, RONDO_INT8, peer, 7, NULL));
    }
    CHECK_OK(rondo_request_cancel(request));
    CHECK_EQUAL(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0), RONDO_ERROR_CANCELED);
    CHECK_OK(rondo_request_free(request));
    rank_barrier(rank);
    const struct seen *seen = finish_profile(rank);
    CHECK_EQUAL(count_seen(seen, SEEN_P2P), 3);
    for (size_t i = 0; i < 3; i++) {
        CHECK_EQUAL(find_seen(seen, SEEN_KERNEL, NULL, i)->gpu_end != 0, i > 0);
    }
}

static void tagged_transfers_and_a_canceled_one(void) {
    use_strict_profiler(NEWEST_PROFILER);
    run_job(&(struct job){.size = 2, .body = transfer_with_tags});
}

static void disagree(struct rank *rank) {
    int32_t values[2] = {0};
    CHECK(rondo_all_reduce(rank->comm, values, values, (size_t)rank->rank + 1, RONDO_INT32,
                           RONDO_SUM, NULL) != RONDO_OK);
    rank_barrier(rank);
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    const struct seen *seen = strict_profile();
    CHECK_EQUAL(seen->finalized, 1);
    for (size_t i = 0; i < seen->count; i++) {
        CHECK_EQUAL(seen->events[i].gpu_end, 0);
    }
}

static void a_failed_operation_has_no_end(void) {
    use_strict_profiler(NEWEST_PROFILER);
    run_job(&(struct job){.size = 2, .body = disagree});
}

static void sum_twice(struct rank *rank) {
    sum_ranks(rank);
    sum_ranks(rank);
}

static void sum_on_two_comms(struct rank *rank) {
    for (int i = 0; i < 2; i++) {
        rondo_unique_id id;
        CHECK_OK(rondo_unique_id_create(&id));
        CHECK_OK(rondo_comm_create(&rank->comm, &id, 0, 1, rank->device, NULL));
        sum_twice(rank);
        CHECK_OK(rondo_comm_destroy(rank->comm));
        rank->comm = NULL;
    }
}

static void check_warning(const char *warning) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    run_job(&(struct job){.size = 1, .without_comm = true, .body = sum_on_two_comms});
    const char *text = capture_end(capture);
    CHECK_THAT(occurrences(text, "\n") == (warning != NULL), "it wrote: %s", text);
    CHECK_CONTAINS(text, warning ? warning : "");
}

static void a_plugin_that_fails_gives_one_warning(void) {
    static const char *const functions[] = {"init", "startEvent", "recordEventState", "stopEvent",
                                            "finalize"};
    use_strict_profiler(5);
    for (size_t i = 0; i < LENGTH(functions); i++) {
        setenv("STRICT_PROFILER_FAILS", functions[i], 1);
        check_warning(functions[i]);
    }
}

static void one_that_cannot_be_loaded_gives_one_warning(void) {
    setenv("NCCL_PROFILER_PLUGIN", "absent", 1);
    check_warning("libnccl-profiler-absent.so");
    setenv("NCCL_PROFILER_PLUGIN", in_build_folder(STRICT_PLUGIN), 1);
    check_warning("it has none of ncclProfiler_v1 to v8");
    setenv("NCCL_PROFILER_PLUGIN", "None", 1);
    check_warning(NULL);
    unsetenv("NCCL_PROFILER_PLUGIN");
    check_warning(NULL);
}

static void sum_and_look(struct rank *rank) {
    sum_ranks(rank);
    use_strict_profiler(6);
    CHECK_EQUAL(count_seen(finish_profile(rank), SEEN_COLL), 1);
}

/* The loader knows a library by its name once it has it, as if it were on the search path. */
static void it_is_found_by_its_short_name_or_in_the_program(void) {
    CHECK(
        dlopen(in_build_folder("tests/mocks/libnccl-profiler-strict6.so"), RTLD_NOW | RTLD_GLOBAL));
    setenv("NCCL_PROFILER_PLUGIN", "strict6", 1);
    run_job(&(struct job){.size = 1, .body = sum_and_look});
    setenv("NCCL_PROFILER_PLUGIN", "STATIC_PLUGIN", 1);
    run_job(&(struct job){.size = 1, .body = sum_and_look});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(every_version_across_hosts),
        CASE(on_one_host),
        CASE(the_mask_is_obeyed_as_it_changes),
        CASE(tagged_transfers_and_a_canceled_one),
        CASE(a_failed_operation_has_no_end),
        CASE(a_plugin_that_fails_gives_one_warning),
        CASE(one_that_cannot_be_loaded_gives_one_warning),
        CASE(it_is_found_by_its_short_name_or_in_the_program),
    };
    return RUN_CASES(cases, argc, argv);
}
