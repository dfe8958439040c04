/* The tables and the JSON of `rondo status`. */
#include "rondo/status/status.h"
#include "util/text.h"

#include <stdint.h>
#include <stdio.h>

enum {
    JSON_VERSION = 1,
    WAITS_FOR_WIDTH = 10
};

#define SECOND_COLUMN(constant, name) name,
static const char *const verdict_names[] = {FOR_EACH_VERDICT(SECOND_COLUMN)};

/* A rank as both forms show it. A text is empty if it is not known. */
struct row {
    const struct peer *entry;
    const struct rank_view *seen;
    bool has_joined;
    const char *state;
    struct text device;
    struct text call;
};

static double seconds_waited(const struct wait_record *record) {
    return (double)(clock_now() - record->since) / SECOND;
}

static const char *state_of(const struct comm_view *view, int rank) {
    static const char *const names[] = {
        [PRESENCE_AWAITED] = "missing", [PRESENCE_HERE] = "alive",
        [PRESENCE_FAILED] = "failed",   [PRESENCE_REVOKED] = "revoked",
        [PRESENCE_ABORTED] = "aborted", [PRESENCE_LEFT] = "left",
        [PRESENCE_DEAD] = "dead",       [PRESENCE_UNREACHABLE] = "unreachable"};
    const struct peer *entry = &view->peers.entries[rank];
    if (view->conditions[rank] == RANK_SILENT) {
        return "not_responding";
    }
    if (view->ranks[rank].wait.since) {
        return "waiting";
    }
    return atomic_load(&entry->calls.in_call) ? "running"
                                              : names[atomic_load(&entry->liveness.presence)];
}

/* The two histories do not tell which of their latest calls came last. */
static void add_latest_calls(const struct rank_view *seen, struct text *text) {
    const bool has_both = seen->latest_collective[0] && seen->latest_transfer[0];
    text_add(text, "%s%s%s", seen->latest_collective, has_both ? " or " : "",
             seen->latest_transfer);
}

static void make_row(const struct comm_view *view, int rank, struct row *row) {
    const struct peer *entry = &view->peers.entries[rank];
    const struct rank_view *seen = &view->ranks[rank];
    *row = (struct row){.entry = entry,
                        .seen = seen,
                        .has_joined = atomic_load(&entry->liveness.presence) != PRESENCE_AWAITED,
                        .state = state_of(view, rank)};
    if (row->has_joined && entry->identity.device < 0) {
        text_add(&row->device, "host");
    } else if (row->has_joined) {
        text_add(&row->device, "cuda:%d", entry->identity.device);
    }
    if (seen->wait.since) {
        text_add(&row->call, "%s", seen->wait.call);
    } else if (atomic_load(&entry->calls.in_call)) {
        add_latest_calls(seen, &row->call);
    }
}

/* Gives the number of characters printed. */
static int print_blockers(const struct comm_view *view, const struct wait_record *record,
                          const char *separator) {
    int printed = 0;
    for (int peer = 0; peer < view->peers.rank_count; peer++) {
        if (peer == record->blocker || rank_set_has(&record->blockers, peer)) {
            printed += printf("%s%d", printed ? separator : "", peer);
        }
    }
    return printed;
}

static void print_wait_cells(const struct comm_view *view, const struct wait_record *record) {
    printf("%7.3f s  ", seconds_waited(record));
    const int printed = print_blockers(view, record, ",");
    printf("%*s  ", printed < WAITS_FOR_WIDTH ? WAITS_FOR_WIDTH - printed : 0, "");
}

static void print_table_row(const struct comm_view *view, int rank) {
    struct row row;
    make_row(view, rank, &row);
    printf("%6d  ", rank);
    if (view->peers.subgroup) {
        printf("%6d  ", view->peers.subgroup->job_ranks[rank]);
    }
    if (!row.has_joined) {
        printf("%8s  %-7s  %s\n", "-", "-", row.state);
        return;
    }
    printf("%8d  %-7s  %-14s  ", row.entry->identity.pid, row.device.string, row.state);
    if (row.seen->wait.since) {
        print_wait_cells(view, &row.seen->wait);
    } else {
        printf("%9s  %-*s  ", "-", WAITS_FOR_WIDTH, "-");
    }
    if (row.call.length == 0 && (row.seen->latest_collective[0] || row.seen->latest_transfer[0])) {
        text_add(&row.call, "latest: ");
        add_latest_calls(row.seen, &row.call);
    }
    print_for_terminal(stdout, row.call.length ? row.call.string : "-");
    putchar('\n');
}

