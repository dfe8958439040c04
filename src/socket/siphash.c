#include "socket/siphash.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are read as they lie");

static uint64_t rotate(uint64_t word, int bits) {
    return word << bits | word >> (64 - bits);
}

static void mix(uint64_t state[4], int rounds) {
    for (int round = 0; round < rounds; round++) {
        state[0] += state[1];
        state[2] += state[3];
        state[1] = rotate(state[1], 13) ^ state[0];
        state[3] = rotate(state[3], 16) ^ state[2];
        state[0] = rotate(state[0], 32) + state[3];
        state[2] += state[1];
        state[1] = rotate(state[1], 17) ^ state[2];
        state[3] = rotate(state[3], 21) ^ state[0];
        state[2] = rotate(state[2], 32);
    }
}

static void absorb(uint64_t state[4], uint64_t word) {
    state[3] ^= word;
    mix(state, 2);
    state[0] ^= word;
}

static uint64_t squeeze(uint64_t state[4]) {
    mix(state, 4);
    return state[0] ^ state[1] ^ state[2] ^ state[3];
}

void siphash(const uint64_t key[2], const void *bytes, size_t count, uint64_t hash[2]) {
    uint64_t state[4] = {
        key[0] ^ UINT64_C(0x736f6d6570736575), key[1] ^ UINT64_C(0x646f72616e646f6d) ^ 0xee,
        key[0] ^ UINT64_C(0x6c7967656e657261), key[1] ^ UINT64_C(0x7465646279746573)};
    const char *next = bytes;
    uint64_t word;
    for (size_t i = 0; i < count / sizeof word; i++, next += sizeof word) {
        memcpy(&word, next, sizeof word);
        absorb(state, word);
    }
    word = 0;
    memcpy(&word, next, count % sizeof word);
    absorb(state, word | (uint64_t)count << 56);

    state[2] ^= 0xee;
    hash[0] = squeeze(state);
    state[1] ^= 0xdd;
    hash[1] = squeeze(state);
}
