#include "keyed/replicas.h"

#include "util/backoff.h"
#include "util/log.h"
#include "util/timeouts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* All ranks of one communicator. */
struct shared_comm {
    int count;
    int devices[MAX_RANKS];
    rondo_comm *comms[MAX_RANKS];
    struct coordinator *coordinators[MAX_RANKS];
    int users;
    TAILQ_ENTRY(shared_comm) in_registry;
};

/* An index joins it once. If it comes again, that is for the next group of this name. */
struct replica_group {
    TAILQ_HEAD(, replica) replicas; /* those that are open, by index; there is always one */
    struct rank_set indices;
    uint64_t number;
    struct shared_comm *shared;
    uint32_t scope;
    struct submissions closings; /* one for each rank, made early so that failing cannot fail */
    struct failure failure;
    bool is_disputed; /* it failed since its replicas disagree, and none has aborted */
    TAILQ_ENTRY(replica_group) in_registry;
};

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
/* Those of one name are in the order of their numbers. */
static TAILQ_HEAD(, replica_group) groups = TAILQ_HEAD_INITIALIZER(groups);
static TAILQ_HEAD(, shared_comm) shared_comms = TAILQ_HEAD_INITIALIZER(shared_comms);
static uint32_t latest_scope;

static void forget_all(void) {
    pthread_mutex_init(&registry_lock, NULL);
    TAILQ_INIT(&groups);
    TAILQ_INIT(&shared_comms);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_all);
}

static bool has_failed(const struct replica_group *group) {
    return group->failure.status != RONDO_OK;
}

static bool is_named_like(const struct replica_group *group, const struct replica *replica) {
    return strcmp(TAILQ_FIRST(&group->replicas)->name, replica->name) == 0;
}

/* The open replica with that index or else the next higher, or NULL. */
static struct replica *replica_from(const struct replica_group *group, int index) {
    struct replica *open = TAILQ_FIRST(&group->replicas);
    while (open && open->index < index) {
        open = TAILQ_NEXT(open, in_group);
    }
    return open;
}

static bool has_open_index(const struct replica_group *group, int index) {
    const struct replica *open = replica_from(group, index);
    return open && open->index == index;
}

/* ---- Shared communicators ---- */

static struct coordinator *find_failed(const struct shared_comm *shared) {
    for (int rank = 0; rank < shared->count; rank++) {
        if (atomic_load(&shared->coordinators[rank]->has_failed)) {
            return shared->coordinators[rank];
        }
    }
    return NULL;
}

/* If a rank has failed, gives its error and aborts all, which lets held streams go. */
static bool shared_comm_abort_if_failed(const struct shared_comm *shared, struct failure *failure) {
    struct coordinator *failed = find_failed(shared);
    if (!failed) {
        return false;
    }
    coordinator_recall(failed, false, failure);
    for (int rank = 0; rank < shared->count; rank++) {
        coordinator_abort(shared->coordinators[rank], failure->text);
    }
    return true;
}

/* It waits for threads that run callbacks, so hold no lock. It takes NULL too. */
static void shared_comm_destroy(struct shared_comm *shared) {
    if (!shared) {
        return;
    }
    for (int rank = 0; rank < shared->count; rank++) {
        rondo_comm *comm;
        if (shared->comms[rank] && comm_acquire(shared->comms[rank], &comm) == RONDO_OK) {
            comm_destroy_now(comm); /* even if this thread has an open group */
            comm_release(comm);
        }
    }
    free(shared);
}

/* So that a failed set-up shows now, and is never cached. */
static rondo_status await_coordinators(const struct shared_comm *shared) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    for (int rank = 0; rank < shared->count; rank++) {
        while (!atomic_load(&shared->coordinators[rank]->has_met_all)) {
            struct failure failure;
            if (shared_comm_abort_if_failed(shared, &failure)) {
                status_remember(failure.text);
                return failure.status;
            }
            backoff_pause(&backoff);
        }
    }
    return RONDO_OK;
}

static rondo_status set_up(struct shared_comm *shared, const int *devices) {
    memcpy(shared->devices, devices, (size_t)shared->count * sizeof *devices);
    const rondo_status status = rondo_comm_create_all(shared->comms, shared->count, devices);
    if (status > RONDO_IN_PROGRESS) {
        return status;
    }
    for (int rank = 0; rank < shared->count; rank++) {
        /* NCCL_COMM_BLOCKING=0 makes them in the background. */
        struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
        while (rondo_comm_error(shared->comms[rank]) == RONDO_IN_PROGRESS) {
            backoff_pause(&backoff);
        }
        rondo_comm *comm;
        RETURN_IF_FAILED(comm_enter_usable(shared->comms[rank], &comm));
        RETURN_IF_FAILED(handle_leave(coordinator_of(comm, &shared->coordinators[rank])));
        coordinator_start(shared->coordinators[rank]);
    }
    return await_coordinators(shared);
}

