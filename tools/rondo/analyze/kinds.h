/* What a name in a trace says about communication. */
#ifndef RONDO_ANALYZE_KINDS_H
#define RONDO_ANALYZE_KINDS_H

#include "rondo/analyze/model.h"
#include "util/types.h"

#include <regex.h>

/* Beyond those of enum kind. */
enum {
    KIND_SEND_RECV = KIND_COUNT,
    KIND_OTHER
};

/* The user's, for more names that mean communication. */
NAMED_ARRAY(patterns, regex_t);

bool matches_pattern(const struct patterns *patterns, const char *name);

bool is_communication_kernel(const char *name);
bool is_paddle_communication(const char *operator_name);
bool is_xla_collective(const char *operation);

/* Traits with the kind that the name suggests, and nothing else known. */
struct traits traits_of_name(const char *name);

const char *kind_name(int kind);

/* The bytes of `count` elements, for a type as PyTorch or NCCL spell it; or UNKNOWN. */
int64_t bytes_of(int64_t count, const char *type);

/* UNKNOWN if either is, or if the product is absurd. */
int64_t multiply_sizes(int64_t a, int64_t b);

static inline bool starts_with(const char *text, const char *prefix) {
    while (*prefix && *text == *prefix) {
        text++;
        prefix++;
    }
    return !*prefix;
}

#endif
