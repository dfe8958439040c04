/* Prints text that users chose. It may hold control characters, and need not be UTF-8. */
#ifndef RONDO_UTIL_ESCAPE_H
#define RONDO_UTIL_ESCAPE_H

#include <stdio.h>

/* Shows control characters and stray bytes as \xNN. */
void print_for_terminal(FILE *file, const char *text);

/* Adds the quotes. A stray byte becomes U+FFFD. Safe inside an HTML script element too. */
void print_json_string(FILE *file, const char *text);

#endif
