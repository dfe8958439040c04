/* The uses that can be launched, in the order of their launch. */
#ifndef RONDO_KEYED_READY_H
#define RONDO_KEYED_READY_H

#include "keyed/keys.h"

/* Uses mostly become ready in order. So it is a queue, and a heap only once one has not. */
struct ready {
    struct ready_entry *entries;
    size_t first; /* 0 in a heap */
    size_t end;
    size_t capacity;
    bool is_heap;
    uint64_t pushes;
};

rondo_status ready_push(struct ready *ready, struct use *use);

/* These give NULL if there is none. Beyond the next, it is only a guess at what will follow. */
struct use *ready_peek_ahead(const struct ready *ready, size_t ahead);
struct use *ready_pop(struct ready *ready);

static inline struct use *ready_peek(const struct ready *ready) {
    return ready_peek_ahead(ready, 0);
}

void ready_remove_scope(struct ready *ready, uint32_t scope);
void ready_free(struct ready *ready);

/* Equal for shapes that differ in nothing but their counts. */
static inline uint64_t shape_class(const struct shape *shape) {
    return (uint64_t)shape->root << 32 | (uint64_t)shape->is_uneven << 24 |
           (uint64_t)shape->kind << 16 | (uint64_t)shape->type << 8 | shape->op;
}

#endif
