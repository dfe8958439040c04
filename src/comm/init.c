/* A rank meets the others, agrees with them, and opens its executor. */
#include "bootstrap/all_gather.h"
#include "bootstrap/rendezvous.h"
#include "comm/setup.h"
#include "progress/open.h"
#include "socket/tls/encryption.h"
#include "util/descriptors.h"
#include "util/hash_table.h"
#include "util/log.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>

enum {
    DESCRIPTORS_TO_MEET = 4 /* the local root's socket and a client's, and the segment twice */
};

static bool is_on_device(const rondo_comm *comm) {
    return comm->options.device.ordinal != RONDO_DEVICE_HOST;
}

/* Companions hear of this rank's own failure when it returns. */
static bool has_companions(const struct setup *setup) {
    return setup->companion_count > 1;
}

/* ---- A rank that has run out of file descriptors ---- */

static struct text describe_shortage(const rondo_comm *comm) {
    struct text text = {0};
    text_add(&text, "rank %d ", comm->rank);
    descriptors_describe_lack(&text);
    return text;
}

static rondo_status fail_for_shortage(const rondo_comm *comm) {
    const struct text text = describe_shortage(comm);
    return fail(RONDO_ERROR_SYSTEM, "%s", text.string);
}

/* If so, the last error says it afterwards. The step that failed may have closed a few again. */
static bool is_caused_by_shortage(const rondo_comm *comm) {
    struct text text = describe_shortage(comm);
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
    health_record(&setup->parent->health, RONDO_ERROR_SYSTEM, setup->comm->health.failure.text);
    atomic_store(&peers_own_entry(&setup->parent->peers)->mailbox.is_out_of_step, true);
    peers_send_news(&setup->parent->peers);
}

/* That takes only one descriptor. */
static void tell_local_root(const struct setup *setup) {
    const int64_t until = clock_now() + TIME_TO_TELL_OF_SHORTAGE;
    while (descriptors_are_free(1) && clock_now() < until &&
           !rendezvous_send_error(&setup->local_id, setup->comm->health.failure.text, until)) {
        clock_sleep(DEADLINE_TICK);
    }
}

/* For the ranks that cannot learn of it from the peer table or the root. */
static void tell_of_shortage(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    const bool others_are_unaware =
        !comm_is_attached(comm) ||
        (comm->id.root.port != 0 && peers_count_awaited(&comm->peers) > 0);
    if (!others_are_unaware || comm->rank_count == 1) {
        return;
    }
    if (setup->parent && !setup->shrink) {
        fail_parent(setup);
    } else if (comm_is_attached(comm)) {
        multi_host_tell_others(setup, clock_now() + TIME_TO_TELL_OF_SHORTAGE);
    } else if (!has_companions(setup)) {
        tell_local_root(setup);
    }
}

/* ---- Meeting ---- */

/* Ranks that have yet to come cannot be watched, but the parent knows of their ends. */
static rondo_status check_parent_ranks(const struct setup *setup) {
    for (int rank = 0; comm_is_attached(setup->comm) && rank < setup->parent_rank_count; rank++) {
        const struct peer_table *parent = &setup->parent->peers;
        const int parent_rank = setup->comm->parent_ranks[rank];
        const struct peer *entry = &parent->entries[parent_rank];
        if (!setup->shrink && atomic_load(&entry->mailbox.is_out_of_step) &&
            comm_awaits(setup->comm, rank)) {
            struct text name = {0};
            peer_name(parent, parent_rank, &name);
            const bool has_failed = atomic_load(&entry->liveness.presence) == PRESENCE_FAILED;
            return fail(RONDO_ERROR_PEER, "%s of the parent communicator gave up on this %s%s%s",
                        name.string, setup_asks_parent(setup) ? "split or growth" : "set-up",
                        has_failed ? ": " : "", has_failed ? entry->errors.failure.text : "");
        }
        if (atomic_load(&entry->liveness.has_ended) && comm_awaits(setup->comm, rank)) {
            struct text name = {0};
            if (!setup->shrink) { /* whose ranks have all had an error, and gone on */
                cause_describe(parent, parent_rank, &name);
            }
            peer_name(parent, parent_rank, &name);
            const char *cause = entry->errors.child_failure;
            return fail(
                RONDO_ERROR_PEER,
                "%s of the parent communicator died or left before it joined the new one%s%s",
                name.string, cause[0] ? "; its last attempt had failed: " : "", cause);
        }
    }
    return RONDO_OK;
}

