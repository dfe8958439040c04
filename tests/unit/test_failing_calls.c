/*
 * Fails the library's first allocation or system call, then its second, and so on until a run is
 * untouched. The build passes the linker a --wrap for each function that is wrapped here.
 */
#include "support/expect.h"
#include "support/process.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    RANKS = 3,
    VICTIM = 0,
    COUNT = 300000, /* enough for peers to read it in place */
    MOST_BLOCKS = 1024
};

/* Shared by the processes of one run. */
struct run {
    rondo_status (*attempt)(struct rank *rank);
    int failing_call; /* counted from 1 */
    bool is_lasting;
    bool victim_is_local_root;
    rondo_unique_id id;
    atomic_int calls;
    atomic_bool victim_listens;
    atomic_bool victim_is_done;
    rondo_status victim_status;
};

static struct run *run;
static atomic_bool is_armed;

static bool should_fail(int error) {
    if (!atomic_load(&is_armed)) {
        return false;
    }
    const int call = atomic_fetch_add(&run->calls, 1) + 1;
    const bool fails = run->is_lasting ? call >= run->failing_call : call == run->failing_call;
    if (fails) {
        errno = error;
    }
    return fails;
}

/* ---- What was allocated while armed, and not yet freed ---- */

static _Atomic(void *) blocks[MOST_BLOCKS];

static bool replace_block(void *old, void *new) {
    for (size_t i = 0; i < LENGTH(blocks); i++) {
        void *expected = old;
        if (atomic_compare_exchange_strong(&blocks[i], &expected, new)) {
            return true;
        }
    }
    return false;
}

static void *track(void *block) {
    CHECK(!atomic_load(&is_armed) || replace_block(NULL, block));
    return block;
}

static int count_blocks(void) {
    int count = 0;
    for (size_t i = 0; i < LENGTH(blocks); i++) {
        count += atomic_load(&blocks[i]) != NULL;
    }
    return count;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses)
 */
#define WRAP(name, type, parameters)                                                               \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters

#define WRAP_CALL(name, type, error, parameters, arguments)                                        \
    WRAP(name, type, parameters) {                                                                 \
        return should_fail(error) ? -1 : __real_##name arguments;                                  \
    }

#define WRAP_ALLOCATION(name, parameters, arguments)                                               \
    WRAP(name, void *, parameters) {                                                               \
        return should_fail(ENOMEM) ? NULL : track(__real_##name arguments);                        \
    }

/* clang-format off */
WRAP_ALLOCATION(malloc, (size_t bytes), (bytes))
WRAP_ALLOCATION(calloc, (size_t count, size_t bytes), (count, bytes))
WRAP_ALLOCATION(aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes))
WRAP_CALL(accept4, int, EMFILE, (int file, void *from, void *length, int flags), (file, from, length, flags))
WRAP_CALL(bind, int, ENOMEM, (int file, const void *to, socklen_t length), (file, to, length))
WRAP_CALL(connect, int, ENOMEM, (int file, const void *to, socklen_t length), (file, to, length))
WRAP_CALL(fcntl, int, EMFILE, (int file, int command, long argument), (file, command, argument))
WRAP_CALL(fstat, int, ENOMEM, (int file, struct stat *facts), (file, facts))
WRAP_CALL(ftruncate, int, ENOSPC, (int file, off_t bytes), (file, bytes))
WRAP_CALL(getentropy, int, EIO, (void *bytes, size_t count), (bytes, count))
WRAP_CALL(madvise, int, EAGAIN, (void *base, size_t bytes, int advice), (base, bytes, advice))
WRAP_CALL(memfd_create, int, EMFILE, (const char *name, unsigned flags), (name, flags))
WRAP_CALL(poll, int, ENOMEM, (struct pollfd *files, nfds_t count, int wait), (files, count, wait))
WRAP_CALL(recvmsg, ssize_t, ENOMEM, (int file, void *message, int flags), (file, message, flags))
WRAP_CALL(sched_getaffinity, int, EINVAL, (pid_t pid, size_t bytes, void *set), (pid, bytes, set))
WRAP_CALL(sendmsg, ssize_t, ENOBUFS, (int file, const void *message, int flags), (file, message, flags))
WRAP_CALL(socket, int, EMFILE, (int domain, int type, int protocol), (domain, type, protocol))
/* clang-format on */

