/* Reads one file into its traces and ranks, or into its errors. */
#ifndef RONDO_ANALYZE_READ_H
#define RONDO_ANALYZE_READ_H

#include "rondo/analyze/kinds.h"

void input_read(struct input *input, const struct patterns *patterns, bool keeps_spans);
void input_free(struct input *input);

#endif
