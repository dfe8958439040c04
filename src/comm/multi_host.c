/* What a set-up does because its ranks may be on several hosts. */
#include "bootstrap/all_gather.h"
#include "bootstrap/comm_id.h"
#include "bootstrap/root.h"
#include "bootstrap/unique_id.h"
#include "comm/setup.h"
#include "socket/local_socket.h"
#include "socket/siphash.h"
#include "topology/nearest.h"
#include "topology/spare_cores.h"
#include "transport/plugin/probe.h"
#include "util/descriptors.h"
#include "util/hash_table.h"
#include "util/log.h"
#include "util/timeouts.h"

#include <stdlib.h>
#include <string.h>

/* What each rank tells the others once it is known that they are on several hosts. */
struct network_info {
    struct address_list address_list;
    int rail;
    struct plugin_choice choice;
    struct cpu_limits cpus;
};

_Static_assert(sizeof(struct network_info) <= ALL_GATHER_BYTES, "it fits the all-gather");

static bool all_are_in_parent(const struct setup *setup) {
    return setup->parent && setup->parent_rank_count == setup->comm->rank_count;
}

static bool spans_parents_hosts(const struct setup *setup) {
    for (int rank = 1; rank < setup->parent_rank_count; rank++) {
        if (!placement_shares_host(setup->parent->remote.placement, setup->comm->parent_ranks[0],
                                   setup->comm->parent_ranks[rank])) {
            return true;
        }
    }
    return false;
}

static rondo_status check_not_failed(const void *health) {
    return health_check_not_failed(health);
}

rondo_status multi_host_find_root(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    const struct settings *settings = &comm->options.settings;
    if (all_are_in_parent(setup)) {
        const bool spans = spans_parents_hosts(setup);
        comm->id.root = spans ? setup->parent->remote.address_lists[setup->comm->parent_ranks[0]]
                              : (struct address_list){0};
        return spans && comm->rank == 0 ? root_open_on_parent(&comm->id, settings) : RONDO_OK;
    }
    setup->began_at = clock_now();
    setup->lacks_interface = settings->network && !interfaces_check(settings);
    if (unique_id_has_fixed_root(&comm->id)) {
        return comm->rank == 0 ? root_open(&comm->id, settings) : RONDO_OK;
    }
    const struct deadline deadline = comm_deadline(comm, check_not_failed, &comm->health);
    return comm_id_settle(&comm->id, comm->rank, comm->rank_count, settings, &deadline);
}

/* A name server may give them in any order. */
static uint64_t hash_addresses(const struct address_list *address_list) {
    union address addresses[MOST_ADDRESSES];
    uint64_t sum = 0;
    for (int i = address_list_unpack(address_list, addresses) - 1; i >= 0; i--) {
        sum += hash_bytes(0, &addresses[i], address_length(&addresses[i]));
    }
    return sum;
}

/* As in NCCL, GPU ranks need shared memory only where they cannot reach each other directly. */
struct unique_id multi_host_local_id(const rondo_comm *comm) {
    const struct settings *settings = &comm->options.settings;
    struct unique_id id = comm->id;
    if (id.proof != PROOF_SECRET) {
        id.name[0] ^= local_user();
        memset(id.secret, 0, sizeof id.secret);
    }
    if (id.root.port == 0) {
        return id;
    }
    /* Two jobs that share this host may differ in nothing but rank 0's host. */
    id.name[1] ^= hash_addresses(&id.root);
    id.name[0] = hash_bytes(id.name[0], settings->host_id, strlen(settings->host_id));
    if (settings->shm_disable &&
        (comm->options.device.ordinal == RONDO_DEVICE_HOST || settings->p2p_disable)) {
        id.name[1] = hash_bytes(id.name[1], &comm->rank, sizeof comm->rank);
    }
    return id;
}

void multi_host_publish(void *owner) {
    rondo_comm *comm = owner;
    if (atomic_load(&comm->remote.overlay.is_open)) {
        overlay_publish(&comm->remote.overlay);
        if (peer_is_gone(&comm->peers, comm->rank)) {
            transport_hang_up(&comm->remote.network);
        }
    }
}

static rondo_status open_overlay(rondo_comm *comm) {
    return overlay_open(&comm->remote.overlay, &comm->peers, &comm->id, &comm->options.settings);
}

