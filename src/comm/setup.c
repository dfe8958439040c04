#include "comm/setup.h"

#include "util/system.h"

#include "comm/derive.h"
#include "comm/health.h"

#include <stdlib.h>

static bool has_no_color(const struct setup *setup) {
    return setup->color == RONDO_NO_COLOR;
}

/* The others may be waiting for this rank, and cannot see a failure from before it met them. */
static void fail_companions(const struct setup *setup) {
    for (struct setup *other = setup->companions; other; other = other->next) {
        if (atomic_load(&other->comm->status) == RONDO_IN_PROGRESS) {
            comm_record_failure(other->comm, setup->status, setup->comm->failure.text);
        }
    }
}

/* Before the error shows, since the user may then try again at once. */
void setup_note_failure(const struct setup *setup) {
    if (setup->shrinkage) {
        atomic_store(&setup->shrinkage->has_failed, true);
    }
}

static void *run(void *argument) {
    struct setup *setup = argument;
    setup->status = setup->derive ? setup->derive(setup) : RONDO_OK;
    if (setup->status != RONDO_OK) {
        comm_record_failure(setup->comm, setup->status, rondo_last_error());
    } else if (!has_no_color(setup)) {
        setup->status = comm_join(setup);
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
        atomic_fetch_sub(&setup->parent->background_exchanges, setup->keeps_parent_busy);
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
        comm_record_failure(setup->comm, status, reason.string);
    }
    for (struct setup *setup = unstarted; setup; setup = setup->next) {
        setup->status = comm_record_failure(setup->comm, status, reason.string);
        if (setup->derive) {
            comm_record_failure(setup->parent, status, reason.string);
            derive_end_turn(setup);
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
    const bool nonblocking = list->comm->options.nonblocking;
    for (struct setup *setup = list; setup; setup = setup->next) {
        if (setup->derive) {
            derive_take_turn(setup);
        }
    }
    return nonblocking ? run_in_background(list) : run_and_wait(list);
}
