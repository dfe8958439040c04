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

struct hash_cell {
    uint64_t hash;
    void *item; /* NULL in a free cell */
};

struct hash_table {
    struct hash_cell *cells;
    size_t capacity; /* a power of two, or 0 */
    size_t count;
};

/* The product's top bits depend on all of the hash, which may be an aligned address. */
static inline size_t hash_table_home(const struct hash_table *table, uint64_t hash) {
    const uint64_t golden_ratio = UINT64_C(0x9e3779b97f4a7c15);
    return hash * golden_ratio >> (64 - __builtin_ctzll(table->capacity));
}

static inline size_t hash_table_after(const struct hash_table *table, size_t index) {
    return (index + 1) & (table->capacity - 1);
}

/*
 * Gives the item with this hash that matches the key, or NULL. A key of up to 64 bits can serve as
 * its own hash, and then `matches` is NULL.
 */
static inline void *hash_table_find(const struct hash_table *table, uint64_t hash,
                                    bool (*matches)(const void *item, const void *key),
                                    const void *key) {
    if (table->count == 0) {
        return NULL;
    }
    for (size_t i = hash_table_home(table, hash); table->cells[i].item;
         i = hash_table_after(table, i)) {
        const struct hash_cell *cell = &table->cells[i];
        if (cell->hash == hash && (!matches || matches(cell->item, key))) {
            return cell->item;
        }
    }
    return NULL;
}

/* The item is not NULL. False if memory is short. */
bool hash_table_add(struct hash_table *table, uint64_t hash, void *item);

/* The item is in the table, with this hash. */
void hash_table_remove(struct hash_table *table, uint64_t hash, const void *item);

/* Gives each item once and then NULL, if the cursor starts at 0 and the table does not change. */
void *hash_table_next(const struct hash_table *table, size_t *cursor);

/* Empties the table. The items are left alone. */
void hash_table_free(struct hash_table *table);