/* If the process is a rank that has come, the peer table tells of its end, and names it. */
static bool needs_watching(const rondo_comm *comm, const struct process *process) {
    return comm_is_attached(comm) && peers_count_awaited(&comm->peers) > 0 &&
           peers_find_process(&comm->peers, process) < 0;
}

static rondo_status check_process(const rondo_comm *comm, const struct process *process,
                                  const char *role) {
    if (!needs_watching(comm, process) || !process_has_ended(process)) {
        return RONDO_OK;
    }
    struct text reason = {0};
    text_add(&reason, "%s (pid %d)", role, (int)process->pid);
    all_gather_describe_loss(&comm->peers, false, &reason);
    /* It may have come, and gone, since the first look. */
    return needs_watching(comm, process) ? fail(RONDO_ERROR_PEER, "%s", reason.string) : RONDO_OK;
}

static rondo_status check_prospects(const void *context) {
    const struct setup *setup = context;
    RETURN_IF_FAILED(health_check_not_failed(&setup->comm->health));
    RETURN_IF_FAILED(check_parent_ranks(setup));
    rondo_comm *comm = setup->comm;
    if (comm_is_attached(comm) &&
        atomic_load(&peers_own_entry(&comm->peers)->network.lacks_descriptors)) {
        return fail_for_shortage(comm); /* for one of its connections */
    }
    RETURN_IF_FAILED(multi_host_check(setup));
    RETURN_IF_FAILED(check_process(comm, &comm->id.maker, "the process that made the unique id"));
    return check_process(comm, &setup->local_root.vanished, "the first rank to arrive");
}

static bool watch_comm(void *owner) {
    rondo_comm *comm = owner;
    if (atomic_load(&comm->has_wait_hooks) && peers_need_this_rank(&comm->peers)) {
        comm->wait_hooks.wake(comm->wait_hooks.context);
    }
    return executor_watch(&comm->executor);
}

static rondo_status attach(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    int *file = &setup->file;
    const bool is_first = *file < 0;
    const int rank_count = comm->rank_count;
    uint64_t host_token = 0;
    if (is_first) {
        const size_t executor_bytes =
            executor_segment_bytes(rank_count, is_on_device(comm), comm->id.root.port != 0);
        RETURN_IF_FAILED(random_bytes(&host_token, sizeof host_token));
        RETURN_IF_FAILED(memory_file_create(SEGMENT_FILE_NAME,
                                            peer_table_bytes(rank_count) + executor_bytes, file));
    }
    RETURN_IF_FAILED(segment_map(*file, &comm->segment));
    if (is_first) {
        peer_table_format(comm->segment->base, rank_count, host_token);
    }
    RETURN_IF_FAILED(peer_table_open(&comm->peers, comm->segment->base, comm->rank, rank_count));
    comm->peers.on_news = multi_host_publish;
    comm->peers.owner = comm;
    atomic_store(&comm->peers.parent_ranks, setup->shrink ? comm->parent_ranks : NULL);
    peers_set_subgroup(&comm->peers, comm->subgroup, is_first);
    comm->monitored = (struct monitored_rank){.peers = &comm->peers,
                                              .health = &comm->health,
                                              .overlay = &comm->remote.overlay,
                                              .watch = watch_comm,
                                              .owner = comm};
    RETURN_IF_FAILED(
        monitor_add(&comm->monitored, comm->options.name, comm->options.device.ordinal));
    if (comm->options.is_inner && !is_on_device(comm)) {
        atomic_store(&peers_own_entry(&comm->peers)->waits.hiding, PEER_HIDDEN);
    }

    cause_add_peers(&comm->peers);
    health_attach(&comm->health, &comm->peers);
    return RONDO_OK;
}

