/* A block of the kernel: its work, its memory, and its ends of the links (see protocol.h). */
#pragma once

#include "exec/gpu/kernels/move.cuh"
#include "exec/gpu/kernels/work.h"

/* After a failed assertion, nothing more runs on the stream. */
#undef NDEBUG
#include <assert.h>

/* Takes an enum gpu_release. */
__device__ __forceinline__ bool check_release(uint8_t released) {
    if (RARELY(released == GPU_RELEASED_TO_FAIL)) {
        assert(!"a Rondo operation failed, and its communicator was not aborted");
    }
    return released != GPU_NOT_RELEASED;
}

/* A move of the stage that is running. */
struct alignas(16) MoveSize {
    gpu_move work;
    uint32_t bytes;
};

struct ChannelMemory {
    alignas(GPU_WORK_ALIGNMENT) uint8_t work[GPU_INLINE_WORK_BYTES];
    Location locations[GPU_STAGE_OPERANDS];
    MoveSize moves[GPU_STAGE_OPERANDS / 2];
    gpu_inbox_pair inboxes[GPU_MAX_RANKS];
    gpu_counts counts[GPU_MAX_RANKS]; /* every change is also stored in the state */
    gpu_cursor cursors[GPU_QUEUES];
    gpu_awaited awaited;
    gpu_control control;
    uint64_t scalar;
    unsigned verdict; /* in place, it gathers the bits of the offered buffers' addresses */
    uint8_t is_torn;
};

__shared__ ChannelMemory channel_memory;

struct Channel {
    const gpu_launch &launch;
    int number;

    template <class T> __device__ __forceinline__ const T *work_at(uint32_t offset) const {
        const uint8_t *work = RARELY(offset >= launch.work_bytes)
                                  ? reinterpret_cast<const uint8_t *>(launch.stored_work)
                                  : channel_memory.work;
        return reinterpret_cast<const T *>(work + offset);
    }

    __device__ __forceinline__ gpu_state &state() const {
        return at_address<gpu_state>(launch.state);
    }

    __device__ __forceinline__ gpu_signals &signals(int rank) const {
        return reinterpret_cast<gpu_signals *>(launch.signals)[rank];
    }

    __device__ __forceinline__ gpu_signals &own_signals() const {
        return signals(launch.rank);
    }

    __device__ __forceinline__ gpu_control read_control() const {
        return load_struct(own_signals().control);
    }

    /* Far enough for every peer. */
    __device__ __forceinline__ void fence() const {
        release_fence(launch.leaves_the_gpu);
    }

    /* Likewise, and it also keeps later loads after earlier stores. */
    __device__ __forceinline__ void full_fence() const {
        launch.leaves_the_gpu ? __threadfence_system() : __threadfence();
    }

    /*
     * Block, which must then come to a barrier. One thread gets false if there has been a release
     * in this context: the input may then come of an output that holds no result.
     */
    __device__ __forceinline__ bool load_state() const {
        if (threadIdx.x < launch.rank_count) {
            channel_memory.inboxes[threadIdx.x] = state().inboxes[threadIdx.x];
            channel_memory.counts[threadIdx.x] = state().counts[number][threadIdx.x];
        }
        return threadIdx.x != blockDim.x - 1 ||
               load_shared(at_address<uint32_t>(launch.failures)) == state().earlier_failures;
    }

    /* `count` is one of channel_memory.counts. */
    __device__ __forceinline__ void set_count(uint32_t &count, uint32_t value) const {
        const size_t index = &count - channel_memory.counts[0].sent;
        count = value;
        reinterpret_cast<uint32_t *>(state().counts[number])[index] = value;
    }

    __device__ __forceinline__ gpu_proxy_counts &proxy_counts(int rank) const {
        gpu_proxy_counts *all = reinterpret_cast<gpu_proxy_counts *>(launch.proxy_counts);
        return all[number * launch.all_rank_count + rank];
    }

    /* The first such finding stands. */
    __device__ void report_mismatch(int queue, int peer, signature ours, signature theirs) const {
        if (atomicOr(&state().has_mismatch, 1U)) {
            return;
        }
        copy_words(&own_signals().mismatch.ours, &ours, sizeof ours);
        copy_words(&own_signals().mismatch.theirs, &theirs, sizeof theirs);
        store_shared(own_signals().mismatch.peer, peer);
        __threadfence_system();
        store_shared(own_signals().alerts.disagreeing_queue, queue + 1);
    }
};

/* A signature in two words, each of which also has 16 bits of the message's number. */
struct Header {
    static_assert(GPU_FLAG_BITS == 16, "a flag is a uint16_t");
    static constexpr unsigned call_bits = GPU_CALL_BITS;
    static constexpr uint64_t count_mask = (uint64_t(1) << GPU_BUNDLE_SHIFT) - 1;
    static constexpr uint32_t call_mask = (1U << call_bits) - 1;

