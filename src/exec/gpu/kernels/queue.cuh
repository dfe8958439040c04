/*
 * A channel's part in one queue. It never waits. The whole block calls each function that says
 * "block", and a single thread each that says "thread".
 *
 * One thread moves the cursor, and only between two barriers, after the others have read it.
 */
#pragma once

#include "exec/gpu/kernels/channel.cuh"
#include "exec/gpu/kernels/stamp.cuh"
#include "plan/place.h"

/* So that a thread need not come to a barrier for each look at a link. */
constexpr int polls_in_a_row = 16;

template <class T>
__device__ __forceinline__ const T *part_of(const gpu_stage &stage, uint32_t offset) {
    return reinterpret_cast<const T *>(reinterpret_cast<const char *>(&stage) + offset);
}

struct Queue {
    const Channel &channel;
    int index; /* in the work */
    gpu_queue_work work;
    int place; /* of this channel among the queue's */

    __device__ __forceinline__ Queue(const Channel &channel, int index)
        : channel(channel), index(index), work(channel.work_at<gpu_queue_work>(0)[index]) {
        place = channel.number - work.first_channel;
        place += place < 0 ? channel.launch.channel_count : 0;
    }

    __device__ __forceinline__ gpu_cursor &cursor() const {
        return channel_memory.cursors[index];
    }

    __device__ __forceinline__ const gpu_task_work &task_at(int number) const {
        return channel.work_at<gpu_task_work>(work.tasks)[number];
    }

    __device__ __forceinline__ const gpu_task_work &task() const {
        return task_at(cursor().task);
    }

    __device__ __forceinline__ const gpu_stage &stage() const {
        return *channel.work_at<gpu_stage>(cursor().stage_offset);
    }

    __device__ __forceinline__ int traffic() const {
        return work.number == GPU_QUEUE_COLLECTIVE ? GPU_COLLECTIVES : GPU_TRANSFERS;
    }

    /* A queue's first channel takes part in every task, so it numbers and traces them. */
    __device__ __forceinline__ bool is_first() const {
        return place == 0;
    }

    __device__ __forceinline__ bool is_done() const {
        return cursor().phase == GPU_PHASE_DONE;
    }

    /* The compiler can leave all that concerns the proxy out of such a link's code. */
    __device__ __forceinline__ Link link_in_inbox(gpu_operand operand, int protocol) const {
        return {channel, traffic(), place, operand.peer, operand.is_source != operand.is_reply,
                protocol};
    }

    __device__ __forceinline__ Link link_of(gpu_operand operand, int protocol) const {
        return link_of(stage(), operand, protocol);
    }

    __device__ __forceinline__ Link link_of(const gpu_stage &stage, gpu_operand operand,
                                            int protocol) const {
        Link link = link_in_inbox(operand, protocol);
        if (RARELY(operand.is_proxied)) {
            link.proxied = part_of<gpu_proxy_link>(stage, stage.proxy_links) + operand.peer;
            link.peer = GPU_PROXIED + link.proxied->rank;
            link.protocol = operand.is_reply ? GPU_REPLIES : GPU_IN_SLOTS;
        }
        return link;
    }

    /* Whether it has transfers through the proxy. */
    __device__ __forceinline__ bool is_proxied() const {
        return work.number >= GPU_QUEUE_PROXIED;
    }

    __device__ __forceinline__ const gpu_proxy_link &proxy_link() const {
        return *channel.work_at<gpu_proxy_link>(work.proxy_link);
    }

    /* In the state, or in channel_memory. */
    __device__ __forceinline__ uint32_t &call_count(gpu_counts *counts) const {
        if (work.number == GPU_QUEUE_COLLECTIVE) {
            return counts[channel.launch.rank].calls[0];
        }
        const int transfer = work.number - GPU_QUEUE_SEND;
        return counts[transfer % GPU_MAX_RANKS].calls[transfer / GPU_MAX_RANKS];
    }

    __device__ __forceinline__ bool sends() const {
        return work.number != GPU_QUEUE_COLLECTIVE && !receives();
    }

