/* The drop-in that was built or installed with this command. */
#ifndef RONDO_DROP_IN_H
#define RONDO_DROP_IN_H

#include <limits.h>
#include <stdbool.h>

#define DROP_IN_NAME "libnccl.so.2"

/* Writes where it should be, as an absolute path, and gives whether it is there. */
bool drop_in_locate(char path[PATH_MAX]);

/* The same, with a complaint if it is missing. */
bool drop_in_require(char path[PATH_MAX]);

#endif
