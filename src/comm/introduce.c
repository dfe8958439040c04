#include "comm/introduce.h"

#include "bootstrap/all_gather.h"
#include "util/hash_table.h"
#include "util/log.h"

#include <sched.h>
#include <string.h>

struct introduction {
    uint64_t machine; /* several hosts may be containers on one */
    uint8_t on_device;
    uint8_t asks_for_ferry;
    uint8_t has_parent;
    struct algo_policy policy;
    uint64_t rondo_algo; /* a hash of RONDO_ALGO */
    struct loan_address loan_address;
    cpu_set_t cores;
};

_Static_assert(sizeof(struct introduction) <= NOTE_BYTES, "it fits a note");

static bool policies_differ(const struct introduction *one, const struct introduction *other) {
    return memcmp(&one->policy, &other->policy, sizeof one->policy) != 0;
}

/* Everyone compares with rank 0, so that all give the same reason. */
static rondo_status check_agreement(const rondo_comm *comm, int rank,
                                    const struct introduction *theirs,
                                    const struct introduction *first) {
    const bool places_differ = theirs->on_device != first->on_device;
    const bool schedules_differ = theirs->asks_for_ferry != first->asks_for_ferry;
    const bool algorithms_differ =
        theirs->rondo_algo != first->rondo_algo && policies_differ(theirs, first);
    if (!places_differ && !schedules_differ && !algorithms_differ) {
        return RONDO_OK;
    }
    struct text text = {0};
    peer_name(&comm->peers, rank, &text);
    if (places_differ) {
        text_add(&text, " is on %s, but rank 0 is on %s (see RONDO_DEVICE)",
                 theirs->on_device ? "a GPU" : "the host", first->on_device ? "a GPU" : "the host");
    } else if (schedules_differ) {
        text_add(&text, " and rank 0 differ in RONDO_GPU_SCHEDULE=proxy, which needs all ranks");
    } else {
        text_add(&text, " and rank 0 differ in RONDO_ALGO, which must be the same on all ranks");
    }
    return fail(RONDO_ERROR_MISMATCH, "%s", text.string);
}

/* NCCL lets ranks differ in its settings, but plans fit only if all choose alike. */
static void adopt_policy(rondo_comm *comm, const struct introduction *own,
                         const struct introduction *first) {
    if (policies_differ(own, first)) {
        log_once(LOG_WARN, "this process differs from its rank 0 in NCCL_ALGO, NCCL_PROTO, "
                           "NCCL_PXN_DISABLE or NCCL_P2P_PXN_LEVEL, and takes rank 0's values");
        comm->options.policy = first->policy;
    }
}

static uint64_t machine_of(const rondo_comm *comm, int rank) {
    uint64_t machine;
    all_gather_read(&comm->peers, rank, &machine, sizeof machine);
    return machine;
}

/* Counts the cores of the machine whose first rank is `first`, and marks its ranks. */
static void count_machine(rondo_comm *comm, int first, struct rank_set *counted) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    int rank_count = 0;
    for (int rank = first; rank < comm->rank_count; rank++) {
        if (!rank_set_has(counted, rank) && machine_of(comm, rank) == machine_of(comm, first)) {
            struct introduction theirs;
            all_gather_read(&comm->peers, rank, &theirs, sizeof theirs);
            CPU_OR(&cores, &cores, &theirs.cores);
            rank_set_add(counted, rank);
            rank_count++;
        }
    }
    comm->core_count += CPU_COUNT(&cores);
    if (machine_of(comm, comm->rank) == machine_of(comm, first)) {
        const size_t core_count = max_size((size_t)CPU_COUNT(&cores), 1);
        comm->ranks_per_core = (int)divide_up((size_t)rank_count, core_count);
    }
}

rondo_status comm_introduce(rondo_comm *comm, struct deadline *deadline, bool *is_one_machine) {
    struct loan_address *loan_addresses = comm->host.loans.addresses;
    struct introduction own;
    memset(&own, 0, sizeof own);
    own.machine = peers_own_entry(&comm->peers)->host_token;
    if (comm->id.root.port != 0) {
        own.machine = process_machine();
    }
    own.on_device = comm->options.device.ordinal != RONDO_DEVICE_HOST;
    own.asks_for_ferry = own.on_device && comm->options.settings.gpu_schedule == GPU_SCHEDULE_PROXY;
    own.has_parent = comm->is_derived;
    own.policy = comm->options.policy;
    const char *rondo_algo = comm->options.settings.algo;
    own.rondo_algo = hash_bytes(0, rondo_algo, strlen(rondo_algo));
    if (sched_getaffinity(0, sizeof own.cores, &own.cores) != 0) {
        memset(&own.cores, 0xff, sizeof own.cores); /* there are more than the set holds */
    }
    if (loan_addresses) {
        own.loan_address = loan_addresses[comm->rank];
    }
    RETURN_IF_FAILED(all_gather_run(&comm->peers, deadline, &own, sizeof own));

    struct introduction first;
    all_gather_read(&comm->peers, 0, &first, sizeof first);
    struct rank_set counted = {0};
    *is_one_machine = true;
    for (int rank = 0; rank < comm->rank_count; rank++) {
        struct introduction theirs;
        all_gather_read(&comm->peers, rank, &theirs, sizeof theirs);
        RETURN_IF_FAILED(check_agreement(comm, rank, &theirs, &first));
        comm->is_derived |= theirs.has_parent; /* the new ranks of a growth learn it here */
        if (loan_addresses) {
            loan_addresses[rank] = theirs.loan_address;
        }
        if (!rank_set_has(&counted, rank)) {
            *is_one_machine = rank == 0;
            count_machine(comm, rank, &counted);
        }
    }
    adopt_policy(comm, &own, &first);
    return RONDO_OK;
}
