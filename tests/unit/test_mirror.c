/* The cards of ranks on other hosts. */
#include "peers/remote/mirror.h"
#include "support/harness.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    RANKS = 2,
    REMOTE = 1
};

static void deliver(const struct roster *roster, const struct frame *frame) {
    for (int tries = 0; !mirror_update(roster, frame); tries++) {
        CHECK_THAT(tries < 1000, "a frame of kind %d is held up for good", (int)frame->kind);
        clock_sleep(MILLISECOND);
    }
}

static void deliver_note(const struct roster *roster, uint32_t number) {
    struct frame frame;
    frame_start(&frame, FRAME_NOTES);
    frame.notes.rank = REMOTE;
    frame.notes.notes_posted = number;
    frame.notes.notes[0][0] = (char)number;
    deliver(roster, &frame);
}

static void deliver_pulse(const struct roster *roster, uint32_t latest_call) {
    struct frame frame;
    frame_start(&frame, FRAME_PULSE);
    frame.pulse.rank = REMOTE;
    frame.pulse.serial = latest_call;
    frame.pulse.latest_call = latest_call;
    deliver(roster, &frame);
}

static pid_t stop_a_writer(struct card *card) {
    const pid_t writer = fork();
    CHECK(writer >= 0);
    if (writer == 0) {
        CHECK(pthread_mutex_lock(&card->life) == 0);
        raise(SIGSTOP);
        pthread_mutex_unlock(&card->life);
        _exit(0);
    }
    int status;
    CHECK(waitpid(writer, &status, WUNTRACED) == writer && WIFSTOPPED(status));
    return writer;
}

static struct roster make_roster(void) {
    void *memory =
        mmap(NULL, roster_bytes(RANKS), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    roster_format(memory, RANKS, 1);
    struct roster roster;
    CHECK(roster_view(&roster, memory, roster_bytes(RANKS)));
    return roster;
}

static void news_passes_a_stopped_writer(void) {
    const struct roster roster = make_roster();
    struct card *card = &roster.cards[REMOTE];
    deliver_note(&roster, 1);
    const pid_t writer = stop_a_writer(card);

    const int64_t stopped_at = clock_now();
    deliver_pulse(&roster, 5);
    CHECK(atomic_load(&card->heartbeat) > stopped_at);
    CHECK_EQUAL(history_latest(&card->history), 0);
    deliver_note(&roster, 2);
    CHECK_EQUAL(atomic_load(&card->notes_posted), 2);
    CHECK_EQUAL(card->notes[2][0], 2);
    CHECK(mirror_mark_lost(&roster, REMOTE, PRESENCE_UNREACHABLE, "a cut"));
    CHECK_EQUAL(atomic_load(&card->presence), PRESENCE_UNREACHABLE);
    CHECK_CONTAINS(card->failure.text, "a cut");

    CHECK(kill(writer, SIGCONT) == 0 && waitpid(writer, NULL, 0) == writer);
    deliver_pulse(&roster, 6);
    CHECK_EQUAL(history_latest(&card->history), 6);
}

/* Each rank is process 1 of a container. */
static void equal_pids_are_told_apart(void) {
    const struct roster roster = make_roster();
    for (int rank = 0; rank < RANKS; rank++) {
        struct frame frame;
        frame_start(&frame, FRAME_NOTES);
        frame.notes.rank = rank;
        frame.notes.pid = 1;
        frame.notes.pid_scope = 70 + (uint64_t)rank;
        deliver(&roster, &frame);
    }
    CHECK_EQUAL(roster_find_process(&roster, &(struct process){.scope = 71, .pid = 1}), 1);
    CHECK_EQUAL(roster_find_process(&roster, &(struct process){.scope = 72, .pid = 1}), -1);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(news_passes_a_stopped_writer),
        CASE(equal_pids_are_told_apart),
    };
    return RUN_CASES(cases, argc, argv);
}
