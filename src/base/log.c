#include "base/log.h"

#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>

void log_write(enum log_level level, const char *format, ...) {
    if (level > LOG_WARN) {
        return;
    }
    char text[STATUS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "Rondo: %s\n", text);
}