    ulonglong2 words;

    static __device__ __forceinline__ Header of(const signature &signed_as, uint32_t message) {
        const uint64_t flag = uint16_t(message + 1);
        const uint64_t shape_and_call =
            uint64_t(signed_as.shape) << call_bits | (signed_as.call & call_mask);
        return {{signed_as.count << 16 | flag, shape_and_call << 16 | flag}};
    }

    __device__ __forceinline__ bool is_of(uint32_t message) const {
        const uint16_t flag = message + 1;
        return uint16_t(words.x) == flag && uint16_t(words.y) == flag;
    }

    __device__ __forceinline__ bool is_of_a_part() const {
        return words.x >> GPU_BUNDLE_SHIFT & 1;
    }

    __device__ __forceinline__ uint64_t count() const {
        return (words.x & count_mask) >> 16;
    }

    /* Its call is the one nearest to `own_call`. */
    __device__ __forceinline__ signature read(uint32_t own_call) const {
        const uint32_t ahead = (uint32_t(words.y >> 16) - own_call) << (32 - call_bits);
        return {count(), own_call + (int32_t(ahead) >> (32 - call_bits)),
                uint32_t(words.y >> (16 + call_bits))};
    }
};

/* A flag that stays in an inline slot must be gone before the numbers wrap. */
constexpr uint32_t messages_between_clearings = 1 << 14;

/* One direction of a link. A single thread uses it at a time. */
struct Link {
    const Channel &channel;
    int traffic;
    int index; /* among that traffic's links to the peer */
    int peer;
    bool receives;
    int protocol;                            /* enum gpu_protocol */
    const gpu_proxy_link *proxied = nullptr; /* unless it lies in inboxes */

    __device__ __forceinline__ const gpu_link_layout &layout() const {
        return channel.launch.links[traffic];
    }

    __device__ __forceinline__ gpu_proxy_channel &proxy_flags() const {
        const uint64_t channels = proxied->flags + sizeof(gpu_proxy_flags);
        return reinterpret_cast<gpu_proxy_channel *>(channels)[index];
    }

    __device__ __forceinline__ uint64_t start(bool in_own_inbox) const {
        if (RARELY(proxied)) {
            return uint64_t(in_own_inbox ? &proxy_flags().own : &proxy_flags().theirs);
        }
        const gpu_inbox_pair &inboxes = channel_memory.inboxes[peer];
        return (in_own_inbox ? inboxes.own : inboxes.theirs) + layout().offset +
               index * layout().stride;
    }

    __device__ __forceinline__ gpu_link_flags &own_flags() const {
        return at_address<gpu_link_flags>(start(true));
    }

    __device__ __forceinline__ gpu_link_flags &their_flags() const {
        return at_address<gpu_link_flags>(start(false));
    }

    /* `choose` picks one of a struct gpu_counts. */
    template <class Choose> __device__ __forceinline__ uint32_t count(Choose choose) const {
        return RARELY(proxied) ? choose(channel.proxy_counts(proxied->rank).counts)
                               : choose(channel_memory.counts[peer]);
    }

    template <class Choose>
    __device__ __forceinline__ void set_count(Choose choose, uint32_t value) const {
        if (RARELY(proxied)) {
            choose(channel.proxy_counts(proxied->rank).counts) = value;
        } else {
            channel.set_count(choose(channel_memory.counts[peer]), value);
        }
    }

    __device__ __forceinline__ auto messages() const {
        return [this](gpu_counts &counts) -> uint32_t & {
            return receives ? counts.taken[traffic] : counts.sent[traffic];
        };
    }

    /* The number of the next message. */
    __device__ __forceinline__ uint32_t next() const {
        return count(messages());
    }

    __device__ __forceinline__ uint64_t inline_slot(uint32_t index) const {
        return start(receives) + sizeof(gpu_link_flags) + 2 * index * layout().inline_bytes;
    }

    __device__ __forceinline__ Location locate(unsigned offset) const {
        if (protocol == GPU_INLINE) {
            return {inline_slot(next() & (layout().inline_slots - 1)) + 2 * offset,
                    next() | inline_flag_bit};
        }
        const unsigned slot = protocol == GPU_REPLIES ? 0 : next() % GPU_SLOTS;
        return {inline_slot(layout().inline_slots) + slot * layout().slot_bytes + offset,
                ACCESS_SLOT};
    }

