/* Two processes sum a vector in host memory. It needs no launcher. */
#include <rondo.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void check(rondo_status status) {
    if (status != RONDO_OK) {
        fprintf(stderr, "%s\n", rondo_last_error());
        exit(1);
    }
}

int main(void) {
    rondo_unique_id id; /* made once and given to every rank, here by fork */
    check(rondo_unique_id_create(&id));
    const int rank = fork() == 0 ? 1 : 0;

    rondo_comm *comm;
    check(rondo_comm_create(&comm, &id, rank, 2, RONDO_DEVICE_HOST, NULL));
    float data[3] = {1, (float)rank, rank == 0 ? 0.5F : 10};
    check(rondo_all_reduce(comm, data, data, 3, RONDO_FLOAT32, RONDO_SUM, NULL));
    check(rondo_comm_destroy(comm));

    wait(NULL); /* rank 0 lets its child print first */
    printf("rank %d has %g %g %g\n", rank, data[0], data[1], data[2]);
    return 0;
}