    __device__ __forceinline__ bool receives() const {
        return is_proxied() ? (work.number - GPU_QUEUE_PROXIED) % 2 : work.number >= GPU_QUEUE_RECV;
    }

    /* Of a transfer that is not proxied. */
    __device__ __forceinline__ int other_end() const {
        return (work.number - GPU_QUEUE_SEND) % GPU_MAX_RANKS;
    }

    __device__ __forceinline__ bool is_with_self() const {
        return work.number != GPU_QUEUE_COLLECTIVE && !is_proxied() &&
               other_end() == channel.launch.rank;
    }

    __device__ __forceinline__ bool has_peer(int rank) const {
        return rank < channel.launch.rank_count && rank != channel.launch.rank &&
               (work.number == GPU_QUEUE_COLLECTIVE || rank == other_end());
    }

    /* What the peer's side of this queue has answered. */
    __device__ __forceinline__ gpu_offer &own_offer(int peer) const {
        gpu_offers &offers = at_address<gpu_offers>(channel_memory.inboxes[peer].own);
        return offers.of_queue[receives() + 2 * sends()];
    }

    __device__ __forceinline__ gpu_offer &their_offer(int peer) const {
        gpu_offers &offers = at_address<gpu_offers>(channel_memory.inboxes[peer].theirs);
        return offers.of_queue[sends() + 2 * receives()];
    }

    __device__ __forceinline__ uint64_t answer_number() const {
        return load_shared(channel.state().answers[work.number]);
    }

    __device__ __forceinline__ gpu_offers &first_offers() const {
        const int rank = channel.launch.rank;
        const uint64_t first_inbox =
            rank == 0 ? channel_memory.inboxes[1].own
                      : channel_memory.inboxes[0].theirs - (rank - 1) * channel.launch.inbox_bytes;
        return at_address<gpu_offers>(first_inbox);
    }

    __device__ __forceinline__ uint64_t &worker() const {
        return first_offers().worker;
    }

    __device__ __forceinline__ uint64_t as_worker(int rank) const {
        return answer_number() * GPU_WORKER_NUMBER + rank;
    }

    __device__ __forceinline__ bool has_answered(int peer) const {
        return load_acquire(own_offer(peer).answer) / 2 >= answer_number() &&
               !(task().has_all_shares && load_acquire(worker()) == as_worker(peer));
    }

    /* ---- Moving the cursor (thread) ---- */

    __device__ gpu_stamp stamp_of_task(bool is_end) const {
        gpu_stamp stamp = {};
        stamp.arrived = cursor().arrived;
        stamp.call = cursor().signature.call;
        stamp.track = work.number;
        stamp.is_end = is_end;
        stamp.algorithm = task().algorithm;
        stamp.origin = task().origin;
        stamp.origin_time = task().origin_time;
        return stamp;
    }

    /* The other channels may take longer, so the last block ends a kernel's only queue. */
    __device__ void trace(bool is_end, bool ends_queue) const {
        const gpu_stamp stamp = stamp_of_task(is_end);
        if (ends_queue && channel.launch.has_last_stamp) {
            copy_words(&channel.state().last_stamp, &stamp, sizeof stamp);
        } else {
            append_stamp(channel.launch.stamp_log, channel.launch.stamp_counter, stamp);
        }
    }

