/* The decoders of what comes from other hosts, on good input and on seeded mutations of it. */
#include "config/name_list.h"
#include "peers/remote/remote_entry.h"
#include "socket/handshake.h"
#include "socket/interfaces.h"
#include "socket/siphash.h"
#include "support/harness.h"
#include "support/scenarios.h"
#include "transport/tcp/tcp_transport.h"
#include "util/log.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    RANKS = 5,
    SLOT_BYTES = 32768
};

static int fuzz_rounds(int usual) {
    const char *factor = getenv("TEST_FUZZ_FACTOR");
    return usual * (factor ? (int)strtol(factor, NULL, 10) : 1);
}

static void fill_randomly(void *bytes, size_t count, uint64_t *state) {
    for (size_t i = 0; i < count; i++) {
        ((uint8_t *)bytes)[i] = (uint8_t)random_below(state, 256);
    }
}

/* The values are OpenSSL's, for the key and the message 0, 1, 2, … */
static void siphash_matches_its_test_vectors(void) {
    static const uint64_t key[2] = {0x0706050403020100, 0x0f0e0d0c0b0a0908};
    static const uint8_t message[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14};
    uint64_t hash[2];
    siphash(key, message, 0, hash);
    CHECK(memcmp(hash, "\xa3\x81\x7f\x04\xba\x25\xa8\xe6\x6d\xf6\x72\x14\xc7\x55\x02\x93", 16) ==
          0);
    siphash(key, message, 15, hash);
    CHECK(memcmp(hash, "\x54\x93\xe9\x99\x33\xb0\xa8\x11\x7e\x08\xec\x0f\x97\xcf\xc3\xd9", 16) ==
          0);
}

static void a_proof_covers_every_bit_before_it(void) {
    uint64_t state = 1;
    uint64_t secret[2];
    struct handshake handshake;
    fill_randomly(secret, sizeof secret, &state);
    fill_randomly(&handshake, sizeof handshake, &state);
    handshake_prove(&handshake, handshake.answer.proof, secret);
    CHECK(handshake_is_proven(&handshake, handshake.answer.proof, secret));
    for (size_t bit = 0; bit < 8 * sizeof handshake; bit++) {
        struct handshake changed = handshake;
        ((uint8_t *)&changed)[bit / 8] ^= (uint8_t)(1 << bit % 8);
        CHECK(!handshake_is_proven(&changed, changed.answer.proof, secret));
    }
    secret[1] ^= 1;
    CHECK(!handshake_is_proven(&handshake, handshake.answer.proof, secret));
}

static void interface_filters_are_nccls(void) {
    CHECK(name_list_admits("", "eth0", ANY_PORT));
    CHECK(name_list_admits("ib,eth", "eth10", ANY_PORT) &&
          !name_list_admits("ib,eth", "lo", ANY_PORT));
    CHECK(name_list_admits("=eth1", "eth1", ANY_PORT) &&
          !name_list_admits("=eth1", "eth10", ANY_PORT));
    CHECK(name_list_admits("^docker,lo", "eth0", ANY_PORT) &&
          !name_list_admits("^docker,lo", "lo", ANY_PORT));
    CHECK(name_list_admits("^=eth1", "eth10", ANY_PORT) &&
          !name_list_admits("^=eth1", "eth1", ANY_PORT));
    CHECK(!name_list_admits(",", "eth0", ANY_PORT));
}

static void lists_hold_only_whole_addresses(void) {
    uint64_t state = 2;
    for (int round = 0; round < fuzz_rounds(5000); round++) {
        struct address_list *address_list =
            malloc(sizeof *address_list); /* so that ASan sees a step past it */
        CHECK(address_list);
        for (size_t i = 0; i < ADDRESS_LIST_BYTES; i++) {
            address_list->addresses[i] = (uint8_t[]){4, 4, 4, 16, 16, 255}[random_below(&state, 6)];
        }
        address_list->port = 1;
        union address addresses[MOST_ADDRESSES];
        size_t used = 0;
        for (int i = address_list_unpack(address_list, addresses); i-- > 0;) {
            used += addresses[i].any.sa_family == AF_INET ? 5 : 17;
        }
        CHECK(used <= ADDRESS_LIST_BYTES);
        free(address_list);
    }
}

