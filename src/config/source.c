#include "config/source.h"

#include "util/descriptors.h"
#include "util/log.h"
#include "util/status.h"
#include "util/util.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    FILE_BYTES_LIMIT = 1 << 20,
    NAME_BYTES_SHOWN = 64
};

static const char system_file[] = "/etc/nccl.conf";

/* Text that need not end in a NUL. */
struct span {
    const char *start;
    const char *end;
};

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool is_rondo_name(const char *name) {
    return starts_with(name, "RONDO_");
}

static bool is_space(char character) {
    return character == ' ' || character == '\t' || character == '\r' || character == '\n';
}

static size_t length_of(struct span span) {
    return (size_t)(span.end - span.start);
}

static struct span trimmed(const char *start, const char *end) {
    while (start < end && is_space(start[0])) {
        start++;
    }
    while (start < end && is_space(end[-1])) {
        end--;
    }
    return (struct span){start, end};
}

static bool spells(const char *text, struct span span) {
    return strncmp(text, span.start, length_of(span)) == 0 && !text[length_of(span)];
}

static bool is_setting_name(struct span name) {
    return is_rondo_name(name.start) || starts_with(name.start, "NCCL_") ||
           spells("GLOO_SOCKET_IFNAME", name);
}

/* The link to the variable of that name, or the null one at the end of the list. */
static struct variable **link_to(struct settings_source *source, struct span name) {
    struct variable **link = &source->variables;
    while (*link && !spells((*link)->name, name)) {
        link = &(*link)->next;
    }
    return link;
}

/* As in NCCL, the first value that a name gets is the one that counts. */
static rondo_status add(struct settings_source *source, struct span name, struct span value,
                        enum origin origin) {
    struct variable **tail = link_to(source, name);
    if (*tail) {
        return RONDO_OK;
    }
    const size_t name_length = length_of(name);
    struct variable *variable = calloc(1, sizeof *variable + name_length + length_of(value) + 2);
    if (!variable) {
        return fail_no_memory("the settings");
    }
    variable->origin = origin;
    memcpy(variable->name, name.start, name_length);
    variable->value = memcpy(variable->name + name_length + 1, value.start, length_of(value));
    *tail = variable;
    return RONDO_OK;
}

static rondo_status read_environment(struct settings_source *source) {
    for (char **entry = environ; entry && *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (equals && is_setting_name((struct span){*entry, equals})) {
            const struct span name = {*entry, equals};
            const struct span value = trimmed(equals + 1, strchr(equals, '\0'));
            RETURN_IF_FAILED(add(source, name, value, ORIGIN_ENVIRONMENT));
        }
    }
    return RONDO_OK;
}

/*
 * People write these files as they would a shell script: with quotes and trailing comments.
 * `rest` is what follows the value.
 */
static struct span value_in_line(const char *text, const char **rest) {
    const struct span value = trimmed(text, strchr(text, '\0'));
    if (*value.start == '"' || *value.start == '\'') {
        const char *closing = strchr(value.start + 1, *value.start);
        if (closing) {
            *rest = closing + 1;
            return trimmed(value.start + 1, closing);
        }
    }
    for (*rest = text; *rest < value.end; ++*rest) {
        if (is_space((*rest)[0]) && (*rest)[1] == '#') {
            break;
        }
    }
    return trimmed(text, *rest);
}

static bool says_nothing(const char *text) {
    text += strspn(text, " \t");
    return text[0] == '\0' || text[0] == '#';
}

/* Why the line has no effect, or NULL. */
static const char *reason_to_ignore(struct settings_source *source, struct span name,
                                    struct span value, enum origin origin) {
    if (!is_setting_name(name)) {
        return "only RONDO_ and NCCL_ names are read from a file";
    }
    if (spells("NCCL_CONF_FILE", name)) {
        return "it works only in the environment";
    }
    const struct variable *first = *link_to(source, name);
    const bool is_repeated = first && first->origin == origin && !spells(first->value, value);
    return is_repeated ? "an earlier line has set it, and the first value counts" : NULL;
}

