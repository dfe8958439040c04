/* Open addressing with linear probing. At most half of the cells are in use. */
#include "util/hash_table.h"

#include <stdlib.h>

enum {
    LEAST_CAPACITY = 16
};

static void place(struct hash_table *table, struct hash_cell cell) {
    size_t index = hash_table_home(table, cell.hash);
    while (table->cells[index].item) {
        index = hash_table_after(table, index);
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
    size_t index = hash_table_home(table, hash);
    while (table->cells[index].item != item || table->cells[index].hash != hash) {
        index = hash_table_after(table, index);
    }
    table->cells[index].item = NULL;
    table->count--;
    /* A search ends at a free cell, so the items that were placed past this one move up. */
    for (index = hash_table_after(table, index); table->cells[index].item;
         index = hash_table_after(table, index)) {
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
