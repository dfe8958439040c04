/* When a tray may be laid again. One thread plays the writer and its readers. */
#include "support/harness.h"
#include "transport/trays.h"

#include <string.h>

enum {
    READERS = 3,
    SLOT_BYTES = 64
};

static struct link_queue queues[READERS][2];
static struct {
    char slots[READERS][2 * LINK_DEPTH * SLOT_BYTES];
    char trays[TRAY_COUNT * SLOT_BYTES];
} region;
static struct link writer_ends[READERS];
static struct link reader_ends[READERS];
static struct trays trays;

/* Every link starts as if it had carried `history` messages. */
static void open_links(uint32_t history) {
    static struct doorbell doorbell;
    static struct tray_reader readers[TRAY_COUNT * READERS];
    trays_open(&trays, region.trays, SLOT_BYTES, readers, READERS);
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
static bool lay(char value, int first) {
    struct tray *tray = trays_take(&trays);
    if (!tray) {
        return false;
    }
    memset(tray->data, value, SLOT_BYTES);
    for (int i = first; i < first + 2; i++) {
        CHECK(link_has_room(&writer_ends[i]));
        tray_add_reader(tray, &writer_ends[i]);
        link_send(&writer_ends[i], CARRIED_ON_TRAY, &(struct signature){0});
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
        CHECK(lay((char)i, 1));
        expect((char)i, 1);
        expect((char)i, 2);
    }
}

static void outwait_a_slow_reader(uint32_t history) {
    open_links(history);
    CHECK(lay('s', 0));
    expect('s', 1);
    pass_round(TRAY_COUNT - 1);
    CHECK(!lay('x', 1));
    CHECK(!lay('x', 1));
    expect('s', 0);
    pass_round(3 * TRAY_COUNT);
}

static void a_tray_waits_for_its_slowest_reader(void) {
    outwait_a_slow_reader(0);
}

static void counts_may_wrap(void) {
    outwait_a_slow_reader(UINT32_MAX);
}

static void links_can_be_filled_with_trays(void) {
    open_links(0);
    for (int i = 0; i < LINK_DEPTH; i++) {
        CHECK(lay((char)i, 0));
    }
    for (int i = 0; i < 2 * LINK_DEPTH; i++) {
        expect((char)i, 0);
        expect((char)i, 1);
        CHECK(lay((char)(i + LINK_DEPTH), 0));
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_tray_waits_for_its_slowest_reader),
        CASE(counts_may_wrap),
        CASE(links_can_be_filled_with_trays),
    };
    return RUN_CASES(cases, argc, argv);
}
