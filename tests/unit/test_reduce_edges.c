/* The kernels at every length and alignment: they touch nothing beyond their buffers. */
#include "unit/reduce_fixture.h"

#include <sys/mman.h>

enum {
    MAX_SOURCES = 5,
    MAX_DESTINATIONS = 3,
    GUARD_BYTES = 320, /* more than any kernel writes at once */
    GUARD = 0xa5
};

struct guarded {
    char *allocation;
    char *data;
    size_t bytes;
};

/* The data starts `offset` bytes into a cache line. */
static struct guarded make_guarded(size_t bytes, size_t offset) {
    const size_t before = GUARD_BYTES + offset % CACHE_LINE;
    char *allocation = allocate(before + bytes + GUARD_BYTES);
    memset(allocation, GUARD, before + bytes + GUARD_BYTES);
    return (struct guarded){allocation, allocation + before, bytes};
}

static void check_and_free_guarded(struct guarded buffer) {
    unsigned char guard[GUARD_BYTES];
    memset(guard, GUARD, sizeof guard);
    CHECK(memcmp(buffer.data - GUARD_BYTES, guard, GUARD_BYTES) == 0);
    CHECK(memcmp(buffer.data + buffer.bytes, guard, GUARD_BYTES) == 0);
    free(buffer.allocation);
}

