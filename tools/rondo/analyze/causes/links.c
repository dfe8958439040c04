/*
 * Finds the links that carry messages much more slowly than others do. A message counts only from
 * when both ends were ready, the link was free and the receiver was looking for it, so neither a
 * straggler nor another slow link makes a link look slow.
 */
#include "rondo/analyze/causes/causes.h"

enum {
    MOST_PACKETS = 2048, /* of a rank */
    RUN_LENGTH = 4,      /* messages are sampled in runs, to show which were queued behind others */
    MOST_SAMPLE_BITS = 32,
    LEAST_MESSAGES = 3, /* of a size on a link */
    MOST_EARLIER_ARRIVALS = 8,
    REFERENCE_DIVISOR =
        8, /* one link in so many is faster than the one that all are held against */
    SUSPECT_MULTIPLE = 3,
    SLOW_MULTIPLE = 5
};

/* The hosts' clocks agree no better than this. */
#define CLOCK_ERROR (50 * INT64_C(1000))

/* ---- Sampling, so that both ends keep the same messages ---- */

void packets_add(struct packets *packets, struct packet packet, int64_t number_on_link) {
    const uint64_t golden_ratio = UINT64_C(0x9e3779b97f4a7c15);
    const uint64_t run = (uint64_t)number_on_link / RUN_LENGTH;
    packet.sample_bits = (uint8_t)__builtin_clzll((run * golden_ratio + packet.comm) | 1);
    if (packet.sample_bits >= packets->bits && packets->sample.count < MOST_PACKETS) {
        ARRAY_ADD(&packets->sample, packet);
    }
    while (packets->sample.count == MOST_PACKETS && packets->bits < MOST_SAMPLE_BITS) {
        packets->bits++;
        size_t kept = 0;
        FOR_EACH(each, &packets->sample) {
            if (each->sample_bits >= packets->bits) {
                packets->sample.items[kept++] = *each;
            }
        }
        packets->sample.count = kept;
    }
}

/* ---- From the two ends to messages ---- */

struct end {
    const struct rank *rank;
    const struct packet *packet;
    int sender; /* these two are ranks of the communicator */
    int receiver;
};

/* It comes first in the structs below, which can so be sorted by it. */
struct link {
    const struct rank *from;
    const struct rank *to;
};

struct message {
    struct link link;
    struct interval time; /* from when it was sent; these two are on the receiver's clock */
    int64_t posted;
    int size_class;
    double count; /* how many it stands for */
    double bytes;
    int64_t least; /* bounds of the time that the link took for it */
    int64_t most;
};

NAMED_ARRAY(messages_sent, struct message);

static int by_message(const void *left, const void *right) {
    const struct end *a = left;
    const struct end *b = right;
    ORDER_BY(a->packet->id, b->packet->id);
    ORDER_BY(a->sender, b->sender);
    ORDER_BY(a->receiver, b->receiver);
    ORDER_BY(b->packet->is_send, a->packet->is_send);
    return 0;
}

static struct message message_of(const struct end *send, const struct end *receive) {
    const int64_t sent = add_times(on_common_clock(send->rank, send->packet->time.start),
                                   -on_common_clock(receive->rank, 0));
    const int64_t bits = max_time(send->rank->packets.bits, receive->rank->packets.bits);
    return (struct message){.link = {send->rank, receive->rank},
                            .time = {sent, receive->packet->time.end},
                            .posted = receive->packet->time.start,
                            .size_class = __builtin_clzll((uint64_t)send->packet->bytes),
                            .count = (double)(UINT64_C(1) << bits),
                            .bytes = (double)send->packet->bytes};
}

