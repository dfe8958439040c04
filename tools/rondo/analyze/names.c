#include "rondo/analyze/names.h"

#include "util/hash_table.h"
#include "util/util.h"

#include <string.h>

static uint32_t *find_slot(const struct names *names, const char *text) {
    const uint64_t hash = hash_text(text);
    for (size_t i = hash ^ hash >> 32;; i++) {
        uint32_t *slot = &names->slots[i & (names->slot_count - 1)];
        if (*slot == 0 || strcmp(names_text(names, *slot - 1), text) == 0) {
            return slot;
        }
    }
}

static void grow_table(struct names *names) {
    free(names->slots);
    names->slot_count = max_size(64, 2 * names->slot_count);
    names->slots = allocated(calloc(names->slot_count, sizeof *names->slots));
    for (uint32_t name = 0; name < names->texts.count; name++) {
        *find_slot(names, names_text(names, name)) = name + 1;
    }
}

uint32_t names_add(struct names *names, const char *text) {
    if (2 * names->texts.count >= names->slot_count) {
        grow_table(names);
    }
    uint32_t *slot = find_slot(names, text);
    if (*slot == 0) {
        LIST_ADD(&names->texts, allocated(strdup(text)));
        *slot = (uint32_t)names->texts.count;
    }
    return *slot - 1;
}

void names_free(struct names *names) {
    FOR_EACH(text, &names->texts) {
        free(*text);
    }
    LIST_FREE(&names->texts);
    free(names->slots);
    *names = (struct names){0};
}
