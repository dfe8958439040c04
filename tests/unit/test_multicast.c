/* When a multicast slot may be filled again. One thread plays the writer and its readers. */
#include "support/harness.h"
#include "transport/multicast.h"

#include <string.h>

enum {
    READERS = 3,
    SLOT_BYTES = 64
};

static struct link_queue queues[READERS][2];
static struct {
    char slots[READERS][2 * LINK_DEPTH * SLOT_BYTES];
    char multicast_slots[MULTICAST_SLOTS * SLOT_BYTES];
} region;
static struct link writer_ends[READERS];
static struct link reader_ends[READERS];
static struct multicast multicast;

/* Every link starts as if it had state `history` messages. */
static void open_links(uint32_t history) {
    static struct doorbell doorbell;
    static struct multicast_reader readers[MULTICAST_SLOTS * READERS];
    multicast_open(&multicast, region.multicast_slots, SLOT_BYTES, readers, READERS);
    for (int i = 0; i < READERS; i++) {
        link_open(&writer_ends[i], queues[i], region.slots[i], SLOT_BYTES, 0, &doorbell);
        link_open(&reader_ends[i], queues[i], region.slots[i], SLOT_BYTES, 1, &doorbell);
        writer_ends[i].sent = history;
        writer_ends[i].acknowledged = history;
        reader_ends[i].taken = history;
        atomic_store(&queues[i][0].taken, history);
    }
}

/* For the reader `first` and the one after it. */
static bool fill(char value, int first) {
    struct multicast_slot *slot = multicast_take(&multicast);
    if (!slot) {
        return false;
    }
    memset(slot->data, value, SLOT_BYTES);
    for (int i = first; i < first + 2; i++) {
        CHECK(link_has_room(&writer_ends[i]));
        multicast_add_reader(slot, &writer_ends[i]);
        link_send(&writer_ends[i], PROTOCOL_MULTICAST, &(struct signature){0});
    }
    return true;
}

static void expect(char value, int reader) {
    const struct link_message *message = link_peek(&reader_ends[reader]);
    CHECK(message);
    CHECK_EQUAL(link_payload(&reader_ends[reader], message)[SLOT_BYTES - 1], value);
    link_take(&reader_ends[reader]);
}

static void pass_round(int laps) {
    for (int i = 0; i < laps; i++) {
        CHECK(fill((char)i, 1));
        expect((char)i, 1);
        expect((char)i, 2);
    }
}

static void outwait_a_slow_reader(uint32_t history) {
    open_links(history);
    CHECK(fill('s', 0));
    expect('s', 1);
    pass_round(MULTICAST_SLOTS - 1);
    CHECK(!fill('x', 1));
    CHECK(!fill('x', 1));
    expect('s', 0);
    pass_round(3 * MULTICAST_SLOTS);
}

static void a_slot_waits_for_its_slowest_reader(void) {
    outwait_a_slow_reader(0);
}

static void counts_may_wrap(void) {
    outwait_a_slow_reader(UINT32_MAX);
}

static void links_can_be_filled_by_multicast(void) {
    open_links(0);
    for (int i = 0; i < LINK_DEPTH; i++) {
        CHECK(fill((char)i, 0));
    }
    for (int i = 0; i < 2 * LINK_DEPTH; i++) {
        expect((char)i, 0);
        expect((char)i, 1);
        CHECK(fill((char)(i + LINK_DEPTH), 0));
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_slot_waits_for_its_slowest_reader),
        CASE(counts_may_wrap),
        CASE(links_can_be_filled_by_multicast),
    };
    return RUN_CASES(cases, argc, argv);
}