    __device__ void send_answers() const {
        const bool offers = task().answer == GPU_OFFERS;
        const int rank = channel.launch.rank;
        const uint64_t number = answer_number() + 1;
        store_shared(channel.state().answers[work.number], number);
        const auto to_each_peer = [&](auto action) {
#pragma unroll 1
            for (int peer = 0; peer < channel.launch.rank_count; peer++) {
                if (has_peer(peer)) {
                    action(peer, their_offer(peer));
                }
            }
        };
        if (offers) {
            const gpu_buffers *buffers = channel.work_at<gpu_buffers>(task().offered);
            to_each_peer([&](int peer, gpu_offer &offer) {
                copy_words(&offer.signature, &cursor().signature, sizeof(signature));
                copy_words(&offer.buffers, &buffers[peer], sizeof(gpu_buffers));
            });
            channel.fence();
        }
        to_each_peer(
            [&](int, gpu_offer &offer) { store_shared(offer.answer, 2 * number + offers); });
        channel.full_fence(); /* also before any message, for compare_across_sizes */
        if (channel.launch.streams_wait) {
            to_each_peer([&](int peer, gpu_offer &) {
                if (load_shared(own_offer(peer).wanted) == number) {
                    gpu_gate &gate = channel.signals(peer).alerts.gates[rank];
                    store_shared(gate.closed[traffic()][receives()], false);
                }
            });
        }
    }

    __device__ __forceinline__ void enter_stage(int stage_number) const {
        cursor().phase = GPU_PHASE_STAGES;
        cursor().stage = stage_number;
        cursor().stage_offset = task().stages + stage_number * sizeof(gpu_stage);
        cursor().piece += stage().starts_piece;
    }

    __device__ __forceinline__ void enter_first_stage() const {
        cursor().piece += task().drains_links;
        cursor().alignment = task().alignment;
        enter_stage(0);
    }

    __device__ __forceinline__ void enter_phase(gpu_phase phase) const {
        cursor().phase = phase;
        cursor().piece++;
    }

    __device__ __forceinline__ uint32_t number_call() const {
        if (RARELY(is_proxied())) {
            return ++channel.proxy_counts(proxy_link().rank).counts.calls[receives()];
        }
        uint32_t &calls = call_count(channel_memory.counts);
        channel.set_count(calls, calls + 1);
        return calls;
    }

    __device__ __forceinline__ void begin_task() const {
        gpu_cursor &own = cursor();
        own.signature = {task().count, 0, task().shape};
        own.arrived = 0;
        own.tile = place;
        if (is_first() && !is_with_self()) {
            own.signature.call = number_call();
            if (RARELY(task().is_traced)) {
                trace(false, false);
            }
            /* A rank that has stopped must leave its last offer as it is. */
            if (task().answer != GPU_NO_ANSWER && !channel_memory.control.stopped) {
                send_answers();
            }
        }
        if (task().answer == GPU_OFFERS) {
            enter_phase(is_first() ? GPU_PHASE_OFFERS : GPU_PHASE_VERDICT);
        } else {
            enter_first_stage();
        }
    }

    /* A channel that only the links' plan needs must still await the verdict on an offer. */
    __device__ __forceinline__ bool has_part_in(int number) const {
        return place < task_at(number).channel_count ||
               (task_at(number).answer == GPU_OFFERS && place < task_at(number + 1).channel_count);
    }

    /* Goes to the first task from `number` on in which this channel has a part. */
    __device__ __forceinline__ void find_task(int number) const {
        while (number < work.task_count && !has_part_in(number)) {
            number++;
        }
        cursor().task = number;
        if (number == work.task_count) {
            cursor().phase = GPU_PHASE_DONE;
        } else if (RARELY(task().earlier_channels)) {
            enter_phase(GPU_PHASE_ORDER);
        } else {
            begin_task();
        }
    }

    __device__ __forceinline__ void end_task() const {
        const int next = cursor().task + 1 + (task().answer == GPU_OFFERS);
        if (RARELY(work.is_ordered)) {
            __threadfence();
            atomicAdd(&channel.state().finished[index], 1U);
        }
        if (RARELY(task().is_traced && is_first())) {
            trace(true, next == work.task_count);
        }
        find_task(next);
    }

    __device__ __forceinline__ void end_stage() const {
        gpu_cursor &own = cursor();
        own.piece += stage().ends_piece;
        const int next = own.stage + 1;
        if (next == task().stage_count &&
            (own.tile += task().channel_count) < task().tiling.tile_count) {
            enter_stage(0);
        } else if (next < task().stage_count + task().final_stages) {
            enter_stage(next);
        } else {
            end_task();
        }
    }

