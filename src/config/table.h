/* Every setting, and how its text becomes a value. */
#pragma once

#include "config/settings.h"
#include "util/log.h"

#include <string.h>

/* All that the table fills in. */
struct setting_values {
    struct settings settings;
    struct log_config log;
    int pxn_level;
    int replace_gloo; /* only checked here; the Python package acts on it */
    char gloo_interfaces[SETTING_LIST_BYTES - 1];
};

struct setting_word {
    const char *text;
    int value;
};

struct setting;

struct setting_type {
    bool (*parse)(const struct setting *setting, const char *text, void *field);
    const char *accepted;
    const struct setting_word *words; /* for an enum; ends with a NULL text */
};

/* The type of a value that is never shown. */
extern const struct setting_type setting_type_secret;

struct setting {
    const char *name;
    const char *alias;
    const struct setting_type *type; /* NULL for a name that is accepted and ignored */
    size_t offset;                   /* of its field in struct setting_values */
    size_t bytes;                    /* of that field; 0 if it has none */
    const char *default_value;
    const char *help;
};

extern const struct setting setting_table[];
extern const size_t setting_count;

/* The type by which the setting is read when it is given as `name`, which may be its alias. */
const struct setting_type *setting_type_under(const struct setting *setting, const char *name);

/* False unless the text, given under `name`, is a flag or a whole number. */
bool setting_read_integer(const struct setting *setting, const char *name, const char *text,
                          int64_t *value);

static inline bool is_rondo_name(const char *name) {
    return strncmp(name, "RONDO_", strlen("RONDO_")) == 0;
}