/* A copy of the data that ends where an unreadable page starts. It lasts until the next call. */
static const void *before_unreadable_page(const void *data, size_t bytes) {
    const size_t room = 64 * KIB; /* a multiple of any page size */
    static char *pages;
    if (!pages) {
        pages = mmap(NULL, 2 * room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(pages != MAP_FAILED);
        CHECK(mprotect(pages, room, PROT_READ | PROT_WRITE) == 0);
    }
    return memcpy(pages + room - bytes, data, bytes);
}

/* `shape` picks the number of destinations, their alignments, and which of them are streaming. */
static int make_destinations(size_t shape, size_t bytes, size_t element_bytes,
                             struct guarded *buffers, struct reduce_destination *destinations) {
    const int destination_count = 1 + (int)(shape % MAX_DESTINATIONS);
    const size_t stagger = shape % 5 < 2 ? 0 : 3;
    for (int i = 0; i < destination_count; i++) {
        buffers[i] = make_guarded(bytes, (shape / 7 + stagger * (size_t)i) * element_bytes);
        destinations[i] = (struct reduce_destination){buffers[i].data, (shape >> i) & 1};
    }
    return destination_count;
}

/* The first destination is also the first source. */
static void check_result_edges(const struct problem *problem, size_t count, size_t shape) {
    const size_t bytes = count * problem->bytes;
    struct guarded buffers[MAX_DESTINATIONS];
    struct reduce_destination destinations[MAX_DESTINATIONS];
    const int made = make_destinations(shape, bytes, problem->bytes, buffers, destinations);
    struct reduce_source sources[MAX_SOURCES];
    list_inputs(problem, sources);
    sources[0].data = memcpy(buffers[0].data, sources[0].data, bytes);
    const int last = problem->rank_count - 1;
    sources[last].data = before_unreadable_page(sources[last].data, bytes);
    struct reduce_task job = job_for(problem, sources, problem->rank_count, destinations);
    job.destination_count = made;
    job.count = count;
    run(problem, &job);
    for (int i = 0; i < made; i++) {
        check_result(problem, buffers[i].data, count);
        check_and_free_guarded(buffers[i]);
    }
}

static void check_partial_edges(const struct problem *problem, size_t count, size_t shape) {
    const size_t partial_bytes = type_table[problem->type].partial_bytes;
    const size_t bytes = count * partial_bytes;
    struct guarded buffers[MAX_DESTINATIONS];
    struct reduce_destination destinations[MAX_DESTINATIONS];
    const int made = make_destinations(shape, bytes, partial_bytes, buffers, destinations);
    struct reduce_source inputs[MAX_SOURCES];
    list_inputs(problem, inputs);
    struct reduce_task job = job_for(problem, inputs, problem->rank_count, destinations);
    job.destination_count = made;
    job.destination_form = FORM_PARTIAL;
    job.count = count;
    run(problem, &job);

    for (int i = 0; i < made; i++) {
        const struct reduce_source partial = {before_unreadable_page(buffers[i].data, bytes),
                                              FORM_PARTIAL};
        job = job_for(problem, &partial, 1, &destinations[i]);
        job.count = count;
        run(problem, &job);
        check_result(problem, buffers[i].data, count);
        check_and_free_guarded(buffers[i]);
    }
}

static void check_edges(const struct problem *problem) {
    /* The edges are the same code for every operator, so only sums try every count. */
    const size_t step = problem->op == OP_SUM ? 1 : 13;
    for (size_t count = 0; count <= problem->count; count += step) {
        const size_t shape = count * 11 + problem->op;
        check_result_edges(problem, count, shape);
        check_partial_edges(problem, count, shape);
    }
}

static void edges(void) {
    for_each_reduction(2, LONG_COUNT, check_edges);
    for_each_reduction(MAX_SOURCES, LONG_COUNT, check_edges);
}

/* From 16 KiB the loops take two halves in turn. The shapes cover every alignment of an element. */
static void long_sums(void) {
    static const size_t lengths[] = {16 * KIB, 16 * KIB + 300, 24 * KIB + 300, 29 * KIB};
    static const rondo_type types[] = {RONDO_FLOAT32, RONDO_BFLOAT16, RONDO_UINT64,
                                       RONDO_FLOAT8_E4M3};
    for (size_t i = 0; i < 2 * LENGTH(types); i++) {
        const rondo_type type = types[i / 2];
        const size_t bytes = reference_type_bytes(type);
        const struct problem problem =
            make_problem(type, i % 4 == 2 ? OP_AVG : OP_SUM, i % 2 ? 3 : 2, 29 * KIB / bytes);
        const size_t step = bytes <= 2 ? 7 : 1;
        for (size_t shape = 0; shape < 7 * (size_t)CACHE_LINE / bytes + 60; shape += step) {
            const size_t count = lengths[shape / 4 % LENGTH(lengths)] / bytes - shape % 11;
            check_result_edges(&problem, count, shape);
        }
        free_problem(&problem);
    }
}

static void check_copy(const char *original, size_t bytes, size_t shape) {
    struct guarded buffers[MAX_DESTINATIONS];
    struct reduce_destination destinations[MAX_DESTINATIONS];
    const int made = make_destinations(shape, bytes, 1, buffers, destinations);
    kernels->copy(before_unreadable_page(original, bytes), destinations, made, bytes);
    reduce_fence();
    for (int i = 0; i < made; i++) {
        CHECK_THAT(memcmp(buffers[i].data, original, bytes) == 0,
                   "copy %d of %zu bytes differs, in shape %zu", i, bytes, shape);
        check_and_free_guarded(buffers[i]);
    }
}

static void copies(void) {
    const size_t longest = 32 * KIB;
    char *original = allocate(longest);
    reference_fill(original, longest, RONDO_UINT8, 1);
    for (size_t bytes = 0; bytes < 700; bytes++) {
        for (size_t shape = bytes * 11; shape < bytes * 11 + 12; shape++) {
            check_copy(original, bytes, shape);
        }
    }
    for (size_t shape = 0; shape < 450; shape++) {
        check_copy(original, longest - shape % 17, shape);
        /* Around the sizes at which a copy starts to stream, and to take two halves in turn. */
        check_copy(original, 2 * KIB - 3 + shape % 331, shape);
        check_copy(original, 16 * KIB - 3 + shape % 331, shape);
    }
    free(original);
}

#define FOR_EACH_CHECK(X, name, isa)                                                               \
    X(name, isa, edges)                                                                            \
    X(name, isa, long_sums)                                                                        \
    X(name, isa, copies)

MAIN_FOR_EACH_ISA
