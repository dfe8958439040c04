#include "keyed/scheduler.h"
#include "util/util.h"

#include <stdlib.h>
#include <string.h>

void keys_init(struct keys *keys, int rank_count) {
    *keys = (struct keys){.rank_count = rank_count};
    TAILQ_INIT(&keys->all);
    TAILQ_INIT(&keys->uses);
    TAILQ_INIT(&keys->spares);
}

static bool has_name(const void *key, const void *name) {
    return strcmp(((const struct key *)key)->name, name) == 0;
}

struct key *keys_find(const struct keys *keys, const struct key_ref *ref) {
    return hash_table_find(&keys->by_name, ref->hash, has_name, ref->name);
}

rondo_status keys_get(struct keys *keys, uint32_t scope, const struct key_ref *ref,
                      struct key **key) {
    *key = keys_find(keys, ref);
    if (*key) {
        return RONDO_OK;
    }
    struct key *made = malloc(sizeof *made + ref->length + 1);
    if (!made || !hash_table_add(&keys->by_name, ref->hash, made)) {
        free(made);
        return fail_no_memory("a key");
    }
    *made = (struct key){.hash = ref->hash, .scope = scope};
    memcpy(made->name, ref->name, ref->length + 1);
    TAILQ_INIT(&made->uses);
    TAILQ_INSERT_TAIL(&keys->all, made, in_table);
    *key = made;
    return RONDO_OK;
}

void keys_prefetch(const struct keys *keys, const uint64_t *hashes, int count) {
    const struct key *found[KEYS_AT_ONCE];
    for (int i = 0; i < count && keys->by_name.count > 0; i++) {
        __builtin_prefetch(&keys->by_name.cells[hash_table_home(&keys->by_name, hashes[i])]);
    }
    for (int i = 0; i < count; i++) {
        found[i] = hash_table_find(&keys->by_name, hashes[i], NULL, NULL);
        prefetch_bytes(found[i], found[i] ? sizeof *found[i] + CACHE_LINE : 0);
    }
    for (int i = 0; i < count; i++) {
        const struct use *use = found[i] ? TAILQ_FIRST(&found[i]->uses) : NULL;
        prefetch_bytes(use, use ? sizeof *use + CACHE_LINE : 0);
    }
}

/* That use or, if it is yet to be made, the newest. Each rank asks for them in rising order. */
static struct use *walk_to(struct key *key, uint64_t number) {
    struct use *use =
        key->bookmark && key->bookmark->number <= number ? key->bookmark : TAILQ_FIRST(&key->uses);
    while (use && use->number < number && TAILQ_NEXT(use, in_key)) {
        use = TAILQ_NEXT(use, in_key);
    }
    key->bookmark = use;
    return use;
}

static struct use *new_use(struct keys *keys, size_t bytes) {
    struct use *use = TAILQ_FIRST(&keys->spares);
    if (!use) {
        return malloc(bytes);
    }
    TAILQ_REMOVE(&keys->spares, use, in_table);
    const struct use *next = TAILQ_FIRST(&keys->spares);
    prefetch_bytes(next, next ? bytes : 0);
    __builtin_prefetch(next && TAILQ_NEXT(next, in_table) ? &TAILQ_NEXT(next, in_table)->in_table
                                                          : NULL);
    return use;
}

static void keep(struct keys *keys, struct key *key) {
    keys->recent_count += !key->is_recent;
    key->is_recent = true;
}

rondo_status keys_get_use(struct keys *keys, uint32_t scope, const struct key_ref *ref, int64_t now,
                          struct key **key, struct use **use) {
    RETURN_IF_FAILED(keys_get(keys, scope, ref, key));
    keep(keys, *key);
    *use = NULL;
    if (ref->number < (*key)->past_uses) {
        return RONDO_OK;
    }
    struct use *nearest = walk_to(*key, ref->number);
    if (nearest && nearest->number == ref->number) {
        *use = nearest;
        return RONDO_OK;
    }
    const size_t arrival_bytes = divide_up((size_t)keys->rank_count, 64) * sizeof(uint64_t);
    struct use *made = new_use(keys, sizeof *made + arrival_bytes);
    if (!made) {
        return fail_no_memory("a key");
    }
    *made = (struct use){.key = *key, .number = ref->number, .since = now};
    memset(made->arrivals, 0, arrival_bytes);
    TAILQ_INIT(&made->dependents);
    TAILQ_INSERT_TAIL(&(*key)->uses, made, in_key);
    TAILQ_INSERT_TAIL(&keys->uses, made, in_table);
    *use = made;
    return RONDO_OK;
}

bool use_has_arrival(const struct use *use, int rank) {
    return use->arrivals[rank / 64] >> rank % 64 & 1;
}

struct use *dependent_find(const struct dependent *dependent) {
    struct key *key = dependent->key;
    return dependent->number < key->past_uses ? NULL : walk_to(key, dependent->number);
}

void cycle_release(struct cycle *cycle) {
    if (cycle && --cycle->holders == 0) {
        free(cycle);
    }
}

void keys_retire(struct keys *keys, struct key *key) {
    struct use *use = TAILQ_FIRST(&key->uses);
    key->bookmark = key->bookmark == use ? NULL : key->bookmark;
    key->past_uses++;
    TAILQ_REMOVE(&key->uses, use, in_key);
    TAILQ_REMOVE(&keys->uses, use, in_table);
    FOR_EACH_REMOVABLE(struct dependent, each, &use->dependents, in_blocker) {
        free(each);
    }
    cycle_release(use->cycle);
    free(use->shapes);
    free(use->counts);
    TAILQ_INSERT_HEAD(&keys->spares, use, in_table);
}

void keys_forget(struct keys *keys, struct key *key) {
    keys->recent_count -= key->is_recent;
    hash_table_remove(&keys->by_name, key->hash, key);
    TAILQ_REMOVE(&keys->all, key, in_table);
    free(key);
}

void keys_forget_stale(struct keys *keys) {
    if (keys->recent_count < KEYS_REMEMBERED) {
        return;
    }
    const struct use *use;
    TAILQ_FOREACH(use, &keys->uses, in_table) {
        keep(keys, use->key);
        keep(keys, use->refused_blocker ? use->refused_blocker : use->key);
        const struct dependent *dependent;
        TAILQ_FOREACH(dependent, &use->dependents, in_blocker) {
            keep(keys, dependent->key);
        }
    }
    FOR_EACH_REMOVABLE(struct key, key, &keys->all, in_table) {
        if (key->is_recent) {
            key->is_recent = false;
        } else {
            keys_forget(keys, key);
        }
    }
    keys->recent_count = 0;
}

void keys_forget_scope(struct keys *keys, uint32_t scope) {
    FOR_EACH_REMOVABLE(struct key, key, &keys->all, in_table) {
        if (key->scope == scope) {
            keys_forget(keys, key);
        }
    }
}

void keys_free(struct keys *keys) {
    FOR_EACH_REMOVABLE(struct key, key, &keys->all, in_table) {
        free(key);
    }
    FOR_EACH_REMOVABLE(struct use, spare, &keys->spares, in_table) {
        free(spare);
    }
    hash_table_free(&keys->by_name);
}
