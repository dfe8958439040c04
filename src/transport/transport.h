/*
 * The one interface to the transports: shared memory, TCP, and network plugins.
 *
 * Every transport provides links (link.h), and executors send and receive on those with inline
 * code. A link in shared memory needs nothing more. A link to another host has an endpoint, which
 * holds the link's far end in this process: a push puts what the executor has sent on the network,
 * and a pull passes on what has come from there. The thread that runs the operation makes both.
 * A transport may leave the copying to threads of its own, which go on between those calls.
 */
#pragma once

#include "mem/descriptor_socket.h"
#include "mem/heap.h"
#include "peers/peer_table.h"
#include "plan/placement.h"
#include "transport/link.h"
#include "transport/multicast.h"

#include <sys/queue.h>

struct link_states;
struct overlay;
struct plugin_instance;
struct settings;

enum {
    MOST_RANKS_ON_HOST = 1024,
    MOST_CHANNELS = 8, /* parallel sockets of one link */
    MOST_HELPERS = 16  /* threads of one process that copy to and from sockets */
};

/* Sends and receives have links of their own, so they never block a collective. */
enum link_use {
    LINK_FOR_COLLECTIVES,
    LINK_FOR_TRANSFERS,
    LINK_FOR_TAGS, /* tagged transfers: see progress/tagged_link.h */
    /* See exec/one_sided/put_links.h. They have their own thread, no helpers and no buffers. */
    LINK_FOR_PUTS,
    LINK_USES
};

enum direction {
    OUTGOING,
    INCOMING,
    DIRECTIONS
};

/* What a push or a pull did. */
enum flow {
    FLOW_WAITS, /* nothing moved */
    FLOW_MOVED, /* some bytes did, if not a whole message */
    FLOW_ENDED, /* nothing moved, and nothing will: the connection has ended */
    FLOW_FAILED /* with the endpoint's `status`, already reported */
};

/* ---- Buffers that kernels write and read ---- */

enum {
    LINK_HEADROOM = 128 /* bytes before each message in such a buffer, which a transport may use */
};

/* Every message of the link is sent from `outgoing` and received in `incoming`, by address. */
struct link_buffers {
    char *outgoing;
    size_t outgoing_bytes;
    char *incoming; /* LINK_DEPTH slots, used in turn */
    size_t slot_bytes;
    bool are_on_device; /* so the CPU must not touch them */
};

static inline size_t link_buffers_stride(const struct link_buffers *buffers) {
    return LINK_HEADROOM + buffers->slot_bytes;
}

static inline char *link_buffers_slot(const struct link_buffers *buffers, uint32_t message) {
    return buffers->incoming + message % LINK_DEPTH * link_buffers_stride(buffers) + LINK_HEADROOM;
}

/*
 * Any thread may call `find`. Its first call for a link enters the CUDA driver, and so may block.
 * The buffers outlive the transport.
 */
struct buffer_source {
    rondo_status (*find)(void *owner, int peer, enum link_use use,
                         const struct link_buffers **buffers);
    void *owner;
};

/* ---- What a transport implements ---- */

/* `state` is the transport's own. Only `close` and `recall` may wait. */
struct transport_ops {
    const char *kind;           /* as traces name it */
    bool needs_lasting_threads; /* none that has pushed or pulled may end before the close */
    /* NULL, or what connecting a link with buffers would do in the CUDA driver, for any thread. */
    rondo_status (*prepare)(void *state, int peer, enum link_use use);
    /* Makes `link` this rank's end of a link. Sockets are left to the first push or pull. */
    rondo_status (*connect)(void *state, int peer, enum link_use use, size_t slot_bytes,
                            struct link *link);
    void (*close)(void *state);

    /* For links with endpoints. A push takes a message only once it will outlive this process. */
    enum flow (*push)(struct endpoint *endpoint);
    enum flow (*pull)(struct endpoint *endpoint);
    void (*recall)(void *state); /* see links_recall; NULL if no other thread uses the buffers */
    void (*survey)(void *state, struct link_states *states);
    void (*hang_up)(void *state); /* under the network thread's lock */
    /* NULL if it never does. It is called in the context of that GPU. */
    bool (*takes_device_memory)(void *state, const struct settings *settings, int ordinal);

    /* For zero-copy, if peers can map this rank's memory: see links_share and links_map. */
    bool (*share)(void *state, int peer, const struct shared_allocation *allocation);
    rondo_status (*map)(void *state, int peer, const struct zero_copy_key *key, const char **data);
};

/* One rank's use of one transport. It starts as zeros. */
struct transport {
    const struct transport_ops *ops; /* NULL unless it is open */
    void *state;
    const char *name; /* for the log */
};

/* ---- The transport between hosts ---- */

/* Over how many channels a rank would like to spread large payloads. */
struct channel_wishes {
    uint8_t usual;       /* for its NICs, or as the user says; a link gets the lower of two */
    uint8_t for_helpers; /* 0 without helper threads; a link gets the higher of two */
};

