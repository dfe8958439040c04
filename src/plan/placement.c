#include "plan/placement.h"

#include "util/status.h"
#include "util/util.h"

#include <stdlib.h>
#include <string.h>

/* `numbers` is zeros, and gets each label's host plus 1. */
static void number_hosts(struct placement *placement, const int *labels, int *numbers) {
    int boundaries = 0;
    for (int rank = 0; rank < placement->rank_count; rank++) {
        if (numbers[labels[rank]] == 0) {
            numbers[labels[rank]] = ++placement->host_count;
        }
        placement->hosts[rank] = numbers[labels[rank]] - 1;
        if (rank > 0 && labels[rank] != labels[rank - 1]) {
            boundaries |= rank;
        }
    }
    placement->block_size = 1;
    while (placement->block_size < placement->rank_count && !(boundaries & placement->block_size)) {
        placement->block_size *= 2;
    }
}

static void list_members(const struct placement *placement) {
    for (int rank = 0; rank < placement->rank_count; rank++) {
        placement->positions[rank] = placement->host_starts[placement->hosts[rank] + 1]++;
    }
    for (int host = 0; host < placement->host_count; host++) {
        placement->host_starts[host + 1] += placement->host_starts[host];
    }
    for (int rank = 0; rank < placement->rank_count; rank++) {
        placement->positions[rank] += placement->host_starts[placement->hosts[rank]];
        placement->members[placement->positions[rank]] = rank;
    }
}

/* Returns how many rails the host uses. `turns` gets how many lower ranks share each one's rail. */
static int number_local_ranks(const struct placement *placement, int start, int size, int *turns) {
    const int *members = placement->members + start;
    const int *rails = placement->rails;
    int rail_count = 0;
    for (int i = 0; i < size; i++) {
        turns[i] = 0;
        for (int j = 0; j < i; j++) {
            turns[i] += rails[members[j]] == rails[members[i]];
        }
        rail_count += turns[i] == 0;
    }
    for (int i = 0; i < size; i++) {
        int local_rank = 0;
        for (int j = 0; j < size; j++) {
            local_rank +=
                turns[j] == turns[i] ? rails[members[j]] < rails[members[i]] : turns[j] < turns[i];
        }
        placement->local_ranks[members[i]] = local_rank;
        placement->by_local_rank[start + local_rank] = members[i];
    }
    return rail_count;
}

static int count_crossings(const struct placement *placement, int host, int bit) {
    int count = 0;
    for (int i = placement->host_starts[host]; i < placement->host_starts[host + 1]; i++) {
        const int partner = placement->members[i] ^ (1 << bit);
        count += partner >= placement->rank_count || placement->hosts[partner] != host;
    }
    return count;
}

static void measure_hosts(struct placement *placement, int *spare) {
    placement->smallest_host = placement->rank_count;
    placement->rail_count = placement->rank_count;
    for (int host = 0; host < placement->host_count; host++) {
        const int size = placement_host_size(placement, host);
        const int rail_count =
            number_local_ranks(placement, placement->host_starts[host], size, spare);
        placement->smallest_host = min_int(placement->smallest_host, size);
        placement->largest_host = max_int(placement->largest_host, size);
        placement->rail_count = min_int(placement->rail_count, rail_count);
        for (int bit = 0; (placement->rank_count - 1) >> bit != 0; bit++) {
            placement->crossings[bit] =
                max_int(placement->crossings[bit], count_crossings(placement, host, bit));
        }
    }
}

rondo_status placement_create(int rank_count, const int *hosts, const int *rails,
                              struct placement **placement) {
    const size_t length = (size_t)rank_count + 1;
    struct placement *made = calloc(1, sizeof *made + 8 * length * sizeof(int));
    if (!made) {
        return fail_no_memory("the placement of the ranks");
    }
    int *space = (int *)(made + 1);
    *made = (struct placement){.rank_count = rank_count,
                               .hosts = space,
                               .rails = space + length,
                               .host_starts = space + 2 * length,
                               .members = space + 3 * length,
                               .positions = space + 4 * length,
                               .by_local_rank = space + 5 * length,
                               .local_ranks = space + 6 * length};
    int *spare = space + 7 * length;
    if (rails) {
        memcpy(made->rails, rails, (size_t)rank_count * sizeof *rails);
    }
    number_hosts(made, hosts, spare);
    list_members(made);
    measure_hosts(made, spare);
    *placement = made;
    return RONDO_OK;
}

int placement_relay(const struct placement *placement, int host, int rank) {
    const int *by_local_rank = placement->by_local_rank + placement->host_starts[host];
    const int size = placement_host_size(placement, host);
    for (int i = 0; i < size; i++) {
        const int relay = by_local_rank[(placement->local_ranks[rank] + i) % size];
        if (placement->rails[relay] == placement->rails[rank]) {
            return relay;
        }
    }
    return by_local_rank[placement->local_ranks[rank] % size];
}