/* It makes the communicator, unless one with no error is there. */
static rondo_status shared_comm_acquire(int count, const int *devices,
                                        struct shared_comm **shared) {
    TAILQ_FOREACH(*shared, &shared_comms, in_registry) {
        if ((*shared)->count == count &&
            memcmp((*shared)->devices, devices, (size_t)count * sizeof *devices) == 0 &&
            !find_failed(*shared)) {
            (*shared)->users++;
            return RONDO_OK;
        }
    }
    struct shared_comm *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a group of replicas");
    }
    made->count = count;
    const rondo_status status = set_up(made, devices);
    if (status != RONDO_OK) {
        struct text reason = {0};
        text_add(&reason, "%s", rondo_last_error());
        shared_comm_destroy(made);
        status_remember(reason.string);
        return status;
    }
    made->users = 1;
    TAILQ_INSERT_HEAD(&shared_comms, made, in_registry);
    *shared = made;
    return RONDO_OK;
}

/* Gives it back if this was its last user, for shared_comm_destroy. */
static struct shared_comm *shared_comm_release(struct shared_comm *shared) {
    if (!shared || --shared->users > 0) {
        return NULL;
    }
    TAILQ_REMOVE(&shared_comms, shared, in_registry);
    return shared;
}

/* ---- A group's life ---- */

static void failure_set(struct failure *failure, rondo_status status, const char *text) {
    failure->status = status;
    snprintf(failure->text, sizeof failure->text, "%s", text);
}

static void point_at_group(struct replica *replica) {
    const struct replica_group *group = replica->group;
    pthread_mutex_lock(&replica->handle.lock);
    replica->handle.coordinator =
        has_failed(group) ? NULL : group->shared->coordinators[replica->index];
    replica->handle.scope = group->scope;
    replica->handle.failure = group->failure;
    pthread_mutex_unlock(&replica->handle.lock);
}

static void set_group_failure(struct replica_group *group, rondo_status status, const char *text) {
    failure_set(&group->failure, status, text);
    struct replica *replica;
    TAILQ_FOREACH(replica, &group->replicas, in_group) {
        point_at_group(replica);
    }
}

/* Submissions stop first, so that each rank's closing is its last word in the scope. */
static void fail_group(struct replica_group *group, rondo_status status, const char *text) {
    const struct shared_comm *shared = group->shared;
    struct failure earlier;
    const bool had_failed = shared_comm_abort_if_failed(shared, &earlier);
    if (has_failed(group)) {
        return;
    }
    set_group_failure(group, had_failed ? earlier.status : status,
                      had_failed ? earlier.text : text);
    for (int rank = 0; rank < shared->count; rank++) {
        struct submission *closing = submissions_pop(&group->closings);
        if (!coordinator_post(shared->coordinators[rank], closing)) {
            submission_discard(closing);
        }
    }
}

static void free_group(struct replica_group *group) {
    for (struct submission *closing; (closing = submissions_pop(&group->closings));) {
        submission_discard(closing);
    }
    free(group);
}

static rondo_status equip_group(struct replica_group *group, const struct replica *first) {
    group->scope = ++latest_scope;
    for (int rank = 0; rank < first->count; rank++) {
        struct submission *closing;
        RETURN_IF_FAILED(submission_new_closing(&closing, group->scope));
        submissions_push(&group->closings, closing);
    }
    return shared_comm_acquire(first->count, first->devices, &group->shared);
}

/* The new group goes before *group, or last if that is NULL, and takes its place in *group. */
static rondo_status insert_group(struct replica_group **group, const struct replica *first,
                                 uint64_t number) {
    struct replica_group *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a group of replicas");
    }
    TAILQ_INIT(&made->replicas);
    TAILQ_INIT(&made->closings);
    const rondo_status status = equip_group(made, first);
    if (status != RONDO_OK) {
        free_group(made);
        return status;
    }
    made->number = number;
    if (*group) {
        TAILQ_INSERT_BEFORE(*group, made, in_registry);
    } else {
        TAILQ_INSERT_TAIL(&groups, made, in_registry);
    }
    *group = made;
    return RONDO_OK;
}

/* ---- Disagreements ---- */

static bool agree(const struct replica *a, const struct replica *b) {
    return a->count == b->count &&
           memcmp(a->devices, b->devices, (size_t)a->count * sizeof *a->devices) == 0;
}

