/* XLA's collectives. It builds all-to-all and ppermute from sends and receives, with the tag 0. */
#include "xla/job.h"

/* The handle of a type or an operator is its number in rondo.h. */
RONDO_API const mpi_type MPIABI_BYTE = RONDO_UINT8;
RONDO_API const mpi_type MPIABI_INT8_T = RONDO_INT8;
RONDO_API const mpi_type MPIABI_UINT8_T = RONDO_UINT8;
RONDO_API const mpi_type MPIABI_INT16_T = RONDO_INT16;
RONDO_API const mpi_type MPIABI_UINT16_T = RONDO_UINT16;
RONDO_API const mpi_type MPIABI_INT32_T = RONDO_INT32;
RONDO_API const mpi_type MPIABI_UINT32_T = RONDO_UINT32;
RONDO_API const mpi_type MPIABI_INT64_T = RONDO_INT64;
RONDO_API const mpi_type MPIABI_UINT64_T = RONDO_UINT64;
RONDO_API const mpi_type MPIABI_FLOAT = RONDO_FLOAT32;
RONDO_API const mpi_type MPIABI_DOUBLE = RONDO_FLOAT64;
RONDO_API const mpi_type MPIABI_C_COMPLEX = RONDO_COMPLEX64;
RONDO_API const mpi_type MPIABI_C_DOUBLE_COMPLEX = RONDO_COMPLEX128;

RONDO_API const mpi_op MPIABI_SUM = RONDO_SUM;
RONDO_API const mpi_op MPIABI_PROD = RONDO_PROD;
RONDO_API const mpi_op MPIABI_MIN = RONDO_MIN;
RONDO_API const mpi_op MPIABI_MAX = RONDO_MAX;

/*
 * The member whose sends and receives this thread has queued in a group. XLA posts all of a
 * ppermute's and then waits for them on one thread, so the first wait runs them, with no proxy.
 */
static _Thread_local struct member *queued;

/*
 * XLA's threads take turns with a communicator. If two met, the ranks could disagree on which came
 * first, and pair the wrong operations, so a lock would not help. The exchange acquires what the
 * store in `leave` released, which orders each thread's use of the communicator after the last.
 */
static int enter(struct member *member) {
    if (!member) {
        return MPI_FAILED; /* the split has said why */
    }
    if (atomic_exchange_explicit(&member->is_busy, true, memory_order_acquire)) {
        return job_refuse("two threads of rank %d run collectives over the same devices at once, "
                          "in an order that the other ranks cannot know",
                          job_world.rank);
    }
    return MPI_SUCCESS;
}

static int leave(struct member *member, rondo_status status) {
    const int result = job_result(status);
    atomic_store_explicit(&member->is_busy, false, memory_order_release);
    return result;
}

int MPIABI_Allreduce(const void *input, void *output, int count, mpi_type type, mpi_op op,
                     mpi_comm comm) {
    if (enter(comm) != MPI_SUCCESS) {
        return MPI_FAILED;
    }
    return leave(comm, rondo_all_reduce(comm->comm, input, output, (size_t)count, (rondo_type)type,
                                        (rondo_op)op, NULL));
}

int MPIABI_Allgather(const void *input, int input_count, mpi_type input_type, void *output,
                     int output_count, mpi_type output_type, mpi_comm comm) {
    if (input_count != output_count || input_type != output_type) {
        return job_refuse("MPI_Allgather: Rondo needs one count and one type for both buffers");
    }
    if (enter(comm) != MPI_SUCCESS) {
        return MPI_FAILED;
    }
    return leave(comm, rondo_all_gather(comm->comm, input, output, (size_t)input_count,
                                        (rondo_type)input_type, NULL));
}

int MPIABI_Reduce_scatter(const void *input, void *output, const int *counts, mpi_type type,
                          mpi_op op, mpi_comm comm) {
    if (enter(comm) != MPI_SUCCESS) {
        return MPI_FAILED;
    }
    for (int rank = 1; rank < comm->size; rank++) {
        if (counts[rank] != counts[0]) {
            return job_refuse("MPI_Reduce_scatter: Rondo needs the same count for every rank");
        }
    }
    return leave(comm, rondo_reduce_scatter(comm->comm, input, output, (size_t)counts[0],
                                            (rondo_type)type, (rondo_op)op, NULL));
}

/* A call that a group refuses fails the group, so its end has the error. */
static int run_queued(void) {
    struct member *member = queued;
    queued = NULL;
    return member ? leave(member, rondo_group_end()) : MPI_SUCCESS;
}

static int begin_queueing(struct member *member, int tag) {
    if (tag != 0 || (queued && queued != member)) {
        job_refuse("Rondo needs the tag 0, and one communicator, for XLA's sends and receives");
        run_queued();
        return MPI_FAILED;
    }
    if (!queued) {
        if (enter(member) != MPI_SUCCESS) {
            return MPI_FAILED;
        }
        queued = member;
        rondo_group_start();
    }
    return MPI_SUCCESS;
}

int MPIABI_Isend(const void *input, int count, mpi_type type, int target, int tag, mpi_comm comm,
                 mpi_request *request) {
    *request = 0;
    const int result = begin_queueing(comm, tag);
    if (result == MPI_SUCCESS) {
        rondo_send(comm->comm, input, (size_t)count, (rondo_type)type, target, NULL);
    }
    return result;
}

int MPIABI_Irecv(void *output, int count, mpi_type type, int source, int tag, mpi_comm comm,
                 mpi_request *request) {
    *request = 0;
    const int result = begin_queueing(comm, tag);
    if (result == MPI_SUCCESS) {
        rondo_recv(comm->comm, output, (size_t)count, (rondo_type)type, source, NULL);
    }
    return result;
}

int MPIABI_Wait(mpi_request *request, void *status) {
    (void)request;
    (void)status;
    return run_queued();
}

int MPIABI_Sendrecv(const void *input, int input_count, mpi_type input_type, int target,
                    int input_tag, void *output, int output_count, mpi_type output_type, int source,
                    int output_tag, mpi_comm comm, void *status) {
    mpi_request request;
    if (MPIABI_Irecv(output, output_count, output_type, source, output_tag, comm, &request) ||
        MPIABI_Isend(input, input_count, input_type, target, input_tag, comm, &request)) {
        return MPI_FAILED;
    }
    return MPIABI_Wait(&request, status);
}
