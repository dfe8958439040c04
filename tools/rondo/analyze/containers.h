/*
 * Growable arrays, and sets of names. The analyser is part of the command, not of the library, so
 * it ends the process with a message when memory runs out.
 */
#pragma once

#include "util/hash_table.h"

#include <stddef.h>
#include <stdlib.h>

/* All zeros is an empty array. The first form declares a struct with this tag. */
#define NAMED_ARRAY(tag, type)                                                                     \
    struct tag {                                                                                   \
        type *items;                                                                               \
        size_t count;                                                                              \
        size_t capacity;                                                                           \
    }
#define ARRAY(type) NAMED_ARRAY(, type)

#define ITEM_BYTES(array) sizeof(__typeof__(*(array)->items))

#define ARRAY_RESERVE(array, more)                                                                 \
    ((array)->items =                                                                              \
         reserve((array)->items, &(array)->capacity, (array)->count + (more), ITEM_BYTES(array)))

/* The item must not refer to the array. */
#define ARRAY_ADD(array, ...)                                                                      \
    (ARRAY_RESERVE(array, 1), (array)->items[(array)->count++] = (__VA_ARGS__))

#define ARRAY_SORT(array, compare) sort((array)->items, (array)->count, ITEM_BYTES(array), compare)

/* The item that compares as equal to the key, or NULL. The array is sorted. */
#define ARRAY_SEARCH(array, key, compare)                                                          \
    ((array)->count > 0 ? bsearch(key, (array)->items, (array)->count, ITEM_BYTES(array), compare) \
                        : NULL)

/* Gives back the room for growth. */
#define ARRAY_TRIM(array)                                                                          \
    ((array)->count > 0                                                                            \
         ? (void)((array)->items = allocated(reallocarray(                                         \
                      (array)->items, (array)->capacity = (array)->count, ITEM_BYTES(array))))     \
         : (void)0)

#define ARRAY_FREE(array)                                                                          \
    (free((array)->items), (array)->items = NULL, (array)->count = (array)->capacity = 0)

#define FOR_EACH(item, array)                                                                      \
    for (__typeof__(*(array)->items) *item = (array)->items;                                       \
         item && item < (array)->items + (array)->count; item++)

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

/* As qsort, but quick for what is in order already, as much of a trace is. */
void sort(void *items, size_t count, size_t item_bytes, int (*compare)(const void *, const void *));

static inline void *reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    return items && needed <= *capacity ? items : grow(items, capacity, needed, item_bytes);
}

/* Sentences for the user. */
NAMED_ARRAY(messages, char *);

void add_message(struct messages *messages, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void messages_free(struct messages *messages);

static inline bool starts_with(const char *text, const char *prefix) {
    while (*prefix && *text == *prefix) {
        text++;
        prefix++;
    }
    return !*prefix;
}

/* Keeps one copy of each string, and numbers them from 0 in order of first sight. */
struct names {
    ARRAY(char *) texts;
    struct hash_table table; /* of struct name */
};

uint32_t names_add(struct names *names, const char *text);
bool names_have(const struct names *names, const char *text);
void names_free(struct names *names);

static inline const char *names_text(const struct names *names, uint32_t name) {
    return names->texts.items[name];
}
