#include "base/types.h"

_Static_assert((int)OP_SUM == RONDO_SUM && (int)OP_PROD == RONDO_PROD && (int)OP_MAX == RONDO_MAX &&
                   (int)OP_MIN == RONDO_MIN && (int)OP_AVG == RONDO_AVG,
               "built-in operators keep their public values");

#define INFO_ROW(constant, name, ...) [constant] = {#name, __VA_ARGS__},
#define NAME_ROW(constant, name) [constant] = #name,

const struct type_info type_table[TYPE_COUNT] = {FOR_EACH_TYPE(INFO_ROW)};
const struct kind_info kind_table[KIND_COUNT] = {FOR_EACH_KIND(INFO_ROW)};
const char *const op_names[OP_COUNT] = {FOR_EACH_OP(NAME_ROW)};
