/* What PyTorch's ProcessGroupNCCL2 does in a job without faults. Rondo must have nothing to say. */
#include "clients/torch_job.h"
#include "support/capture.h"
#include "support/gpu.h"

#include <stdlib.h>

enum {
    COUNT = 3001,
    BUSY_WATCHDOG_MS = 5 /* so that it polls during every step */
};

static const char two_hosts[] = "0011";

static struct group *connect_group(struct torch_job *job, int process) {
    struct group_options options = *(const struct group_options *)job->argument;
    options.store = &job->store;
    options.watchdog_period_ms = BUSY_WATCHDOG_MS;
    struct group *group = group_new(&options);
    CHECK_TORCH(group);
    CHECK_TORCH(options.error_handling == REVOKE ? group_reconfigure(group, &all_processes, process)
                                                 : group_connect(group, &all_processes, process));
    return group;
}

static void run_quiet_job(void (*body)(struct torch_job *, int), const char *hosts,
                          struct group_options options) {
    const struct torch_job *job =
        torch_job_run(&(struct torch_job){.body = body, .argument = &options, .hosts = hosts});
    for (int process = 0; process < JOB_SIZE; process++) {
        const char *text = torch_job_stderr(job, process);
        CHECK_THAT(job->wait_statuses[process] == 0 &&
                       occurrences(text, "\n") == occurrences(text, "share GPU"),
                   "process %d ended with status %#x, and wrote: %s", process,
                   (unsigned)job->wait_statuses[process], text);
    }
}

/* ---- Operations ---- */

static int sum_of_ranks(const struct group *group) {
    return group->size * (group->size - 1) / 2;
}

static void check_all_reduce(struct group *group, int factor) {
    float *tensor = tensor_new(COUNT);
    tensor_fill(tensor, COUNT, group->rank, 1);
    CHECK_TORCH(work_wait(torch_all_reduce(group, tensor, COUNT, (float)factor, true)));
    tensor_check(tensor, COUNT, factor * sum_of_ranks(group), factor * group->size);
    tensor_free(tensor);
}

static void check_rooted_operations(struct group *group) {
    float *tensor = tensor_new_in_pool(COUNT);
    tensor_fill(tensor, COUNT, group->rank, 1);
    CHECK_TORCH(work_wait(torch_reduce(group, tensor, COUNT, 1)));
    CHECK_TORCH(work_wait(torch_broadcast(group, tensor, COUNT, 1)));
    tensor_check(tensor, COUNT, sum_of_ranks(group), group->size);
    tensor_free(tensor);
}

static float *block_of(float *tensor, int rank) {
    return tensor + (size_t)rank * COUNT;
}

/* As FSDP gathers its parameters and scatters its gradients, in place. */
static void check_sharded_operations(struct group *group) {
    float *whole = tensor_new((size_t)group->size * COUNT);
    float *exchanged = tensor_new((size_t)group->size * COUNT);
    float *shard = block_of(whole, group->rank);
    tensor_fill(shard, COUNT, group->rank, 1);
    CHECK_TORCH(work_wait(torch_all_gather_single(group, whole, shard, COUNT)));
    CHECK_TORCH(work_wait(torch_all_to_all_single(group, exchanged, whole, COUNT)));
    for (int rank = 0; rank < group->size; rank++) {
        tensor_check(block_of(whole, rank), COUNT, rank, 1);
        tensor_check(block_of(exchanged, rank), COUNT, group->rank, 1);
    }
    CHECK_TORCH(work_wait(torch_reduce_scatter_single(group, shard, whole, COUNT)));
    tensor_check(shard, COUNT, group->size * group->rank, group->size);
    tensor_free(exchanged);
    tensor_free(whole);
}

/* Its tensor for rank r has (r + shift) % 3 times COUNT elements, so some are empty and NULL. */
static struct tensor_list uneven_list_new(const struct group *group, int shift, int base) {
    struct tensor_list list = {0};
    for (int rank = 0; rank < group->size; rank++) {
        list.counts[rank] = (size_t)((rank + shift) % 3) * COUNT;
        list.tensors[rank] = tensor_new(list.counts[rank]);
        tensor_fill(list.tensors[rank], list.counts[rank], base + rank, 1);
    }
    return list;
}

static void list_free(const struct tensor_list *list) {
    for (int rank = 0; rank < TORCH_MOST_RANKS; rank++) {
        tensor_free(list->tensors[rank]);
    }
}

