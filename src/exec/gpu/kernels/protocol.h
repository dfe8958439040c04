/*
 * The memory that kernels share with each other and with the CPU. Addresses are device addresses.
 *
 * A rank has an *inbox* for each peer, which only that peer writes and only this rank reads. It
 * holds the links from that peer: one for each channel of the collectives, and a few for sends.
 * A *channel* is a block of the kernel. It works only with the same channel of the other ranks,
 * though links through the proxy keep the channels' messages in one order.
 *
 * Kernels number only the ranks with which they have inboxes, and their own, by their *local
 * index*. Links to all others go through the proxy, and such a peer's number is GPU_PROXIED plus
 * its rank.
 *
 * Everything that changes from call to call lies in this memory and not in a kernel's arguments, so
 * a captured graph can be replayed as it is.
 */
#pragma once

#include "exec/gpu/kernels/stamp_protocol.h"
#include "peers/signature.h"
#include "transport/gpu/limits.h"

enum {
    GPU_BLOCK_THREADS = 512, /* at most; always a power of two */
    GPU_MOST_CHANNELS = 128,
    GPU_MOST_CURSORS = 6400, /* channels times queues */
    GPU_HEADERS = 8,         /* of a link, which has at most as many inline slots */
    GPU_SLOTS = 2,
    GPU_PAUSES = 256,

    GPU_PROXIED = GPU_MAX_RANKS,

    /* Add a local index to all but the first. */
    GPU_QUEUE_COLLECTIVE = 0,
    GPU_QUEUE_SEND = 1,
    GPU_QUEUE_RECV = GPU_QUEUE_SEND + GPU_MAX_RANKS,
    GPU_QUEUES = GPU_QUEUE_RECV + GPU_MAX_RANKS, /* which is also the most that a kernel has */
    GPU_QUEUE_PROXIED = GPU_QUEUES               /* add twice the peer's rank, and 1 for receives */
};

/* Both words of a header end in a flag. The first has the count, and the second shape and call. */
enum {
    GPU_FLAG_BITS = 16,
    GPU_CALL_BITS = 23,
    /* In the first word, the proxy says which slot holds the data, or that a bundle does. */
    GPU_BUNDLE_SHIFT = 60, /* and then the part's offset stands in place of the count */
    GPU_SLOT_SHIFT = 61
};

/* Sends may overtake collectives, so each of the two has links of its own. */
enum gpu_traffic {
    GPU_COLLECTIVES,
    GPU_TRANSFERS,
    GPU_TRAFFIC_COUNT
};

/* ---- An inbox ---- */

/*
 * A link begins with these words. Its inline slots follow, and then its slots.
 *
 * Ordering. A sender writes a slot, fences, and writes the message's header, which the receiver
 * loads with acquire. An inline message needs no fence, since each 8 bytes of it hold 4 of data and
 * a flag. The receiver returns a credit once its loads have given their values.
 */
struct gpu_link_flags {
    uint64_t headers[GPU_HEADERS][2]; /* a signature, and in each word the message's number */
    uint64_t credit;                  /* how many messages the peer has taken from our link to it */
    /* Counts at which the peer's gates are to be opened: of our messages, and of our credits. */
    uint32_t wanted[2];
    uint64_t unused[14];
};

/* Where the links of one kind of traffic lie in every inbox. */
struct gpu_link_layout {
    uint32_t count;
    uint32_t offset;
    uint32_t stride;
    uint32_t inline_slots; /* a power of two */
    uint32_t inline_bytes; /* of data; the slot is twice as large */
    uint32_t slot_bytes;
};

struct gpu_buffers {
    uint64_t input;
    uint64_t output;
};

/*
 * Before each large operation a rank either offers its buffers for use in place, or declines. Only
 * a rank that offers waits for the others.
 *
 * Ordering. A rank writes the rest, fences, and writes `answer`. If the call runs in place, no rank
 * gets to its next answer until the offers have been read.
 */
struct gpu_offer {
    uint64_t answer; /* twice the number of such operations so far, plus 1 for an offer */
    uint64_t wanted; /* the number at which the peer's gate is to be opened */
    struct signature signature;
    struct gpu_buffers buffers; /* as the inbox's owner sees them */
    uint64_t unused[2];
};

/*
 * An inbox begins with these: from the peer's collectives, its sends and its receives.
 *
 * Where processes take turns, the first rank to find that all have offered runs every rank's share,
 * which saves a turn of each. It wins that by a swap of `worker`, in rank 0's first inbox.
 *
 * Ordering. The worker writes the outputs, fences, and adds GPU_WORKER_DONE. Any rank may then
 * overwrite its offer, so a rank reads `worker` after the offers. It cannot change again until all
 * have answered once more.
 */
