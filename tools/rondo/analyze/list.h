/*
 * Growable arrays. The analyser is part of the command, not of the library, so it ends the process
 * with a message when memory runs out.
 */
#ifndef RONDO_ANALYZE_LIST_H
#define RONDO_ANALYZE_LIST_H

#include <stddef.h>
#include <stdlib.h>

/* All zeros is an empty list. */
#define LIST(type)                                                                                 \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count;                                                                              \
        size_t capacity;                                                                           \
    }

#define ITEM_BYTES(list) sizeof(__typeof__(*(list)->items))

#define LIST_RESERVE(list, more)                                                                   \
    ((list)->items =                                                                               \
         reserve((list)->items, &(list)->capacity, (list)->count + (more), ITEM_BYTES(list)))

/* The item must not refer to the list. */
#define LIST_ADD(list, ...) (LIST_RESERVE(list, 1), (list)->items[(list)->count++] = (__VA_ARGS__))

#define LIST_SORT(list, compare)                                                                   \
    ((list)->count > 1 ? qsort((list)->items, (list)->count, ITEM_BYTES(list), compare) : (void)0)

#define LIST_FREE(list)                                                                            \
    (free((list)->items), (list)->items = NULL, (list)->count = (list)->capacity = 0)

#define FOR_EACH(item, list)                                                                       \
    for (__typeof__(*(list)->items) *item = (list)->items;                                         \
         item && item < (list)->items + (list)->count; item++)

/* For comparison functions: returns from the caller if this key decides the order. */
#define ORDER_BY(left, right)                                                                      \
    do {                                                                                           \
        if ((left) != (right)) {                                                                   \
            return (left) < (right) ? -1 : 1;                                                      \
        }                                                                                          \
    } while (0)

/* Takes what an allocating function returned. */
void *allocated(void *memory) __attribute__((returns_nonnull));

#define NEW(type) ((type *)allocated(calloc(1, sizeof(type))))

void *grow(void *items, size_t *capacity, size_t needed, size_t item_bytes)
    __attribute__((returns_nonnull));

static inline void *reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    return items && needed <= *capacity ? items : grow(items, capacity, needed, item_bytes);
}

/* Sentences for the user. */
struct notes {
    char **items;
    size_t count;
    size_t capacity;
};

void note(struct notes *notes, const char *format, ...) __attribute__((format(printf, 2, 3)));
void notes_free(struct notes *notes);

#endif
