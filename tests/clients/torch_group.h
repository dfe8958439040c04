/*
 * A client that makes the calls of PyTorch's ProcessGroupNCCL2 (2.14 to 2.16), in its order and
 * from its threads, and accepts only the results that it accepts. It knows nothing but nccl.h.
 *
 * Where PyTorch raises, a function here returns NULL or false, and torch_exception has the text.
 * Tensors are arrays of floats.
 */
#pragma once

#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/queue.h>

enum {
    TORCH_MOST_RANKS = 8,
    TORCH_MOST_GENERATIONS = 8
};

/* What the watchdog does about a failure. The first three are TORCH_NCCL_ASYNC_ERROR_HANDLING. */
enum error_handling {
    END_PROCESS,           /* 3, the default */
    ABORT_AND_END_PROCESS, /* 1, which torchrun sets */
    ABORT_ONLY,            /* 2 */
    REVOKE                 /* enable_reconfigure=True */
};

/* It stands for the TCPStore, and lies in memory that the ranks share. */
struct store {
    atomic_bool is_set[TORCH_MOST_GENERATIONS];
    ncclUniqueId ids[TORCH_MOST_GENERATIONS];
};

struct group_options {
    struct store *store;
    enum error_handling error_handling;
    int watchdog_period_ms; /* 0 means PyTorch's, which is a second */
    bool is_nonblocking;
    const char *encryption_key;
};

/* The ranks of a communicator that a group makes. */
struct membership {
    int generation; /* each communicator of a job has its own */
    int size;
    int processes[TORCH_MOST_RANKS]; /* a name for each rank that stays the same in the job */
    /*
     * With TORCH_NCCL2_RECONFIGURE_SHRINK_GROW=1, so many come first and share the old
     * communicator, which they shrink and grow. With 0, all start afresh.
     */
    int kept;
};

enum work_status {
    WORK_PENDING,
    WORK_COMPLETED,
    WORK_FAILED,
    WORK_TIMED_OUT
};

struct work {
    struct group *group;
    cudaStream_t stream;
    void *start_event;
    void *end_event;
    enum work_status status; /* under the group's lock */
    TAILQ_ENTRY(work) link;
};

struct group {
    struct group_options options;
    struct membership members;
    _Atomic(ncclComm_t) comm;
    int rank;
    int size;
    void *context;
    cudaStream_t internal_stream;
    void *dependency_event;
    float *barrier_tensor;

    pthread_t watchdog;
    bool has_watchdog;
    pthread_mutex_t failure_lock; /* held while the communicator is revoked or aborted */
    bool is_revoked;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t watchdog_wake;
    bool watchdog_must_stop;
    enum work_status failure; /* WORK_PENDING while there is none */
    TAILQ_HEAD(, work) works;
};

/* The stream on which the program computes. It starts as the legacy default stream. */
extern cudaStream_t torch_current_stream;

/* The text of this thread's latest exception. */
const char *torch_exception(void);

/* ---- torch_group.c: the life cycle ---- */

/* With REVOKE the group has no communicator until it is first reconfigured. */
struct group *group_new(const struct group_options *options);
bool group_connect(struct group *group, const struct membership *members, int process);
bool group_reconfigure(struct group *group, const struct membership *members, int process);

/* A rank that is not in `ranks` takes part, and gets no child. */
bool group_split(struct group *parent, const int *ranks, int count, struct group **child);
struct group *group_shrink(struct group *parent, int excluded, int flags);

/* They do not wait for the group's work. */
bool group_suspend(struct group *group);
bool group_resume(struct group *group);

/* It fills the array in the order of ncclCommMemStat_t. */
bool group_memory_stats(struct group *group, uint64_t stats[4]);

/* As destroy_process_group. It frees the group, even if it raises. */
bool group_destroy(struct group *group);

/* ---- torch_work.c: works and the watchdog ---- */

/* Whether the result is ncclSuccess. If not, it raises. */
bool torch_check(ncclComm_t comm, ncclResult_t result, const char *what);

/* Likewise, but first it polls for as long as the result is ncclInProgress. */
bool torch_await(ncclComm_t comm, ncclResult_t result, const char *what);

/* Raises if the group has failed. Every operation begins with it. */
bool group_check(struct group *group);

/* An operation's calls go between these two, on the work's stream. The group owns the work. */
struct work *work_begin(struct group *group, bool is_async);
struct work *work_end(struct work *work, ncclResult_t result, const char *what);

/* As work.wait(): the current stream waits, and the CPU does not. */
bool work_wait(struct work *work);

/* Gives the outcome so far. Only the output of a completed work is a result. */
enum work_status work_poll(struct work *work);

/* Does what the end of its timeout does, so that a test need not depend on a clock. */
void work_expire(struct work *work);

/* Waits until no work is pending, frees them all, and tells whether the group is without failure.
 */
bool works_finish(struct group *group);

void watchdog_start(struct group *group);
void watchdog_stop(struct group *group);

/* These two are how a group gives up its communicator. */
void group_revoke(struct group *group);
void group_abort(struct group *group);

/* ---- torch_memory.c: the caching allocator, and its hook ---- */

/* Each is a segment, which is registered with every group. The pool's are from ncclMemAlloc. */
float *tensor_new(size_t count);
float *tensor_new_in_pool(size_t count);
void tensor_free(float *tensor);

/* Every rank makes a pool's segment a window, which lasts until it is freed or the group ends. */
ncclWindow_t allocator_make_window(struct group *group, float *tensor);

void allocator_attach(struct group *group);
void allocator_detach(struct group *group);

/* ---- torch_operations.c ---- */

/* PyTorch passes a factor of 1 as ncclSum, and any other as an operator that lasts for one call. */
struct work *torch_all_reduce(struct group *group, float *tensor, size_t count, float factor,
                              bool is_async);
struct work *torch_broadcast(struct group *group, float *tensor, size_t count, int root);
struct work *torch_reduce(struct group *group, float *tensor, size_t count, int root);
struct work *torch_all_gather_single(struct group *group, float *output, const float *input,
                                     size_t count);
struct work *torch_reduce_scatter_single(struct group *group, float *output, const float *input,
                                         size_t count);
struct work *torch_all_to_all_single(struct group *group, float *output, const float *input,
                                     size_t count);

/* Lists of tensors, one for each rank, which may be empty or differ in length. */
struct tensor_list {
    float *tensors[TORCH_MOST_RANKS];
    size_t counts[TORCH_MOST_RANKS];
};

struct work *torch_all_gather(struct group *group, const struct tensor_list *outputs,
                              const float *input);
struct work *torch_reduce_scatter(struct group *group, float *output,
                                  const struct tensor_list *inputs, float factor);
struct work *torch_all_to_all(struct group *group, const struct tensor_list *outputs,
                              const struct tensor_list *inputs);

struct work *torch_send(struct group *group, const float *tensor, size_t count, int peer);
struct work *torch_recv(struct group *group, float *tensor, size_t count, int peer);

/* The offset counts elements. Each put and each signal satisfies one wait. */
struct work *torch_put(struct group *group, const float *tensor, size_t count, int peer,
                       ncclWindow_t window, size_t offset);
struct work *torch_signal(struct group *group, int peer);
struct work *torch_wait_signal(struct group *group, int peer);

/* It blocks the CPU. */
bool torch_barrier(struct group *group);
