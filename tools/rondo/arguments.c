#include "rondo/arguments.h"

#include "util/text.h"
#include "util/util.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    MOST_FLAGS = 64,
    FIRST_LONG_CODE = UCHAR_MAX + 1 /* getopt_long's codes for flags that have no letter */
};

/* nccl-tests' names. */
static const struct {
    const char *alias;
    const char *name;
} aliases[] = {
    {"half", "float16"},        {"float", "float32"},      {"double", "float64"},
    {"f8e4m3", "float8_e4m3"},  {"f8e5m2", "float8_e5m2"}, {"mulsum", "premul_sum"},
    {"alltoall", "all_to_all"},
};

/* One write, so that the lines of several ranks do not mix. */
__attribute__((format(printf, 1, 0))) static void write_line(const char *format, va_list values) {
    char text[MESSAGE_BYTES];
    vsnprintf(text, sizeof text, format, values);
    fprintf(stderr, "rondo: %s\n", text);
}

void complain(const char *format, ...) {
    va_list values;
    va_start(values, format);
    write_line(format, values);
    va_end(values);
}

void die(int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    write_line(format, values);
    va_end(values);
    exit(status);
}

void *allocated_or_die(void *memory) {
    if (!memory) {
        complain("out of memory");
        _exit(EXIT_FAILURE); /* exit handlers could wait for a benchmark's threads */
    }
    return memory;
}

int integer_from(const char *what, const char *text, int minimum, int maximum) {
    char *end = NULL;
    errno = 0;
    const long parsed = strtol(text, &end, 10);
    if (end == text || *end || errno || parsed < minimum || parsed > maximum) {
        die(EXIT_USAGE, "%s must be a whole number from %d to %d, not '%s'", what, minimum, maximum,
            text);
    }
    return (int)parsed;
}

size_t size_from(const char *what, const char *text) {
    static const char suffixes[] = "KMG";
    char *end = NULL;
    errno = 0;
    const unsigned long long number = strtoull(text, &end, 10);
    const char *suffix = *end ? strchr(suffixes, toupper((unsigned char)*end)) : NULL;
    const int shift = suffix ? 10 * (int)(suffix - suffixes + 1) : 0;
    if (!isdigit((unsigned char)text[0]) || end[suffix ? 1 : 0]) {
        die(EXIT_USAGE, "%s must be a size such as 512, 4K, 16M or 1G, not '%s'", what, text);
    }
    if (errno || number > (SIZE_MAX >> 1 >> shift)) {
        die(EXIT_USAGE, "%s is too large: '%s'", what, text);
    }
    return (size_t)number << shift;
}

static int choice_from(const char *what, const char *text, const char *const *names, int count) {
    const char *name = text;
    for (size_t i = 0; i < COUNT_OF(aliases); i++) {
        name = strcmp(text, aliases[i].alias) == 0 ? aliases[i].name : name;
    }
    struct text list = {0};
    for (int i = 0; i < count; i++) {
        if (strcmp(name, names[i]) == 0) {
            return i;
        }
        text_add(&list, "%s%s", i ? ", " : "", names[i]);
    }
    die(EXIT_USAGE, "%s must be one of %s, not '%s'", what, list.string, text);
}

#define NAME_COLUMN(constant, name, ...) #name,

const char *const type_names[TYPE_COUNT] = {FOR_EACH_TYPE(NAME_COLUMN)};

enum kind collective_from(const char *what, const char *text) {
    static const char *const names[] = {FOR_EACH_COLLECTIVE(NAME_COLUMN)};
    return (enum kind)choice_from(what, text, names, COLLECTIVE_COUNT);
}

static void set_flag(const struct flag *flag, const char *text) {
    char what[64];
    snprintf(what, sizeof what, "-%c%s", flag->letter ? flag->letter : '-',
             flag->letter ? "" : flag->name);
    if (flag->kind == FLAG_SWITCH) {
        *(bool *)flag->target = true;
    } else if (flag->kind == FLAG_TEXT) {
        *(const char **)flag->target = text;
    } else if (flag->kind == FLAG_SIZE) {
        *(size_t *)flag->target = size_from(what, text);
    } else if (flag->kind == FLAG_CUSTOM) {
        flag->parse(text, flag->target);
    } else if (flag->kind == FLAG_INT_OR_ALL && strcmp(text, "all") == 0) {
        *(int *)flag->target = EVERY;
    } else if (flag->choices) {
        *(int *)flag->target = choice_from(what, text, flag->choices, flag->maximum + 1);
    } else {
        *(int *)flag->target = integer_from(what, text, flag->minimum, flag->maximum);
    }
}

static void print_flag(const struct flag *flag) {
    char spelling[64];
    snprintf(spelling, sizeof spelling, "--%s %s", flag->name,
             flag->placeholder ? flag->placeholder : "");
    const char letter[] = {'-', flag->letter, ',', '\0'};
    printf("  %3s %-24s%s\n", flag->letter ? letter : "", spelling, flag->help);
}

static _Noreturn void exit_with_help(const char *usage, const struct flag *flags) {
    puts(usage);
    for (; flags->name; flags++) {
        print_flag(flags);
    }
    print_flag(&(struct flag){.letter = 'h', .name = "help", .help = "print this text"});
    exit(fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE);
}

void parse_flags(int argc, char **argv, const char *usage, const struct flag *flags,
                 enum flag_place place) {
    struct option names[MOST_FLAGS + 2] = {{"help", no_argument, NULL, 'h'}};
    const struct flag *flag_of_code[FIRST_LONG_CODE + MOST_FLAGS] = {0};
    struct text letters = {0};
    text_add(&letters, "%s:h", place == BEFORE_OPERANDS ? "+" : "");
    for (int i = 0; i < MOST_FLAGS && flags[i].name; i++) {
        const int code = flags[i].letter ? flags[i].letter : FIRST_LONG_CODE + i;
        flag_of_code[code] = &flags[i];
        names[i + 1] = (struct option){flags[i].name, flags[i].placeholder != NULL, NULL, code};
        if (flags[i].letter) {
            text_add(&letters, "%c%s", code, flags[i].placeholder ? ":" : "");
        }
    }
    for (int code; (code = getopt_long(argc, argv, letters.string, names, NULL)) != -1;) {
        if (flag_of_code[code]) {
            set_flag(flag_of_code[code], optarg);
        } else if (code == 'h') {
            exit_with_help(usage, flags);
        } else if (code == ':') {
            die(EXIT_USAGE, "%s needs a value", argv[optind - 1]);
        } else if (optopt > ' ' && optopt <= '~') {
            die(EXIT_USAGE, "unknown option -%c; see --help", optopt);
        } else {
            die(EXIT_USAGE, "unknown option %s; see --help", argv[optind - 1]);
        }
    }
}

void refuse_operands(char **operands) {
    if (*operands) {
        die(EXIT_USAGE, "unexpected argument '%s'", *operands);
    }
}