/* The most helper threads that a rank uses. `socket_threads` is the setting, or -1 if unset. */
int transport_count_helpers(int socket_threads, int spare_cores);

struct channel_wishes transport_wish_for_channels(int usual, int socket_threads, int spare_cores,
                                                  int rank_count);

/*
 * Opens the plugin's transport, or TCP if `plugin` is NULL. `wishes` has every rank's. It, the
 * plugin and the overlay must outlive the transport.
 */
rondo_status transport_open_network(struct transport *network, struct overlay *overlay,
                                    const struct channel_wishes *wishes, int most_helpers,
                                    struct plugin_instance *plugin);

/* For a device communicator, before any rank can send. */
void transport_use_buffers(const struct transport *network, struct buffer_source source);

/* Adds what is on its way, for the proof of a deadlock. For the thread that pushes and pulls. */
void transport_survey(const struct transport *network, struct link_states *states);

/* Gives a rank that has connected for puts since it was last given, or else -1. */
int transport_take_put_sender(const struct transport *network);

/* For a rank that is gone: tells the peers that nothing more will come. Safe at any time. */
void transport_hang_up(const struct transport *network);

/* Safe if it is not open. A rank that leaves in good order first waits for its last sends. */
void transport_close(struct transport *network);

/* ---- A rank's links ---- */

/* It starts as zeros. */
struct links {
    const struct peer_table *peers;
    struct link *by_peer[LINK_USES]; /* each is zeros until links_connect */
    size_t slot_bytes;
    struct multicast multicast;
    struct zero_copy_address *addresses; /* of every rank; the caller fills in the others' */
    struct transport local;
    const struct transport *network;
};

/* How much of a host's segment the links between its ranks may need. */
size_t links_region_bytes(int rank_count, bool may_span_hosts);

/* For links_open: fills in `local` and `addresses`. */
rondo_status shm_transport_open(struct links *links);

/* Closing is safe whether or not opening succeeded. */
rondo_status links_open(struct links *links, const struct peer_table *peers);
void links_close(struct links *links);

/* The second half of opening, once the ranks' hosts are known. `placement` is NULL on one host. */
rondo_status links_attach(struct links *links, const struct placement *placement, char *region,
                          const struct transport *network);

/* Call it before a link's first use. It does nothing the second time. */
rondo_status links_connect(struct links *links, int peer, enum link_use use);

/*
 * For the thread that pushes and pulls, before it gives up a run that is not done. Afterwards no
 * other thread reads or writes that run's buffers. It needs nothing from a peer.
 */
void links_recall(const struct links *links);

/* Lets a peer read an allocation in place. If that cannot be done now, the data must be copied. */
bool links_share(const struct links *links, int peer, const struct shared_allocation *allocation);

/* Finds the payload of a message with PROTOCOL_ZERO_COPY. */
rondo_status links_map(const struct links *links, int peer, const struct zero_copy_key *key,
                       const char **data);

/* ---- Endpoints ---- */

/* Where a message is wanted, if it has this length and signature. */
struct posted_receive {
    char *address; /* NULL if there is no such place */
    size_t bytes;
    struct signature signature;
};

/* For the profiler: when one message passed through its slot. */
struct message_times {
    int64_t start;
    int64_t had_slot_at;
    int64_t filled_at;
    int64_t end;
    uint32_t step; /* its number on the link */
    uint32_t bytes;
};

struct endpoint {
    struct link far_end;
    int peer;
    enum link_use use;
    const struct link_buffers *buffers; /* NULL on a host communicator */
    rondo_status status;
    /*
     * These three are by message number. A transport that receives in a posted place passes the
     * message by address, and it clears the entry wherever the message went.
     */
    struct posted_receive posted_receives[LINK_DEPTH];
    uint8_t channels_used[DIRECTIONS][LINK_DEPTH];
    int64_t finished_at[DIRECTIONS][LINK_DEPTH]; /* 0 unless that was before the push or pull */
    int64_t flushed_at[LINK_DEPTH];              /* 0 unless it came into device memory */

    /* Kept by whoever sends. */
    uint64_t messages_sent;
    uint64_t bytes_sent;
    struct message_times times[DIRECTIONS][LINK_DEPTH];
    bool is_unflushed; /* it holds messages to push, and is in a list of those that do */
    TAILQ_ENTRY(endpoint) in_unflushed;

    /* The rest is the transport's. */
    void *state;
    struct network *network;
    int channels[DIRECTIONS];        /* that the front message last waited for */
    int64_t still_since[DIRECTIONS]; /* first seen not to move while the peer was gone or hung up */
    int64_t stalled_since;           /* if the link was stalled at that time */
    bool has_ended[DIRECTIONS];
    TAILQ_ENTRY(endpoint) in_all;
};

/* These never wait, and never give FLOW_ENDED: an end is the peer's, or fails the link. */
enum flow endpoint_push(struct endpoint *endpoint);
enum flow endpoint_pull(struct endpoint *endpoint);

/* For a peer that is gone: whether nothing more will move. Its last data can follow the news. */
bool endpoint_is_finished(struct endpoint *endpoint, enum direction direction);