struct gpu_offers {
    struct gpu_offer of_queue[3];
    uint64_t worker;    /* the answers' number times GPU_WORKER_NUMBER, plus the rank */
    int64_t work_began; /* for traces */
    uint64_t unused[6];
};

enum {
    GPU_WORKER_DONE = GPU_MAX_RANKS,
    GPU_WORKER_NUMBER = 2 * GPU_WORKER_DONE
};

/* ---- A link through the proxy. Its flags are in pinned memory. ---- */

/*
 * The proxy plays the peer's end of each channel's link. It sends a message straight from its slot,
 * and returns the credit once the message would outlive this process. A task ends only when it has
 * all those credits. Incoming messages of all channels share one ring of slots.
 *
 * So messages travel in a fixed order: one of the first channel, then one of each other channel
 * that it names. Every channel runs the same steps, so a message in the ring waits only for steps
 * that come before those of the messages behind it.
 *
 * Ordering. As in an inbox. A kernel writes an extent along with its slot. It writes `wanted`
 * before it waits, and fences between that and closing the gate, which only the CPU opens.
 */
struct gpu_proxy_channel {
    struct gpu_link_flags own;
    struct gpu_link_flags theirs;
    struct {
        uint32_t bytes;
        uint16_t channel_count; /* that send such a message */
        uint16_t relay_mark;    /* enum gpu_relay_mark */
    } extents[GPU_SLOTS];
    struct signature calls[2]; /* in which it last wanted a message, and room */
    uint64_t unused[10];
};

/* A struct gpu_proxy_channel follows for each channel. */
struct gpu_proxy_flags {
    uint8_t closed[4];     /* its gate: for a message, for room, and two zeros */
    uint8_t is_pending[2]; /* as in struct gpu_signals: of the sends, and of the receives */
    uint8_t unused[122];
};

struct gpu_proxy_link {
    uint64_t flags;
    uint64_t outgoing; /* the first slot; each channel has GPU_SLOTS */
    uint64_t incoming;
    uint64_t bundles; /* the relay's for this peer, or the ring of those that bring its parts */
    uint32_t stride;  /* of the slots */
    uint32_t rank;
};

/* See exec/gpu/proxy/relay.h. A part begins with a header, whose flags mean nothing. */
enum {
    GPU_PART_HEADER_BYTES = 128,
    GPU_MOST_PARTS = 8,
    GPU_PART_SIZES = 4
};

/* A group has a mark on the first send to each other host, or only one that declines. */
enum gpu_relay_mark {
    GPU_UNMARKED,
    GPU_DECLINES_RELAY,
    GPU_HAS_PART /* add its smallest size; it is written in all the larger ones too */
};

/* ---- A rank's own device memory ---- */

/* What one channel has done with one peer. These wrap. */
struct gpu_counts {
    uint32_t sent[GPU_TRAFFIC_COUNT];
    uint32_t taken[GPU_TRAFFIC_COUNT];
    uint32_t credit[GPU_TRAFFIC_COUNT]; /* as last seen */
    uint32_t calls[2]; /* sends and receives; for the rank itself the first counts collectives */
};

/* An array of these, by channel and rank, stands for the state's `counts`. */
struct gpu_proxy_counts {
    struct gpu_counts counts;
    uint32_t wanted[GPU_TRAFFIC_COUNT][2]; /* as the proxy was last told */
};

struct gpu_inbox_pair {
    uint64_t own;
    uint64_t theirs;
};

enum gpu_phase {
    GPU_PHASE_STAGES,
    GPU_PHASE_ORDER, /* it waits for the other channels to finish the queue's earlier tasks */
    GPU_PHASE_OFFERS,
    GPU_PHASE_VERDICT,
    GPU_PHASE_DONE
};

/* How far a channel has got with a queue. */
struct gpu_cursor {
    struct signature signature; /* only the queue's first channel knows the call's number */
    int64_t arrived;
    uint32_t tile;
    uint32_t piece; /* of the kernel, to which the next stage belongs */
    uint32_t stage_offset;
    uint16_t task;
    uint16_t stage;
    uint8_t phase;
    uint8_t alignment; /* the task's, or less for offered buffers */
    uint8_t is_stuck;  /* for good */
};

/* Any other verdict means in place, and is the alignment of the offered buffers. */
enum gpu_verdict {
    GPU_UNDECIDED = 0,
    GPU_DONE_BY_A_PEER = 254,
    GPU_OVER_LINKS = 255
};

