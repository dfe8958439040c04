#include "rondo/arguments.h"
#include "rondo/commands.h"

#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool drop_in_locate(char path[PATH_MAX]) {
    char command[PATH_MAX];
    /* The command is PREFIX/bin/rondo. */
    const char *prefix = realpath("/proc/self/exe", command) ? dirname(dirname(command)) : "/";
    snprintf(path, PATH_MAX, "%s/lib/rondo/" DROP_IN_NAME, strcmp(prefix, "/") == 0 ? "" : prefix);
    return access(path, R_OK) == 0;
}

bool drop_in_require(char path[PATH_MAX]) {
    if (!drop_in_locate(path)) {
        complain("the drop-in is missing: it should be at %s", path);
        return false;
    }
    return true;
}
