#include "bootstrap/root.h"

#include "peers/remote/gossip.h"
#include "peers/remote/remote_entry.h"
#include "socket/listener.h"
#include "util/descriptors.h"
#include "util/timeouts.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct root {
    struct service service;
    const char *owner;
    struct listener *listener;
    struct timer timer;
    int64_t closes_at; /* 0 until that is known */
    bool is_closing;
    bool was_called;
    atomic_bool lacks_descriptors;
    struct refusals refusals;
    struct peer_table peers; /* all remote entries; made for the first caller */
    struct gossip gossip;
};

struct service_name root_name(const struct unique_id *id) {
    const struct service_name name = {.comm = {id->name[0], id->name[1]}, .kind = SERVICE_ROOT};
    return name;
}

static void free_root(struct root *root) {
    service_close(&root->service);
    timer_stop(&root->timer);
    if (root->peers.header) {
        gossip_close(&root->gossip);
        munmap(root->peers.header, peer_table_bytes(root->peers.rank_count));
    }
    listener_close(root->listener);
    free(root);
}

/* The ranks that it has admitted learn of it now, and the others as those hang up. */
static void refuse_for_lack_of_descriptors(const struct root *root) {
    struct text reason = {0};
    text_add(&reason, "rank 0, or the maker of the unique id (pid %d), ", getpid());
    descriptors_describe_lack(&reason);
    peers_refuse(&root->peers, reason.string);
}

static void tick(struct timer *timer) {
    struct root *root = CONTAINER_OF(timer, struct root, timer);
    if (root->peers.header) {
        if (atomic_exchange(&root->lacks_descriptors, false)) {
            refuse_for_lack_of_descriptors(root);
        }
        gossip_tick(&root->gossip);
    }
    if (root->closes_at != 0 && clock_now() >= root->closes_at &&
        (root->is_closing || !gossip_has_controls(&root->gossip))) {
        free_root(root);
    } else {
        timer_start(timer, GOSSIP_TICK);
    }
}

static void on_end(struct gossip *gossip, const struct control *control) {
    (void)control;
    struct root *root = CONTAINER_OF(gossip, struct root, gossip);
    if (!gossip_has_controls(gossip) && !root->is_closing) {
        root->closes_at =
            clock_now() + (peers_count_awaited(&root->peers) ? ROOT_OUTLIVES_FAILURE_FOR : 0);
        timer_start(&root->timer, 0);
    }
}

static bool make_peers(struct root *root, int rank_count) {
    void *memory = mmap(NULL, peer_table_bytes(rank_count), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        return false;
    }
    peer_table_format(memory, rank_count, 0);
    peer_table_view(&root->peers, memory, peer_table_bytes(rank_count));
    if (gossip_open(&root->gossip) != RONDO_OK) {
        munmap(memory, peer_table_bytes(rank_count));
        root->peers.header = NULL;
    }
    return root->peers.header != NULL;
}

static bool has_valid_rank(const struct caller *caller) {
    return caller->rank_count <= MAX_RANKS && caller->rank >= 0 &&
           caller->rank < caller->rank_count;
}

/* With a fixed address, a caller that comes after all ranks is of the job's next communicator. */
static bool takes_calls(struct service *service) {
    const struct root *root = CONTAINER_OF(service, struct root, service);
    return !root->peers.header || peers_count_awaited(&root->peers) > 0;
}

static bool has_peers(struct root *root, const struct caller *caller) {
    return root->peers.header || make_peers(root, caller->rank_count);
}

static enum answer_kind consider(struct service *service, const struct caller *caller) {
    struct root *root = CONTAINER_OF(service, struct root, service);
    if (!has_valid_rank(caller)) {
        return ANSWER_ABSENT;
    }
    root->was_called = true;
    if (caller->use == ROOT_USE_PROBE) {
        return ANSWER_CROSSED;
    }
    return takes_calls(service) && has_peers(root, caller) ? ANSWER_WELCOME : ANSWER_ABSENT;
}

/* A probe has found what it sought, and its rank will call again. */
static void on_other_encryption(struct service *service, const struct caller *caller,
                                const struct tcp_tracker *link, const char *reason) {
    struct root *root = CONTAINER_OF(service, struct root, service);
    root->was_called = true;
    if (!has_valid_rank(caller) || caller->use == ROOT_USE_PROBE || !has_peers(root, caller)) {
        return;
    }
    struct text text = {0};
    text_add(&text, "the link from %s to rank %d, ", root->owner, caller->rank);
    tcp_tracker_describe(link, &text);
    text_add(&text, ", cannot be made: %s", reason);
    peers_refuse(&root->peers, text.string);
    gossip_publish(&root->gossip);
}

/* Two users' jobs may well have the same launcher variables. Two of one user's hardly do. */
static enum answer_kind refuse(struct service *service, const struct caller *caller) {
    struct root *root = CONTAINER_OF(service, struct root, service);
    if (caller->uid != geteuid()) {
        return ANSWER_OTHER_USER;
    }
    if (has_valid_rank(caller) && !rank_set_has(&root->refusals.ranks, caller->rank)) {
        rank_set_add(&root->refusals.ranks, caller->rank);
        root->refusals.latest_at = clock_now();
    }
    return ANSWER_OTHER_KEY;
}