struct gpu_state {
    struct gpu_inbox_pair inboxes[GPU_MAX_RANKS];
    struct gpu_counts counts[GPU_MOST_CHANNELS][GPU_MAX_RANKS];
    uint64_t answers[GPU_QUEUES]; /* by the queue's number; the arrays below go by its index */
    uint32_t earlier_failures;    /* the context's, when the communicator was made */
    uint32_t has_mismatch;

    /* The last block to leave a kernel's last piece clears these. */
    uint32_t left_blocks;
    uint32_t is_pausing; /* a block has, and the others must, since they may be waiting for it */
    uint32_t claim_users[GPU_QUEUES]; /* the channels that are done with the peers' buffers */
    uint64_t verdicts[GPU_QUEUES];
    uint32_t finished[GPU_QUEUES];     /* tasks of an ordered queue, summed over the channels */
    uint32_t failed_tasks[GPU_QUEUES]; /* counted from the queue's end */

    uint8_t has_paused[GPU_MOST_CHANNELS];

    struct gpu_buffers offered[GPU_TRAFFIC_COUNT][GPU_MAX_RANKS];
    struct gpu_stamp last_stamp;
    struct gpu_cursor cursors[GPU_MOST_CURSORS]; /* between two pieces, by channel and queue */
};

/* ---- A rank's pinned host memory, which streams, kernels and CPUs all see ---- */

enum gpu_release {
    GPU_NOT_RELEASED,
    GPU_RELEASED,        /* by the program, which has given the communicator up */
    GPU_RELEASED_TO_FAIL /* into an assertion */
};

/*
 * Only the CPU writes this. It can thus fail the context with a store, where a launch could be
 * stuck behind the very stream that is held.
 */
struct gpu_control {
    uint8_t stopped;
    uint8_t released; /* enum gpu_release */
    uint16_t zero;
    uint32_t probe;
};

/*
 * Between two pieces of a kernel, the stream waits until its gate for each peer is all zeros.
 *
 * Ordering. A kernel writes what it wants into the peer's inbox, closes the gate, fences, and looks
 * again at the link and at `released`. The peer posts, fences, and looks at what is wanted. A CPU
 * sets `released`, fences, and opens the gates. So one of them sees that the gate is to be open.
 * A gate that opens too early does no harm, since kernels go by the links alone.
 */
struct gpu_gate {
    uint8_t closed[GPU_TRAFFIC_COUNT][2]; /* for a message, and for room */
};

/* Sets of ranks, with a bit for each local index. The proxy knows what else is awaited. */
struct gpu_awaited {
    uint64_t collective;
    uint64_t sends;
    uint64_t receives;
};

/*
 * A channel's long wait. The channel reads `probe`, looks at its links in vain, writes the rest,
 * fences, and repeats the probe here. That proves to the monitor that the wait is not stale.
 */
struct gpu_wait_record {
    struct gpu_awaited awaited;
    uint32_t serial; /* differs from one wait to the next */
    uint32_t blocks; /* of its kernel, that have yet to finish */
    uint32_t probe;
    uint32_t unused;
};

/* All zeros while nothing needs the monitor. */
struct gpu_alerts {
    struct gpu_gate gates[GPU_MAX_RANKS];
    uint8_t is_waiting[GPU_MOST_CHANNELS];
    uint32_t one_sided_wait;    /* see one_sided_protocol.h */
    uint32_t disagreeing_queue; /* plus 1; written after `mismatch` and a fence */
};

/*
 * Ordering. Before it uses offered buffers a kernel sets its claim, fences, and reads those ranks'
 * `stopped`. A CPU sets `stopped`, fences, and reads the claims. So either the kernel keeps off the
 * stopped rank's buffers, or the CPU sees the claim and waits for it.
 */
struct gpu_signals {
    struct gpu_alerts alerts;
    struct gpu_control control;
    uint32_t claims[GPU_QUEUE_RECV]; /* by queue; a receive leaves the work to its send */
    uint32_t spare;                  /* never read */
    uint32_t finished_serial;        /* of the latest kernel that has one and has ended */

    struct gpu_gate confirmed[GPU_MAX_RANKS]; /* for the monitor: the second look was in vain too */
    struct gpu_wait_record waits[GPU_MOST_CHANNELS];
    /* The call in which a queue last waited, as its first channel and as any other saw it. */
    struct signature calls[GPU_QUEUES][2];
    struct {
        struct signature ours;
        struct signature theirs;
        uint64_t peer;
    } mismatch;
    uint8_t ran_in_place[GPU_QUEUES]; /* the latest call that it offered, where streams wait */
    uint8_t is_pending[GPU_QUEUES];   /* it has more to do in the kernel's next piece */
    /* The tags of kernels that are to pause. A request stands, since its kernel may start late. */
    uint16_t pauses[GPU_PAUSES];
};