    /* ---- What each thread waits for ---- */

    /* A thread has one operand of a stage, or none. */
    __device__ __forceinline__ bool has_operand() const {
        return threadIdx.x < stage().operand_count;
    }

    __device__ __forceinline__ gpu_operand operand() const {
        return part_of<gpu_operand>(stage(), stage().operands)[threadIdx.x];
    }

    /* The peer that this thread may have to wait for, or -1. */
    __device__ __forceinline__ int peer() const {
        if (cursor().phase == GPU_PHASE_STAGES) {
            return has_operand() && operand().waits ? link_of(operand(), GPU_IN_SLOTS).peer : -1;
        }
        return cursor().phase == GPU_PHASE_OFFERS && has_peer(threadIdx.x) ? int(threadIdx.x) : -1;
    }

    __device__ __forceinline__ bool accepts(int peer, const signature &theirs) const {
        signature &ours = cursor().signature;
        if (RARELY(theirs.call != ours.call || !signature_agrees(&theirs, &ours))) {
            if (is_first()) { /* which has the same links, and knows the call's number */
                channel.report_mismatch(work.number, peer, ours, theirs);
            }
            return false;
        }
        return true;
    }

    __device__ __forceinline__ bool is_link_ready(const Link &link, int polls,
                                                  signature &theirs) const {
        for (int poll = 0; poll < polls; poll++) {
            if (!link.receives) {
                if (link.has_room()) {
                    return true;
                }
            } else if (const Header header = link.peek(); header.is_of(link.next())) {
                theirs = link.signature_in(header, cursor().signature.call);
                return accepts(link.peer, theirs);
            }
        }
        return false;
    }

    /* Whether what this thread waits for has come. */
    __device__ __forceinline__ bool is_ready() const {
        signature theirs;
        const gpu_cursor &own = cursor();
        if (const int awaited = peer(); awaited >= 0) {
            if (RARELY(own.is_stuck)) {
                return false;
            }
            return own.phase == GPU_PHASE_STAGES
                       ? is_link_ready(link_of(operand(), task().protocol), 1, theirs)
                       : has_answered(awaited);
        }
        if (threadIdx.x == 0 && own.phase == GPU_PHASE_ORDER) {
            const bool has_come =
                load_shared(channel.state().finished[index]) >= task().earlier_channels;
            __threadfence();
            return has_come;
        }
        return threadIdx.x != 0 || own.phase != GPU_PHASE_VERDICT ||
               load_acquire(channel.state().verdicts[index]) != GPU_UNDECIDED;
    }

    /* The link on which a peer would send if it took the call for a small one. */
    __device__ __forceinline__ Link link_from(int peer) const {
        return {channel, traffic(), place, peer, true, GPU_IN_SLOTS};
    }

    /*
     * For the first channel's thread that waits in vain. A rank whose call is large looks only at
     * answers, and one whose call is small only at links, so neither would see the other's
     * signature.
     */
    __device__ void compare_across_sizes() const {
        const gpu_offer &offer = own_offer(peer());
        const uint32_t call = cursor().signature.call;
        if (sends()) {
            return; /* the receiver compares */
        }
        if (cursor().phase == GPU_PHASE_STAGES) {
            if (load_acquire(offer.answer) == 2 * (answer_number() + 1) + 1) {
                const signature theirs = load_struct(offer.signature);
                if (theirs.call == call) {
                    accepts(peer(), theirs);
                }
            }
        } else {
            const Link link = link_from(peer());
            const Header header = link.peek();
            if (header.is_of(link.next()) && load_acquire(offer.answer) / 2 < answer_number()) {
                accepts(peer(), header.read(call));
            }
        }
    }

    /* ---- A stage (block) ---- */

