/*
 * Rondo: collective communication for CPUs and GPUs.
 *
 * A communicator joins `size` ranks, and each rank makes the same collective calls in the same
 * order. On a host communicator buffers are ordinary memory, `stream` is ignored, and a call is
 * complete when it (or the outermost rondo_group_end) returns. On a device communicator a call
 * returns once it is enqueued on `stream`.
 *
 * One thread at a time may use a communicator. rondo_comm_error, rondo_comm_revoke and
 * rondo_comm_abort may be called from other threads meanwhile. A call that races with an abort, or
 * comes at any time after an abort or a destroy, returns RONDO_ERROR_ABORTED or the
 * communicator's earlier error. A forked child cannot use its parent's communicators.
 */
#ifndef RONDO_H
#define RONDO_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RONDO_VERSION_MAJOR 0
#define RONDO_VERSION_MINOR 1
#define RONDO_VERSION_PATCH 0

#define RONDO_API __attribute__((visibility("default")))

/* ---- Results ---- */

typedef enum rondo_status {
    RONDO_OK = 0,
    RONDO_IN_PROGRESS = 1,    /* a request, or the making of a communicator, is under way */
    RONDO_ERROR_ARGUMENT = 2, /* a bad argument or setting; the communicator stays usable */
    RONDO_ERROR_USAGE = 3,    /* a call that is not allowed now, or not supported */
    RONDO_ERROR_SYSTEM = 4,   /* an allocation or a system call failed */
    RONDO_ERROR_CUDA = 5,
    RONDO_ERROR_MISMATCH = 6, /* the ranks disagree, or wait for each other */
    RONDO_ERROR_PEER = 7,     /* a rank that is needed died, aborted or left */
    RONDO_ERROR_TIMEOUT = 8,
    RONDO_ERROR_ABORTED = 9,
    RONDO_ERROR_INTERNAL = 10,
    RONDO_ERROR_CANCELED = 11 /* see rondo_request_cancel */
} rondo_status;

/* Gives the library's version, as "major.minor.patch". */
RONDO_API const char *rondo_version(void);

RONDO_API const char *rondo_status_string(rondo_status status);

/*
 * Gives the text of the latest error returned to this thread or, if there was none, to any thread.
 * It is valid until this thread's next call of the library.
 */
RONDO_API const char *rondo_last_error(void);

/*
 * For layers built on Rondo: logs `message`, makes it the last error, fails the thread's open group
 * if there is one, and returns `status`.
 */
RONDO_API rondo_status rondo_report_error(rondo_status status, const char *message);

/* ---- Types and operators ---- */

typedef enum rondo_type {
    RONDO_INT8 = 0,
    RONDO_UINT8 = 1,
    RONDO_INT32 = 2,
    RONDO_UINT32 = 3,
    RONDO_INT64 = 4,
    RONDO_UINT64 = 5,
    RONDO_FLOAT16 = 6,
    RONDO_FLOAT32 = 7,
    RONDO_FLOAT64 = 8,
    RONDO_BFLOAT16 = 9,
    RONDO_FLOAT8_E4M3 = 10,
    RONDO_FLOAT8_E5M2 = 11,
    RONDO_INT16 = 12,
    RONDO_UINT16 = 13,
    RONDO_BOOL = 14,      /* a byte that is 0 or 1 */
    RONDO_COMPLEX64 = 15, /* the real part and then the imaginary, each a float */
    RONDO_COMPLEX128 = 16
} rondo_type;

/*
 * One of the operators below, or one from rondo_op_create_premul_sum. The bitwise ones take
 * integers and bool. For bool, sum and max mean or, prod and min mean and, and there is no average.
 * Complex types take sum, prod and avg.
 */
typedef int rondo_op;

enum {
    RONDO_SUM = 0,
    RONDO_PROD = 1,
    RONDO_MAX = 2,
    RONDO_MIN = 3,
    RONDO_AVG = 4,
    RONDO_AND = 5,
    RONDO_OR = 6,
    RONDO_XOR = 7
};

/* A cudaStream_t or CUstream. */
typedef void *rondo_stream;

/* ---- Communicators ---- */

/* An opaque handle. It points to no memory, and the same value is never given out twice. */
typedef struct rondo_comm rondo_comm;

/*
 * Names one communicator that is yet to be made. It holds a secret: give it to the ranks only. The
 * process that made it must live until all ranks have joined, and listens on a TCP port until then.
 */
