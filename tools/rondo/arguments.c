#include "rondo/arguments.h"

#include "util/util.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *alias;
    const char *name;
} aliases[] = {
    {"half", "float16"},        {"float", "float32"},      {"double", "float64"},
    {"f8e4m3", "float8_e4m3"},  {"f8e5m2", "float8_e5m2"}, {"mulsum", "premul_sum"},
    {"alltoall", "all_to_all"},
};

void complain(const char *format, ...) {
    /* One write, so that the lines of several ranks do not mix. */
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "rondo: %s\n", text);
}

void complain_about_option(int getopt_result, char **argv) {
    if (getopt_result == ':') {
        complain("%s needs a value", argv[optind - 1]);
    } else if (optopt > ' ' && optopt <= '~') {
        complain("unknown option -%c; see --help", optopt);
    } else {
        complain("unknown option %s; see --help", argv[optind - 1]);
    }
}

bool parse_integer(const char *what, const char *text, int minimum, int maximum, int *value) {
    char *end = NULL;
    errno = 0;
    const long parsed = strtol(text, &end, 10);
    if (end == text || *end || errno || parsed < minimum || parsed > maximum) {
        complain("%s must be a whole number from %d to %d, not '%s'", what, minimum, maximum, text);
        return false;
    }
    *value = (int)parsed;
    return true;
}

bool parse_size(const char *what, const char *text, size_t *bytes) {
    static const char suffixes[] = "KMG";
    char *end = NULL;
    errno = 0;
    const unsigned long long number = strtoull(text, &end, 10);
    const char *suffix = *end ? strchr(suffixes, toupper((unsigned char)*end)) : NULL;
    const int shift = suffix ? 10 * (int)(suffix - suffixes + 1) : 0;
    if (!isdigit((unsigned char)text[0]) || end[suffix ? 1 : 0]) {
        complain("%s must be a size such as 512, 4K, 16M or 1G, not '%s'", what, text);
        return false;
    }
    if (errno || number > (SIZE_MAX >> 1 >> shift)) {
        complain("%s is too large: '%s'", what, text);
        return false;
    }
    *bytes = (size_t)number << shift;
    return true;
}

static const char *resolve_alias(const char *text) {
    for (size_t i = 0; i < COUNT_OF(aliases); i++) {
        if (strcmp(text, aliases[i].alias) == 0) {
            return aliases[i].name;
        }
    }
    return text;
}

bool parse_choice(const char *what, const char *text, const char *const *names, int count,
                  int *choice) {
    const char *name = resolve_alias(text);
    char list[MESSAGE_BYTES] = "";
    for (int i = 0; i < count; i++) {
        if (strcmp(name, names[i]) == 0) {
            *choice = i;
            return true;
        }
        const size_t length = strlen(list);
        snprintf(list + length, sizeof list - length, "%s%s", i ? ", " : "", names[i]);
    }
    complain("%s must be one of %s, not '%s'", what, list, text);
    return false;
}

#define NAME_COLUMN(constant, name, ...) #name,

bool parse_type(const char *what, const char *text, rondo_type *type) {
    static const char *const names[] = {FOR_EACH_TYPE(NAME_COLUMN)};
    int choice = 0;
    if (!parse_choice(what, text, names, TYPE_COUNT, &choice)) {
        return false;
    }
    *type = (rondo_type)choice;
    return true;
}

bool parse_op(const char *what, const char *text, enum op *op) {
    int choice = 0;
    if (!parse_choice(what, text, op_names, OP_COPY, &choice)) {
        return false;
    }
    *op = (enum op)choice;
    return true;
}

bool parse_collective(const char *what, const char *text, enum kind *kind) {
    static const char *const names[] = {FOR_EACH_COLLECTIVE(NAME_COLUMN)};
    int choice = 0;
    if (!parse_choice(what, text, names, COLLECTIVE_COUNT, &choice)) {
        return false;
    }
    *kind = (enum kind)choice;
    return true;
}
