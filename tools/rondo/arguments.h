/*
 * Reading the command line. A parser that refuses `text` says why on stderr, naming it as `what`,
 * and returns false.
 */
#ifndef RONDO_ARGUMENTS_H
#define RONDO_ARGUMENTS_H

#include "util/types.h"

#include <getopt.h>
#include <stdbool.h>
#include <stddef.h>

enum {
    EXIT_USAGE = 2, /* the exit status for a bad command line */
    MESSAGE_BYTES = 4096
};

/* Writes "rondo: " and the message to stderr, as one line. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Words what getopt_long refused. Its option string must begin with ':' or "+:". */
void complain_about_option(int getopt_result, char **argv);

/* A row of a command's table of flags, from which they are both parsed and described. */
struct flag {
    char letter; /* or 0 */
    const char *name;
    const char *placeholder; /* stands for the value in the help; NULL if the flag takes none */
    bool (*parse)(const struct flag *flag, const char *what, const char *text);
    void *target;
    int minimum;
    int maximum;
    const char *const *choices; /* from 0 to `maximum` */
    const char *help;
};

/* Each fills the columns between the name and the help. The targets are bool, text, size_t, int. */
#define SWITCH(target) NULL, flag_switch, (target), 0, 0, NULL
#define TEXT(placeholder, target) placeholder, flag_text, (target), 0, 0, NULL
#define SIZE(target) "SIZE", flag_size, (target), 0, 0, NULL
#define NUMBER(placeholder, target, least, most)                                                   \
    placeholder, flag_number, (target), least, most, NULL
#define CHOICE(placeholder, target, names, count)                                                  \
    placeholder, flag_choice, (target), 0, (count)-1, names
#define CUSTOM(placeholder, parse, target) placeholder, parse, (target), 0, 0, NULL

bool flag_switch(const struct flag *flag, const char *what, const char *text);
bool flag_text(const struct flag *flag, const char *what, const char *text);
bool flag_size(const struct flag *flag, const char *what, const char *text);
bool flag_number(const struct flag *flag, const char *what, const char *text);
bool flag_choice(const struct flag *flag, const char *what, const char *text);

enum flag_place {
    ANYWHERE,
    BEFORE_OPERANDS
};

/*
 * Reads the flags, whose table ends with a row of zeros, and leaves `optind` at the first operand.
 * For --help it prints `usage` and the flags, and ends the process.
 */
bool parse_flags(int argc, char **argv, const char *usage, const struct flag *flags,
                 enum flag_place place);

bool parse_integer(const char *what, const char *text, int minimum, int maximum, int *value);

/* Bytes, with an optional K, M or G for a power of 1024. */
bool parse_size(const char *what, const char *text, size_t *bytes);

/* Gives the position of `text` among `names`. It knows nccl-tests' float, mulsum and the like. */
bool parse_choice(const char *what, const char *text, const char *const *names, int count,
                  int *choice);

bool parse_collective(const char *what, const char *text, enum kind *kind);

/* For CHOICE, in the order of rondo_type. */
extern const char *const type_names[TYPE_COUNT];

#endif
