#ifndef RONDO_BOOTSTRAP_DEADLOCK_H
#define RONDO_BOOTSTRAP_DEADLOCK_H

#include "bootstrap/roster.h"

/*
 * Whether `rank` waits only for ranks that, in the end, wait only for each other. If so, it adds
 * the cycle to the text. It is never wrong: their notices show that all were stuck at the same
 * moment, and that each has looked again since.
 */
bool deadlock_find(const struct roster *roster, int rank, struct text *text);

#endif