static rondo_status meet(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    struct local_root *local_root = &setup->local_root;
    if (comm->rank_count > 1) {
        reserve_release(); /* so that the rank can reach the peer table */
        if (!descriptors_are_free(DESCRIPTORS_TO_MEET)) {
            return fail_for_shortage(comm);
        }
        RETURN_IF_FAILED(rendezvous_begin(&setup->local_id, comm->rank, &setup->deadline,
                                          local_root, &setup->file));
    }
    RETURN_IF_FAILED(attach(setup));
    if (comm->rank_count > 1 && !reserve_fill()) {
        return fail_for_shortage(comm); /* the next failure might reach nobody */
    }
    const int64_t began = clock_now();
    while (local_root->listener >= 0 && peers_count_awaited(&comm->peers) > 0) {
        RETURN_IF_FAILED(all_gather_check_next(&comm->peers, &setup->deadline));
        /* News from other hosts does not end this wait, so it is short at first. */
        const int64_t waited = clock_now() - began;
        const int64_t limit = waited < 10 * DEADLINE_TICK ? POLL_PERIOD : DEADLINE_TICK;
        RETURN_IF_FAILED(
            local_root_serve(local_root, &setup->local_id, setup->file, &comm->peers, limit));
        if (peers_count_awaited(&comm->peers) > 0) {
            RETURN_IF_FAILED(multi_host_seek_ranks(setup, waited));
        }
        if (local_root->error[0]) {
            return fail(RONDO_ERROR_PEER, "%s", local_root->error);
        }
    }
    local_root_close(local_root);
    return RONDO_OK;
}

/* ---- Agreeing ---- */

struct rank_info {
    uint64_t machine; /* several hosts may be containers on one */
    uint8_t on_device;
    uint8_t asks_for_proxy;
    uint8_t needs_commit;
    uint32_t encryption; /* its fingerprint */
    struct algo_policy policy;
    uint64_t rondo_algo; /* a hash of RONDO_ALGO */
    struct zero_copy_address zero_copy_address;
    cpu_set_t cores;
};

_Static_assert(sizeof(struct rank_info) <= ALL_GATHER_BYTES, "it fits the all-gather");

static bool policies_differ(const struct rank_info *one, const struct rank_info *other) {
    return memcmp(&one->policy, &other->policy, sizeof one->policy) != 0;
}

/* Everyone compares with rank 0, so that all give the same reason. */
static rondo_status check_agreement(const rondo_comm *comm, int rank,
                                    const struct rank_info *theirs, const struct rank_info *first) {
    const bool places_differ = theirs->on_device != first->on_device;
    const bool schedules_differ = theirs->asks_for_proxy != first->asks_for_proxy;
    const bool algorithms_differ =
        theirs->rondo_algo != first->rondo_algo && policies_differ(theirs, first);
    const bool keys_differ = theirs->encryption != first->encryption;
    if (!places_differ && !schedules_differ && !algorithms_differ && !keys_differ) {
        return RONDO_OK;
    }
    struct text text = {0};
    peer_name(&comm->peers, rank, &text);
    if (places_differ) {
        text_add(&text, " is on %s, but rank 0 is on %s (see RONDO_DEVICE)",
                 theirs->on_device ? "a GPU" : "the host", first->on_device ? "a GPU" : "the host");
    } else if (keys_differ && theirs->encryption && first->encryption) {
        text_add(&text, " and rank 0 have different keys for encryption");
    } else if (keys_differ) {
        text_add(&text, " and rank 0 differ: only one of them asks for encryption");
    } else if (schedules_differ) {
        text_add(&text, " and rank 0 differ in RONDO_GPU_SCHEDULE=proxy, which needs all ranks");
    } else {
        text_add(&text, " and rank 0 differ in RONDO_ALGO, which must be the same on all ranks");
    }
    return fail(RONDO_ERROR_MISMATCH, "%s", text.string);
}

/* NCCL lets ranks differ in its settings, but plans fit only if all choose alike. */
static void adopt_policy(rondo_comm *comm, const struct rank_info *own,
                         const struct rank_info *first) {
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
            struct rank_info theirs;
            all_gather_read(&comm->peers, rank, &theirs, sizeof theirs);
            CPU_OR(&cores, &cores, &theirs.cores);
            rank_set_add(counted, rank);
            rank_count++;
        }
    }
    comm->executor.plans.core_count += CPU_COUNT(&cores);
    if (machine_of(comm, comm->rank) == machine_of(comm, first)) {
        const size_t core_count = max_size((size_t)CPU_COUNT(&cores), 1);
        comm->ranks_per_core = (int)divide_up((size_t)rank_count, core_count);
    }
}

