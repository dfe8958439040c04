/* A seeded slice of fuzzing: the fixtures, joined and mutated. It finds most under sanitizers. */
#include "fuzz/analyze.h"
#include "support/harness.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    ROUNDS = 4000,
    MOST_BYTES = 64 << 10
};

struct mutant {
    unsigned short random[3];
    size_t length;
    char bytes[MOST_BYTES];
};

static size_t below(struct mutant *mutant, size_t limit) {
    return limit > 0 ? (size_t)nrand48(mutant->random) % limit : 0;
}

static void append_file(struct mutant *mutant, const char *path) {
    FILE *file = fopen(path, "re");
    CHECK(file);
    mutant->length += fread(mutant->bytes + mutant->length, 1, MOST_BYTES - mutant->length, file);
    fclose(file);
}

static void replace(struct mutant *mutant, size_t at, size_t removed, const char *text,
                    size_t added) {
    if (at + removed <= mutant->length && mutant->length + added <= MOST_BYTES) {
        char *place = mutant->bytes + at;
        memmove(place + added, place + removed, mutant->length - at - removed);
        memcpy(place, text, added);
        mutant->length += added - removed;
    }
}

static void replace_number(struct mutant *mutant, size_t at) {
    static const char *const numbers[] = {"0",
                                          "-1",
                                          "1e14",
                                          "-1e14",
                                          "4e15",
                                          "3999999999999999.999",
                                          "1e-9",
                                          "1e999",
                                          "nan",
                                          "1500",
                                          "9223372036854775797",
                                          "16777215"};
    while (at < mutant->length && (mutant->bytes[at] < '0' || mutant->bytes[at] > '9')) {
        at++;
    }
    size_t end = at;
    while (end < mutant->length && mutant->bytes[end] >= '0' && mutant->bytes[end] <= '9') {
        end++;
    }
    const char *number = numbers[below(mutant, LENGTH(numbers))];
    replace(mutant, at, end - at, number, strlen(number));
}

static void mutate(struct mutant *mutant) {
    static const char *const fragments[] = {
        "\"", "\\", "\\\"", "{", "}", "[", "]", ",", ":", "\\u", "\n", "\"}", "\\ud83d\\ude00"};
    const size_t at = below(mutant, mutant->length);
    const size_t from = below(mutant, mutant->length);
    const char *fragment = fragments[below(mutant, LENGTH(fragments))];
    char copy[512] = {(char)below(mutant, 256)};
    const size_t length = below(mutant, sizeof copy) % (mutant->length - from + 1);
    switch (below(mutant, 8)) {
    case 0:
        replace(mutant, at, 1, copy, 1);
        break;
    case 1:
        replace(mutant, at, 0, fragment, strlen(fragment));
        break;
    case 2:
        replace(mutant, from, below(mutant, 4) ? length : mutant->length - from, "", 0);
        break;
    case 3:
        replace(mutant, at, 0, memcpy(copy, mutant->bytes + from, length), length);
        break;
    default:
        replace_number(mutant, at);
    }
}

static void mutated_fixtures_give_possible_figures(void) {
    static struct mutant mutant = {.random = {1, 2, 3}};
    glob_t seeds;
    CHECK_EQUAL(glob("tests/data/traces/*.json", 0, NULL, &seeds), 0);
    for (size_t round = 0; round < ROUNDS; round++) {
        mutant.length = 0;
        /* Neighbours are often two ranks of one job. */
        for (size_t i = 0, count = 1 + below(&mutant, 2); i < count; i++) {
            append_file(&mutant, seeds.gl_pathv[(round + i) % seeds.gl_pathc]);
        }
        for (size_t left = 1 + below(&mutant, 12); left > 0; left--) {
            mutate(&mutant);
        }
        LLVMFuzzerTestOneInput((const uint8_t *)mutant.bytes, mutant.length);
    }
    globfree(&seeds);
    CHECK_THAT(fuzz_accepted > ROUNDS / 2, "only %zu mutants were read", fuzz_accepted);
}

/* A pickle bears few changes of length, and its numbers are single bytes. */
static void mutate_in_place(struct mutant *mutant) {
    const size_t at = below(mutant, mutant->length);
    const size_t other = below(mutant, mutant->length);
    mutant->bytes[at] = (char)(below(mutant, 2) ? (size_t)mutant->bytes[other] : below(mutant, 8));
}

static void mutated_dumps_are_read_or_refused(void) {
    static struct mutant mutant = {.random = {4, 5, 6}};
    glob_t seeds;
    CHECK_EQUAL(glob("tests/data/dumps/*", 0, NULL, &seeds), 0);
    for (size_t round = 0; round < ROUNDS / 2; round++) {
        mutant.length = 0;
        for (size_t files = 1 + below(&mutant, 5); files > 0; files--) {
            append_file(&mutant, seeds.gl_pathv[below(&mutant, seeds.gl_pathc)]);
            replace(&mutant, mutant.length, 0, FUZZ_NEXT_FILE,
                    files > 1 ? strlen(FUZZ_NEXT_FILE) : 0);
        }
        for (size_t left = 1 + below(&mutant, 8); left > 0; left--) {
            (below(&mutant, 4) ? mutate_in_place : mutate)(&mutant);
        }
        LLVMFuzzerTestOneInput((const uint8_t *)mutant.bytes, mutant.length);
    }
    globfree(&seeds);
    CHECK_THAT(fuzz_hangs > ROUNDS / 8, "only %zu mutants showed a hang", fuzz_hangs);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {CASE(mutated_fixtures_give_possible_figures),
                                             CASE(mutated_dumps_are_read_or_refused)};
    return RUN_CASES(cases, argc, argv);
}