static void check_uneven_collectives(struct group *group) {
    const int size = group->size;
    const struct tensor_list list = uneven_list_new(group, 0, group->rank);
    float *own = tensor_new(list.counts[group->rank]);
    CHECK_TORCH(work_wait(torch_reduce_scatter(group, own, &list, 2)));
    CHECK_TORCH(work_wait(torch_all_gather(group, &list, own)));
    for (int rank = 0; rank < size; rank++) {
        tensor_check(list.tensors[rank], list.counts[rank], 2 * (sum_of_ranks(group) + size * rank),
                     2 * size);
    }
    tensor_free(own);
    list_free(&list);
}

static void check_uneven_all_to_all(struct group *group) {
    const struct tensor_list inputs = uneven_list_new(group, group->rank, 10 * group->rank);
    const struct tensor_list outputs = uneven_list_new(group, group->rank, -100);
    CHECK_TORCH(work_wait(torch_all_to_all(group, &outputs, &inputs)));
    for (int peer = 0; peer < group->size; peer++) {
        tensor_check(outputs.tensors[peer], outputs.counts[peer], 10 * peer + group->rank, 1);
    }
    list_free(&inputs);
    list_free(&outputs);
}

/* The sends use the group's own communicator, between its collectives. */
static void check_pipeline(struct group *group) {
    float *tensor = tensor_new(COUNT);
    tensor_fill(tensor, COUNT, 7 + group->rank, 1);
    if (group->rank > 0) {
        CHECK_TORCH(work_wait(torch_recv(group, tensor, COUNT, group->rank - 1)));
    }
    if (group->rank + 1 < group->size) {
        CHECK_TORCH(work_wait(torch_send(group, tensor, COUNT, group->rank + 1)));
    }
    tensor_check(tensor, COUNT, 7, 1);
    CHECK_TORCH(torch_barrier(group));
    tensor_free(tensor);
}

/* Each rank puts its first block into the next one's second, once that has signalled for it. */
static void check_puts(struct group *group) {
    const int next = (group->rank + 1) % group->size;
    const int previous = (group->rank + group->size - 1) % group->size;
    float *segment = tensor_new_in_pool(2 * COUNT);
    ncclWindow_t window = allocator_make_window(group, segment);
    for (int round = 0; round < 2; round++) {
        tensor_fill(segment, COUNT, 10 * round + group->rank + 1, 1);
        CHECK_TORCH(work_wait(torch_signal(group, previous)));
        CHECK_TORCH(work_wait(torch_wait_signal(group, next)));
        CHECK_TORCH(work_wait(torch_put(group, segment, COUNT, next, window, COUNT)));
        CHECK_TORCH(work_wait(torch_wait_signal(group, previous)));
        tensor_check(segment + COUNT, COUNT, 10 * round + previous + 1, 1);
    }
    CHECK_TORCH(torch_barrier(group));
    tensor_free(segment);
}

/* The capture allocates, and the watchdog polls meanwhile. */
static void check_graph(struct group *group) {
    torch_current_stream = gpu_stream_new();
    gpu_capture_begin(torch_current_stream);
    float *tensor = tensor_new(COUNT);
    CHECK_TORCH(work_wait(torch_all_reduce(group, tensor, COUNT, 1, true)));
    void *graph = gpu_capture_end(torch_current_stream);
    for (int replay = 0; replay < 2; replay++) {
        tensor_fill(tensor, COUNT, group->rank + replay, 1);
        GPU(cuGraphLaunch, graph, torch_current_stream);
        tensor_check(tensor, COUNT, sum_of_ranks(group) + replay * group->size, group->size);
    }
    GPU(cuGraphExecDestroy, graph);
    tensor_free(tensor);
    torch_current_stream = NULL;
}

/* The watchdog polls meanwhile, the allocator registers, and a work is still under way. */
static void check_suspension(struct group *group) {
    uint64_t stats[4];
    float *tensor = tensor_new_in_pool(COUNT);
    allocator_make_window(group, tensor);
    tensor_fill(tensor, COUNT, group->rank, 1);
    struct work *work = torch_all_reduce(group, tensor, COUNT, 1, true);
    CHECK_TORCH(group_suspend(group));
    CHECK_TORCH(group_memory_stats(group, stats));
    CHECK(stats[ncclStatGpuMemSuspended] == 1 && stats[ncclStatGpuMemSuspend] > 0);
    CHECK_EQUAL(stats[ncclStatGpuMemSuspend] + stats[ncclStatGpuMemPersist],
                stats[ncclStatGpuMemTotal]);
    tensor_free(tensor_new(COUNT));
    CHECK_TORCH(group_resume(group));
    CHECK_TORCH(group_memory_stats(group, stats));
    CHECK_EQUAL(stats[ncclStatGpuMemSuspended], 0);
    CHECK_TORCH(work_wait(work));
    CHECK_TORCH(work_wait(torch_all_reduce(group, tensor, COUNT, 1, true)));
    tensor_check(tensor, COUNT, group->size * sum_of_ranks(group), group->size * group->size);
    tensor_free(tensor);
}