typedef struct rondo_unique_id {
    char bytes[128];
} rondo_unique_id;

/* A `device` argument is a CUDA device ordinal or one of these. */
enum {
    RONDO_DEVICE_HOST = -1,
    /*
     * The current CUDA device, or device 0 if none is current. It means the host if there is no
     * GPU, or with RONDO_DEVICE=host.
     */
    RONDO_DEVICE_AUTO = -2
};

/* Start from RONDO_COMM_CONFIG_INIT. A NULL config means the defaults. */
typedef struct rondo_comm_config {
    size_t size;      /* of this struct, as the caller was compiled */
    const char *name; /* shown in messages; copied */
    /*
     * If positive, the call that makes the communicator writes the handle and may return
     * RONDO_IN_PROGRESS. Poll rondo_comm_error until it gives something else. If negative, the
     * communicator is like its parent, or blocking if it has none.
     */
    int nonblocking;
    int max_blocks; /* the most thread blocks that one kernel may use; 0 lets Rondo choose */
    /*
     * For rondo_comm_create, if the ranks are a part of a larger job: each one's number in that,
     * which messages and `rondo status` then give too. It is copied. Children keep the numbers.
     */
    const int *job_ranks;
} rondo_comm_config;

#define RONDO_COMM_CONFIG_INIT                                                                     \
    { sizeof(rondo_comm_config), NULL, -1, 0, NULL }

/* Counts the usable GPUs. It gives 0 where RONDO_DEVICE_AUTO means the host. */
RONDO_API rondo_status rondo_gpu_count(int *count);

/*
 * Encrypts the traffic between hosts, for the ids and communicators that this process makes from
 * now on. `key` is a random text of at least 32 bytes, the same in all ranks. NULL drops the key,
 * and leaves the choice to RONDO_ENCRYPT.
 */
RONDO_API rondo_status rondo_set_encryption(const char *key);

RONDO_API rondo_status rondo_unique_id_create(rondo_unique_id *id);

/*
 * Joins the communicator named by `id`, which is ignored when `size` is 1. Inside a group the
 * handle is written at once and is ready after rondo_group_end.
 */
RONDO_API rondo_status rondo_comm_create(rondo_comm **comm, const rondo_unique_id *id, int rank,
                                         int size, int device, const rondo_comm_config *config);

/*
 * Joins the ranks that torchrun, mpirun, Slurm's srun or `rondo run` has started, with no id to
 * pass around. Without a launcher it makes a communicator of one rank. Unless RONDO_SECRET is set,
 * ranks on one host must have one uid, and ranks on several must share ~/.rondo_key, which this
 * call makes.
 */
RONDO_API rondo_status rondo_comm_create_from_environment(rondo_comm **comm, int device,
                                                          const rondo_comm_config *config);

/*
 * Makes all `size` ranks in this process. With NULL `devices`, rank i is on device i, or on the
 * host where RONDO_DEVICE_AUTO would be.
 */
RONDO_API rondo_status rondo_comm_create_all(rondo_comm **comms, int size, const int *devices);

enum {
    RONDO_NO_COLOR = -1
};

/*
 * Every rank of `parent` calls this. Ranks of one color form a communicator, ordered by key and
 * then by parent rank. A rank with RONDO_NO_COLOR gets NULL. A NULL config inherits the parent's.
 */
RONDO_API rondo_status rondo_comm_split(rondo_comm *parent, int color, int key, rondo_comm **child,
                                        const rondo_comm_config *config);

enum {
    RONDO_SHRINK_REVOKE = 1 /* revoke the parent first, to end whatever it still waits for */
};

/*
 * Makes a communicator of the parent's ranks less those in `excluded`, in the same order. Only the
 * ranks that remain call it, all with the same set. The parent may have failed.
 */
RONDO_API rondo_status rondo_comm_shrink(rondo_comm *parent, const int *excluded,
                                         int excluded_count, int flags, rondo_comm **child,
                                         const rondo_comm_config *config);

/*
 * Makes a communicator of `size` ranks in which the parent's keep their numbers. Every rank of the
 * parent calls it, at least one with a fresh `id` and any others with NULL. The new ranks pass that
 * id to rondo_comm_create.
 */
RONDO_API rondo_status rondo_comm_grow(rondo_comm *parent, const rondo_unique_id *id, int size,
                                       rondo_comm **child, const rondo_comm_config *config);

