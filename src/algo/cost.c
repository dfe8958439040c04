#include "algo/algorithm.h"

/*
 * Every constant of the model. Times are in microseconds and speeds in bytes a microsecond.
 *
 * For an all-reduce on two ranks, one_shot saves a hop and two messages, and direct combines half
 * as much. They meet at (HOP + 2 * MESSAGE) * COMBINE_SPEED bytes.
 */
static const double HOP = 0.2;             /* until another core sees a message */
static const double MESSAGE = 0.015;       /* to send or to take one */
static const double LINK = 0.02;           /* to touch one more peer's queue */
static const double SWITCH = 2.0;          /* to give a core to the next rank */
static const double COPY_SPEED = 12e3;     /* from core to core: one send and one receive */
static const double COMBINE_SPEED = 10e3;  /* of sources, most of them in other cores' caches */
static const double CACHE_BYTES = 2 * MIB; /* that one rank's slots can count on */
static const double SPILL = 1.5;           /* how much slower it is when they do not fit */
static const double SLOT_BYTES = 64 * KIB;

/*
 * Across hosts. A message takes two SOCKET_CALLs and a flight: 6 us on loopback, 25 in a cluster.
 * For an all-reduce on two ranks over loopback, one_shot and direct meet near 2 MiB.
 */
static const double NETWORK_SLOT_BYTES = 256 * KIB;
static const double NETWORK_COMBINE_SPEED = 20.6e3; /* what a socket delivers is in the cache */
static const double SOCKET_CALL = 2.5;              /* to send or to take a message */
static const double SOCKET_SPEED = 6e3;             /* of one rank, into the kernel or out of it */
static const double LOOPBACK_FLIGHT = 1.0;
static const double LOOPBACK_SPEED = 20e3;
static const double CLUSTER_FLIGHT = 20.0;
static const double NIC_SPEED = 3e3; /* each way, for all ranks on its rail */

/* On GPUs. */
static const double DEVICE_LAUNCH = 5.0;
static const double DEVICE_HOP = 4.0;
static const double SHARED_DEVICE_HOP =
    7.7; /* so that one_shot serves 4 ranks up to 1 MiB, as timed */
static const double DEVICE_SPEED = 2700e3; /* of its memory, for reads and writes together */
static const double DEVICE_SWITCH = 145.0; /* from one process to the next */
static const double DEVICE_SLOTS_BYTES = 20 * MIB; /* one for each channel, to all peers */

/*
 * GPUs across hosts. None of this has been measured. The links are what NVLink 4 delivers, and a
 * NIC of 400 Gbit/s. A message of a plan crosses the network as one slot for each channel.
 */
const struct algo_links algo_usual_links = {
    .nvlink_speed = 300e3, .nic_speed = 50e3, .network_hop = 10.0};
static const double PROXY_SLOT_BYTES = 80 * KIB; /* about what hosts of 8 GPUs get */
static const double PROXY_CHANNELS = 32;
static const double PROXY_MESSAGE = 0.5; /* to hand a slot to a NIC, or to take one from it */
static const double EXPOSED = 0.1; /* the share of a stage's time that a slower one does not hide */

static double larger(double a, double b) {
    return a > b ? a : b;
}

static double smaller(double a, double b) {
    return a < b ? a : b;
}

static bool order_matters(const struct algo_request *request) {
    return kind_table[request->kind].reduces && type_table[request->type].is_float &&
           request->op != OP_MIN && request->op != OP_MAX;
}

struct algo_call cost_call(const struct algo_request *request) {
    const struct kind_info *kind = &kind_table[request->kind];
    const struct type_info *type = &type_table[request->type];
    const double count = request->kind == KIND_BARRIER ? 0 : (double)request->count;
    const bool spans_hosts = placement_spans_hosts(request->placement);
    const int partial_width = (int)(type->partial_bytes / type->bytes);
    return (struct algo_call){
        .kind = request->kind,
        .rank_count = request->rank_count,
        .placement = spans_hosts ? request->placement : NULL,
        .any_order = !order_matters(request),
        .partial_width = spans_hosts && order_matters(request) ? partial_width : 0,
        .bytes = count * (double)type->bytes,
        .partial_bytes = count * (double)(kind->reduces ? type->partial_bytes : type->bytes),
    };
}

static double tiles_of(const struct algo_load *load, double slot_bytes) {
    return larger(1, load->message_bytes / slot_bytes);
}

static double batches_of(const struct algo_load *load, double slot_bytes) {
    return larger(1, tiles_of(load, slot_bytes) / PLAN_BATCH_TILES);
}