/* Warnings quote no value, which may be a secret. */
static rondo_status read_line(struct settings_source *source, const char *line, int number,
                              enum origin origin) {
    if (says_nothing(line)) {
        return RONDO_OK;
    }
    line += strspn(line, " \t");
    if (starts_with(line, "export") && is_space(line[strlen("export")])) {
        line += strlen("export");
    }
    const char *path = settings_source_origin(source, origin);
    const char *equals = strchr(line, '=');
    const struct span name = trimmed(line, equals ? equals : line);
    /* In "NAME: text==" the sign is part of the value. */
    if (!equals || strcspn(name.start, " \t:") < length_of(name)) {
        log_once(LOG_WARN, "%s, line %d: ignoring it, since it is not NAME=VALUE", path, number);
        return RONDO_OK;
    }
    const char *rest = NULL;
    const struct span value = value_in_line(equals + 1, &rest);
    const char *reason = reason_to_ignore(source, name, value, origin);
    if (reason) {
        log_once(LOG_WARN, "%s, line %d: ignoring \"%.*s\": %s", path, number,
                 (int)min_size(length_of(name), NAME_BYTES_SHOWN), name.start, reason);
        return RONDO_OK;
    }
    if (!says_nothing(rest)) {
        log_once(LOG_WARN, "%s, line %d: ignoring what follows the closing quote", path, number);
    }
    return add(source, name, value, origin);
}

static rondo_status read_lines(struct settings_source *source, char *text, enum origin origin) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    char *line = text + (starts_with(text, byte_order_mark) ? strlen(byte_order_mark) : 0);
    for (int number = 1; *line; number++) {
        char *end = line + strcspn(line, "\r\n");
        char *next = end + (starts_with(end, "\r\n") ? 2 : *end != '\0');
        *end = '\0';
        RETURN_IF_FAILED(read_line(source, line, number, origin));
        line = next;
    }
    return RONDO_OK;
}

static void warn_unread(const char *path, int cause) {
    char buffer[128];
    log_once(LOG_WARN, "ignoring %s: %s", path, strerror_r(cause, buffer, sizeof buffer));
}

static rondo_status read_file(struct settings_source *source, enum origin origin, bool expected) {
    const char *path = settings_source_origin(source, origin);
    FILE *file = fopen(path, "re");
    /* Without its settings, a rank might not find the peers that it must tell of the shortage. */
    if (!file && is_lack_of_descriptors(errno) && reserve_release()) {
        file = fopen(path, "re");
    }
    if (!file) {
        const int cause = errno;
        if (expected || access(path, F_OK) == 0) {
            warn_unread(path, cause);
        }
        return RONDO_OK;
    }
    /* This reads to the end of a text file, and stops early in any other. */
    char *text = NULL;
    size_t capacity = 0;
    const ssize_t length = getdelim(&text, &capacity, '\0', file);
    rondo_status status = RONDO_OK;
    if (length <= 0) {
        if (!feof(file)) {
            warn_unread(path, errno);
        }
    } else if (text[length - 1] == '\0' || length > FILE_BYTES_LIMIT) {
        log_once(LOG_WARN, "ignoring %s: it is not UTF-8 text of at most 1 MiB", path);
    } else {
        status = read_lines(source, text, origin);
    }
    free(text);
    fclose(file);
    return status;
}

rondo_status settings_source_read(struct settings_source *source) {
    source->variables = NULL;
    source->user_file[0] = '\0';
    RETURN_IF_FAILED(read_environment(source));

    const struct variable *named = settings_source_find(source, "NCCL_CONF_FILE");
    const char *home = getenv("HOME");
    if (named) {
        snprintf(source->user_file, sizeof source->user_file, "%s", named->value);
    } else if (home) {
        snprintf(source->user_file, sizeof source->user_file, "%s/.nccl.conf", home);
    }
    RETURN_IF_FAILED(read_file(source, ORIGIN_USER_FILE, named != NULL));
    return read_file(source, ORIGIN_SYSTEM_FILE, false);
}

void settings_source_free(struct settings_source *source) {
    while (source->variables) {
        struct variable *first = source->variables;
        source->variables = first->next;
        free(first);
    }
}

const struct variable *settings_source_find(const struct settings_source *source,
                                            const char *name) {
    for (const struct variable *each = source->variables; each; each = each->next) {
        if (strcmp(each->name, name) == 0) {
            return each->value[0] ? each : NULL;
        }
    }
    return NULL;
}

const char *settings_source_origin(const struct settings_source *source, enum origin origin) {
    if (origin == ORIGIN_ENVIRONMENT) {
        return "the environment";
    }
    return origin == ORIGIN_USER_FILE ? source->user_file : system_file;
}