/* The first all-gather: ranks check that they agree, and learn of each other's machines. */
static rondo_status gather_rank_infos(struct setup *setup, bool *is_one_machine) {
    rondo_comm *comm = setup->comm;
    struct zero_copy_address *zero_copy_addresses = comm->executor.host.links.addresses;
    struct rank_info own;
    memset(&own, 0, sizeof own);
    own.machine = comm->id.root.port != 0 ? process_machine()
                                          : peers_own_entry(&comm->peers)->identity.host_token;
    own.on_device = is_on_device(comm);
    own.asks_for_proxy = own.on_device && comm->options.settings.gpu_schedule == GPU_SCHEDULE_PROXY;
    own.needs_commit = setup->needs_commit;
    own.encryption = encryption_fingerprint(&comm->options.settings.encryption);
    own.policy = comm->options.policy;
    const char *rondo_algo = comm->options.settings.algo;
    own.rondo_algo = hash_bytes(0, rondo_algo, strlen(rondo_algo));
    if (sched_getaffinity(0, sizeof own.cores, &own.cores) != 0) {
        memset(&own.cores, 0xff, sizeof own.cores); /* there are more than the set holds */
    }
    if (zero_copy_addresses) {
        own.zero_copy_address = zero_copy_addresses[comm->rank];
    }
    RETURN_IF_FAILED(all_gather_run(&comm->peers, &setup->deadline, &own, sizeof own));

    struct rank_info first;
    all_gather_read(&comm->peers, 0, &first, sizeof first);
    struct rank_set counted = {0};
    *is_one_machine = true;
    for (int rank = 0; rank < comm->rank_count; rank++) {
        struct rank_info theirs;
        all_gather_read(&comm->peers, rank, &theirs, sizeof theirs);
        RETURN_IF_FAILED(check_agreement(comm, rank, &theirs, &first));
        setup->needs_commit |= theirs.needs_commit; /* the new ranks of a growth learn it here */
        if (zero_copy_addresses) {
            zero_copy_addresses[rank] = theirs.zero_copy_address;
        }
        if (!rank_set_has(&counted, rank)) {
            *is_one_machine = rank == 0;
            count_machine(comm, rank, &counted);
        }
    }
    adopt_policy(comm, &own, &first);
    return RONDO_OK;
}

/* ---- The whole set-up ---- */

static rondo_status open_executor(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    struct executor *executor = &comm->executor;
    RETURN_IF_FAILED(executor_begin_open(executor, is_on_device(comm)));
    bool is_one_machine;
    RETURN_IF_FAILED(gather_rank_infos(setup, &is_one_machine));
    RETURN_IF_FAILED(multi_host_connect(setup, is_one_machine));
    executor->plans.placement = comm->remote.placement;
    /* A plugin may have threads of its own, which need this core to move a message. */
    executor->shares_its_core = comm->ranks_per_core > 1 || comm->remote.plugin;
    const struct executor_setup resources = {.peers = &comm->peers,
                                             .placement = comm->remote.placement,
                                             .policy = &comm->options.policy,
                                             .traced = &comm->traced,
                                             .settings = &comm->options.settings,
                                             .device = comm->options.device,
                                             .max_blocks = comm->options.max_blocks,
                                             .segment = comm->segment,
                                             .file = setup->file,
                                             .deadline = &setup->deadline,
                                             .network = &comm->remote.network,
                                             .ranks_per_core = comm->ranks_per_core};
    return executor_open(executor, &resources);
}

/* If this rank now leaves the parent, a peer that it has not met would take it for the cause. */
static void leave_word_in_parent(const struct setup *setup, rondo_status status) {
    rondo_comm *parent = setup->parent;
    struct peer *entry = peers_own_entry(&parent->peers);
    pthread_mutex_lock(&parent->health.lock);
    snprintf(entry->errors.child_failure, sizeof entry->errors.child_failure, "%s",
             status == RONDO_OK ? "" : rondo_last_error());
    pthread_mutex_unlock(&parent->health.lock);
}

