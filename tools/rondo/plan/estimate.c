#include "rondo/plan/estimate.h"

#include "plan/placement.h"

#include <math.h>
#include <stdio.h>

static const double GIGABYTES_A_SECOND = 1e3; /* in bytes a microsecond */

/* Of the larger of a rank's two buffers, by which nccl-tests measures too. */
static double buffer_bytes(const struct algo_request *request) {
    const double bytes = (double)request->count * (double)type_table[request->type].bytes;
    return plan_splits_count(request->kind) ? bytes : bytes * request->rank_count;
}

/*
 * What must enter or leave one of `group_count` groups of ranks, a host or a single GPU, whatever
 * the algorithm. A root may lie in that group.
 */
static double least_bytes(const struct algo_request *request, int group_size, int group_count) {
    const double bytes = buffer_bytes(request);
    const double others_share = 1 - (double)group_size / request->rank_count;
    switch (request->kind) {
    case KIND_ALL_REDUCE:
        return 2 * bytes * (group_count - 1) / group_count;
    case KIND_BROADCAST:
    case KIND_REDUCE:
        return bytes;
    case KIND_ALL_TO_ALL:
        return group_size * bytes * others_share;
    default:
        return bytes * others_share;
    }
}

/* A GPU can use NVLink and its NIC at once. Latency and arithmetic are left out. */
static void print_limit(const struct algo_request *request, const struct algo_links *links) {
    const struct placement *placement = request->placement;
    const bool spans_hosts = placement_spans_hosts(placement);
    const double port_speed = (placement->largest_host > 1 ? links->nvlink_speed : 0) +
                              (spans_hosts ? links->nic_speed : 0);
    const double ports = least_bytes(request, 1, request->rank_count) / port_speed;
    const double nics = spans_hosts
                            ? least_bytes(request, placement->largest_host, placement->host_count) /
                                  (placement->rail_count * links->nic_speed)
                            : 0;
    const double microseconds = fmax(ports, nics);
    printf("limit of the links: %.1f us, %.1f GB/s, set by %s\n", microseconds,
           buffer_bytes(request) / microseconds / GIGABYTES_A_SECOND,
           nics >= ports ? "each host's NICs" : "each GPU's ports");
}

static void print_assumptions(const struct placement *placement, const struct algo_links *links) {
    printf("assumptions: nothing was measured, and nothing else uses the links\n");
    if (placement->largest_host > 1) {
        printf("  NVLink joins all GPUs of a host, at %.0f GB/s each way for each GPU\n",
               links->nvlink_speed / GIGABYTES_A_SECOND);
    }
    if (placement_spans_hosts(placement)) {
        printf("  each host has %d x %.0f Gbit/s of NICs, with GPUDirect\n", placement->rail_count,
               8 * links->nic_speed / GIGABYTES_A_SECOND);
        printf("  the network never blocks, and a slot takes %.0f us from kernel to kernel\n",
               links->network_hop);
        printf("  a link has %d slots of about 80 KiB in flight\n", LINK_DEPTH);
        printf("  kernels, proxies and NICs work at once, so the slowest sets the pace\n");
    }
}

void print_estimate(const struct algo_request *request, enum algorithm algorithm,
                    const struct algo_links *links) {
    struct algo_request described = *request;
    described.links = links;
    const double microseconds = algo_estimate(algorithm, &described);
    const bool moves_data = request->kind != KIND_BARRIER && request->count > 0;
    printf("\nmodel: %.1f us", microseconds);
    if (moves_data) {
        printf(", %.1f GB/s\n", buffer_bytes(request) / microseconds / GIGABYTES_A_SECOND);
        print_limit(request, links);
    } else {
        printf("\n");
    }
    print_assumptions(request->placement, links);
}
