#include "rondo/analyze/formats/phases.h"

#include "rondo/analyze/kinds.h"

#include <string.h>

bool is_network_transfer(const char *name) {
    return starts_with(name, "Send-") || starts_with(name, "Recv-");
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const struct phase_span *)left)->name,
                  ((const struct phase_span *)right)->name);
}

void rank_add_phases(struct rank *rank, struct phase_spans *spans) {
    LIST_SORT(spans, by_name);
    struct intervals times = {0};
    for (size_t i = 0; i < spans->count; times.count = 0) {
        struct phase phase = {.name = spans->items[i].name};
        for (; i < spans->count && strcmp(spans->items[i].name, phase.name) == 0; i++) {
            phase.count++;
            phase.total = add_times(phase.total, length_of(spans->items[i].time));
            LIST_ADD(&times, spans->items[i].time);
        }
        phase.busy = intervals_merge(&times);
        LIST_ADD(&rank->phases, phase);
    }
    LIST_FREE(&times);
}
