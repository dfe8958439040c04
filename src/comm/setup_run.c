/* Makes a communicator's object, and runs set-ups side by side or in the background. */
#include "comm/setup.h"

#include "util/process.h"
#include "util/system.h"

#include <stdlib.h>

static void on_failure(void *owner) {
    life_cycle_advance(&((rondo_comm *)owner)->state, EVENT_FAIL);
}

static rondo_status comm_open(rondo_comm *comm, const struct comm_options *options) {
    void *handle;
    RETURN_IF_FAILED(handle_open(HANDLE_COMM, comm, &handle));
    comm->handle = handle;
    comm->options = *options;
    comm->fork_generation = fork_generation;
    comm->health = (struct health){.status = RONDO_IN_PROGRESS,
                                   .lock = PTHREAD_MUTEX_INITIALIZER,
                                   .name = comm->options.name,
                                   .is_silent = options->is_inner,
                                   .traced = &comm->traced,
                                   .on_failure = on_failure,
                                   .owner = comm};
    /*
     * A non-blocking communicator's first answer only says that it is made. An inner one's errors
     * reach the program through its requests, which it always has.
     */
    const int error_queries = options->is_inner ? 0 : 1 + options->nonblocking;
    comm->executor = (struct executor){.owner = comm,
                                       .health = &comm->health,
                                       .settings = &comm->options.settings,
                                       .peers = &comm->peers,
                                       .stall = &comm->stall,
                                       .error_queries_lacking = error_queries,
                                       .plans.policy = &comm->options.policy,
                                       .host.traced_comm = &comm->traced};
    comm->stall.health = &comm->health;
    comm->stall.warn_after = options->settings.warn_after;
    comm->stall.wait_hooks = &comm->wait_hooks;
    atomic_init(&comm->state, COMM_CREATING);
    atomic_init(&comm->references, 2); /* the handle's and the set-up's */
    pthread_mutex_init(&comm->setup_lock, NULL);
    pthread_mutex_init(&comm->premuls.lock, NULL);
    pthread_mutex_init(&comm->executor.windows.lock, NULL);
    pthread_mutex_init(&comm->executor.windows.records_lock, NULL);
    TAILQ_INIT(&comm->children.shrinks);
    return RONDO_OK;
}

rondo_status setup_new(struct setup **setup, enum setup_kind kind,
                       const struct comm_options *options, rondo_comm *parent,
                       rondo_comm **handle) {
    struct setup *made = calloc(1, sizeof *made);
    rondo_comm *comm =
        calloc(1, sizeof *comm + (parent ? (size_t)parent->rank_count : 0) * sizeof(int));
    const rondo_status status =
        made && comm ? comm_open(comm, options) : fail_no_memory("a communicator");
    if (status != RONDO_OK) {
        free(comm);
        free(made);
        return status;
    }
    if (parent) {
        comm_retain(parent);
    }
    *made = (struct setup){.kind = kind,
                           .comm = comm,
                           .handle = handle,
                           .parent = parent,
                           .local_root = LOCAL_ROOT_CLOSED,
                           .file = -1,
                           .needs_commit = parent && kind != SETUP_DUP};
    *setup = made;
    return RONDO_OK;
}

/* The others may be waiting for this rank, and cannot see a failure from before it met them. */
static void fail_companions(const struct setup *setup) {
    for (size_t i = 0; i < setup->companion_count; i++) {
        rondo_comm *other = setup->companions[i]->comm;
        if (atomic_load(&other->state) == COMM_CREATING) {
            health_record(&other->health, setup->status, setup->comm->health.failure.text);
        }
    }
}

static void *run(void *argument) {
    struct setup *setup = argument;
    setup->status = setup_asks_parent(setup) ? child_split_or_grow(setup) : RONDO_OK;
    if (setup->status != RONDO_OK) {
        health_record(&setup->comm->health, setup->status, rondo_last_error());
    } else if (setup->color != RONDO_NO_COLOR) {
        setup->status = comm_init(setup);
    }
    if (setup->status == RONDO_ERROR_SYSTEM || setup->status == RONDO_ERROR_CUDA) {
        fail_companions(setup);
    }
    return NULL;
}

