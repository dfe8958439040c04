#include "config/settings.h"

#include "config/source.h"
#include "config/table.h"
#include "util/log.h"
#include "util/status.h"
#include "util/text.h"
#include "util/util.h"

#include <ctype.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    NAME_BYTES_COMPARED = 64
};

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
static bool pins_channel_count(const struct settings_source *source,
                               const struct variable *variable) {
    if (strcmp(variable->name, "NCCL_MAX_NCHANNELS") != 0) {
        return false;
    }
    const struct variable *minimum = settings_source_find(source, "NCCL_MIN_NCHANNELS");
    return minimum && strtol(minimum->value, NULL, 0) == strtol(variable->value, NULL, 0);
}

/* NCCL passes over what it cannot read, so a malformed NCCL_ value counts as unset. */
static const struct variable *find_in_force(const struct settings_source *source,
                                            const struct setting *setting, const char *name) {
    const struct variable *variable = name ? settings_source_find(source, name) : NULL;
    if (!variable || pins_channel_count(source, variable)) {
        return NULL;
    }
    return is_rondo_name(name) || is_well_formed(setting, variable) ? variable : NULL;
}

/* The alias counts only if the name is unset, or set with lower priority. */
static const struct variable *variable_for(const struct settings_source *source,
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

static void warn_if_unusable(const struct settings_source *source,
                             const struct variable *variable) {
    const struct setting *setting = find_setting(variable->name);
    const char *origin = settings_source_origin(source, variable->origin);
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
static void warn_of_ignored_names(const struct settings_source *source, enum origin file) {
    struct text names = {0};
    for (const struct variable *each = source->variables; each; each = each->next) {
        const struct setting *setting = find_setting(each->name);
        if (each->origin == file && !is_rondo_name(each->name) && !(setting && setting->type)) {
            text_add(&names, "%s%s", names.length ? ", " : "", each->name);
        }
    }
    if (names.length) {
        log_once(LOG_WARN, "%s sets what only a network plugin may use, and Rondo does not: %s",
                 settings_source_origin(source, file), names.string);
    }
}

static const char *shown_value(const struct setting *setting, const struct variable *variable) {
    if (!variable) {
        return setting->default_value;
    }
    return setting->type == &setting_type_secret ? "(hidden)" : variable->value;
}

/* A malformed setting keeps its default. Gives the first such, or NULL. */
static const struct setting *parse_all(const struct settings_source *source,
                                       struct setting_values *values) {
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

static rondo_status load(const struct settings_source *source, struct settings *settings) {
    struct setting_values values = {0};
    const struct setting *malformed = parse_all(source, &values);
    log_configure(&values.log);
    for (const struct variable *each = source->variables; each; each = each->next) {
        warn_if_unusable(source, each);
    }
    warn_of_ignored_names(source, ORIGIN_USER_FILE);
    warn_of_ignored_names(source, ORIGIN_SYSTEM_FILE);
    if (malformed) {
        const struct variable *variable = variable_for(source, malformed);
        return fail(RONDO_ERROR_ARGUMENT, "%s is \"%.*s\" in %s, but it takes %s", variable->name,
                    SETTING_LIST_BYTES, shown_value(malformed, variable),
                    settings_source_origin(source, variable->origin), malformed->type->accepted);
    }
    *settings = values.settings;
    settings->p2p_disable |= values.p2p_level == 0;
    settings->pxn_disable |= values.pxn_level == 0;
    if (!settings->socket_interfaces[0] && values.gloo_interfaces[0]) {
        settings->interfaces_are_gloos = true;
        snprintf(settings->socket_interfaces, sizeof settings->socket_interfaces, "=%s",
                 values.gloo_interfaces);
    }
    return RONDO_OK;
}

rondo_status settings_load(struct settings *settings) {
    struct settings_source source;
    rondo_status status = settings_source_read(&source);
    if (status == RONDO_OK) {
        status = load(&source, settings);
    }
    settings_source_free(&source);
    return status;
}

static void describe(const struct settings_source *source, const struct setting *setting,
                     setting_visitor *visit, void *context) {
    const struct variable *variable = variable_for(source, setting);
    const struct setting_description description = {
        .name = setting->name,
        .alias = setting->alias,
        .value = shown_value(setting, variable),
        .default_value = setting->default_value,
        .origin = variable ? settings_source_origin(source, variable->origin) : NULL,
        .accepted = setting->type ? setting->type->accepted : "anything",
        .help = setting->help,
        .ignored = !setting->type,
    };
    visit(&description, context);
}

rondo_status settings_describe(setting_visitor *visit, void *context) {
    struct settings_source source;
    const rondo_status status = settings_source_read(&source);
    if (status == RONDO_OK) {
        for (size_t i = 0; i < setting_count; i++) {
            describe(&source, &setting_table[i], visit, context);
        }
        for (const struct variable *each = source.variables; each; each = each->next) {
            if (!is_rondo_name(each->name) && !find_setting(each->name)) {
                const struct setting other = {
                    .name = each->name, .default_value = "", .help = "Rondo has no such setting."};
                describe(&source, &other, visit, context);
            }
        }
    }
    settings_source_free(&source);
    return status;
}
