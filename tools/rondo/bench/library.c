#include "rondo/bench/library.h"

#include "util/clock.h"
#include "util/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    TILES_PER_READ = 256
};

static const struct local_rank *local_rank_of(const struct library *library,
                                              const struct buffer_set *set) {
    return &library->worker->locals[set->local];
}

static void poison(const struct library *library, const struct buffer_set *set, char *buffer,
                   size_t bytes) {
    char tile[MAX_TILE_BYTES];
    memset(tile, POISON, sizeof tile);
    library->worker->device->fill(local_rank_of(library, set), buffer, bytes, tile, sizeof tile);
}

static char *alloc_buffer(struct library *library, const struct buffer_set *set) {
    const struct worker *worker = library->worker;
    const size_t bytes = library->allocation_bytes;
    worker->device->select(local_rank_of(library, set));
    char *buffer = worker->options->registration ? library->backend->alloc(library, bytes)
                                                 : worker->device->alloc(bytes);
    poison(library, set, buffer, bytes);
    return buffer;
}

void library_alloc_buffers(struct library *library) {
    const struct worker *worker = library->worker;
    const struct options *options = worker->options;
    size_t largest = 1;
    for (int i = 0; i < options->size_count; i++) {
        largest = max_size(largest, options->sizes[i]);
    }
    library->allocation_bytes = largest + (size_t)options->misalignment * sizeof(uint64_t);
    library->set_count = worker->local_count * options->calls_per_group;
    library->buffer_sets =
        allocate_or_die((size_t)library->set_count, sizeof *library->buffer_sets);
    for (int i = 0; i < library->set_count; i++) {
        struct buffer_set *set = &library->buffer_sets[i];
        set->local = i % worker->local_count;
        for (int j = 0; j < ALLOCATION_COUNT; j++) {
            set->allocations[j] = alloc_buffer(library, set);
        }
    }
}

void library_free_buffers(struct library *library) {
    const struct worker *worker = library->worker;
    for (int i = 0; i < library->set_count; i++) {
        const struct buffer_set *set = &library->buffer_sets[i];
        worker->device->select(local_rank_of(library, set));
        for (int j = 0; j < ALLOCATION_COUNT; j++) {
            if (worker->options->registration) {
                library->backend->free(library, set->allocations[j]);
            } else {
                worker->device->free(set->allocations[j]);
            }
        }
    }
    free(library->buffer_sets);
}

/* The calls of a group get different data, so that mixing them up is seen. */
static uint64_t seed_of(const struct library *library, const struct buffer_set *set) {
    return library->seed + (uint64_t)((set - library->buffer_sets) / library->worker->local_count);
}

static void load_buffers(const struct library *library, struct buffer_set *set) {
    const struct workload *workload = &library->workload;
    const struct local_rank *local = local_rank_of(library, set);
    const size_t width = type_table[workload->type].bytes;
    const size_t shift = (size_t)library->worker->options->misalignment;
    const struct region input = workload_input(workload, local->rank);
    const struct region output = workload_output(workload, local->rank);
    char *input_allocation =
        set->allocations[workload->placement == IN_PLACE ? OUTPUT_ALLOCATION : INPUT_ALLOCATION];
    set->input = input_allocation + (shift + input.first) * width;
    set->output = set->allocations[OUTPUT_ALLOCATION] + (shift + output.first) * width;
    set->input_bytes = input.count * width;

    poison(library, set, set->output, output.count * width);
    pattern_tile(workload, seed_of(library, set), (struct origin){local->rank, 0}, set->tile);
    library->worker->device->fill(local, set->input, set->input_bytes, set->tile,
                                  TILE_COUNT * width);
}

void library_load(struct library *library, const struct workload *workload) {
    library->workload = *workload;
    library->seed += (uint64_t)library->worker->options->calls_per_group;
    for (int i = 0; i < library->set_count; i++) {
        load_buffers(library, &library->buffer_sets[i]);
    }
}

