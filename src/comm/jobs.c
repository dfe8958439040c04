#include "comm/jobs.h"

#include "comm/group.h"
#include "comm/health.h"
#include "comm/sweep.h"
#include "progress/request.h"
#include "trace/states.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* Up to this, doing the work costs a caller about as much as waking the proxy. */
#define SMALL_JOB_BYTES (64 * KIB)

/* The first to fail writes `text`, and then counts its task off. The last to do that reads it. */
struct job {
    rondo_request *request;
    atomic_size_t unfinished;
    _Atomic rondo_status status;
    char *text;
    char *memory; /* which its tasks use */
    struct job *next_done;
    struct task tasks[];
};

/* One communicator's share of all jobs. It belongs to the holder of the proxy's turn. */
struct jobs {
    struct sweep sweep;
    const rondo_comm *comm;
    size_t ended_tasks; /* in this turn */
    struct job *first_done;
    struct job *last_done;
    struct task *lanes[];
};

/* Returns whether that was the job's last task. */
static bool count_off(struct job *job, rondo_status status) {
    rondo_status none = RONDO_OK;
    if (status != RONDO_OK && atomic_compare_exchange_strong(&job->status, &none, status)) {
        job->text = strdup(rondo_last_error());
    }
    if (atomic_fetch_sub(&job->unfinished, 1) > 1) {
        return false;
    }
    request_set_result(job->request, atomic_load(&job->status), job->text);
    return true;
}

static void retire(struct job *job) {
    rondo_request *request = job->request;
    free(job->text);
    free(job->memory);
    free(job);
    request_let_go(request);
}

static void end_task(struct sweep *sweep, struct task *task, rondo_status status) {
    struct jobs *jobs = (struct jobs *)sweep;
    struct job *job = task->job;
    jobs->ended_tasks++;
    if (count_off(job, status)) {
        *(jobs->first_done ? &jobs->last_done->next_done : &jobs->first_done) = job;
        jobs->last_done = job;
    }
}

/* The user's thread may have queued more work just before it blocked. */
static bool is_settled(const struct sweep *sweep) {
    const rondo_comm *comm = ((const struct jobs *)sweep)->comm;
    bool user_is_blocked = atomic_load(&comm->jobs_are_awaited);
    for (size_t i = 0; i < sweep->lane_count; i++) {
        for (const struct task *task = sweep->lanes[i]; task && !user_is_blocked;
             task = task->next_in_lane) {
            user_is_blocked = request_blocks_its_maker(task->job->request);
        }
    }
    return user_is_blocked && !proxy_has_queued_work(comm->proxy);
}

static void append_queued(struct proxy *proxy, struct sweep *sweep) {
    int64_t start = 0;
    uint64_t added = 0;
    for (struct task *lane = proxy_dequeue(proxy); lane; lane = proxy_dequeue(proxy)) {
        start = added++ == 0 ? trace_time() : start;
        sweep_append(sweep, lane);
    }
    trace_since(start, EVENT_APPEND, added);
}

/*
 * Works until a task ends or the deadline passes, but looks at least once. Then it ends the turn,
 * so that callbacks may do anything, even destroy the communicator.
 */
static void use_turn(struct proxy *proxy, int64_t deadline) {
    struct jobs *jobs = ((rondo_comm *)proxy->owner)->jobs;
    struct sweep *sweep = &jobs->sweep;
    for (;;) {
        append_queued(proxy, sweep);
        const bool advanced = sweep_advance(sweep);
        if (jobs->ended_tasks > 0 || sweep->lane_count == 0 || deadline == 0) {
            break;
        }
        const int64_t time_left = deadline == INT64_MAX ? INT64_MAX : deadline - clock_now();
        if (time_left <= 0) {
            break;
        }
        if (!advanced) {
            sweep_pause(sweep, time_left);
        }
    }
    struct job *done = jobs->first_done;
    const size_t ended_tasks = jobs->ended_tasks;
    jobs->first_done = NULL;
    jobs->ended_tasks = 0;
    proxy_end_turn(proxy, ended_tasks);
    while (done) {
        struct job *next = done->next_done;
        retire(done);
        done = next;
    }
}

static void serve(struct proxy *proxy) {
    use_turn(proxy, INT64_MAX);
}

