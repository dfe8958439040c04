/*
 * Running out of file descriptors. A rank needs a few to reach its peers and tell them of that, so
 * the process keeps some in reserve while it has a communicator or a listener. Any thread may call
 * these.
 */
#pragma once

#include "util/clock.h"
#include "util/text.h"

#include <errno.h>
#include <stdbool.h>

static inline bool is_lack_of_descriptors(int error) {
    return error == EMFILE || error == ENFILE;
}

/* Whether the process could open that many more now, up to 8. It keeps errno. */
bool descriptors_are_free(int count);

/* Adds "has run out of file descriptors (ulimit -n is 1024)". */
void descriptors_describe_lack(struct text *text);

/* The reserve exists from the first hold to the last drop. */
void reserve_hold(void);
void reserve_drop(void);

/* If it cannot be filled it is left empty, and this gives false. */
bool reserve_fill(void);

/* Frees the reserve for use. Gives false if it was empty. */
bool reserve_release(void);
