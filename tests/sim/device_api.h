/*
 * What a program sees of NCCL 2.32's device API. It owes nothing to Rondo's structs: each field is
 * given by the offset that a compiler finds for it in NVIDIA's headers.
 */
#pragma once

#include <stdint.h>

#define FIELD(type, object, offset) (*(type *)((char *)(object) + (offset)))

/* ncclDevComm */
struct dev_comm {
    uint64_t words[31];
};

enum {
    COMM_VERSION = 4,
    COMM_RANK = 8,
    COMM_RANK_COUNT = 12,
    COMM_RANK_COUNT_RECIPROCAL = 16,
    COMM_LSA_RANK = 20,
    COMM_LSA_SIZE = 24,
    COMM_WINDOW_TABLE = 32,
    COMM_RESOURCE_WINDOW = 40,
    COMM_FLAT_BASE = 48,
    COMM_STRIDE = 56,
    COMM_LSA_BARRIER = 80,
    COMM_ABORT_FLAG = 168,
    COMM_HYBRID_BARRIER = 176
};

/* ncclWindow_vidmem */
enum {
    WINDOW_FLAT_BASE = 8,
    WINDOW_STRIDE = 24,
    WINDOW_PEER_DELTAS = 96
};

/* ncclDevCommRequirements */
struct dev_requirements {
    uint64_t words[15];
};

enum {
    WANTED_MAGIC = 8,
    WANTED_VERSION = 12,
    WANTED_RESOURCES = 16,
    WANTED_MULTIMEM = 32,
    WANTED_HYBRID_BARRIERS = 36,
    WANTED_LSA_BARRIERS = 40,
    WANTED_GIN_CONNECTION = 72,
    WANTED_RUNTIME_VERSION = 104,
    WANTED_CFT = 108
};