/*
 * Says which ranks have died, aborted, left or been cut off, as far as this rank knows: those to
 * exclude after an error. `ranks` has room for the communicator's size. Ranks that merely share the
 * error are not listed, nor are those that can still be reached after one connection has failed.
 */
RONDO_API rondo_status rondo_comm_lost_ranks(const rondo_comm *comm, int *ranks, int *count);

/*
 * Ends this rank's waits as an abort does, but keeps the communicator, and clears its error. It
 * takes no more operations, but can be split, shrunk, grown and destroyed.
 */
RONDO_API rondo_status rondo_comm_revoke(rondo_comm *comm);

/*
 * Every rank calls these, in the same order as its splits, and waits for the others. The first
 * waits for the work that this process has enqueued, and frees the communicator's device memory.
 * Until the second, it refuses operations, and none of its graphs may be launched. If any rank
 * lacks the memory to resume, all get RONDO_ERROR_CUDA, stay suspended, and may try again.
 */
RONDO_API rondo_status rondo_comm_suspend(rondo_comm *comm);
RONDO_API rondo_status rondo_comm_resume(rondo_comm *comm);

/* The device memory that a communicator takes on this rank while it is not suspended. */
typedef struct {
    size_t suspendable_bytes;
    size_t persistent_bytes;
    int is_suspended;
} rondo_memory_use;

RONDO_API rondo_status rondo_comm_memory(const rondo_comm *comm, rondo_memory_use *use);

/* Waits for this rank's enqueued work. The communicator then takes no more operations. */
RONDO_API rondo_status rondo_comm_finalize(rondo_comm *comm);

/*
 * Waits for this rank's enqueued work and for its last sends to reach other hosts, but never for a
 * peer's destroy, and frees the communicator.
 */
RONDO_API rondo_status rondo_comm_destroy(rondo_comm *comm);

/* Ends this rank's waits, on the host and on the GPU, and frees the communicator. */
RONDO_API rondo_status rondo_comm_abort(rondo_comm *comm);

/*
 * For layers built on Rondo: gives RONDO_OK if this library gave out the handle, even if the
 * communicator has ended since. Every call refuses any other value with RONDO_ERROR_ARGUMENT, and
 * does not read through it.
 */
RONDO_API rondo_status rondo_comm_check(const rondo_comm *comm);

/*
 * Gives RONDO_OK, RONDO_IN_PROGRESS, or the communicator's first error (see rondo_last_error).
 *
 * A device operation that fails blocks its streams until an abort, revoke, shrink or destroy,
 * which fills its output with 0xFF bytes. If none comes, Rondo fails the CUDA context after 2 s. It
 * waits 90 s instead if this function has ever been called for the communicator, other than to
 * await its set-up. RONDO_HOLD_STREAMS replaces both times.
 */
RONDO_API rondo_status rondo_comm_error(const rondo_comm *comm);

/*
 * Replaces RONDO_TIMEOUT for this communicator. 0 means no limit. A request of
 * rondo_group_end_async keeps the timeout that it was made with, unless one with a shorter timeout
 * queues behind it. No other operation may be under way.
 */
RONDO_API rondo_status rondo_comm_set_timeout(rondo_comm *comm, double seconds);
RONDO_API rondo_status rondo_comm_timeout(const rondo_comm *comm, double *seconds);

/*
 * For layers that handle signals, such as Python. A host operation that has waited a millisecond on
 * this thread calls `is_interrupted` at least every 50 ms. A non-zero answer fails the operation's
 * communicator with RONDO_ERROR_ABORTED. It must make no call of Rondo's. NULL ends the checks.
 */
RONDO_API void rondo_thread_set_interrupt(int (*is_interrupted)(void *context), void *context);

RONDO_API rondo_status rondo_comm_rank(const rondo_comm *comm, int *rank);
RONDO_API rondo_status rondo_comm_size(const rondo_comm *comm, int *size);

/* Gives the CUDA device ordinal, or RONDO_DEVICE_HOST. */
RONDO_API rondo_status rondo_comm_device(const rondo_comm *comm, int *device);

/*
 * Makes a sum in which this rank's input is first multiplied by `*scalar`, an element of `type`. A
 * scalar on the host is copied now; one on the device is read each time the operation runs. The
 * operator may be destroyed as soon as the call that uses it returns, even inside a group. Bool and
 * complex types have no such operator.
 */
