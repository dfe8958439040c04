#include "config/settings.h"

#include "config/table.h"
#include "util/descriptors.h"
#include "util/status.h"
#include "util/text.h"
#include "util/util.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#define SPACES " \t\r\n"

enum {
    FILE_BYTES_LIMIT = 1 << 20,
    NAME_BYTES_COMPARED = 64
};

/* ---- Reading the variables that the user has set, as text ---- */

/* From highest priority to lowest. */
enum origin {
    ORIGIN_ENVIRONMENT,
    ORIGIN_USER_FILE,
    ORIGIN_SYSTEM_FILE
};

struct variable {
    TAILQ_ENTRY(variable) in_source;
    enum origin origin;
    const char *value; /* without surrounding space */
    char name[];
};

struct source {
    TAILQ_HEAD(, variable) variables; /* each name once, with its value of highest priority */
    char user_file[PATH_MAX];
};

static const char *origin_name(const struct source *source, enum origin origin) {
    if (origin == ORIGIN_ENVIRONMENT) {
        return "the environment";
    }
    return origin == ORIGIN_USER_FILE ? source->user_file : "/etc/nccl.conf";
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Whether the text is that name, alone or with "=VALUE" after it. */
static bool has_name(const char *text, const char *name) {
    return starts_with(text, name) && strcspn(text, "=") == strlen(name);
}

static bool is_setting_name(const char *name) {
    return is_rondo_name(name) || starts_with(name, "NCCL_") ||
           has_name(name, "GLOO_SOCKET_IFNAME");
}

static char *trim(char *text) {
    text += strspn(text, SPACES);
    for (char *end = strchr(text, '\0'); end > text && strchr(SPACES, end[-1]);) {
        *--end = '\0';
    }
    return text;
}

static const struct variable *find_variable(const struct source *source, const char *name) {
    const struct variable *each;
    TAILQ_FOREACH(each, &source->variables, in_source) {
        if (has_name(name, each->name)) {
            break;
        }
    }
    return each;
}

/* An empty value counts as unset. */
static const struct variable *find_set(const struct source *source, const char *name) {
    const struct variable *variable = find_variable(source, name);
    return variable && variable->value[0] ? variable : NULL;
}

/* As in NCCL, the first value that a name gets is the one that counts. */
static rondo_status add(struct source *source, const char *name, const char *value,
                        enum origin origin) {
    if (find_variable(source, name)) {
        return RONDO_OK;
    }
    const size_t name_length = strcspn(name, "=");
    struct variable *variable = calloc(1, sizeof *variable + name_length + strlen(value) + 2);
    if (!variable) {
        return fail_no_memory("the settings");
    }
    variable->origin = origin;
    memcpy(variable->name, name, name_length);
    variable->value = trim(memcpy(variable->name + name_length + 1, value, strlen(value) + 1));
    TAILQ_INSERT_TAIL(&source->variables, variable, in_source);
    return RONDO_OK;
}

static bool says_nothing(const char *text) {
    text += strspn(text, SPACES);
    return text[0] == '\0' || text[0] == '#';
}

/* People write these files as they would a shell script: with quotes and trailing comments. */
static char *cut_out_value(char *text, bool *has_text_after_quote) {
    char *first = text + strspn(text, SPACES);
    char *closing = *first == '"' || *first == '\'' ? strchr(first + 1, *first) : NULL;
    *has_text_after_quote = closing && !says_nothing(closing + 1);
    if (closing) {
        *closing = '\0';
        return trim(first + 1);
    }
    char *end = text;
    while (*end && !(strchr(SPACES, end[0]) && end[1] == '#')) {
        end++;
    }
    *end = '\0';
    return trim(text);
}

/* Why the line has no effect, or NULL. */
static const char *reason_to_ignore(const struct source *source, const char *name,
                                    const char *value, enum origin origin) {
    if (!is_setting_name(name)) {
        return "only RONDO_ and NCCL_ names are read from a file";
    }
    if (strcmp(name, "NCCL_CONF_FILE") == 0) {
        return "it works only in the environment";
    }
    const struct variable *first = find_variable(source, name);
    const bool is_repeated = first && first->origin == origin && strcmp(first->value, value) != 0;
    return is_repeated ? "an earlier line has set it, and the first value counts" : NULL;
}

/* Warnings quote no value, which may be a secret. */
static rondo_status read_line(struct source *source, char *line, int number, enum origin origin) {
    if (says_nothing(line)) {
        return RONDO_OK;
    }
    line += strspn(line, SPACES);
    if (starts_with(line, "export ") || starts_with(line, "export\t")) {
        line += strlen("export");
    }
    const char *path = origin_name(source, origin);
    const char *name = trim(strsep(&line, "="));
    /* In "NAME: text==" the sign is part of the value. */
    if (!line || strpbrk(name, " \t:")) {
        log_once(LOG_WARN, "%s, line %d: ignoring it, since it is not NAME=VALUE", path, number);
        return RONDO_OK;
    }
    bool has_text_after_quote;
    const char *value = cut_out_value(line, &has_text_after_quote);
    const char *reason = reason_to_ignore(source, name, value, origin);
    if (reason) {
        log_once(LOG_WARN, "%s, line %d: ignoring \"%.64s\": %s", path, number, name, reason);
        return RONDO_OK;
    }
    if (has_text_after_quote) {
        log_once(LOG_WARN, "%s, line %d: ignoring what follows the closing quote", path, number);
    }
    return add(source, name, value, origin);
}

static rondo_status read_lines(struct source *source, char *text, enum origin origin) {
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

static rondo_status read_file(struct source *source, enum origin origin, bool expected) {
    const char *path = origin_name(source, origin);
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

/* A file or a line that cannot be read gets a warning. Free the source whatever the result. */
static rondo_status read_source(struct source *source) {
    TAILQ_INIT(&source->variables);
    source->user_file[0] = '\0';
    for (char **entry = environ; entry && *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (equals && is_setting_name(*entry)) {
            RETURN_IF_FAILED(add(source, *entry, equals + 1, ORIGIN_ENVIRONMENT));
        }
    }

    const struct variable *named = find_set(source, "NCCL_CONF_FILE");
    const char *home = getenv("HOME");
    if (named) {
        snprintf(source->user_file, sizeof source->user_file, "%s", named->value);
    } else if (home) {
        snprintf(source->user_file, sizeof source->user_file, "%s/.nccl.conf", home);
    }
    RETURN_IF_FAILED(read_file(source, ORIGIN_USER_FILE, named != NULL));
    return read_file(source, ORIGIN_SYSTEM_FILE, false);
}

static void free_source(struct source *source) {
    for (struct variable *first; (first = TAILQ_FIRST(&source->variables));) {
        TAILQ_REMOVE(&source->variables, first, in_source);
        free(first);
    }
}

/* ---- Turning them into settings ---- */

static const struct setting *find_setting(const char *name) {
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        if (strcmp(name, setting->name) == 0 ||
            (setting->alias && strcmp(name, setting->alias) == 0)) {
            return setting;
        }
    }
    return NULL;
}

static bool parse(const struct setting *setting, const char *name, const char *text,
                  struct setting_values *values) {
    return setting->bytes == 0 || setting_type_under(setting, name)
                                      ->parse(setting, text, (char *)values + setting->offset);
}

static bool is_well_formed(const struct setting *setting, const struct variable *variable) {
    struct setting_values scratch;
    return parse(setting, variable->name, variable->value, &scratch);
}

/*
 * vLLM and SGLang pin NCCL's channel count, down to 1, because its sums depend on it. Rondo's do
 * not, and one block would make it a hundred times slower.
 */
static bool pins_channel_count(const struct source *source, const struct variable *variable) {
    if (strcmp(variable->name, "NCCL_MAX_NCHANNELS") != 0) {
        return false;
    }
    const struct variable *minimum = find_set(source, "NCCL_MIN_NCHANNELS");
    return minimum && strtol(minimum->value, NULL, 0) == strtol(variable->value, NULL, 0);
}

/* NCCL passes over what it cannot read, so a malformed NCCL_ value counts as unset. */
static const struct variable *find_in_force(const struct source *source,
                                            const struct setting *setting, const char *name) {
    const struct variable *variable = name ? find_set(source, name) : NULL;
    if (!variable || pins_channel_count(source, variable)) {
        return NULL;
    }
    return is_rondo_name(name) || is_well_formed(setting, variable) ? variable : NULL;
}

/* The alias counts only if the name is unset, or set with lower priority. */
static const struct variable *variable_for(const struct source *source,
                                           const struct setting *setting) {
    const struct variable *named = find_in_force(source, setting, setting->name);
    const struct variable *aliased = find_in_force(source, setting, setting->alias);
    return aliased && (!named || aliased->origin < named->origin) ? aliased : named;
}

static size_t edit_distance(const char *typed, const char *known) {
    const size_t length = strnlen(typed, NAME_BYTES_COMPARED);
    size_t row[NAME_BYTES_COMPARED + 1];
    for (size_t i = 0; i <= length; i++) {
        row[i] = i;
    }
    for (const char *next = known; *next; next++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            const size_t replaced = diagonal + (toupper((unsigned char)typed[i - 1]) != *next);
            diagonal = row[i];
            row[i] = min_size(replaced, min_size(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

static const char *without_prefix(const char *name) {
    return name + strcspn(name, "_");
}

/* Prefixes are left out, so that RONDO_DEBUG leads to NCCL_DEBUG. */
static const char *nearest_name(const char *name) {
    const char *nearest = "";
    size_t least = SIZE_MAX;
    for (size_t i = 0; i < setting_count; i++) {
        const char *known = setting_table[i].name;
        const size_t distance = edit_distance(without_prefix(name), without_prefix(known));
        if (setting_table[i].type && distance < least) {
            least = distance;
            nearest = known;
        }
    }
    return nearest;
}

static void warn_if_unusable(const struct source *source, const struct variable *variable) {
    const struct setting *setting = find_setting(variable->name);
    const char *origin = origin_name(source, variable->origin);
    if (is_rondo_name(variable->name)) {
        const bool for_the_tests = strcmp(variable->name, "RONDO_BUILD_DIR") == 0;
        if (!setting && !for_the_tests) {
            log_once(LOG_WARN, "%s in %s is not a setting; the nearest is %s", variable->name,
                     origin, nearest_name(variable->name));
        }
    } else if (setting && variable->value[0] && !is_well_formed(setting, variable)) {
        log_once(LOG_WARN, "ignoring %s: it is \"%.300s\" in %s, but it takes %s", variable->name,
                 variable->value, origin, setting->type->accepted);
    }
}

/* A cluster's file may hold many such names, so they share a warning. */
static void warn_of_ignored_names(const struct source *source, enum origin file) {
    struct text names = {0};
    const struct variable *each;
    TAILQ_FOREACH(each, &source->variables, in_source) {
        const struct setting *setting = find_setting(each->name);
        if (each->origin == file && !is_rondo_name(each->name) && !(setting && setting->type)) {
            text_add(&names, "%s%s", names.length ? ", " : "", each->name);
        }
    }
    if (names.length) {
        log_once(LOG_WARN, "%s sets what only a plugin may use, and Rondo does not: %s",
                 origin_name(source, file), names.string);
    }
}

static const char *shown_value(const struct setting *setting, const struct variable *variable) {
    if (!variable) {
        return setting->default_value;
    }
    return setting->type == &setting_type_secret ? "(hidden)" : variable->value;
}

/* A malformed setting keeps its default. Gives the first such, or NULL. */
static const struct setting *parse_all(const struct source *source, struct setting_values *values) {
    const struct setting *malformed = NULL;
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        const struct variable *variable = variable_for(source, setting);
        if (variable && parse(setting, variable->name, variable->value, values)) {
            continue;
        }
        parse(setting, setting->name, setting->default_value, values);
        if (variable && !malformed) {
            malformed = setting;
        }
    }
    return malformed;
}

static rondo_status load(const struct source *source, struct settings *settings) {
    struct setting_values values = {0};
    const struct setting *malformed = parse_all(source, &values);
    log_configure(&values.log);
    const struct variable *each;
    TAILQ_FOREACH(each, &source->variables, in_source) {
        warn_if_unusable(source, each);
    }
    warn_of_ignored_names(source, ORIGIN_USER_FILE);
    warn_of_ignored_names(source, ORIGIN_SYSTEM_FILE);
    if (malformed) {
        const struct variable *variable = variable_for(source, malformed);
        return fail(RONDO_ERROR_ARGUMENT, "%s is \"%.*s\" in %s, but it takes %s", variable->name,
                    SETTING_LIST_BYTES, shown_value(malformed, variable),
                    origin_name(source, variable->origin), malformed->type->accepted);
    }
    *settings = values.settings;
    settings->p2p_disable |= settings->p2p_level == P2P_LEVEL_LOC;
    settings->pxn_disable |= values.pxn_level == 0;
    if (!settings->socket_interfaces[0] && values.gloo_interfaces[0]) {
        settings->interfaces_are_gloos = true;
        snprintf(settings->socket_interfaces, sizeof settings->socket_interfaces, "=%s",
                 values.gloo_interfaces);
    }
    return RONDO_OK;
}

rondo_status settings_load(struct settings *settings) {
    struct source source;
    rondo_status status = read_source(&source);
    if (status == RONDO_OK) {
        status = load(&source, settings);
    }
    free_source(&source);
    return status;
}

static void describe(const struct source *source, const struct setting *setting,
                     setting_visitor *visit, void *context) {
    const struct variable *variable = variable_for(source, setting);
    const struct setting_description description = {
        .name = setting->name,
        .alias = setting->alias,
        .value = shown_value(setting, variable),
        .default_value = setting->default_value,
        .origin = variable ? origin_name(source, variable->origin) : NULL,
        .accepted = setting->type ? setting->type->accepted : "anything",
        .help = setting->help,
        .ignored = !setting->type,
    };
    visit(&description, context);
}

rondo_status settings_describe(setting_visitor *visit, void *context) {
    struct source source;
    const rondo_status status = read_source(&source);
    if (status == RONDO_OK) {
        for (size_t i = 0; i < setting_count; i++) {
            describe(&source, &setting_table[i], visit, context);
        }
        const struct variable *each;
        TAILQ_FOREACH(each, &source.variables, in_source) {
            if (!is_rondo_name(each->name) && !find_setting(each->name)) {
                const struct setting other = {
                    .name = each->name, .default_value = "", .help = "Rondo has no such setting."};
                describe(&source, &other, visit, context);
            }
        }
    }
    free_source(&source);
    return status;
}

static void export_setting(const struct setting_description *setting, void *context) {
    (void)context;
    const bool is_set_as_alias = setting->alias && getenv(setting->alias);
    if (setting->origin && !is_set_as_alias && !getenv(setting->name) &&
        strncmp(setting->name, "NCCL_", strlen("NCCL_")) == 0) {
        setenv(setting->name, setting->value, 0);
    }
}

void settings_export(void) {
    settings_describe(export_setting, NULL);
}

/* ---- Reading one, for programs ---- */

_Static_assert(RONDO_SETTING_BYTES >= SETTING_PATH_BYTES, "paths are the longest values");

const char *rondo_setting_name(int index) {
    for (size_t i = 0; i < setting_count; i++) {
        if (index-- == 0) {
            return setting_table[i].name;
        }
        if (setting_table[i].alias && index-- == 0) {
            return setting_table[i].alias;
        }
    }
    return NULL;
}

struct reading {
    const struct setting *setting;
    const char *given_as; /* its name or its alias */
    const char *text;
};

/* The reading lasts until the source is freed, which it must be whatever the result. */
static rondo_status read_one(const char *function, const char *name, const void *value,
                             struct source *source, struct reading *reading) {
    RETURN_IF_FAILED(read_source(source));
    if (!name || !value) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: %s is NULL", function, name ? "value" : "name");
    }
    const struct setting *setting = find_setting(name);
    if (!setting) {
        return fail(RONDO_ERROR_ARGUMENT, "%s: %.64s is not a setting; the nearest is %s", function,
                    name, nearest_name(name));
    }
    const struct variable *variable = variable_for(source, setting);
    *reading = (struct reading){setting, variable ? variable->name : setting->name,
                                shown_value(setting, variable)};
    return RONDO_OK;
}

rondo_status rondo_setting_text(const char *name, char *value, size_t capacity) {
    struct source source;
    struct reading reading = {.text = ""};
    rondo_status status = read_one("setting_text", name, value, &source, &reading);
    const size_t bytes = strlen(reading.text) + 1;
    if (status == RONDO_OK && bytes > capacity) {
        status = fail(RONDO_ERROR_ARGUMENT, "setting_text: %s needs %zu bytes, but there are %zu",
                      name, bytes, capacity);
    } else if (status == RONDO_OK) {
        memcpy(value, reading.text, bytes);
    }
    free_source(&source);
    return status;
}

rondo_status rondo_setting_integer(const char *name, int64_t *value) {
    struct source source;
    struct reading reading = {0};
    rondo_status status = read_one("setting_integer", name, value, &source, &reading);
    if (status == RONDO_OK &&
        !setting_read_integer(reading.setting, reading.given_as, reading.text, value)) {
        status = fail(RONDO_ERROR_ARGUMENT, "setting_integer: %s is \"%.64s\", which is no integer",
                      name, reading.text);
    }
    free_source(&source);
    return status;
}

int rondo_setting_is_integer(const char *name) {
    struct source source;
    struct reading reading = {0};
    int64_t value;
    const bool is_integer =
        read_one("setting_is_integer", name, &value, &source, &reading) == RONDO_OK &&
        setting_read_integer(reading.setting, reading.given_as, reading.text, &value);
    free_source(&source);
    return is_integer;
}
