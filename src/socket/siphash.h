/* SipHash-2-4 with 128 bits of output: a keyed hash that proves knowledge of the key. */
#pragma once

#include <stddef.h>
#include <stdint.h>

void siphash(const uint64_t key[2], const void *bytes, size_t count, uint64_t hash[2]);
