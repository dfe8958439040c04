/* Starts a round's ranks, strikes the victim, and judges what the others report. */
#include "rondo/arguments.h"
#include "soak.h"
#include "support/harness.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define HANG (30 * SECOND)
#define LOOK_EVERY (200 * MICROSECOND)

enum {
    ORPHAN_SECONDS = 120 /* in case the command itself is killed */
};

static struct round *round_of_this_rank;

/* The bare system call, since fork() takes locks that the interrupted code may hold. */
static void die_leaving_a_child(int signal_number) {
    (void)signal_number;
    const long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0) {
        syscall(SYS_nanosleep, &(struct timespec){.tv_sec = ORPHAN_SECONDS}, NULL);
        syscall(SYS_exit_group, 0);
    }
    atomic_store(&round_of_this_rank->orphan, (int)child);
    atomic_store(&round_of_this_rank->struck_at, clock_now());
    raise(SIGKILL);
}

static void start_ranks(struct round *round, int log) {
    round_of_this_rank = round;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = die_leaving_a_child}, NULL);
    if (!round->rank_0_makes_id) {
        CHECK(rondo_unique_id_create(&round->id) == RONDO_OK);
        atomic_store(&round->has_id, true);
    }
    fflush(NULL);
    for (int rank = 0; rank < round->size; rank++) {
        const pid_t pid = fork();
        CHECK(pid >= 0);
        if (pid == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            /* The kernel hangs up on a stopped process if another's exit orphans their group. */
            setpgid(0, 0);
            dup2(log, STDERR_FILENO);
            soak_rank_main(round, rank);
        }
        round->reports[rank].pid = pid;
        for (const int64_t limit = clock_now() + HANG; !atomic_load(&round->has_id);) {
            CHECK_THAT(clock_now() < limit, "rank 0 made no id");
            clock_sleep(LOOK_EVERY);
        }
    }
    signal(SIGUSR1, SIG_DFL);
}

static bool survives(const struct round *round, int rank) {
    return rank != round->victim || victim_comes_back(round);
}

