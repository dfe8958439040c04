#include "support/contract.h"

#include "support/capture.h"
#include "support/reference.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MOST_RANKS = 9,
    ROW_BYTES = CONTRACT_COUNT * sizeof(uint64_t),
    SPECIAL_COUNT = 13,
    SEATING_COUNT = 3,
    LINE_BYTES = 80
};

const int contract_sizes[CONTRACT_SIZE_COUNT] = {2, 3, 5, MOST_RANKS};

static const struct {
    const char *name;
    int mantissa_bits; /* 0 for an integer */
} types[] = {
    {"int8", 0},     {"uint8", 0},    {"int32", 0},       {"uint32", 0},
    {"int64", 0},    {"uint64", 0},   {"float16", 10},    {"float32", 23},
    {"float64", 52}, {"bfloat16", 7}, {"float8_e4m3", 3}, {"float8_e5m2", 2},
};

_Static_assert(LENGTH(types) == REFERENCE_TYPE_COUNT, "each type has an entry in types");

static const char *const op_names[REFERENCE_OP_COUNT] = {"sum", "prod", "max",
                                                         "min", "avg",  "premul_sum"};

enum route {
    ROUTE_ALL_REDUCE,
    ROUTE_IN_PIECES,
    ROUTE_REDUCE,
    ROUTE_REDUCE_SCATTER,
    ROUTE_COUNT
};

static const char *const route_names[ROUTE_COUNT] = {"all_reduce", "all_reduce in pieces", "reduce",
                                                     "reduce_scatter"};

/* Shared with the ranks. A result that is spread over them is put together in rank 0's row. */
struct results {
    char rows[REFERENCE_TYPE_COUNT][REFERENCE_OP_COUNT][ROUTE_COUNT][MOST_RANKS][ROW_BYTES];
};

/* ---- Inputs ---- */

static uint64_t special_value(rondo_type type, size_t which) {
    const uint64_t sign = UINT64_C(1) << (8 * reference_type_bytes(type) - 1);
    const uint64_t smallest_normal = UINT64_C(1) << types[type].mantissa_bits;
    const uint64_t top_exponent = sign - smallest_normal;
    const uint64_t one = top_exponent >> 1 & top_exponent;
    /* For an integer, and for e4m3 with its lack of infinities, some are merely extreme. */
    const uint64_t values[SPECIAL_COUNT] = {
        0,
        sign,
        top_exponent, /* infinity */
        sign | top_exponent,
        sign - 1,                /* a quiet NaN */
        sign | top_exponent | 1, /* a signalling one */
        1,                       /* the smallest subnormal */
        sign | (smallest_normal - 1),
        smallest_normal,
        top_exponent - 1, /* the largest finite value */
        sign | (top_exponent - 1),
        one,
        sign | one,
    };
    return values[which];
}

/* It opens with every pair of special values, seated among the ranks in several ways. */
static void fill_input(char *input, rondo_type type, int rank, int size) {
    const size_t bytes = reference_type_bytes(type);
    reference_fill(input, CONTRACT_COUNT, type, (uint64_t)rank);
    const bool has_first[SEATING_COUNT] = {rank == 0, rank == size - 1, rank % 2 == 0};
    for (size_t seating = 0; seating < SEATING_COUNT; seating++) {
        for (size_t first = 0; first < SPECIAL_COUNT; first++) {
            for (size_t second = 0; second < SPECIAL_COUNT; second++) {
                const uint64_t bits = special_value(type, has_first[seating] ? first : second);
                memcpy(input, &bits, bytes);
                input += bytes;
            }
        }
    }
}

/* The first element of a fill is always an ordinary number. */
static void fill_scalar(void *scalar, rondo_type type, int rank) {
    reference_fill(scalar, 1, type, MOST_RANKS + (uint64_t)rank);
}

/* ---- The file ---- */

static void format_line(char *line, rondo_type type, int op, int size, const void *result) {
    snprintf(line, LINE_BYTES, "%-11s %-10s %d %016" PRIx64 "\n", types[type].name, op_names[op],
             size, reference_hash(result, CONTRACT_COUNT, type));
}

