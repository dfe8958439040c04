#include "rondo/drop_in.h"

#include "rondo/arguments.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool drop_in_locate(char path[PATH_MAX]) {
    const ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = '\0';
    /* From PREFIX/bin/rondo to PREFIX. */
    for (int level = 0; level < 2; level++) {
        char *slash = strrchr(path, '/');
        if (slash) {
            *slash = '\0';
        }
    }
    const size_t prefix_length = strlen(path);
    snprintf(path + prefix_length, PATH_MAX - prefix_length, "/lib/rondo/" DROP_IN_NAME);
    return access(path, R_OK) == 0;
}

bool drop_in_require(char path[PATH_MAX]) {
    if (!drop_in_locate(path)) {
        complain("the drop-in is missing: it should be at %s", path);
        return false;
    }
    return true;
}
