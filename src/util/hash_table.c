/* Open addressing with linear probing. At most half of the cells are in use. */
#include "util/hash_table.h"

#include <stdlib.h>

enum {
    LEAST_CAPACITY = 16
};

struct hash_cell {
    uint64_t hash;
    void *item; /* NULL in a free cell */
};

/* The product's top bits depend on all of the hash, which may be an aligned address. */
static size_t home_of(const struct hash_table *table, uint64_t hash) {
    const uint64_t golden_ratio = UINT64_C(0x9e3779b97f4a7c15);
    return hash * golden_ratio >> (64 - __builtin_ctzll(table->capacity));
}

static size_t after(const struct hash_table *table, size_t index) {
    return (index + 1) & (table->capacity - 1);
}

static void place(struct hash_table *table, struct hash_cell cell) {
    size_t index = home_of(table, cell.hash);
    while (table->cells[index].item) {
        index = after(table, index);
    }
    table->cells[index] = cell;
}

static bool resize(struct hash_table *table, size_t capacity) {
    struct hash_table resized = {calloc(capacity, sizeof *resized.cells), capacity, table->count};
    if (!resized.cells) {
        return false;
    }
    for (size_t i = 0; i < table->capacity; i++) {
        if (table->cells[i].item) {
            place(&resized, table->cells[i]);
        }
    }
    free(table->cells);
    *table = resized;
    return true;
}

void *hash_table_find(const struct hash_table *table, uint64_t hash,
                      bool (*matches)(const void *item, const void *key), const void *key) {
    if (table->count == 0) {
        return NULL;
    }
    for (size_t i = home_of(table, hash); table->cells[i].item; i = after(table, i)) {
        const struct hash_cell *cell = &table->cells[i];
        if (cell->hash == hash && (!matches || matches(cell->item, key))) {
            return cell->item;
        }
    }
    return NULL;
}

bool hash_table_add(struct hash_table *table, uint64_t hash, void *item) {
    if (2 * table->count >= table->capacity &&
        !resize(table, table->capacity ? 2 * table->capacity : LEAST_CAPACITY)) {
        return false;
    }
    place(table, (struct hash_cell){hash, item});
    table->count++;
    return true;
}

void hash_table_remove(struct hash_table *table, uint64_t hash, const void *item) {
    size_t index = home_of(table, hash);
    while (table->cells[index].item != item) {
        index = after(table, index);
    }
    table->cells[index].item = NULL;
    table->count--;
    /* A search ends at a free cell, so the items that were placed past this one move up. */
    for (index = after(table, index); table->cells[index].item; index = after(table, index)) {
        const struct hash_cell cell = table->cells[index];
        table->cells[index].item = NULL;
        place(table, cell);
    }
    if (table->capacity > LEAST_CAPACITY && 8 * table->count < table->capacity) {
        resize(table, table->capacity / 2);
    }
}

void *hash_table_next(const struct hash_table *table, size_t *cursor) {
    while (*cursor < table->capacity) {
        void *item = table->cells[(*cursor)++].item;
        if (item) {
            return item;
        }
    }
    return NULL;
}

void hash_table_free(struct hash_table *table) {
    free(table->cells);
    *table = (struct hash_table){0};
}