static bool has_exited(int pid) {
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

static bool await_stage(const struct round *round, enum stage stage) {
    const int64_t limit = clock_now() + HANG + round->timeout_ms * MILLISECOND;
    for (int rank = 0; rank < round->size; rank++) {
        const struct report *report = &round->reports[rank];
        const bool is_awaited = stage == STAGE_WORKING || survives(round, rank);
        while (is_awaited && atomic_load(&report->stage) < stage) {
            if (has_exited(report->pid) || clock_now() > limit) {
                complain("rank %d %s", rank, has_exited(report->pid) ? "ended early" : "hangs");
                return false;
            }
            clock_sleep(LOOK_EVERY);
        }
    }
    return true;
}

static void strike(struct round *round) {
    static const int signals[FAULT_COUNT] = {[FAULT_KILL] = SIGKILL,
                                             [FAULT_KILL_LEAVING_CHILD] = SIGUSR1,
                                             [FAULT_PAUSE] = SIGSTOP,
                                             [FAULT_FREEZE] = SIGSTOP};
    const int pid = round->reports[round->victim].pid;
    clock_sleep(round->delay);
    atomic_store(&round->struck_at, clock_now());
    kill(pid, signals[round->fault]);
    if (round->fault == FAULT_PAUSE) {
        clock_sleep(round->duration);
        kill(pid, SIGCONT);
        atomic_store(&round->should_finish, true);
    }
}

/* By its pid if it ever came, and else as the rank that is awaited. */
static bool names_the_victim(const struct round *round, const char *text) {
    char part[32];
    snprintf(part, sizeof part, "pid %d)", round->reports[round->victim].pid);
    if (strstr(text, part)) {
        return true;
    }
    const char *awaited = strstr(text, "ran out while waiting for");
    const int length = snprintf(part, sizeof part, "rank %d", round->victim);
    while (awaited && (awaited = strstr(awaited, part))) {
        awaited += length;
        if (!isdigit((unsigned char)*awaited)) {
            return true;
        }
    }
    return false;
}

bool soak_victim_was_missing(const struct round *round) {
    bool missing = fault_kills(round->fault) && round->strikes_at_start_up &&
                   !(round->rank_0_makes_id && round->victim == 0);
    for (int rank = 0; missing && rank < round->size; rank++) {
        const struct report *report = &round->reports[rank];
        missing = rank == round->victim || (report->status == RONDO_ERROR_TIMEOUT &&
                                            strstr(report->text, "RONDO_INIT_TIMEOUT"));
    }
    return missing && atomic_load(&round->reports[round->victim].stage) == STAGE_STARTING;
}

static bool victim_still_lives(const struct round *round) {
    siginfo_t info = {0};
    waitid(P_PID, (id_t)round->reports[round->victim].pid, &info, WEXITED | WNOHANG | WNOWAIT);
    if (info.si_pid != 0) {
        complain("the stopped rank ended with %s %d",
                 info.si_code == CLD_EXITED ? "status" : "signal", info.si_status);
    }
    return info.si_pid == 0;
}

static bool judge_reports(const struct round *round) {
    rondo_status expected = RONDO_ERROR_PEER;
    if (victim_comes_back(round)) {
        expected = RONDO_OK;
    } else if (round->fault == FAULT_FREEZE || soak_victim_was_missing(round)) {
        expected = RONDO_ERROR_TIMEOUT;
    }
    bool is_sound = round->fault != FAULT_FREEZE || victim_still_lives(round);
    for (int rank = 0; rank < round->size; rank++) {
        const struct report *report = &round->reports[rank];
        if (!survives(round, rank)) {
            continue;
        }
        if (report->status != expected) {
            complain("rank %d got \"%s\", not \"%s\": %s", rank,
                     rondo_status_string(report->status), rondo_status_string(expected),
                     report->text);
            is_sound = false;
        } else if (expected != RONDO_OK && !names_the_victim(round, report->text)) {
            complain("the error of rank %d does not name the victim: %s", rank, report->text);
            is_sound = false;
        }
    }
    return is_sound;
}

static void end_process(int pid) {
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
}

static bool end_ranks(struct round *round, bool is_sound) {
    atomic_store(&round->may_exit, true);
    const int64_t limit = clock_now() + HANG;
    for (int rank = 0; rank < round->size; rank++) {
        const int pid = round->reports[rank].pid;
        if (!is_sound || !survives(round, rank)) {
            end_process(pid);
            continue;
        }
        while (!has_exited(pid) && clock_now() < limit) {
            clock_sleep(LOOK_EVERY);
        }
        int status;
        kill(pid, SIGKILL);
        if (waitpid(pid, &status, 0) != pid || status != 0) {
            complain("rank %d ended with wait status %#x", rank, (unsigned)status);
            is_sound = false;
        }
    }
    if (atomic_load(&round->orphan) > 0) {
        end_process(atomic_load(&round->orphan));
    }
    return is_sound;
}

/* Other programs use that folder too. */
static size_t count_files_in_dev_shm(void) {
    glob_t found = {0};
    glob("/dev/shm/*rondo*", 0, NULL, &found);
    const size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void show_log(int log) {
    char text[4096];
    lseek(log, 0, SEEK_SET);
    for (ssize_t length; (length = read(log, text, sizeof text)) > 0;) {
        fwrite(text, 1, (size_t)length, stderr);
    }
}

bool soak_round_run(struct round *round) {
    prctl(PR_SET_CHILD_SUBREAPER, 1); /* whatever a rank leaves running becomes our child */
    const size_t files = count_files_in_dev_shm();
    const int log = memfd_create("soak-log", MFD_CLOEXEC);
    CHECK(log >= 0 && fcntl(log, F_SETFL, O_APPEND) == 0);

    start_ranks(round, log);
    bool is_sound = round->strikes_at_start_up || await_stage(round, STAGE_WORKING);
    if (is_sound) {
        strike(round);
        is_sound = await_stage(round, STAGE_REPORTED) && judge_reports(round);
    }
    is_sound = end_ranks(round, is_sound);
    if (waitpid(-1, NULL, WNOHANG) >= 0 || errno != ECHILD) {
        complain("a process was left behind");
        is_sound = false;
    }
    if (count_files_in_dev_shm() > files) {
        complain("a file was left in /dev/shm");
        is_sound = false;
    }
    if (!is_sound) {
        show_log(log);
    }
    close(log);
    return is_sound;
}
