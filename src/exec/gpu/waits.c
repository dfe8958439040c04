/*
 * Reads the waits that kernels show (see kernels/protocol.h). Peers with inboxes go by their local
 * indices here.
 */
#include "exec/gpu/state.h"
#include "exec/shared_words.h"
#include "monitor/stall.h"

static void add_awaited(struct gpu_awaited *sum, struct gpu_awaited more) {
    sum->collective |= more.collective;
    sum->sends |= more.sends;
    sum->receives |= more.receives;
}

static uint64_t all_awaited(struct gpu_awaited awaited) {
    return awaited.collective | awaited.sends | awaited.receives;
}

/* The ranks that this queue waits for. */
static uint64_t awaited_by(struct gpu_awaited awaited, int queue) {
    const int peer = peer_of_queue(queue);
    if (peer < 0) {
        return awaited.collective;
    }
    return (queue < GPU_QUEUE_RECV ? awaited.sends : awaited.receives) & UINT64_C(1) << peer;
}

static bool is_closed(const struct gpu_signals *signals, int peer, int traffic, bool for_room) {
    return LOAD(signals->confirmed[peer].closed[traffic][for_room]) &&
           LOAD(signals->alerts.gates[peer].closed[traffic][for_room]);
}

static struct gpu_awaited read_gates(const struct gpu_signals *signals, int local_count) {
    struct gpu_awaited awaited = {0};
    for (int peer = 0; peer < local_count; peer++) {
        const bool in_collective = is_closed(signals, peer, GPU_COLLECTIVES, false) ||
                                   is_closed(signals, peer, GPU_COLLECTIVES, true);
        awaited.collective |= (uint64_t)in_collective << peer;
        awaited.sends |= (uint64_t)is_closed(signals, peer, GPU_TRANSFERS, true) << peer;
        awaited.receives |= (uint64_t)is_closed(signals, peer, GPU_TRANSFERS, false) << peer;
    }
    return awaited;
}

static struct gpu_awaited read_record(const struct gpu_signals *signals, int channel) {
    const struct gpu_awaited *awaited = &signals->waits[channel].awaited;
    if (!LOAD(signals->alerts.is_waiting[channel])) {
        return (struct gpu_awaited){0};
    }
    return (struct gpu_awaited){LOAD(awaited->collective), LOAD(awaited->sends),
                                LOAD(awaited->receives)};
}

static struct gpu_awaited read_records(const struct gpu_executor *executor, int peer) {
    struct gpu_awaited awaited = {0};
    for (int channel = 0; channel < executor->layout.channel_count; channel++) {
        add_awaited(&awaited, read_record(signals_of(executor, peer), channel));
    }
    return awaited;
}

void waits_open_gates(const struct gpu_executor *executor) {
    struct gpu_gate *gates = own_signals(executor)->alerts.gates;
    for (int peer = 0; peer < executor->peers.local_count; peer++) {
        __atomic_store_n((uint32_t *)&gates[peer], 0, __ATOMIC_SEQ_CST);
    }
    proxy_links_open_gates(&executor->proxy_links);
}

/* What one look finds. */
struct survey {
    struct gpu_awaited awaited;
    struct gpu_awaited gated;
    uint64_t proven; /* the ranks for which a wait has lasted since the probe was set */
    uint64_t progress;
    bool is_complete; /* all that could go on is proven to wait */

    /* Of the links through the proxy */
    bool is_gated_by_proxy;
    bool collective_is_gated_by_proxy;
    bool has_ungated_transfer; /* with more to do */
};

/*
 * A stream waits for all the queues of a group, though one of them may have what a peer needs.
 * What the proxy's peers need cannot be seen.
 */
static bool holds_back_a_queue(const struct gpu_executor *executor, const struct survey *survey) {
    const struct gpu_signals *own = own_signals(executor);
    struct gpu_awaited gated = survey->gated;
    gated.collective |= survey->collective_is_gated_by_proxy;
    const bool has_ungated_collective =
        LOAD(own->is_pending[GPU_QUEUE_COLLECTIVE]) && !gated.collective;
    if (survey->has_ungated_transfer || (executor->peers.has_proxy && has_ungated_collective)) {
        return true;
    }
    const uint64_t own_bit = UINT64_C(1) << executor->peers.local_index;
    for (int peer = 0; peer < executor->peers.local_count; peer++) {
        const struct gpu_awaited theirs =
            read_gates(signals_of(executor, peer), executor->peers.local_count);
        const int queues[] = {GPU_QUEUE_COLLECTIVE, GPU_QUEUE_SEND + peer, GPU_QUEUE_RECV + peer};
        for (size_t i = 0; peer != executor->peers.local_index && i < COUNT_OF(queues); i++) {
            const uint64_t waiters =
                awaited_by(theirs, opposite_queue(executor->peers.local_index, queues[i]));
            if (LOAD(own->is_pending[queues[i]]) && !awaited_by(gated, queues[i]) &&
                (waiters & own_bit)) {
                return true;
            }
        }
    }
    return false;
}

