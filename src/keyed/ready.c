#include "keyed/scheduler.h"

#include <stdlib.h>
#include <string.h>

/* It holds all that the order needs, so that sorting touches no use. */
struct ready_entry {
    int priority;
    uint64_t ready_batch;
    uint64_t shape_class;
    uint64_t turn;
    struct use *use;
};

/* Of those that became ready together, the ones that could be fused come next to each other. */
static bool goes_before(const struct ready_entry *a, const struct ready_entry *b) {
    if (a->priority != b->priority) {
        return a->priority > b->priority;
    }
    if (a->ready_batch != b->ready_batch) {
        return a->ready_batch < b->ready_batch;
    }
    return a->shape_class != b->shape_class ? a->shape_class < b->shape_class : a->turn < b->turn;
}

static void move_to_front(struct ready *ready) {
    if (ready->first > 0) {
        ready->end -= ready->first;
        memmove(ready->entries, ready->entries + ready->first, ready->end * sizeof *ready->entries);
        ready->first = 0;
    }
}

static void insert(struct ready *ready, struct ready_entry entry) {
    if (!ready->is_heap && ready->end > 0 && goes_before(&entry, &ready->entries[ready->end - 1])) {
        move_to_front(ready); /* a sorted array is a heap */
        ready->is_heap = true;
    }
    size_t place = ready->end++;
    while (ready->is_heap && place > 0 && goes_before(&entry, &ready->entries[(place - 1) / 2])) {
        ready->entries[place] = ready->entries[(place - 1) / 2];
        place = (place - 1) / 2;
    }
    ready->entries[place] = entry;
}

static rondo_status make_room(struct ready *ready) {
    move_to_front(ready);
    if (!MAKE_ROOM(ready->entries, ready->capacity, max_size(2 * ready->end, 64))) {
        return fail_no_memory("the keys that are ready");
    }
    return RONDO_OK;
}

rondo_status ready_push(struct ready *ready, struct use *use) {
    if (ready->end == ready->capacity) {
        RETURN_IF_FAILED(make_room(ready));
    }
    insert(ready, (struct ready_entry){.priority = use->priority,
                                       .ready_batch = use->ready_batch,
                                       .shape_class = shape_class(&use->shape),
                                       .turn = ready->pushes++,
                                       .use = use});
    return RONDO_OK;
}

struct use *ready_peek(const struct ready *ready, size_t ahead) {
    return ready->first + ahead < ready->end ? ready->entries[ready->first + ahead].use : NULL;
}

static void remove_top_of_heap(struct ready *ready) {
    struct ready_entry *entries = ready->entries;
    const struct ready_entry last = entries[--ready->end];
    size_t place = 0;
    for (size_t child = 1; child < ready->end; child = 2 * place + 1) {
        child += child + 1 < ready->end && goes_before(&entries[child + 1], &entries[child]);
        if (!goes_before(&entries[child], &last)) {
            break;
        }
        entries[place] = entries[child];
        place = child;
    }
    entries[place] = last;
}

static void make_empty(struct ready *ready) {
    ready->first = 0;
    ready->end = 0;
    ready->is_heap = false;
}

struct use *ready_pop(struct ready *ready) {
    struct use *use = ready_peek(ready, 0);
    if (ready->end - ready->first <= 1) {
        make_empty(ready);
    } else if (ready->is_heap) {
        remove_top_of_heap(ready);
    } else {
        ready->first++;
    }
    return use;
}

void ready_remove_scope(struct ready *ready, uint32_t scope) {
    const struct ready before = *ready;
    make_empty(ready);
    for (size_t i = before.first; i < before.end; i++) {
        if (ready->entries[i].use->key->scope != scope) {
            insert(ready, ready->entries[i]);
        }
    }
}

void ready_free(struct ready *ready) {
    free(ready->entries);
    *ready = (struct ready){0};
}
