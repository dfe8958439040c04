#ifndef RONDO_UTIL_HASH_H
#define RONDO_UTIL_HASH_H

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

#endif