/* Only a queue's first channel closes gates, so another may be behind, and have what a peer needs.
 */
static bool holds_back_a_kernel(const struct gpu_executor *executor) {
    uint64_t awaited = 0;
    for (int peer = 0; peer < executor->peers.local_count; peer++) {
        awaited |= all_awaited(read_records(executor, peer));
    }
    return awaited >> executor->peers.local_index & 1;
}

static struct survey survey_channels(const struct gpu_executor *executor) {
    const struct gpu_signals *own = own_signals(executor);
    struct survey survey = {.progress = executor->proxy_links.moves};
    uint32_t proven_blocks = 0;
    uint32_t running_blocks = 0;
    for (int channel = 0; channel < executor->layout.channel_count; channel++) {
        const struct gpu_wait_record *record = &own->waits[channel];
        const bool is_proven =
            LOAD(record->probe) == executor->watch.probe && LOAD(own->alerts.is_waiting[channel]);
        const struct gpu_awaited awaited = read_record(own, channel);
        add_awaited(&survey.awaited, awaited);
        survey.progress += LOAD(record->serial);
        if (is_proven) {
            const uint32_t blocks = LOAD(record->blocks);
            survey.proven |= all_awaited(awaited);
            running_blocks = blocks > running_blocks ? blocks : running_blocks;
            proven_blocks++;
        }
    }
    survey.is_complete = proven_blocks > 0 && proven_blocks == running_blocks &&
                         executor->proxy_links.moves == executor->watch.moves_before_probe;
    return survey;
}

static void survey_proxy_gates(const struct gpu_executor *executor, struct survey *survey) {
    FOR_EACH_PROXY_LINK(link, &executor->proxy_links) {
        for (enum direction direction = 0; direction < DIRECTIONS; direction++) {
            struct forward_wait wait;
            const bool is_gated =
                forward_find_wait(&executor->proxy_links, link, direction, &wait) && wait.is_gated;
            survey->is_gated_by_proxy |= is_gated;
            survey->collective_is_gated_by_proxy |= is_gated && link->use == LINK_FOR_COLLECTIVES;
            survey->has_ungated_transfer |=
                !is_gated && LOAD(proxy_link_flags(link)->is_pending[direction == INCOMING]);
        }
    }
}

/* A gate counts once two looks have found it closed, with no piece in between. */
static void survey_gates(const struct gpu_executor *executor, struct survey *survey) {
    const struct gpu_watch *watch = &executor->watch;
    survey->gated = read_gates(own_signals(executor), executor->peers.local_count);
    add_awaited(&survey->awaited, survey->gated);
    survey_proxy_gates(executor, survey);
    const uint64_t lasting = all_awaited(survey->gated) & all_awaited(watch->gated);
    const bool any_lasts = lasting || (survey->is_gated_by_proxy && watch->was_gated_by_proxy);
    if (!any_lasts || survey->progress != watch->progress) {
        return;
    }
    survey->proven |= lasting;
    survey->is_complete = !holds_back_a_queue(executor, survey) && !holds_back_a_kernel(executor);
    if (!survey->is_complete) {
        waits_open_gates(executor);
    }
}

static struct signature read_call(const struct gpu_signals *signals, int queue, bool of_first) {
    const struct signature *call = &signals->calls[queue][!of_first];
    return (struct signature){LOAD(call->count), LOAD(call->call), LOAD(call->shape)};
}

static bool first_channel_waits(const struct gpu_executor *executor, const struct survey *survey,
                                int queue) {
    const int first = layout_first_channel(&executor->layout, executor->peers.local_index, queue);
    return awaited_by(survey->gated, queue) ||
           awaited_by(read_record(own_signals(executor), first), queue);
}

/* A peer that has the call behind it is not waited for, and one that waits in it shows that. */
static struct gpu_wait examine(const struct gpu_executor *executor, const struct survey *survey,
                               int queue, int peer) {
    const bool of_first = first_channel_waits(executor, survey, queue);
    const struct signature own = read_call(own_signals(executor), queue, of_first);
    const struct signature theirs = read_call(
        signals_of(executor, peer), opposite_queue(executor->peers.local_index, queue), true);
    const enum kind transfer = queue < GPU_QUEUE_RECV ? KIND_SEND : KIND_RECV;
    return (struct gpu_wait){
        .kind = queue == GPU_QUEUE_COLLECTIVE ? signature_kind(&own) : transfer,
        .signature = own,
        .peer = executor->peers.local_ranks[peer],
        .has_called = !of_first || !call_is_before(theirs.call, own.call),
        .is_in_vain = (survey->proven & executor->watch.gone_before_probe) >> peer & 1};
}

