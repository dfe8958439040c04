#include "rondo/analyze/formats/format.h"
#include "rondo/analyze/hangs/hangs.h"
#include "rondo/analyze/report/report.h"
#include "rondo/analyze/words.h"

#include <inttypes.h>

enum {
    REPORT_VERSION = 1,
    EXACT_DIGITS = 17,
    ENOUGH_DIGITS = 6
};

static void open_item(FILE *file, bool is_first, const char *indent) {
    fprintf(file, "%s\n%s", is_first ? "" : ",", indent);
}

static void put_integer(FILE *file, const char *key, int64_t value) {
    fprintf(file, ", \"%s\": %" PRId64, key, value);
}

static void put_number_or_null(FILE *file, const char *key, int digits, double value,
                               bool is_known) {
    if (is_known) {
        fprintf(file, ", \"%s\": %.*g", key, digits, value);
    } else {
        fprintf(file, ", \"%s\": null", key);
    }
}

static void put_integer_or_null(FILE *file, const char *key, int64_t value) {
    if (value == UNKNOWN) {
        fprintf(file, ", \"%s\": null", key);
    } else {
        put_integer(file, key, value);
    }
}

static void write_text_or_null(FILE *file, const char *text) {
    if (text) {
        print_json_string(file, text);
    } else {
        fputs("null", file);
    }
}

static void put_text(FILE *file, const char *key, const char *text) {
    fprintf(file, ", \"%s\": ", key);
    write_text_or_null(file, text);
}

static void write_lost_times(FILE *file, const struct rank *rank) {
    const struct iteration *iteration = rank->iterations.items;
    size_t left = rank->iterations.count;
    fputs(",\n   \"lost_ns\": [", file);
    for (int step = 0; step < (int)rank->steps.count; step++) {
        int64_t lost = 0;
        for (; left > 0 && iteration->step == step; iteration++, left--) {
            lost = add_times(lost, add_times(iteration->loss, iteration->late_start));
        }
        fprintf(file, "%s%" PRId64, step == 0 ? "" : ", ", lost);
    }
    fputc(']', file);
}

static void write_figures(FILE *file, const char *label, const struct figures *figures) {
    fputs("{\"step\": ", file);
    print_json_string(file, label);
#define PUT_FIGURE(member, key) put_integer(file, key, figures->member);
    FOR_EACH_FIGURE(PUT_FIGURE)
    fputc('}', file);
}

static void write_rank(FILE *file, const struct analysis *analysis, const struct rank *rank) {
    fprintf(file, "{\"rank\": %d, \"source\": ", rank->number);
    print_json_string(file, rank->trace->path);
    put_text(file, "host", rank->host);
    fprintf(file, ", \"is_early\": %s", rank->is_early ? "true" : "false");
    fprintf(file, ", \"format\": \"%s\",\n   \"steps\": [", rank->trace->format->name);
    FOR_EACH(step, &rank->steps) {
        open_item(file, step == rank->steps.items, "    ");
        write_figures(file, step->label, &step->figures);
    }
    fputs("],\n   \"all\": ", file);
    write_figures(file, "all", &rank->all);
    write_lost_times(file, rank);
    fputs(",\n   \"phases\": [", file);
    FOR_EACH(phase, &rank->phases) {
        open_item(file, phase == rank->phases.items, "    {\"name\": ");
        print_json_string(file, phase->name);
        put_integer(file, "spans", phase->count);
        put_integer(file, "busy_ns", phase->busy);
        put_integer(file, "total_ns", phase->total);
        fputc('}', file);
    }
    fprintf(file, "],\n   \"matched_calls\": %" PRId64, rank->matched_calls);
    put_integer(file, "last_arrivals", rank->last_arrivals);
    put_integer(file, "transfer_ns", rank->transferring);
    put_integer(file, "wait_ns", rank->waiting);
    put_integer(file, "delay_ns", rank->delay);
    fputs(",\n   \"waits_for\": [", file);
    FOR_EACH(wait, &rank->waits) {
        open_item(file, wait == rank->waits.items, "    ");
        fprintf(file, "{\"rank\": %d, \"wait_ns\": %" PRId64 "}",
                analysis->ranks.items[wait->culprit].number, wait->time);
    }
    fputs("]}", file);
}

