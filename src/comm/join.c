/* A rank meets the others, and opens its executor. */
#include "bootstrap/all_gather.h"
#include "bootstrap/commit.h"
#include "bootstrap/failure_responder.h"
#include "comm/derive.h"
#include "comm/health.h"
#include "comm/introduce.h"
#include "comm/setup.h"
#include "comm/shortage.h"
#include "comm/tracing.h"
#include "util/descriptors.h"
#include "util/log.h"
#include "util/system.h"

#include <stdio.h>
#include <stdlib.h>

static bool is_on_device(const rondo_comm *comm) {
    return comm->options.device.ordinal != RONDO_DEVICE_HOST;
}

static bool needs_ferry(const rondo_comm *comm) {
    return is_on_device(comm) && (comm->cluster.placement || comm->rank_count > GPU_MAX_RANKS ||
                                  comm->options.settings.gpu_schedule == GPU_SCHEDULE_PROXY);
}

struct deadline comm_deadline(const rondo_comm *comm, rondo_status (*check)(const void *),
                              const void *context) {
    struct deadline deadline = stall_make_deadline(&comm->options.settings, comm->rank);
    deadline.check = check;
    deadline.context = context;
    return deadline;
}

static bool is_awaited(const rondo_comm *comm, int rank) {
    return !comm->is_signed_in ||
           atomic_load(&comm->peers.entries[rank].presence) == PRESENCE_AWAITED;
}

/* Ranks that have yet to come cannot be watched, but the parent communicator knows of their ends.
 */