    __device__ __forceinline__ Location locate(const gpu_task_work &own,
                                               gpu_operand operand) const {
        const bool is_widened = operand.is_partial && own.partial_bytes > own.element_bytes;
        if (RARELY(own.spans_links) && operand.place == PLACE_LINK) {
            return link_in_inbox(operand, own.protocol).locate_chunk(operand.chunk);
        }
        if (operand.place == PLACE_LINK || operand.place == PLACE_SCRATCH) {
            const unsigned offset = operand.chunk * own.chunk_stride;
            const uint64_t scratch =
                channel.launch.scratch + channel.number * channel.launch.scratch_bytes;
            Location location = operand.place == PLACE_LINK
                                    ? link_in_inbox(operand, own.protocol).locate(offset)
                                    : Location{scratch + offset, ACCESS_SLOT};
            location.access = is_widened ? ACCESS_WIDENED : location.access;
            return location;
        }
        const bool is_input = operand.place == PLACE_INPUT || operand.place == PLACE_PEER_INPUT;
        uint64_t buffer = is_input ? own.buffers.input : own.buffers.output;
        if (operand.place >= PLACE_PEER_INPUT && operand.peer != channel.launch.rank) {
            const gpu_buffers &offered = channel.state().offered[traffic()][operand.peer];
            buffer = load_shared(is_input ? offered.input : offered.output);
        }
        const size_t element =
            operand.chunk * own.tiling.chunk_length + cursor().tile * own.tiling.tile_length;
        const bool is_scaled = operand.place == PLACE_INPUT && own.op == OP_PREMUL_SUM;
        return {buffer + element * own.element_bytes, is_scaled ? ACCESS_SCALED : ACCESS_BUFFER};
    }

    /* A message through the proxy has no gaps for partial results, unless it holds them. */
    __device__ __forceinline__ unsigned proxied_stride(gpu_operand operand) const {
        const unsigned plain_bytes = task().tiling.tile_length * task().element_bytes;
        const unsigned plain_stride =
            (plain_bytes + GPU_TILE_ALIGNMENT - 1) / GPU_TILE_ALIGNMENT * GPU_TILE_ALIGNMENT;
        return operand.holds_partials ? task().chunk_stride : plain_stride;
    }

    /*
     * Thread. Only its header says where an incoming message lies, so the thread of each of its
     * chunks looks for that. Returns whether the operand is ready.
     */
    __device__ bool await_proxied(gpu_operand operand, signature &theirs) const {
        const Link link = link_of(operand, GPU_IN_SLOTS);
        if (operand.place != PLACE_LINK) {
            const uint64_t part = link.proxied->bundles + operand.chunk * GPU_PART_HEADER_BYTES;
            store_pair(part, Header::of(cursor().signature, 0).words);
            channel_memory.locations[threadIdx.x] = {part + GPU_PART_HEADER_BYTES, ACCESS_SLOT};
            return true;
        }
        Header header = {};
        if (operand.waits) {
            link.tell_proxy(cursor().signature);
        }
        if (link.receives) {
            header = link.peek();
            if (!header.is_of(link.next())) {
                return false;
            }
            theirs = link.signature_in(header, cursor().signature.call);
        }
        if (operand.waits && !(link.receives ? accepts(link.peer, theirs) : link.has_room())) {
            return false;
        }
        if (operand.waits && !operand.is_source) {
            /* The channels from this one on that have a tile of this round send with it. */
            const size_t tiles_left = task().tiling.tile_count - cursor().tile;
            link.set_extent(operand.message_chunks * proxied_stride(operand),
                            int(min(tiles_left, size_t(task().channel_count))),
                            cursor().tile == 0 ? task().relay_mark : int(GPU_UNMARKED));
        }
        Location location = link.locate_proxied(operand.chunk * proxied_stride(operand), header);
        if (operand.is_partial && task().partial_bytes > task().element_bytes) {
            location.access = ACCESS_WIDENED;
        }
        channel_memory.locations[threadIdx.x] = location;
        return true;
    }

    /* Thread. The cursor may have moved on. */
    __device__ void post_proxied(const gpu_stage &stage, gpu_operand operand,
                                 const signature &ours) const {
        const Link link = link_of(stage, operand, GPU_IN_SLOTS);
        link.receives ? link.take() : link.send(ours);
    }

