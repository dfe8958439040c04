#include "util/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void text_add(struct text *text, const char *format, ...) {
    char *end = text->string + text->length;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(end, sizeof text->string - text->length, format, arguments);
    va_end(arguments);
    text->length += strlen(end);
}