static rondo_status call_root(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    if (setup->has_called_root) {
        return RONDO_OK;
    }
    const rondo_status status = open_overlay(comm);
    if (status == RONDO_ERROR_SYSTEM && !descriptors_are_free(LOOP_DESCRIPTORS)) {
        return status; /* with the reserve, it can call to say so */
    }
    setup->has_called_root = true;
    if (status == RONDO_ERROR_SYSTEM) {
        peers_hint(&comm->peers, rondo_last_error()); /* the others may all be on this host */
        return RONDO_OK;
    }
    return status == RONDO_OK ? overlay_call_root(&comm->remote.overlay) : status;
}

rondo_status multi_host_seek_ranks(struct setup *setup, int64_t waited) {
    rondo_comm *comm = setup->comm;
    struct multi_host *remote = &comm->remote;
    if (comm->id.root.port == 0) {
        peers_hint(
            &comm->peers,
            comm->id.proof == PROOF_UID
                ? "every rank must be on this host, in one network namespace, and have this uid "
                  "unless RONDO_SECRET is set"
                : "with no network, every rank must be on this host, in one network namespace");
        return RONDO_OK;
    }
    if (waited < CALL_ROOT_AFTER) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(call_root(setup));
    overlay_publish(&remote->overlay);
    if (waited > HINT_AT_NETWORK_AFTER && comm_id_seems_reused(&comm->id)) {
        static const char reuse[] =
            "NCCL_COMM_ID serves only the first communicator: for this one, "
            "one rank must make the id and pass it to the others";
        peers_hint(&comm->peers, reuse);
        if (waited > WARN_OF_REUSE_AFTER &&
            peers_count_awaited(&comm->peers) + 1 == comm->rank_count) {
            log_once(LOG_WARN, "no other rank has come; %s", reuse);
        }
    } else if (waited > HINT_AT_NETWORK_AFTER && atomic_load(&remote->overlay.is_open)) {
        struct text trouble = {0};
        overlay_describe_uplink(&remote->overlay, &trouble);
        peers_hint(&comm->peers, trouble.string);
    }
    return RONDO_OK;
}

static int count_remote_ranks(const struct peer_table *peers) {
    int count = 0;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        count += peer_is_remote(peers, rank);
    }
    return count;
}

static rondo_status fail_for_lack_of_interface(const rondo_comm *comm) {
    struct text lack = {0};
    interfaces_describe_lack(&comm->options.settings, &lack);
    return fail(RONDO_ERROR_SYSTEM, "the job is on several hosts, but %s", lack.string);
}

static rondo_status fail_for_lack_of_key(int rank, int other_rank) {
    static const char remedy[] =
        "Set RONDO_SECRET to the same long random text on every host, such as the output of "
        "`openssl rand -hex 16`";
    uint64_t key[2];
    struct text trouble = {0};
    if (!user_key_load(key, &trouble)) {
        return fail(RONDO_ERROR_SYSTEM,
                    "the job is on several hosts, but rank %d has no key to prove: %s. %s", rank,
                    trouble.string, remedy);
    }
    return fail(RONDO_ERROR_PEER,
                "rank %d and rank %d have different keys, so their hosts seem not to share "
                "~/" USER_KEY_FILE ". %s",
                rank, other_rank, remedy);
}

/* A rank that has not come, for which a process with another key has stood since then. Or -1. */
static int find_rank_with_other_key(rondo_comm *comm, int64_t since) {
    if (comm->rank == 0) {
        const struct refusals refusals = root_refusals(&comm->id);
        for (int rank = 1; refusals.latest_at < since && rank < comm->rank_count; rank++) {
            if (rank_set_has(&refusals.ranks, rank) && comm_awaits(comm, rank)) {
                return rank;
            }
        }
        return -1;
    }
    loop_lock();
    const struct dial *dial = comm->remote.overlay.uplink_dial;
    const int64_t met_at = dial ? dial_met_other_key_at(dial) : 0;
    loop_unlock();
    return met_at != 0 && met_at < since && comm_awaits(comm, 0) ? 0 : -1;
}

