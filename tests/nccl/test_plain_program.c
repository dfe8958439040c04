/* A program as NCCL's users write one, with one thread for all ranks. It includes only nccl.h. */
#include <nccl.h>

#include <stdio.h>
#include <stdlib.h>

enum {
    RANKS = 3
};

static void must(ncclResult_t result) {
    if (result != ncclSuccess) {
        fprintf(stderr, "%s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
        exit(1);
    }
}

int main(void) {
    setenv("RONDO_DEVICE", "host", 1);
    ncclComm_t comms[RANKS];
    must(ncclCommInitAll(comms, RANKS, NULL));

    float values[RANKS] = {1, 20, 300};
    must(ncclGroupStart());
    for (int rank = 0; rank < RANKS; rank++) {
        must(ncclAllReduce(&values[rank], &values[rank], 1, ncclFloat, ncclSum, comms[rank], 0));
    }
    must(ncclGroupEnd());

    int wrong = 0;
    for (int rank = 0; rank < RANKS; rank++) {
        wrong += values[rank] != 321;
        must(ncclCommDestroy(comms[rank]));
    }
    return wrong;
}
