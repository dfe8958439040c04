#include "rondo/bench/contender.h"

#include "rondo/arguments.h"
#include "rondo/bench/fatal.h"
#include "rondo/bench/pinning.h"
#include "rondo/bench/turns.h"
#include "util/clock.h"
#include "util/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    TILES_PER_READ = 256
};

void worker_open(struct worker *worker) {
    worker->seat_count = worker->options->ranks_per_thread;
    const int first_rank = worker->team.index * worker->seat_count;
    fatal_set_rank(first_rank);
    fatal_after(worker->options->timeout);
    pinning_apply(worker->options, &worker->team);
    worker->turns = worker->options->turns ? turns_join(worker->options->turns) : -1;
    worker->seats = allocate_or_die((size_t)worker->seat_count, sizeof *worker->seats);
    for (int i = 0; i < worker->seat_count; i++) {
        worker->seats[i].rank = first_rank + i;
        worker->device->open(&worker->seats[i]);
    }
}

void worker_close(struct worker *worker) {
    for (int i = 0; i < worker->seat_count; i++) {
        worker->device->close(&worker->seats[i]);
    }
    free(worker->seats);
    if (worker->turns >= 0) {
        close(worker->turns);
    }
}

static const struct seat *seat_of(const struct contender *contender, const struct lane *lane) {
    return &contender->worker->seats[lane->seat];
}

static void poison(const struct contender *contender, const struct lane *lane, char *buffer,
                   size_t bytes) {
    char tile[MAX_TILE_BYTES];
    memset(tile, POISON, sizeof tile);
    contender->worker->device->fill(seat_of(contender, lane), buffer, bytes, tile, sizeof tile);
}

static char *alloc_buffer(struct contender *contender, const struct lane *lane) {
    const struct worker *worker = contender->worker;
    const size_t bytes = contender->allocation_bytes;
    worker->device->select(seat_of(contender, lane));
    char *buffer = worker->options->registration
                       ? contender->backend->alloc(contender, bytes)
                       : worker->device->alloc(seat_of(contender, lane), bytes);
    poison(contender, lane, buffer, bytes);
    return buffer;
}

void contender_alloc_lanes(struct contender *contender) {
    const struct worker *worker = contender->worker;
    const struct options *options = worker->options;
    size_t largest = 1;
    for (int i = 0; i < options->size_count; i++) {
        largest = max_size(largest, options->sizes[i]);
    }
    contender->allocation_bytes = largest + (size_t)options->misalignment * sizeof(uint64_t);
    contender->lane_count = worker->seat_count * options->calls_per_group;
    contender->lanes = allocate_or_die((size_t)contender->lane_count, sizeof *contender->lanes);
    for (int i = 0; i < contender->lane_count; i++) {
        struct lane *lane = &contender->lanes[i];
        lane->seat = i % worker->seat_count;
        for (int j = 0; j < ALLOCATIONS_PER_LANE; j++) {
            lane->allocations[j] = alloc_buffer(contender, lane);
        }
    }
}

void contender_free_lanes(struct contender *contender) {
    const struct worker *worker = contender->worker;
    for (int i = 0; i < contender->lane_count; i++) {
        const struct lane *lane = &contender->lanes[i];
        worker->device->select(seat_of(contender, lane));
        for (int j = 0; j < ALLOCATIONS_PER_LANE; j++) {
            if (worker->options->registration) {
                contender->backend->free(contender, lane->allocations[j]);
            } else {
                worker->device->free(seat_of(contender, lane), lane->allocations[j]);
            }
        }
    }
    free(contender->lanes);
}

/* The calls of a group get different data, so that mixing them up is seen. */
static uint64_t seed_of(const struct contender *contender, const struct lane *lane) {
    return contender->seed + (uint64_t)((lane - contender->lanes) / contender->worker->seat_count);
}

static void load_lane(const struct contender *contender, struct lane *lane) {
    const struct workload *workload = &contender->workload;
    const struct seat *seat = seat_of(contender, lane);
    const size_t width = type_table[workload->type].bytes;
    const size_t shift = (size_t)contender->worker->options->misalignment;
    const struct region input = workload_input(workload, seat->rank);
    const struct region output = workload_output(workload, seat->rank);
    char *input_allocation =
        lane->allocations[workload->placement == IN_PLACE ? OUTPUT_ALLOCATION : INPUT_ALLOCATION];
    lane->input = input_allocation + (shift + input.first) * width;
    lane->output = lane->allocations[OUTPUT_ALLOCATION] + (shift + output.first) * width;
    lane->input_bytes = input.count * width;

    poison(contender, lane, lane->output, output.count * width);
    pattern_tile(workload, seed_of(contender, lane), (struct origin){seat->rank, 0}, lane->tile);
    contender->worker->device->fill(seat, lane->input, lane->input_bytes, lane->tile,
                                    TILE_COUNT * width);
}