    /* An incoming message must have come. */
    __device__ __forceinline__ Location locate_proxied(unsigned offset, Header header) const {
        if (header.is_of_a_part()) {
            return {proxied->bundles + header.count() + GPU_PART_HEADER_BYTES, ACCESS_SLOT};
        }
        const unsigned slot = receives ? unsigned(header.words.x >> GPU_SLOT_SHIFT)
                                       : index * GPU_SLOTS + next() % GPU_SLOTS;
        const uint64_t slots = receives ? proxied->incoming : proxied->outgoing;
        return {slots + slot * proxied->stride + offset, ACCESS_SLOT};
    }

    /*
     * For a message to rank 0 that spans its sender's links. A rank's inboxes lie side by side in
     * the order of its peers, so rank 0 finds the others after its own.
     */
    __device__ __forceinline__ Location locate_chunk(int chunk) const {
        const int sender = receives ? peer : channel.launch.rank;
        const int owner = chunk + (chunk >= sender);
        uint64_t inbox = channel_memory.inboxes[owner].theirs;
        if (receives) {
            inbox = owner == 0 ? channel_memory.inboxes[sender].own
                               : inbox + (sender - (sender > owner)) * channel.launch.inbox_bytes;
        }
        const uint64_t slots = inline_slot(layout().inline_slots) - start(receives);
        return {inbox + layout().offset + index * layout().stride + slots, ACCESS_SLOT};
    }

    __device__ __forceinline__ uint64_t header_address() const {
        return start(receives) + next() % GPU_HEADERS * sizeof(ulonglong2);
    }

    __device__ __forceinline__ Header peek() const {
        return {load_pair(header_address())};
    }

    /* Of a message that has come. */
    __device__ __forceinline__ signature signature_in(Header header, uint32_t own_call) const {
        if (RARELY(proxied) && header.is_of_a_part()) {
            header = {load_pair(proxied->bundles + header.count())};
        }
        return header.read(own_call);
    }

    /* The peer's count at which this end can go on. */
    __device__ __forceinline__ uint32_t wanted() const {
        if (receives) {
            return next() + 1;
        }
        const uint32_t slots = protocol == GPU_INLINE ? layout().inline_slots : uint32_t(GPU_SLOTS);
        return protocol == GPU_REPLIES ? next() : next() + 1 - slots;
    }

    __device__ __forceinline__ bool has_room() const {
        const auto credit = [this](gpu_counts &counts) -> uint32_t & {
            return counts.credit[traffic];
        };
        if (int32_t(count(credit) - wanted()) < 0) {
            set_count(credit, load_acquire(own_flags().credit));
        }
        return int32_t(count(credit) - wanted()) >= 0;
    }

    /* The proxy receives only on links that are wanted, and reports the waits on them. */
    __device__ void tell_proxy(const signature &call) const {
        uint32_t &told = channel.proxy_counts(proxied->rank).wanted[traffic][!receives];
        if (told != wanted()) {
            told = wanted();
            copy_words(&proxy_flags().calls[!receives], &call, sizeof call);
            store_shared(their_flags().wanted[!receives], told);
        }
    }

    /* Once a link through the proxy has room. */
    __device__ void set_extent(uint32_t bytes, int channel_count, int relay_mark) const {
        store_shared(proxy_flags().extents[next() % GPU_SLOTS].bytes, bytes);
        store_shared(proxy_flags().extents[next() % GPU_SLOTS].channel_count, channel_count);
        store_shared(proxy_flags().extents[next() % GPU_SLOTS].relay_mark, relay_mark);
    }

    /* After the block has written the slot, and come to a barrier. */
    __device__ __forceinline__ void send(const signature &signed_as) const {
        if (protocol != GPU_INLINE) {
            channel.fence();
        }
        store_pair(header_address(), Header::of(signed_as, next()).words);
        set_count(messages(), next() + 1);
    }

    __device__ __forceinline__ void take() const {
        const uint32_t place = next() % messages_between_clearings;
        if (RARELY(messages_between_clearings - place <= layout().inline_slots) && !proxied) {
            const uint32_t slot = place & (layout().inline_slots - 1);
#pragma unroll 1
            for (uint64_t at = inline_slot(slot); at < inline_slot(slot + 1); at += sizeof(uint4)) {
                __stcg(reinterpret_cast<uint4 *>(at), uint4{});
            }
            channel.fence();
        }
        if (protocol == GPU_REPLIES) {
            channel.fence();
        }
        set_count(messages(), next() + 1);
        store_shared(their_flags().credit, next());
    }

    /* After a send or a take. */
    __device__ __forceinline__ void open_gate_if_wanted() const {
        channel.full_fence();
        if (load_shared(own_flags().wanted[receives]) == next()) {
            gpu_gate &gate = channel.signals(peer).alerts.gates[channel.launch.rank];
            store_shared(gate.closed[traffic][receives], false);
        }
    }
};