static void begin_series(struct library *library) {
    fatal_after(library->worker->options->timeout);
    if (library->backend->begin) {
        library->backend->begin(library);
    }
    workers_barrier(library->worker);
}

static void end_series(struct library *library) {
    if (library->backend->end) {
        library->backend->end(library);
    }
    workers_barrier(library->worker);
}

double library_time(struct library *library, int iterations) {
    struct worker *worker = library->worker;
    begin_series(library);
    const double time = worker->device->time(library, iterations);
    end_series(library);
    const double call_time = time / MICROSECOND / worker->options->calls_per_group;
    return workers_reduce(worker, call_time, worker->options->summary);
}

/* Elements of an output, and the tile that they should repeat. */
struct block {
    const struct buffer_set *set;
    size_t first;
    char expected[MAX_TILE_BYTES];
};

static bool is_wrong(struct library *library, const struct block *block, size_t index,
                     const char *element) {
    const struct workload *workload = &library->workload;
    const size_t width = type_table[workload->type].bytes;
    uint64_t found = 0;
    uint64_t expected = 0;
    memcpy(&found, element, width);
    memcpy(&expected, block->expected + index % TILE_COUNT * width, width);
    if ((found > expected ? found - expected : expected - found) <= pattern_tolerance(workload)) {
        return false;
    }
    if (!library->has_complained) {
        library->has_complained = true;
        complain("rank %d: wrong result from %s: %s (%s, %s, count %zu, %s) gave 0x%" PRIx64
                 " at element %zu, not 0x%" PRIx64,
                 local_rank_of(library, block->set)->rank, library->name,
                 collective_name(workload->kind), type_table[workload->type].name,
                 op_names[workload->op], workload->count,
                 workload->placement == IN_PLACE ? "in place" : "out of place", found,
                 block->first + index, expected);
    }
    return true;
}

static size_t count_wrong_in_block(struct library *library, const struct block *block) {
    const struct device *device = library->worker->device;
    const struct local_rank *local = local_rank_of(library, block->set);
    const size_t width = type_table[library->workload.type].bytes;
    const size_t count = library->workload.count;
    const char *start = block->set->output + block->first * width;

    /* A block that repeats a right tile is right. Only others are brought to the host in full. */
    char head[MAX_TILE_BYTES];
    const size_t head_bytes = min_size(count, TILE_COUNT) * width;
    device->read(local, head, start, head_bytes);
    if (memcmp(head, block->expected, head_bytes) == 0 &&
        (count <= TILE_COUNT || device->repeats(local, start, count * width, head_bytes))) {
        return 0;
    }

    const size_t piece_count = (size_t)TILES_PER_READ * TILE_COUNT;
    char *piece = allocate_or_die(piece_count, width);
    size_t wrong = 0;
    for (size_t done = 0; done < count; done += piece_count) {
        const size_t length = min_size(piece_count, count - done);
        device->read(local, piece, start + done * width, length * width);
        for (size_t i = 0; i < length; i++) {
            wrong += is_wrong(library, block, done + i, piece + i * width);
        }
    }
    free(piece);
    return wrong;
}

static size_t count_wrong_in_output(struct library *library, const struct buffer_set *set) {
    const struct workload *workload = &library->workload;
    const int rank = local_rank_of(library, set)->rank;
    const size_t output_count = workload_output(workload, rank).count;
    struct block block = {.set = set};
    size_t wrong = 0;
    for (int i = 0; block.first < output_count; i++, block.first += workload->count) {
        pattern_tile(workload, seed_of(library, set), workload_origin(workload, rank, i),
                     block.expected);
        wrong += count_wrong_in_block(library, &block);
    }
    return wrong;
}

size_t library_check(struct library *library, const struct workload *workload) {
    library_load(library, workload);
    begin_series(library);
    library->worker->device->run_once(library);
    end_series(library);
    size_t wrong = 0;
    for (int i = 0; i < library->set_count; i++) {
        wrong += count_wrong_in_output(library, &library->buffer_sets[i]);
    }
    return (size_t)workers_reduce(library->worker, (double)wrong, SUMMARY_SUM);
}
