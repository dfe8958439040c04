/* Threads that meet by the name of a group. Each group has a scope of its own in a communicator. */
#include "keyed/replicas.h"

#include "base/fork.h"
#include "base/log.h"
#include "comm/group.h"
#include "keyed/cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct replica {
    rondo_keyed handle;
    char name[RONDO_KEY_MAX_LENGTH + 1];
    int index;
    int count;
    struct replica_group *group; /* NULL after a reset that failed */
    struct replica *next;
    int devices[];
};

/* An index joins it once. If it comes again, that is for the next group of this name. */
struct replica_group {
    struct replica *replicas; /* those that are open, of which there is always one */
    struct rank_set indices;
    struct members *members;
    uint32_t scope;
    struct queue closings; /* one for each rank, made beforehand so that failing cannot fail */
    struct failure failure;
    struct replica_group *next;
};

/* It guards the groups and the cache, and is taken before a handle's lock. */
static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct replica_group *groups; /* from the oldest */
static uint32_t latest_scope;

static void forget_all(void) {
    pthread_mutex_init(&registry_lock, NULL);
    groups = NULL;
    cache_forget();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_all);
}

static void point_at_group(struct replica *replica) {
    const struct replica_group *group = replica->group;
    const bool is_healthy = group->failure.status == RONDO_OK;
    pthread_mutex_lock(&replica->handle.lock);
    replica->handle.manager = is_healthy ? group->members->managers[replica->index] : NULL;
    replica->handle.scope = group->scope;
    replica->handle.failure = group->failure;
    pthread_mutex_unlock(&replica->handle.lock);
}

/* Submissions stop first, so that each rank's closing is its last word in the scope. */
static void fail_group(struct replica_group *group, rondo_status status, const char *text) {
    const struct members *members = group->members;
    for (int rank = 0; rank < members->count && members_have_failed(members); rank++) {
        manager_abort(members->managers[rank], text); /* which lets held streams go */
    }
    if (group->failure.status != RONDO_OK) {
        return;
    }
    if (manager_recall(members->managers[0], false, &group->failure) == RONDO_OK) {
        group->failure.status = status;
        snprintf(group->failure.text, sizeof group->failure.text, "%s", text);
    }
    for (struct replica *replica = group->replicas; replica; replica = replica->next) {
        point_at_group(replica);
    }
    for (int rank = 0; rank < members->count; rank++) {
        struct submission *closing = queue_pop(&group->closings);
        if (!manager_post(members->managers[rank], closing)) {
            submission_discard(closing);
        }
    }
}

static void free_group(struct replica_group *group) {
    for (struct submission *closing; (closing = queue_pop(&group->closings));) {
        submission_discard(closing);
    }
    free(group);
}

static rondo_status equip_group(struct replica_group *group, const struct replica *first) {
    group->scope = ++latest_scope;
    for (int rank = 0; rank < first->count; rank++) {
        struct submission *closing;
        RETURN_IF_FAILED(submission_new_closing(&closing, group->scope));
        queue_push(&group->closings, closing);
    }
    return cache_acquire(first->count, first->devices, &group->members);
}

static rondo_status new_group(struct replica_group **group, const struct replica *first) {
    struct replica_group *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a group of replicas");
    }
    const rondo_status status = equip_group(made, first);
    if (status != RONDO_OK) {
        free_group(made);
        return status;
    }
    *group = made;
    return RONDO_OK;
}

static void add_indices(const struct replica_group *group, struct text *text) {
    const bool is_alone = !group->replicas->next;
    const char *separator = is_alone ? "replica " : "replicas ";
    for (int index = 0; index < group->members->count; index++) {
        if (rank_set_has(&group->indices, index)) {
            text_add(text, "%s%d", separator, index);
            separator = ", ";
        }
    }
}

static void check_agreement(struct replica_group *group, const struct replica *newcomer) {
    const struct members *members = group->members;
    const bool counts_differ = newcomer->count != members->count;
    if (!counts_differ && memcmp(newcomer->devices, members->devices,
                                 (size_t)members->count * sizeof *members->devices) == 0) {
        return;
    }
    struct text text = {0};
    if (counts_differ) {
        text_add(&text, "the replicas disagree on the replica count: replica %d gave %d; ",
                 newcomer->index, newcomer->count);
        add_indices(group, &text);
        text_add(&text, " gave %d", members->count);
    } else {
        text_add(&text, "the replicas disagree on the devices: replica %d differs from ",
                 newcomer->index);
        add_indices(group, &text);
    }
    log_error("group \"%s\": %s", newcomer->name, text.string);
    fail_group(group, RONDO_ERROR_MISMATCH, text.string);
}

static bool is_named_like(const struct replica_group *group, const struct replica *replica) {
    return group->replicas && strcmp(group->replicas->name, replica->name) == 0;
}

static rondo_status check_index_is_free(const struct replica *replica) {
    for (const struct replica_group *group = groups; group; group = group->next) {
        for (const struct replica *open = group->replicas; open; open = open->next) {
            if (open->index == replica->index && strcmp(open->name, replica->name) == 0) {
                return fail(RONDO_ERROR_USAGE,
                            "replica %d of group \"%s\" is open already: two programs need two "
                            "names",
                            replica->index, replica->name);
            }
        }
    }
    return RONDO_OK;
}