RONDO_API rondo_status rondo_op_create_premul_sum(rondo_comm *comm, rondo_op *op,
                                                  const void *scalar, rondo_type type,
                                                  int scalar_on_device);
RONDO_API rondo_status rondo_op_destroy(rondo_comm *comm, rondo_op op);

/* ---- Memory ---- */

/*
 * On the host, this gives memory that peers read in place, which saves a copy. Any other memory
 * works too. A forked child gets its own copy, so fork takes longer. On a device it gives virtual
 * memory, in granules of 2 MiB, which the peers of a large operation use in place. Freeing that
 * waits for the context's streams.
 */
RONDO_API rondo_status rondo_mem_alloc(void **memory, size_t bytes, int device);
RONDO_API rondo_status rondo_mem_free(void *memory);

/* ---- Windows: a buffer from each rank, which the other ranks may write ---- */

/* An opaque handle. On a GPU it is the device address of a record in NCCL 2.32's layout. */
typedef struct rondo_window rondo_window;

enum {
    RONDO_WINDOW_OPTIONAL = 1 /* if a buffer cannot be used, all ranks succeed and get NULL */
};

/*
 * Every rank calls it, in the same order as its splits, and waits for the others. The buffers may
 * differ in size. Nothing may write them during the call. Inside a group the handle is written by
 * rondo_group_end, so `window` must last until then.
 *
 * The host takes any memory, and peers map what is from rondo_mem_alloc. On a GPU, a buffer must
 * lie in one allocation from rondo_mem_alloc, or from cuMemCreate if that can be exported as a file
 * descriptor. It must start at the same offset in that on all ranks of a host, modulo 2 MiB.
 * Otherwise every rank gets RONDO_ERROR_ARGUMENT, and the communicator stays usable.
 */
RONDO_API rondo_status rondo_window_register(rondo_comm *comm, void *buffer, size_t bytes,
                                             int flags, rondo_window **window);

/*
 * Call it once no rank uses this rank's buffer any more, and before that is freed. It waits for no
 * rank and no stream, and accepts NULL. Windows also end with their communicator.
 */
RONDO_API rondo_status rondo_window_deregister(rondo_comm *comm, rondo_window *window);

/* Gives the buffer that this rank has registered. */
RONDO_API rondo_status rondo_window_buffer(const rondo_comm *comm, const rondo_window *window,
                                           void **buffer);

/* ---- Windows for a program's own kernels. NCCL's device API is built on these. ---- */

/*
 * Every aligned block of so many ranks is a *team*, whose kernels reach each other's windows. The
 * size is 1 on the host, and 0 on a GPU that can have no windows.
 */
RONDO_API rondo_status rondo_comm_team_size(const rondo_comm *comm, int *size);

enum {
    RONDO_RANK_IN_TEAM = 1 /* `peer` counts from the first rank of this rank's team */
};

/*
 * Gives the address at which this rank's GPU reaches that byte of the peer's buffer, or NULL if the
 * peer is on another host. A peer on this host that is out of reach is an error.
 */
RONDO_API rondo_status rondo_window_address(const rondo_window *window, int peer, int flags,
                                            size_t offset, void **address);

/* The layout is that of the same fields in NCCL 2.32's ncclDevComm. */
typedef struct rondo_device_window {
    const void *table; /* of all the communicator's windows, in device memory */
    rondo_window *window;
    void *team_base; /* the buffer of the team's first rank */
    uint32_t stride; /* from one rank's buffer to the next, in units of 4 GiB */
    uint32_t unused;
} rondo_device_window;

/*
 * As rondo_window_register on a GPU, but of new memory that is all zeros and ends with the window.
 * All ranks must give the same size. `*abort_flag` is the device address of a word that turns to 1
 * when the communicator is aborted or revoked. Both results are written when `window` would be.
 */
RONDO_API rondo_status rondo_window_allocate(rondo_comm *comm, size_t bytes,
                                             rondo_device_window *made,
                                             const uint32_t **abort_flag);

/*
 * ---- Collectives. Counts are in elements, and n is the communicator's size. ----
 *
 * Where data is only moved, in sends and receives too, RONDO_INT8 and RONDO_UINT8 match any type
 * of the same total size. An overlap of buffers that is not named below is refused with
 * RONDO_ERROR_ARGUMENT, before anything is sent.
 */

