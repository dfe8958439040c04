#include "keyed/ready.h"

#include <stdlib.h>

/* It holds all that the order needs, so that sorting touches no use. */
struct ready_entry {
    int priority;
    uint64_t wave;
    uint64_t shape_class;
    uint64_t turn;
    struct use *use;
};

/* Of those that became ready together, the ones that could be fused come next to each other. */
static bool goes_before(const struct ready_entry *a, const struct ready_entry *b) {
    if (a->priority != b->priority) {
        return a->priority > b->priority;
    }
    if (a->wave != b->wave) {
        return a->wave < b->wave;
    }
    return a->shape_class != b->shape_class ? a->shape_class < b->shape_class : a->turn < b->turn;
}

static void insert(struct ready *ready, struct ready_entry entry) {
    size_t place = ready->count++;
    while (place > 0 && goes_before(&entry, &ready->entries[(place - 1) / 2])) {
        ready->entries[place] = ready->entries[(place - 1) / 2];
        place = (place - 1) / 2;
    }
    ready->entries[place] = entry;
}

rondo_status ready_push(struct ready *ready, struct use *use) {
    if (ready->count == ready->capacity) {
        const size_t capacity = max_size(2 * ready->capacity, 64);
        struct ready_entry *entries = realloc(ready->entries, capacity * sizeof *entries);
        if (!entries) {
            return fail_no_memory("the keys that are ready");
        }
        ready->entries = entries;
        ready->capacity = capacity;
    }
    insert(ready, (struct ready_entry){.priority = use->priority,
                                       .wave = use->wave,
                                       .shape_class = shape_class(&use->shape),
                                       .turn = ready->pushes++,
                                       .use = use});
    return RONDO_OK;
}

struct use *ready_peek(const struct ready *ready) {
    return ready->count > 0 ? ready->entries[0].use : NULL;
}

struct use *ready_pop(struct ready *ready) {
    if (ready->count == 0) {
        return NULL;
    }
    struct ready_entry *entries = ready->entries;
    struct use *first = entries[0].use;
    const struct ready_entry last = entries[--ready->count];
    size_t place = 0;
    for (size_t child = 1; child < ready->count; child = 2 * place + 1) {
        child += child + 1 < ready->count && goes_before(&entries[child + 1], &entries[child]);
        if (!goes_before(&entries[child], &last)) {
            break;
        }
        entries[place] = entries[child];
        place = child;
    }
    entries[place] = last;
    for (size_t soon = 1; soon <= 2 && soon < ready->count; soon++) {
        prefetch_bytes(entries[soon].use, sizeof(struct use));
    }
    return first;
}

void ready_remove_scope(struct ready *ready, uint32_t scope) {
    const size_t count = ready->count;
    ready->count = 0;
    for (size_t i = 0; i < count; i++) {
        if (ready->entries[i].use->key->scope != scope) {
            insert(ready, ready->entries[i]);
        }
    }
}

void ready_free(struct ready *ready) {
    free(ready->entries);
    *ready = (struct ready){0};
}
