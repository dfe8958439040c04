/*
 * `rondo bench` for an MPI library: the same flags, timing loop, data and checks.
 * bench/compare.py builds it, and mpiexec starts its ranks, all on one machine.
 */
#include "rondo/bench/library.h"

#include <fcntl.h>
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct mpi_library {
    struct library library;
    MPI_Datatype type;
    MPI_Op op;
};

static MPI_Datatype mpi_type(int type) {
    const MPI_Datatype types[TYPE_COUNT] = {
        [RONDO_INT8] = MPI_INT8_T,     [RONDO_UINT8] = MPI_UINT8_T, [RONDO_INT32] = MPI_INT32_T,
        [RONDO_UINT32] = MPI_UINT32_T, [RONDO_INT64] = MPI_INT64_T, [RONDO_UINT64] = MPI_UINT64_T,
        [RONDO_FLOAT32] = MPI_FLOAT,   [RONDO_FLOAT64] = MPI_DOUBLE};
    if (type == EVERY || !types[type]) {
        fatal("with MPI, -d takes one integer type, float32 or float64");
    }
    return types[type];
}

static MPI_Op mpi_op(int op) {
    const MPI_Op ops[OP_COPY] = {
        [OP_SUM] = MPI_SUM, [OP_PROD] = MPI_PROD, [OP_MAX] = MPI_MAX, [OP_MIN] = MPI_MIN};
    if (op == EVERY || !ops[op]) {
        fatal("with MPI, -o takes one of sum, prod, max and min");
    }
    return ops[op];
}

/* MPI's errors end the job by default, so no result needs checking. */
static void issue(struct library *library) {
    const struct mpi_library *self = (struct mpi_library *)library;
    const struct workload *workload = &library->workload;
    const int rank = library->worker->locals->rank;
    const int count = (int)workload->count;
    const int root = workload->root;
    MPI_Datatype type = self->type;
    MPI_Comm comm = MPI_COMM_WORLD;
    char *input = library->buffer_sets->input;
    char *output = library->buffer_sets->output;
    /* In a rooted collective, only the root says that it works in place. */
    const bool in_place = workload->placement == IN_PLACE && (root < 0 || rank == root);
    const void *source = in_place ? MPI_IN_PLACE : input;

    switch (workload->kind) {
    case KIND_ALL_REDUCE:
        MPI_Allreduce(source, output, count, type, self->op, comm);
        break;
    case KIND_REDUCE_SCATTER:
        MPI_Reduce_scatter_block(input, output, count, type, self->op, comm);
        break;
    case KIND_REDUCE:
        MPI_Reduce(source, rank == root ? output : NULL, count, type, self->op, root, comm);
        break;
    case KIND_ALL_GATHER:
        MPI_Allgather(source, count, type, output, count, type, comm);
        break;
    case KIND_BROADCAST:
        /* MPI's broadcast has one buffer. The root copies last, so as to delay no one. */
        MPI_Bcast(rank == root ? input : output, count, type, root, comm);
        if (rank == root && !in_place) {
            memcpy(output, input, library->buffer_sets->input_bytes);
        }
        break;
    case KIND_GATHER:
        MPI_Gather(source, count, type, output, count, type, root, comm);
        break;
    case KIND_SCATTER:
        MPI_Scatter(input, count, type, in_place ? MPI_IN_PLACE : output, count, type, root, comm);
        break;
    case KIND_ALL_TO_ALL:
        MPI_Alltoall(input, count, type, output, count, type, comm);
        break;
    default:
        MPI_Sendrecv(input, count, type, workload_next_rank(workload, rank), 0, output, count, type,
                     workload_previous_rank(workload, rank), 0, comm, MPI_STATUS_IGNORE);
    }
}

/* A call may return while a peer still needs this rank to make progress. */
static void make_progress(void) {
    int found = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

/* Not through an MPI window, which there is none of when MPI is kept off shared memory. */
static struct sync_area *share_sync_area(int rank) {
    char path[64] = "";
    if (rank == 0) {
        const int made = memfd_create("sync area", 0);
        if (made < 0 || ftruncate(made, sizeof(struct sync_area)) != 0) {
            fatal("cannot make shared memory");
        }
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), made);
    }
    MPI_Bcast(path, sizeof path, MPI_CHAR, 0, MPI_COMM_WORLD);
    void *sync = mmap(NULL, sizeof(struct sync_area), PROT_READ | PROT_WRITE, MAP_SHARED,
                      open(path, O_RDWR), 0);
    if (sync == MAP_FAILED) {
        fatal("all ranks must be on one machine");
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return sync;
}

static void refuse_what_mpi_lacks(const struct options *options, int size) {
    if (options->setup || options->device == DEVICE_CUDA || options->processes != size ||
        options_rank_count(options) != size || options->calls_per_group > 1 ||
        options->graph_replays || options->registration || options->library || options->peer) {
        fatal("the twin takes none of setup, --device cuda, --ranks, -t, -g, -m, -G, -R, "
              "--library and --peer");
    }
    if (options->kind == KIND_REDUCE_SCATTER && options->placement != OUT_OF_PLACE) {
        fatal("MPI lays out reduce_scatter in place differently: give --placement out");
    }
    for (int i = 0; i < options->size_count; i++) {
        if (options->sizes[i] / type_table[options->type].bytes > INT_MAX) {
            fatal("%zu bytes are more elements than MPI's int can count", options->sizes[i]);
        }
    }
}

static size_t measure(struct options *options, int rank, int size) {
    static const struct backend backend = {.issue = issue};
    static char name[MPI_MAX_LIBRARY_VERSION_STRING];
    struct worker worker = {
        .options = options, .device = &host_device, .index = rank, .while_waiting = make_progress};
    struct mpi_library self = {.library = {.backend = &backend, .name = name, .worker = &worker},
                               .type = mpi_type(options->type),
                               .op = mpi_op(options->op)};
    struct library *library = &self.library;
    refuse_what_mpi_lacks(options, size);

    int length = 0;
    MPI_Get_library_version(name, &length);
    name[strcspn(name, ",\n")] = '\0';
    worker.sync = share_sync_area(rank);
    choose_cpus(options);
    worker_open(&worker);
    library_alloc_buffers(library);
    const size_t wrong = measure_collective(&library, 1);
    library_free_buffers(library);
    worker_close(&worker);
    return wrong;
}

static void finalize(void) {
    MPI_Finalize();
}

int main(int argc, char **argv) {
    static struct options options;
    int rank = 0;
    int size = 0;
    MPI_Init(&argc, &argv);
    atexit(finalize); /* a bad command line exits too */
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    fatal_set_rank(rank);
    options_parse(argc, argv, size, &options);
    return measure(&options, rank, size) > 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
