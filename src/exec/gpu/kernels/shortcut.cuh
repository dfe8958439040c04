/*
 * A special loop for the commonest small call: a lone all-reduce with one tile for each channel,
 * either one_shot, or direct with inline messages. It sends what the general loop would, and hands
 * over to that as soon as anything is out of the ordinary. The whole block calls each function,
 * unless it says "thread".
 */
#pragma once

#include "exec/gpu/kernels/channel.cuh"

/* In place of the stage at which the general loop is to go on. */
constexpr int no_stage_left = -1;

struct Shortcut {
    static constexpr int in_flight = 4;
    static constexpr int most_polls = 256;

    const Channel &channel;

    __device__ __forceinline__ const gpu_task_work &task() const {
        return *reinterpret_cast<const gpu_task_work *>(channel.launch.work + GPU_WORK_ALIGNMENT);
    }

    __device__ __forceinline__ bool is_direct() const {
        return task().stage_count > 2;
    }

    __device__ __forceinline__ int peer_at(int distance) const {
        const int peer = channel.launch.rank + distance;
        return peer < channel.launch.rank_count ? peer : peer - channel.launch.rank_count;
    }

    /* This channel's part of the chunk that a rank combines, in lines. */
    struct Piece {
        unsigned start;
        unsigned length;
    };

    __device__ __forceinline__ Piece piece_of(int rank) const {
        const tiling &cut = task().tiling;
        const int chunk = is_direct() ? rank : 0;
        const unsigned start =
            chunk * unsigned(cut.chunk_length) + blockIdx.x * unsigned(cut.tile_length);
        const unsigned length = tiling_piece_length(&cut, chunk, blockIdx.x);
        return {start * task().element_bytes / 8U, length * task().element_bytes / 8U};
    }

    __device__ __forceinline__ unsigned longest_piece() const {
        return unsigned(task().tiling.tile_length) * task().element_bytes / 8U;
    }

    __device__ __forceinline__ uint2 fetch_input(Piece piece, unsigned line) const {
        const uint2 *input = reinterpret_cast<const uint2 *>(task().buffers.input);
        return line < piece.length ? __ldcg(input + piece.start + line) : uint2{};
    }

    __device__ __forceinline__ void store_output(Piece piece, unsigned line, uint2 data) const {
        __stcg(reinterpret_cast<uint2 *>(task().buffers.output) + piece.start + line, data);
    }

    /* The thread whose index is a peer's rank looks after the links with that peer. */
    __device__ __forceinline__ Link link(bool receives) const {
        return {channel,          GPU_COLLECTIVES, int(blockIdx.x),
                int(threadIdx.x), receives,        task().protocol};
    }

    static __device__ __forceinline__ Location &slot(bool receives, int peer) {
        return channel_memory.locations[1 + receives * GPU_MAX_RANKS + peer];
    }

    static __device__ __forceinline__ Piece &known_piece(int peer) {
        __shared__ Piece pieces[GPU_MAX_RANKS];
        return pieces[peer];
    }

    /* ---- Inline messages ---- */

    __device__ __forceinline__ void send_to_all(unsigned line, uint2 data) const {
#pragma unroll 1
        for (int distance = 1; distance < channel.launch.rank_count; distance++) {
            store_inline(slot(false, peer_at(distance)), line * sizeof(uint2), data);
        }
    }

    /* `next` is this thread's first line. */
    __device__ __forceinline__ void send_whole(Piece piece, uint2 next) const {
#pragma unroll 1
        for (unsigned line = threadIdx.x; line < piece.length; line += blockDim.x) {
            const uint2 data = next;
            next = fetch_input(piece, line + blockDim.x);
            send_to_all(line, data);
        }
    }

    /* Moves a line of each peer's piece, with several peers' loads in flight. */
    template <class Fetch, class Store>
    __device__ __forceinline__ void for_each_piece(Fetch fetch, Store store) const {
        const int rank_count = channel.launch.rank_count;
#pragma unroll 1
        for (unsigned line = threadIdx.x; line < longest_piece(); line += blockDim.x) {
#pragma unroll 1
            for (int first = 1; first < rank_count; first += in_flight) {
                decltype(fetch(0, 0U)) fetched[in_flight] = {};
                const auto has_line = [&](int i) {
                    return first + i < rank_count && line < known_piece(peer_at(first + i)).length;
                };
#pragma unroll
                for (int i = 0; i < in_flight; i++) {
                    if (has_line(i)) {
                        fetched[i] = fetch(peer_at(first + i), line);
                    }
                }
#pragma unroll
                for (int i = 0; i < in_flight; i++) {
                    if (has_line(i)) {
                        store(peer_at(first + i), line, fetched[i]);
                    }
                }
            }
        }
    }

    __device__ __forceinline__ void deal() const {
        for_each_piece(
            [&](int peer, unsigned line) { return fetch_input(known_piece(peer), line); },
            [&](int peer, unsigned line, uint2 data) {
                store_inline(slot(false, peer), line * sizeof(uint2), data);
            });
    }

    static __device__ __forceinline__ uint4 fetch_line(int peer, unsigned line) {
        return fetch_inline(slot(true, peer), line * sizeof(uint2));
    }

    static __device__ __forceinline__ uint2 await_line(int peer, unsigned line, uint4 fetched) {
        return await_inline(slot(true, peer), line * sizeof(uint2), fetched,
                            channel_memory.is_torn);
    }

    __device__ __forceinline__ void collect() const {
        for_each_piece([](int peer, unsigned line) { return fetch_line(peer, line); },
                       [&](int peer, unsigned line, uint4 fetched) {
                           store_output(known_piece(peer), line, await_line(peer, line, fetched));
                       });
    }

