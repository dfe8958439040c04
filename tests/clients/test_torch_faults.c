/*
 * A rank of a PyTorch-like job is killed, is stopped, or disagrees. No rank may take a wrong value
 * for a result, and each must name the culprit on stderr, since the client's own log cannot.
 */
#include "clients/torch_job.h"
#include "support/capture.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/process.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    COUNT = 20000,
    CULPRIT = 2,
    SECOND_CULPRIT = 0,
    BRIEF_WATCHDOG_MS = 50
};

enum fault {
    KILL,
    STOP,
    MISMATCH
};

struct scenario {
    enum fault fault;
    enum error_handling handling;
    const char *hosts;
    bool shrinks_and_grows;
    bool waits_for_a_put;          /* of the culprit, in place of the step */
    bool has_real_watchdog_period; /* which all have in a full run */
};

struct trainer {
    struct torch_job *job;
    const struct scenario *scenario;
    int process;
    struct group *group;
    float *gradients;
    float *weights;
};

static const char two_hosts[] = "0011";

static bool names(const struct torch_job *job, const char *text, int culprit) {
    char pid[32];
    snprintf(pid, sizeof pid, "pid %d)", job->pids[culprit]);
    return strstr(text, pid) != NULL;
}

/* On a busy machine there are warnings about the start-up and the first step too. */
static bool is_warned_of_culprit(const struct trainer *trainer) {
    const char *warning = strstr(torch_job_stderr(trainer->job, trainer->process), "in call 2 ");
    return warning && names(trainer->job, warning, CULPRIT);
}

/* ---- A training step ---- */

/* The optimizer is queued behind the all-reduce at once, as with DDP. */
static struct work *begin_step(const struct trainer *trainer, size_t count) {
    tensor_fill(trainer->gradients, COUNT, trainer->group->rank, 1);
    tensor_fill(trainer->weights, COUNT, 0, 0);
    struct work *work = torch_all_reduce(trainer->group, trainer->gradients, count, 1, true);
    if (!work_wait(work)) {
        return NULL;
    }
    GPU(cuMemcpyAsync, trainer->weights, trainer->gradients, count * sizeof(float),
        torch_current_stream);
    return work;
}

/* It blocks as loss.item() does. The weights must then be right, or NaN after a work that failed.
 */
static bool end_step(const struct trainer *trainer, struct work *work, size_t count) {
    const int size = trainer->group->size;
    if (!work) {
        return false;
    }
    GPU(cuStreamSynchronize, torch_current_stream);
    const bool is_completed = work_poll(work) == WORK_COMPLETED;
    CHECK_THAT(is_completed || trainer->scenario->handling != END_PROCESS,
               "the step ran, though nothing has released its stream");
    if (is_completed || !tensor_is_marked_as_failed(trainer->weights, count)) {
        tensor_check(trainer->weights, count, size * (size - 1) / 2, size);
    }
    return is_completed;
}

static bool take_step(const struct trainer *trainer, size_t count) {
    return end_step(trainer, begin_step(trainer, count), count);
}

/* ---- Faults ---- */

/*
 * By default PyTorch's timeout of 600 s comes after Rondo's warning at 60 s. Here the warning comes
 * early, and shows that the time has come for the timeout.
 */
static void time_out(const struct trainer *trainer) {
    struct work *work = begin_step(trainer, COUNT);
    CHECK_TORCH(work);
    CHECK_EVENTUALLY(is_warned_of_culprit(trainer));
    pthread_barrier_wait(&trainer->job->barrier_of_all_but_one);
    work_expire(work);
    CHECK(!end_step(trainer, work, COUNT));
}

/* A stopped rank wakes up later, and may still find all that it needs for this step. */
static void cause_fault(const struct trainer *trainer) {
    if (trainer->scenario->fault == MISMATCH) {
        CHECK(!take_step(trainer, COUNT - 1));
        return;
    }
    raise(trainer->scenario->fault == KILL ? SIGKILL : SIGSTOP);
    CHECK(!take_step(trainer, COUNT) || !take_step(trainer, COUNT));
}

/* The watchdog finds every failure, and from then on calls raise. */
static void await_watchdog(const struct trainer *trainer) {
    struct group *group = trainer->group;
    pthread_join(group->watchdog, NULL);
    group->has_watchdog = false;
    CHECK(!torch_all_reduce(group, trainer->gradients, COUNT, 1, true));
}

static void miss_a_put(const struct trainer *trainer) {
    struct work *work = torch_wait_signal(trainer->group, CULPRIT);
    if (work_wait(work)) {
        GPU(cuStreamSynchronize, torch_current_stream);
        CHECK_EQUAL(work_poll(work), WORK_FAILED);
    }
}