/* In place: input == output. */
RONDO_API rondo_status rondo_all_reduce(rondo_comm *comm, const void *input, void *output,
                                        size_t count, rondo_type type, rondo_op op,
                                        rondo_stream stream);

/* `input` holds n * count elements. In place: output == input + rank * count. */
RONDO_API rondo_status rondo_reduce_scatter(rondo_comm *comm, const void *input, void *output,
                                            size_t count, rondo_type type, rondo_op op,
                                            rondo_stream stream);

/* `output` is used on the root only. In place: input == output. */
RONDO_API rondo_status rondo_reduce(rondo_comm *comm, const void *input, void *output, size_t count,
                                    rondo_type type, rondo_op op, int root, rondo_stream stream);

/* `output` holds n * count elements. In place: input == output + rank * count. */
RONDO_API rondo_status rondo_all_gather(rondo_comm *comm, const void *input, void *output,
                                        size_t count, rondo_type type, rondo_stream stream);

/* `input` is used on the root only. In place: input == output. */
RONDO_API rondo_status rondo_broadcast(rondo_comm *comm, const void *input, void *output,
                                       size_t count, rondo_type type, int root,
                                       rondo_stream stream);

/* The root's `output` holds n * count elements. In place: input == output + root * count. */
RONDO_API rondo_status rondo_gather(rondo_comm *comm, const void *input, void *output, size_t count,
                                    rondo_type type, int root, rondo_stream stream);

/* The root's `input` holds n * count elements. In place: output == input + root * count. */
RONDO_API rondo_status rondo_scatter(rondo_comm *comm, const void *input, void *output,
                                     size_t count, rondo_type type, int root, rondo_stream stream);

/*
 * Both buffers hold n * count elements. In place: input == output, which needs no copy. On the
 * host they may overlap in any way.
 */
RONDO_API rondo_status rondo_all_to_all(rondo_comm *comm, const void *input, void *output,
                                        size_t count, rondo_type type, rondo_stream stream);

/* Completes on no rank before every rank has reached it. */
RONDO_API rondo_status rondo_barrier(rondo_comm *comm, rondo_stream stream);

/*
 * All-gather with uneven counts: rank r gives counts[r] elements, which land at element offsets[r]
 * of every output. NULL offsets pack the blocks in rank order. It runs as a group of sends and
 * receives, and is ordered with the other ones. In place: input == output + offsets[rank]. The
 * input may overlap the output in any way. The output's blocks may not overlap each other.
 */
RONDO_API rondo_status rondo_all_gather_v(rondo_comm *comm, const void *input, void *output,
                                          const size_t *counts, const size_t *offsets,
                                          rondo_type type, rondo_stream stream);

/* All-to-all with uneven counts. Each array has an entry for each rank. The rest is as above. */
RONDO_API rondo_status rondo_all_to_all_v(rondo_comm *comm, const void *input,
                                          const size_t *input_counts, const size_t *input_offsets,
                                          void *output, const size_t *output_counts,
                                          const size_t *output_offsets, rondo_type type,
                                          rondo_stream stream);

/* ---- Sends and receives. They match first in, first out, for each ordered pair of ranks. ---- */

RONDO_API rondo_status rondo_send(rondo_comm *comm, const void *input, size_t count,
                                  rondo_type type, int peer, rondo_stream stream);
RONDO_API rondo_status rondo_recv(rondo_comm *comm, void *output, size_t count, rondo_type type,
                                  int peer, rondo_stream stream);

/*
 * ---- Sends and receives with tags, on host communicators. Device communicators refuse them. ----
 *
 * A receive takes the oldest send from `peer` that has its tag, and the two must agree in size and
 * type. They never match a send or a receive without a tag. A send may wait for its receive, unless
 * it is to this rank itself. If a peer is gone, only the tagged transfers that need it fail, and
 * the communicator stays usable.
 */

enum {
    RONDO_ANY_RANK = -1
};

RONDO_API rondo_status rondo_send_tagged(rondo_comm *comm, const void *input, size_t count,
                                         rondo_type type, int peer, uint32_t tag);

/*
 * `peer` may be RONDO_ANY_RANK. Unless `source` is NULL, the sender's rank is written there with
 * the data, so it must last as long as `output`.
 */
RONDO_API rondo_status rondo_recv_tagged(rondo_comm *comm, void *output, size_t count,
                                         rondo_type type, int peer, uint32_t tag, int *source);

