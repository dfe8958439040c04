#include "comm/shortage.h"

#include "bootstrap/rendezvous.h"
#include "comm/health.h"
#include "util/descriptors.h"

#include <string.h>

#define WAIT_FOR_OTHERS (2 * SECOND)

enum {
    DESCRIPTORS_TO_MEET = 4 /* the hub's socket and a guest's, and the shared memory twice */
};

static struct text describe(const rondo_comm *comm) {
    struct text text = {0};
    text_add(&text, "rank %d ", comm->rank);
    descriptors_describe_lack(&text);
    return text;
}

static rondo_status fail_for_shortage(const rondo_comm *comm) {
    const struct text text = describe(comm);
    return fail(RONDO_ERROR_SYSTEM, "%s", text.string);
}

rondo_status shortage_check_before_meeting(const rondo_comm *comm) {
    reserve_release();
    return descriptors_are_free(DESCRIPTORS_TO_MEET) ? RONDO_OK : fail_for_shortage(comm);
}

rondo_status shortage_check_on_peers(const rondo_comm *comm) {
    return comm->rank_count == 1 || reserve_fill() ? RONDO_OK : fail_for_shortage(comm);
}

rondo_status shortage_check_connections(const rondo_comm *comm) {
    const bool is_short = comm->is_signed_in && atomic_load(&comm->entry->lacks_descriptors);
    return is_short ? fail_for_shortage(comm) : RONDO_OK;
}

/* The step that failed may have closed a few again. */
bool shortage_caused_failure(const rondo_comm *comm) {
    struct text text = describe(comm);
    if (strcmp(rondo_last_error(), text.string) == 0) {
        return true;
    }
    if (descriptors_are_free(DESCRIPTORS_TO_MEET)) {
        return false;
    }
    text_add(&text, ": %s", rondo_last_error());
    status_remember(text.string);
    return true;
}

/* The parent's connections are there already, but carry only the parent's own failure. */
static void fail_parent(const struct setup *setup) {
    comm_record_failure(setup->parent, RONDO_ERROR_SYSTEM, setup->comm->failure.text);
    atomic_store(&setup->parent->entry->is_out_of_step, true);
    peers_send_news(&setup->parent->peers);
}

/* That takes only one descriptor. */
static void tell_hub(const rondo_comm *comm) {
    const int64_t until = clock_now() + WAIT_FOR_OTHERS;
    while (descriptors_are_free(1) && clock_now() < until &&
           !rendezvous_tell(&comm->meeting_place, comm->failure.text, until)) {
        clock_sleep(DEADLINE_TICK);
    }
}

void shortage_tell_others(const struct setup *setup) {
    rondo_comm *comm = setup->comm;
    const bool has_companions = setup->companions && setup->companions->next;
    const bool others_are_unaware =
        !comm->is_signed_in || (comm->id.root.port != 0 && peers_count_awaited(&comm->peers) > 0);
    if (!others_are_unaware || comm->rank_count == 1) {
        return;
    }
    if (setup->parent && !setup->shrinkage) {
        fail_parent(setup);
    } else if (comm->is_signed_in) {
        cluster_tell_others(comm, clock_now() + WAIT_FOR_OTHERS);
    } else if (!has_companions) {
        tell_hub(comm);
    }
}