static void write_bandwidth(FILE *file, const struct bandwidth *row) {
    fprintf(file, "{\"kind\": \"%s\"", kind_name(row->kind));
    put_number_or_null(file, "bytes", EXACT_DIGITS, (double)row->bytes, row->bytes != UNKNOWN);
    put_number_or_null(file, "group_size", EXACT_DIGITS, row->group_size,
                       row->group_size != UNKNOWN);
    put_integer(file, "calls", row->calls);
    put_integer(file, "time_ns", row->time);
    put_integer(file, "transfer_ns", row->transfer_time);
    put_integer(file, "exposed_ns", row->exposed);
    put_number_or_null(file, "algbw_gb_per_s", ENOUGH_DIGITS, row->algorithm, row->algorithm > 0);
    put_number_or_null(file, "busbw_gb_per_s", ENOUGH_DIGITS, row->bus, row->bus > 0);
    fputc('}', file);
}

static void put_exposure(FILE *file, const struct exposure *exposure) {
    put_integer(file, "calls", exposure->calls);
    put_integer(file, "time_ns", exposure->time);
    put_integer(file, "wait_ns", exposure->waiting);
    put_integer(file, "exposed_ns", exposure->exposed);
}

static void write_numbers(FILE *file, const struct rank_numbers *numbers) {
    fputc('[', file);
    FOR_EACH(number, numbers) {
        fprintf(file, "%s%d", number == numbers->items ? "" : ", ", *number);
    }
    fputc(']', file);
}

static void write_heavy_stage(FILE *file, const struct heavy_stage *stage) {
    fputs("{\"ranks\": ", file);
    write_numbers(file, &stage->ranks);
    put_integer(file, "lost_per_step_ns", stage->loss);
    fputc('}', file);
}

static void write_group(FILE *file, const struct group_figures *group) {
    fputs("{\"name\": ", file);
    write_text_or_null(file, group->name);
    put_integer_or_null(file, "size", group->size);
    put_exposure(file, &group->all);
    fputs(", \"ranks\": ", file);
    write_numbers(file, &group->ranks);
    fputs(", \"kinds\": [", file);
    FOR_EACH(exposure, &group->kinds) {
        open_item(file, exposure == group->kinds.items, "    ");
        fprintf(file, "{\"kind\": \"%s\"", kind_name(exposure->kind));
        put_exposure(file, exposure);
        fputc('}', file);
    }
    fputs("]}", file);
}

static void put_reasons(FILE *file, const struct reasons *reasons) {
    fputs(", \"reasons\": [", file);
    FOR_EACH(reason, reasons) {
        open_item(file, reason == reasons->items, "    {\"name\": ");
        print_json_string(file, reason->activity.name);
        put_text(file, "kind", activity_kind_name(reason->activity.kind));
        put_integer(file, "time_ns", reason->activity.time);
        put_integer(file, "usual_ns", reason->usual_time);
        fputc('}', file);
    }
    fputc(']', file);
}

static void write_straggler(FILE *file, const struct straggler *straggler) {
    const struct rank *rank = straggler->rank;
    fprintf(file, "{\"rank\": %d", rank->number);
    put_integer(file, "delay_ns", rank->delay);
    put_integer(file, "caused_wait_ns", rank->caused_waiting);
    put_integer(file, "lost_per_step_ns", straggler->loss);
    fputs(", \"late_steps\": [", file);
    struct rank_numbers steps = late_steps(rank);
    FOR_EACH(step, &steps) {
        fputs(step == steps.items ? "" : ", ", file);
        print_json_string(file, rank->steps.items[*step].label);
    }
    ARRAY_FREE(&steps);
    fputc(']', file);
    put_reasons(file, &straggler->reasons);
    fputc('}', file);
}

static void write_late_arrival(FILE *file, const struct late_arrival *late) {
    fprintf(file, "{\"rank\": %d, \"at_start\": %s", late->rank->number,
            late->is_at_start ? "true" : "false");
    put_text(file, "step", late->rank->steps.items[late->iteration->step].label);
    put_integer(file, "delay_ns", late->delay);
    put_reasons(file, &late->reasons);
    fputc('}', file);
}

