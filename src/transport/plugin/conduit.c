#include "transport/plugin/conduit.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

_Static_assert((int)LINK_DEPTH <= (int)NET_MOST_REQUESTS, "a request for each buffer");

/* It lies just before the payload, which starts on a cache line. */
struct header {
    struct signature signature;
    uint64_t token;
    uint32_t number;
    uint32_t bytes;
};

static size_t stride_of(const struct way *way) {
    return CACHE_LINE + round_up(way->payload_bytes, CACHE_LINE);
}

static struct header *header_of(const struct way *way, uint32_t number) {
    char *payload = way->ring + number % LINK_DEPTH * stride_of(way) + CACHE_LINE;
    return (struct header *)payload - 1;
}

void way_break(struct way *way, const char *trouble, bool may_be_peers_fault) {
    if (way->stage != STAGE_BROKEN) {
        way->stage = STAGE_BROKEN;
        way->trouble = strdup(trouble);
        way->may_be_peers_fault = may_be_peers_fault;
        way->broken_at = clock_now();
    }
}

static __attribute__((cold, noinline)) void break_by_call(struct way *way, const char *call,
                                                          int result, bool may_be_peers_fault) {
    struct text trouble = {0};
    plugin_explain(call, result, &trouble);
    way_break(way, trouble.string, may_be_peers_fault);
}

bool way_accepts(struct way *way, const char *call, int result, bool may_be_peers_fault) {
    if (UNLIKELY(result != NET_SUCCESS)) {
        break_by_call(way, call, result, may_be_peers_fault);
    }
    return result == NET_SUCCESS;
}

void conduit_open_way(struct conduit *conduit, struct way *way) {
    const size_t bytes = LINK_DEPTH * stride_of(way);
    char *ring = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ring == MAP_FAILED) {
        way_break(way, "there is no memory for its buffers", false);
        return;
    }
    /* After a fork, copy-on-write would part this process from the pages that the entry writes. */
    madvise(ring, bytes, MADV_DONTFORK);
    way->ring = ring;
    const int result = conduit->plugin->calls.register_memory(way->connection, ring, (int)bytes,
                                                              NET_MEMORY_HOST, &way->region);
    if (way_accepts(way, "regMr", result, false)) {
        way->is_registered = true;
        way->stage = STAGE_OPEN;
    }
}

/* Some plugins take only the oldest request, and never report a size. */
static bool oldest_completes(struct conduit *conduit, struct way *way) {
    if (way->stage != STAGE_OPEN || way->completed == way->posted) {
        return false;
    }
    int is_done = 0;
    int bytes = 0;
    void *request = way->requests[way->completed % LINK_DEPTH];
    int result = conduit->plugin->calls.test(request, &is_done, &bytes);
    if (UNLIKELY(result != NET_SUCCESS) && conduit->plugin->reads_ahead) {
        result = conduit->plugin->calls.test(request, &is_done, &bytes);
    }
    if (!way_accepts(way, "test", result, true)) {
        return false;
    }
    conduit->steps += is_done != 0;
    return is_done;
}

static bool was_posted(struct conduit *conduit, struct way *way, const char *call, int result) {
    if (!way_accepts(way, call, result, true) || !way->requests[way->posted % LINK_DEPTH]) {
        return false;
    }
    way->posted++;
    conduit->steps++;
    return true;
}

static bool post_send(struct conduit *conduit, struct way *way) {
    const struct link *end = conduit->far_end;
    struct header *header = header_of(way, way->posted);
    if (way->filled == way->posted) {
        const unsigned ahead = way->posted - way->completed;
        if (!link_holds(end, ahead + 1)) {
            return false;
        }
        const struct link_message *message = link_message_ahead(end, ahead);
        *header = (struct header){message->signature, way->token, way->filled++, message->bytes};
        memcpy(header + 1, link_payload(end, message), message->bytes);
    }
    return was_posted(conduit, way, "isend",
                      plugin_send(conduit->plugin, way->connection, header,
                                  (int)(sizeof *header + header->bytes), 0, way->region,
                                  &way->requests[way->posted % LINK_DEPTH]));
}

void conduit_send(struct conduit *conduit) {
    struct way *way = &conduit->ways[OUTGOING];
    for (bool has_posted = true; has_posted;) {
        has_posted = way->stage == STAGE_OPEN && post_send(conduit, way);
        while (oldest_completes(conduit, way)) {
            way->completed++;
            link_take(conduit->far_end);
        }
    }
}

static bool post_receive(struct conduit *conduit, struct way *way) {
    /* The executor's release of `taken` follows its last read of the buffer. */
    const struct link *end = conduit->far_end;
    const uint32_t taken =
        end ? atomic_load_explicit(&end->outgoing->taken, memory_order_acquire) : 0;
    if (way->posted - taken == LINK_DEPTH ||
        (conduit->plugin->reads_ahead && way->posted != way->completed)) {
        return false;
    }
    void *data = header_of(way, way->posted);
    int bytes = (int)(sizeof(struct header) + way->payload_bytes);
    int tag = 0;
    return was_posted(conduit, way, "irecv",
                      plugin_receive(conduit->plugin, way->connection, 1, &data, &bytes, &tag,
                                     way->region, &way->requests[way->posted % LINK_DEPTH]));
}

/* It stops at one message, which is then combined while it is in the cache. */
void conduit_receive(struct conduit *conduit) {
    struct way *way = &conduit->ways[INCOMING];
    while (way->stage == STAGE_OPEN && post_receive(conduit, way)) {
    }
    if (!oldest_completes(conduit, way)) {
        return;
    }
    const struct header *header = header_of(way, way->completed);
    if (header->token != way->token) {
        way_break(way, "a message came from someone other than the peer", false);
    } else if (header->number != way->completed || header->bytes > way->payload_bytes) {
        way_break(way, "a message came out of order or damaged", false);
    } else {
        way->completed++;
    }
}

bool conduit_deliver(struct conduit *conduit) {
    const struct way *way = &conduit->ways[INCOMING];
    struct link *end = conduit->far_end;
    const uint32_t before = end->sent;
    while (end->sent != way->completed && link_has_room(end)) {
        const struct header *header = header_of(way, end->sent);
        link_next_message(end)->address = (const char *)(header + 1);
        link_next_message(end)->bytes = header->bytes;
        link_send(end, CARRIED_BY_ADDRESS, &header->signature);
    }
    return end->sent != before;
}

void conduit_close(struct conduit *conduit) {
    const struct net_table_v5 *calls = &conduit->plugin->calls;
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        struct way *way = &conduit->ways[direction];
        if (way->is_registered) {
            calls->deregister_memory(way->connection, way->region);
        }
        if (way->connection && !(way->may_be_unfinished && way->posted == 0)) {
            (direction == OUTGOING ? calls->close_sender : calls->close_receiver)(way->connection);
        }
        if (way->errand) {
            errand_abandon(way->errand);
        } else if (way->listener) {
            calls->close_listener(way->listener);
        }
        if (way->ring) {
            munmap(way->ring, LINK_DEPTH * stride_of(way));
        }
        free(way->trouble);
    }
}