static double host_microseconds(const struct algo_request *request, const struct algo_load *load,
                                double slot_bytes, double combine_speed) {
    const double tiles = tiles_of(load, slot_bytes);
    const double batches = batches_of(load, slot_bytes);

    /* Arithmetic runs while cache lines are on their way, so only the slower of the two counts. */
    const double copying = load->moved_bytes / (2 * COPY_SPEED);
    const double combining = load->combined_bytes / combine_speed;
    const double slots = load->links * smaller(load->message_bytes, LINK_DEPTH * SLOT_BYTES);
    const double streaming = larger(copying, combining) * (slots > CACHE_BYTES ? SPILL : 1);
    const double work = load->links * LINK + load->messages * tiles * MESSAGE + streaming;

    if (request->rank_count <= request->core_count) {
        const double waits = load->one_way ? load->hops : load->hops * batches;
        const double first_tile = smaller(load->message_bytes, slot_bytes) / COPY_SPEED;
        return waits * HOP + load->idle_hops * first_tile + work;
    }

    /* Ranks take turns: each wait lasts until all on the core have run, and no core is idle. */
    const double cores = larger(1, request->core_count);
    const double waits = load->one_way ? load->hops + batches - 1 : load->hops * batches;
    const double turn = SWITCH * request->rank_count / cores;
    return waits * turn + work * larger(1, load->busy_ranks / cores);
}

/* What the network adds to the time that the same plan would take on one host. */
static double network_microseconds(const struct algo_request *request,
                                   const struct algo_load *load) {
    const struct placement *placement = request->placement;
    const struct network_load *network = &load->network;
    const double flight = placement->is_loopback ? LOOPBACK_FLIGHT : CLUSTER_FLIGHT;
    const double speed = placement->is_loopback ? LOOPBACK_SPEED : NIC_SPEED;
    const double tiles = tiles_of(load, NETWORK_SLOT_BYTES);

    const double rank_bytes = (load->one_way ? 1 : 2) * network->host_bytes / network->senders;
    const double calls = network->messages * tiles * SOCKET_CALL + rank_bytes / SOCKET_SPEED;
    const double busy_ranks =
        smaller(load->busy_ranks, (double)network->senders * placement->host_count);
    const double sockets = calls * larger(1, busy_ranks / larger(1, request->core_count));
    const double wire =
        network->host_bytes / (speed * smaller(network->senders, placement->rail_count));

    /* One way, only the first tile waits at each hop. Otherwise every batch does. */
    const double first_tile = smaller(load->message_bytes, NETWORK_SLOT_BYTES) / speed;
    const double waits =
        load->one_way
            ? network->hops * flight + (network->hops - 1) * (2 * SOCKET_CALL + first_tile)
            : network->hops * (flight + first_tile) * batches_of(load, NETWORK_SLOT_BYTES);
    return waits + sockets + wire;
}

/* For a hop the GPU goes to each other rank in turn. Only whole tiles count, since each has hops.
 */
static double turns_microseconds(const struct algo_request *request, const struct algo_load *load) {
    const struct algo_device *device = &request->device;
    const size_t tile_bytes =
        kind_is_transfer(request->kind) ? device->sent_tile_bytes : device->tile_bytes;
    const size_t slots = device->may_reply && load->has_replies ? 2 : 1;
    const size_t tiles = divide_up((size_t)load->message_bytes, max_size(slots * tile_bytes, 1));
    const int switches = load->hops * (request->rank_count - 1) + load->idle_hops;
    const double bytes =
        load->links == 0 ? load->moved_bytes : 2 * load->moved_bytes + load->combined_bytes;
    return DEVICE_LAUNCH + larger(1, (double)tiles) * switches * DEVICE_SWITCH +
           bytes * request->rank_count / DEVICE_SPEED;
}

static const struct algo_links *links_of(const struct algo_request *request) {
    return request->links ? request->links : &algo_usual_links;
}

static double device_hop(const struct algo_request *request) {
    return request->device.may_reply ? SHARED_DEVICE_HOP : DEVICE_HOP;
}

/* A load's bytes are taken to flow half each way, but for these the whole buffer comes in. */
static double least_bytes_received(const struct algo_request *request) {
    const bool is_whole = request->kind == KIND_BROADCAST || request->kind == KIND_REDUCE;
    return is_whole ? cost_call(request).bytes : 0;
}

/* How long a kernel is busy with its sums, and with the bytes that it moves over NVLink. */
static double kernel_microseconds(const struct algo_request *request, const struct algo_load *load,
                                  double moved_bytes) {
    const double port_bytes = moved_bytes / (load->one_way ? 1 : 2);
    return port_bytes / links_of(request)->nvlink_speed + 2 * load->combined_bytes / DEVICE_SPEED;
}

