/* A container may forbid the system calls that reach into other processes. */
#include "support/expect.h"
#include "support/scenarios.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    CONFINED = 1
};

/* Threads that start later inherit it. */
static void forbid(unsigned call) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog program = {.len = LENGTH(rules), .filter = rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
        test_skip("this system does not allow seccomp filters");
    }
    CHECK(syscall(call, 0, 0, 0, 0, 0, 0) == -1 && errno == EPERM);
}

static void work_and_outlive_rank_0(struct rank *rank) {
    static const unsigned forbidden[] = {SYS_pidfd_open, SYS_pidfd_getfd, SYS_pidfd_send_signal,
                                         SYS_process_vm_readv, SYS_process_vm_writev};
    for (size_t i = 0; rank->rank == CONFINED && i < LENGTH(forbidden); i++) {
        forbid(forbidden[i]);
    }
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, rank->device, NULL));
    try_large(rank, 1 << 20);
    try_transfers(rank, 1 << 20);

    const int pid = share_pid(rank, 0);
    CHECK(rank->rank != 0 || raise(SIGKILL));
    CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_PEER, name_of_rank(0, pid));
}

static void one_rank_without_pidfd_and_process_vm(void) {
    struct job job = {
        .size = 3, .without_comm = true, .dying_ranks = 1, .body = work_and_outlive_rank_0};
    run_job(&job);
    job.memory = MEMORY_SHARED;
    run_job(&job);
}

static void *copy_until_aborted(void *comm) {
    static char buffers[2][1 << 20];
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        status = rondo_all_gather(comm, buffers[0], buffers[1], sizeof *buffers, RONDO_INT8, NULL);
    }
    CHECK_EQUAL(status, RONDO_ERROR_ABORTED);
    return NULL;
}

static void aborts_race_with_calls_without_membarrier(void) {
    forbid(SYS_membarrier);
    for (int round = 0; round < 50; round++) {
        rondo_comm *comm;
        CHECK_OK(rondo_comm_create(&comm, NULL, 0, 1, RONDO_DEVICE_HOST, NULL));
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, copy_until_aborted, comm) == 0);
        sleep_milliseconds(round % 2);
        CHECK_OK(rondo_comm_abort(comm));
        pthread_join(thread, NULL);
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(one_rank_without_pidfd_and_process_vm),
        CASE(aborts_race_with_calls_without_membarrier),
    };
    return RUN_CASES(cases, argc, argv);
}
