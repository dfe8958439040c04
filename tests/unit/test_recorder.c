/* The recorder, while other threads read it, stop it and start it again. */
#include "support/ranks.h"
#include "trace/recorder.h"
#include "util/system.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    WRITERS = 2
};

static char folder[] = "/tmp/rondo-recorder-XXXXXX";
static atomic_bool is_over;

static void start_tracing(void) {
    setenv("RONDO_TRACE_MEMORY", "0", 1); /* the smallest ring */
    CHECK(mkdtemp(folder));
    CHECK_OK(rondo_trace_start(folder));
}

/* Returns how many files there were. */
static size_t stop_tracing(void) {
    CHECK_OK(rondo_trace_stop());
    char pattern[sizeof folder + 8];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/*.json", folder);
    CHECK_EQUAL(glob(pattern, 0, NULL, &found), 0);
    const size_t count = found.gl_pathc;
    for (size_t i = 0; i < count; i++) {
        unlink(found.gl_pathv[i]);
    }
    globfree(&found);
    CHECK_EQUAL(rmdir(folder), 0);
    return count;
}

/* Every field follows from `count`, so a mixture of two events shows. */
static void *write_events(void *unused) {
    for (uint64_t count = 1; !atomic_load(&is_over); count++) {
        char text[128];
        snprintf(text, sizeof text, "%0100llu", (unsigned long long)count);
        const struct event event = {.type = EVENT_RANGE,
                                    .start = (int64_t)count,
                                    .end = (int64_t)count + 1,
                                    .sequence = (uint32_t)count,
                                    .count = count};
        trace_add(&event, text);
        CHECK_OK(rondo_trace_step_begin(count));
    }
    return unused;
}

static void with_writers(void (*body)(void)) {
    pthread_t threads[WRITERS];
    for (int i = 0; i < WRITERS; i++) {
        CHECK_OK(thread_start(&threads[i], "writer", write_events, NULL));
    }
    body();
    atomic_store(&is_over, true);
    for (int i = 0; i < WRITERS; i++) {
        pthread_join(threads[i], NULL);
    }
}

/* The oldest positions are those that writers are about to overwrite. */
static void read_the_oldest(void) {
    for (uint64_t attempt = 0, whole = 0; whole < 20000; attempt++) {
        const uint64_t position = recorder.ring->head - recorder.capacity + 1 + attempt % 16;
        struct event event;
        char text[RING_TEXT_BYTES + 1];
        const bool is_found = trace_find(position, &event, text);
        if (is_found && event.type == EVENT_RANGE) {
            CHECK(event.start == (int64_t)event.count && event.end == event.start + 1);
            CHECK(event.sequence == (uint32_t)event.count && strlen(text) == 100);
            CHECK_EQUAL(strtoull(text, NULL, 10), event.count);
        }
        whole += is_found;
    }
}

static void a_reader_never_sees_half_an_event(void) {
    start_tracing();
    with_writers(read_the_oldest);
    stop_tracing();
}

static void restart_often(void) {
    for (int i = 0; i < 20; i++) {
        CHECK_OK(rondo_trace_stop());
        CHECK_OK(rondo_trace_start(folder));
    }
}

static void tracing_can_stop_and_start_under_writers(void) {
    start_tracing();
    with_writers(restart_often);
    CHECK_EQUAL(stop_tracing(), 21);
}

static void call_while_traced(struct rank *rank) {
    int value = 1;
    for (int i = 0; i < 300; i++) {
        rondo_request *request;
        CHECK_OK(rondo_trace_stream_range_begin(rank->comm, "range", NULL));
        CHECK_OK(rondo_group_start());
        CHECK_OK(rondo_all_reduce(rank->comm, &value, &value, 1, RONDO_INT32, RONDO_MAX, NULL));
        CHECK_OK(rondo_group_end_async(&request));
        CHECK_OK(rondo_barrier(rank->comm, NULL));
        CHECK_OK(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0));
        CHECK_OK(rondo_request_free(request));
        CHECK_OK(rondo_trace_stream_range_end(rank->comm, NULL));
    }
}

static void ranks_that_are_threads_share_a_ring(void) {
    CHECK(mkdtemp(folder));
    setenv("RONDO_TRACE", folder, 1);
    setenv("RONDO_TRACE_MEMORY", "0", 1);
    run_job(&(struct job){.size = 2, .threads_per_process = 2, .body = call_while_traced});
    CHECK_EQUAL(stop_tracing(), 2);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_reader_never_sees_half_an_event),
        CASE(tracing_can_stop_and_start_under_writers),
        CASE(ranks_that_are_threads_share_a_ring),
    };
    return RUN_CASES(cases, argc, argv);
}
