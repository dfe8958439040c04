/*
 * The ferry takes device operations to the proxy through pinned memory. This is what its kernel
 * shares with the host.
 *
 * An operation travels in *loads*, each a slice of every rank's block. A queue has two *berths*,
 * which its loads use in turn, starting from the first with each operation:
 *
 *   1. A kernel closes the berth's gate, writes the ticket, and copies the input in.
 *   2. The stream sets `is_posted`, which orders it after that kernel's writes.
 *   3. The proxy clears `is_posted`, runs the load as a host operation, and opens the gate
 * (release).
 *   4. The stream waits at the gate, and a kernel copies the output out.
 *
 * A berth ends as it began, and a ticket holds no call number, so a graph can be replayed as it is.
 */
#pragma once

#include "exec/gpu/kernels/protocol.h"

enum {
    FERRY_BERTHS_PER_QUEUE = 2,
    FERRY_BLOCK_THREADS = 256,
    FERRY_SMALLEST_SLICE = FERRY_BLOCK_THREADS * 16 /* bytes that are worth a block */
};

/*
 * A stream passes when the word is not 0. No kernel writes `released`, so a release is final. Every
 * wait is followed by a kernel that checks the gate.
 */
struct ferry_gate {
    uint8_t open;
    uint8_t released; /* enum gpu_release */
    uint16_t zero;
};

struct ferry_ticket {
    uint64_t whole_count;
    uint64_t count;
    uint64_t scalar;
    uint32_t input, input_bytes; /* places are offsets into the pinned memory */
    uint32_t output, output_bytes;
    uint32_t root;
    uint32_t queue_count; /* of the group */
    uint8_t kind, type, op;
    uint8_t starts_operation, ends_operation, ends_queue;
    uint8_t is_captured;
    uint8_t unused;
};

struct ferry_berth {
    struct ferry_gate gate;
    uint32_t is_posted;
    struct ferry_ticket ticket;
    /* For the stamp at an operation's end. The proxy writes them in its first berth. */
    int64_t arrived;
    uint32_t call;
    uint32_t unused[13];
};

/* Device addresses. */
struct ferry_copy {
    uint64_t from, from_stride;
    uint64_t to, to_stride;
    uint64_t row_bytes, row_count;
};

/* The kernel's argument: step 4 of one load and step 1 of the next, or either. */
struct ferry_job {
    struct ferry_copy unload;
    struct ferry_copy load;
    uint64_t berth;
    uint64_t output, output_bytes; /* all of it, in an operation's last job */
    uint64_t left_blocks;          /* a count that is 0 between two such jobs */
    uint64_t failures;             /* as in a struct gpu_launch */
    uint64_t scalar_address;       /* 0 if the ticket has the scalar */
    uint32_t scalar_bytes;
    uint32_t has_ticket;
    struct ferry_ticket ticket;
};
