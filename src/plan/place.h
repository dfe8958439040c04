/* Where the operand of a plan's step lies. Kernels include this file too. */
#pragma once

enum place {
    PLACE_INPUT,
    PLACE_OUTPUT, /* each chunk is written once, and holds its final value from then on */
    PLACE_SCRATCH,
    PLACE_LINK, /* at most once for a peer among a step's sources, and among its destinations */
    PLACE_PEER_INPUT, /* mapped plans use only these two; `peer` may be the rank itself */
    PLACE_PEER_OUTPUT
};
