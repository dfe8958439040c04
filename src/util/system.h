/* Services of the operating system, with Rondo's error reporting. */
#pragma once

#include "rondo.h"

#include <pthread.h>
#include <stdbool.h>

/* The thread takes none of the user's signals. */
rondo_status thread_start(pthread_t *thread, const char *name, void *(*body)(void *),
                          void *argument);

rondo_status random_bytes(void *bytes, size_t count);

/* Reads as much as fits, as a string. False, with an empty string, if there is nothing to read. */
bool file_read_start(const char *path, char *text, size_t capacity);

/* Growing a file past this would raise SIGXFSZ. SIZE_MAX if there is no limit. */
size_t file_size_limit(void);

/* Anonymous memory that can be shared. Its pages cost nothing until they are touched. */
rondo_status memory_file_create(const char *name, size_t bytes, int *file);
rondo_status memory_file_map(int file, size_t offset, size_t bytes, void **memory);

/* Closes *descriptor unless it is -1, and sets it to -1. */
void descriptor_close(int *descriptor);

struct symbol {
    const char *name;
    size_t offset; /* of its member */
};

/*
 * Fills a struct of function pointers from a library that was loaded at run time. Returns the name
 * of a symbol that is missing, whose member is then NULL, or NULL if none is.
 */
const char *symbols_bind(void *library, const struct symbol *symbols, size_t count,
                         void *functions);