static void free_setup(struct setup *setup) {
    if (setup->color == RONDO_NO_COLOR) {
        handle_close(setup->comm->handle); /* which nobody got */
        comm_release(setup->comm);
    }
    if (setup->parent) {
        atomic_fetch_sub(&setup->parent->children.in_progress, setup->keeps_parent_busy);
        comm_release(setup->parent);
    }
    comm_release(setup->comm);
    free(setup);
}

static void *run_and_free(void *setup) {
    run(setup);
    free_setup(setup);
    return NULL;
}

static void give_up(struct setup *setup) {
    setup_note_failure(setup);
    if (setup->color != RONDO_NO_COLOR) {
        __atomic_store_n(setup->handle, NULL, __ATOMIC_RELEASE);
        struct text reason = {0};
        text_add(&reason, "%s", rondo_last_error());
        comm_abort(setup->comm);
        status_remember(reason.string);
    }
    free_setup(setup);
}

void setups_discard(struct setup *const *setups, size_t count) {
    for (size_t i = 0; i < count; i++) {
        give_up(setups[i]);
    }
}

/* The first few have started, and may be waiting for one that cannot. */
static void abandon(struct setup *const *setups, size_t count, size_t started,
                    rondo_status status) {
    struct text reason = {0};
    text_add(&reason, "%s", rondo_last_error());
    for (size_t i = 0; i < started; i++) {
        health_record(&setups[i]->comm->health, status, reason.string);
    }
    for (size_t i = started; i < count; i++) {
        struct setup *setup = setups[i];
        setup->status = health_record(&setup->comm->health, status, reason.string);
        if (setup_asks_parent(setup)) {
            health_record(&setup->parent->health, status, reason.string);
            child_pass_ticket(setup);
        }
    }
}

static rondo_status run_in_background(struct setup *const *setups, size_t count) {
    for (size_t i = 0; i < count; i++) {
        pthread_t thread;
        const rondo_status status = thread_start(&thread, "rondo-setup", run_and_free, setups[i]);
        if (status != RONDO_OK) {
            abandon(setups + i, count - i, 0, status);
            setups_discard(setups + i, count - i);
            return status;
        }
        pthread_detach(thread);
    }
    return RONDO_IN_PROGRESS;
}

/* The last one runs on the calling thread. */
static void run_side_by_side(struct setup *const *setups, size_t count) {
    for (size_t i = 0; i < count; i++) {
        setups[i]->companions = setups;
        setups[i]->companion_count = count;
    }
    size_t started = 0;
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK && started + 1 < count) {
        status = thread_start(&setups[started]->thread, "rondo-setup", run, setups[started]);
        started += status == RONDO_OK;
    }
    if (status == RONDO_OK) {
        run(setups[started]);
    } else {
        abandon(setups, count, started, status);
    }
    for (size_t i = 0; i < started; i++) {
        pthread_join(setups[i]->thread, NULL);
    }
}

static rondo_status run_and_wait(struct setup *const *setups, size_t count) {
    run_side_by_side(setups, count);
    struct failure first = {.status = RONDO_OK};
    for (size_t i = 0; i < count; i++) {
        struct setup *setup = setups[i];
        if (setup->status == RONDO_OK) {
            free_setup(setup);
            continue;
        }
        /* A rank's own failure says more than its peers' reports of it. */
        if (first.status == RONDO_OK ||
            (first.status == RONDO_ERROR_PEER && setup->status != RONDO_ERROR_PEER)) {
            first = setup->comm->health.failure;
        }
        give_up(setup);
    }
    if (first.status != RONDO_OK) {
        status_remember(first.text);
    }
    return first.status;
}

rondo_status setups_run(struct setup *const *setups, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (setup_asks_parent(setups[i])) {
            child_take_ticket(setups[i]);
        }
    }
    return setups[0]->comm->options.nonblocking ? run_in_background(setups, count)
                                                : run_and_wait(setups, count);
}