    __device__ __forceinline__ void read_scalar() const {
        uint64_t scalar = task().scalar;
        if (task().scalar_on_device) {
            const uint8_t *bytes = reinterpret_cast<const uint8_t *>(scalar);
            scalar = 0;
#pragma unroll 1
            for (int i = 0; i < task().element_bytes; i++) {
                scalar |= uint64_t(bytes[i]) << 8 * i;
            }
        }
        channel_memory.scalar = scalar;
    }

    /* The block's last threads do this, while its first look at the links. */
    __device__ __forceinline__ void size_move(const gpu_task_work &own, gpu_move work,
                                              int number) const {
        const unsigned length = tiling_piece_length(&own.tiling, work.chunk, cursor().tile);
        const bool copies_partials = work.is_copy && work.is_partial;
        channel_memory.moves[number] = {
            work, length * (copies_partials ? own.partial_bytes : own.element_bytes)};
    }

    /* Each move begins at about the warp where the one before it ended, so they run side by side.
     */
    __device__ __forceinline__ void run_moves(const gpu_task_work &own, int count) const {
        const unsigned alignment = cursor().alignment;
        const unsigned part_bits = alignment == sizeof(uint4) ? 12 : alignment > 1 ? 11 : 8;
        unsigned warp = threadIdx.x / warp_threads;
#pragma unroll 1
        for (int number = 0; number < count; number++) {
            const auto [work, bytes] = channel_memory.moves[number];
            const Move move = {channel_memory.locations + work.first_operand,
                               work.source_count,
                               work.destination_count,
                               bytes,
                               alignment,
                               warp & (blockDim.x / warp_threads - 1),
                               work.has_partials && own.partial_bytes > own.element_bytes,
                               own.op,
                               own.op == OP_AVG && !work.is_partial ? channel.launch.all_rank_count
                                                                    : 0,
                               &channel_memory.scalar,
                               &channel_memory.is_torn};
            warp -= (bytes + (1 << part_bits) - 1) >> part_bits;
            if (move.warp * warp_threads * sizeof(uint2) >= bytes) {
                continue;
            }
            if (work.is_copy) {
                copy_move(move);
            } else {
                combine_move(move, own.type);
            }
        }
    }

    /* Thread. */
    __device__ void finish_all_shares() const {
        const int rank = channel.launch.rank;
        atomicOr(reinterpret_cast<unsigned long long *>(&worker()), GPU_WORKER_DONE);
        __threadfence_system();
#pragma unroll 1
        for (int peer = 0; peer < channel.launch.rank_count; peer++) {
            store_shared(channel.signals(peer).alerts.gates[rank].closed[GPU_COLLECTIVES][0],
                         false);
        }
    }

    /* Thread. */
    __device__ void drop_claim() const {
        __threadfence_system();
        if (atomicAdd(&channel.state().claim_users[index], 1U) + 1 == task().channel_count) {
            __threadfence_system();
            store_shared(channel.own_signals().claims[work.number], false);
            if (task().has_all_shares) {
                finish_all_shares();
            }
        }
    }

