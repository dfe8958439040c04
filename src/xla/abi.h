/*
 * What jaxlib calls when its collectives are "mpi": a part of the ABI of MPIwrapper, as the loader
 * MPItrampoline finds it. The library chooses the values of the constants.
 */
#pragma once

#include "rondo.h"

/* Each handle is a word. */
typedef struct member *mpi_comm;
typedef uintptr_t mpi_type;
typedef uintptr_t mpi_op;
typedef uintptr_t mpi_request;

enum {
    MPI_SUCCESS = 0,
    MPI_FAILED = 1,      /* the job has failed, and every later operation says the same */
    MPI_UNSUPPORTED = 2, /* a function that only exists was called */
    MPI_MAX_ERROR_STRING = 1024
};

RONDO_API int MPIABI_Init_thread(int *argc, char ***argv, int required, int *provided);
RONDO_API int MPIABI_Finalize(void);
RONDO_API int MPIABI_Is_thread_main(int *flag);
RONDO_API int MPIABI_Error_string(int code, char *text, int *length);

RONDO_API int MPIABI_Comm_rank(mpi_comm comm, int *rank);
RONDO_API int MPIABI_Comm_size(mpi_comm comm, int *size);
RONDO_API int MPIABI_Comm_split(mpi_comm parent, int color, int key, mpi_comm *child);
RONDO_API int MPIABI_Comm_free(mpi_comm *comm);

RONDO_API int MPIABI_Allreduce(const void *input, void *output, int count, mpi_type type, mpi_op op,
                               mpi_comm comm);
RONDO_API int MPIABI_Allgather(const void *input, int input_count, mpi_type input_type,
                               void *output, int output_count, mpi_type output_type, mpi_comm comm);
RONDO_API int MPIABI_Reduce_scatter(const void *input, void *output, const int *counts,
                                    mpi_type type, mpi_op op, mpi_comm comm);

RONDO_API int MPIABI_Sendrecv(const void *input, int input_count, mpi_type input_type, int target,
                              int input_tag, void *output, int output_count, mpi_type output_type,
                              int source, int output_tag, mpi_comm comm, void *status);
RONDO_API int MPIABI_Isend(const void *input, int count, mpi_type type, int target, int tag,
                           mpi_comm comm, mpi_request *request);
RONDO_API int MPIABI_Irecv(void *output, int count, mpi_type type, int source, int tag,
                           mpi_comm comm, mpi_request *request);
RONDO_API int MPIABI_Wait(mpi_request *request, void *status);

/*
 * ---- For Rondo's JAX plugin, python/jax_plugins/rondo_cpu. One thread calls these at a time. ----
 *
 * XLA splits the world for each group of devices, but says neither who else is in the group nor how
 * large it is, and only the group's processes call. Two groups can therefore look like one. So the
 * plugin, which can read the computation, makes each communicator, and the split only hands it out.
 */

RONDO_API int rondo_xla_create_id(rondo_unique_id *id);

/* Joins JAX's processes, after leaving any earlier job. */
RONDO_API int rondo_xla_join(const rondo_unique_id *id, int process, int process_count);

/*
 * Makes the communicator for XLA's next splits, whose color must be `color`. Each of the group's
 * `size` devices is a rank, and `processes` says whose it is. Those processes all call this, with a
 * `name` that no other group has.
 */
RONDO_API int rondo_xla_connect(const char *name, int color, const int *processes, int size);