static struct messages_sent find_messages(const struct analysis *analysis) {
    ARRAY(struct end) ends = {0};
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(packet, &rank->packets.sample) {
            const struct group *group = rank_find_group(rank, packet->comm);
            const struct iteration *iteration = rank_find_iteration(rank, packet->time.start);
            if (group && iteration && iteration->part != SETUP) {
                ARRAY_ADD(&ends,
                          (struct end){rank, packet, packet->is_send ? group->place : packet->peer,
                                       packet->is_send ? packet->peer : group->place});
            }
        }
    }
    ARRAY_SORT(&ends, by_message);
    struct messages_sent messages = {0};
    for (size_t i = 1; i < ends.count; i++) {
        const struct end *send = &ends.items[i - 1];
        const struct end *receive = &ends.items[i];
        if (send->packet->is_send && !receive->packet->is_send &&
            send->packet->id == receive->packet->id && send->sender == receive->sender &&
            send->receiver == receive->receiver) {
            ARRAY_ADD(&messages, message_of(send, receive));
        }
    }
    ARRAY_FREE(&ends);
    return messages;
}

/* ---- How long the link took for each message ---- */

static int by_link(const void *left, const void *right) {
    const struct link *a = left;
    const struct link *b = right;
    ORDER_BY(a->from, b->from);
    ORDER_BY(a->to, b->to);
    return 0;
}

static int by_link_and_arrival(const void *left, const void *right) {
    const int link = by_link(left, right);
    ORDER_BY(link, 0);
    ORDER_BY(((const struct message *)left)->time.end, ((const struct message *)right)->time.end);
    return 0;
}

/* It took at most from when it was sent and the link was free, until it was seen. */
static void find_upper_bounds(struct messages_sent *all) {
    ARRAY_SORT(all, by_link_and_arrival);
    FOR_EACH(message, all) {
        if (message > all->items && by_link(message - 1, message) == 0) {
            message->time.start = max_time(message->time.start, message[-1].time.end);
        }
        message->most = length_of(message->time);
    }
}

static int by_receiver_and_arrival(const void *left, const void *right) {
    const struct message *a = left;
    const struct message *b = right;
    ORDER_BY(a->link.to, b->link.to);
    ORDER_BY(a->time.end, b->time.end);
    ORDER_BY(a->link.from, b->link.from);
    return 0;
}

/* When the rank was in a collective that some rank had yet to reach. */
static void find_waits_for_ranks(const struct rank *rank, struct intervals *waits) {
    waits->count = 0;
    FOR_EACH(collective, &rank->collectives) {
        const int64_t start = collective->time.start;
        if (collective->wait > 0 && !is_transfer(collective->traits.kind)) {
            ARRAY_ADD(waits, (struct interval){start, add_times(start, collective->wait)});
        }
    }
    intervals_merge(waits);
}

/* Whether it was seen promptly after one from another rank, which the receiver had long awaited. */
static bool was_held_behind(const struct message *message, const struct message *earlier) {
    const int64_t lag = length_of((struct interval){earlier->time.end, message->time.end});
    return earlier->link.to == message->link.to && earlier->link.from != message->link.from &&
           lag < message->most / PROMPT_DIVISOR &&
           length_of((struct interval){earlier->posted, earlier->time.end}) > message->most / 2;
}

/* It took at least as long as the receiver looked for it in vain. A receiver tries its links in
 * turn. */
static void find_lower_bounds(struct messages_sent *all) {
    ARRAY_SORT(all, by_receiver_and_arrival);
    struct intervals waits = {0};
    for (size_t i = 0; i < all->count; i++) {
        struct message *message = &all->items[i];
        if (i == 0 || message[-1].link.to != message->link.to) {
            find_waits_for_ranks(message->link.to, &waits);
        }
        struct interval looking = {max_time(message->time.start, message->posted),
                                   message->time.end};
        for (size_t back = 1; back <= i && back <= MOST_EARLIER_ARRIVALS; back++) {
            if (was_held_behind(message, &all->items[i - back])) {
                looking.start = max_time(looking.start, all->items[i - back].time.end);
            }
        }
        size_t cursor = 0;
        message->least = length_of(looking) - intervals_within(&waits, looking, &cursor);
    }
    ARRAY_FREE(&waits);
}

/* ---- Comparing the links ---- */

/* The messages of one link that are of about one size. */
struct traffic {
    struct link link;
    int size_class;
    double count;
    double bytes;  /* of all; the times are of one */
    int64_t least; /* the median of the lower bounds */
    int64_t most;  /* the lower quartile of the upper bounds */
    int64_t usual; /* what a good link takes at most */
};

