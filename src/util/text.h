/* A message that is put together in parts. What does not fit is cut off. */
#ifndef RONDO_UTIL_TEXT_H
#define RONDO_UTIL_TEXT_H

#include "util/status.h"

struct text {
    size_t length;
    char string[STATUS_TEXT_BYTES];
};

void text_add(struct text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
