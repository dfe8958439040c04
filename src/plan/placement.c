#include "plan/placement.h"

#include "util/status.h"
#include "util/util.h"

#include <stdlib.h>
#include <string.h>

/* The placement's arrays, while they may still be written. */
struct tables {
    int *hosts;
    int *rails;
    int *members;
    int *positions;
    int *seated;
    int *seats;
    int *host_starts;
    int *spare;
};

enum {
    TABLE_COUNT = sizeof(struct tables) / sizeof(int *)
};

static void number_hosts(struct placement *placement, const struct tables *tables,
                         const int *labels) {
    int *numbers = tables->spare; /* plus 1, so that 0 is none yet */
    int boundaries = 0;
    for (int rank = 0; rank < placement->rank_count; rank++) {
        if (numbers[labels[rank]] == 0) {
            numbers[labels[rank]] = ++placement->host_count;
        }
        tables->hosts[rank] = numbers[labels[rank]] - 1;
        if (rank > 0 && labels[rank] != labels[rank - 1]) {
            boundaries |= rank;
        }
    }
    placement->block_size = 1;
    while (placement->block_size < placement->rank_count && !(boundaries & placement->block_size)) {
        placement->block_size *= 2;
    }
}

static void list_members(const struct placement *placement, const struct tables *tables) {
    for (int rank = 0; rank < placement->rank_count; rank++) {
        tables->positions[rank] = tables->host_starts[tables->hosts[rank] + 1]++;
    }
    for (int host = 0; host < placement->host_count; host++) {
        tables->host_starts[host + 1] += tables->host_starts[host];
    }
    for (int rank = 0; rank < placement->rank_count; rank++) {
        tables->positions[rank] += tables->host_starts[tables->hosts[rank]];
        tables->members[tables->positions[rank]] = rank;
    }
}

/* Returns how many rails the host uses. */
static int seat_members(const struct tables *tables, int start, int size) {
    const int *members = tables->members + start;
    const int *rails = tables->rails;
    int *turns = tables->spare; /* how many lower ranks have the same rail */
    int rail_count = 0;
    for (int i = 0; i < size; i++) {
        turns[i] = 0;
        for (int j = 0; j < i; j++) {
            turns[i] += rails[members[j]] == rails[members[i]];
        }
        rail_count += turns[i] == 0;
    }
    for (int i = 0; i < size; i++) {
        int seat = 0;
        for (int j = 0; j < size; j++) {
            seat +=
                turns[j] == turns[i] ? rails[members[j]] < rails[members[i]] : turns[j] < turns[i];
        }
        tables->seats[members[i]] = seat;
        tables->seated[start + seat] = members[i];
    }
    return rail_count;
}

static void survey_hosts(struct placement *placement, const struct tables *tables) {
    placement->smallest_host = placement->rank_count;
    placement->rail_count = placement->rank_count;
    for (int host = 0; host < placement->host_count; host++) {
        const int size = placement_host_size(placement, host);
        const int rail_count = seat_members(tables, tables->host_starts[host], size);
        placement->smallest_host = min_int(placement->smallest_host, size);
        placement->largest_host = max_int(placement->largest_host, size);
        placement->rail_count = min_int(placement->rail_count, rail_count);
    }
}

rondo_status placement_create(int rank_count, const int *hosts, const int *rails,
                              struct placement **placement) {
    const size_t length = (size_t)rank_count + 1;
    struct placement *made = calloc(1, sizeof *made + TABLE_COUNT * length * sizeof(int));
    if (!made) {
        return fail_no_memory("the placement of the ranks");
    }
    int *space = (int *)(made + 1);
    const struct tables tables = {.hosts = space,
                                  .rails = space + length,
                                  .members = space + 2 * length,
                                  .positions = space + 3 * length,
                                  .seated = space + 4 * length,
                                  .seats = space + 5 * length,
                                  .host_starts = space + 6 * length,
                                  .spare = space + 7 * length};
    *made = (struct placement){.rank_count = rank_count,
                               .hosts = tables.hosts,
                               .rails = tables.rails,
                               .host_starts = tables.host_starts,
                               .members = tables.members,
                               .positions = tables.positions,
                               .seated = tables.seated,
                               .seats = tables.seats};
    if (rails) {
        memcpy(tables.rails, rails, (size_t)rank_count * sizeof *rails);
    }
    number_hosts(made, &tables, hosts);
    list_members(made, &tables);
    survey_hosts(made, &tables);
    *placement = made;
    return RONDO_OK;
}
