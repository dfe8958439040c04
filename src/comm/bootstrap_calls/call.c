#include "comm/bootstrap_calls/call.h"

#include "bootstrap/all_gather.h"
#include "comm/setup.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <stdio.h>
#include <stdlib.h>

static const struct {
    const char *name;
    const char *deed;
} purposes[] = {[PURPOSE_SPLIT] = {"comm_split", "splits or grows the communicator"},
                [PURPOSE_WINDOW] = {"window_register", "registers a window"},
                [PURPOSE_ALLOCATION] = {"window_allocate", "makes a device communicator"},
                [PURPOSE_SUSPEND] = {"comm_suspend", "suspends the communicator"},
                [PURPOSE_RESUME] = {"comm_resume", "resumes the communicator"}};

const char *purpose_name(enum purpose purpose) {
    return purposes[purpose].name;
}

/* ---- All-gathers ---- */

rondo_status comm_all_gather(rondo_comm *comm, struct deadline *deadline, const void *data,
                             size_t bytes) {
    RETURN_IF_FAILED(all_gather_run(&comm->peers, deadline, data, bytes));
    const enum purpose own = *(const enum purpose *)data;
    for (int rank = 0; rank < comm->rank_count; rank++) {
        enum purpose theirs;
        all_gather_read(&comm->peers, rank, &theirs, sizeof theirs);
        if (theirs != own) {
            struct text name = {0};
            peer_name(&comm->peers, rank, &name);
            return fail(RONDO_ERROR_MISMATCH, "%s %s, but rank %d %s", name.string,
                        theirs < COUNT_OF(purposes) ? purposes[theirs].deed : "is in another call",
                        comm->rank, purposes[own].deed);
        }
    }
    return RONDO_OK;
}

void comm_leave_all_gathers(rondo_comm *comm, rondo_status status) {
    struct text reason = {0};
    text_add(&reason, "%s", rondo_last_error());
    health_fail_with_last_error(&comm->health, status);
    atomic_store(&peers_own_entry(&comm->peers)->mailbox.is_out_of_step, true);
    peers_send_news(&comm->peers);
    status_remember(reason.string);
}

/* ---- One call ---- */

rondo_status bootstrap_call_check(const struct bootstrap_call *call, enum comm_call what) {
    const rondo_comm *comm = call->comm;
    const char *name = purpose_name(call->purpose);
    RETURN_IF_FAILED(life_cycle_check(atomic_load(&comm->state), &comm->health, what, name));
    if (!comm_is_of_this_process(comm)) {
        return fail(RONDO_ERROR_USAGE, "%s: comm belongs to the process that forked this one",
                    name);
    }
    return RONDO_OK;
}

static rondo_status check_prospects(const void *context) {
    const struct bootstrap_call *call = context;
    if (stall_is_interrupted()) {
        return fail(RONDO_ERROR_ABORTED, "rank %d was interrupted in %s", call->comm->rank,
                    purpose_name(call->purpose));
    }
    return bootstrap_call_check(call, CALL_ALL_GATHER);
}

/* A split that does not block may still be using the all-gathers. */
static rondo_status run_in_turn(struct bootstrap_call *call) {
    rondo_comm *comm = call->comm;
    const unsigned ticket = atomic_fetch_add(&comm->children.next_ticket, 1);
    rondo_status status;
    while ((status = check_prospects(call)) == RONDO_OK &&
           atomic_load(&comm->children.serving) != ticket) {
        clock_sleep(SET_UP_POLL_PERIOD);
    }
    if (status == RONDO_OK) {
        call->deadline = comm_deadline(comm, check_prospects, call);
        call->deadline.call = purpose_name(call->purpose);
        status = call->run(call);
    } else {
        comm_leave_all_gathers(comm, status);
    }
    atomic_fetch_add(&comm->children.serving, 1);
    /* An all-gather can see this rank's own abort in the peer table, and take it for a peer's. */
    if (status == RONDO_ERROR_PEER) {
        RETURN_IF_FAILED(bootstrap_call_check(call, CALL_ALL_GATHER));
    }
    return status;
}

/* ---- Several, with a thread for each rank but the last ---- */

struct share {
    struct bootstrap_call *const *first;
    struct bootstrap_call *const *end; /* of all ranks' */
    pthread_t thread;
    bool has_thread;
    struct failure failure;
};

static void keep_failure(struct share *share, rondo_status status) {
    if (status != RONDO_OK && share->failure.status == RONDO_OK) {
        share->failure.status = status;
        snprintf(share->failure.text, sizeof share->failure.text, "%s", rondo_last_error());
    }
}

static void *run_share(void *argument) {
    struct share *share = argument;
    for (struct bootstrap_call *const *each = share->first; each < share->end; each++) {
        if ((*each)->comm == (*share->first)->comm) {
            keep_failure(share, run_in_turn(*each));
        }
    }
    return NULL;
}

static size_t find_shares(struct bootstrap_call *const *calls, size_t count, struct share *shares) {
    size_t share_count = 0;
    for (struct bootstrap_call *const *each = calls; each < calls + count; each++) {
        size_t index = 0;
        while (index < share_count && (*shares[index].first)->comm != (*each)->comm) {
            index++;
        }
        if (index == share_count) {
            shares[share_count++] = (struct share){.first = each, .end = calls + count};
        }
    }
    return share_count;
}

rondo_status bootstrap_calls_run(struct bootstrap_call *const *calls, size_t count) {
    struct share *shares = calloc(count, sizeof *shares);
    if (!shares) {
        return fail_no_memory("a group");
    }
    const size_t share_count = find_shares(calls, count, shares);
    for (struct share *share = shares; share + 1 < shares + share_count; share++) {
        const rondo_status status = thread_start(&share->thread, "rondo-setup", run_share, share);
        share->has_thread = status == RONDO_OK;
        if (status != RONDO_OK) {
            keep_failure(share, status);
            comm_leave_all_gathers((*share->first)->comm, status);
        }
    }
    run_share(&shares[share_count - 1]);
    rondo_status status = RONDO_OK;
    for (struct share *share = shares; share < shares + share_count; share++) {
        if (share->has_thread) {
            pthread_join(share->thread, NULL);
        }
        if (status == RONDO_OK && share->failure.status != RONDO_OK) {
            status = share->failure.status;
            status_remember(share->failure.text);
        }
    }
    free(shares);
    return status;
}