NAMED_ARRAY(traffic_list, struct traffic);

static int by_link_and_size(const void *left, const void *right) {
    const int link = by_link(left, right);
    ORDER_BY(link, 0);
    ORDER_BY(((const struct message *)left)->size_class,
             ((const struct message *)right)->size_class);
    return 0;
}

static struct traffic traffic_of(const struct message *messages, size_t count) {
    struct traffic traffic = {.link = messages->link, .size_class = messages->size_class};
    struct times least = {0};
    struct times most = {0};
    for (size_t i = 0; i < count; i++) {
        traffic.count += messages[i].count;
        traffic.bytes += messages[i].count * messages[i].bytes;
        ARRAY_ADD(&least, messages[i].least);
        ARRAY_ADD(&most, messages[i].most);
    }
    traffic.least = times_median(&least);
    times_sort(&most);
    traffic.most = max_time(most.items[count / 4], CLOCK_ERROR);
    ARRAY_FREE(&least);
    ARRAY_FREE(&most);
    return traffic;
}

static struct traffic_list find_traffic(const struct analysis *analysis) {
    struct messages_sent messages = find_messages(analysis);
    find_upper_bounds(&messages);
    find_lower_bounds(&messages);
    ARRAY_SORT(&messages, by_link_and_size);
    struct traffic_list all = {0};
    for (size_t first = 0, end = 0; first < messages.count; first = end) {
        while (end < messages.count &&
               by_link_and_size(&messages.items[first], &messages.items[end]) == 0) {
            end++;
        }
        if (end - first >= LEAST_MESSAGES) {
            ARRAY_ADD(&all, traffic_of(&messages.items[first], end - first));
        }
    }
    ARRAY_FREE(&messages);
    return all;
}

static int by_size_and_time(const void *left, const void *right) {
    const struct traffic *a = left;
    const struct traffic *b = right;
    ORDER_BY(a->size_class, b->size_class);
    ORDER_BY(a->most, b->most);
    return 0;
}

/* A slow host is an end of two thirds of three hosts' links, so the median link may be slow too. */
static bool set_usual_times(struct traffic_list *all) {
    ARRAY_SORT(all, by_size_and_time);
    bool has_compared = false;
    for (size_t first = 0, end = 0; first < all->count; first = end) {
        while (end < all->count && all->items[end].size_class == all->items[first].size_class) {
            end++;
        }
        has_compared |= end - first > 1;
        for (size_t i = first; i < end; i++) {
            all->items[i].usual = all->items[first + (end - first) / REFERENCE_DIVISOR].most;
        }
    }
    return has_compared;
}

static void judge_link(struct analysis *analysis, const struct traffic *sizes, size_t count) {
    double bytes = 0;
    double time = 0;
    double usual = 0;
    for (size_t i = 0; i < count; i++) {
        bytes += sizes[i].bytes;
        time += sizes[i].count * (double)sizes[i].least;
        usual += sizes[i].count * (double)sizes[i].usual;
    }
    const struct link link = sizes->link;
    const int64_t delay = time_of(time - usual);
    if (time <= SUSPECT_MULTIPLE * usual || delay <= link.to->all.step / STEP_DIVISOR) {
        return;
    }
    const struct slow_link slow = {link.from, link.to, bytes / time, bytes / usual, delay};
    if (time > SLOW_MULTIPLE * usual) {
        ARRAY_ADD(&analysis->slow_links, slow);
    } else if (delay > analysis->suspect_link.delay) {
        analysis->suspect_link = slow;
    }
}

void find_slow_links(struct analysis *analysis) {
    struct traffic_list all = find_traffic(analysis);
    analysis->has_compared_links = set_usual_times(&all);
    ARRAY_SORT(&all, by_link);
    for (size_t first = 0, end = 0; first < all.count; first = end) {
        while (end < all.count && by_link(&all.items[first], &all.items[end]) == 0) {
            end++;
        }
        judge_link(analysis, &all.items[first], end - first);
    }
    ARRAY_FREE(&all);
}
