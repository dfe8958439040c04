#include "rondo/analyze/list.h"

#include "util/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void *allocated(void *memory) {
    if (!memory) {
        fputs("rondo: out of memory; analyze fewer files at a time\n", stderr);
        _exit(EXIT_FAILURE);
    }
    return memory;
}

void *grow(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    *capacity = max_size(needed, *capacity + *capacity / 2 + 8);
    return allocated(reallocarray(items, *capacity, item_bytes));
}

void note(struct notes *notes, const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    LIST_ADD(notes, allocated(length < 0 ? NULL : text));
}

void notes_free(struct notes *notes) {
    FOR_EACH(text, notes) {
        free(*text);
    }
    LIST_FREE(notes);
}
