#include "exec/one_sided/staging.h"

#include "exec/shared_words.h"
#include "util/timeouts.h"

struct spilled_packet {
    struct window *window;
    cu_address address;
    size_t bytes;
    TAILQ_ENTRY(spilled_packet) link;
    char data[];
};

static bool has_room(const struct put_staging *staging) {
    return LOAD(staging->incoming->filled) - staging->emptied < PUT_RING_DEPTH;
}

static void fill_slot(struct put_staging *staging, struct window *window, cu_address address,
                      const void *data, size_t bytes) {
    struct put_ring *ring = staging->incoming;
    const uint64_t number = LOAD(ring->filled);
    memcpy(ring_data(ring, number, address), data, bytes);
    ring->packets[number % PUT_RING_DEPTH] =
        (struct ring_packet){.address = address, .bytes = bytes};
    staging->windows[number % PUT_RING_DEPTH] = window;
    STORE(ring->filled, number + 1);
    doorbell_wake(staging->landing_doorbell);
}

static bool is_stuck(struct put_staging *staging) {
    const int64_t now = clock_now();
    staging->full_since = staging->full_since != 0 ? staging->full_since : now;
    return now - staging->full_since >= PUTS_SPILL_AFTER;
}

rondo_status staging_accept(struct put_staging *staging, struct window *window, cu_address address,
                            const void *data, size_t bytes) {
    if (TAILQ_EMPTY(&staging->spilled) && has_room(staging)) {
        fill_slot(staging, window, address, data, bytes);
    } else if (is_stuck(staging)) {
        struct spilled_packet *packet = malloc(sizeof *packet + bytes);
        if (!packet) {
            return fail_no_memory("a put that waits for the GPU");
        }
        *packet = (struct spilled_packet){.window = window, .address = address, .bytes = bytes};
        memcpy(packet->data, data, bytes);
        TAILQ_INSERT_TAIL(&staging->spilled, packet, link);
    } else {
        return RONDO_IN_PROGRESS;
    }
    atomic_fetch_add(&window->remains.users, 1);
    STORE(staging->incoming->accepted, LOAD(staging->incoming->accepted) + 1);
    return RONDO_OK;
}

static void let_go_up_to(struct put_staging *staging, uint64_t end) {
    for (; staging->emptied != end; staging->emptied++) {
        atomic_fetch_sub(&staging->windows[staging->emptied % PUT_RING_DEPTH]->remains.users, 1);
    }
}

bool staging_advance(struct put_staging *staging) {
    const uint64_t emptied = LOAD(staging->incoming->emptied);
    if (emptied == staging->emptied) {
        return false;
    }
    let_go_up_to(staging, emptied);
    staging->full_since = 0;
    FOR_EACH_REMOVABLE(struct spilled_packet, packet, &staging->spilled, link) {
        if (!has_room(staging)) {
            break;
        }
        fill_slot(staging, packet->window, packet->address, packet->data, packet->bytes);
        TAILQ_REMOVE(&staging->spilled, packet, link);
        free(packet);
    }
    return true;
}

bool staging_needs_polling(const struct put_staging *staging) {
    return LOAD(staging->incoming->filled) != staging->emptied ||
           atomic_load(&staging->enqueued_puts) > 0 ||
           (atomic_load(&staging->has_captured_put) && atomic_load(staging->graphs) > 0);
}

void staging_clear(struct put_staging *staging) {
    let_go_up_to(staging, LOAD(staging->incoming->filled));
    FOR_EACH_REMOVABLE(struct spilled_packet, packet, &staging->spilled, link) {
        atomic_fetch_sub(&packet->window->remains.users, 1);
        free(packet);
    }
    TAILQ_INIT(&staging->spilled);
}