static const struct replica *find_opponent(const struct replica_group *group,
                                           const struct replica *replica) {
    const struct replica *open = TAILQ_FIRST(&group->replicas);
    while (open && agree(open, replica)) {
        open = TAILQ_NEXT(open, in_group);
    }
    return open;
}

/* Names `first` and the later replicas that agree with it, and adds them to `named`. */
static void describe_side(const struct replica *first, bool shows_devices, struct rank_set *named,
                          struct text *text) {
    struct text others = {0};
    for (const struct replica *other = first; (other = TAILQ_NEXT(other, in_group));) {
        if (shows_devices ? agree(first, other) : first->count == other->count) {
            rank_set_add(named, other->index);
            text_add(&others, ", %d", other->index);
        }
    }
    text_add(text, "replica%s %d%s gave ", others.length > 0 ? "s" : "", first->index,
             others.string);
    if (!shows_devices) {
        text_add(text, "%d", first->count);
    }
    for (int rank = 0; shows_devices && rank < first->count; rank++) {
        text_add(text, "%s%d", rank > 0 ? "," : "", first->devices[rank]);
    }
}

static void describe_disagreement(const struct replica_group *group, struct text *text) {
    bool counts_agree = true;
    const struct replica *open;
    TAILQ_FOREACH(open, &group->replicas, in_group) {
        counts_agree &= open->count == TAILQ_FIRST(&group->replicas)->count;
    }
    text_add(text, "the replicas disagree on the %s", counts_agree ? "devices" : "replica count");
    struct rank_set named = {0};
    TAILQ_FOREACH(open, &group->replicas, in_group) {
        if (!rank_set_has(&named, open->index)) {
            text_add(text, "%s", open == TAILQ_FIRST(&group->replicas) ? ": " : "; ");
            describe_side(open, counts_agree, &named, text);
        }
    }
}

static bool is_complete(const struct replica_group *group) {
    for (int index = 0; index < group->shared->count; index++) {
        if (!rank_set_has(&group->indices, index)) {
            return false;
        }
    }
    return !group->is_disputed;
}

static bool is_at_work(const struct replica_group *group) {
    bool has_submitted = false;
    struct replica *open;
    TAILQ_FOREACH(open, &group->replicas, in_group) {
        pthread_mutex_lock(&open->handle.lock);
        has_submitted |= open->handle.has_submitted;
        pthread_mutex_unlock(&open->handle.lock);
    }
    return has_submitted && is_complete(group);
}

/* Whether a replica that the others need has left the group, and has not come to a later one. */
static bool is_missed(const struct replica_group *group, int index) {
    if (!rank_set_has(&group->indices, index) || has_open_index(group, index)) {
        return false;
    }
    for (const struct replica_group *later = group; (later = TAILQ_NEXT(later, in_registry));) {
        if (is_named_like(later, TAILQ_FIRST(&group->replicas)) &&
            rank_set_has(&later->indices, index)) {
            return false;
        }
    }
    return true;
}

bool replica_disagreement_is_over(const struct replica *replica) {
    pthread_mutex_lock(&registry_lock);
    const struct replica_group *group = replica->group;
    bool is_over = group && group->is_disputed && !find_opponent(group, replica);
    for (int index = 0; is_over && index < replica->count; index++) {
        is_over = !is_missed(group, index);
    }
    pthread_mutex_unlock(&registry_lock);
    return is_over;
}

/* ---- Coming and going ---- */

/* No operation can have run in a group that takes one who disagrees. */
static rondo_status enter(struct replica_group *group, struct replica *replica) {
    const bool disagrees = find_opponent(group, replica) != NULL;
    const bool is_refused = disagrees && is_at_work(group);
    struct replica *next = replica_from(group, replica->index);
    if (next) {
        TAILQ_INSERT_BEFORE(next, replica, in_group);
    } else {
        TAILQ_INSERT_TAIL(&group->replicas, replica, in_group);
    }
    struct text text = {0};
    if (disagrees) {
        describe_disagreement(group, &text);
    }
    if (is_refused) {
        TAILQ_REMOVE(&group->replicas, replica, in_group);
        return fail(RONDO_ERROR_MISMATCH, "group \"%s\": %s", replica->name, text.string);
    }
    rank_set_add(&group->indices, replica->index);
    replica->group = group;
    replica->group_number = group->number;
    if (disagrees && group->is_disputed) {
        set_group_failure(group, RONDO_ERROR_MISMATCH, text.string);
    } else if (disagrees && !has_failed(group)) {
        log_error("group \"%s\": %s", replica->name, text.string);
        fail_group(group, RONDO_ERROR_MISMATCH, text.string);
        group->is_disputed = group->failure.status == RONDO_ERROR_MISMATCH;
    }
    point_at_group(replica);
    return RONDO_OK;
}

