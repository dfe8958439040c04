/* The public calls that make communicators: their arguments and options. */
#include "bootstrap/comm_id.h"
#include "bootstrap/unique_id.h"
#include "comm/group.h"
#include "comm/setup.h"
#include "socket/tls/encryption.h"

#include <stdalign.h>
#include <stdio.h>
#include <string.h>

/* `options` holds the defaults, or the parent's. */
static rondo_status read_options(const rondo_comm_config *given, struct comm_options *options) {
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    if (given && (given->size == 0 || given->size % alignof(rondo_comm_config) != 0)) {
        return fail(RONDO_ERROR_ARGUMENT, "config->size is %zu: start from RONDO_COMM_CONFIG_INIT",
                    given->size);
    }
    if (given) {
        memcpy(&config, given, min_size(given->size, sizeof config));
    }
    if (config.max_blocks < 0) {
        return fail(RONDO_ERROR_ARGUMENT, "config->max_blocks is %d", config.max_blocks);
    }
    RETURN_IF_FAILED(settings_load(&options->settings));
    RETURN_IF_FAILED(encryption_choose(&options->settings));
    RETURN_IF_FAILED(algo_policy_parse(&options->settings, &options->policy));

    const struct settings *settings = &options->settings;
    if (config.name) {
        snprintf(options->name, sizeof options->name, "%s", config.name);
    }
    if (settings->blocking >= 0) {
        options->nonblocking = !settings->blocking;
    } else if (config.nonblocking >= 0) {
        options->nonblocking = config.nonblocking;
    }
    if (settings->max_blocks > 0 || config.max_blocks > 0) {
        options->max_blocks = settings->max_blocks > 0 ? settings->max_blocks : config.max_blocks;
    }
    return RONDO_OK;
}

/* The handle is written at once, so that another thread can abort. */
static rondo_status begin(struct setup *setup) {
    __atomic_store_n(setup->handle, setup->color == RONDO_NO_COLOR ? NULL : setup->comm->handle,
                     __ATOMIC_RELEASE);
    return group_is_open() ? group_add_setup(setup) : setups_run(&setup, 1);
}

rondo_status comm_dup(rondo_comm **inner, rondo_comm *parent, bool is_on_host, uint64_t number) {
    pthread_mutex_lock(&parent->health.lock); /* against rondo_comm_set_timeout */
    struct comm_options options = parent->options;
    pthread_mutex_unlock(&parent->health.lock);
    const char *name = parent->options.name;
    snprintf(options.name, sizeof options.name, "%.100s%s(keyed)", name, name[0] ? " " : "");
    if (is_on_host) {
        options.device = (struct gpu_device){.ordinal = RONDO_DEVICE_HOST};
        options.settings.warn_after = 0;
        options.settings.init_timeout = 0;
    }
    options.is_inner = true;
    options.nonblocking = true;
    struct setup *setup;
    RETURN_IF_FAILED(setup_new(&setup, SETUP_DUP, &options, parent, inner));
    child_dup(setup, number);
    *inner = setup->comm;
    const rondo_status status = setups_run(&setup, 1);
    return status == RONDO_IN_PROGRESS ? RONDO_OK : status;
}

static rondo_status check_size(int size) {
    if (size < 1 || size > MAX_RANKS) {
        return fail(RONDO_ERROR_ARGUMENT, "size (nranks) is %d, but must be from 1 to %d", size,
                    MAX_RANKS);
    }
    return RONDO_OK;
}

static rondo_status join(rondo_comm **comm, const struct unique_id *id, int rank, int size,
                         int device, const rondo_comm_config *config) {
    struct comm_options options = {0};
    RETURN_IF_FAILED(read_options(config, &options));
    RETURN_IF_FAILED(gpu_device_find(device, &options.settings, &options.device));
    struct setup *setup;
    RETURN_IF_FAILED(setup_new(&setup, SETUP_NEW, &options, NULL, comm));
    setup->id = *id;
    setup->comm->rank = rank;
    setup->comm->rank_count = size;
    const rondo_status status = comm_take_job_ranks(setup->comm, config);
    if (status != RONDO_OK) {
        setups_discard(&setup, 1);
        return status;
    }
    if (size > 1) {
        comm_id_begin(id, rank);
    }
    return begin(setup);
}

