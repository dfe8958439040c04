#include "xla/job.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct member job_world;

/* Guards the list, the failure, and `is_handed_out`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, member) members = TAILQ_HEAD_INITIALIZER(members);
static char failure[MPI_MAX_ERROR_STRING];

/* A destroy lets the last sends arrive, but may not meet another thread's call. */
static void close_member(struct member *member) {
    if (!member->comm) {
        return;
    }
    if (atomic_exchange(&member->is_busy, true)) {
        rondo_comm_abort(member->comm);
    } else {
        rondo_comm_destroy(member->comm);
    }
}

/*
 * XLA drops the rest of a computation that fails. The peers in its other groups would wait for
 * those operations, or pair them with the next computation's. So one failure ends every
 * communicator, and Rondo passes the first culprit on to the ranks of each.
 */
static int fail_with(const char *text) {
    pthread_mutex_lock(&lock);
    if (!failure[0]) {
        snprintf(failure, sizeof failure, "%s", text);
        struct member *member;
        TAILQ_FOREACH(member, &members, link) {
            rondo_comm_abort(member->comm);
        }
        if (job_world.comm) {
            rondo_comm_abort(job_world.comm);
        }
    }
    pthread_mutex_unlock(&lock);
    return MPI_FAILED;
}

int job_fail(void) {
    return fail_with(rondo_last_error());
}

static bool has_failed(void) {
    pthread_mutex_lock(&lock);
    const bool result = failure[0] != '\0';
    pthread_mutex_unlock(&lock);
    return result;
}

int job_refuse(const char *format, ...) {
    char text[MPI_MAX_ERROR_STRING];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    /* Only the first cause is worth a line in the log. */
    if (!has_failed()) {
        rondo_report_error(RONDO_ERROR_USAGE, text);
    }
    return fail_with(text);
}

int job_add(struct member *member) {
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(&members, member, link);
    const bool is_too_late = failure[0] != '\0';
    if (is_too_late) {
        rondo_comm_abort(member->comm);
    }
    pthread_mutex_unlock(&lock);
    return is_too_late ? MPI_FAILED : MPI_SUCCESS;
}

bool job_is_all_handed_out(void) {
    bool result = true;
    pthread_mutex_lock(&lock);
    const struct member *member;
    TAILQ_FOREACH(member, &members, link) {
        result &= member->is_handed_out;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

int rondo_xla_create_id(rondo_unique_id *id) {
    return job_result(rondo_unique_id_create(id));
}

int rondo_xla_join(const rondo_unique_id *id, int process, int process_count) {
    MPIABI_Finalize();
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.name = "JAX";
    rondo_comm *comm = NULL;
    const rondo_status status =
        rondo_comm_create(&comm, id, process, process_count, RONDO_DEVICE_HOST, &config);

    pthread_mutex_lock(&lock);
    failure[0] = '\0';
    job_world = (struct member){.comm = comm, .rank = process, .size = process_count};
    pthread_mutex_unlock(&lock);
    return job_result(status);
}

/* XLA ignores the result, so an error here is raised by the first operation. */
int MPIABI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    (void)argc;
    (void)argv;
    *provided = required;
    if (!job_world.comm) {
        return job_refuse("JAX has not loaded Rondo's plugin. Start the program with `rondo run "
                          "--jax-cpu`, and keep the folder that it adds to PYTHONPATH");
    }
    return MPI_SUCCESS;
}

/* The members stay, since XLA frees its communicators later. */
int MPIABI_Finalize(void) {
    pthread_mutex_lock(&lock);
    if (!failure[0]) {
        snprintf(failure, sizeof failure, "this process has left the job, since it is exiting");
        struct member *member;
        TAILQ_FOREACH(member, &members, link) {
            close_member(member);
        }
        close_member(&job_world);
    }
    pthread_mutex_unlock(&lock);
    return MPI_SUCCESS;
}

/* XLA asks this from its pool of threads, and refuses to go on after a no. */
int MPIABI_Is_thread_main(int *flag) {
    *flag = 1;
    return MPI_SUCCESS;
}

int MPIABI_Error_string(int code, char *text, int *length) {
    pthread_mutex_lock(&lock);
    snprintf(text, MPI_MAX_ERROR_STRING, "Rondo: %.1000s",
             code == MPI_FAILED ? failure : rondo_last_error());
    pthread_mutex_unlock(&lock);
    *length = (int)strlen(text);
    return MPI_SUCCESS;
}

/* After a failed split, no rank may look like this one: XLA would copy in place of receiving. */
int MPIABI_Comm_rank(mpi_comm comm, int *rank) {
    *rank = comm ? comm->rank : -1;
    return comm ? MPI_SUCCESS : MPI_FAILED;
}

int MPIABI_Comm_size(mpi_comm comm, int *size) {
    *size = comm ? comm->size : 0;
    return comm ? MPI_SUCCESS : MPI_FAILED;
}

/* The color is the id of the group's first device, and the key is the rank. */
int MPIABI_Comm_split(mpi_comm parent, int color, int key, mpi_comm *child) {
    (void)parent;
    pthread_mutex_lock(&lock);
    struct member *member;
    TAILQ_FOREACH(member, &members, link) {
        if (!member->is_handed_out && member->color == color && member->rank == key) {
            member->is_handed_out = true;
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    *child = member;
    if (!member) {
        return job_refuse("XLA wants rank %d of a group that begins with device %d, which Rondo's "
                          "plugin did not find in the computation. Run it without --jax-cpu",
                          key, color);
    }
    return MPI_SUCCESS;
}

int MPIABI_Comm_free(mpi_comm *comm) {
    struct member *member = *comm;
    *comm = NULL;
    if (member) {
        pthread_mutex_lock(&lock);
        TAILQ_REMOVE(&members, member, link);
        pthread_mutex_unlock(&lock);
        close_member(member);
        free(member);
    }
    return MPI_SUCCESS;
}
