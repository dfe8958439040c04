/* Quantities in words. */
#ifndef RONDO_ANALYZE_UNITS_H
#define RONDO_ANALYZE_UNITS_H

#include <stdint.h>

struct words {
    char text[32];
};

/* As "12.3 ms" and "1.5 MiB". An unknown size is "-". */
struct words time_in_words(int64_t time);
struct words size_in_words(int64_t bytes);

static inline double percent(double part, double whole) {
    return whole > 0 ? 100 * part / whole : 0;
}

#endif