WRAP(free, void, (void *block)) {
    replace_block(block, NULL);
    __real_free(block);
}

WRAP(realloc, void *, (void *block, size_t bytes)) {
    if (should_fail(ENOMEM)) {
        return NULL;
    }
    replace_block(block, NULL);
    return track(__real_realloc(block, bytes));
}

WRAP(mmap, void *, (void *base, size_t bytes, int access, int flags, int file, off_t offset)) {
    return should_fail(ENOMEM) ? MAP_FAILED : __real_mmap(base, bytes, access, flags, file, offset);
}

WRAP(listen, int, (int file, int backlog)) {
    const int result = should_fail(ENOMEM) ? -1 : __real_listen(file, backlog);
    if (result == 0 && atomic_load(&is_armed)) {
        atomic_store(&run->victim_listens, true);
    }
    return result;
}

WRAP(pthread_create, int,
     (pthread_t * thread, const pthread_attr_t *attributes, void *(*body)(void *),
      void *argument)) {
    return should_fail(EAGAIN) ? EAGAIN : __real_pthread_create(thread, attributes, body, argument);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses) */

/* ---- What is attempted. Each arms the victim, and gives the first error. ---- */

static void arm(const struct rank *rank) {
    atomic_store(&is_armed, rank->rank == VICTIM);
}

static const rondo_comm_config nonblocking = {.size = sizeof nonblocking, .nonblocking = 1};

/* The victim makes the id, so its exit tells the others even if it never met them. */
static rondo_status create(struct rank *rank) {
    if (rank->rank == VICTIM) {
        CHECK_OK(rondo_unique_id_create(&run->id));
    }
    rank_barrier(rank);
    const bool goes_first = rank->rank == (run->victim_is_local_root ? VICTIM : VICTIM + 1);
    if (goes_first && rank->rank != VICTIM) {
        rondo_comm_create(&rank->comm, &run->id, rank->rank, RANKS, rank->device, &nonblocking);
        CHECK_EVENTUALLY(count_threads_named("rondo-monitor") == 1);
        rank_barrier(rank);
        CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_IN_PROGRESS);
        return rondo_comm_error(rank->comm);
    }
    if (!run->victim_is_local_root) {
        rank_barrier(rank);
    } else if (!goes_first) {
        CHECK_EVENTUALLY(atomic_load(&run->victim_listens) || atomic_load(&run->victim_is_done));
    }
    arm(rank);
    return rondo_comm_create(&rank->comm, &run->id, rank->rank, RANKS, rank->device, NULL);
}

static rondo_status create_all(struct rank *rank) {
    static const int devices[RANKS] = {RONDO_DEVICE_HOST, RONDO_DEVICE_HOST, RONDO_DEVICE_HOST};
    rondo_comm *comms[RANKS] = {0};
    arm(rank);
    const rondo_status status = rondo_comm_create_all(comms, RANKS, devices);
    atomic_store(&is_armed, false);
    if (status == RONDO_OK) {
        check_all_usable(comms, RANKS);
    }
    for (int i = 0; i < RANKS; i++) {
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
    return status;
}

static void join(struct rank *rank) {
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, RANKS, rank->device, NULL));
}

static rondo_status split(struct rank *rank) {
    join(rank);
    arm(rank);
    rondo_comm *child;
    const rondo_status status = rondo_comm_split(rank->comm, 0, 0, &child, NULL);
    CHECK((status == RONDO_OK) == (child != NULL));
    CHECK_OK(rondo_comm_destroy(child));
    return status;
}

