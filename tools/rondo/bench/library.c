#include "rondo/bench/library.h"

#include "rondo/bench/fatal.h"
#include "util/util.h"

#include <dlfcn.h>
#include <errno.h>
#include <gnu/lib-names.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SYMBOL_ROW(member, symbol, is_needed)                                                      \
    {#symbol, offsetof(struct library, member), is_needed},

static const struct {
    const char *name;
    size_t offset;
    bool is_needed;
} symbols[] = {FOR_EACH_NCCL_FUNCTION(SYMBOL_ROW)};

/*
 * With RTLD_LOCAL neither library sees the other's names. A preloaded one, as under `rondo run`,
 * would still capture the calls that this one makes to itself, unless it binds deeply. That is not
 * done otherwise, since sanitizers forbid it. It would also answer to any NCCL's path through its
 * own dlopen, so this calls the C library's.
 */
static void *open_apart(const char *path) {
    const int binding = dlsym(RTLD_DEFAULT, "ncclGetVersion") ? RTLD_DEEPBIND : 0;
    typedef void *open_function(const char *file, int mode);
    open_function *true_dlopen = (open_function *)dlsym(dlopen(LIBDL_SO, RTLD_NOW), "dlopen");
    void *handle = true_dlopen(path, RTLD_NOW | RTLD_LOCAL | binding);
    if (!handle) {
        fatal("cannot load %s", dlerror());
    }
    return handle;
}

void library_load(struct library *library, const char *path, const struct library *other) {
    /* A bare file name would match the SONAME of whichever library came first. */
    char full_path[PATH_MAX];
    if (!realpath(path, full_path)) {
        fatal("cannot load %s: %s", path, strerror(errno));
    }
    library->handle = open_apart(full_path);
    for (size_t i = 0; i < COUNT_OF(symbols); i++) {
        void *function = dlsym(library->handle, symbols[i].name);
        if (!function && symbols[i].is_needed) {
            fatal("%s is not an NCCL library: it lacks %s", path, symbols[i].name);
        }
        memcpy((char *)library + symbols[i].offset, (const void *)&function, sizeof function);
    }

    library->native = dlsym(library->handle, "rondo_version");
    if (other && library->native && library->native == other->native &&
        library->version != other->version) {
        fatal("%s is another build of Rondo, and would run the first one's librondo: time it in a "
              "run of its own, with --library",
              path);
    }
    int version = 0;
    library->version(&version);
    snprintf(library->name, sizeof library->name, "%s %d.%d.%d (%s)",
             library->native ? "Rondo, as NCCL" : "NCCL", version / 10000, version / 100 % 100,
             version % 100, full_path);
}

void library_fail(const struct library *library, const char *what, ncclResult_t result) {
    const char *detail = library->last_error ? library->last_error(NULL) : "";
    fatal("%s failed in %s: %s%s%s", what, library->name, library->error_string(result),
          *detail ? ": " : "", detail);
}
