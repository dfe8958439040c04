#include "comm/setup.h"

#include "base/system.h"
#include "bootstrap/exchange.h"
#include "comm/health.h"

#include <stdlib.h>

/* What each rank of the parent brings to a split. A color takes the id of its lowest rank. */
struct split_note {
    int color;
    int key;
    struct unique_id id;
};

static rondo_status exchange_colors(struct setup *setup) {
    rondo_comm *parent = setup->parent;
    struct patience patience = comm_patience(parent);
    const struct split_note own = {.color = setup->color, .key = setup->key, .id = setup->id};
    RETURN_IF_FAILED(exchange_notes(&parent->roster, &patience, &own, sizeof own));

    int rank = 0;
    int rank_count = 0;
    for (int other = 0; other < parent->rank_count; other++) {
        struct split_note note;
        exchange_read(&parent->roster, other, &note, sizeof note);
        if (note.color != own.color) {
            continue;
        }
        if (rank_count++ == 0) {
            setup->id = note.id;
        }
        rank += note.key < own.key || (note.key == own.key && other < parent->rank);
    }
    setup->comm->rank = rank;
    setup->comm->rank_count = rank_count;
    return RONDO_OK;
}

/* The splits of one parent exchange their notes in the order of the calls. */
static rondo_status split_parent(struct setup *setup) {
    rondo_comm *parent = setup->parent;
    while (atomic_load(&parent->splits_done) != setup->turn &&
           atomic_load(&parent->status) == RONDO_OK) {
        clock_sleep(100 * MICROSECOND);
    }
    rondo_status status = comm_status(parent);
    if (status == RONDO_OK) {
        status = exchange_colors(setup);
    }
    if (status != RONDO_OK) {
        status = comm_fail_with_last_error(parent, status);
    }
    atomic_fetch_add(&parent->splits_done, 1);
    atomic_fetch_sub(&parent->background_splits, setup->comm->options.nonblocking);
    return status;
}

static bool has_no_color(const struct setup *setup) {
    return setup->parent && setup->color == RONDO_NO_COLOR;
}

static void *run(void *argument) {
    struct setup *setup = argument;
    setup->status = setup->parent ? split_parent(setup) : RONDO_OK;
    if (setup->status != RONDO_OK) {
        comm_record_failure(setup->comm, setup->status, rondo_last_error());
    } else if (!has_no_color(setup)) {
        setup->status = comm_join(setup->comm, &setup->id);
    }
    return NULL;
}

static void free_setup(struct setup *setup) {
    if (has_no_color(setup)) {
        comm_release(setup->comm); /* for the handle that nobody got */
    }
    if (setup->parent) {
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
    if (!has_no_color(setup)) {
        *setup->handle = NULL;
        comm_record_failure(setup->comm, RONDO_ERROR_ABORTED, "the communicator was never made");
        comm_destroy_now(setup->comm);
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
        comm_record_failure(setup->comm, status, reason.string);
    }
    for (struct setup *setup = unstarted; setup; setup = setup->next) {
        setup->status = comm_record_failure(setup->comm, status, reason.string);
        if (setup->parent) {
            comm_record_failure(setup->parent, status, reason.string);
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
            struct text reason = {0};
            text_add(&reason, "%s", rondo_last_error());
            setups_discard(list);
            status_remember(reason.string);
            return status;
        }
        pthread_detach(thread);
        list = next;
    }
    return RONDO_IN_PROGRESS;
}

static rondo_status run_and_wait(struct setup *list) {
    for (struct setup *setup = list; setup; setup = setup->next) {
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
    struct failure first = {.status = RONDO_OK};
    while (list) {
        struct setup *setup = list;
        list = list->next;
        if (setup->has_thread) {
            pthread_join(setup->thread, NULL);
        }
        if (setup->status == RONDO_OK) {
            free_setup(setup);
            continue;
        }
        if (first.status == RONDO_OK) {
            first = setup->comm->failure;
        }
        give_up(setup);
    }
    if (first.status != RONDO_OK) {
        status_remember(first.text);
    }
    return first.status;
}

rondo_status setups_run(struct setup *list) {
    for (struct setup *setup = list; setup; setup = setup->next) {
        if (setup->parent) {
            setup->turn = atomic_fetch_add(&setup->parent->splits_begun, 1);
            atomic_fetch_add(&setup->parent->background_splits, setup->comm->options.nonblocking);
        }
    }
    return list->comm->options.nonblocking ? run_in_background(list) : run_and_wait(list);
}
