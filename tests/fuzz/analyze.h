#pragma once

#include <stddef.h>
#include <stdint.h>

/* It ends one file of an input, and starts another. */
#define FUZZ_NEXT_FILE "\f\f\f"

/* Analyses the bytes as a folder and writes every report. Aborts if the figures are impossible. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count);

/* How many inputs were read, and how many of those showed a hang. */
extern size_t fuzz_accepted;
extern size_t fuzz_hangs;
