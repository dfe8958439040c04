/* A rank that a launcher has started, on any host. The scripts in launch/ start it. */
#include <rondo.h>
#include <stdio.h>
#include <stdlib.h>

static void check(rondo_status status) {
    if (status != RONDO_OK) {
        fprintf(stderr, "%s\n", rondo_last_error());
        exit(1);
    }
}

int main(void) {
    rondo_comm *comm;
    int rank;
    int size;
    check(rondo_comm_create_from_environment(&comm, RONDO_DEVICE_HOST, NULL));
    check(rondo_comm_rank(comm, &rank));
    check(rondo_comm_size(comm, &size));

    int sum = rank + 1;
    check(rondo_all_reduce(comm, &sum, &sum, 1, RONDO_INT32, RONDO_SUM, NULL));
    if (rank == 0) {
        printf("%d ranks have the sum %d\n", size, sum);
    }
    check(rondo_comm_destroy(comm));
    return 0;
}