static void write_slow_link(FILE *file, const struct slow_link *link) {
    fprintf(file, "{\"from\": %d, \"to\": %d", link->from->number, link->to->number);
    put_number_or_null(file, "gb_per_s", ENOUGH_DIGITS, link->rate, true);
    put_number_or_null(file, "others_gb_per_s", ENOUGH_DIGITS, link->usual_rate, true);
    put_integer(file, "delay_ns", link->delay);
    fputc('}', file);
}

static void write_host(FILE *file, const char *const *host) {
    print_json_string(file, *host);
}

static void write_what_if(FILE *file, const struct analysis *analysis) {
    const int64_t *times = analysis->step_times;
    fputs(",\n \"what_if\": {\"startup_step\": ", file);
    write_text_or_null(file, analysis->startup_step);
    put_integer_or_null(file, "step_ns", times[AS_RECORDED]);
    put_integer_or_null(file, "without_stragglers_ns", times[WITHOUT_STRAGGLERS]);
    put_integer_or_null(file, "even_ranks_ns", times[WITH_EVEN_RANKS]);
    put_integer_or_null(file, "without_slow_links_ns", times[WITHOUT_SLOW_LINKS]);
    put_integer_or_null(file, "free_communication_ns", times[FREE_COMMUNICATION]);
    fputc('}', file);
}

#define PUT_LIST(file, key, list, write_item)                                                      \
    do {                                                                                           \
        fputs(",\n \"" key "\": [", file);                                                         \
        FOR_EACH(item, list) {                                                                     \
            open_item(file, item == (list)->items, "  ");                                          \
            write_item(file, item);                                                                \
        }                                                                                          \
        fputc(']', file);                                                                          \
    } while (0)

static void write_messages(FILE *file, const char *key, const struct messages *messages) {
    fprintf(file, ",\n \"%s\": [", key);
    FOR_EACH(text, messages) {
        open_item(file, text == messages->items, "  ");
        print_json_string(file, *text);
    }
    fputc(']', file);
}

void write_json(FILE *file, struct analysis *analysis) {
    fprintf(file, "{\"version\": %d,\n \"ranks\": [", REPORT_VERSION);
    FOR_EACH(rank, &analysis->ranks) {
        open_item(file, rank == analysis->ranks.items, "  ");
        write_rank(file, analysis, rank);
    }
    fputc(']', file);
    put_integer_or_null(file, "job_size", analysis->job_size);
    PUT_LIST(file, "collectives", &analysis->bandwidths, write_bandwidth);
    PUT_LIST(file, "groups", &analysis->groups, write_group);
    PUT_LIST(file, "stragglers", &analysis->stragglers, write_straggler);
    PUT_LIST(file, "slow_hosts", &analysis->slow_hosts, write_host);
    PUT_LIST(file, "heavy_stages", &analysis->heavy_stages, write_heavy_stage);
    PUT_LIST(file, "late_arrivals", &analysis->late_arrivals, write_late_arrival);
    PUT_LIST(file, "slow_links", &analysis->slow_links, write_slow_link);
    write_what_if(file, analysis);
    fputs(",\n \"hangs\": ", file);
    write_hangs(file, &analysis->hangs);
    write_messages(file, "findings", &analysis->findings);
    write_messages(file, "warnings", &analysis->warnings);
    fputs("}\n", file);
}

static void write_change(FILE *file, const struct change *change) {
    fputs("{\"name\": ", file);
    print_json_string(file, change->name);
    put_text(file, "kind", change_kind_name(change));
    put_integer(file, "before_ns", change->before);
    put_integer(file, "after_ns", change->after);
    put_integer_or_null(file, "margin_ns", change->margin);
    fprintf(file, ", \"is_significant\": %s}",
            change->margin == UNKNOWN ? "null"
            : is_significant(change)  ? "true"
                                      : "false");
}

void write_comparison_json(FILE *file, const struct comparison *comparison) {
    fprintf(file, "{\"version\": %d", REPORT_VERSION);
    PUT_LIST(file, "changes", &comparison->changes, write_change);
    write_messages(file, "findings", &comparison->findings);
    fputs(",\n \"before\": ", file);
    write_json(file, comparison->before);
    fputs(", \"after\": ", file);
    write_json(file, comparison->after);
    fputs("}\n", file);
}
