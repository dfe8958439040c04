#include "algo/cost.h"

#include "base/util.h"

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
static const double DEVICE_LAUNCH = 12.0;  /* to meet and to run an empty kernel */
static const double DEVICE_SPEED = 2700e3; /* of reads and writes together */
static const double CACHE_BYTES = 2 * MIB; /* that one rank's slots can count on */
static const double SPILL = 1.5;           /* how much slower it is when they do not fit */
static const double SLOT_BYTES = 32 * KIB;
static const int MAX_MESSAGE_CHUNKS = 256;

static double larger(double a, double b) {
    return a > b ? a : b;
}

static double smaller(double a, double b) {
    return a < b ? a : b;
}

struct algo_job cost_job(const struct algo_request *request) {
    const struct kind_info *kind = &kind_table[request->kind];
    const struct type_info *type = &type_table[request->type];
    const double count = request->kind == KIND_BARRIER ? 0 : (double)request->count;
    return (struct algo_job){
        .kind = request->kind,
        .rank_count = request->rank_count,
        .bytes = count * (double)type->bytes,
        .partial_bytes = count * (double)(kind->reduces ? type->partial_bytes : type->bytes),
    };
}

bool cost_fits_slot(const struct algo_load *load) {
    return load->message_chunks <= MAX_MESSAGE_CHUNKS;
}

static double host_microseconds(const struct algo_request *request, const struct algo_load *load) {
    const double tiles = larger(1, load->message_bytes / SLOT_BYTES);
    const double batches = larger(1, tiles / PLAN_BATCH_TILES);

    /* Arithmetic runs while cache lines are on their way, so only the slower of the two counts. */
    const double copying = load->moved_bytes / (2 * COPY_SPEED);
    const double combining = load->combined_bytes / COMBINE_SPEED;
    const double slots = load->links * smaller(load->message_bytes, LINK_DEPTH * SLOT_BYTES);
    const double streaming = larger(copying, combining) * (slots > CACHE_BYTES ? SPILL : 1);
    const double work = load->links * LINK + load->messages * tiles * MESSAGE + streaming;

    if (request->rank_count <= request->core_count) {
        const double waits = load->one_way ? load->hops : load->hops * batches;
        const double first_tile = smaller(load->message_bytes, SLOT_BYTES) / COPY_SPEED;
        return waits * HOP + load->idle_hops * first_tile + work;
    }

    /* Ranks take turns: each wait lasts until all on the core have run, and no core is idle. */
    const double cores = larger(1, request->core_count);
    const double waits = load->one_way ? load->hops + batches - 1 : load->hops * batches;
    const double turn = SWITCH * request->rank_count / cores;
    return waits * turn + work * larger(1, load->busy_ranks / cores);
}

double cost_microseconds(const struct algo_request *request, const struct algo_load *load) {
    if (request->on_device) {
        return DEVICE_LAUNCH + load->moved_bytes * load->busy_ranks / DEVICE_SPEED;
    }
    return host_microseconds(request, load);
}
