/* The calls that make communicators: their arguments and options. */
#include "comm/group.h"
#include "comm/health.h"
#include "comm/setup.h"

#include <stdalign.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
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

/* Takes over `wanted`'s other fields, and writes the handle at once. */
static rondo_status begin(struct setup wanted, const struct comm_options *options, int rank,
                          int rank_count) {
    struct setup *setup = malloc(sizeof *setup);
    if (!setup) {
        return fail_no_memory("a communicator");
    }
    *setup = wanted;
    const rondo_status status = comm_new(&setup->comm, options);
    if (status != RONDO_OK) {
        free(setup);
        return status;
    }
    setup->comm->rank = rank;
    setup->comm->rank_count = rank_count;
    comm_retain(setup->comm);
    if (setup->parent) {
        comm_retain(setup->parent);
    }
    *setup->handle = setup->parent && setup->color == RONDO_NO_COLOR ? NULL : setup->comm;
    return group_is_open() ? group_add_setup(setup) : setups_run(setup);
}

static rondo_status check_size(int size) {
    if (size < 1 || size > MAX_RANKS) {
        return fail(RONDO_ERROR_ARGUMENT, "size (nranks) is %d, but must be from 1 to %d", size,
                    MAX_RANKS);
    }
    return RONDO_OK;
}

static rondo_status create(rondo_comm **comm, const rondo_unique_id *id, int rank, int size,
                           int device, const rondo_comm_config *config) {
    if (!comm) {
        return fail(RONDO_ERROR_ARGUMENT, "comm is NULL");
    }
    *comm = NULL;
    RETURN_IF_FAILED(check_size(size));
    if (rank < 0 || rank >= size) {
        return fail(RONDO_ERROR_ARGUMENT, "rank is %d, but must be from 0 to %d", rank, size - 1);
    }
    struct setup setup = {.handle = comm};
    if (size > 1) {
        RETURN_IF_FAILED(unique_id_read(id, &setup.id));
    }
    struct comm_options options = {0};
    RETURN_IF_FAILED(read_options(config, &options));
    RETURN_IF_FAILED(gpu_device_find(device, &options.settings, &options.device));
    return begin(setup, &options, rank, size);
}

rondo_status rondo_comm_create(rondo_comm **comm, const rondo_unique_id *id, int rank, int size,
                               int device, const rondo_comm_config *config) {
    return group_note(create(comm, id, rank, size, device, config));
}

static rondo_status create_all(rondo_comm **comms, int size, const int *devices) {
    if (!comms) {
        return fail(RONDO_ERROR_ARGUMENT, "comms is NULL");
    }
    RETURN_IF_FAILED(check_size(size));
    struct settings settings;
    RETURN_IF_FAILED(settings_load(&settings));
    bool has_gpu = false;
    if (!devices) {
        RETURN_IF_FAILED(gpu_is_available(&settings, &has_gpu));
    }
    rondo_unique_id id;
    RETURN_IF_FAILED(rondo_unique_id_create(&id));

    rondo_group_start();
    for (int rank = 0; rank < size; rank++) {
        const int by_default = has_gpu ? rank : RONDO_DEVICE_HOST;
        rondo_comm_create(&comms[rank], &id, rank, size, devices ? devices[rank] : by_default,
                          NULL);
    }
    return rondo_group_end();
}

rondo_status rondo_comm_create_all(rondo_comm **comms, int size, const int *devices) {
    return group_note(create_all(comms, size, devices));
}

static rondo_status split(rondo_comm *parent, int color, int key, rondo_comm **child,
                          const rondo_comm_config *config) {
    if (!parent || !child) {
        return fail(RONDO_ERROR_ARGUMENT, "%s is NULL", parent ? "child" : "parent");
    }
    RETURN_IF_FAILED(comm_check_usable(parent));
    if (parent->finalized) {
        return fail(RONDO_ERROR_USAGE, "parent was finalized");
    }
    *child = NULL;
    struct setup setup = {.handle = child, .parent = parent, .color = color, .key = key};
    RETURN_IF_FAILED(unique_id_create(&setup.id));
    struct comm_options options = parent->options;
    RETURN_IF_FAILED(read_options(config, &options));
    return begin(setup, &options, 0, 0);
}

rondo_status rondo_comm_split(rondo_comm *parent, int color, int key, rondo_comm **child,
                              const rondo_comm_config *config) {
    return group_note(split(parent, color, key, child, config));
}
