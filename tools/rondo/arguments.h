/*
 * Reading the command line. A parser that refuses `text` says why on stderr, naming it as `what`,
 * and returns false.
 */
#ifndef RONDO_ARGUMENTS_H
#define RONDO_ARGUMENTS_H

#include "util/types.h"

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

bool parse_integer(const char *what, const char *text, int minimum, int maximum, int *value);

/* Bytes, with an optional K, M or G for a power of 1024. */
bool parse_size(const char *what, const char *text, size_t *bytes);

/* Gives the position of `text` among `names`. */
bool parse_choice(const char *what, const char *text, const char *const *names, int count,
                  int *choice);

/* These also take the spellings of nccl-tests, such as float, mulsum and alltoall. */
bool parse_type(const char *what, const char *text, rondo_type *type);
bool parse_op(const char *what, const char *text, enum op *op);
bool parse_collective(const char *what, const char *text, enum kind *kind);

#endif