/* Fails if the ranks that are awaited could never get in. */
static rondo_status check_admission(const struct setup *setup) {
    rondo_comm *comm = setup->comm;
    if (setup->began_at == 0 || !unique_id_has_fixed_root(&comm->id) || !comm_is_attached(comm) ||
        peers_count_awaited(&comm->peers) == 0) {
        return RONDO_OK;
    }
    const int64_t half_of_timeout = (int64_t)(comm->options.settings.init_timeout * SECOND) / 2;
    const bool is_hurried = half_of_timeout > 0 && half_of_timeout < GIVE_UP_ON_OTHER_HOSTS_AFTER;
    const int64_t since =
        clock_now() - (is_hurried ? half_of_timeout : GIVE_UP_ON_OTHER_HOSTS_AFTER);
    if (comm->id.spans_hosts && setup->began_at < since) {
        if (setup->lacks_interface) {
            return fail_for_lack_of_interface(comm);
        }
        if (comm->id.proof == PROOF_NO_KEY) {
            return fail_for_lack_of_key(comm->rank, 0);
        }
    }
    const int other = comm->id.proof == PROOF_SECRET ? -1 : find_rank_with_other_key(comm, since);
    return other >= 0 ? fail_for_lack_of_key(comm->rank, other) : RONDO_OK;
}

rondo_status multi_host_check(const struct setup *setup) {
    rondo_comm *comm = setup->comm;
    RETURN_IF_FAILED(check_admission(setup));
    struct text trouble = {0};
    /* All news passes through the root, until this rank calls its neighbours. */
    if (!setup->has_called_root || comm->remote.overlay.address_lists ||
        !overlay_has_lost_root(&comm->remote.overlay, &trouble)) {
        return RONDO_OK;
    }
    const struct peer_table *peers = &comm->peers;
    bool has_better_reason = peers_refusal(peers) != NULL;
    for (int rank = 0; rank < comm->rank_count; rank++) {
        has_better_reason |= peer_is_gone(peers, rank);
    }
    const bool needs_root = peers_count_awaited(peers) > 0 || count_remote_ranks(peers) > 0;
    return needs_root && !has_better_reason ? fail(RONDO_ERROR_PEER, "%s", trouble.string)
                                            : RONDO_OK;
}

static int nearest_of(const rondo_comm *comm, const struct nic *nics, int count) {
    int rank_on_host = 0;
    for (int rank = 0; rank < comm->rank; rank++) {
        rank_on_host += !peer_is_remote(&comm->peers, rank);
    }
    struct affinity affinity;
    return affinity_find(comm->options.device.ordinal, &affinity) == RONDO_OK
               ? nic_nearest(nics, count, &affinity, rank_on_host)
               : 0;
}

static int choose_plugin_device(const rondo_comm *comm, const struct plugin *plugin) {
    struct nic nics[PLUGIN_MOST_DEVICES];
    for (int i = 0; i < plugin->device_count; i++) {
        nics[i] = (struct nic){plugin->devices[i].name, plugin->devices[i].pci_path};
    }
    return nearest_of(comm, nics, plugin->device_count);
}

static int choose_rail(const rondo_comm *comm) {
    const struct interfaces *interfaces = &comm->remote.overlay.interfaces;
    if (interfaces->nic_count < 2) {
        return 0;
    }
    struct nic nics[MOST_ADDRESSES];
    for (int i = 0; i < interfaces->nic_count; i++) {
        nics[i] = (struct nic){interfaces->list[i].name, NULL};
    }
    return nearest_of(comm, nics, interfaces->nic_count);
}

/* Ranks that have a NIC each gain nothing from borrowing each other's. */
static int choose_channel_count(const rondo_comm *comm) {
    const int local_ranks = comm->rank_count - count_remote_ranks(&comm->peers);
    const int nic_count = comm->remote.overlay.interfaces.nic_count;
    const int asked = comm->options.settings.channels;
    if (asked > 0) {
        return asked;
    }
    return local_ranks < nic_count ? nic_count : 1;
}

/* The same on every rank. A plugin may log it, so it must not reveal the token. */
static uint64_t id_for_plugin(const rondo_comm *comm) {
    const uint64_t key[2] = {comm->peers.entries[0].identity.host_token};
    uint64_t hash[2];
    siphash(key, &comm->rank_count, sizeof comm->rank_count, hash);
    return hash[0];
}

/* The library's own host communicators serve a parent whose plugin may need its GPU. */
static cu_context context_for_plugin(const struct setup *setup) {
    const bool serves_parent = setup->parent && setup->comm->options.is_inner;
    return (serves_parent ? setup->parent : setup->comm)->options.device.context;
}