static rondo_status check_index_is_free(const struct replica *replica) {
    const struct replica_group *group;
    TAILQ_FOREACH(group, &groups, in_registry) {
        if (is_named_like(group, replica) && has_open_index(group, replica->index)) {
            return fail(RONDO_ERROR_USAGE,
                        "replica %d of group \"%s\" is open already: two programs need two names",
                        replica->index, replica->name);
        }
    }
    return RONDO_OK;
}

static bool awaits(const struct replica_group *group, const struct replica *replica) {
    return !rank_set_has(&group->indices, replica->index) &&
           !(has_failed(group) && is_complete(group));
}

/*
 * `next_number` is that of the group that a moving replica is due in, or else 0. If the others have
 * all passed through that group it is gone, and is made again for this one to pass through.
 */
static rondo_status join(struct replica *replica, uint64_t next_number) {
    RETURN_IF_FAILED(check_index_is_free(replica));
    uint64_t last_number = 0;
    struct replica_group *group;
    TAILQ_FOREACH(group, &groups, in_registry) {
        if (is_named_like(group, replica) && awaits(group, replica)) {
            break;
        }
        last_number = is_named_like(group, replica) ? group->number : last_number;
    }
    const struct replica_group *found = group;
    if (!found) {
        const uint64_t number = next_number > last_number ? next_number : last_number + 1;
        RETURN_IF_FAILED(insert_group(&group, replica, number));
    } else if (next_number > last_number && next_number < found->number) {
        RETURN_IF_FAILED(insert_group(&group, replica, next_number));
        group->indices = found->indices;
        fail_group(group, RONDO_ERROR_ABORTED, "another replica has been reset more often");
    }
    return enter(group, replica);
}

rondo_status replica_join(struct replica *replica) {
    pthread_mutex_lock(&registry_lock);
    const rondo_status status = join(replica, 0);
    pthread_mutex_unlock(&registry_lock);
    return status;
}

void replica_fail(struct replica *replica, rondo_status status, const char *text) {
    pthread_mutex_lock(&registry_lock);
    if (replica->group) {
        fail_group(replica->group, status, text);
        replica->group->is_disputed &= status != RONDO_ERROR_ABORTED;
    }
    pthread_mutex_unlock(&registry_lock);
}

/* If this was the group's last replica, gives its communicator, to be released. */
static struct shared_comm *leave(struct replica *replica) {
    struct replica_group *group = replica->group;
    if (!group) {
        return NULL;
    }
    replica->group = NULL;
    TAILQ_REMOVE(&group->replicas, replica, in_group);
    if (!TAILQ_EMPTY(&group->replicas)) {
        return NULL;
    }
    TAILQ_REMOVE(&groups, group, in_registry);
    struct shared_comm *shared = group->shared;
    free_group(group);
    return shared;
}

/*
 * Until the communicator fails, a request is complete only when the GPU has finished with it. Only
 * the replica's own calls change its group, so this needs no lock.
 */
static void await_buffers(const struct replica *replica) {
    const struct shared_comm *shared = replica->group ? replica->group->shared : NULL;
    struct failure failure;
    if (!shared || !shared_comm_abort_if_failed(shared, &failure)) {
        return;
    }
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    for (int rank = 0; rank < shared->count; rank++) {
        while (atomic_load(&shared->coordinators[rank]->may_use_gpu_buffers)) {
            backoff_pause(&backoff);
        }
    }
}

void replica_leave(struct replica *replica) {
    await_buffers(replica);
    pthread_mutex_lock(&registry_lock);
    struct shared_comm *unused = shared_comm_release(leave(replica));
    pthread_mutex_unlock(&registry_lock);
    shared_comm_destroy(unused);
}

/* The old communicator is released last, so that the new group can have it. */
rondo_status replica_move_on(struct replica *replica) {
    await_buffers(replica);
    pthread_mutex_lock(&registry_lock);
    struct shared_comm *old = leave(replica);
    const rondo_status status = join(replica, replica->group_number + 1);
    if (status != RONDO_OK) {
        pthread_mutex_lock(&replica->handle.lock);
        failure_set(&replica->handle.failure, status, rondo_last_error());
        pthread_mutex_unlock(&replica->handle.lock);
    }
    struct shared_comm *unused = shared_comm_release(old);
    pthread_mutex_unlock(&registry_lock);
    shared_comm_destroy(unused);
    return status;
}