/* A rank that is gone outweighs one that is late, and that outweighs one that has arrived. */
static int weight_of(const struct gpu_wait *wait) {
    return 1 + !wait->has_called + 2 * wait->is_in_vain;
}

/* What the waits found so far come to. */
struct choice {
    struct gpu_wait heaviest;
    int weight; /* 0 while there is none */
    struct rank_set blockers;
    struct signature collective;
    bool involves_relay;
};

static void consider(struct choice *choice, const struct gpu_wait *wait) {
    rank_set_add(&choice->blockers, wait->peer);
    if (weight_of(wait) > choice->weight) {
        choice->weight = weight_of(wait);
        choice->heaviest = *wait;
    }
}

static void consider_inboxes(const struct gpu_executor *executor, const struct survey *survey,
                             struct choice *choice) {
    for (int peer = 0; peer < executor->peers.local_count; peer++) {
        const int queues[] = {GPU_QUEUE_COLLECTIVE, GPU_QUEUE_SEND + peer, GPU_QUEUE_RECV + peer};
        for (size_t i = 0; i < COUNT_OF(queues); i++) {
            if (awaited_by(survey->awaited, queues[i]) >> peer & 1) {
                const struct gpu_wait wait = examine(executor, survey, queues[i], peer);
                consider(choice, &wait);
            }
        }
    }
    if (first_channel_waits(executor, survey, GPU_QUEUE_COLLECTIVE)) {
        choice->collective = read_call(own_signals(executor), GPU_QUEUE_COLLECTIVE, true);
    }
}

static void consider_proxy_link(const struct gpu_executor *executor, const struct proxy_link *link,
                                enum direction direction, struct choice *choice) {
    struct forward_wait found;
    if (!forward_find_wait(&executor->proxy_links, link, direction, &found)) {
        return;
    }
    struct gpu_wait wait = {.kind = direction == OUTGOING ? KIND_SEND : KIND_RECV,
                            .signature = found.call,
                            .peer = found.peer,
                            .has_called = !found.is_of_first_channel,
                            .is_in_vain = found.is_in_vain};
    if (link->use == LINK_FOR_COLLECTIVES) {
        wait.kind = signature_kind(&found.call);
        wait.has_called |= stall_peer_has_called(executor->peer_table, link->peer, found.call.call);
        choice->collective = found.is_of_first_channel ? found.call : choice->collective;
    }
    choice->involves_relay |= found.involves_relay;
    consider(choice, &wait);
}

/* A kernel that is not running cannot answer, so its probe stands until there is a reason. */
static void set_next_probe(struct gpu_executor *executor, const struct survey *survey) {
    struct gpu_watch *watch = &executor->watch;
    uint64_t gone = 0;
    for (int peer = 0; peer < executor->peers.local_count; peer++) {
        const int rank = executor->peers.local_ranks[peer];
        gone |= (uint64_t)peer_is_gone(executor->peer_table, rank) << peer;
    }
    if (survey->is_complete || gone != watch->gone_before_probe ||
        executor->proxy_links.moves != watch->moves_before_probe) {
        STORE(own_signals(executor)->control.probe, ++watch->probe);
    }
    watch->gone_before_probe = gone;
    watch->moves_before_probe = executor->proxy_links.moves;
    watch->gated = survey->gated;
    watch->was_gated_by_proxy = survey->is_gated_by_proxy;
}

bool waits_find(struct gpu_executor *executor, struct gpu_wait *wait) {
    struct survey survey = survey_channels(executor);
    survey_gates(executor, &survey);
    struct choice choice = {0};
    consider_inboxes(executor, &survey, &choice);
    FOR_EACH_PROXY_LINK(link, &executor->proxy_links) {
        consider_proxy_link(executor, link, OUTGOING, &choice);
        consider_proxy_link(executor, link, INCOMING, &choice);
    }
    *wait = choice.heaviest;
    wait->blockers = choice.blockers;
    wait->is_settled = survey.is_complete && !choice.involves_relay;
    wait->progress = survey.progress;
    wait->collective = choice.collective;
    set_next_probe(executor, &survey);
    return choice.weight > 0;
}
