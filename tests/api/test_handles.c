/* Handles that are used after an abort, or that are not Rondo's. */
#include "support/expect.h"
#include "support/process.h"

#include <stdatomic.h>
#include <sys/mman.h>

enum {
    MANY = 24
};

static rondo_comm *make_alone(void) {
    rondo_comm *comm;
    CHECK_OK(rondo_comm_create(&comm, NULL, 0, 1, RONDO_DEVICE_HOST, NULL));
    return comm;
}

static void check_calls_fail(rondo_comm *comm, rondo_status status, const char *part) {
    int32_t value = 1;
    const size_t one = 1;
    int answer;
    double seconds;
    rondo_comm *child;
    rondo_keyed *keyed;
    const rondo_type type = RONDO_INT32;
    CHECK_FAILS(rondo_all_reduce(comm, &value, &value, 1, type, RONDO_SUM, NULL), status, part);
    CHECK_FAILS(rondo_send(comm, &value, 1, type, 0, NULL), status, part);
    CHECK_FAILS(rondo_all_gather_v(comm, &value, &value, &one, NULL, type, NULL), status, part);
    CHECK_FAILS(rondo_all_to_all_v(comm, &value, &one, NULL, &answer, &one, NULL, type, NULL),
                status, part);
    CHECK_FAILS(rondo_comm_error(comm), status, part);
    CHECK_FAILS(rondo_comm_rank(comm, &answer), status, part);
    CHECK_FAILS(rondo_comm_size(comm, &answer), status, part);
    CHECK_FAILS(rondo_comm_device(comm, &answer), status, part);
    CHECK_FAILS(rondo_comm_lost_ranks(comm, &value, &answer), status, part);
    CHECK_FAILS(rondo_comm_set_timeout(comm, 1), status, part);
    CHECK_FAILS(rondo_comm_timeout(comm, &seconds), status, part);
    CHECK_FAILS(rondo_op_create_premul_sum(comm, &answer, &value, type, 0), status, part);
    CHECK_FAILS(rondo_op_destroy(comm, 1 << 16), status, part);
    CHECK_FAILS(rondo_comm_split(comm, 0, 0, &child, NULL), status, part);
    CHECK_FAILS(rondo_comm_shrink(comm, &value, 1, 0, &child, NULL), status, part);
    CHECK_FAILS(rondo_comm_grow(comm, NULL, 2, &child, NULL), status, part);
    CHECK_FAILS(rondo_comm_keyed(comm, &keyed), status, part);
    CHECK_FAILS(rondo_comm_finalize(comm), status, part);

    CHECK_OK(rondo_group_start());
    CHECK_FAILS(rondo_barrier(comm, NULL), status, part);
    CHECK_FAILS(rondo_group_end(), status, part);
}

static void check_keyed_calls_fail(rondo_keyed *keyed, rondo_status status, const char *part) {
    const rondo_key key = RONDO_KEY_INIT("key");
    rondo_request *request;
    CHECK_FAILS(rondo_keyed_barrier(keyed, &key, NULL, &request), status, part);
    CHECK_FAILS(rondo_keyed_error(keyed), status, part);
    CHECK_FAILS(rondo_keyed_abort(keyed, NULL), status, part);
    CHECK_FAILS(rondo_keyed_reset(keyed), status, part);
}

static void an_old_handle_never_reaches_a_new_communicator(void) {
    rondo_comm *old[MANY];
    rondo_keyed *old_keyed[MANY];
    for (int i = 0; i < MANY; i++) {
        old[i] = make_alone();
        CHECK_OK(rondo_comm_keyed(old[i], &old_keyed[i]));
    }
    for (int i = 0; i < MANY; i++) {
        CHECK_OK(i % 3 == 0 ? rondo_comm_destroy(old[i]) : rondo_comm_abort(old[i]));
    }
    rondo_comm *fresh[MANY];
    rondo_keyed *fresh_keyed[MANY];
    for (int i = 0; i < MANY; i++) {
        fresh[i] = make_alone();
        CHECK_OK(rondo_comm_keyed(fresh[i], &fresh_keyed[i]));
    }
    for (int i = 0; i < MANY; i++) {
        check_calls_fail(old[i], RONDO_ERROR_ABORTED, "aborted");
        check_keyed_calls_fail(old_keyed[i], RONDO_ERROR_ABORTED, "aborted");
        CHECK_OK(rondo_comm_check(old[i]));
        CHECK_OK(rondo_comm_revoke(old[i]));
        CHECK_OK(rondo_comm_abort(old[i]));
        CHECK_OK(rondo_comm_destroy(old[i]));
    }
    for (int i = 0; i < MANY; i++) {
        check_usable(fresh[i]);
        CHECK_OK(rondo_keyed_error(fresh_keyed[i]));
        CHECK_OK(rondo_comm_destroy(fresh[i]));
    }
}