    __device__ __forceinline__ bool try_stage() const {
        const gpu_task_work &own = task();
        const gpu_stage &stage = this->stage();
        const int move_count = stage.move_count;
        gpu_operand operand = {};
        bool is_ready = true;
        bool adopts = false;
        if (threadIdx.x < stage.operand_count) {
            operand = part_of<gpu_operand>(stage, stage.operands)[threadIdx.x];
            signature theirs = cursor().signature;
            if (RARELY(operand.is_proxied)) {
                is_ready = !cursor().is_stuck && await_proxied(operand, theirs);
            } else {
                channel_memory.locations[threadIdx.x] = locate(own, operand);
                const int polls = channel.launch.queue_count == 1 ? polls_in_a_row : 1;
                is_ready = !operand.waits ||
                           (!cursor().is_stuck &&
                            is_link_ready(link_in_inbox(operand, own.protocol), polls, theirs));
            }
            adopts = operand.waits && theirs.shape != cursor().signature.shape &&
                     type_is_byte(signature_type(&cursor().signature));
        }
        const int move = blockDim.x - 1 - threadIdx.x;
        if (move < move_count) {
            size_move(own, part_of<gpu_move>(stage, stage.moves)[move], move);
            if (RARELY(own.op == OP_PREMUL_SUM && move == 0)) {
                read_scalar();
            }
        }
        if (__syncthreads_or(!is_ready)) {
            return false;
        }
        if (RARELY(threadIdx.x == 0 && own.is_traced && stage.hears_a_peer && cursor().tile == 0 &&
                   own.answer != GPU_OFFERS)) {
            cursor().arrived = gpu_time();
        }
        run_moves(own, move_count);
        signature ours = cursor().signature;
        if (RARELY(__syncthreads_or(adopts || channel_memory.is_torn))) {
            if (channel_memory.is_torn) {
                return get_stuck();
            }
            ours = adopt(adopts, operand);
        }
        const bool posts = operand.waits && !operand.is_reply && !stage.continues;
        if (RARELY(posts && operand.is_proxied)) {
            post_proxied(stage, operand, ours);
        } else if (posts) {
            const Link link = link_in_inbox(operand, own.protocol);
            link.receives ? link.take() : link.send(ours);
            if (channel.launch.streams_wait && is_first()) {
                link.open_gate_if_wanted();
            }
        }
        if (threadIdx.x == blockDim.x - 1) {
            if (RARELY(stage.uses_offered)) {
                drop_claim();
            }
            end_stage();
        }
        return true;
    }

    /*
     * Block. A byte type takes on the sender's, so that those whom the data goes on to are held to
     * it. If several senders differ in type, they find that out from each other.
     */
    __device__ signature adopt(bool adopts, gpu_operand operand) const {
        __shared__ unsigned adopter;
        if (adopts) {
            store_shared(adopter, threadIdx.x);
        }
        __syncthreads();
        if (threadIdx.x == adopter) {
            const Link link = link_of(operand, GPU_IN_SLOTS);
            cursor().signature = link.signature_in(link.peek(), cursor().signature.call);
        }
        __syncthreads();
        const signature adopted = cursor().signature;
        __syncthreads();
        return adopted;
    }

    /* Block. */
    __device__ bool get_stuck() const {
        __syncthreads();
        if (threadIdx.x == 0) {
            cursor().is_stuck = true;
            channel_memory.is_torn = false;
        }
        __syncthreads();
        return false;
    }

    /* ---- Offers (block) ---- */

    /* Thread. The next task is the same call, over links. */
    __device__ void follow(uint64_t verdict) const {
        if (verdict == GPU_DONE_BY_A_PEER) {
            end_task();
            return;
        }
        cursor().task += verdict == GPU_OVER_LINKS;
        if (place >= task().channel_count) {
            find_task(cursor().task + 1 + (task().answer == GPU_OFFERS));
            return;
        }
        enter_first_stage();
        cursor().alignment = min(unsigned(cursor().alignment), unsigned(verdict));
    }

    /* Whether the peers' buffers may be used. */
    __device__ bool claim(bool is_peer) const {
        const int peer = threadIdx.x;
        bool is_usable = !is_peer || accepts(peer, load_struct(own_offer(peer).signature));
        if (is_peer && !receives()) {
            const gpu_buffers buffers = load_struct(own_offer(peer).buffers);
            copy_words(&channel.state().offered[traffic()][peer], &buffers, sizeof buffers);
            atomicOr(&channel_memory.verdict, unsigned(buffers.input | buffers.output));
            store_shared(channel.own_signals().claims[work.number], true);
            __threadfence_system();
            is_usable &= !load_shared(channel.signals(peer).control.stopped);
        }
        if (!__syncthreads_or(!is_usable)) {
            return true;
        }
        if (threadIdx.x == 0 && !receives()) {
            store_shared(channel.own_signals().claims[work.number], false);
        }
        return false;
    }

