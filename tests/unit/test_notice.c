/* A notice board, read by one process while another writes it. */
#include "peers/wait_record.h"
#include "support/expect.h"

#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static void post_numbered(struct notice_board *board, int64_t number) {
    struct notice notice = {.since = number};
    memset(&notice.blockers, (unsigned char)number, sizeof notice.blockers);
    notice_post(board, &notice);
}

static _Noreturn void post_for_ever(struct notice_board *board) {
    for (int64_t number = 2;; number++) {
        post_numbered(board, number);
    }
}

static bool is_whole(const struct notice *notice) {
    struct rank_set expected;
    memset(&expected, (unsigned char)notice->since, sizeof expected);
    return memcmp(&notice->blockers, &expected, sizeof expected) == 0;
}

static void a_writer_that_stops_halfway_leaves_its_last_notice(void) {
    struct notice_board *board =
        mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
    post_numbered(board, 1);
    const pid_t writer = fork();
    CHECK(writer >= 0);
    if (writer == 0) {
        post_for_ever(board);
    }
    for (int stop = 0; stop < 100; stop++) {
        struct notice notice;
        sleep_milliseconds(1);
        CHECK(!notice_read(board, &notice) || is_whole(&notice));
        kill(writer, SIGSTOP);
        CHECK(waitpid(writer, NULL, WUNTRACED) == writer);
        CHECK(notice_read(board, &notice) && is_whole(&notice));
        kill(writer, SIGCONT);
    }
    kill(writer, SIGKILL);
    waitpid(writer, NULL, 0);
}

static void a_withdrawn_notice_is_gone_until_the_next(void) {
    static struct notice_board board;
    struct notice notice;
    for (int64_t number = 1; number <= 3; number++) {
        CHECK(!notice_read(&board, &notice));
        post_numbered(&board, number);
        CHECK(notice_read(&board, &notice));
        CHECK_EQUAL(notice.since, number);
        notice_withdraw(&board);
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_writer_that_stops_halfway_leaves_its_last_notice),
        CASE(a_withdrawn_notice_is_gone_until_the_next),
    };
    return RUN_CASES(cases, argc, argv);
}
