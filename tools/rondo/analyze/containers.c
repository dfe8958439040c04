#include "rondo/analyze/containers.h"

#include "util/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void *allocated(void *memory) {
    if (!memory) {
        fputs("rondo: out of memory; analyze fewer files at a time\n", stderr);
        _exit(EXIT_FAILURE);
    }
    return memory;
}

void *grow(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    *capacity = max_size(needed, *capacity + *capacity / 2 + 8);
    return allocated(reallocarray(items, *capacity, item_bytes));
}

void sort(void *items, size_t count, size_t item_bytes,
          int (*compare)(const void *, const void *)) {
    const char *bytes = items;
    for (size_t i = 1; i < count; i++) {
        if (compare(bytes + (i - 1) * item_bytes, bytes + i * item_bytes) > 0) {
            qsort(items, count, item_bytes, compare);
            return;
        }
    }
}

void add_message(struct messages *messages, const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    ARRAY_ADD(messages, allocated(length < 0 ? NULL : text));
}

void messages_free(struct messages *messages) {
    FOR_EACH(text, messages) {
        free(*text);
    }
    ARRAY_FREE(messages);
}

struct name {
    uint32_t number;
    char text[];
};

static bool has_text(const void *name, const void *text) {
    return strcmp(((const struct name *)name)->text, text) == 0;
}

uint32_t names_add(struct names *names, const char *text) {
    const uint64_t hash = hash_text(text);
    struct name *name = hash_table_find(&names->table, hash, has_text, text);
    if (!name) {
        const size_t bytes = strlen(text) + 1;
        name = allocated(malloc(sizeof *name + bytes));
        name->number = (uint32_t)names->texts.count;
        ARRAY_ADD(&names->texts, memcpy(name->text, text, bytes));
        allocated(hash_table_add(&names->table, hash, name) ? name : NULL);
    }
    return name->number;
}

bool names_have(const struct names *names, const char *text) {
    return hash_table_find(&names->table, hash_text(text), has_text, text) != NULL;
}

void names_free(struct names *names) {
    size_t cursor = 0;
    for (struct name *name; (name = hash_table_next(&names->table, &cursor));) {
        free(name);
    }
    hash_table_free(&names->table);
    ARRAY_FREE(&names->texts);
}
