/* The hash table, against a plain array of flags. */
#include "support/harness.h"
#include "util/hash_table.h"

enum {
    ITEM_COUNT = 5000
};

static bool is_held[ITEM_COUNT];

static bool is_same(const void *item, const void *key) {
    return item == key;
}

static void check_contents(const struct hash_table *table, size_t distinct_hashes) {
    size_t held_count = 0;
    for (size_t i = 0; i < ITEM_COUNT; i++) {
        const void *found = hash_table_find(table, i % distinct_hashes, is_same, &is_held[i]);
        CHECK(found == (is_held[i] ? &is_held[i] : NULL));
        held_count += is_held[i];
    }
    size_t cursor = 0;
    size_t visited = 0;
    for (const bool *item; (item = hash_table_next(table, &cursor)); visited++) {
        CHECK(*item);
    }
    CHECK_EQUAL(visited, held_count);
    CHECK_EQUAL(table->count, held_count);
}

static void toggle(struct hash_table *table, size_t index, size_t distinct_hashes) {
    if (is_held[index]) {
        hash_table_remove(table, index % distinct_hashes, &is_held[index]);
    } else {
        CHECK(hash_table_add(table, index % distinct_hashes, &is_held[index]));
    }
    is_held[index] = !is_held[index];
}

static void fill_and_drain(size_t distinct_hashes) {
    struct hash_table table = {0};
    uint64_t random = 1;
    for (int change = 0; change < 4 * ITEM_COUNT; change++) {
        random = random * UINT64_C(6364136223846793005) + 1;
        toggle(&table, (random >> 33) % ITEM_COUNT, distinct_hashes);
        if (change % 1000 == 0) {
            check_contents(&table, distinct_hashes);
        }
    }
    for (size_t i = 0; i < ITEM_COUNT; i++) {
        if (is_held[i]) {
            toggle(&table, i, distinct_hashes);
        }
    }
    check_contents(&table, distinct_hashes);
    CHECK(table.capacity <= 16);
    hash_table_free(&table);
}

static void it_grows_and_shrinks_with_its_items(void) {
    fill_and_drain(ITEM_COUNT);
}

static void items_may_share_a_hash(void) {
    fill_and_drain(300);
}

static void a_number_is_its_own_hash(void) {
    struct hash_table table = {0};
    CHECK(hash_table_add(&table, 4096, &is_held[1]));
    CHECK(hash_table_add(&table, 0, &is_held[2]));
    CHECK(hash_table_find(&table, 4096, NULL, NULL) == &is_held[1]);
    CHECK(hash_table_find(&table, 0, NULL, NULL) == &is_held[2]);
    CHECK(!hash_table_find(&table, 8192, NULL, NULL));
    hash_table_free(&table);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(it_grows_and_shrinks_with_its_items),
        CASE(items_may_share_a_hash),
        CASE(a_number_is_its_own_hash),
    };
    return RUN_CASES(cases, argc, argv);
}