static void print_table(const struct comm_view *view) {
    print_for_terminal(stdout, view->title);
    fputs(": ", stdout);
    print_for_terminal(stdout, view->verdict.text.string);
    putchar('\n');
    if (view->peers.rank_count > 0) {
        printf("%6s  %s", "rank", view->peers.subgroup ? "in job  " : "");
        printf("%8s  %-7s  %-14s  %9s  %-*s  %s\n", "pid", "device", "state", "waited",
               WAITS_FOR_WIDTH, "for ranks", "call");
    }
    for (int rank = 0; rank < view->peers.rank_count; rank++) {
        print_table_row(view, rank);
        const struct wait_record *key = &view->ranks[rank].stalled_key;
        if (key->since) {
            printf("%*s  %8s  %-7s  %-14s  ", view->peers.subgroup ? 14 : 6, "", "", "", "");
            print_wait_cells(view, key);
            print_for_terminal(stdout, key->call);
            putchar('\n');
        }
    }
}

int views_print_tables(const struct comm_views *views) {
    int printed = 0;
    FOR_EACH_VIEW(view, views) {
        if (view->is_shown) {
            fputs(printed++ ? "\n" : "", stdout);
            print_table(view);
        }
    }
    return printed;
}

/* These add a field that is not its object's first. What is not known is null. */
static void print_text_field(const char *name, const char *text) {
    printf(", \"%s\": ", name);
    if (*text) {
        print_json_string(stdout, text);
    } else {
        fputs("null", stdout);
    }
}

static void print_number_field(const char *name, bool is_known, double number, int decimals) {
    if (is_known) {
        printf(", \"%s\": %.*f", name, decimals, number);
    } else {
        print_text_field(name, "");
    }
}

static void print_json_stalled_key(const struct comm_view *view, const struct rank_view *seen) {
    if (!seen->stalled_key.since) {
        print_text_field("stalled_key", "");
        return;
    }
    printf(", \"stalled_key\": {\"waited_seconds\": %.3f", seconds_waited(&seen->stalled_key));
    print_text_field("call", seen->stalled_key.call);
    fputs(", \"waits_for\": [", stdout);
    print_blockers(view, &seen->stalled_key, ", ");
    fputs("]}", stdout);
}

static void print_json_rank(const struct comm_view *view, int rank) {
    struct row row;
    make_row(view, rank, &row);
    printf("%s\n    {\"rank\": %d", rank ? "," : "", rank);
    const struct subgroup *subgroup = view->peers.subgroup;
    print_number_field("job_rank", true, subgroup ? subgroup->job_ranks[rank] : rank, 0);
    print_number_field("pid", row.has_joined, row.entry->identity.pid, 0);
    print_text_field("host", row.entry->identity.host);
    print_text_field("device", row.device.string);
    print_text_field("state", row.state);
    print_text_field("call", row.call.string);
    print_number_field("waited_seconds", row.seen->wait.since, seconds_waited(&row.seen->wait), 3);
    fputs(", \"waits_for\": [", stdout);
    if (row.seen->wait.since) {
        print_blockers(view, &row.seen->wait, ", ");
    }
    putchar(']');
    print_text_field("latest_collective", row.seen->latest_collective);
    print_text_field("latest_transfer", row.seen->latest_transfer);
    print_json_stalled_key(view, row.seen);
    print_text_field("error", row.entry->errors.failure.text);
    putchar('}');
}

void views_print_json(const struct comm_views *views) {
    printf("{\"version\": %d, \"communicators\": [", JSON_VERSION);
    const char *separator = "";
    FOR_EACH_VIEW(view, views) {
        if (!view->is_shown) {
            continue;
        }
        printf("%s\n  {\"id\": %ju", separator, (uintmax_t)view->inode);
        print_text_field("name", view->name);
        print_text_field("verdict", verdict_names[view->verdict.kind]);
        print_number_field("suspect", view->verdict.rank != NO_RANK, view->verdict.rank, 0);
        print_text_field("summary", view->verdict.text.string);
        fputs(", \"ranks\": [", stdout);
        for (int rank = 0; rank < view->peers.rank_count; rank++) {
            print_json_rank(view, rank);
        }
        fputs("]}", stdout);
        separator = ",";
    }
    puts("]}");
}