static rondo_status check_parent_ranks(const struct setup *setup) {
    for (int rank = 0; setup->comm->is_signed_in && rank < setup->parent_rank_count; rank++) {
        const struct peer_table *parent = &setup->parent->peers;
        const int parent_rank = setup->parent_ranks[rank];
        const struct peer *entry = &parent->entries[parent_rank];
        if (!setup->shrinkage && atomic_load(&entry->is_out_of_step) &&
            is_awaited(setup->comm, rank)) {
            struct text name = {0};
            peer_name(parent, parent_rank, &name);
            const bool has_failed = atomic_load(&entry->presence) == PRESENCE_FAILED;
            return fail(RONDO_ERROR_PEER, "%s of the parent communicator gave up on this %s%s%s",
                        name.string, setup->derive ? "split or growth" : "set-up",
                        has_failed ? ": " : "", has_failed ? entry->failure.text : "");
        }
        if (atomic_load(&entry->has_ended) && is_awaited(setup->comm, rank)) {
            struct text name = {0};
            if (!setup->shrinkage) { /* whose ranks have all had an error, and gone on */
                cause_describe(parent, parent_rank, &name);
            }
            peer_name(parent, parent_rank, &name);
            const char *cause = entry->child_failure;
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
    return comm->is_signed_in && peers_count_awaited(&comm->peers) > 0 &&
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
    RETURN_IF_FAILED(comm_check_not_failed(setup->comm));
    RETURN_IF_FAILED(check_parent_ranks(setup));
    rondo_comm *comm = setup->comm;
    RETURN_IF_FAILED(shortage_check_connections(comm));
    RETURN_IF_FAILED(cluster_check(comm));
    RETURN_IF_FAILED(check_process(comm, &comm->id.maker, "the process that made the unique id"));
    return check_process(comm, &comm->vanished_hub, "the first rank to arrive");
}

static rondo_status sign_in(rondo_comm *comm, int *file) {
    const bool is_first = *file < 0;
    const int rank_count = comm->rank_count;
    uint64_t host_token = 0;
    if (is_first) {
        size_t executor_bytes = shm_links_bytes(rank_count, comm->id.root.port != 0);
        if (is_on_device(comm) && rank_count <= GPU_MAX_RANKS) {
            executor_bytes = max_size(executor_bytes, gpu_region_bytes(rank_count));
        }
        RETURN_IF_FAILED(random_bytes(&host_token, sizeof host_token));
        RETURN_IF_FAILED(memory_file_create(SEGMENT_FILE_NAME,
                                            peer_table_bytes(rank_count) + executor_bytes, file));
    }
    RETURN_IF_FAILED(segment_map(*file, &comm->segment));
    if (is_first) {
        peer_table_format(comm->segment->base, rank_count, host_token);
    }
    RETURN_IF_FAILED(peer_table_open(&comm->peers, comm->segment->base, comm->rank, rank_count));
    comm->peers.on_news = cluster_publish;
    comm->peers.owner = comm;
    atomic_store(&comm->peers.parent_ranks, comm->is_shrunk ? comm->parent_ranks : NULL);
    comm->peers.subgroup = comm->subgroup;
    comm->monitored = (struct monitored_rank){.peers = &comm->peers,
                                              .health = &comm->health,
                                              .overlay = &comm->cluster.overlay,
                                              .watch = watch_comm,
                                              .owner = comm};
    RETURN_IF_FAILED(
        monitor_add(&comm->monitored, comm->options.name, comm->options.device.ordinal));
    comm->entry = peers_own_entry(&comm->peers);
    if (comm->options.is_inner && !is_on_device(comm)) {
        atomic_store(&comm->entry->hiding, PEER_HIDDEN);
    }

    cause_add_peers(&comm->peers);
    pthread_mutex_lock(&comm->status_lock);
    comm->is_signed_in = true;
    comm->health.peers = &comm->peers;
    if (atomic_load(&comm->status) != RONDO_IN_PROGRESS) {
        peers_depart(&comm->peers, PRESENCE_ABORTED, NULL);
    }
    pthread_mutex_unlock(&comm->status_lock);
    return RONDO_OK;
}

static rondo_status meet(rondo_comm *comm, struct hub *hub, struct deadline *deadline, int *file) {
    if (comm->rank_count > 1) {
        RETURN_IF_FAILED(shortage_check_before_meeting(comm));
        RETURN_IF_FAILED(rendezvous_begin(&comm->meeting_place, comm->rank, deadline, hub, file));
        comm->vanished_hub = hub->vanished;
    }
    RETURN_IF_FAILED(sign_in(comm, file));
    RETURN_IF_FAILED(shortage_check_on_peers(comm));
    const int64_t began = clock_now();
    while (hub->listener >= 0 && peers_count_awaited(&comm->peers) > 0) {
        RETURN_IF_FAILED(all_gather_check_next(&comm->peers, deadline));
        /* News from other hosts does not end this wait, so it is short at first. */
        const int64_t waited = clock_now() - began;
        const int64_t limit = waited < 10 * DEADLINE_TICK ? MILLISECOND : DEADLINE_TICK;
        RETURN_IF_FAILED(hub_serve(hub, &comm->meeting_place, *file, &comm->peers, limit));
        if (peers_count_awaited(&comm->peers) > 0) {
            RETURN_IF_FAILED(cluster_look_abroad(comm, waited));
        }
        if (hub->news[0]) {
            return fail(RONDO_ERROR_PEER, "%s", hub->news);
        }
    }
    hub_close(hub);
    return RONDO_OK;
}

static rondo_status open_executor(rondo_comm *comm, int file, struct deadline *deadline) {
    const size_t offset = peer_table_bytes(comm->rank_count);
    const struct comm_options *options = &comm->options;
    comm->transfer_calls = calloc(2 * (size_t)comm->rank_count, sizeof *comm->transfer_calls);
    if (!comm->transfer_calls) {
        return fail_no_memory("a communicator");
    }
    if (!is_on_device(comm)) {
        RETURN_IF_FAILED(host_executor_open(&comm->host, &comm->peers, options->settings.isa));
    }
    bool is_one_machine;
    RETURN_IF_FAILED(comm_introduce(comm, deadline, &is_one_machine));
    RETURN_IF_FAILED(cluster_connect(comm, deadline, is_one_machine));
    comm->is_ferried = needs_ferry(comm);
    if (comm->is_ferried) {
        RETURN_IF_FAILED(host_executor_open(&comm->host, &comm->peers, options->settings.isa));
    }
    if (!is_on_device(comm) || comm->is_ferried) {
        RETURN_IF_FAILED(host_executor_link(&comm->host, comm->cluster.placement,
                                            comm->segment->base + offset, &comm->cluster.routes,
                                            comm->ranks_per_core));
    }
    if (!is_on_device(comm)) {
        return RONDO_OK;
    }
    comm->host.transfer_message_bytes =
        ferry_message_bytes(comm->rank_count, comm->host.links.slot_bytes);
    const struct ferry_setup ferry = {.message_bytes = comm->host.transfer_message_bytes,
                                      .proxy_doorbell = &comm->proxy->doorbell};
    const struct gpu_setup setup = {.peer_table = &comm->peers,
                                    .deadline = deadline,
                                    .settings = &options->settings,
                                    .traced_comm = &comm->traced,
                                    .device = options->device,
                                    .max_blocks = options->max_blocks,
                                    .segment = comm->segment,
                                    .file = file,
                                    .region_offset = offset,
                                    .ferry = comm->is_ferried ? &ferry : NULL};
    return gpu_executor_open(&comm->gpu, &setup);
}

/* If this rank now leaves the parent, a peer that it has not met would take it for the cause. */
static void leave_word_in_parent(const struct setup *setup, rondo_status status) {
    rondo_comm *parent = setup->parent;
    pthread_mutex_lock(&parent->status_lock);
    snprintf(parent->entry->child_failure, sizeof parent->entry->child_failure, "%s",
             status == RONDO_OK ? "" : rondo_last_error());
    pthread_mutex_unlock(&parent->status_lock);
}

static void set_up(const struct setup *setup) {
    rondo_comm *comm = setup->comm;
    comm->id = setup->id;

    struct deadline deadline = comm_deadline(comm, check_prospects, setup);
    struct hub hub = HUB_CLOSED;
    int file = -1;
    rondo_status status = deadline_error(&deadline);
    if (status == RONDO_OK) {
        status = derive_job_ranks(setup);
    }
    if (status == RONDO_OK) {
        reserve_release(); /* a fixed root needs a listener */
        status = cluster_find_root(setup);
        comm->meeting_place = cluster_meeting_place(comm);
    }
    if (status == RONDO_OK) {
        status = meet(comm, &hub, &deadline, &file);
    }
    if (status == RONDO_OK) {
        status = open_executor(comm, file, &deadline);
    }
    if (status == RONDO_OK && comm->is_derived) {
        status = commit_set_up(&comm->peers, &deadline);
    }
    const bool is_short = status == RONDO_ERROR_SYSTEM && shortage_caused_failure(comm);
    if (status != RONDO_OK) {
        reserve_release(); /* for telling the others */
        setup_note_failure(setup);
        comm_fail_with_last_error(comm, status);
    }
    /* Companions hear of this rank's own failure when it returns. */
    const bool has_companions = setup->companions && setup->companions->next;
    if (is_short) {
        if (comm->is_signed_in && !has_companions) {
            failure_responder_linger(&hub, &comm->meeting_place, file, &comm->peers);
        }
        /* Calling the root may need these. */
        hub_close(&hub);
        descriptor_close(&file);
        shortage_tell_others(setup);
    }
    if (setup->parent) {
        leave_word_in_parent(setup, status);
    }
    cluster_end_setup(setup, status);
    const bool failed_alone = status == RONDO_ERROR_SYSTEM && !has_companions;
    if (comm->is_signed_in && (status == RONDO_ERROR_MISMATCH || failed_alone)) {
        failure_responder_linger(&hub, &comm->meeting_place, file, &comm->peers);
    } else if (comm->is_signed_in && status == RONDO_ERROR_PEER && !setup->shrinkage) {
        /* A shrink needs none: its ranks watch each other, and may come back to try again. */
        failure_responder_start(&hub, &comm->meeting_place, file, &comm->peers);
    }
    hub_close(&hub);
    descriptor_close(&file);
    reserve_fill();
}

rondo_status comm_join(const struct setup *setup) {
    rondo_comm *comm = setup->comm;
    pthread_mutex_lock(&comm->setup_lock);
    set_up(setup);
    pthread_mutex_lock(&comm->status_lock);
    if (atomic_load(&comm->status) == RONDO_IN_PROGRESS) {
        comm_join_trace(comm, setup->parent);
        log_info("rank %d of %d is ready on %s", comm->rank, comm->rank_count,
                 comm->gpu ? "a GPU" : comm->host.kernels->name);
        atomic_store(&comm->peers.parent_ranks, NULL);
        if (!comm->options.is_inner) {
            cause_withdraw(); /* a process that makes a communicator has got over its error */
        }
        atomic_store(&comm->is_set_up, true);
        atomic_store(&comm->status, RONDO_OK);
    }
    pthread_mutex_unlock(&comm->status_lock);
    if (atomic_load(&comm->is_set_up)) {
        monitor_begin_checks(&comm->monitored);
    }
    pthread_mutex_unlock(&comm->setup_lock);
    return atomic_load(&comm->is_set_up) ? RONDO_OK : comm_status(comm);
}
