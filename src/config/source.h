/* The RONDO_ and NCCL_ variables that the user has set, as text. */
#ifndef RONDO_CONFIG_SOURCE_H
#define RONDO_CONFIG_SOURCE_H

#include "rondo.h"

#include <limits.h>
#include <stdbool.h>

/* From highest priority to lowest. */
enum origin {
    ORIGIN_ENVIRONMENT,
    ORIGIN_USER_FILE,
    ORIGIN_SYSTEM_FILE
};

struct variable {
    struct variable *next;
    enum origin origin;
    const char *value; /* without surrounding space */
    char name[];
};

struct settings_source {
    struct variable *variables; /* each name once, with its value of highest priority */
    char user_file[PATH_MAX];
};

/* A file or a line that cannot be read gets a warning. Free the source whatever the result. */
rondo_status settings_source_read(struct settings_source *source);
void settings_source_free(struct settings_source *source);

/* NULL if the name is unset or empty. */
const struct variable *settings_source_find(const struct settings_source *source, const char *name);

/* "the environment", or a file's path. */
const char *settings_source_origin(const struct settings_source *source, enum origin origin);

bool is_rondo_name(const char *name);

#endif
