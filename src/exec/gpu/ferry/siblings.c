/*
 * What ../siblings.c does for links, for the ferry: before a rank makes its stream wait for a load,
 * the ranks in its context get the time to post theirs. Ranks cut transfers differently, so a
 * transfer queue's position counts messages. The collectives' queue counts loads.
 */
#include "exec/gpu/ferry/state.h"
#include "exec/task.h"
#include "plan/plan.h"
#include "util/backoff.h"
#include "util/timeouts.h"

#include <stdlib.h>

struct position {
    _Atomic uint64_t posted;
    uint64_t after_berth[FERRY_BERTHS_PER_QUEUE]; /* what it was after the berth's latest load */
    uint64_t given_up_at; /* a sibling that is short of this gets no more time */
};

struct ferry_member {
    const struct segment *segment; /* stands for the communicator */
    cu_context context;
    const struct gpu_executor *executor;
    int sibling_count;
    struct ferry_member *next;
    struct position positions[]; /* collectives, then sends to each rank, then receives */
};

static pthread_mutex_t members_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ferry_member *members;

static bool are_siblings(const struct ferry_member *one, const struct ferry_member *other) {
    return one != other && one->segment == other->segment && one->context == other->context;
}

rondo_status ferry_siblings_join(struct gpu_executor *executor, const struct segment *segment) {
    const size_t queue_count = 1 + 2 * (size_t)executor->rank_count;
    struct ferry_member *member = calloc(1, sizeof *member + queue_count * sizeof(struct position));
    if (!member) {
        return fail_no_memory("a communicator");
    }
    member->segment = segment;
    member->context = executor->peers.context;
    member->executor = executor;
    executor->ferry->member = member;
    pthread_mutex_lock(&members_lock);
    for (struct ferry_member *other = members; other; other = other->next) {
        other->sibling_count += are_siblings(member, other);
        member->sibling_count += are_siblings(member, other);
    }
    member->next = members;
    members = member;
    pthread_mutex_unlock(&members_lock);
    return RONDO_OK;
}

void ferry_siblings_leave(struct ferry *ferry) {
    if (!ferry->member) {
        return;
    }
    pthread_mutex_lock(&members_lock);
    struct ferry_member **place = &members;
    while (*place != ferry->member) {
        place = &(*place)->next;
    }
    *place = ferry->member->next;
    pthread_mutex_unlock(&members_lock);
    free(ferry->member);
    ferry->member = NULL;
}

/* NULL if there is nobody to wait for, or to tell. */
static struct position *position_of(const struct gpu_queue *queue) {
    const struct gpu_executor *executor = queue->executor;
    const struct operation *operation = queue->tasks->operation;
    struct ferry_member *member = executor->ferry->member;
    if (member->sibling_count == 0 || executor->is_capturing) {
        return NULL;
    }
    return &member->positions[queue_number(operation->kind, operation->root, executor->rank_count)];
}

void ferry_siblings_after_post(const struct gpu_queue *queue, size_t load, size_t bytes) {
    struct position *position = position_of(queue);
    if (!position) {
        return;
    }
    const size_t messages = divide_up(max_size(bytes, 1), queue->executor->ferry->message_bytes);
    const uint64_t posted =
        atomic_load(&position->posted) + (queue->number == FERRY_COLLECTIVE_QUEUE ? 1 : messages);
    position->after_berth[load % FERRY_BERTHS_PER_QUEUE] = posted;
    atomic_store(&position->posted, posted);
}

/* The least position of the siblings that the queue needs, and that another thread drives. */
static uint64_t least_position(const struct gpu_queue *queue) {
    const struct gpu_executor *executor = queue->executor;
    const struct operation *operation = queue->tasks->operation;
    const bool is_transfer = kind_is_transfer(operation->kind);
    const enum kind opposite = operation->kind == KIND_SEND ? KIND_RECV : KIND_SEND;
    const size_t index =
        is_transfer ? queue_number(opposite, executor->rank, executor->rank_count) : 0;
    const void *group = atomic_load(&executor->ferry->group);
    uint64_t least = INT64_MAX;
    pthread_mutex_lock(&members_lock);
    for (const struct ferry_member *other = members; other; other = other->next) {
        const int rank = other->executor->rank;
        if (are_siblings(executor->ferry->member, other) &&
            (!is_transfer || rank == operation->root) &&
            !peer_is_gone(executor->peer_table, rank) &&
            atomic_load(&other->executor->ferry->group) != group) {
            least = min_size(least, atomic_load(&other->positions[index].posted));
        }
    }
    pthread_mutex_unlock(&members_lock);
    return least;
}

void ferry_siblings_before_wait(const struct gpu_queue *queue, size_t load) {
    struct position *position = position_of(queue);
    if (!position) {
        return;
    }
    const struct gpu_executor *executor = queue->executor;
    const bool must_wait =
        siblings_share_a_queue(executor, 1 + executor->ferry->member->sibling_count);
    const uint64_t posted = position->after_berth[load % FERRY_BERTHS_PER_QUEUE];
    const uint64_t buffered = queue->tasks->operation->kind == KIND_SEND ? LINK_DEPTH : 0;
    const uint64_t needed = posted - min_size(posted, buffered);
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    while (!peer_is_gone(executor->peer_table, executor->rank)) {
        const uint64_t least = least_position(queue);
        if (least >= needed || (!must_wait && least < position->given_up_at)) {
            return;
        }
        if (!must_wait && backoff.waited > SIBLINGS_COURTESY) {
            position->given_up_at = needed;
            return;
        }
        backoff_pause(&backoff);
    }
}
