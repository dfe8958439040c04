/* Times shuffled keyed all-reduces against the same calls in order, without keys. */
#include "rondo/arguments.h"
#include "rondo/bench/worker.h"
#include "util/clock.h"

#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: rondo run -n 2 rondo-keyed-bench [OPTIONS] [KEYS...]\n"
    "\n"
    "For each number of KEYS (1000 and 10000), each rank submits that many all-reduces in a\n"
    "random order of its own, and waits for them. A repeat is as long as its slowest rank.\n";

enum {
    MOST_REPEATS = 1000,
    MOST_SIZES = 16,
    NAME_BYTES = 40
};

struct bench {
    size_t bytes;
    int repeats;
    bool uses_new_names;
    bool is_unpinned;
    int key_counts[MOST_SIZES];
    int size_count;

    rondo_comm *comm;
    rondo_keyed *keyed;
    int rank;
    int rank_count;
    unsigned seed;
    int pass;
};

struct item {
    char name[NAME_BYTES];
    float *values;
    rondo_request *request;
};

static size_t value_count(const struct bench *bench) {
    return bench->bytes / sizeof(float);
}

static void prepare(struct bench *bench, struct item *items, float *memory, int count,
                    bool shuffles) {
    bench->pass += bench->uses_new_names;
    for (int i = 0; i < count; i++) {
        const int place = shuffles ? rand_r(&bench->seed) % (i + 1) : i;
        items[i] = items[place];
        snprintf(items[place].name, NAME_BYTES, "pass%d/layer%d/gradient", bench->pass, i);
        items[place].values = memory + (size_t)i * value_count(bench);
        for (size_t j = 0; j < value_count(bench); j++) {
            items[place].values[j] = (float)(i % 1000 + bench->rank);
        }
    }
}

static void verify(const struct bench *bench, const float *memory, int count) {
    const int n = bench->rank_count;
    for (size_t i = 0; i < (size_t)count * value_count(bench); i++) {
        const int expected = (int)(i / value_count(bench) % 1000) * n + n * (n - 1) / 2;
        if (memory[i] != (float)expected) {
            complain("rank %d has %g for %d at element %zu", bench->rank, (double)memory[i],
                     expected, i);
            exit(EXIT_FAILURE);
        }
    }
}

static void run_with_keys(const struct bench *bench, struct item *items, int count) {
    for (struct item *item = items; item < items + count; item++) {
        check_status(rondo_keyed_all_reduce(bench->keyed, &(rondo_key)RONDO_KEY_INIT(item->name),
                                            item->values, item->values, value_count(bench),
                                            RONDO_FLOAT32, RONDO_SUM, NULL, &item->request));
    }
    for (struct item *item = items; item < items + count; item++) {
        check_status(rondo_request_wait(item->request, RONDO_NO_TIMEOUT, 0));
        rondo_request_free(item->request);
    }
}

static void run_in_order(const struct bench *bench, const struct item *items, int count) {
    for (const struct item *item = items; item < items + count; item++) {
        check_status(rondo_all_reduce(bench->comm, item->values, item->values, value_count(bench),
                                      RONDO_FLOAT32, RONDO_SUM, NULL));
    }
}

static double time_once(struct bench *bench, struct item *items, float *memory, int count,
                        bool has_keys) {
    prepare(bench, items, memory, count, has_keys);
    check_status(rondo_barrier(bench->comm, NULL));
    const int64_t start = clock_now();
    if (has_keys) {
        run_with_keys(bench, items, count);
    } else {
        run_in_order(bench, items, count);
    }
    double microseconds = (double)(clock_now() - start) / MICROSECOND;
    check_status(rondo_all_reduce(bench->comm, &microseconds, &microseconds, 1, RONDO_FLOAT64,
                                  RONDO_MAX, NULL));
    verify(bench, memory, count);
    return microseconds;
}

/* The two ways alternate, so that a change in the machine's state meets both. */
static void measure(struct bench *bench) {
    static double times[MOST_SIZES][2][MOST_REPEATS + 1];
    int most = 1;
    for (int size = 0; size < bench->size_count; size++) {
        most = bench->key_counts[size] > most ? bench->key_counts[size] : most;
    }
    struct item *items = allocate_or_die((size_t)most, sizeof *items);
    float *memory = allocate_or_die((size_t)most, bench->bytes);
    for (int repeat = 0; repeat <= bench->repeats; repeat++) {
        for (int size = 0; size < bench->size_count; size++) {
            for (int has_keys = 0; has_keys < 2; has_keys++) {
                times[size][has_keys][repeat] =
                    time_once(bench, items, memory, bench->key_counts[size], has_keys);
            }
        }
    }
    if (bench->rank == 0) {
        printf("%8s  %12s  %14s  %17s\n", "keys", "keyed (us)", "a key (us)", "in order, a call");
    }
    for (int size = 0; bench->rank == 0 && size < bench->size_count; size++) {
        const int count = bench->key_counts[size];
        const double keyed = median(times[size][1] + 1, bench->repeats); /* less the warm-up */
        const double in_order = median(times[size][0] + 1, bench->repeats);
        printf("%8d  %12.0f  %14.3f  %17.3f\n", count, keyed, keyed / count, in_order / count);
    }
    free(items);
    free(memory);
}

static void parse_options(int argc, char **argv, struct bench *bench) {
    const struct flag flags[] = {
        {0, "bytes", SIZE(&bench->bytes), "of each all-reduce (1K)"},
        {0, "repeats", NUMBER("N", &bench->repeats, 1, MOST_REPEATS),
         "of which the median is shown (15)"},
        {0, "new-names", SWITCH(&bench->uses_new_names), "use no key twice"},
        {0, "unpinned", SWITCH(&bench->is_unpinned),
         "do not keep each rank, with its threads, on a CPU of its own"},
        {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
    if (argc - optind > MOST_SIZES || bench->bytes < sizeof(float)) {
        die(EXIT_USAGE, "give at most %d numbers of keys, and at least 4 bytes", MOST_SIZES);
    }
    bench->size_count = optind < argc ? argc - optind : bench->size_count;
    for (int i = optind; i < argc; i++) {
        bench->key_counts[i - optind] = integer_from("KEYS", argv[i], 1, 10000000);
    }
}

int main(int argc, char **argv) {
    struct bench bench = {
        .bytes = 1024, .repeats = 15, .key_counts = {1000, 10000}, .size_count = 2};
    parse_options(argc, argv, &bench);
    check_status(rondo_comm_create_from_environment(&bench.comm, RONDO_DEVICE_HOST, NULL));
    check_status(rondo_comm_keyed(bench.comm, &bench.keyed));
    check_status(rondo_comm_rank(bench.comm, &bench.rank));
    check_status(rondo_comm_size(bench.comm, &bench.rank_count));
    bench.seed = 1 + (unsigned)bench.rank;
    fatal_set_rank(bench.rank);
    if (!bench.is_unpinned) {
        /* The library's thread for keys starts later, and inherits the CPU. */
        pin_rank(bench.rank, bench.rank_count);
    }
    measure(&bench);
    check_status(rondo_comm_destroy(bench.comm));
    return EXIT_SUCCESS;
}