static bool try_to_work(struct proxy *proxy, int64_t deadline) {
    const bool has_turn = proxy_take_turn(proxy);
    if (has_turn) {
        use_turn(proxy, deadline);
    }
    return has_turn;
}

static void help(void *proxy, rondo_request *request, int64_t deadline) {
    if (group_is_open()) {
        proxy_hurry(proxy); /* a callback's calls would join this thread's group */
        return;
    }
    while (try_to_work(proxy, deadline)) {
        if (request_is_done(request) || (deadline != INT64_MAX && clock_now() >= deadline)) {
            return;
        }
    }
    if (deadline != 0) {
        proxy_ask_for_turn(proxy);
    }
}

/* One look at a large job can take long, and a test must not. */
static void help_unless_testing(void *proxy, rondo_request *request, int64_t deadline) {
    if (deadline != 0) {
        help(proxy, request, deadline);
    }
}

static void hurry(void *proxy) {
    proxy_hurry(proxy);
}

static void release(void *proxy) {
    proxy_release(proxy);
}

static const struct request_worker small_job_worker = {
    .help = help, .hurry = hurry, .release = release};
static const struct request_worker large_job_worker = {
    .help = help_unless_testing, .hurry = hurry, .release = release};

static rondo_status open_jobs(rondo_comm *comm) {
    if (!comm->jobs) {
        const size_t most_lanes = 1 + 2 * (size_t)comm->rank_count;
        struct jobs *jobs = calloc(1, sizeof *jobs + most_lanes * sizeof(struct task *));
        if (!jobs) {
            return fail_no_memory("a request");
        }
        jobs->sweep =
            (struct sweep){.lanes = jobs->lanes, .end_task = end_task, .is_settled = is_settled};
        jobs->comm = comm;
        comm->jobs = jobs;
    }
    return proxy_start(comm->proxy, serve);
}

static void refuse_lane(struct job *job, const rondo_comm *comm, size_t task_count) {
    rondo_status status = comm_status(comm);
    if (status == RONDO_OK) {
        status = fail(RONDO_ERROR_USAGE, "comm was destroyed while a group used it");
    }
    while (task_count-- > 0) {
        count_off(job, status);
    }
}

static size_t copy_lane(const struct task *lane, struct job *job, struct task *copies) {
    size_t count = 0;
    for (const struct task *task = lane; task; task = task->next_in_lane, count++) {
        copies[count].comm = task->comm;
        copies[count].operation = task->operation;
        note_queueing(&copies[count].operation);
        copies[count].next_in_lane = task->next_in_lane ? &copies[count + 1] : NULL;
        copies[count].job = job;
        copies[count].timeout = task->comm->options.settings.timeout;
        copies[count].is_signed = false;
    }
    copies->last_in_lane = &copies[count - 1];
    return count;
}

static void enqueue_lane(struct job *job, struct task *lane, size_t task_count) {
    rondo_comm *comm = lane->comm;
    atomic_fetch_add(&job->unfinished, task_count);
    enum proxy_answer answer;
    do {
        answer = proxy_enqueue(comm->proxy, lane, task_count);
        doorbell_wake(&comm->entry->caller_doorbell);
        if (answer == PROXY_FULL && !try_to_work(comm->proxy, 0)) {
            sched_yield();
        }
    } while (answer == PROXY_FULL);
    if (answer == PROXY_STOPPED) {
        refuse_lane(job, comm, task_count);
    }
}

struct survey {
    struct proxy *only_proxy; /* NULL unless there is exactly one communicator */
    size_t task_count;
    bool is_small;
};

static struct survey survey_lanes(struct task *const *lanes, size_t lane_count) {
    struct survey survey = {.only_proxy = lane_count > 0 ? lanes[0]->comm->proxy : NULL};
    size_t bytes = 0;
    for (size_t i = 0; i < lane_count; i++) {
        if (lanes[i]->comm != lanes[0]->comm) {
            survey.only_proxy = NULL;
        }
        for (const struct task *task = lanes[i]; task; task = task->next_in_lane) {
            bytes += max_size(task->operation.input_bytes, task->operation.output_bytes);
            survey.task_count++;
        }
    }
    survey.is_small = bytes <= SMALL_JOB_BYTES;
    return survey;
}

