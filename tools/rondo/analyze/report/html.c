/*
 * One page that needs nothing else. Names reach it only as JSON, and its scripts insert only text.
 * Its timeline is {"ranks": [[track, ...], ...], "names": [...]}. A rank's tracks are its
 * steps, computation, communication and waits. Each is a flat list of start, length and name.
 */
#include "rondo/analyze/report/report.h"
#include "util/text.h"
#include "util/util.h"

#include <inttypes.h>

enum {
    MOST_BARS = 400000, /* of all ranks: about 8 MB */
    LEAST_BARS_OF_A_TRACK = 200,
    TRACK_COUNT = 4,
    SEVERAL = -1 /* in place of a name, for bars that were joined */
};

struct bar {
    struct interval time;
    int64_t name;
};

NAMED_ARRAY(track, struct bar);

static int outermost_first(const void *left, const void *right) {
    const struct bar *a = left;
    const struct bar *b = right;
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(b->time.end, a->time.end);
    return 0;
}

/* Drops the bars that others cover, and joins those that lie within `grain` of each other. */
static void thin_out(struct track *track, int64_t grain) {
    size_t kept = 0;
    FOR_EACH(bar, track) {
        struct bar *last = kept > 0 ? &track->items[kept - 1] : NULL;
        if (last && bar->time.end <= last->time.end) {
            continue;
        }
        if (last && length_of(hull(last->time, bar->time)) < grain) {
            *last = (struct bar){hull(last->time, bar->time), SEVERAL};
        } else {
            track->items[kept++] = *bar;
        }
    }
    track->count = kept;
}

/* Empties the track. */
static void write_track(FILE *file, struct track *track, const struct trace *trace, size_t most) {
    ARRAY_SORT(track, outermost_first);
    thin_out(track, 0);
    for (int64_t grain = 1000; track->count > most; grain = add_times(grain, grain)) {
        thin_out(track, grain);
    }
    const int64_t shift = add_times(trace->span_shift, trace->offset);
    fputc('[', file);
    FOR_EACH(bar, track) {
        fprintf(file, "%s%" PRId64 ",%" PRId64 ",%" PRId64, bar == track->items ? "" : ",",
                add_times(bar->time.start, shift), length_of(bar->time), bar->name);
    }
    fputc(']', file);
    track->count = 0;
}

static void write_rank(FILE *file, const struct rank *rank, struct names *names, size_t most) {
    struct track tracks[TRACK_COUNT] = {0};
    FOR_EACH(step, &rank->steps) {
        if (length_of(step->extent) > 0) {
            ARRAY_ADD(&tracks[0], (struct bar){step->extent, names_add(names, step->label)});
        }
    }
    FOR_EACH(span, &rank->spans) {
        if (is_work(span->role)) {
            struct track *track = &tracks[span->role == ROLE_COMPUTATION ? 1 : 2];
            ARRAY_ADD(track, (struct bar){span->time, names_add(names, span->name)});
        }
    }
    FOR_EACH(collective, &rank->collectives) {
        if (collective->wait > 0 && collective->step != NO_STEP) {
            const int64_t start = collective->time.start;
            ARRAY_ADD(&tracks[3],
                      (struct bar){{start, start + collective->wait},
                                   names_add(names, kind_name(collective->traits.kind))});
        }
    }
    for (int i = 0; i < TRACK_COUNT; i++) {
        fputc(i == 0 ? '[' : ',', file);
        write_track(file, &tracks[i], rank->trace, most);
        ARRAY_FREE(&tracks[i]);
    }
    fputc(']', file);
}

static void write_timeline(FILE *file, struct analysis *analysis) {
    const size_t most =
        max_size(MOST_BARS / TRACK_COUNT / analysis->ranks.count, LEAST_BARS_OF_A_TRACK);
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

#define EMBED(symbol, file)                                                                        \
    extern const char symbol[];                                                                    \
    __asm__(".pushsection .rodata\n" #symbol ":\n"                                                 \
            ".incbin \"" PAGE_FOLDER "/" file "\"\n"                                               \
            ".byte 0\n"                                                                            \
            ".popsection")

EMBED(page_markup, "page.html");
EMBED(page_style, "page.css");
EMBED(page_common, "common.js");
EMBED(page_charts, "charts.js");
EMBED(page_causes, "causes.js");
EMBED(page_timeline, "timeline.js");

void write_html(FILE *file, struct analysis *analysis) {
    fprintf(file, "%s<style>\n%s</style>\n", page_markup, page_style);
    fputs("<script type=\"application/json\" id=\"report-data\">\n", file);
    write_json(file, analysis);
    fputs("</script>\n<script type=\"application/json\" id=\"timeline-data\">\n", file);
    write_timeline(file, analysis);
    fprintf(file, "</script>\n<script>\n\"use strict\";\n%s%s%s%s</script>\n</body>\n</html>\n",
            page_common, page_charts, page_causes, page_timeline);
}
