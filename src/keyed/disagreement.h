/* Words the ways in which ranks can differ over one use of a key. */
#ifndef RONDO_KEYED_DISAGREEMENT_H
#define RONDO_KEYED_DISAGREEMENT_H

#include "keyed/keys.h"

/* Every rank has announced the use. Adds nothing, and gives false, if they agree. */
bool disagreement_describe(const struct use *use, const struct peer_table *peers,
                           struct text *text);

#endif