static void admit(struct service *service, const struct caller *caller, int socket,
                  struct tls *tls) {
    struct root *root = CONTAINER_OF(service, struct root, service);
    char version[sizeof caller->version + 1] = "";
    memcpy(version, caller->version, sizeof caller->version);
    struct text claimant = {0};
    text_add(&claimant, "rank %d", caller->rank);
    const bool fits = peer_table_admits(&root->peers, claimant.string, version, caller->rank_count);
    struct control *control = gossip_add_control(&root->gossip, socket, tls, caller->rank);
    if (control) {
        control->only_hears_refusal = !fits;
    }
    gossip_publish(&root->gossip);
    timer_start(&root->timer, GOSSIP_TICK);
}

static rondo_status start(const struct unique_id *id, const struct settings *settings,
                          struct listener *listener) {
    struct root *root = calloc(1, sizeof *root);
    if (!root) {
        listener_close(listener);
        return fail_no_memory("a unique id");
    }
    root->service = (struct service){.name = root_name(id),
                                     .secret = {id->secret[0], id->secret[1]},
                                     .encryption = settings->encryption,
                                     .consider = consider,
                                     .takes_calls = takes_calls,
                                     .on_other_encryption = on_other_encryption,
                                     .admit = admit,
                                     .refuse = id->proof == PROOF_SECRET ? NULL : refuse,
                                     .lacks_descriptors = &root->lacks_descriptors};
    root->owner = root_owner(id);
    root->listener = listener;
    root->timer.on_due = tick;
    root->gossip = (struct gossip){.peers = &root->peers,
                                   .cut_after = (int64_t)(settings->net_timeout * SECOND),
                                   .on_end = on_end};
    service_open(&root->service);
    return RONDO_OK;
}

rondo_status root_open(struct unique_id *id, const struct settings *settings) {
    struct interfaces interfaces;
    RETURN_IF_FAILED(interfaces_find(settings, &id->root, &interfaces));
    /* Others will call an address that the user has chosen, which need not be our favourite. */
    union address given[MOST_ADDRESSES];
    const int given_count = address_list_unpack(&id->root, given);
    bool is_covered = given_count == 0;
    for (int i = 0; i < given_count; i++) {
        is_covered |= interfaces_have(&interfaces, &given[i]);
    }
    if (!is_covered) {
        interfaces_include(&interfaces, &given[0]);
    }

    loop_lock();
    struct listener *listener;
    const struct address_list *fixed = id->root.port != 0 ? &id->root : NULL;
    rondo_status status = listener_open(&interfaces, settings, fixed, &listener);
    if (status == RONDO_OK && !fixed) {
        id->root = listener_addresses(listener, &interfaces, 0);
    }
    if (status == RONDO_OK) {
        status = start(id, settings, listener);
    }
    loop_unlock();
    return status;
}

rondo_status root_open_on_parent(const struct unique_id *id, const struct settings *settings) {
    loop_lock();
    const rondo_status status = start(id, settings, NULL);
    loop_unlock();
    return status;
}

static struct root *find_root(const struct unique_id *id) {
    const struct service_name name = root_name(id);
    struct service *service = service_find(&name);
    return service ? CONTAINER_OF(service, struct root, service) : NULL;
}

bool root_was_called(const struct unique_id *id) {
    loop_lock();
    const struct root *root = find_root(id);
    const bool was_called = root && root->was_called;
    loop_unlock();
    return was_called;
}

struct refusals root_refusals(const struct unique_id *id) {
    loop_lock();
    const struct root *root = find_root(id);
    const struct refusals refusals = root ? root->refusals : (struct refusals){0};
    loop_unlock();
    return refusals;
}

static void copy_entries(const struct peer_table *from, const struct peer_table *to) {
    for (int rank = 0; rank < from->rank_count; rank++) {
        const struct peer_state state = peer_state_of(&from->entries[rank]);
        if (state.presence != PRESENCE_AWAITED) {
            struct frame frame;
            frame_of_mailbox(from, rank, &frame);
            remote_entry_update(to, &frame);
            frame_of_state(from, rank, state, &frame);
            remote_entry_update(to, &frame);
        }
    }
}

void root_hear(const struct unique_id *id, const struct peer_table *peers) {
    loop_lock();
    struct root *root = find_root(id);
    if (root && root->peers.header && root->peers.rank_count == peers->rank_count) {
        const char *refusal = peers_refusal(peers);
        if (refusal) {
            peers_refuse(&root->peers, refusal);
        }
        copy_entries(peers, &root->peers);
        gossip_publish(&root->gossip);
    }
    loop_unlock();
}

void root_close(const struct unique_id *id, bool waits_for_late_ranks) {
    loop_lock();
    struct root *root = find_root(id);
    if (root && waits_for_late_ranks &&
        (!root->peers.header || peers_count_awaited(&root->peers) > 0)) {
        root->is_closing = true;
        root->closes_at = clock_now() + ROOT_OUTLIVES_FAILURE_FOR;
        timer_start(&root->timer, GOSSIP_TICK);
    } else if (root) {
        free_root(root);
    }
    loop_unlock();
}