static rondo_status create(rondo_comm **comm, const rondo_unique_id *id, int rank, int size,
                           int device, const rondo_comm_config *config) {
    RETURN_IF_FAILED(check_not_null(comm, "comm"));
    *comm = NULL;
    RETURN_IF_FAILED(check_size(size));
    if (rank < 0 || rank >= size) {
        return fail(RONDO_ERROR_ARGUMENT, "rank is %d, but must be from 0 to %d", rank, size - 1);
    }
    struct unique_id contents;
    RETURN_IF_FAILED(size > 1 ? unique_id_read(id, &contents) : unique_id_create(&contents));
    if (size == 1 && id) {
        unique_id_discard(id);
    }
    return join(comm, &contents, rank, size, device, config);
}

rondo_status rondo_comm_create(rondo_comm **comm, const rondo_unique_id *id, int rank, int size,
                               int device, const rondo_comm_config *config) {
    return group_record(create(comm, id, rank, size, device, config));
}

static rondo_status create_from_environment(rondo_comm **comm, int device,
                                            const rondo_comm_config *config) {
    RETURN_IF_FAILED(check_not_null(comm, "comm"));
    *comm = NULL;
    struct settings settings;
    RETURN_IF_FAILED(settings_load(&settings));
    struct unique_id id;
    int rank;
    int size;
    RETURN_IF_FAILED(launcher_read(&settings, &rank, &size, &id));
    RETURN_IF_FAILED(check_size(size));
    return join(comm, &id, rank, size, device, config);
}

rondo_status rondo_comm_create_from_environment(rondo_comm **comm, int device,
                                                const rondo_comm_config *config) {
    return group_record(create_from_environment(comm, device, config));
}

rondo_status rondo_gpu_count(int *count) {
    RETURN_IF_FAILED(check_not_null(count, "count"));
    struct settings settings;
    RETURN_IF_FAILED(settings_load(&settings));
    return gpu_count(&settings, count);
}

static rondo_status create_all(rondo_comm **comms, int size, const int *devices) {
    RETURN_IF_FAILED(check_not_null(comms, "comms"));
    RETURN_IF_FAILED(check_size(size));
    int gpus = 0;
    if (!devices) {
        RETURN_IF_FAILED(rondo_gpu_count(&gpus));
    }
    struct unique_id id;
    RETURN_IF_FAILED(unique_id_create(&id));

    rondo_group_start();
    for (int rank = 0; rank < size; rank++) {
        const int by_default = gpus > 0 ? rank : RONDO_DEVICE_HOST;
        comms[rank] = NULL;
        group_record(
            join(&comms[rank], &id, rank, size, devices ? devices[rank] : by_default, NULL));
    }
    return rondo_group_end();
}

rondo_status rondo_comm_create_all(rondo_comm **comms, int size, const int *devices) {
    return group_record(create_all(comms, size, devices));
}

static rondo_status acquire_parent(const rondo_comm *handle, rondo_comm **child,
                                   rondo_comm **parent) {
    RETURN_IF_FAILED(check_not_null(handle, "parent"));
    RETURN_IF_FAILED(check_not_null(child, "child"));
    *child = NULL;
    return comm_acquire(handle, parent);
}

static rondo_status release_parent(rondo_comm *parent, rondo_status status) {
    comm_release(parent);
    return group_record(status);
}

static rondo_status setup_child(struct setup **setup, enum setup_kind kind, rondo_comm *parent,
                                rondo_comm **child, const rondo_comm_config *config) {
    struct comm_options options = parent->options;
    RETURN_IF_FAILED(read_options(config, &options));
    return setup_new(setup, kind, &options, parent, child);
}

static rondo_status split(rondo_comm *parent, int color, int key, rondo_comm **child,
                          const rondo_comm_config *config) {
    RETURN_IF_FAILED(comm_check(parent, CALL_SPLIT));
    struct unique_id id;
    RETURN_IF_FAILED(unique_id_create(&id));
    struct setup *setup;
    RETURN_IF_FAILED(setup_child(&setup, SETUP_SPLIT, parent, child, config));
    setup->id = id;
    setup->color = color;
    setup->key = key;
    return begin(setup);
}