static rondo_status open_plugin(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    const struct settings *settings = &comm->options.settings;
    if (setup->parent && setup->parent->remote.has_given_up_plugin &&
        !plugin_is_required(settings)) {
        comm->remote.has_given_up_plugin = true;
        return RONDO_OK;
    }
    cu_context context = context_for_plugin(setup);
    const struct plugin *plugin;
    RETURN_IF_FAILED(plugin_choose(settings, context, &plugin));
    if (!plugin) {
        return RONDO_OK;
    }
    if (settings->encryption.is_on) {
        return fail(
            RONDO_ERROR_USAGE,
            "encryption is asked for, but the network is the plugin %s, whose traffic Rondo "
            "cannot encrypt; NCCL_NET=Socket chooses TCP",
            plugin->calls.name);
    }
    struct text why = {0};
    comm->remote.plugin = plugin_instance_open(plugin, choose_plugin_device(comm, plugin), context,
                                               id_for_plugin(comm), &why);
    if (comm->remote.plugin) {
        return RONDO_OK;
    }
    if (plugin_is_required(settings)) {
        return fail(RONDO_ERROR_SYSTEM, "the network plugin %s did not start: %s",
                    plugin->calls.name, why.string);
    }
    log_warn("the network is TCP: the plugin %s did not start: %s", plugin->calls.name, why.string);
    return RONDO_OK;
}

static void close_plugin(struct multi_host *remote) {
    plugin_instance_close(remote->plugin);
    remote->plugin = NULL;
}

static struct plugin_choice own_choice(const struct setup *setup) {
    const struct plugin_instance *own = setup->comm->remote.plugin;
    if (!own) {
        return (struct plugin_choice){0};
    }
    const struct plugin_instance *parents = setup->parent ? setup->parent->remote.plugin : NULL;
    struct plugin_choice choice =
        plugin_choice_of(own->plugin, own->device, &setup->comm->options.settings);
    choice.is_proven =
        parents && parents->plugin == own->plugin && parents->cuda_context == own->cuda_context;
    return choice;
}

/* Afterwards the latest all-gather is `own` again. */
static rondo_status try_plugin(struct setup *setup, const struct network_info *own,
                               bool is_required) {
    rondo_comm *comm = setup->comm;
    const int64_t timeout = (int64_t)(comm->options.settings.net_timeout * SECOND);
    struct text trouble = {0};
    RETURN_IF_FAILED(
        plugin_probe(comm->remote.plugin, &comm->peers, &setup->deadline, timeout, &trouble));
    if (trouble.length > 0 && is_required) {
        return fail(RONDO_ERROR_SYSTEM, "%s", trouble.string);
    }
    if (trouble.length > 0) {
        close_plugin(&comm->remote);
        comm->remote.has_given_up_plugin = true;
        log_at(comm->rank == 0 ? LOG_WARN : LOG_INFO, "all ranks use TCP, since %s",
               trouble.string);
    }
    return all_gather_run(&comm->peers, &setup->deadline, own, sizeof *own);
}

static rondo_status agree_on_plugin(struct setup *setup, const struct network_info *own) {
    rondo_comm *comm = setup->comm;
    struct network_info first;
    all_gather_read(&comm->peers, 0, &first, sizeof first);
    bool is_required = false;
    bool is_proven = true;
    int dissenter = 0;
    struct network_info info;
    for (int rank = comm->rank_count - 1; rank >= 0; rank--) {
        all_gather_read(&comm->peers, rank, &info, sizeof info);
        is_required |= info.choice.is_required;
        is_proven &= info.choice.is_proven != 0;
        dissenter = plugin_choices_match(&first.choice, &info.choice) ? dissenter : rank;
    }
    if (dissenter == 0) {
        return comm->remote.plugin && !is_proven ? try_plugin(setup, own, is_required) : RONDO_OK;
    }
    close_plugin(&comm->remote);
    struct text text = {0};
    plugin_choice_describe(&first.choice, &comm->peers, 0, &text);
    text_add(&text, ", but ");
    all_gather_read(&comm->peers, dissenter, &info, sizeof info);
    plugin_choice_describe(&info.choice, &comm->peers, dissenter, &text);
    if (is_required) {
        return fail(RONDO_ERROR_MISMATCH, "the ranks must use one network: %s", text.string);
    }
    log_at(comm->rank == 0 ? LOG_WARN : LOG_INFO, "all ranks use TCP, since %s", text.string);
    return RONDO_OK;
}

