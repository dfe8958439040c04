/* The Comm type, as the files with its methods see it. */
#pragma once

#include "native.h"

#include <pthread.h>

/* The GIL guards every field. */
struct comm {
    PyObject object;
    rondo_comm *handle; /* NULL once it has ended */
    int rank_count;     /* 0 until it is ready */
    bool is_aborted;
    bool was_interrupted;    /* which is why it was aborted */
    pthread_mutex_t turn;    /* the library allows one thread at a time */
    unsigned long caller;    /* the thread that holds `turn`, or 0 */
    PyObject *window_owners; /* a set of what keeps the memory of its windows allocated */
};

/* False with an exception set if it has ended. */
bool comm_check_open(const struct comm *comm);

/* Waits for other threads' calls. Gives the handle, or NULL with an exception set. */
rondo_comm *comm_take_turn(struct comm *comm);
void comm_end_turn(struct comm *comm);

/* From a signal handler inside a call that holds the turn, it takes effect when that ends. */
void comm_abort(struct comm *comm);

/* Set while this thread runs signal handlers in a blocking call that has given up its turn. */
extern _Thread_local const struct comm *comm_under_handlers;

/* A blocking call, during which its thread has let go of the GIL. */
struct waiter {
    struct comm *comm;
    PyThreadState *thread;
    double next_check;
    bool has_raised;
};

/* As comm_take_turn. If that gives the handle, one call may follow, and then end_blocking. */
rondo_comm *begin_blocking(struct comm *comm, struct waiter *waiter);
PyObject *end_blocking(const struct waiter *waiter, rondo_status status);

/* comm_calls.c */
PyObject *comm_run(struct comm *comm, PyObject *const *arguments, Py_ssize_t count);
PyObject *comm_run_as_request(struct comm *comm, PyObject *tuple);
PyObject *comm_start(struct comm *comm, PyObject *const *arguments, Py_ssize_t count);
PyObject *comm_suspend(struct comm *comm, PyObject *arguments);
PyObject *comm_resume(struct comm *comm, PyObject *arguments);
PyObject *comm_submit(struct comm *comm, PyObject *arguments);

/* windows.c */
PyObject *comm_register_window(struct comm *comm, PyObject *arguments);
PyObject *comm_deregister_window(struct comm *comm, PyObject *arguments);

/* trace.c */
PyObject *comm_mark_stream(struct comm *comm, PyObject *arguments);