    template <class Type> struct Reader {
        unsigned line;
        int rank;
        uint2 own;

        __device__ __forceinline__ uint4 fetch(int source) const {
            return source == rank ? uint4{} : fetch_line(source, line);
        }

        __device__ __forceinline__ Pack<Type, uint2, 1> unpack(int source, uint4 fetched) const {
            Pack<Type, uint2, 1> pack;
            pack.widen(0, source == rank ? own : await_line(source, line, fetched));
            return pack;
        }
    };

    template <class Type>
    __device__ __forceinline__ uint2 combine_as(unsigned line, uint2 own) const {
        const int rank_count = channel.launch.rank_count;
        auto pack =
            combine_all(Reader<Type>{line, channel.launch.rank, own}, rank_count, task().op);
        if (task().op == OP_AVG) {
            pack.divide(rank_count);
        }
        return pack.narrow(0);
    }

    __device__ __forceinline__ void combine(Piece piece, uint2 next) const {
#pragma unroll 1
        for (unsigned line = threadIdx.x; line < piece.length; line += blockDim.x) {
            uint2 data = next;
            next = fetch_input(piece, line + blockDim.x);
            for_type(task().type,
                     [&](auto type) { data = combine_as<decltype(type)>(line, data); });
            store_output(piece, line, data);
            if (is_direct()) {
                send_to_all(line, data);
            }
        }
    }

    /* ---- Messages in slots, for the types that models train in ---- */

    __device__ __forceinline__ Move move_of(Piece piece, const Location *locations,
                                            int source_count, int destination_count) const {
        const int divisor = task().op == OP_AVG ? channel.launch.rank_count : 0;
        return {locations,
                source_count,
                destination_count,
                piece.length * 8U,
                sizeof(uint4),
                threadIdx.x / warp_threads,
                false,
                OP_SUM,
                divisor,
                nullptr,
                nullptr};
    }

    /* Thread. It puts the buffers beside the slots, so that each move's operands are in a row. */
    __device__ __forceinline__ void locate_buffers(Piece piece) const {
        const Location input = {task().buffers.input + piece.start * sizeof(uint2), ACCESS_SLOT};
        slot(false, -1) = input;
        slot(false, channel.launch.rank) = input; /* which a copy skips */
        slot(true, channel.launch.rank) = input;
        slot(true, channel.launch.rank_count) = {
            task().buffers.output + piece.start * sizeof(uint2), ACCESS_SLOT};
    }

    __device__ __forceinline__ void send_vectors(Piece piece) const {
        copy_vectors<uint4, 4>(move_of(piece, &slot(false, -1), 1, channel.launch.rank_count));
    }

    __device__ __forceinline__ void add_vectors(Piece piece) const {
        const Move move = move_of(piece, &slot(true, 0), channel.launch.rank_count, 1);
        for_type(task().type, [&](auto type) {
            if constexpr (is_trained_in<decltype(type)>) {
                combine_vectors<decltype(type), uint4, 2>(move, move.bytes);
            }
        });
    }

    /* ---- The whole ---- */

    /* Thread. The credit is read meanwhile, which spares the next call a wait for it. */
    __device__ __forceinline__ bool exchange_headers(const signature &ours) const {
        const Link in = link(true);
        link(false).send(ours);
        slot(false, threadIdx.x) = link(false).locate(0);
        slot(true, threadIdx.x) = in.locate(0);
        const Header expected = Header::of(ours, in.next());
        const uint32_t credit = load_shared(in.own_flags().credit);
        bool has_come = false;
        for (int poll = 0; poll < most_polls && !has_come; poll++) {
            const Header header = in.peek();
            has_come = header.words.x == expected.words.x && header.words.y == expected.words.y;
        }
        channel.set_count(channel_memory.counts[threadIdx.x].credit[GPU_COLLECTIVES], credit);
        return has_come;
    }

    /* A peer's first message shows that it has taken all earlier ones, so a second has room. */
    __device__ __forceinline__ int run() const {
        const gpu_launch &launch = channel.launch;
        const bool is_peer = threadIdx.x < launch.rank_count && threadIdx.x != launch.rank;
        const Piece own = piece_of(launch.rank);
        const bool is_inline = task().protocol == GPU_INLINE;
        const uint2 first_line = is_inline ? fetch_input(own, threadIdx.x) : uint2{};
        bool is_ordinary = channel.load_state();
        if (is_peer) {
            known_piece(threadIdx.x) = piece_of(threadIdx.x);
            is_ordinary &= link(false).has_room();
            slot(false, threadIdx.x) = link(false).locate(0);
        }
        if (!is_inline && threadIdx.x == blockDim.x - 1) {
            locate_buffers(own);
        }
        if (RARELY(__syncthreads_or(!is_ordinary))) {
            return 0;
        }
        if (!is_inline) {
            send_vectors(own);
        } else if (is_direct()) {
            deal();
        } else {
            send_whole(own, first_line);
        }
        uint32_t &calls = channel_memory.counts[launch.rank].calls[0];
        const signature ours = {task().count, blockIdx.x == 0 ? calls + 1 : 0, task().shape};
        __syncthreads();
#pragma unroll 1
        for (int stage = 1; stage < task().stage_count; stage++) {
            if (RARELY(__syncthreads_or(is_peer && !exchange_headers(ours)))) {
                return stage;
            }
            if (!is_inline) {
                add_vectors(own);
            } else if (stage == 1) {
                combine(own, first_line);
            } else {
                collect();
            }
            if (RARELY(__syncthreads_or(channel_memory.is_torn))) {
                return stage;
            }
            if (is_peer) {
                link(true).take();
            }
        }
        if (threadIdx.x == launch.rank && blockIdx.x == 0) {
            channel.set_count(calls, ours.call);
        }
        return no_stage_left;
    }
};
