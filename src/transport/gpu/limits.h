/* Kernels include this file too. */
#pragma once

enum {
    GPU_MAX_RANKS = 64,    /* that have inboxes for each other */
    GPU_MOST_SOURCES = 255 /* of a step, and destinations too */
};