void contender_load(struct contender *contender, const struct workload *workload) {
    contender->workload = *workload;
    contender->seed += (uint64_t)contender->worker->options->calls_per_group;
    for (int i = 0; i < contender->lane_count; i++) {
        load_lane(contender, &contender->lanes[i]);
    }
}

static void begin_series(struct contender *contender) {
    fatal_after(contender->worker->options->timeout);
    if (contender->backend->begin) {
        contender->backend->begin(contender);
    }
    team_barrier(&contender->worker->team);
}

static void end_series(struct contender *contender) {
    if (contender->backend->end) {
        contender->backend->end(contender);
    }
    team_barrier(&contender->worker->team);
}

double contender_time(struct contender *contender, int iterations) {
    struct worker *worker = contender->worker;
    begin_series(contender);
    const double time = worker->device->time(contender, iterations);
    end_series(contender);
    const double call_time = time / MICROSECOND / worker->options->calls_per_group;
    return team_summarize(&worker->team, call_time, worker->options->summary);
}

/* Elements of an output, and the tile that they should repeat. */
struct block {
    const struct lane *lane;
    size_t first;
    char expected[MAX_TILE_BYTES];
};

static bool is_wrong(struct contender *contender, const struct block *block, size_t index,
                     const char *element) {
    const struct workload *workload = &contender->workload;
    const size_t width = type_table[workload->type].bytes;
    uint64_t found = 0;
    uint64_t expected = 0;
    memcpy(&found, element, width);
    memcpy(&expected, block->expected + index % TILE_COUNT * width, width);
    if ((found > expected ? found - expected : expected - found) <= pattern_tolerance(workload)) {
        return false;
    }
    if (!contender->has_complained) {
        contender->has_complained = true;
        complain("rank %d: wrong result from %s: %s (%s, %s, count %zu, %s) gave 0x%" PRIx64
                 " at element %zu, not 0x%" PRIx64,
                 seat_of(contender, block->lane)->rank, contender->name,
                 collective_name(workload->kind), type_table[workload->type].name,
                 op_names[workload->op], workload->count,
                 workload->placement == IN_PLACE ? "in place" : "out of place", found,
                 block->first + index, expected);
    }
    return true;
}

static size_t count_wrong_in_block(struct contender *contender, const struct block *block) {
    const struct device *device = contender->worker->device;
    const struct seat *seat = seat_of(contender, block->lane);
    const size_t width = type_table[contender->workload.type].bytes;
    const size_t count = contender->workload.count;
    const char *start = block->lane->output + block->first * width;

    /* A block that repeats a right tile is right. Only others are brought to the host in full. */
    char head[MAX_TILE_BYTES];
    const size_t head_bytes = min_size(count, TILE_COUNT) * width;
    device->read(seat, head, start, head_bytes);
    if (memcmp(head, block->expected, head_bytes) == 0 &&
        (count <= TILE_COUNT || device->repeats(seat, start, count * width, head_bytes))) {
        return 0;
    }

    const size_t piece_count = (size_t)TILES_PER_READ * TILE_COUNT;
    char *piece = allocate_or_die(piece_count, width);
    size_t wrong = 0;
    for (size_t done = 0; done < count; done += piece_count) {
        const size_t length = min_size(piece_count, count - done);
        device->read(seat, piece, start + done * width, length * width);
        for (size_t i = 0; i < length; i++) {
            wrong += is_wrong(contender, block, done + i, piece + i * width);
        }
    }
    free(piece);
    return wrong;
}

static size_t count_wrong_in_lane(struct contender *contender, const struct lane *lane) {
    const struct workload *workload = &contender->workload;
    const int rank = seat_of(contender, lane)->rank;
    const size_t output_count = workload_output(workload, rank).count;
    struct block block = {.lane = lane};
    size_t wrong = 0;
    for (int i = 0; block.first < output_count; i++, block.first += workload->count) {
        pattern_tile(workload, seed_of(contender, lane), workload_origin(workload, rank, i),
                     block.expected);
        wrong += count_wrong_in_block(contender, &block);
    }
    return wrong;
}

size_t contender_check(struct contender *contender, const struct workload *workload) {
    contender_load(contender, workload);
    begin_series(contender);
    contender->worker->device->run_once(contender);
    end_series(contender);
    size_t wrong = 0;
    for (int i = 0; i < contender->lane_count; i++) {
        wrong += count_wrong_in_lane(contender, &contender->lanes[i]);
    }
    return (size_t)team_summarize(&contender->worker->team, (double)wrong, SUMMARY_SUM);
}