static void make_every_operation(struct torch_job *job, int process) {
    float *older_than_the_group = tensor_new(COUNT);
    struct group *group = connect_group(job, process);
    check_all_reduce(group, 1);
    check_all_reduce(group, 3);
    check_rooted_operations(group);
    check_sharded_operations(group);
    check_uneven_collectives(group);
    check_uneven_all_to_all(group);
    check_pipeline(group);
    check_puts(group);
    check_graph(group);
    if (job->hosts || is_full_run()) { /* on one host the simulator has much memory to save */
        check_suspension(group);
    }
    CHECK_TORCH(group_destroy(group));
    tensor_free(older_than_the_group);
}

static void operations_in_deterministic_mode(void) {
    setenv("NCCL_ALGO", "^NVLS", 1);
    run_quiet_job(make_every_operation, NULL, (struct group_options){0});
}

static void operations_across_hosts_with_encryption(void) {
    run_quiet_job(make_every_operation, two_hosts,
                  (struct group_options){.error_handling = REVOKE,
                                         .encryption_key = "a key of more than thirty-two bytes"});
}

/* ---- Groups from groups ---- */

static void check_split(struct group *parent) {
    static const int ranks[] = {3, 0, 2};
    struct group *child;
    CHECK_TORCH(group_split(parent, ranks, LENGTH(ranks), &child));
    if (child) {
        CHECK_EQUAL(ranks[child->rank], parent->rank);
        check_all_reduce(child, 1);
    }
    check_all_reduce(parent, 1);
    CHECK_TORCH(!child || group_destroy(child));
}

/* As shrink_group, which destroys the parent. The last rank just leaves. */
static struct group *drop_last_rank(struct group *parent, int flags) {
    struct group *child = NULL;
    if (parent->rank != parent->size - 1) {
        child = group_shrink(parent, parent->size - 1, flags);
        CHECK_TORCH(child);
    }
    CHECK_TORCH(group_destroy(parent));
    if (child) {
        check_all_reduce(child, 1);
    }
    return child;
}

static void split_and_shrink(struct torch_job *job, int process) {
    struct group *group = connect_group(job, process);
    check_split(group);
    group = drop_last_rank(group, NCCL_SHRINK_DEFAULT);
    if (group) {
        /* A shrink that aborts ends what its peers still need of this rank. */
        pthread_barrier_wait(&job->barrier_of_all_but_one);
        group = drop_last_rank(group, NCCL_SHRINK_ABORT);
    }
    CHECK_TORCH(!group || group_destroy(group));
}

static void splits_and_shrinks(void) {
    run_quiet_job(split_and_shrink, NULL, (struct group_options){0});
}

static void splits_and_shrinks_across_hosts_without_blocking(void) {
    run_quiet_job(split_and_shrink, two_hosts, (struct group_options){.is_nonblocking = true});
}

/* Each rank moves on as soon as its own work is complete. */
static void reconfigure_a_healthy_group(struct torch_job *job, int process) {
    static const struct membership generations[] = {
        {.generation = 1, .size = 4, .processes = {3, 2, 1, 0}},
        {.generation = 2, .size = 4, .processes = {2, 0, 3, 1}, .kept = 2},
        {.generation = 3, .size = 4, .processes = {2, 3, 1, 0}, .kept = 3}};
    struct group *group = connect_group(job, process);
    for (size_t i = 0; i < LENGTH(generations); i++) {
        check_all_reduce(group, 1);
        CHECK_TORCH(group_reconfigure(group, &generations[i], process));
    }
    check_all_reduce(group, 1);
    CHECK_TORCH(group_destroy(group));
}

static void reconfigurations(void) {
    run_quiet_job(reconfigure_a_healthy_group, NULL,
                  (struct group_options){.error_handling = REVOKE});
}

static void reconfigurations_across_hosts(void) {
    run_quiet_job(reconfigure_a_healthy_group, two_hosts,
                  (struct group_options){.error_handling = REVOKE});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(operations_in_deterministic_mode),
        CASE(operations_across_hosts_with_encryption),
        CASE(splits_and_shrinks),
        CASE(splits_and_shrinks_across_hosts_without_blocking),
        CASE(reconfigurations),
        CASE(reconfigurations_across_hosts),
    };
    return RUN_CASES(cases, argc, argv);
}
