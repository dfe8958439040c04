/* One thread detects failures for a whole process. These count what it costs, on the test clock. */
#include "support/expect.h"
#include "support/process.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define HOST RONDO_DEVICE_HOST

enum {
    IDLE_SECONDS = 5,
    LOOKS_PER_SECOND = 20, /* at an idle rank, at most */
    DEATH_IS_REPORTED_WITHIN = 100,
    MUTEXES_THAT_THE_KERNEL_MARKS = 2048
};

/* The monitor probes a peer's life by trying its mutex. */
static atomic_long probes;

__attribute__((visibility("default"))) int pthread_mutex_trylock(pthread_mutex_t *mutex) {
    static int (*_Atomic next)(pthread_mutex_t *);
    if (!next) {
        const union {
            void *object;
            int (*function)(pthread_mutex_t *);
        } found = {dlsym(RTLD_NEXT, "pthread_mutex_trylock")};
        next = found.function;
    }
    probes++;
    return next(mutex);
}

static void allow_descriptors(rlim_t count) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    if (limit.rlim_max < count) {
        test_skip("the limit on open files is too low");
    }
    limit.rlim_cur = limit.rlim_max;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

static rondo_status sum(rondo_comm *comm, size_t count) {
    int values[2] = {0};
    return rondo_all_reduce(comm, values, values, count, RONDO_INT32, RONDO_SUM, NULL);
}

/* ---- What it costs ---- */

struct idleness {
    int comm_count;
    int thread_count;
};

