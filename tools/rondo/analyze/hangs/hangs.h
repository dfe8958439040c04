/* Which rank made a job hang, from the dumps of PyTorch's Flight Recorder. */
#pragma once

#include "rondo/analyze/hangs/dump.h"

#include <stdio.h>

/* Adds the hangs, and their findings, if any input is a dump. Returns whether one is. */
bool find_hangs(struct analysis *analysis);

/* As a JSON array. */
void write_hangs(FILE *file, const struct hangs *hangs);

void hangs_free(struct hangs *hangs);