static struct frame sound_frame(uint64_t *state) {
    struct frame frame;
    memset(&frame, 0, sizeof frame);
    frame.kind = (enum frame_kind)random_below(state, FRAME_KINDS);
    const int rank = (int)random_below(state, RANKS);
    if (frame.kind == FRAME_MAILBOX) {
        frame.mailbox.rank = rank;
        frame.mailbox.post_count = (uint32_t)random_below(state, 9);
        fill_randomly(frame.mailbox.posts, random_below(state, sizeof frame.mailbox.posts), state);
    } else if (frame.kind == FRAME_STATE) {
        frame.state.rank = rank;
        frame.state.state.presence = (uint8_t)(PRESENCE_HERE + random_below(state, 7));
        memset(frame.state.failure, 'x', random_below(state, STATUS_TEXT_BYTES));
    } else if (frame.kind == FRAME_HEARTBEAT) {
        frame.heartbeat.rank = rank;
        frame.heartbeat.is_waiting = true;
        fill_randomly(&frame.heartbeat.serial, sizeof frame.heartbeat.serial, state);
        fill_randomly(&frame.heartbeat.latest_call, sizeof frame.heartbeat.latest_call, state);
        fill_randomly(frame.heartbeat.calls, random_below(state, sizeof frame.heartbeat.calls),
                      state);
    } else if (frame.kind == FRAME_REFUSAL) {
        memset(frame.refusal, 'x', random_below(state, sizeof frame.refusal));
    }
    return frame;
}

/* As errors and `rondo status` would. */
static void read_peers(const struct peer_table *peers) {
    for (int rank = 0; rank < RANKS; rank++) {
        const struct peer *entry = &peers->entries[rank];
        struct text text = {0};
        struct wait_record record;
        struct signature signature;
        CHECK(!peer_is_gone(peers, rank) ||
              peer_explain_absence(peers, rank, &text) > RONDO_IN_PROGRESS);
        CHECK(!wait_record_read(&entry->waits.call, &record) ||
              ((unsigned)record.blocker < RANKS && (unsigned)record.suspect < RANKS));
        if (history_find(&entry->calls.collectives, history_latest(&entry->calls.collectives),
                         &signature)) {
            signature_describe(&signature, &text);
        }
    }
}

static int decode_exactly(const uint8_t *wire, size_t bytes, struct frame *frame) {
    uint8_t *copy = malloc(bytes + (bytes == 0));
    CHECK(copy);
    memcpy(copy, wire, bytes);
    const int used = frame_decode(copy, bytes, RANKS, frame);
    free(copy);
    CHECK(used <= (int)bytes);
    return used;
}

static void frames_come_through_and_mutants_do_no_harm(void) {
    uint64_t state = 3;
    void *memory = aligned_alloc(PEER_SPACING, peer_table_bytes(RANKS));
    CHECK(memory);
    struct peer_table peers;
    int refused = 0;
    for (int round = 0; round < fuzz_rounds(10000); round++) {
        if (round % 40 == 0) {
            memset(memory, 0, peer_table_bytes(RANKS));
            peer_table_format(memory, RANKS, 1);
            CHECK(peer_table_view(&peers, memory, peer_table_bytes(RANKS)));
        }
        const struct frame frame = sound_frame(&state);
        uint8_t wire[FRAME_WIRE_BYTES];
        const size_t bytes = frame_encode(&frame, wire);
        struct frame decoded;
        memset(&decoded, 0, sizeof decoded);
        CHECK_EQUAL(decode_exactly(wire, bytes, &decoded), bytes);
        CHECK(memcmp((const char *)&decoded, (const char *)&frame, sizeof frame) == 0);
        CHECK_EQUAL(decode_exactly(wire, random_below(&state, bytes), &decoded),
                    FRAME_IS_INCOMPLETE);

        for (uint64_t changes = random_below(&state, 4); changes > 0; changes--) {
            const size_t reach = random_below(&state, 2) ? bytes : min_size(bytes, 128);
            fill_randomly(&wire[random_below(&state, reach)], 1, &state);
        }
        const int used = decode_exactly(wire, bytes, &decoded);
        refused += used == FRAME_IS_MALFORMED;
        if (used > 0 && decoded.kind >= FRAME_MAILBOX && decoded.kind <= FRAME_HEARTBEAT) {
            CHECK(remote_entry_update(&peers, &decoded));
            read_peers(&peers);
        }
    }
    CHECK(refused > 0);
    free(memory);
}