/*
 * ---- One-sided calls: a put needs no call of its target's. ----
 *
 * A rank counts the signals of each number that each peer has sent it. When a wait has seen a
 * signal, its put has landed, and so have that peer's earlier puts to this rank. A rank's one-sided
 * calls run in order, also in a group. On a GPU they run before the rest of their group.
 */

enum {
    RONDO_SIGNAL_COUNT = 64
};

/*
 * Writes `input` into the buffer that `peer` has in the window, `offset` bytes from its start, and
 * then sends `signal`. `input` may be any buffer, and is free once the call is complete.
 */
RONDO_API rondo_status rondo_put_signal(rondo_comm *comm, const void *input, size_t count,
                                        rondo_type type, int peer, rondo_window *window,
                                        size_t offset, int signal, rondo_stream stream);

RONDO_API rondo_status rondo_signal(rondo_comm *comm, int peer, int signal, rondo_stream stream);

/* Waits for `count` more signals of that number from `peer`. A group can wait for several peers. */
RONDO_API rondo_status rondo_wait_signal(rondo_comm *comm, int peer, int signal, int count,
                                         rondo_stream stream);

/* ---- Groups ---- */

/*
 * A thread's calls between these two are queued, and run together at the outermost end. That lets
 * one thread drive several ranks, and sends and receives progress side by side. If a queued call
 * fails, the whole group is discarded and the outermost end returns that error again.
 *
 * A communicator's collectives run in order, so each may use the output of the one before. A send
 * gives the old contents of a buffer that the group receives into. The end refuses most other
 * overlaps of what one operation writes with what another uses. "Buffers and types" in the manual
 * has the rules.
 */
RONDO_API rondo_status rondo_group_start(void);
RONDO_API rondo_status rondo_group_end(void);

/* Like rondo_group_end, but the outermost one discards the calls and estimates their time. */
RONDO_API rondo_status rondo_group_simulate_end(double *microseconds);

/* ---- Requests: host operations that run in the background ---- */

/* Any thread may test or wait for a request, even after its communicator has been destroyed. */
typedef struct rondo_request rondo_request;

/*
 * Ends the outermost group, hands its host operations to a background thread, and returns at once.
 * Their buffers must be left alone until the request is complete. Device operations are enqueued as
 * usual, and are no part of the request. On an error `*request` is NULL.
 *
 * A communicator's collectives keep their call order, and so do its sends to each rank and its
 * receives from each, whether they are requests or blocking calls. Nothing else is ordered: a
 * receive holds up no later send or collective. Finalize and destroy cancel the tagged receives
 * that have met no send, and wait for the rest. Revoke and abort fail all requests.
 */
RONDO_API rondo_status rondo_group_end_async(rondo_request **request);

/* Gives RONDO_IN_PROGRESS, RONDO_OK, or the request's error (see rondo_last_error). */
RONDO_API rondo_status rondo_request_test(rondo_request *request);

#define RONDO_NO_TIMEOUT (-1.0)

enum {
    RONDO_WAIT_AGAIN = 1 /* if the time runs out, the caller will only go back to waiting */
};

/*
 * Like rondo_request_test, but first waits for up to `seconds`. Running out of time harms nothing.
 * With RONDO_NO_TIMEOUT or RONDO_WAIT_AGAIN, the thread that made the request counts as being in a
 * blocking call: no other thread may use the communicator, and a deadlock is reported as an error.
 * A tagged transfer cannot stall or time out before such a wait, or rondo_request_set_timeout.
 */
RONDO_API rondo_status rondo_request_wait(rondo_request *request, double seconds, int flags);

/*
 * Replaces the communicator's timeout for one request of rondo_group_end_async, and starts its
 * clock anew. 0 means no limit. Any thread may call it.
 */
RONDO_API rondo_status rondo_request_set_timeout(rondo_request *request, double seconds);

/*
 * Ends the request's tagged receives that have met no send, with RONDO_ERROR_CANCELED. The rest of
 * its work goes on. Any thread may call it. Wait for the request to learn which way it went.
 */
RONDO_API rondo_status rondo_request_cancel(rondo_request *request);

/* For an error, rondo_last_error gives the text during the call. */
typedef void (*rondo_callback)(rondo_status status, void *context);

