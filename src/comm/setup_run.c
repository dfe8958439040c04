/* Makes a communicator's object, and runs set-ups side by side or in the background. */
#include "comm/setup.h"

#include "util/process.h"
#include "util/system.h"

#include <stdlib.h>

static void name_rank(const void *owner, struct text *text) {
    const rondo_comm *comm = owner;
    if (comm->is_from_shrink && !comm_is_set_up(comm)) {
        text_add(text, "rank %d" OF_THE_PARENT, comm->parent_ranks[comm->rank]);
    } else {
        text_add(text, "rank %d", comm->rank);
    }
}

static void on_failure(void *owner) {
    life_cycle_advance(&((rondo_comm *)owner)->state, EVENT_FAIL);
}

static rondo_status comm_new(rondo_comm **comm, const struct comm_options *options) {
    rondo_comm *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a communicator");
    }
    void *handle;
    const rondo_status status = handle_open(HANDLE_COMM, made, &handle);
    if (status != RONDO_OK) {
        free(made);
        return status;
    }
    made->handle = handle;
    made->options = *options;
    made->fork_generation = fork_generation;
    made->health = (struct health){.status = RONDO_IN_PROGRESS,
                                   .lock = PTHREAD_MUTEX_INITIALIZER,
                                   .name = made->options.name,
                                   .is_silent = options->is_inner,
                                   .traced = &made->traced,
                                   .name_rank = name_rank,
                                   .on_failure = on_failure,
                                   .owner = made};
    made->stall.health = &made->health;
    made->stall.warn_after = options->settings.warn_after;
    made->stall.supervisor = &made->supervisor;
    atomic_init(&made->state, COMM_CREATING);
    atomic_init(&made->references, 1);
    pthread_mutex_init(&made->setup_lock, NULL);
    pthread_mutex_init(&made->premuls.lock, NULL);
    TAILQ_INIT(&made->children.shrinks);
    *comm = made;
    return RONDO_OK;
}

rondo_status setup_new(struct setup **setup, enum setup_kind kind,
                       const struct comm_options *options, rondo_comm *parent,
                       rondo_comm **handle) {
    struct setup *made = calloc(1, sizeof *made);
    int *parent_ranks = parent ? calloc((size_t)parent->rank_count, sizeof *parent_ranks) : NULL;
    const rondo_status status = made && (parent_ranks || !parent)
                                    ? comm_new(&made->comm, options)
                                    : fail_no_memory("a communicator");
    if (status != RONDO_OK) {
        free(parent_ranks);
        free(made);
        return status;
    }
    comm_retain(made->comm);
    if (parent) {
        comm_retain(parent);
    }
    made->comm->parent_ranks = parent_ranks;
    made->comm->is_from_shrink = kind == SETUP_SHRINK;
    made->kind = kind;
    made->parent = parent;
    made->handle = handle;
    made->hub = HUB_CLOSED;
    made->file = -1;
    made->needs_commit = parent && kind != SETUP_DUP;
    *setup = made;
    return RONDO_OK;
}

static bool has_no_color(const struct setup *setup) {
    return setup->color == RONDO_NO_COLOR;
}

/* The others may be waiting for this rank, and cannot see a failure from before it met them. */
static void fail_companions(const struct setup *setup) {
    for (struct setup *other = setup->companions; other; other = other->next) {
        if (atomic_load(&other->comm->state) == COMM_CREATING) {
            health_record(&other->comm->health, setup->status, setup->comm->health.failure.text);
        }
    }
}

static void *run(void *argument) {
    struct setup *setup = argument;
    setup->status = setup_asks_parent(setup) ? child_split_or_grow(setup) : RONDO_OK;
    if (setup->status != RONDO_OK) {
        health_record(&setup->comm->health, setup->status, rondo_last_error());
    } else if (!has_no_color(setup)) {
        setup->status = comm_init(setup);
    }
    if (setup->status == RONDO_ERROR_SYSTEM || setup->status == RONDO_ERROR_CUDA) {
        fail_companions(setup);
    }
    return NULL;
}

static void free_setup(struct setup *setup) {
    if (has_no_color(setup)) {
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
    if (!has_no_color(setup)) {
        __atomic_store_n(setup->handle, NULL, __ATOMIC_RELEASE);
        struct text reason = {0};
        text_add(&reason, "%s", rondo_last_error());
        comm_abort(setup->comm);
        status_remember(reason.string);
    }
    free_setup(setup);
}

void setups_discard(struct setup *list) {
    while (list) {
        struct setup *setup = list;
        list = list->next;
        give_up(setup);
    }
}

/* Set-ups that have started may be waiting for one that cannot. */
static void abandon(struct setup *started, struct setup *unstarted, rondo_status status) {
    struct text reason = {0};
    text_add(&reason, "%s", rondo_last_error());
    for (struct setup *setup = started; setup; setup = setup->next) {
        health_record(&setup->comm->health, status, reason.string);
    }
    for (struct setup *setup = unstarted; setup; setup = setup->next) {
        setup->status = health_record(&setup->comm->health, status, reason.string);
        if (setup_asks_parent(setup)) {
            health_record(&setup->parent->health, status, reason.string);
            child_pass_ticket(setup);
        }
    }
}

static rondo_status run_in_background(struct setup *list) {
    while (list) {
        struct setup *next = list->next;
        pthread_t thread;
        const rondo_status status = thread_start(&thread, "rondo-setup", run_and_free, list);
        if (status != RONDO_OK) {
            abandon(NULL, list, status);
            setups_discard(list);
            return status;
        }
        pthread_detach(thread);
        list = next;
    }
    return RONDO_IN_PROGRESS;
}

static rondo_status run_and_wait(struct setup *list) {
    for (struct setup *setup = list; setup; setup = setup->next) {
        setup->companions = list;
        if (!setup->next) {
            run(setup);
            break;
        }
        const rondo_status status = thread_start(&setup->thread, "rondo-setup", run, setup);
        if (status != RONDO_OK) {
            abandon(list, setup, status);
            break;
        }
        setup->has_thread = true;
    }
    for (const struct setup *setup = list; setup; setup = setup->next) {
        if (setup->has_thread) {
            pthread_join(setup->thread, NULL);
        }
    }
    struct failure first = {.status = RONDO_OK};
    while (list) {
        struct setup *setup = list;
        list = list->next;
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

rondo_status setups_run(struct setup *list) {
    const bool nonblocking = list->comm->options.nonblocking;
    for (struct setup *setup = list; setup; setup = setup->next) {
        if (setup_asks_parent(setup)) {
            child_take_ticket(setup);
        }
    }
    return nonblocking ? run_in_background(list) : run_and_wait(list);
}