static void a_closed_replica_is_refused(void) {
    rondo_keyed *keyed;
    CHECK_OK(rondo_replica_open(&keyed, "group", 0, 1, NULL));
    CHECK_OK(rondo_replica_close(keyed));
    check_keyed_calls_fail(keyed, RONDO_ERROR_ABORTED, "closed");
    CHECK_FAILS(rondo_replica_close(keyed), RONDO_ERROR_ABORTED, "closed");
}

static void a_foreign_handle_is_refused_unread(void) {
    void *unreadable = mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(unreadable != MAP_FAILED);
    const rondo_status bad = RONDO_ERROR_ARGUMENT;
    const char *part = "not a handle of Rondo's";
    check_calls_fail(unreadable, bad, part);
    CHECK_FAILS(rondo_comm_check(unreadable), bad, part);
    CHECK_FAILS(rondo_trace_stream_range_begin(unreadable, "range", NULL), bad, part);
    CHECK_FAILS(rondo_trace_stream_range_end(unreadable, NULL), bad, part);
    CHECK_FAILS(rondo_comm_revoke(unreadable), bad, part);
    CHECK_FAILS(rondo_comm_abort(unreadable), bad, part);
    CHECK_FAILS(rondo_comm_destroy(unreadable), bad, part);
    check_keyed_calls_fail(unreadable, bad, part);
    CHECK_FAILS(rondo_replica_close(unreadable), bad, part);

    rondo_comm *comm = make_alone();
    check_keyed_calls_fail((rondo_keyed *)comm, bad, part);
    CHECK_OK(rondo_comm_destroy(comm));
}

struct caller {
    pthread_t thread;
    rondo_comm *comm;
    rondo_keyed *keyed; /* NULL for ordinary calls */
    atomic_bool has_called;
    atomic_bool is_aborted;
};

static rondo_status call_once(const struct caller *caller) {
    int32_t value = 1;
    if (!caller->keyed) {
        return rondo_all_reduce(caller->comm, &value, &value, 1, RONDO_INT32, RONDO_SUM, NULL);
    }
    const rondo_key key = RONDO_KEY_INIT("key");
    rondo_request *request;
    rondo_status status = rondo_keyed_barrier(caller->keyed, &key, NULL, &request);
    if (status == RONDO_OK) {
        status = rondo_request_wait(request, RONDO_NO_TIMEOUT, 0);
        rondo_request_free(request);
    }
    return status;
}

static void *call_until_aborted(void *argument) {
    struct caller *caller = argument;
    for (;;) {
        const bool is_late = atomic_load(&caller->is_aborted);
        const rondo_status status = call_once(caller);
        atomic_store(&caller->has_called, true);
        if (is_late) {
            CHECK_EQUAL(status, RONDO_ERROR_ABORTED);
            return NULL;
        }
        CHECK(status == RONDO_OK || status == RONDO_ERROR_ABORTED);
        sleep_milliseconds(1);
    }
}

/* As a watchdog does, which aborts all of a framework's communicators and makes new ones. */
static void many_aborts_race_with_calls(void) {
    for (int round = 0; round < 3; round++) {
        struct caller callers[MANY] = {0};
        for (int i = 0; i < MANY; i++) {
            callers[i].comm = make_alone();
            if (i % 2 == 1) {
                CHECK_OK(rondo_comm_keyed(callers[i].comm, &callers[i].keyed));
            }
            CHECK(pthread_create(&callers[i].thread, NULL, call_until_aborted, &callers[i]) == 0);
        }
        rondo_comm *fresh[MANY];
        for (int i = 0; i < MANY; i++) {
            CHECK_EVENTUALLY(atomic_load(&callers[i].has_called));
            CHECK_OK(rondo_comm_abort(callers[i].comm));
            fresh[i] = make_alone();
        }
        for (int i = 0; i < MANY; i++) {
            atomic_store(&callers[i].is_aborted, true);
            pthread_join(callers[i].thread, NULL);
            CHECK_OK(rondo_comm_destroy(fresh[i]));
        }
    }
}

static void *make_and_abort(void *unused) {
    rondo_comm *comm = make_alone();
    rondo_keyed *keyed;
    CHECK_OK(rondo_comm_keyed(comm, &keyed));
    CHECK_OK(rondo_comm_abort(comm));
    return unused;
}

static size_t heap_after_aborts(int count) {
    for (int i = 0; i < count; i++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, make_and_abort, NULL) == 0);
        pthread_join(thread, NULL);
    }
    return heap_bytes();
}

static void aborts_and_threads_leave_no_memory_behind(void) {
    const size_t before = heap_after_aborts(50);
    const size_t after = heap_after_aborts(500);
    CHECK_THAT(after < before + 8192, "the heap grew from %zu to %zu bytes", before, after);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(an_old_handle_never_reaches_a_new_communicator),
        CASE(a_closed_replica_is_refused),
        CASE(a_foreign_handle_is_refused_unread),
        CASE(many_aborts_race_with_calls),
        CASE(aborts_and_threads_leave_no_memory_behind),
    };
    return RUN_CASES(cases, argc, argv);
}