/*
 * Has `callback` called exactly once, when the request is complete: at once if it is, and otherwise
 * on whichever thread completes it, perhaps after a wait has returned. A request takes one
 * callback. It may free the request and make others, but should be brief, since other work waits
 * meanwhile.
 */
RONDO_API rondo_status rondo_request_set_callback(rondo_request *request, rondo_callback callback,
                                                  void *context);

/* Gives up the handle, which may be NULL. The work goes on, and its callback is still called. */
RONDO_API rondo_status rondo_request_free(rondo_request *request);

/* ---- Keyed collectives: matched by name, from any thread and in any order ---- */

/* One rank's handle for keyed collectives. Any number of threads may use it at once. */
typedef struct rondo_keyed rondo_keyed;

enum {
    RONDO_KEY_MAX_LENGTH = 255 /* in bytes, for keys and for the names of replica groups */
};

enum {
    /*
     * The key is not used again, as when it holds a step number. If every rank says so, it leaves
     * nothing behind. Other keys can name it in `after` until its request has been freed.
     */
    RONDO_KEY_ONCE = 1
};

/* Start from RONDO_KEY_INIT. The call copies all of it. */
typedef struct rondo_key {
    size_t size; /* of this struct, as the caller was compiled */
    const char *name;
    /*
     * Keys to launch before this one. Each name means that key's latest use on this rank or, if it
     * has had none, its next.
     */
    const char *const *after;
    int after_count;
    /* Of the keys that are ready, the highest goes first. The highest of all ranks counts. */
    int priority;
    uint64_t flags; /* 0 or RONDO_KEY_ONCE */
} rondo_key;

#define RONDO_KEY_INIT(name)                                                                       \
    { sizeof(rondo_key), (name), NULL, 0, 0, 0 }

/*
 * Gives the communicator's own handle, which lasts as long as it does. Finalize and destroy wait
 * for the keyed operations, and revoke, abort or an error of the communicator fail them. They are
 * not ordered against its ordinary calls, and take no part in groups.
 */
RONDO_API rondo_status rondo_comm_keyed(rondo_comm *comm, rondo_keyed **keyed);

/*
 * Makes this replica `index` of the `count` that give the same `group` in this process. It waits
 * for none of them. All pass the same `devices`: one for each replica, or NULL for the host. While
 * they disagree their operations fail, until the one that is wrong has closed and opened again.
 */
RONDO_API rondo_status rondo_replica_open(rondo_keyed **keyed, const char *group, int index,
                                          int count, const int *devices);

/* Waits for this replica's operations, and frees the handle, which may be NULL. */
RONDO_API rondo_status rondo_replica_close(rondo_keyed *keyed);

/*
 * Fails what is pending, and all later submissions, here and on the other ranks. An earlier error
 * is kept. `reason` may be NULL.
 */
RONDO_API rondo_status rondo_keyed_abort(rondo_keyed *keyed, const char *reason);

/*
 * Aborts, waits until nothing is pending, and clears the error and all keys. Every rank must call
 * it equally often.
 */
RONDO_API rondo_status rondo_keyed_reset(rondo_keyed *keyed);

/* Gives RONDO_OK, or the first error since the last reset (see rondo_last_error). */
RONDO_API rondo_status rondo_keyed_error(rondo_keyed *keyed);

/*
 * Makes `stream` wait for the result of a keyed device operation. It blocks until that has been
 * launched, which takes every rank's submission. Any other request is simply waited for.
 */
RONDO_API rondo_status rondo_request_hand_to_stream(rondo_request *request, rondo_stream stream);

/*
 * These return at once, and take their buffers as the ordinary calls do. The nth use of a key meets
 * its nth use on the other ranks. A device operation runs after what is now on `stream`, and its
 * request is complete when the GPU has finished it. On an error `*request` is NULL, and the key has
 * not been used.
 */
RONDO_API rondo_status rondo_keyed_all_reduce(rondo_keyed *keyed, const rondo_key *key,
                                              const void *input, void *output, size_t count,
                                              rondo_type type, rondo_op op, rondo_stream stream,
                                              rondo_request **request);
RONDO_API rondo_status rondo_keyed_reduce_scatter(rondo_keyed *keyed, const rondo_key *key,
                                                  const void *input, void *output, size_t count,
                                                  rondo_type type, rondo_op op, rondo_stream stream,
                                                  rondo_request **request);
