/*
 * The user's key: 128 random bits in a file of the user's home. Hosts that share the home share it,
 * and ranks that were given no secret prove it to each other.
 */
#ifndef RONDO_BOOTSTRAP_USER_KEY_H
#define RONDO_BOOTSTRAP_USER_KEY_H

#include "util/text.h"

#include <stdbool.h>
#include <stdint.h>

#define USER_KEY_FILE ".rondo_key"

/* Makes it if there is none. It logs nothing, since a job on one host can do without. */
bool user_key_load(uint64_t key[2], struct text *trouble);

#endif
