#include "util/types.h"

_Static_assert((int)OP_SUM == RONDO_SUM && (int)OP_PROD == RONDO_PROD && (int)OP_MAX == RONDO_MAX &&
                   (int)OP_MIN == RONDO_MIN && (int)OP_AVG == RONDO_AVG,
               "built-in operators keep their public values");

#define CHECK_PLACE(constant, ...)                                                                 \
    _Static_assert((int)PLACE_OF_##constant == (int)(constant),                                    \
                   "the rows of FOR_EACH_TYPE are in the order of their constants");

FOR_EACH_TYPE(CHECK_PLACE)

#define INFO_ROW(constant, name, ...) [constant] = {#name, __VA_ARGS__},
#define NAME_ROW(constant, name) [constant] = #name,

const struct type_info type_table[TYPE_COUNT] = {FOR_EACH_TYPE(INFO_ROW)};
const struct kind_info kind_table[KIND_COUNT] = {FOR_EACH_KIND(INFO_ROW)};
const char *const op_names[OP_COUNT] = {FOR_EACH_OP(NAME_ROW)};

static bool is_bitwise(enum op op) {
    return op == OP_AND || op == OP_OR || op == OP_XOR;
}

bool type_takes_op(rondo_type type, enum op op) {
    if (type_is_complex(type)) {
        return op == OP_SUM || op == OP_PROD || op == OP_AVG;
    }
    if (type == RONDO_BOOL) {
        return op != OP_AVG && op != OP_PREMUL_SUM;
    }
    return !is_bitwise(op) || !type_table[type].is_float;
}

struct lowered_op lower_op(rondo_type type, enum op op) {
    if (is_bitwise(op)) {
        return (struct lowered_op){RONDO_UINT8, op};
    }
    if (type == RONDO_BOOL && op != OP_COPY) {
        return (struct lowered_op){RONDO_UINT8, op == OP_SUM || op == OP_MAX ? OP_OR : OP_AND};
    }
    if (type_is_complex(type) && (op == OP_SUM || op == OP_AVG)) {
        return (struct lowered_op){type == RONDO_COMPLEX64 ? RONDO_FLOAT32 : RONDO_FLOAT64, op};
    }
    return (struct lowered_op){type, op};
}

double kind_bus_factor(enum kind kind, int rank_count) {
    const double others = (rank_count - 1.0) / rank_count;
    if (kind == KIND_ALL_REDUCE) {
        return 2 * others;
    }
    const bool has_blocks = kind_table[kind].input == EXTENT_COUNT_PER_RANK ||
                            kind_table[kind].output == EXTENT_COUNT_PER_RANK;
    return has_blocks ? others : 1;
}