    /*
     * A lone worker would not see that two peers differ in type, so unequal types take the links. A
     * peer that has done so may be writing its next offer, and its call's number then shows that.
     */
    __device__ bool declines(int peer) const {
        const gpu_offer &offer = own_offer(peer);
        if (load_acquire(offer.answer) != 2 * answer_number() + 1) {
            return true;
        }
        const signature theirs = load_struct(offer.signature);
        const signature &ours = cursor().signature;
        const bool types_differ =
            theirs.shape != ours.shape && signature_only_types_differ(&theirs, &ours);
        return task().has_all_shares && (theirs.call != ours.call || types_differ);
    }

    /* Thread. It gives `verdict` back unless a peer is the worker. */
    __device__ unsigned choose_worker(unsigned verdict) const {
        __threadfence();
        unsigned long long seen = load_acquire(worker());
        if (seen < as_worker(0)) {
            unsigned long long *word = reinterpret_cast<unsigned long long *>(&worker());
            const bool has_lost = verdict != GPU_OVER_LINKS &&
                                  atomicCAS(word, seen, as_worker(channel.launch.rank)) != seen;
            return has_lost ? unsigned(GPU_UNDECIDED) : verdict;
        }
        return seen & GPU_WORKER_DONE ? GPU_DONE_BY_A_PEER : GPU_UNDECIDED;
    }

    /* Thread. All ranks had arrived when a worker began. */
    __device__ int64_t time_of_arrival(unsigned verdict) const {
        int64_t time = gpu_time();
        if (verdict == GPU_DONE_BY_A_PEER) {
            time = load_shared(first_offers().work_began);
        } else if (verdict != GPU_OVER_LINKS && task().has_all_shares) {
            store_shared(first_offers().work_began, time);
        }
        return task().is_traced ? time : 0;
    }

    /* The first channel reads the answers for all. */
    __device__ bool decide() const {
        const bool any_declines = __syncthreads_or(peer() >= 0 && declines(peer()));
        if (threadIdx.x == 0) {
            const unsigned verdict =
                any_declines ? unsigned(GPU_OVER_LINKS) : unsigned(sizeof(uint4));
            channel_memory.verdict = task().has_all_shares ? choose_worker(verdict) : verdict;
        }
        __syncthreads();
        const unsigned verdict = channel_memory.verdict;
        const bool is_in_place = verdict == sizeof(uint4);
        __syncthreads();
        if (verdict == GPU_UNDECIDED) {
            return false;
        }
        if (is_in_place && !claim(peer() >= 0)) {
            return get_stuck();
        }
        if (threadIdx.x == 0) {
            const unsigned bits = channel_memory.verdict;
            const unsigned whole_verdict = is_in_place ? bits & -bits : verdict;
            release_fence(false);
            store_shared(channel.state().verdicts[index], whole_verdict);
            if (channel.launch.streams_wait) {
                store_shared(channel.own_signals().ran_in_place[work.number],
                             verdict != GPU_OVER_LINKS);
            }
            cursor().arrived = time_of_arrival(verdict);
            cursor().piece++; /* in which the other channels can count on the verdict */
            follow(whole_verdict);
        }
        __syncthreads();
        /* The other channels have left this piece, and would do their shares after this one's. */
        return channel.launch.is_last_piece || !is_in_place;
    }

    /* ---- Block: takes one step if it can, and returns whether it did. ---- */

    __device__ __forceinline__ bool advance() const {
        const int phase = cursor().phase;
        bool has_advanced = true;
        if (phase == GPU_PHASE_STAGES) {
            has_advanced = try_stage();
        } else if (__syncthreads_or(!is_ready())) {
            has_advanced = false;
        } else if (phase == GPU_PHASE_OFFERS) {
            has_advanced = decide();
        } else if (threadIdx.x == 0) {
            phase == GPU_PHASE_ORDER ? begin_task()
                                     : follow(load_shared(channel.state().verdicts[index]));
        }
        if (has_advanced) {
            __syncthreads();
        }
        return has_advanced;
    }
};
