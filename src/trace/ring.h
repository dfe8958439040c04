/*
 * The ring: a process's newest events, as they lie in memory and in its *.ring file. It needs
 * nothing else to become a trace, so it serves after the process is gone. Times are those of the
 * process's monotonic clock.
 *
 * Ordering. A writer takes positions by adding to `head`. In each cell it clears the first word,
 * stores the others, and stores the first with the position in it, all with release. A reader loads
 * the first word, the others and the first again, all with acquire. If it saw any part of a newer
 * event, the two loads differ. An open event gets its end last, and a reader
 * loads that before the rest. Only a writer that is held up for a whole lap in the middle of a cell
 * can spoil another's event, so readers check what they find.
 */
#pragma once

#include "util/util.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define RING_MAGIC UINT64_C(0x676e726f646e6f52) /* "Rondorng" */
#define RING_SUFFIX ".ring"

enum {
    RING_VERSION = 1,
    RING_COMMS = 1024,
    RING_RANKS = 1024,
    RING_THREADS = 2048, /* later ones share the last entry */
    RING_ALGORITHMS = 32,
    UNKNOWN_ALGORITHM = RING_ALGORITHMS - 1,
    RING_NAME_BYTES = 32,
    RING_TEXT_BYTES = 1024,      /* of a key, a name or a message; the rest is cut off */
    RING_HEADER_BYTES = 1 << 19, /* the cells follow */
    CELL_WORDS = 8,
    CELL_TEXT_BYTES = (CELL_WORDS - 1) * 8,
    NO_COMM = UINT16_MAX
};

enum event_type {
    EVENT_NONE,
    EVENT_TEXT, /* a part of the text of the event before it */
    EVENT_OPERATION,
    EVENT_KEYED, /* from its submission to its result, alone or fused */
    EVENT_ENQUEUE,
    EVENT_GPU_OPERATION,
    EVENT_RANGE,
    EVENT_GPU_RANGE,
    EVENT_STEP,
    EVENT_NET_SEND,
    EVENT_NET_RECV,
    EVENT_WAIT, /* a thread is blocked on operations that lie on tracks */
    EVENT_SLEEP,
    EVENT_IDLE,
    EVENT_APPEND,
    EVENT_ERROR,
    EVENT_TYPE_COUNT
};

enum {
    MOST_PHASES = 4
};

/* One cell. A time of 0 is unknown, or has not come yet. */
struct event {
    uint32_t position; /* its low bits */
    uint8_t type;
    uint8_t channel;
    uint16_t thread;
    int64_t start;
    int64_t end;
    uint16_t comm;
    uint16_t peer; /* or the root; for a range on a GPU, a number for its stream */
    uint32_t sequence;
    union {
        struct {
            int64_t arrived;
            int64_t submitted; /* on the host, only if the operation was queued */
            uint64_t count;    /* or a step's number, or how many requests were appended */
            uint8_t kind;
            uint8_t data_type;
            uint8_t op;
            uint8_t algorithm;
            uint16_t text_bytes;
            uint8_t is_remote; /* a transfer whose peer is across the network */
        };
        struct {
            int64_t phase_ends[MOST_PHASES - 1]; /* the last ends with the event */
            unsigned bytes : 31;
            unsigned is_for_transfer : 1;
            uint32_t step;
        } net;
    };
};

struct cell {
    _Atomic uint64_t words[CELL_WORDS];
};

_Static_assert(sizeof(struct event) == sizeof(struct cell), "an event fills a cell");

/* What gets a file of its own: a rank of the job, in all its communicators. */
struct ring_rank {
    uint64_t job; /* the id of the communicator that gave it its number */
    int32_t number;
    int32_t size;
    int32_t device;
};

struct ring_comm {
    uint64_t id;
    int64_t joined_at; /* earlier events with this index were another communicator's */
    int64_t left_at;
    int32_t owner; /* among the ring's ranks */
    int32_t rank;
    int32_t size;
    int32_t device;
    char name[128];
    char local_transport[RING_NAME_BYTES];  /* empty if it has no peer on this host */
    char remote_transport[RING_NAME_BYTES]; /* empty if it has none elsewhere */
};

/*
 * This process's communicators, and the ranks of the job that they belong to. It is kept even while
 * tracing is off, since that may start at any time. It changes only under the tracer's lock.
 */
struct ring_catalog {
    int64_t began_at;
    int64_t alive_at;    /* unfinished events last until then, at least */
    int64_t wall_offset; /* from the monotonic clock to this host's wall clock */
    int64_t host_offset; /* from there to the wall clock of rank 0's host */
    int32_t pid;
    int32_t trace_number; /* counts this process's traces from 1 */
    int32_t rank_count;
    int32_t comm_count;
    char host[72];
    char file_prefix[256];
    char algorithms[RING_ALGORITHMS][RING_NAME_BYTES];
    struct ring_rank ranks[RING_RANKS];
    struct ring_comm comms[RING_COMMS];
};

struct ring_thread {
    alignas(CACHE_LINE) _Atomic uint64_t event_count;
    atomic_int id; /* stored with release after the name */
    char name[16];
};

struct ring {
    uint64_t magic;
    uint64_t version;
    uint64_t capacity; /* in cells; a power of two */

    alignas(CACHE_LINE) _Atomic uint64_t head; /* the latest position; they count from 1 */
    _Atomic uint64_t lost;                     /* events that never got a position */
    atomic_uint thread_count;

    alignas(CACHE_LINE) struct ring_thread threads[RING_THREADS];
    struct ring_catalog catalog;
};

_Static_assert(sizeof(struct ring) <= RING_HEADER_BYTES, "the header fits");

static inline size_t ring_bytes(size_t capacity) {
    return RING_HEADER_BYTES + capacity * sizeof(struct cell);
}

static inline struct cell *ring_cells(const struct ring *ring) {
    return (struct cell *)((const char *)ring + RING_HEADER_BYTES);
}

static inline bool event_is_net(const struct event *event) {
    return event->type == EVENT_NET_SEND || event->type == EVENT_NET_RECV;
}

/* All that were ever recorded or lost. */
uint64_t ring_count_events(const struct ring *ring);

/* Copies a cell that may be being written. If it was, the copy is all zeros. */
void cell_copy(struct cell *to, const struct cell *from);

/* `to` is zeros and private. The caller holds the catalog still, or checks it afterwards. */
void ring_copy_header(struct ring *to, const struct ring *from);
void ring_copy(struct ring *to, const struct ring *from);

/* False if that position holds no whole event now. Any bytes in the cells are safe. */
bool ring_read(const struct ring *ring, size_t capacity, uint64_t position, struct event *event,
               char text[RING_TEXT_BYTES + 1]);

/*
 * Gives the communicator its index, or NO_COMM if there is no room. It belongs to the rank that
 * `parent` does, unless that is NO_COMM.
 */
uint16_t catalog_add(struct ring_catalog *catalog, const struct ring_comm *comm, uint16_t parent);

/* Adds a rank with no communicator, if there is none at all, to own the steps and ranges. */
void catalog_ensure_rank(struct ring_catalog *catalog);
