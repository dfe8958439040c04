#include "transport/tcp/channels.h"

#include "transport/tcp/payloads.h"

#define SMALLEST_STRIPE (16 * KIB)

enum {
    MOST_UNASKED_HELPERS = 8,
    /* That helper threads add to a rank's links of one use, even if all carry large messages. */
    MOST_EXTRA_SOCKETS = 128
};

int transport_count_helpers(int socket_threads, int spare_cores) {
    /* NCCL counts the threads of one direction. */
    return socket_threads >= 0 ? min_int(socket_threads, MOST_HELPERS / DIRECTIONS) * DIRECTIONS
                               : min_int(spare_cores, MOST_UNASKED_HELPERS);
}

struct channel_wishes transport_wish_for_channels(int usual, int socket_threads, int spare_cores,
                                                  int rank_count) {
    struct channel_wishes wishes = {.usual = (uint8_t)min_int(usual, MOST_CHANNELS)};
    const int helpers = transport_count_helpers(socket_threads, spare_cores);
    if (helpers > 0) {
        /* The calling thread copies too, when it has nothing to combine. */
        const int wanted = socket_threads >= 0 ? helpers / DIRECTIONS * wishes.usual : helpers + 1;
        const int allowed = min_int(MOST_EXTRA_SOCKETS / (rank_count - 1), MOST_CHANNELS - 1);
        wishes.for_helpers = (uint8_t)min_int(wanted, allowed);
    }
    return wishes;
}

/*
 * Where threads help, payloads keep off channel 0 if they can, since each would hold up the headers
 * behind it. The two ends then go round in opposite ways, because a socket has one lock for both.
 */
struct stripes stripes_choose(const struct channel_wishes *wishes, int rank, int peer) {
    const int usual = min_int(wishes[rank].usual, wishes[peer].usual);
    const int for_helpers = max_int(wishes[rank].for_helpers, wishes[peer].for_helpers);
    /* A multiple keeps the NICs' loads even. */
    const int count = max_int(for_helpers - for_helpers % usual, usual);
    const bool spares_headers = for_helpers > 0 && count > 1 && count < MOST_CHANNELS;
    struct stripes stripes = {.smallest_payload =
                                  usual > 1 ? SMALLEST_STRIPE : SMALLEST_HELPED_PAYLOAD,
                              .count = (unsigned)count};
    for (int i = 0; i < count; i++) {
        const int beside_headers = rank < peer ? 1 + i : count - i;
        stripes.channels[i] = (uint8_t)(spares_headers ? beside_headers : i);
    }
    return stripes;
}
