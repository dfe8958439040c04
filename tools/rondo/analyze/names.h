/* Keeps one copy of each string, and numbers them from 0 in order of first sight. */
#ifndef RONDO_ANALYZE_NAMES_H
#define RONDO_ANALYZE_NAMES_H

#include "rondo/analyze/list.h"

#include <stdint.h>

struct names {
    LIST(char *) texts;
    uint32_t *slots; /* a hash table of numbers plus one */
    size_t slot_count;
};

uint32_t names_add(struct names *names, const char *text);
void names_free(struct names *names);

static inline const char *names_text(const struct names *names, uint32_t name) {
    return names->texts.items[name];
}

#endif
