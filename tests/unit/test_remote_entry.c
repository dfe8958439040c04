/* The entries of ranks on other hosts. */
#include "peers/remote/remote_entry.h"
#include "support/harness.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    RANKS = 2,
    REMOTE = 1
};

static void deliver(const struct peer_table *peers, const struct frame *frame) {
    for (int tries = 0; !remote_entry_update(peers, frame); tries++) {
        CHECK_THAT(tries < 1000, "a frame of kind %d is held up for good", (int)frame->kind);
        clock_sleep(MILLISECOND);
    }
}

static void deliver_post(const struct peer_table *peers, uint32_t number) {
    struct frame frame;
    frame_start(&frame, FRAME_MAILBOX);
    frame.mailbox.rank = REMOTE;
    frame.mailbox.post_count = number;
    frame.mailbox.posts[0][0] = (char)number;
    deliver(peers, &frame);
}

static void deliver_heartbeat(const struct peer_table *peers, uint32_t latest_call) {
    struct frame frame;
    frame_start(&frame, FRAME_HEARTBEAT);
    frame.heartbeat.rank = REMOTE;
    frame.heartbeat.serial = latest_call;
    frame.heartbeat.latest_call = latest_call;
    deliver(peers, &frame);
}

static pid_t stop_a_writer(struct peer *entry) {
    const pid_t writer = fork();
    CHECK(writer >= 0);
    if (writer == 0) {
        CHECK(pthread_mutex_lock(&entry->liveness.life) == 0);
        raise(SIGSTOP);
        pthread_mutex_unlock(&entry->liveness.life);
        _exit(0);
    }
    int status;
    CHECK(waitpid(writer, &status, WUNTRACED) == writer && WIFSTOPPED(status));
    return writer;
}

static struct peer_table make_peers(void) {
    void *memory = mmap(NULL, peer_table_bytes(RANKS), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    peer_table_format(memory, RANKS, 1);
    struct peer_table peers;
    CHECK(peer_table_view(&peers, memory, peer_table_bytes(RANKS)));
    return peers;
}

static void news_passes_a_stopped_writer(void) {
    const struct peer_table peers = make_peers();
    struct peer *entry = &peers.entries[REMOTE];
    deliver_post(&peers, 1);
    const pid_t writer = stop_a_writer(entry);

    const int64_t stopped_at = clock_now();
    deliver_heartbeat(&peers, 5);
    CHECK(atomic_load(&entry->liveness.heartbeat) > stopped_at);
    CHECK_EQUAL(history_latest(&entry->calls.collectives), 0);
    deliver_post(&peers, 2);
    CHECK_EQUAL(atomic_load(&entry->mailbox.post_count), 2);
    CHECK_EQUAL(entry->mailbox.posts[2][0], 2);
    CHECK(remote_mark_lost(&peers, REMOTE, PRESENCE_UNREACHABLE, "a cut"));
    CHECK_EQUAL(atomic_load(&entry->liveness.presence), PRESENCE_UNREACHABLE);
    CHECK_CONTAINS(entry->errors.failure.text, "a cut");

    CHECK(kill(writer, SIGCONT) == 0 && waitpid(writer, NULL, 0) == writer);
    deliver_heartbeat(&peers, 6);
    CHECK_EQUAL(history_latest(&entry->calls.collectives), 6);
}

/* Each rank is process 1 of a container. */
static void equal_pids_are_told_apart(void) {
    const struct peer_table peers = make_peers();
    for (int rank = 0; rank < RANKS; rank++) {
        struct frame frame;
        frame_start(&frame, FRAME_MAILBOX);
        frame.mailbox.rank = rank;
        frame.mailbox.pid = 1;
        frame.mailbox.pid_scope = 70 + (uint64_t)rank;
        deliver(&peers, &frame);
    }
    CHECK_EQUAL(peers_find_process(&peers, &(struct process){.scope = 71, .pid = 1}), 1);
    CHECK_EQUAL(peers_find_process(&peers, &(struct process){.scope = 72, .pid = 1}), -1);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(news_passes_a_stopped_writer),
        CASE(equal_pids_are_told_apart),
    };
    return RUN_CASES(cases, argc, argv);
}