rondo_status rondo_comm_split(rondo_comm *parent, int color, int key, rondo_comm **child,
                              const rondo_comm_config *config) {
    rondo_comm *object;
    RETURN_IF_FAILED(group_record(acquire_parent(parent, child, &object)));
    return release_parent(object, split(object, color, key, child, config));
}

static rondo_status read_exclusions(const rondo_comm *parent, const int *excluded, int count,
                                    struct rank_set *set) {
    if (!excluded || count < 1) {
        return fail(RONDO_ERROR_ARGUMENT, "excluded lists no ranks");
    }
    for (int i = 0; i < count; i++) {
        if (excluded[i] < 0 || excluded[i] >= parent->rank_count || excluded[i] == parent->rank) {
            return fail(RONDO_ERROR_ARGUMENT,
                        "excluded[%d] is %d, but must be from 0 to %d, and not this rank", i,
                        excluded[i], parent->rank_count - 1);
        }
        rank_set_add(set, excluded[i]);
    }
    return RONDO_OK;
}

static rondo_status shrink(rondo_comm *parent, const int *excluded, int excluded_count, int flags,
                           rondo_comm **child, const rondo_comm_config *config) {
    RETURN_IF_FAILED(comm_check(parent, CALL_SHRINK));
    struct rank_set set = {0};
    RETURN_IF_FAILED(read_exclusions(parent, excluded, excluded_count, &set));
    if (flags & ~RONDO_SHRINK_REVOKE) {
        return fail(RONDO_ERROR_ARGUMENT, "flags is %d, which has unknown bits", flags);
    }
    struct setup *setup;
    RETURN_IF_FAILED(setup_child(&setup, SETUP_SHRINK, parent, child, config));
    const rondo_status status = child_shrink(setup, &set);
    if (status != RONDO_OK) {
        setups_discard(&setup, 1);
        return status;
    }
    if ((flags & RONDO_SHRINK_REVOKE) &&
        life_cycle_advance(&parent->state, EVENT_REVOKE_BY_SHRINK)) {
        comm_finish_revocation(parent);
    }
    /* PyTorch polls the parent, and then takes the child to be ready. */
    setup->keeps_parent_busy = setup->comm->options.nonblocking;
    atomic_fetch_add(&parent->children.in_progress, setup->keeps_parent_busy);
    comm_release_streams_if_failed(parent);
    return begin(setup);
}

rondo_status rondo_comm_shrink(rondo_comm *parent, const int *excluded, int excluded_count,
                               int flags, rondo_comm **child, const rondo_comm_config *config) {
    rondo_comm *object;
    RETURN_IF_FAILED(group_record(acquire_parent(parent, child, &object)));
    return release_parent(object, shrink(object, excluded, excluded_count, flags, child, config));
}

static rondo_status grow(rondo_comm *parent, const rondo_unique_id *id, int size,
                         rondo_comm **child, const rondo_comm_config *config) {
    RETURN_IF_FAILED(comm_check(parent, CALL_SPLIT));
    RETURN_IF_FAILED(check_size(size));
    if (size <= parent->rank_count) {
        return fail(RONDO_ERROR_ARGUMENT, "size (nRanks) is %d, but must exceed the parent's %d",
                    size, parent->rank_count);
    }
    struct unique_id contents = {0};
    if (id) {
        RETURN_IF_FAILED(unique_id_read(id, &contents));
    }
    struct setup *setup;
    RETURN_IF_FAILED(setup_child(&setup, SETUP_GROW, parent, child, config));
    setup->id = contents;
    setup->comm->rank = parent->rank;
    setup->comm->rank_count = size;
    return begin(setup);
}

rondo_status rondo_comm_grow(rondo_comm *parent, const rondo_unique_id *id, int size,
                             rondo_comm **child, const rondo_comm_config *config) {
    rondo_comm *object;
    RETURN_IF_FAILED(group_record(acquire_parent(parent, child, &object)));
    return release_parent(object, grow(object, id, size, child, config));
}
