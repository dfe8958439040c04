#include "rondo/plan/parts.h"

#include <math.h>

/* Columns: constant, label, whether it is about the network, value for a summary `s`. */
#define FOR_EACH_FIGURE(X)                                                                         \
    X(FIGURE_STEPS, "steps", false, s->steps)                                                      \
    X(FIGURE_ROUNDS, "rounds", false, s->rounds)                                                   \
    X(FIGURE_LINKS, "local links", false, s->local.links)                                          \
    X(FIGURE_SENT, "local bytes sent", false, s->local.sent_bytes)                                 \
    X(FIGURE_CONNECTIONS, "network connections", true, s->network.links)                           \
    X(FIGURE_MESSAGES, "network messages a tile", true, s->network.sent_messages)                  \
    X(FIGURE_NETWORK_SENT, "network bytes sent", true, s->network.sent_bytes)                      \
    X(FIGURE_NETWORK_RECEIVED, "network bytes received", true, s->network.received_bytes)

enum figure {
    FOR_EACH_FIGURE(FIRST_COLUMN) FIGURE_COUNT
};

static double value_of(enum figure figure, const struct plan_summary *s) {
#define FIGURE_VALUE(constant, label, is_network, value) [constant] = (value),
    const double values[FIGURE_COUNT] = {FOR_EACH_FIGURE(FIGURE_VALUE)};
    return values[figure];
}

struct spread {
    double least;
    double most;
    double total;
};

static const struct spread no_values = {.least = INFINITY};

static void add_value(struct spread *spread, double value) {
    spread->least = fmin(value, spread->least);
    spread->most = fmax(value, spread->most);
    spread->total += value;
}

static void print_heading(const char *label) {
    printf("\n%-26s %14s %14s %16s\n", label, "least", "most", "total");
}

static void print_spread(const char *label, struct spread spread) {
    printf("  %-24s %14.0f %14.0f %16.0f\n", label, spread.least, spread.most, spread.total);
}

static struct spread spread_over_hosts(enum figure figure, const struct plan_summary *summaries,
                                       const struct placement *placement) {
    struct spread spread = no_values;
    for (int host = 0; host < placement->host_count; host++) {
        double sum = 0;
        for (int i = placement->host_starts[host]; i < placement->host_starts[host + 1]; i++) {
            sum += value_of(figure, &summaries[placement->members[i]]);
        }
        add_value(&spread, sum);
    }
    return spread;
}

void print_totals(const struct plan_summary *summaries, const struct placement *placement) {
#define FIGURE_ROW(constant, label, is_network, value) [constant] = {label, is_network},
    static const struct {
        const char *label;
        bool is_network;
    } figures[FIGURE_COUNT] = {FOR_EACH_FIGURE(FIGURE_ROW)};

    const bool spans_hosts = placement_spans_hosts(placement);
    print_heading("per rank");
    for (int figure = 0; figure < FIGURE_COUNT; figure++) {
        struct spread spread = no_values;
        for (int rank = 0; rank < placement->rank_count; rank++) {
            add_value(&spread, value_of(figure, &summaries[rank]));
        }
        if (spans_hosts || !figures[figure].is_network) {
            print_spread(figures[figure].label, spread);
        }
    }
    if (!spans_hosts) {
        return;
    }
    print_heading("per host");
    for (int figure = 0; figure < FIGURE_COUNT; figure++) {
        if (figures[figure].is_network) {
            print_spread(figures[figure].label, spread_over_hosts(figure, summaries, placement));
        }
    }
}