static rondo_status read_addresses(rondo_comm *comm, int *hosts, int *rails) {
    struct multi_host *remote = &comm->remote;
    const struct peer *entries = comm->peers.entries;
    for (int rank = 0; rank < comm->rank_count; rank++) {
        struct network_info info;
        all_gather_read(&comm->peers, rank, &info, sizeof info);
        if (info.rail < 0 || info.rail >= MAX_RANKS || info.choice.device >= PLUGIN_MOST_DEVICES) {
            return fail(RONDO_ERROR_PEER, "rank %d sent a malformed address_list", rank);
        }
        remote->address_lists[rank] = info.address_list;
        rails[rank] = remote->plugin ? info.choice.device : info.rail;
        hosts[rank] = 0;
        while (entries[hosts[rank]].identity.host_token != entries[rank].identity.host_token) {
            hosts[rank]++;
        }
    }
    return placement_create(comm->rank_count, hosts, rails, &remote->placement);
}

/* The latest all-gather has every rank's network_info. */
static rondo_status count_spare_cores(const struct setup *setup) {
    rondo_comm *comm = setup->comm;
    struct cpu_limits *ranks = calloc((size_t)comm->rank_count, sizeof *ranks);
    if (!ranks) {
        return fail_no_memory("a communicator");
    }
    for (int rank = 0; rank < comm->rank_count; rank++) {
        struct network_info info;
        all_gather_read(&comm->peers, rank, &info, sizeof info);
        ranks[rank] = info.cpus;
    }
    int count = spare_cores_of(ranks, comm->rank_count, comm->rank);
    free(ranks);
    if (comm->options.device.ordinal != RONDO_DEVICE_HOST) {
        count = max_int(count - 1, 0); /* the proxy runs beside the program's own thread */
    }
    /* The parent's other ranks still need their cores. */
    const struct multi_host *parents = setup->parent ? &setup->parent->remote : NULL;
    comm->remote.spare_cores =
        parents && parents->placement ? min_int(count, parents->spare_cores) : count;
    return RONDO_OK;
}

static rondo_status exchange_addresses(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    struct multi_host *remote = &comm->remote;
    RETURN_IF_FAILED(open_plugin(setup));
    struct network_info own = {
        .rail = choose_rail(comm), .choice = own_choice(setup), .cpus = cpu_limits_find("")};
    RETURN_IF_FAILED(overlay_listen(&remote->overlay, own.rail, &own.address_list));
    RETURN_IF_FAILED(all_gather_run(&comm->peers, &setup->deadline, &own, sizeof own));
    RETURN_IF_FAILED(agree_on_plugin(setup, &own));

    const size_t rank_count = (size_t)comm->rank_count;
    remote->address_lists = calloc(rank_count, sizeof *remote->address_lists);
    remote->channel_wishes = calloc(rank_count, sizeof *remote->channel_wishes);
    int *hosts_and_rails = calloc(2 * rank_count, sizeof(int));
    const rondo_status status =
        remote->address_lists && remote->channel_wishes && hosts_and_rails
            ? read_addresses(comm, hosts_and_rails, hosts_and_rails + rank_count)
            : fail_no_memory("a communicator");
    free(hosts_and_rails);
    return status;
}

/*
 * They cannot go in the last all-gather before a commit. A rank that fails there posts again
 * without waiting, and its earlier posts may be lost.
 */
static rondo_status exchange_channel_wishes(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    const struct channel_wishes own = transport_wish_for_channels(
        choose_channel_count(comm), comm->options.settings.socket_threads, comm->remote.spare_cores,
        comm->rank_count);
    RETURN_IF_FAILED(all_gather_run(&comm->peers, &setup->deadline, &own, sizeof own));
    for (int rank = 0; rank < comm->rank_count; rank++) {
        struct channel_wishes *wishes = &comm->remote.channel_wishes[rank];
        all_gather_read(&comm->peers, rank, wishes, sizeof *wishes);
        if (wishes->usual < 1 || wishes->usual > MOST_CHANNELS ||
            wishes->for_helpers >= MOST_CHANNELS) {
            return fail(RONDO_ERROR_PEER, "rank %d sent a malformed count of channels", rank);
        }
    }
    return RONDO_OK;
}

static bool is_connected(const void *overlay) {
    return overlay_is_connected(overlay);
}

/* The id may be public, or lie in a store. It must not open what is derived from this one. */
static void renew_secret(rondo_comm *comm) {
    const uint64_t old[2] = {comm->id.secret[0], comm->id.secret[1]};
    siphash(old, &comm->peers.entries[0].identity.host_token, sizeof(uint64_t), comm->id.secret);
}

