/* Reading the command line, and ending a command that cannot go on. */
#pragma once

#include "util/types.h"

#include <getopt.h>
#include <stdbool.h>
#include <stdlib.h>

enum {
    EXIT_USAGE = 2, /* the exit status for a bad command line */
    EVERY = -1,     /* the value of a flag that was given as "all" */
    MESSAGE_BYTES = 4096
};

/* Writes "rondo: " and the message to stderr, as one line. */
void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Complains, and exits with `status`. */
_Noreturn void die(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Takes what an allocating function returned. */
void *allocated_or_die(void *memory) __attribute__((returns_nonnull));

static inline void *allocate_or_die(size_t count, size_t bytes) {
    return allocated_or_die(calloc(count, bytes));
}

enum flag_kind {
    FLAG_SWITCH,
    FLAG_TEXT,
    FLAG_SIZE,
    FLAG_INT,
    FLAG_INT_OR_ALL,
    FLAG_CUSTOM
};

/* A row of a command's table of flags, from which they are both parsed and described. */
struct flag {
    char letter; /* or 0 */
    const char *name;
    const char *placeholder; /* stands for the value in the help; NULL if the flag takes none */
    enum flag_kind kind;
    void *target;
    int minimum;
    int maximum;
    const char *const *choices; /* from 0 to `maximum` */
    void (*parse)(const char *text, void *target);
    const char *help;
};

/* Each fills the columns between the name and the help. The targets are bool, text, size_t, int. */
#define SWITCH(target) NULL, FLAG_SWITCH, (target), 0, 0, NULL, NULL
#define TEXT(word, target) word, FLAG_TEXT, (target), 0, 0, NULL, NULL
#define SIZE(target) "SIZE", FLAG_SIZE, (target), 0, 0, NULL, NULL
#define NUMBER(word, target, least, most) word, FLAG_INT, (target), least, most, NULL, NULL
#define CHOICE(word, target, names, count) word, FLAG_INT, (target), 0, (count)-1, names, NULL
#define CUSTOM(word, parse, target) word, FLAG_CUSTOM, (target), 0, 0, NULL, parse
/* As CHOICE, but "all" gives EVERY. With no names, it takes a number below `count`. */
#define CHOICE_OR_ALL(word, target, names, count)                                                  \
    word, FLAG_INT_OR_ALL, (target), 0, (count)-1, names, NULL

enum flag_place {
    ANYWHERE,
    BEFORE_OPERANDS
};

/*
 * Reads the flags, whose table ends with a row of zeros, and leaves `optind` at the first operand.
 * For --help it prints `usage` and the flags, and exits. This and the functions below exit with
 * EXIT_USAGE if they refuse a text, which they name as `what`.
 */
void parse_flags(int argc, char **argv, const char *usage, const struct flag *flags,
                 enum flag_place place);

/* The list, which ends with NULL, must be empty. */
void refuse_operands(char **operands);

int integer_from(const char *what, const char *text, int minimum, int maximum);
size_t size_from(const char *what, const char *text); /* K, M and G are powers of 1024 */
enum kind collective_from(const char *what, const char *text);

/* For CHOICE, in the order of rondo_type. */
extern const char *const type_names[TYPE_COUNT];
