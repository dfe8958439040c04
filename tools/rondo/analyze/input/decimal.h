/* Reads numbers exactly: a double would keep only 0.25 us of a time since 1970. */
#ifndef RONDO_ANALYZE_INPUT_DECIMAL_H
#define RONDO_ANALYZE_INPUT_DECIMAL_H

#include <stdint.h>

/*
 * Gives the number at `text` times 10 to the `scale`, rounded to nearest. Returns where the number
 * ends, or NULL if there is none or it does not fit.
 */
const char *decimal_parse(const char *text, int scale, int64_t *value);

#endif