static rondo_status new_job(const struct survey *survey, struct job **job) {
    struct job *made = malloc(sizeof *made + survey->task_count * sizeof *made->tasks);
    if (!made) {
        return fail_no_memory("a request");
    }
    *made = (struct job){.unfinished = 1}; /* until every lane is queued */
    const struct request_worker *worker = survey->is_small ? &small_job_worker : &large_job_worker;
    const rondo_status status =
        request_new(&made->request, survey->only_proxy ? worker : NULL, survey->only_proxy);
    if (status != RONDO_OK) {
        free(made);
        return status;
    }
    if (survey->only_proxy) {
        proxy_retain(survey->only_proxy);
    }
    *job = made;
    return RONDO_OK;
}

static rondo_status start(struct task **lanes, size_t lane_count, bool is_awaited, char **memory,
                          rondo_request **request) {
    for (size_t i = 0; i < lane_count; i++) {
        RETURN_IF_FAILED(open_jobs(lanes[i]->comm));
    }
    const struct survey survey = survey_lanes(lanes, lane_count);
    struct job *job;
    RETURN_IF_FAILED(new_job(&survey, &job));
    *request = job->request;
    job->memory = *memory;
    *memory = NULL;

    const bool caller_starts =
        survey.only_proxy && survey.is_small && !proxy_is_busy(survey.only_proxy);
    const bool needs_proxy = !survey.only_proxy || (!survey.is_small && !is_awaited);
    struct task *copies = job->tasks;
    for (size_t i = 0; i < lane_count; i++) {
        const size_t task_count = copy_lane(lanes[i], job, copies);
        enqueue_lane(job, copies, task_count);
        copies += task_count;
        if (needs_proxy) {
            proxy_hurry(lanes[i]->comm->proxy);
        }
    }
    if (count_off(job, RONDO_OK)) {
        retire(job);
    } else if (caller_starts) {
        try_to_work(survey.only_proxy, 0);
    }
    return RONDO_OK;
}

rondo_status jobs_start(struct task **lanes, size_t lane_count, char **memory,
                        rondo_request **request) {
    return start(lanes, lane_count, false, memory, request);
}

/* While the proxy's thread does the work, only this one can see that it is interrupted. */
static void watch_for_interrupts(rondo_request *request, struct task **lanes, size_t lane_count) {
    const double seconds = 0.02;
    while (rondo_request_wait(request, seconds, RONDO_WAIT_AGAIN) == RONDO_IN_PROGRESS) {
        if (stall_is_interrupted()) {
            for (size_t i = 0; i < lane_count; i++) {
                stall_fail_as_interrupted(lanes[i]->comm, "a call behind a request");
            }
            return;
        }
    }
}

rondo_status jobs_run_lanes(struct task **lanes, size_t lane_count) {
    rondo_request *request;
    char *no_memory = NULL;
    RETURN_IF_FAILED(start(lanes, lane_count, true, &no_memory, &request));
    if (stall_may_be_interrupted()) {
        watch_for_interrupts(request, lanes, lane_count);
    }
    const rondo_status status = rondo_request_wait(request, RONDO_NO_TIMEOUT, 0);
    rondo_request_free(request);
    return status;
}

rondo_status jobs_run_call(rondo_comm *comm, const struct operation *operation) {
    struct task task = {.comm = comm, .operation = *operation};
    struct task *lane = &task;
    /* An abort waits for the job instead. It may come from a callback that runs on this thread. */
    comm_retain(comm);
    handle_drop_hazard(comm->handle);
    const rondo_status status = jobs_run_lanes(&lane, 1);
    comm_release(comm);
    return status;
}

/* This may be the proxy's thread, in a callback, so it cannot leave the work to that thread. */
void jobs_finish(rondo_comm *comm) {
    struct backoff backoff = backoff_start(NULL, MILLISECOND, true);
    atomic_store(&comm->jobs_are_awaited, true);
    while (!comm->is_ferried && proxy_is_busy(comm->proxy)) {
        if (!try_to_work(comm->proxy, INT64_MAX)) {
            backoff_pause(&backoff);
        }
    }
}