static rondo_status run_steps(struct setup *setup) {
    RETURN_IF_FAILED(deadline_error(&setup->deadline));
    RETURN_IF_FAILED(child_find_job_ranks(setup));
    reserve_release(); /* a fixed root needs a listener */
    const rondo_status found = multi_host_find_root(setup);
    setup->local_id = multi_host_local_id(setup->comm); /* a failure is told there too */
    RETURN_IF_FAILED(found);
    RETURN_IF_FAILED(meet(setup));
    RETURN_IF_FAILED(open_executor(setup));
    return setup->needs_commit ? commit_set_up(&setup->comm->peers, &setup->deadline) : RONDO_OK;
}

static void close_rendezvous(struct setup *setup) {
    local_root_close(&setup->local_root);
    descriptor_close(&setup->file);
}

static void fail_setup(struct setup *setup, rondo_status status) {
    rondo_comm *comm = setup->comm;
    const bool is_short = status == RONDO_ERROR_SYSTEM && is_caused_by_shortage(comm);
    reserve_release(); /* for telling the others */
    setup_note_failure(setup);
    health_fail_with_last_error(&comm->health, status);
    if (is_short) {
        if (comm_is_attached(comm) && !has_companions(setup)) {
            failure_responder_serve_briefly(&setup->local_root, &setup->local_id, setup->file,
                                            &comm->peers);
        }
        close_rendezvous(setup); /* calling the root may need its descriptors */
        tell_of_shortage(setup);
    }
}

/* Ranks that have yet to come must not wait for those that have given up. */
static void answer_latecomers(struct setup *setup, rondo_status status) {
    const struct peer_table *peers = &setup->comm->peers;
    const bool failed_alone = status == RONDO_ERROR_SYSTEM && !has_companions(setup);
    if (status == RONDO_ERROR_MISMATCH || failed_alone) {
        failure_responder_serve_briefly(&setup->local_root, &setup->local_id, setup->file, peers);
    } else if (status == RONDO_ERROR_PEER && !setup->shrink) {
        /* A shrink needs none: its ranks watch each other, and may come back to try again. */
        failure_responder_start(&setup->local_root, &setup->local_id, setup->file, peers);
    }
}

/* Under the lock, an abort comes either wholly before this or wholly after. */
static bool become_ready(const struct setup *setup) {
    rondo_comm *comm = setup->comm;
    pthread_mutex_lock(&comm->health.lock);
    const bool is_sound = !health_has_failed(&comm->health);
    if (is_sound) {
        comm_join_trace(comm, setup->parent);
        log_info("rank %d of %d is ready on %s", comm->rank, comm->rank_count,
                 is_on_device(comm) ? "a GPU" : comm->executor.host.kernels->name);
        atomic_store(&comm->peers.parent_ranks, NULL);
        comm->health.rank = comm->rank;
        comm->health.is_parent_rank = false;
        if (!comm->options.is_inner) {
            cause_withdraw(); /* a process that makes a communicator has got over its error */
        }
        atomic_store(&comm->health.status, RONDO_OK);
        life_cycle_advance(&comm->state, EVENT_SET_UP);
    }
    pthread_mutex_unlock(&comm->health.lock);
    return is_sound;
}

rondo_status comm_init(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    pthread_mutex_lock(&comm->setup_lock);
    comm->id = setup->id;
    comm->health.rank = setup->shrink ? setup->parent->rank : comm->rank;
    comm->health.is_parent_rank = setup->shrink != NULL;
    setup->deadline = comm_deadline(comm, check_prospects, setup);
    const rondo_status status = run_steps(setup);
    if (status != RONDO_OK) {
        fail_setup(setup, status);
    }
    if (setup->parent) {
        leave_word_in_parent(setup, status);
    }
    multi_host_end_setup(setup, status);
    if (comm_is_attached(comm)) {
        answer_latecomers(setup, status);
    }
    close_rendezvous(setup);
    reserve_fill();
    if (!health_has_failed(&comm->health)) {
        comm_open_profiler(comm);
    }
    const bool is_ready = become_ready(setup);
    if (is_ready) {
        monitor_begin_checks(&comm->monitored);
    }
    pthread_mutex_unlock(&comm->setup_lock);
    return is_ready ? RONDO_OK : health_status(&comm->health);
}
