#include "keyed/keys.h"

#include "keyed/cycles.h"

#include <stdlib.h>
#include <string.h>

enum {
    FIRST_BUCKET_COUNT = 1024
};

static struct key **bucket_of(const struct keys *keys, uint64_t hash) {
    return &keys->buckets[(hash ^ hash >> 32) & (keys->bucket_count - 1)];
}

static void insert(struct keys *keys, struct key *key) {
    struct key **bucket = bucket_of(keys, key->hash);
    key->next_in_bucket = *bucket;
    *bucket = key;
}

static rondo_status grow(struct keys *keys) {
    const struct keys old = *keys;
    const size_t bucket_count = max_size(4 * old.bucket_count, FIRST_BUCKET_COUNT);
    struct key **buckets = calloc(bucket_count, sizeof(struct key *));
    if (!buckets) {
        return fail_no_memory("the table of keys");
    }
    keys->buckets = buckets;
    keys->bucket_count = bucket_count;
    for (size_t i = 0; i < old.bucket_count; i++) {
        for (struct key *key = old.buckets[i], *next; key; key = next) {
            next = key->next_in_bucket;
            insert(keys, key);
        }
    }
    free((void *)old.buckets);
    return RONDO_OK;
}

rondo_status keys_find(struct keys *keys, uint32_t scope, const struct mention *mention,
                       struct key **key) {
    if (2 * keys->key_count >= keys->bucket_count) {
        RETURN_IF_FAILED(grow(keys));
    }
    for (*key = *bucket_of(keys, mention->hash); *key; *key = (*key)->next_in_bucket) {
        if ((*key)->hash == mention->hash && (*key)->scope == scope &&
            strcmp((*key)->name, mention->name) == 0) {
            return RONDO_OK;
        }
    }
    *key = malloc(sizeof **key + mention->length + 1);
    if (!*key) {
        return fail_no_memory("a key");
    }
    **key = (struct key){.hash = mention->hash, .scope = scope};
    memcpy((*key)->name, mention->name, mention->length + 1);
    insert(keys, *key);
    keys->key_count++;
    return RONDO_OK;
}

void keys_prefetch(const struct keys *keys, const uint64_t *hashes, int count) {
    if (keys->bucket_count == 0) {
        return;
    }
    for (int i = 0; i < count; i++) {
        __builtin_prefetch(bucket_of(keys, hashes[i]));
    }
    for (int i = 0; i < count; i++) {
        const struct key *key = *bucket_of(keys, hashes[i]);
        prefetch_bytes(key, key ? sizeof *key + CACHE_LINE : 0);
    }
    for (int i = 0; i < count; i++) {
        const struct key *key = *bucket_of(keys, hashes[i]);
        const struct use *use = key ? key->oldest : NULL;
        prefetch_bytes(use, use ? sizeof *use + CACHE_LINE : 0);
    }
}

/* That use or, if it is yet to be made, the newest. Each rank asks for them in rising order. */
static struct use *walk_to(struct key *key, uint64_t number) {
    struct use *use =
        key->bookmark && key->bookmark->number <= number ? key->bookmark : key->oldest;
    while (use && use->number < number && use->next_of_key) {
        use = use->next_of_key;
    }
    key->bookmark = use;
    return use;
}

static struct use *new_use(struct keys *keys, size_t bytes) {
    struct use *use = keys->spares;
    if (!use) {
        return malloc(bytes);
    }
    keys->spares = use->later;
    prefetch_bytes(use->later, use->later ? bytes : 0);
    return use;
}

rondo_status keys_find_use(struct keys *keys, struct key *key, uint64_t number, int64_t now,
                           struct use **use) {
    keys->recent_count += !key->is_recent;
    key->is_recent = true;
    *use = NULL;
    if (number < key->past_uses) {
        return RONDO_OK;
    }
    struct use *nearest = walk_to(key, number);
    if (nearest && nearest->number == number) {
        *use = nearest;
        return RONDO_OK;
    }
    const size_t arrival_bytes = divide_up((size_t)keys->rank_count, 64) * sizeof(uint64_t);
    struct use *made = new_use(keys, sizeof *made + arrival_bytes);
    if (!made) {
        return fail_no_memory("a key");
    }
    *made = (struct use){.key = key, .number = number, .earlier = keys->latest, .since = now};
    memset(made->arrivals, 0, arrival_bytes);
    *(nearest ? &nearest->next_of_key : &key->oldest) = made;
    *(keys->latest ? &keys->latest->later : &keys->earliest) = made;
    keys->latest = made;
    *use = made;
    return RONDO_OK;
}

struct use *dependent_find(const struct dependent *dependent) {
    struct key *key = dependent->key;
    return dependent->number < key->past_uses ? NULL : walk_to(key, dependent->number);
}

void keys_retire(struct keys *keys, struct key *key) {
    struct use *use = key->oldest;
    key->oldest = use->next_of_key;
    key->bookmark = key->bookmark == use ? NULL : key->bookmark;
    key->past_uses++;
    *(use->earlier ? &use->earlier->later : &keys->earliest) = use->later;
    *(use->later ? &use->later->earlier : &keys->latest) = use->earlier;
    while (use->dependents) {
        struct dependent *dependent = use->dependents;
        use->dependents = dependent->next;
        free(dependent);
    }
    cycle_release(use->cycle);
    free(use->shapes);
    free(use->counts);
    use->later = keys->spares;
    keys->spares = use;
}

static void forget(struct keys *keys, bool (*goes)(struct key *key, uint32_t scope),
                   uint32_t scope) {
    for (size_t i = 0; i < keys->bucket_count; i++) {
        for (struct key **place = &keys->buckets[i]; *place;) {
            struct key *key = *place;
            if (!goes(key, scope)) {
                place = &key->next_in_bucket;
                continue;
            }
            *place = key->next_in_bucket;
            keys->key_count--;
            free(key);
        }
    }
}

static bool ages_out(struct key *key, uint32_t scope) {
    (void)scope;
    const bool is_stale = !key->is_recent;
    key->is_recent = false;
    return is_stale;
}

static bool is_in_scope(struct key *key, uint32_t scope) {
    return key->scope == scope;
}

static bool always(struct key *key, uint32_t scope) {
    (void)key;
    (void)scope;
    return true;
}

void keys_forget_stale(struct keys *keys) {
    if (keys->recent_count < KEYS_REMEMBERED) {
        return;
    }
    keys->recent_count = 0;
    for (const struct use *use = keys->earliest; use; use = use->later) {
        use->key->is_recent = true;
        if (use->refused_blocker) {
            use->refused_blocker->is_recent = true;
        }
        for (const struct dependent *each = use->dependents; each; each = each->next) {
            each->key->is_recent = true;
        }
    }
    forget(keys, ages_out, 0);
}

void keys_forget_scope(struct keys *keys, uint32_t scope) {
    forget(keys, is_in_scope, scope);
}

void keys_free(struct keys *keys) {
    forget(keys, always, 0);
    while (keys->spares) {
        struct use *spare = keys->spares;
        keys->spares = spare->later;
        free(spare);
    }
    free((void *)keys->buckets);
    *keys = (struct keys){0};
}
