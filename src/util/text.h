/* Text for people: building messages, and printing what users chose. */
#pragma once

#include "util/status.h"

#include <stdio.h>

/* A message that is put together in parts. What does not fit is cut off. */
struct text {
    size_t length;
    char string[STATUS_TEXT_BYTES];
};

void text_add(struct text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Users' text need not be UTF-8. This shows control characters and stray bytes as \xNN. */
void print_for_terminal(FILE *file, const char *text);

/* Adds the quotes. A stray byte becomes U+FFFD. Safe inside an HTML script element too. */
void print_json_string(FILE *file, const char *text);