static void meet_fault(const struct trainer *trainer) {
    pthread_barrier_wait(&trainer->job->barrier_of_all);
    if (trainer->process == CULPRIT) {
        cause_fault(trainer);
    } else if (trainer->scenario->fault == STOP) {
        time_out(trainer);
    } else if (trainer->scenario->waits_for_a_put) {
        miss_a_put(trainer);
    } else {
        CHECK(!take_step(trainer, COUNT));
    }
    await_watchdog(trainer);
}

/* ---- Recovery ---- */

static void regroup(const struct trainer *trainer, struct membership members) {
    members.kept = trainer->scenario->shrinks_and_grows ? members.kept : 0;
    CHECK_TORCH(group_reconfigure(trainer->group, &members, trainer->process));
    CHECK_TORCH(take_step(trainer, COUNT));
}

static void regroup_without_culprit(const struct trainer *trainer) {
    regroup(trainer,
            (struct membership){.generation = 1, .size = 3, .processes = {0, 1, 3}, .kept = 3});
    pthread_barrier_wait(&trainer->job->barrier_of_all_but_one);
}

static void check_exception_names(const struct trainer *trainer, int culprit) {
    CHECK_THAT(names(trainer->job, torch_exception(), culprit),
               "the exception does not name process %d: %s", culprit, torch_exception());
}

/* The second exception must not repeat the cause of the first. */
static void recover_from_two_deaths(const struct trainer *trainer) {
    check_exception_names(trainer, CULPRIT);
    regroup_without_culprit(trainer);
    if (trainer->process == SECOND_CULPRIT) {
        raise(SIGKILL);
    }
    CHECK(!take_step(trainer, COUNT));
    await_watchdog(trainer);
    check_exception_names(trainer, SECOND_CULPRIT);
    regroup(trainer,
            (struct membership){.generation = 2, .size = 2, .processes = {1, 3}, .kept = 2});
}

static void recover_and_take_culprit_back(const struct trainer *trainer) {
    if (trainer->process != CULPRIT) {
        regroup_without_culprit(trainer);
    }
    if (trainer->process == 0) {
        const int pid = trainer->job->pids[CULPRIT];
        CHECK_EVENTUALLY(state_of(pid) == 'T');
        CHECK(kill(pid, SIGCONT) == 0);
    }
    regroup(trainer,
            (struct membership){.generation = 2, .size = 4, .processes = {0, 1, 3, 2}, .kept = 3});
}

static void recover(const struct trainer *trainer) {
    if (trainer->scenario->fault == KILL) {
        recover_from_two_deaths(trainer);
    } else if (trainer->scenario->fault == STOP) {
        recover_and_take_culprit_back(trainer);
    } else {
        check_exception_names(trainer, CULPRIT);
        regroup(trainer,
                (struct membership){.generation = 1, .size = 4, .processes = {0, 1, 2, 3}});
    }
}

/* ---- A job ---- */

static void train(struct torch_job *job, int process) {
    const struct scenario *scenario = job->argument;
    const bool is_brief = !is_full_run() && !scenario->has_real_watchdog_period;
    const struct group_options options = {.store = &job->store,
                                          .error_handling = scenario->handling,
                                          .watchdog_period_ms = is_brief ? BRIEF_WATCHDOG_MS : 0};
    const struct trainer trainer = {.job = job,
                                    .scenario = scenario,
                                    .process = process,
                                    .group = group_new(&options),
                                    .gradients = tensor_new_in_pool(COUNT),
                                    .weights = tensor_new(COUNT)};
    const bool recovers = scenario->handling == REVOKE;
    CHECK_TORCH(recovers ? group_reconfigure(trainer.group, &all_processes, process)
                         : group_connect(trainer.group, &all_processes, process));
    allocator_make_window(trainer.group, trainer.gradients);
    CHECK_TORCH(take_step(&trainer, COUNT));
    meet_fault(&trainer);
    if (recovers) {
        recover(&trainer);
    }
    CHECK_EQUAL(group_destroy(trainer.group), recovers);
    tensor_free(trainer.gradients);
    tensor_free(trainer.weights);
}

static int expected_signal(const struct scenario *scenario, int process) {
    const bool recovers = scenario->handling == REVOKE;
    if (scenario->fault == KILL &&
        (process == CULPRIT || (recovers && process == SECOND_CULPRIT))) {
        return SIGKILL;
    }
    if (scenario->fault == STOP && process == CULPRIT && !recovers) {
        return SIGKILL; /* from the launcher */
    }
    return recovers || scenario->handling == ABORT_ONLY ? 0 : SIGABRT;
}

