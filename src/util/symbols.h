/* Fills a struct of function pointers from a library that is loaded at run time. */
#ifndef RONDO_UTIL_SYMBOLS_H
#define RONDO_UTIL_SYMBOLS_H

#include <stddef.h>

struct symbol {
    const char *name;
    size_t offset; /* of its member */
};

/* Returns the name of a symbol that is missing, whose member is then NULL, or NULL if none is. */
const char *symbols_bind(void *library, const struct symbol *symbols, size_t count,
                         void *functions);

#endif