static rondo_status move_data(struct rank *rank, bool in_a_group) {
    join(rank);
    arm(rank);
    int *data;
    rondo_status status = rondo_mem_alloc((void **)&data, sizeof(int[3][COUNT]), rank->device);
    if (status != RONDO_OK) {
        return status;
    }
    int *sums = data + COUNT;
    int *received = sums + COUNT;
    const int previous = (rank->rank + RANKS - 1) % RANKS;
    for (int i = 0; i < COUNT; i++) {
        data[i] = i + rank->rank;
    }
    if (in_a_group) {
        rondo_group_start();
        rondo_send(rank->comm, data, COUNT, RONDO_INT32, (rank->rank + 1) % RANKS, NULL);
        rondo_recv(rank->comm, received, COUNT, RONDO_INT32, previous, NULL);
    }
    status = rondo_all_reduce(rank->comm, data, sums, COUNT, RONDO_INT32, RONDO_SUM, NULL);
    if (in_a_group) {
        status = rondo_group_end();
    }
    for (int i = 0; status == RONDO_OK && i < COUNT; i++) {
        CHECK(sums[i] == RANKS * i + RANKS * (RANKS - 1) / 2);
        CHECK(!in_a_group || received[i] == i + previous);
    }
    CHECK_OK(rondo_mem_free(data));
    return status;
}

static rondo_status first_collective(struct rank *rank) {
    return move_data(rank, false);
}

static rondo_status first_group(struct rank *rank) {
    return move_data(rank, true);
}

/* ---- The sweep ---- */

static void attempt_and_leave(struct rank *rank) {
    const int descriptors = count_descriptors();
    const rondo_status status = run->attempt(rank);
    if (rank->rank == VICTIM) {
        CHECK_THAT(status == RONDO_OK || status == RONDO_ERROR_SYSTEM,
                   "call %d failed and gave: %s", run->failing_call, rondo_last_error());
        run->victim_status = status;
        atomic_store(&run->victim_is_done, true);
    } else if (status != RONDO_OK) {
        CHECK_FAILS(status, RONDO_ERROR_PEER, "rank 0");
    }
    CHECK_OK(rondo_comm_destroy(rank->comm)); /* a lasting failure is still in force */
    rank->comm = NULL;
    atomic_store(&is_armed, false);
    check_nothing_is_held(descriptors);
    if (rank->rank != VICTIM) {
        CHECK_EVENTUALLY(atomic_load(&run->victim_is_done));
        CHECK(status == RONDO_OK || run->victim_status != RONDO_OK);
        return;
    }
    CHECK_EVENTUALLY(count_library_threads() == 0);
    CHECK_THAT(count_blocks() == 0, "with call %d failing, %d blocks leaked", run->failing_call,
               count_blocks());
}

static void sweep(struct run pattern, int size) {
    run = mmap(NULL, sizeof *run, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(run != MAP_FAILED);
    setenv("RONDO_INIT_TIMEOUT", "0", 1); /* every wait must end for a better reason */
    for (int is_lasting = 0; is_lasting < 2; is_lasting++) {
        int errors = 0;
        pattern.is_lasting = is_lasting;
        pattern.failing_call = 0;
        do {
            pattern.failing_call++;
            memcpy(run, &pattern, sizeof *run);
            run_job(&(struct job){.size = size,
                                  .without_comm = true,
                                  .workspace_bytes = 1,
                                  .body = attempt_and_leave});
            errors += run->victim_status != RONDO_OK;
        } while (atomic_load(&run->calls) >= pattern.failing_call);
        CHECK_EQUAL(run->victim_status, RONDO_OK);
        CHECK_THAT(errors >= 10, "only %d failures gave an error: are the calls wrapped?", errors);
    }
}

static void in_the_first_rank_to_arrive(void) {
    sweep((struct run){.attempt = create, .victim_is_local_root = true}, RANKS);
}

static void in_a_later_rank(void) {
    sweep((struct run){.attempt = create}, RANKS);
}

static void in_create_all(void) {
    sweep((struct run){.attempt = create_all}, 1);
}

static void in_a_split(void) {
    sweep((struct run){.attempt = split}, RANKS);
}

static void in_the_first_collective(void) {
    sweep((struct run){.attempt = first_collective}, RANKS);
}

static void in_the_first_group(void) {
    sweep((struct run){.attempt = first_group}, RANKS);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(in_the_first_rank_to_arrive),
        CASE(in_a_later_rank),
        CASE(in_create_all),
        CASE(in_a_split),
        CASE(in_the_first_collective),
        CASE(in_the_first_group),
    };
    return RUN_CASES(cases, argc, argv);
}
