/* NCCL's proxy profile, and the example profiler plugin that replaced it in NCCL 2.23. */
#include "rondo/analyze/formats/format.h"
#include "util/util.h"

enum {
    RECORD_LIMIT = 200000
};

/* The beginning or the end of a span. */
struct edge {
    uint64_t key; /* a hash of the category and the id */
    const char *name;
    int64_t time;
    uint32_t traits; /* an index plus one, where a collective begins */
    bool is_end;
};

struct proxy {
    ARRAY(struct edge) edges;
    ARRAY(struct traits) traits;
    int64_t rank_plus_one;
    int64_t last_id;
};

static struct traits traits_of(const struct event *event) {
    const struct record *record = event->record;
    struct traits traits = traits_of_name(event->name);
    traits.bytes = bytes_of(record_count(record, PLUGIN_COUNT), record_text(record, PLUGIN_TYPE));
    traits.is_per_rank =
        traits.kind < KIND_COUNT && (kind_table[traits.kind].input == EXTENT_COUNT_PER_RANK ||
                                     kind_table[traits.kind].output == EXTENT_COUNT_PER_RANK);
    traits.group = hash_text(record_text(record, PLUGIN_COMM));
    traits.sequence = record_count(record, PLUGIN_SEQUENCE);
    traits.peer = as_rank(record_count(record, PLUGIN_PEER));
    return traits;
}

static bool take(void *state, struct reading *reading, const struct event *event) {
    struct proxy *proxy = state;
    if (event->ph != 'b' && event->ph != 'e') {
        return false;
    }
    const bool is_call = is_cat(event, "COLL") || is_cat(event, "P2P");
    if (!is_call && !is_cat(event, "NET") && !is_cat(event, "PROXY") && !is_cat(event, "GPU")) {
        return false;
    }
    const char *id = record_text(event->record, FIELD_ID);
    struct edge edge = {.key = hash_bytes(hash_text(event->cat), id, strlen(id)),
                        .name = reading_keep(reading, event->name),
                        .time = event->time.start,
                        .is_end = event->ph == 'e'};
    if (is_call && !edge.is_end) {
        ARRAY_ADD(&proxy->traits, traits_of(event));
        edge.traits = (uint32_t)proxy->traits.count;
    }
    if (is_call && record_has(event->record, PLUGIN_RANK)) {
        proxy->rank_plus_one = as_rank(record_count(event->record, PLUGIN_RANK)) + 1;
    }
    proxy->last_id = max_time(proxy->last_id, record_count(event->record, FIELD_ID));
    ARRAY_ADD(&proxy->edges, edge);
    return true;
}

static int by_span(const void *left, const void *right) {
    const struct edge *a = left;
    const struct edge *b = right;
    ORDER_BY(a->key, b->key);
    ORDER_BY((uintptr_t)a->name, (uintptr_t)b->name);
    ORDER_BY(a->time, b->time);
    ORDER_BY(a->is_end, b->is_end);
    return 0;
}

static void finish(void *state, struct reading *reading) {
    struct proxy *proxy = state;
    struct rank *rank =
        reading_add_rank(reading, proxy->rank_plus_one - 1, &(struct markers){0}, false);
    struct spans phases = {0};
    size_t ends = 0;
    size_t pairs = 0;
    ARRAY_SORT(&proxy->edges, by_span);
    FOR_EACH(begin, &proxy->edges) {
        if (begin->is_end) {
            ends++;
            continue;
        }
        /* An end that never came is written as 0, and so sorts before its beginning. */
        const struct edge *end = begin + 1;
        if (end == proxy->edges.items + proxy->edges.count || !end->is_end ||
            end->key != begin->key || end->name != begin->name) {
            continue;
        }
        pairs++;
        const struct span span = {
            .time = {begin->time, end->time}, .name = begin->name, .role = ROLE_HOST_COMMUNICATION};
        rank->steps.items[0].extent = hull(rank->steps.items[0].extent, span.time);
        if (begin->traits) {
            rank_add_span(rank, span, begin->time, &proxy->traits.items[begin->traits - 1]);
        } else if (is_network_transfer(span.name) ||
                   matches_pattern(reading->patterns, span.name)) {
            rank_add_span(rank, span, begin->time, NULL);
        } else {
            ARRAY_ADD(&phases, span);
        }
    }
    rank_leave_out_queueing(rank);
    rank_add_phases(rank, &phases);
    ARRAY_FREE(&phases);
    const size_t halves = max_size(ends, proxy->edges.count - ends) - pairs;
    warn_of(reading, "spans dropped for lack of an end or a start", (int64_t)halves);
    if (proxy->last_id == RECORD_LIMIT - 1) {
        add_message(&reading->trace->warnings,
                    "it is at NCCL's limit of %d records: later ones were lost", RECORD_LIMIT);
    }
}

static void release(void *state) {
    struct proxy *proxy = state;
    ARRAY_FREE(&proxy->edges);
    ARRAY_FREE(&proxy->traits);
}

const struct format proxy_format = {.name = "nccl-proxy",
                                    .clock = CLOCK_OF_FILE,
                                    .gives_places = true,
                                    .state_bytes = sizeof(struct proxy),
                                    .take = take,
                                    .finish = finish,
                                    .release = release};
