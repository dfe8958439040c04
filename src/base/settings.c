#include "base/settings.h"

#include "base/log.h"
#include "base/settings_source.h"
#include "base/settings_table.h"
#include "base/status.h"
#include "base/util.h"

#include <ctype.h>
#include <stdint.h>
#include <string.h>

enum {
    NAME_BYTES_COMPARED = 64
};

static bool is_in_table(const char *name) {
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        if (strcmp(name, setting->name) == 0 ||
            (setting->alias && strcmp(name, setting->alias) == 0)) {
            return true;
        }
    }
    return false;
}

/* The alias counts only if the name is unset, or set with lower priority. */
static const struct variable *variable_for(const struct settings_source *source,
                                           const struct setting *setting) {
    const struct variable *named = settings_source_find(source, setting->name);
    const struct variable *aliased =
        setting->alias ? settings_source_find(source, setting->alias) : NULL;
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

static void warn_of_unknown_names(const struct settings_source *source) {
    for (const struct variable *each = source->variables; each; each = each->next) {
        const bool for_the_tests = strcmp(each->name, "RONDO_BUILD_DIR") == 0;
        if (is_rondo_name(each->name) && !is_in_table(each->name) && !for_the_tests) {
            log_once(LOG_WARN, "%s in %s is not a setting; the nearest is %s", each->name,
                     settings_source_origin(source, each->origin), nearest_name(each->name));
        }
    }
}

static const char *shown_value(const struct setting *setting, const struct variable *variable) {
    if (!variable) {
        return setting->default_value;
    }
    return setting->type == &setting_type_secret ? "(hidden)" : variable->value;
}

static bool parse(const struct setting *setting, const char *text, struct setting_values *values) {
    return setting->bytes == 0 ||
           setting->type->parse(setting, text, (char *)values + setting->offset);
}

/* A malformed setting keeps its default. Gives the first such, or NULL. */
static const struct setting *parse_all(const struct settings_source *source,
                                       struct setting_values *values) {
    const struct setting *malformed = NULL;
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        const struct variable *variable = variable_for(source, setting);
        if (variable && parse(setting, variable->value, values)) {
            continue;
        }
        parse(setting, setting->default_value, values);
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
    warn_of_unknown_names(source);
    if (malformed) {
        const struct variable *variable = variable_for(source, malformed);
        return fail(RONDO_ERROR_ARGUMENT, "%s is \"%.300s\" in %s, but it takes %s", variable->name,
                    shown_value(malformed, variable),
                    settings_source_origin(source, variable->origin), malformed->type->accepted);
    }
    *settings = values.settings;
    settings->p2p_disable |= values.p2p_level == 0;
    settings->pxn_disable |= values.pxn_level == 0;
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
            if (!is_rondo_name(each->name) && !is_in_table(each->name)) {
                const struct setting other = {
                    .name = each->name, .default_value = "", .help = "Rondo has no such setting."};
                describe(&source, &other, visit, context);
            }
        }
    }
    settings_source_free(&source);
    return status;
}
