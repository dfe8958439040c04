/*
 * The one hash table. It holds pointers to items that the caller owns, grows and shrinks with them,
 * and starts as zeros. The caller keeps two calls from overlapping.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* FNV-1a. It tells things apart, and keeps no secrets. */
static inline uint64_t hash_bytes(uint64_t seed, const void *bytes, size_t count) {
    uint64_t hash = seed ^ UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < count; i++) {
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * UINT64_C(0x100000001b3);
    }
    return hash;
}

static inline uint64_t hash_text(const char *text) {
    return hash_bytes(0, text, strlen(text));
}

struct hash_table {
    struct hash_cell *cells;
    size_t capacity; /* a power of two, or 0 */
    size_t count;
};

/*
 * Gives the item with this hash that matches the key, or NULL. A key of up to 64 bits can serve as
 * its own hash, and then `matches` is NULL.
 */
void *hash_table_find(const struct hash_table *table, uint64_t hash,
                      bool (*matches)(const void *item, const void *key), const void *key);

/* The item is not NULL. False if memory is short. */
bool hash_table_add(struct hash_table *table, uint64_t hash, void *item);

/* The item is in the table, with this hash. */
void hash_table_remove(struct hash_table *table, uint64_t hash, const void *item);

/* Gives each item once and then NULL, if the cursor starts at 0 and the table does not change. */
void *hash_table_next(const struct hash_table *table, size_t *cursor);

/* Empties the table. The items are left alone. */
void hash_table_free(struct hash_table *table);