static void write_line(FILE *file, rondo_type type, int op, int size) {
    static char inputs[MOST_RANKS][ROW_BYTES];
    static char result[ROW_BYTES];
    const void *starts[MOST_RANKS];
    char scalars[MOST_RANKS * sizeof(uint64_t)];
    for (int rank = 0; rank < size; rank++) {
        fill_input(inputs[rank], type, rank, size);
        fill_scalar(scalars + (size_t)rank * reference_type_bytes(type), type, rank);
        starts[rank] = inputs[rank];
    }
    reference_reduce(result, starts, size, CONTRACT_COUNT, type, op, scalars);
    char line[LINE_BYTES];
    format_line(line, type, op, size, result);
    fputs(line, file);
}

void contract_write(FILE *file) {
    fputs("# The bit contract: type, operator, rank count, and the hash of the result.\n"
          "# All NaNs hash alike. The inputs are those of tests/support/contract.c.\n"
          "# The scalar reference wrote this file, and can write it again:\n"
          "#     build/tests/api_hashes --write > " CONTRACT_FILE "\n",
          file);
    for (int type = 0; type < REFERENCE_TYPE_COUNT; type++) {
        for (int op = 0; op < REFERENCE_OP_COUNT; op++) {
            for (size_t i = 0; i < CONTRACT_SIZE_COUNT; i++) {
                write_line(file, (rondo_type)type, op, contract_sizes[i]);
            }
        }
    }
}

/* ---- The ranks ---- */

/* In place, in pieces that grow from one element, so that each protocol gets some. */
static void all_reduce_in_pieces(const struct rank *rank, char *data, rondo_type type,
                                 rondo_op op) {
    size_t left = CONTRACT_COUNT;
    for (size_t piece = 1; left > 0; piece *= 5) {
        const size_t count = piece < left ? piece : left;
        CHECK_OK(rondo_all_reduce(rank->comm, data, data, count, type, op, rank->stream));
        data += count * reference_type_bytes(type);
        left -= count;
    }
}

static void compute(struct rank *rank, const char *contents, rondo_type type, rondo_op op, int root,
                    char rows[ROUTE_COUNT][MOST_RANKS][ROW_BYTES]) {
    struct workspace *workspace = &rank->workspace;
    const size_t bytes = CONTRACT_COUNT * reference_type_bytes(type);
    const size_t block_count = CONTRACT_COUNT / (size_t)rank->size;
    const size_t block_bytes = bytes / (size_t)rank->size;
    const size_t misalignment = (size_t)rank->rank * reference_type_bytes(type);
    workspace->used = 0;
    char *input = workspace_take(workspace, bytes);
    char *outputs[ROUTE_COUNT];
    for (int route = 0; route < ROUTE_COUNT; route++) {
        outputs[route] = workspace_take(workspace, misalignment + bytes) + misalignment;
    }
    workspace_copy(workspace, input, contents, bytes);
    workspace_copy(workspace, outputs[ROUTE_IN_PIECES], contents, bytes);

    CHECK_OK(rondo_all_reduce(rank->comm, input, outputs[ROUTE_ALL_REDUCE], CONTRACT_COUNT, type,
                              op, rank->stream));
    all_reduce_in_pieces(rank, outputs[ROUTE_IN_PIECES], type, op);
    CHECK_OK(rondo_reduce(rank->comm, input, outputs[ROUTE_REDUCE], CONTRACT_COUNT, type, op, root,
                          rank->stream));
    CHECK_OK(rondo_reduce_scatter(rank->comm, input, outputs[ROUTE_REDUCE_SCATTER], block_count,
                                  type, op, rank->stream));
    rank_synchronize(rank);

    for (int route = ROUTE_ALL_REDUCE; route <= ROUTE_IN_PIECES; route++) {
        workspace_copy(workspace, rows[route][rank->rank], outputs[route], bytes);
    }
    if (rank->rank == root) {
        workspace_copy(workspace, rows[ROUTE_REDUCE][0], outputs[ROUTE_REDUCE], bytes);
    }
    workspace_copy(workspace, rows[ROUTE_REDUCE_SCATTER][0] + (size_t)rank->rank * block_bytes,
                   outputs[ROUTE_REDUCE_SCATTER], block_bytes);
}