/*
 * Feeds an endpoint a stream in random pieces. Its last header gives a length that no slot holds,
 * or a channel that no link has.
 */
static void feed_endpoint(uint64_t *state, char *stream) {
    size_t lengths[12];
    size_t total = 0;
    const bool is_too_long = random_below(state, 2);
    for (size_t i = 0; i < LENGTH(lengths); i++) {
        lengths[i] = random_below(state, random_below(state, 2) ? 50 : SLOT_BYTES + 1);
        const bool is_last = i + 1 == LENGTH(lengths);
        const struct tcp_header header = {
            .signature.count = total,
            .bytes = (uint32_t)(is_last && is_too_long ? SLOT_BYTES + 1 + lengths[i] * 99991
                                                       : lengths[i]),
            .channel = (uint32_t)(is_last && !is_too_long ? MOST_CHANNELS + lengths[i] : 0)};
        memcpy(stream + total, &header, sizeof header);
        total += sizeof header + lengths[i];
    }
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    static struct peer entry;
    const struct peer_table peers = {.entries = &entry};
    static const struct settings settings;
    struct overlay overlay = {.peers = &peers, .settings = &settings};
    struct transport tcp = {0};
    struct link near_end;
    const struct channel_wishes wishes = {.usual = 1};
    CHECK_EQUAL(transport_open_network(&tcp, &overlay, &wishes, 0, NULL), RONDO_OK);
    CHECK_EQUAL(tcp.ops->connect(tcp.state, 0, LINK_FOR_COLLECTIVES, SLOT_BYTES, &near_end),
                RONDO_OK);
    atomic_store(&endpoint_socket(near_end.endpoint, INCOMING, 0)->descriptor, ends[0]);

    size_t fed = 0;
    size_t delivered = 0;
    while (tcp.ops->pull(near_end.endpoint) != FLOW_FAILED) {
        const ssize_t sent =
            write(ends[1], stream + fed, min_size(total - fed, 1 << random_below(state, 17)));
        fed += sent > 0 ? (size_t)sent : 0;
        for (const struct link_message *message; (message = link_peek(&near_end));) {
            const char *expected = stream + message->signature.count + sizeof(struct tcp_header);
            CHECK(delivered < LENGTH(lengths));
            CHECK(memcmp(link_payload(&near_end, message), expected, lengths[delivered++]) == 0);
            link_take(&near_end);
        }
    }
    CHECK_EQUAL(delivered, LENGTH(lengths) - 1);
    CHECK_CONTAINS(rondo_last_error(), is_too_long ? "too long" : "which no link has");
    transport_close(&tcp);
    close(ends[0]);
    close(ends[1]);
}

static void messages_survive_any_split_and_lengths_are_bounded(void) {
    log_configure(&(struct log_config){.level = LOG_ERROR, .nccl_level = LOG_OFF});

    static char stream[16 * SLOT_BYTES];
    uint64_t state = 4;
    fill_randomly(stream, sizeof stream, &state);
    for (int round = 0; round < fuzz_rounds(200); round++) {
        feed_endpoint(&state, stream);
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(siphash_matches_its_test_vectors),
        CASE(a_proof_covers_every_bit_before_it),
        CASE(interface_filters_are_nccls),
        CASE(lists_hold_only_whole_addresses),
        CASE(frames_come_through_and_mutants_do_no_harm),
        CASE(messages_survive_any_split_and_lengths_are_bounded),
    };
    return RUN_CASES(cases, argc, argv);
}
