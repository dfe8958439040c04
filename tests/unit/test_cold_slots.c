/* The choice between streaming and plain stores, on made-up times. */
#include "exec/host/cold_slots.h"
#include "support/harness.h"

enum {
    COPIES = 10 * COPIES_PER_TRIAL,
    TRIALS = COPIES / COPIES_PER_TRIAL
};

static struct cold_slots slots;

/* Gives how many of the copies were streamed. */
static int copy(int count, int64_t plain_nanoseconds, int64_t streamed_nanoseconds) {
    int streamed = 0;
    for (int i = 0; i < count; i++) {
        const bool streams = cold_slots_should_stream(&slots);
        cold_slots_note(&slots, streams, 64 * KIB,
                        streams ? streamed_nanoseconds : plain_nanoseconds);
        streamed += streams;
    }
    return streamed;
}

static int once_settled(int64_t plain_nanoseconds, int64_t streamed_nanoseconds) {
    copy(2 * COPIES_PER_TRIAL, plain_nanoseconds, streamed_nanoseconds);
    return copy(COPIES, plain_nanoseconds, streamed_nanoseconds);
}

static void it_follows_the_faster_way_and_keeps_trying_the_other(void) {
    CHECK_EQUAL(once_settled(1000, 3000), TRIALS);
    CHECK_EQUAL(once_settled(9000, 3000), COPIES - TRIALS);
    CHECK_EQUAL(once_settled(1000, 3000), TRIALS);
    CHECK_EQUAL(once_settled(1000, 500), COPIES - TRIALS);
}

static void a_narrow_win_is_not_enough_to_stream(void) {
    CHECK_EQUAL(once_settled(1200, 1000), TRIALS);
    CHECK_EQUAL(once_settled(1300, 1000), COPIES - TRIALS);
}

static void one_interrupted_copy_changes_nothing(void) {
    once_settled(1000, 2000);
    copy(1, 5000000, 5000000);
    CHECK_EQUAL(copy(COPIES, 1000, 2000), TRIALS);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(it_follows_the_faster_way_and_keeps_trying_the_other),
        CASE(a_narrow_win_is_not_enough_to_stream),
        CASE(one_interrupted_copy_changes_nothing),
    };
    return RUN_CASES(cases, argc, argv);
}
