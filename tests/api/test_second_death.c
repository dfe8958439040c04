/* A rank dies in the middle of a shrink or a growth, when some hosts have heard more than others.
 */
#include "support/elasticity.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    RANKS = 5,
    MOST_TRIES = 1000
};

/* The process dies in place of the send that brings this to 0. */
static atomic_int sends_left;

RONDO_API ssize_t send_or_die(int socket, const void *data, size_t bytes,
                              int flags) __asm__("send");

ssize_t send_or_die(int socket, const void *data, size_t bytes, int flags) {
    if (atomic_fetch_sub(&sends_left, 1) == 1) {
        raise(SIGKILL);
    }
    return syscall(SYS_sendto, socket, data, bytes, flags, NULL, 0);
}

/* Shared by all processes of a sweep. */
struct sweep {
    int victim;
    int fatal_send;
    bool has_outlived_it; /* the victim made fewer sends */
    rondo_unique_id growth;
};

static void arm(const struct rank *rank) {
    const struct sweep *sweep = rank->argument;
    atomic_store(&sends_left, rank->rank == sweep->victim ? sweep->fatal_send : 0);
}

static void die_if_victim(const struct rank *rank) {
    struct sweep *sweep = (struct sweep *)rank->argument;
    if (rank->rank == sweep->victim) {
        sweep->has_outlived_it = true;
        raise(SIGKILL);
    }
}

static int size_of(const rondo_comm *comm) {
    int size;
    CHECK_OK(rondo_comm_size(comm, &size));
    return size;
}

static void replace(struct rank *rank, rondo_comm *child) {
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = child;
}

/* As the manual says to, until the ranks that are left can work together. */
static void recover(struct rank *rank) {
    for (int tries = 0; rondo_barrier(rank->comm, NULL) != RONDO_OK; tries++) {
        CHECK(tries < MOST_TRIES);
        int lost[RANKS];
        int count;
        CHECK_OK(rondo_comm_lost_ranks(rank->comm, lost, &count));
        rondo_comm *child;
        if (count == 0) {
            sleep_milliseconds(10);
        } else if (rondo_comm_shrink(rank->comm, lost, count, 0, &child, NULL) == RONDO_OK) {
            replace(rank, child);
        }
    }
}

static void shrink_and_lose_another(struct rank *rank) {
    const int first = RANKS - 1;
    rank_barrier(rank);
    if (rank->rank == first) {
        raise(SIGKILL);
    }
    CHECK_EQUAL(rondo_barrier(rank->comm, NULL), RONDO_ERROR_PEER);
    arm(rank);
    rondo_comm *child;
    const rondo_status status = rondo_comm_shrink(rank->comm, &first, 1, 0, &child, NULL);
    die_if_victim(rank);
    if (status == RONDO_OK) {
        replace(rank, child);
    }
    recover(rank);
    CHECK_EQUAL(size_of(rank->comm), RANKS - 2);
}

/* The last rank is the newcomer. It goes on only if the others take it in. */
static void grow_and_lose_one(struct rank *rank) {
    struct sweep *sweep = (struct sweep *)rank->argument;
    const bool is_new = rank->rank == RANKS - 1;
    rondo_comm *old;
    CHECK_OK(rondo_comm_split(rank->comm, is_new ? RONDO_NO_COLOR : 0, 0, &old, NULL));
    if (rank->rank == 0) {
        CHECK_OK(rondo_unique_id_create(&sweep->growth));
    }
    rank_barrier(rank);
    replace(rank, old);
    arm(rank);
    rondo_comm *child;
    const rondo_status status =
        is_new ? rondo_comm_create(&child, &sweep->growth, rank->rank, RANKS, rank->device, NULL)
               : rondo_comm_grow(old, &sweep->growth, RANKS, &child, NULL);
    die_if_victim(rank);
    if (status == RONDO_OK) {
        replace(rank, child);
    }
    if (rank->comm) {
        recover(rank);
        CHECK_EQUAL(size_of(rank->comm), status == RONDO_OK ? RANKS - 1 : RANKS - 2);
    }
}

static void kill_at_each_send(void (*body)(struct rank *), const char *hosts, int victim,
                              uint64_t also_dying) {
    struct sweep *sweep =
        mmap(NULL, sizeof *sweep, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(sweep != MAP_FAILED);
    sweep->victim = victim;
    while (!sweep->has_outlived_it) {
        sweep->fatal_send++;
        run_job(&(struct job){.size = RANKS,
                              .hosts = hosts,
                              .body = body,
                              .argument = sweep,
                              .dying_ranks = UINT64_C(1) << victim | also_dying});
    }
    CHECK_THAT(sweep->fatal_send > 5, "the library no longer calls send");
}

static void a_death_in_a_shrink_leaves_one_job(void) {
    kill_at_each_send(shrink_and_lose_another, "01233", 2, 1 << (RANKS - 1));
}

static void so_does_that_of_its_first_rank(void) {
    kill_at_each_send(shrink_and_lose_another, "01122", 0, 1 << (RANKS - 1));
}

static void a_death_in_a_growth_leaves_one_job(void) {
    kill_at_each_send(grow_and_lose_one, "01231", 2, 0);
}

/* The missing ranks would be ranks 0 and 2 of the new communicator. */
static void wait_in_vain(struct rank *rank) {
    const int excluded = 0;
    rondo_comm *child;
    if (rank->rank == 2) {
        setenv("RONDO_INIT_TIMEOUT", "0.2", 1);
        CHECK_FAILS(rondo_comm_shrink(rank->comm, &excluded, 1, 0, &child, NULL),
                    RONDO_ERROR_TIMEOUT,
                    "waiting for rank 1 of the parent communicator, rank 3 of the parent");
    }
    rank_barrier(rank);
}

static void a_failed_shrink_gives_the_parents_numbers(void) {
    run_job(&(struct job){.size = 4, .body = wait_in_vain});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_death_in_a_shrink_leaves_one_job),
        CASE(so_does_that_of_its_first_rank),
        CASE(a_death_in_a_growth_leaves_one_job),
        CASE(a_failed_shrink_gives_the_parents_numbers),
    };
    return RUN_CASES(cases, argc, argv);
}