/* If the client aborts or revokes, that must name the late rank too, in case no warning has. */
static const char *report_in(const char *text, const struct scenario *scenario) {
    if (scenario->fault != STOP || scenario->handling == END_PROCESS) {
        return text;
    }
    const char *error = strstr(text, "Rondo error");
    return error ? error : "";
}

static void run_scenario(const struct scenario *scenario) {
    if (scenario->fault == STOP) {
        setenv("RONDO_WARN_AFTER", "1.1", 1);
    }
    const struct torch_job *job = torch_job_run(&(struct torch_job){
        .body = train,
        .argument = scenario,
        .hosts = scenario->hosts,
        .kills_last_process = scenario->fault == STOP && scenario->handling != REVOKE});
    for (int process = 0; process < JOB_SIZE; process++) {
        const char *text = torch_job_stderr(job, process);
        const int status = job->wait_statuses[process];
        CHECK_THAT(
            (WIFSIGNALED(status) ? WTERMSIG(status) : 0) == expected_signal(scenario, process),
            "process %d ended with status %#x, and wrote: %s", process, (unsigned)status, text);
        CHECK_THAT(process == CULPRIT || names(job, report_in(text, scenario), CULPRIT),
                   "process %d does not name the culprit: %s", process, text);
        CHECK_THAT(!strstr(text, "device-side assertion"), "%s", text);
    }
}

#define SCENARIO(name, ...)                                                                        \
    static void name(void) {                                                                       \
        run_scenario(&(struct scenario){__VA_ARGS__});                                             \
    }

SCENARIO(a_death, .fault = KILL, .has_real_watchdog_period = true)
SCENARIO(a_death_across_hosts, .fault = KILL, .handling = ABORT_AND_END_PROCESS, .hosts = two_hosts)
SCENARIO(deaths_with_reconfiguration, .fault = KILL, .handling = REVOKE)
SCENARIO(deaths_with_shrinks_across_hosts, .fault = KILL, .handling = REVOKE, .hosts = two_hosts,
         .shrinks_and_grows = true)
SCENARIO(a_death_before_a_put, .fault = KILL, .handling = REVOKE, .hosts = two_hosts,
         .waits_for_a_put = true)

SCENARIO(a_stop, .fault = STOP, .handling = ABORT_AND_END_PROCESS)
SCENARIO(a_stop_across_hosts, .fault = STOP, .hosts = two_hosts)
SCENARIO(a_stop_with_a_shrink_and_a_growth, .fault = STOP, .handling = REVOKE,
         .shrinks_and_grows = true)
SCENARIO(a_stop_with_reconfiguration_across_hosts, .fault = STOP, .handling = REVOKE,
         .hosts = two_hosts)

SCENARIO(a_mismatch, .fault = MISMATCH, .handling = ABORT_ONLY)
SCENARIO(a_mismatch_across_hosts, .fault = MISMATCH, .hosts = two_hosts)
SCENARIO(a_mismatch_with_reconfiguration, .fault = MISMATCH, .handling = REVOKE)
SCENARIO(a_mismatch_with_reconfiguration_across_hosts, .fault = MISMATCH, .handling = REVOKE,
         .hosts = two_hosts)

static void every_combination(void) {
    if (!getenv("TEST_LONG")) {
        test_skip("it needs TEST_LONG=1");
    }
    for (enum fault fault = KILL; fault <= MISMATCH; fault++) {
        for (int way = END_PROCESS; way <= REVOKE + 1; way++) {
            struct scenario scenario = {.fault = fault,
                                        .handling =
                                            way > REVOKE ? REVOKE : (enum error_handling)way,
                                        .shrinks_and_grows = way > REVOKE};
            run_scenario(&scenario);
            scenario.hosts = two_hosts;
            run_scenario(&scenario);
            test_report_progress();
        }
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_death),
        CASE(a_death_across_hosts),
        CASE(deaths_with_reconfiguration),
        CASE(deaths_with_shrinks_across_hosts),
        CASE(a_death_before_a_put),
        CASE(a_stop),
        CASE(a_stop_across_hosts),
        CASE(a_stop_with_a_shrink_and_a_growth),
        CASE(a_stop_with_reconfiguration_across_hosts),
        CASE(a_mismatch),
        CASE(a_mismatch_across_hosts),
        CASE(a_mismatch_with_reconfiguration),
        CASE(a_mismatch_with_reconfiguration_across_hosts),
        CASE(every_combination),
    };
    return RUN_CASES(cases, argc, argv);
}
