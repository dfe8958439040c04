#include "transport/tcp/helpers.h"

#include "util/system.h"
#include "util/timeouts.h"

#include <sched.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t job_came = PTHREAD_COND_INITIALIZER;
static pthread_cond_t job_ended = PTHREAD_COND_INITIALIZER;
static TAILQ_HEAD(, helper_job) queue = TAILQ_HEAD_INITIALIZER(queue);
static atomic_int queued_jobs; /* it changes only under the lock, and orders nothing */
static int threads;
static int busy_threads;
static int sleeping_threads;
static int64_t failed_to_start_at;

static void lock_helpers(void) {
    pthread_mutex_lock(&lock);
}

static void unlock_helpers(void) {
    pthread_mutex_unlock(&lock);
}

static void enter_child(void) {
    TAILQ_INIT(&queue);
    atomic_store(&queued_jobs, 0);
    threads = busy_threads = sleeping_threads = 0;
    pthread_cond_init(&job_came, NULL);
    pthread_cond_init(&job_ended, NULL);
    unlock_helpers();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_helpers, unlock_helpers, enter_child);
}

bool helpers_are_wanted(void) {
    return atomic_load_explicit(&queued_jobs, memory_order_relaxed) > 0;
}

static void dequeue(struct helper_job *job) {
    TAILQ_REMOVE(&queue, job, in_queue);
    atomic_fetch_sub(&queued_jobs, 1);
    job->is_queued = false;
}

/* ---- A helper. These are called with the lock held. ---- */

/* Jobs come in bursts, and waking a thread takes about as long as a job does. */
static void stay_awake(void) {
    const int64_t until = clock_now() + HELPER_STAYS_AWAKE_FOR;
    while (TAILQ_EMPTY(&queue) && clock_now() < until) {
        unlock_helpers();
        while (!helpers_are_wanted() && clock_now() < until) {
            sched_yield();
        }
        lock_helpers();
    }
}

/* NULL if none has come within the limit. */
static struct helper_job *await_job(void) {
    stay_awake();
    const struct timespec deadline = clock_timespec(clock_now() + HELPER_IDLE_LIMIT);
    while (TAILQ_EMPTY(&queue)) {
        sleeping_threads++;
        const int error = pthread_cond_clockwait(&job_came, &lock, CLOCK_MONOTONIC, &deadline);
        sleeping_threads--;
        if (error != 0) {
            break;
        }
        stay_awake(); /* the job may have been withdrawn, and the next is likely to follow */
    }
    return TAILQ_FIRST(&queue);
}

static void run_job(struct helper_job *job) {
    struct doorbell *doorbell = job->doorbell;
    dequeue(job);
    busy_threads++;
    unlock_helpers();
    job->run(job);
    lock_helpers();
    busy_threads--;
    atomic_store(&job->is_handed_over, false);
    doorbell_wake(doorbell);
    pthread_cond_broadcast(&job_ended);
}

static void *helper_main(void *unused) {
    lock_helpers();
    for (struct helper_job *job; (job = await_job());) {
        run_job(job);
    }
    threads--;
    unlock_helpers();
    return unused;
}

/* ---- A job's owner ---- */

/* Owners do their own work where there is no thread, so a failure only costs speed. */
static void start_helper(void) {
    if (failed_to_start_at != 0 && clock_now() - failed_to_start_at < HELPER_RETRY_AFTER) {
        return;
    }
    pthread_t thread;
    if (thread_start(&thread, "rondo-socket", helper_main, NULL) != RONDO_OK) {
        failed_to_start_at = clock_now();
        return;
    }
    pthread_detach(thread);
    threads++;
}

bool helpers_hand_over(struct helper_job *job, int most_threads) {
    lock_helpers();
    const int jobs = atomic_load(&queued_jobs) + 1;
    if (jobs > threads - busy_threads && threads < most_threads) {
        start_helper();
    }
    const bool has_helper = threads > 0;
    const bool needs_sleeper = jobs > threads - busy_threads - sleeping_threads;
    if (has_helper) {
        atomic_store(&job->is_handed_over, true);
        job->handed_over_at = clock_now();
        job->is_queued = true;
        TAILQ_INSERT_TAIL(&queue, job, in_queue);
        atomic_store(&queued_jobs, jobs);
    }
    unlock_helpers();
    if (needs_sleeper) {
        pthread_cond_signal(&job_came);
    }
    return has_helper;
}

static bool take_back(struct helper_job *job) {
    if (!job->is_queued) {
        return false;
    }
    dequeue(job);
    atomic_store(&job->is_handed_over, false);
    return true;
}

bool helpers_withdraw(struct helper_job *job) {
    if (!helpers_are_wanted()) {
        return false;
    }
    lock_helpers();
    const bool was_queued = take_back(job);
    unlock_helpers();
    return was_queued;
}

void helpers_recall(struct helper_job *job) {
    lock_helpers();
    take_back(job);
    while (atomic_load(&job->is_handed_over)) {
        pthread_cond_wait(&job_ended, &lock);
    }
    unlock_helpers();
}
