/*
 * What the ranks of a host share for one-sided calls. Each has a *board* in their segment, which
 * counts the signals that have come for it. Kernels include this file too, and see it pinned.
 */
#pragma once

#include "rondo.h"

enum {
    PUT_MOST_BLOCKS = 32,
    WANTED_SIGNAL_BITS = 6
};

/*
 * Of one sender. The counts only grow, and each has one writer at a time.
 *
 * Ordering. A put's data is written before `arrived` is stored with release, and a wait loads that
 * with acquire. A sender writes `arrived` itself only while its link to this rank is empty.
 * Otherwise whoever takes the link's packets does.
 */
struct signal_counts {
    uint64_t arrived[RONDO_SIGNAL_COUNT];
    uint64_t taken[RONDO_SIGNAL_COUNT]; /* by the waits that have ended */
    uint64_t sent[RONDO_SIGNAL_COUNT];  /* or enqueued, by a sender on this host */

    /* The rest is for GPUs. */
    uint64_t enqueued_waits[RONDO_SIGNAL_COUNT];

    /* Captured calls may never run, so they count apart. These wrap round, and only order groups.
     */
    uint16_t captured_signals[RONDO_SIGNAL_COUNT];
    uint16_t captured_waits[RONDO_SIGNAL_COUNT];

    /*
     * A long wait shows the count that it needs, above the bits of its signal.
     *
     * Ordering. Where streams wait, a kernel writes `wanted`, closes the gate, fences, and looks at
     * `arrived` again. Whoever raises that fences, and looks at the gate. So one of them opens it.
     * A gate that opens too early does no harm, since the kernel behind it goes by the counts.
     */
    uint64_t wanted;
    uint32_t is_gate_closed;
    uint32_t unused[29];
};

/*
 * A struct signal_counts follows for each rank of the communicator.
 *
 * Ordering. Before it writes a window, a thread or a block sets its claim, fences, and reads the
 * owner's `is_closed`. The owner sets that, fences, and reads the claims. So either the writer
 * keeps off, or the owner sees the claim and waits for it. No claim is held during a wait.
 */
struct signal_board {
    uint32_t is_closed;
    uint32_t unused[31];
    uint32_t claims[PUT_MOST_BLOCKS]; /* the target plus 1; on the host only the first is used */
    uint32_t landing_claim;           /* on its own windows, for what has come over links */
    uint32_t unused_too[31];
};
