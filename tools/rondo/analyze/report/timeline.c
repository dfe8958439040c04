/*
 * The page's timeline, as {"ranks": [[lane, ...], ...], "names": [...]}. A rank's lanes are its
 * steps, computation, communication and waits. Each is a flat list of start, length and name.
 */
#include "rondo/analyze/kinds.h"
#include "rondo/analyze/report/report.h"
#include "util/text.h"
#include "util/util.h"

#include <inttypes.h>

enum {
    MOST_BARS = 400000, /* of all ranks: about 8 MB */
    LEAST_BARS_OF_A_LANE = 200,
    LANE_COUNT = 4,
    SEVERAL = -1 /* in place of a name, for bars that were joined */
};

struct bar {
    struct interval time;
    int64_t name;
};

struct lane {
    struct bar *items;
    size_t count;
    size_t capacity;
};

static int outermost_first(const void *left, const void *right) {
    const struct bar *a = left;
    const struct bar *b = right;
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(b->time.end, a->time.end);
    return 0;
}

/* Drops the bars that others cover, and joins those that lie within `grain` of each other. */
static void thin_out(struct lane *lane, int64_t grain) {
    size_t kept = 0;
    FOR_EACH(bar, lane) {
        struct bar *last = kept > 0 ? &lane->items[kept - 1] : NULL;
        if (last && bar->time.end <= last->time.end) {
            continue;
        }
        if (last && length_of(hull(last->time, bar->time)) < grain) {
            *last = (struct bar){hull(last->time, bar->time), SEVERAL};
        } else {
            lane->items[kept++] = *bar;
        }
    }
    lane->count = kept;
}

/* Empties the lane. */
static void write_lane(FILE *file, struct lane *lane, const struct trace *trace, size_t most) {
    LIST_SORT(lane, outermost_first);
    thin_out(lane, 0);
    for (int64_t grain = 1000; lane->count > most; grain = add_times(grain, grain)) {
        thin_out(lane, grain);
    }
    const int64_t shift = add_times(trace->span_shift, trace->offset);
    fputc('[', file);
    FOR_EACH(bar, lane) {
        fprintf(file, "%s%" PRId64 ",%" PRId64 ",%" PRId64, bar == lane->items ? "" : ",",
                add_times(bar->time.start, shift), length_of(bar->time), bar->name);
    }
    fputc(']', file);
    lane->count = 0;
}

static void write_rank(FILE *file, const struct rank *rank, struct names *names, size_t most) {
    struct lane lanes[LANE_COUNT] = {0};
    FOR_EACH(step, &rank->steps) {
        if (length_of(step->extent) > 0) {
            LIST_ADD(&lanes[0], (struct bar){step->extent, names_add(names, step->label)});
        }
    }
    FOR_EACH(span, &rank->spans) {
        struct lane *lane = &lanes[span->role == ROLE_COMPUTATION ? 1 : 2];
        LIST_ADD(lane, (struct bar){span->time, names_add(names, span->name)});
    }
    FOR_EACH(collective, &rank->collectives) {
        if (collective->wait > 0) {
            const int64_t start = collective->time.start;
            LIST_ADD(&lanes[3], (struct bar){{start, start + collective->wait},
                                             names_add(names, kind_name(collective->traits.kind))});
        }
    }
    for (int i = 0; i < LANE_COUNT; i++) {
        fputc(i == 0 ? '[' : ',', file);
        write_lane(file, &lanes[i], rank->trace, most);
        LIST_FREE(&lanes[i]);
    }
    fputc(']', file);
}

void write_timeline(FILE *file, struct analysis *analysis) {
    const size_t most =
        max_size(MOST_BARS / LANE_COUNT / analysis->ranks.count, LEAST_BARS_OF_A_LANE);
    struct names names = {0};
    fputs("{\"ranks\": [", file);
    FOR_EACH(rank, &analysis->ranks) {
        fputs(rank == analysis->ranks.items ? "\n" : ",\n", file);
        write_rank(file, rank, &names, most);
    }
    fputs("],\n\"names\": [", file);
    FOR_EACH(name, &names.texts) {
        fputs(name == names.texts.items ? "\n" : ",\n", file);
        print_json_string(file, *name);
    }
    fputs("]}\n", file);
    names_free(&names);
}
