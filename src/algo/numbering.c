/* Tells when float sums would send less if the same hosts' ranks were numbered differently. */
#include "algo/algorithm.h"

#include <stdio.h>
#include <stdlib.h>

/* Of the input. Below this, hops count for more than bytes. */
static const double SMALLEST_ADVISED_BYTES = 4 * MIB;
static const double SMALLEST_ADVISED_FACTOR = 1.3;

static bool is_numbered_as_advised(const struct placement *placement) {
    for (int rank = 1; rank < placement->rank_count; rank++) {
        const int host = placement->hosts[rank];
        const int previous = placement->hosts[rank - 1];
        if (host < previous ||
            placement_host_size(placement, host) > placement_host_size(placement, previous)) {
            return false;
        }
    }
    return true;
}

/* Host by host, from the largest to the smallest. Returns NULL when memory has run out. */
static struct placement *number_as_advised(const struct placement *placement) {
    int *hosts = calloc((size_t)placement->rank_count, sizeof *hosts);
    if (!hosts) {
        return NULL;
    }
    int rank = 0;
    for (int size = placement->largest_host; size >= placement->smallest_host; size--) {
        for (int host = 0; host < placement->host_count; host++) {
            for (int i = 0; placement_host_size(placement, host) == size && i < size; i++) {
                hosts[rank++] = host;
            }
        }
    }
    struct placement *advised = NULL;
    const rondo_status status = placement_create(rank, hosts, NULL, &advised);
    free(hosts);
    return status == RONDO_OK ? advised : NULL;
}

static double bytes_of_busiest_host(struct algo_call call, const struct placement *placement) {
    call.placement = placement;
    const double sliced = algo_sliced.load(&call).network.host_bytes;
    const double subtrees = algo_subtrees.load(&call).network.host_bytes;
    return sliced < subtrees ? sliced : subtrees;
}

bool algo_numbering_advice(const struct algo_request *request, char text[ALGO_ADVICE_BYTES]) {
    const struct algo_call call = cost_call(request);
    const double input_bytes = call.bytes * (plan_splits_count(call.kind) ? 1 : call.rank_count);
    if (!call.placement || call.any_order || input_bytes < SMALLEST_ADVISED_BYTES ||
        is_numbered_as_advised(call.placement)) {
        return false;
    }
    struct placement *advised = number_as_advised(call.placement);
    if (!advised) {
        return false;
    }
    const double factor =
        bytes_of_busiest_host(call, call.placement) / bytes_of_busiest_host(call, advised);
    free(advised);
    if (factor < SMALLEST_ADVISED_FACTOR) {
        return false;
    }
    snprintf(text, ALGO_ADVICE_BYTES,
             "the numbering of the ranks makes a large %s of %s send %.1f times as much between "
             "hosts; number them host by host%s",
             kind_table[call.kind].name, type_table[request->type].name, factor,
             call.placement->smallest_host == call.placement->largest_host
                 ? ""
                 : ", from the host with the most ranks to the one with the fewest");
    return true;
}
