#include "rondo/analyze/units.h"

#include <stdio.h>

static struct words in_words(int64_t count, const char *const *units, double ratio) {
    double value = (double)count;
    int unit = 0;
    for (; value >= ratio && units[unit + 1]; unit++) {
        value /= ratio;
    }
    const int decimals = unit == 0 || value >= 100 ? 0 : value >= 10 ? 1 : 2;
    struct words words;
    snprintf(words.text, sizeof words.text, "%.*f %s", decimals, value, units[unit]);
    return words;
}

struct words time_in_words(int64_t time) {
    static const char *const units[] = {"ns", "us", "ms", "s", NULL};
    return in_words(time, units, 1000);
}

struct words size_in_words(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", NULL};
    return bytes < 0 ? (struct words){"-"} : in_words(bytes, units, 1024);
}
