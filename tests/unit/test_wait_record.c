/* A posted wait record, read by one process while another writes it. */
#include "peers/wait_record.h"
#include "support/expect.h"

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static void post_numbered(struct posted_wait *posted, int64_t number) {
    struct wait_record record = {.since = number};
    memset(&record.blockers, (unsigned char)number, sizeof record.blockers);
    wait_record_post(posted, &record);
}

static _Noreturn void post_for_ever(struct posted_wait *posted) {
    for (int64_t number = 2;; number++) {
        post_numbered(posted, number);
    }
}

static bool is_whole(const struct wait_record *record) {
    struct rank_set expected;
    memset(&expected, (unsigned char)record->since, sizeof expected);
    return memcmp(&record->blockers, &expected, sizeof expected) == 0;
}

static void a_writer_that_stops_halfway_leaves_its_last_wait_record(void) {
    struct posted_wait *posted =
        mmap(NULL, sizeof *posted, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(posted != MAP_FAILED);
    post_numbered(posted, 1);
    const pid_t writer = fork();
    CHECK(writer >= 0);
    if (writer == 0) {
        post_for_ever(posted);
    }
    for (int stop = 0; stop < 100; stop++) {
        struct wait_record record;
        sleep_milliseconds(1);
        CHECK(!wait_record_read(posted, &record) || is_whole(&record));
        kill(writer, SIGSTOP);
        CHECK(waitpid(writer, NULL, WUNTRACED) == writer);
        CHECK(wait_record_read(posted, &record) && is_whole(&record));
        kill(writer, SIGCONT);
    }
    kill(writer, SIGKILL);
    waitpid(writer, NULL, 0);
}

static void a_withdrawn_wait_record_is_gone_until_the_next(void) {
    static struct posted_wait posted;
    struct wait_record record;
    for (int64_t number = 1; number <= 3; number++) {
        CHECK(!wait_record_read(&posted, &record));
        post_numbered(&posted, number);
        CHECK(wait_record_read(&posted, &record));
        CHECK_EQUAL(record.since, number);
        CHECK_EQUAL(wait_record_since(&posted), number);
        wait_record_withdraw(&posted);
        CHECK_EQUAL(wait_record_since(&posted), 0);
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_writer_that_stops_halfway_leaves_its_last_wait_record),
        CASE(a_withdrawn_wait_record_is_gone_until_the_next),
    };
    return RUN_CASES(cases, argc, argv);
}
