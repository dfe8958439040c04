/* The uses that can be launched, as a heap in the order of their launch. */
#ifndef RONDO_KEYED_READY_H
#define RONDO_KEYED_READY_H

#include "keyed/keys.h"

struct ready {
    struct ready_entry *entries;
    size_t count;
    size_t capacity;
    uint64_t pushes;
};

rondo_status ready_push(struct ready *ready, struct use *use);

/* Both give NULL if there is none. */
struct use *ready_peek(const struct ready *ready);
struct use *ready_pop(struct ready *ready);

void ready_remove_scope(struct ready *ready, uint32_t scope);
void ready_free(struct ready *ready);

/* Equal for shapes that differ in nothing but their counts. */
static inline uint64_t shape_class(const struct shape *shape) {
    return (uint64_t)shape->root << 32 | (uint64_t)shape->is_uneven << 24 |
           (uint64_t)shape->kind << 16 | (uint64_t)shape->type << 8 | shape->op;
}

#endif
