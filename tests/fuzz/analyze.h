#pragma once

#include <stddef.h>
#include <stdint.h>

/* Analyses the bytes as a file and writes every report. Aborts if the figures are impossible. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count);

/* How many inputs were read as traces. */
extern size_t fuzz_accepted;