static rondo_status join(struct replica *replica) {
    RETURN_IF_FAILED(check_index_is_free(replica));
    struct replica_group **place = &groups;
    while (*place &&
           (!is_named_like(*place, replica) || rank_set_has(&(*place)->indices, replica->index))) {
        place = &(*place)->next;
    }
    if (!*place) {
        RETURN_IF_FAILED(new_group(place, replica));
    } else if ((*place)->failure.status == RONDO_OK) {
        check_agreement(*place, replica);
    }
    struct replica_group *group = *place;
    rank_set_add(&group->indices, replica->index);
    replica->group = group;
    replica->next = group->replicas;
    group->replicas = replica;
    point_at_group(replica);
    return RONDO_OK;
}

/* The group has failed. If this was its last replica, gives its communicator, to be released. */
static struct members *leave(struct replica *replica) {
    struct replica_group *group = replica->group;
    if (!group) {
        return NULL;
    }
    replica->group = NULL;
    struct replica **place = &group->replicas;
    while (*place && *place != replica) {
        place = &(*place)->next;
    }
    *place = replica->next;
    if (group->replicas) {
        return NULL;
    }
    struct replica_group **entry = &groups;
    while (*entry != group) {
        entry = &(*entry)->next;
    }
    *entry = group->next;
    struct members *members = group->members;
    free_group(group);
    return members;
}

static void fail_own_group(struct replica *replica, rondo_status status, const char *text) {
    pthread_mutex_lock(&registry_lock);
    if (replica->group) {
        fail_group(replica->group, status, text);
    }
    pthread_mutex_unlock(&registry_lock);
}

void replica_abort(rondo_keyed *keyed, const char *text) {
    struct replica *replica = (struct replica *)keyed;
    struct text error = {0};
    text_add(&error, "on replica %d, %s", replica->index, text);
    fail_own_group(replica, RONDO_ERROR_ABORTED, error.string);
}

static rondo_status refuse_in_group(const char *call) {
    return group_is_open() ? fail(RONDO_ERROR_USAGE, "%s cannot be called in a group", call)
                           : RONDO_OK;
}

/* The old communicator is released last, so that the new group can have it. */
rondo_status replica_reset(rondo_keyed *keyed, const char *text) {
    RETURN_IF_FAILED(refuse_in_group("rondo_keyed_reset"));
    struct replica *replica = (struct replica *)keyed;
    replica_abort(keyed, text);
    handle_await_pending(keyed);
    pthread_mutex_lock(&registry_lock);
    rondo_status status = RONDO_OK;
    struct members *unused = NULL;
    if (!replica->group || replica->group->failure.status != RONDO_OK) {
        struct members *old = leave(replica);
        status = join(replica);
        unused = cache_release(old);
    }
    pthread_mutex_unlock(&registry_lock);
    members_destroy(unused);
    return status;
}

static rondo_status check_arguments(const char *group, int index, int count) {
    if (!group || !group[0] || strnlen(group, RONDO_KEY_MAX_LENGTH + 1) > RONDO_KEY_MAX_LENGTH) {
        return fail(RONDO_ERROR_ARGUMENT, "group must be a name of 1 to %d bytes",
                    RONDO_KEY_MAX_LENGTH);
    }
    if (count < 1 || count > MAX_RANKS) {
        return fail(RONDO_ERROR_ARGUMENT, "count is %d, but must be from 1 to %d", count,
                    MAX_RANKS);
    }
    if (index < 0 || index >= count) {
        return fail(RONDO_ERROR_ARGUMENT, "index is %d, but must be from 0 to %d", index,
                    count - 1);
    }
    return refuse_in_group("rondo_replica_open");
}

rondo_status rondo_replica_open(rondo_keyed **keyed, const char *group, int index, int count,
                                const int *devices) {
    if (!keyed) {
        return fail(RONDO_ERROR_ARGUMENT, "keyed is NULL");
    }
    *keyed = NULL;
    RETURN_IF_FAILED(check_arguments(group, index, count));
    struct replica *replica = calloc(1, sizeof *replica + (size_t)count * sizeof *devices);
    if (!replica) {
        return fail_no_memory("a replica");
    }
    handle_init(&replica->handle);
    snprintf(replica->name, sizeof replica->name, "%s", group);
    replica->handle.group = replica->name;
    replica->index = index;
    replica->count = count;
    for (int rank = 0; rank < count; rank++) {
        replica->devices[rank] = devices ? devices[rank] : RONDO_DEVICE_HOST;
    }
    pthread_mutex_lock(&registry_lock);
    const rondo_status status = join(replica);
    pthread_mutex_unlock(&registry_lock);
    if (status != RONDO_OK) {
        free(replica);
        return status;
    }
    *keyed = &replica->handle;
    return RONDO_OK;
}

rondo_status rondo_replica_close(rondo_keyed *keyed) {
    if (!keyed || keyed->fork_generation != fork_generation) {
        return RONDO_OK;
    }
    if (!keyed->group) {
        return fail(RONDO_ERROR_ARGUMENT, "keyed is a communicator's handle, not a replica's");
    }
    RETURN_IF_FAILED(refuse_on_keyed_thread("rondo_replica_close"));
    struct replica *replica = (struct replica *)keyed;
    handle_await_pending(keyed);
    struct text text = {0};
    text_add(&text, "replica %d was closed", replica->index);
    fail_own_group(replica, RONDO_ERROR_PEER, text.string);
    pthread_mutex_lock(&registry_lock);
    struct members *unused = cache_release(leave(replica));
    pthread_mutex_unlock(&registry_lock);
    members_destroy(unused);
    free(replica);
    return RONDO_OK;
}
