/* What each thread has asked of the simulated driver. */
#pragma once

struct sim_call_counts {
    unsigned calls;
    unsigned launches;
    unsigned most_blocks; /* of one launch */
};

/* Gives the calling thread's counts, and clears them. Tests find it as they find CUDA's calls. */
__attribute__((visibility("default"))) int sim_take_call_counts(struct sim_call_counts *counts);

void count_launch(unsigned blocks);