static void make_many_and_idle(struct rank *rank) {
    const struct idleness *idleness = rank->argument;
    rondo_comm *comms[200];
    for (int i = 0; i < idleness->comm_count; i++) {
        CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &comms[i], NULL));
        check_usable(comms[i]);
    }
    sleep_milliseconds(2000);
    CHECK_EQUAL(count_library_threads(), idleness->thread_count);
    const long before = count_library_sleeps();
    sleep_milliseconds(IDLE_SECONDS * 1000);
    const long wake_ups = count_library_sleeps() - before;
    CHECK_THAT(wake_ups > 0 && wake_ups <= IDLE_SECONDS * (LOOKS_PER_SECOND + 10), "%ld wake-ups",
               wake_ups);
    rank_barrier(rank);
    for (int i = 0; i < idleness->comm_count; i++) {
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void idle_communicators_share_a_thread_and_its_wake_ups(void) {
    allow_descriptors(1024);
    run_job(&(struct job){.size = 2,
                          .hosts = "00",
                          .body = make_many_and_idle,
                          .argument = &(struct idleness){200, 1}});
}

/* The second thread is the network's. */
static void idle_communicators_across_hosts_share_them_too(void) {
    allow_descriptors(1024);
    run_job(&(struct job){.size = 2,
                          .hosts = "01",
                          .body = make_many_and_idle,
                          .argument = &(struct idleness){40, 2}});
}

static void count_probes(struct rank *rank) {
    CHECK_OK(sum(rank->comm, 1));
    if (rank->rank == 0) {
        sleep_milliseconds(500);
        CHECK_EQUAL(count_library_threads(), 1);
        probes = 0;
        sleep_milliseconds(1000);
        const long count = probes;
        CHECK_THAT(count >= rank->size && count <= (long)rank->size * LOOKS_PER_SECOND,
                   "%ld probes of %d ranks", count, rank->size);
    }
    rank_barrier(rank);
}

static void probes_grow_with_the_ranks_and_not_their_pairs(void) {
    allow_descriptors(1024);
    if (hosts_are_spread()) {
        test_skip("only ranks of one host are probed");
    }
    run_job(&(struct job){
        .size = 64, .threads_per_process = 64, .workspace_bytes = 4096, .body = count_probes});
}

/* ---- What it must not miss ---- */

static void expect_death_of(rondo_comm *comm, int peer, int pid) {
    const double since = test_clock_milliseconds();
    CHECK(kill(pid, SIGKILL) == 0);
    char byte;
    CHECK_FAILS(rondo_recv(comm, &byte, 1, RONDO_INT8, peer, NULL), RONDO_ERROR_PEER,
                name_of_rank(peer, pid));
    CHECK_ELAPSED(since, 0, DEATH_IS_REPORTED_WITHIN);
}

static void await_kill(void) {
    for (;;) {
        pause();
    }
}

/* The kernel begins with the latest mutex, so that of the first communicator comes last. */
static void die_with_many_communicators(struct rank *rank) {
    const int pid = share_pid(rank, 1);
    for (int i = 0; rank->rank == 1 && i < MUTEXES_THAT_THE_KERNEL_MARKS + 50; i++) {
        rondo_comm *alone;
        CHECK_OK(rondo_comm_create_all(&alone, 1, &(int){HOST}));
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        await_kill();
    }
    expect_death_of(rank->comm, 1, pid);
}

static void a_death_shows_past_the_kernels_limit_on_robust_mutexes(void) {
    allow_descriptors(4 * (rlim_t)MUTEXES_THAT_THE_KERNEL_MARKS);
    run_job(&(struct job){
        .size = 2, .hosts = "00", .body = die_with_many_communicators, .dying_ranks = 1 << 1});
}

/* With two roots only the monitor finds the mismatch, and it then waits for rank 2's call. */
static void die_during_a_dispute(struct rank *rank) {
    const int pid = share_pid(rank, 3);
    rondo_comm *three;
    CHECK_OK(rondo_comm_split(rank->comm, rank->rank / 3, 0, &three, NULL));
    if (rank->rank == 3) {
        await_kill();
    }
    if (rank->rank < 2) {
        char byte = 0;
        CHECK_OK(rondo_broadcast(three, &byte, &byte, 1, RONDO_INT8, rank->rank, NULL));
    }
    sleep_milliseconds(200);
    if (rank->rank == 0) {
        expect_death_of(rank->comm, 3, pid);
        CHECK_OK(rondo_comm_error(three));
    }
    sleep_milliseconds(800);
    CHECK_FAILS(rondo_comm_error(three), RONDO_ERROR_MISMATCH, "root of call 1");
    CHECK_OK(rondo_comm_destroy(three));
}

static void a_mismatch_in_one_communicator_does_not_hold_up_another(void) {
    run_job(&(struct job){
        .size = 4, .hosts = "0000", .body = die_during_a_dispute, .dying_ranks = 1 << 3});
}

/* Rank 1 may have been the one that scans the table for the host. */
static void die_beside_a_stopped_rank(struct rank *rank) {
    const int stopped = share_pid(rank, 1);
    const int pid = share_pid(rank, 2);
    if (rank->rank == 2) {
        await_kill();
    }
    sleep_milliseconds(500);
    if (rank->rank == 0) {
        CHECK(kill(stopped, SIGSTOP) == 0);
        expect_death_of(rank->comm, 2, pid);
        CHECK(kill(stopped, SIGCONT) == 0);
    } else {
        sleep_milliseconds(500);
    }
}

static void a_stopped_rank_hides_no_death(void) {
    run_job(&(struct job){
        .size = 3, .hosts = "000", .body = die_beside_a_stopped_rank, .dying_ranks = 1 << 2});
}

static void fork_a_child_with_its_own(struct rank *rank) {
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        rondo_comm *alone;
        CHECK_OK(rondo_comm_create_all(&alone, 1, &(int){HOST}));
        CHECK_EQUAL(count_threads_named("rondo-monitor"), 1);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    sleep_milliseconds(300);
    check_usable(rank->comm);
}

static void a_forked_child_gets_a_monitor_of_its_own(void) {
    if (UNDER_SANITIZER) {
        test_skip("sanitizers cannot start a thread after such a fork");
    }
    run_job(&(struct job){.size = 2, .hosts = "00", .body = fork_a_child_with_its_own});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(idle_communicators_share_a_thread_and_its_wake_ups),
        CASE_ON_CLOCK(idle_communicators_across_hosts_share_them_too),
        CASE_ON_CLOCK(probes_grow_with_the_ranks_and_not_their_pairs),
        CASE_ON_CLOCK(a_death_shows_past_the_kernels_limit_on_robust_mutexes),
        CASE_ON_CLOCK(a_mismatch_in_one_communicator_does_not_hold_up_another),
        CASE_ON_CLOCK(a_stopped_rank_hides_no_death),
        CASE_ON_CLOCK(a_forked_child_gets_a_monitor_of_its_own),
    };
    return RUN_CASES(cases, argc, argv);
}