static void survey_links(void *network, struct link_states *states) {
    transport_survey(network, states);
}

rondo_status multi_host_connect(struct setup *setup, bool is_one_machine) {
    rondo_comm *comm = setup->comm;
    struct deadline *deadline = &setup->deadline;
    struct multi_host *remote = &comm->remote;
    if (count_remote_ranks(&comm->peers) == 0) {
        overlay_close(&remote->overlay);
        renew_secret(comm);
        return RONDO_OK;
    }
    RETURN_IF_FAILED(open_overlay(comm));
    if (remote->overlay.interfaces.are_substitutes) {
        return fail_for_lack_of_interface(comm);
    }
    RETURN_IF_FAILED(exchange_addresses(setup));
    RETURN_IF_FAILED(count_spare_cores(setup));
    RETURN_IF_FAILED(exchange_channel_wishes(setup));
    remote->placement->is_loopback = is_one_machine;
    const int helpers =
        transport_count_helpers(comm->options.settings.socket_threads, remote->spare_cores);
    RETURN_IF_FAILED(transport_open_network(&remote->network, &remote->overlay,
                                            remote->channel_wishes, helpers, remote->plugin));
    comm->stall.survey_links = survey_links;
    comm->stall.links = &remote->network;
    overlay_connect(&remote->overlay, remote->placement, remote->address_lists);
    RETURN_IF_FAILED(all_gather_await(&comm->peers, deadline, is_connected, &remote->overlay));
    /* After this every rank takes calls, and nobody needs the root. */
    overlay_let_root_close(&remote->overlay);
    RETURN_IF_FAILED(all_gather_run(&comm->peers, deadline, "", 0));
    overlay_drop_uplink(&remote->overlay);
    renew_secret(comm);
    log_info("rank %d is on host %d of %d, and reaches the others over %s%s", comm->rank,
             remote->placement->hosts[comm->rank], remote->placement->host_count,
             remote->network.name, comm->options.settings.encryption.is_on ? ", with TLS" : "");
    if (!remote->plugin) {
        log_info("rank %d has %d spare cores, and uses up to %d helper threads", comm->rank,
                 remote->spare_cores, helpers);
    }
    return RONDO_OK;
}

/* The local root may have failed before it called, or be the rank that died. */
static void tell_root_of_failure(struct setup *setup) {
    rondo_comm *comm = setup->comm;
    const int64_t until = clock_now() + TIME_TO_TELL_ROOT;
    if (call_root(setup) == RONDO_OK) {
        while (overlay_is_calling_root(&comm->remote.overlay) && clock_now() < until) {
            clock_sleep(SET_UP_POLL_PERIOD);
        }
        overlay_publish(&comm->remote.overlay);
    }
}

void multi_host_tell_others(struct setup *setup, int64_t until) {
    rondo_comm *comm = setup->comm;
    if (call_root(setup) != RONDO_OK) {
        return;
    }
    while (peers_count_awaited(&comm->peers) > 0 && clock_now() < until) {
        clock_sleep(POLL_PERIOD);
    }
    overlay_publish(&comm->remote.overlay);
}

/* The ranks of a child watch each other, and may come back to try again. */
void multi_host_end_setup(struct setup *setup, rondo_status status) {
    rondo_comm *comm = setup->comm;
    if (!setup->parent) {
        comm_id_end(&setup->id, status);
    }
    if (comm->id.root.port != 0 && status != RONDO_OK && comm_is_attached(comm) &&
        !all_are_in_parent(setup) && peers_count_awaited(&comm->peers) > 0) {
        tell_root_of_failure(setup);
    }
    /* A fixed root may already be that of rank 0's next communicator. */
    const bool is_rank_0s = all_are_in_parent(setup) || unique_id_has_fixed_root(&comm->id);
    if (comm->id.root.port == 0 || (is_rank_0s && comm->rank != 0)) {
        return;
    }
    if (status != RONDO_OK && comm_is_attached(comm)) {
        root_hear(&comm->id, &comm->peers);
    }
    root_close(&comm->id, status != RONDO_OK && !all_are_in_parent(setup));
}

void multi_host_close(rondo_comm *comm) {
    struct multi_host *remote = &comm->remote;
    overlay_publish(&remote->overlay);
    transport_close(&remote->network);
    close_plugin(remote);
    overlay_close(&remote->overlay);
    free(remote->placement);
    free(remote->address_lists);
    free(remote->channel_wishes);
}