void contract_compute(struct rank *rank) {
    struct results *results = (struct results *)rank->argument;
    for (int index = 0; index < REFERENCE_TYPE_COUNT; index++) {
        const rondo_type type = (rondo_type)index;
        char input[ROW_BYTES];
        fill_input(input, type, rank->rank, rank->size);
        uint64_t scalar;
        fill_scalar(&scalar, type, rank->rank);
        rondo_op premul_sum;
        CHECK_OK(rondo_op_create_premul_sum(rank->comm, &premul_sum, &scalar, type, 0));
        for (int op = 0; op < REFERENCE_OP_COUNT; op++) {
            compute(rank, input, type, op == REFERENCE_PREMUL_SUM ? premul_sum : op,
                    (index + op) % rank->size, results->rows[type][op]);
        }
        CHECK_OK(rondo_op_destroy(rank->comm, premul_sum));
    }
}

static void check_result(const char *hashes, const struct results *results, rondo_type type, int op,
                         enum route route, int size) {
    const char(*rows)[ROW_BYTES] = results->rows[type][op][route];
    char line[LINE_BYTES];
    format_line(line, type, op, size, rows[0]);
    CHECK_THAT(strstr(hashes, line), "%s gave what is not in %s: %s", route_names[route],
               CONTRACT_FILE, line);
    for (int rank = 1; route <= ROUTE_IN_PIECES && rank < size; rank++) {
        CHECK_THAT(memcmp(rows[rank], rows[0], CONTRACT_COUNT * reference_type_bytes(type)) == 0,
                   "%s gave ranks 0 and %d different bits: %s", route_names[route], rank, line);
    }
}

void contract_check(struct job job) {
    const char *hashes = text_of_file(CONTRACT_FILE);
    struct results *results =
        mmap(NULL, sizeof *results, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(results != MAP_FAILED && job.size <= MOST_RANKS);
    job.argument = results;
    job.workspace_bytes = (size_t)2 * (ROUTE_COUNT + 1) * ROW_BYTES;
    run_job(&job);
    for (int type = 0; type < REFERENCE_TYPE_COUNT; type++) {
        for (int op = 0; op < REFERENCE_OP_COUNT; op++) {
            for (int route = 0; route < ROUTE_COUNT; route++) {
                check_result(hashes, results, (rondo_type)type, op, (enum route)route, job.size);
            }
        }
    }
    munmap(results, sizeof *results);
}

void try_ones_beside_256(struct rank *rank) {
    enum {
        RANKS = 9,
        COUNT = RANKS * 500,
        BFLOAT16_ONE = 0x3f80,
        BFLOAT16_256 = 0x4380,
        BFLOAT16_264 = 0x4384
    };
    CHECK_EQUAL(rank->size, RANKS);
    uint16_t values[COUNT];
    char *data = workspace_take(&rank->workspace, sizeof values);
    static const size_t counts[] = {RANKS, COUNT};
    for (size_t turn = 0; turn < LENGTH(counts); turn++) {
        for (int i = 0; i < COUNT; i++) {
            values[i] = i % RANKS == rank->rank ? BFLOAT16_256 : BFLOAT16_ONE;
        }
        workspace_copy(&rank->workspace, data, values, sizeof values);
        CHECK_OK(rondo_all_reduce(rank->comm, data, data, counts[turn], RONDO_BFLOAT16, RONDO_SUM,
                                  rank->stream));
        rank_synchronize(rank);
        workspace_copy(&rank->workspace, values, data, sizeof values);
        for (size_t i = 0; i < counts[turn]; i++) {
            CHECK_EQUAL(values[i], BFLOAT16_264);
        }
    }
}