RONDO_API rondo_status rondo_keyed_reduce(rondo_keyed *keyed, const rondo_key *key,
                                          const void *input, void *output, size_t count,
                                          rondo_type type, rondo_op op, int root,
                                          rondo_stream stream, rondo_request **request);
RONDO_API rondo_status rondo_keyed_all_gather(rondo_keyed *keyed, const rondo_key *key,
                                              const void *input, void *output, size_t count,
                                              rondo_type type, rondo_stream stream,
                                              rondo_request **request);
RONDO_API rondo_status rondo_keyed_broadcast(rondo_keyed *keyed, const rondo_key *key,
                                             const void *input, void *output, size_t count,
                                             rondo_type type, int root, rondo_stream stream,
                                             rondo_request **request);
RONDO_API rondo_status rondo_keyed_gather(rondo_keyed *keyed, const rondo_key *key,
                                          const void *input, void *output, size_t count,
                                          rondo_type type, int root, rondo_stream stream,
                                          rondo_request **request);
RONDO_API rondo_status rondo_keyed_scatter(rondo_keyed *keyed, const rondo_key *key,
                                           const void *input, void *output, size_t count,
                                           rondo_type type, int root, rondo_stream stream,
                                           rondo_request **request);
RONDO_API rondo_status rondo_keyed_all_to_all(rondo_keyed *keyed, const rondo_key *key,
                                              const void *input, void *output, size_t count,
                                              rondo_type type, rondo_stream stream,
                                              rondo_request **request);
RONDO_API rondo_status rondo_keyed_barrier(rondo_keyed *keyed, const rondo_key *key,
                                           rondo_stream stream, rondo_request **request);
RONDO_API rondo_status rondo_keyed_all_gather_v(rondo_keyed *keyed, const rondo_key *key,
                                                const void *input, void *output,
                                                const size_t *counts, const size_t *offsets,
                                                rondo_type type, rondo_stream stream,
                                                rondo_request **request);
RONDO_API rondo_status rondo_keyed_all_to_all_v(rondo_keyed *keyed, const rondo_key *key,
                                                const void *input, const size_t *input_counts,
                                                const size_t *input_offsets, void *output,
                                                const size_t *output_counts,
                                                const size_t *output_offsets, rondo_type type,
                                                rondo_stream stream, rondo_request **request);

/* ---- Settings, as a communicator that was made now would find them ---- */

/* Enough for any value that Rondo accepts, with its terminating zero. */
#define RONDO_SETTING_BYTES 4096

/* The names of all settings, from index 0, and NULL for any other index. They last for ever. */
RONDO_API const char *rondo_setting_name(int index);

/* The value as it was written, or else the default, which may be empty. A secret is "(hidden)". */
RONDO_API rondo_status rondo_setting_text(const char *name, char *value, size_t capacity);

/* For a flag, or a setting whose value is a whole number. Any other is RONDO_ERROR_ARGUMENT. */
RONDO_API rondo_status rondo_setting_integer(const char *name, int64_t *value);

/* Whether rondo_setting_integer would give a value. That it would not is no error. */
RONDO_API int rondo_setting_is_integer(const char *name);

/* ---- The profiler. While tracing is off, the marks below only check their arguments. ---- */

/*
 * Traces this process into `folder`, as RONDO_TRACE does, after stopping any trace under way. A
 * folder that cannot be written gives a warning, and no error.
 */
RONDO_API rondo_status rondo_trace_start(const char *folder);

/* Writes the files, if tracing is on. */
RONDO_API rondo_status rondo_trace_stop(void);

/* Marks a training step in the trace. It lasts until this thread ends it, or begins the next. */
RONDO_API rondo_status rondo_trace_step_begin(uint64_t number);
RONDO_API rondo_status rondo_trace_step_end(void);

/* Marks a range of computation on this thread. Ranges nest. `name` is copied. */
RONDO_API rondo_status rondo_trace_range_begin(const char *name);
RONDO_API rondo_status rondo_trace_range_end(void);

/*
 * These mark a range too. On a device communicator, the work enqueued on `stream` between the two
 * is also timed on the GPU. They count as calls on `comm`, and can be captured into a graph.
 */
RONDO_API rondo_status rondo_trace_stream_range_begin(rondo_comm *comm, const char *name,
                                                      rondo_stream stream);
RONDO_API rondo_status rondo_trace_stream_range_end(rondo_comm *comm, rondo_stream stream);

#ifdef __cplusplus
}
#endif

#endif