static double device_microseconds(const struct algo_request *request,
                                  const struct algo_load *load) {
    if (request->device.streams_wait) {
        return turns_microseconds(request, load);
    }
    const double hop = device_hop(request);
    if (load->links == 0) {
        return DEVICE_LAUNCH + load->hops * hop +
               load->moved_bytes * load->busy_ranks / DEVICE_SPEED;
    }
    const double tiles = tiles_of(load, DEVICE_SLOTS_BYTES / (request->rank_count - 1));
    const double waits = load->one_way ? load->hops : load->hops * tiles;
    const double kernel = kernel_microseconds(request, load, load->moved_bytes);
    const double receiving = request->device.may_reply
                                 ? 0
                                 : least_bytes_received(request) / links_of(request)->nvlink_speed;
    return DEVICE_LAUNCH + waits * hop + larger(kernel, receiving);
}

/* The part of a GPU's plan that crosses the network. */
struct crossing {
    double rank_bytes; /* sent and received */
    double latency;    /* of one slot, over all hops */
    double proxy;      /* how long a rank's proxy is busy */
    double wire;       /* how long a NIC is */
    double rings;      /* how long the slots of its links are, each for one hop */
};

static struct crossing crossing_of(const struct algo_request *request,
                                   const struct algo_load *load) {
    const struct placement *placement = request->placement;
    const struct network_load *network = &load->network;
    const struct algo_links *links = links_of(request);
    const double rank_bytes = (load->one_way ? 1 : 2) * network->host_bytes / network->senders;
    const double slots = larger(network->messages, rank_bytes / PROXY_SLOT_BYTES);
    const double first_slot = smaller(load->message_bytes, PROXY_SLOT_BYTES);
    if (placement->is_loopback) {
        return (struct crossing){.rank_bytes = rank_bytes,
                                 .latency = network->hops *
                                            (links->network_hop + first_slot / SOCKET_SPEED),
                                 .proxy = slots * SOCKET_CALL + rank_bytes / SOCKET_SPEED,
                                 .wire = network->host_bytes / LOOPBACK_SPEED};
    }
    const double nics = smaller(network->senders, placement->rail_count);
    const double host_bytes = larger(network->host_bytes, least_bytes_received(request));
    const double links_at_once = larger(1, network->links / larger(1, network->hops));
    const double in_flight = links_at_once * LINK_DEPTH * PROXY_SLOT_BYTES;
    return (struct crossing){
        .rank_bytes = rank_bytes,
        .latency = network->hops * (links->network_hop + first_slot / links->nic_speed),
        .proxy = slots * PROXY_MESSAGE,
        .wire = host_bytes / (nics * links->nic_speed),
        .rings = network->host_bytes / network->senders / in_flight * links->network_hop};
}

/*
 * Kernels, proxies and NICs are the stages of a pipeline, so the slowest one sets the pace. Where
 * ranks wait for answers, each batch takes the latency of all hops, which is one more stage.
 */
static double cluster_microseconds(const struct algo_request *request,
                                   const struct algo_load *load) {
    const struct crossing crossing = crossing_of(request, load);
    if (request->device.streams_wait) {
        return turns_microseconds(request, load) + crossing.latency +
               larger(crossing.proxy, crossing.wire);
    }
    const double batches = batches_of(load, PROXY_CHANNELS * PROXY_SLOT_BYTES);
    const double local_hops = larger(0, load->hops - load->network.hops);
    const double latency = local_hops * device_hop(request) + crossing.latency;
    const double waits = load->one_way ? 0 : (batches - 1) * latency;
    const double kernel =
        kernel_microseconds(request, load, larger(0, load->moved_bytes - crossing.rank_bytes));

    const double network = larger(crossing.wire, crossing.rings);
    const double slowest = larger(larger(kernel, waits), larger(crossing.proxy, network));
    const double others = kernel + waits + crossing.proxy + network - slowest;
    return DEVICE_LAUNCH + latency + slowest + EXPOSED * others;
}

double cost_microseconds(const struct algo_request *request, const struct algo_load *load) {
    if (request->on_device) {
        return placement_spans_hosts(request->placement) ? cluster_microseconds(request, load)
                                                         : device_microseconds(request, load);
    }
    if (!placement_spans_hosts(request->placement)) {
        return host_microseconds(request, load, SLOT_BYTES, COMBINE_SPEED);
    }
    return host_microseconds(request, load, NETWORK_SLOT_BYTES, NETWORK_COMBINE_SPEED) +
           network_microseconds(request, load);
}
