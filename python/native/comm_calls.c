/* The methods of Comm that move data. */
#include "call.h"
#include "comm.h"

#define USUAL_TIMEOUT (-1.0) /* the communicator's own */

struct batch {
    struct call *calls;
    Py_ssize_t count;
    struct call few[2]; /* spares the usual batch an allocation */
};

static void batch_clear(struct batch *batch) {
    for (Py_ssize_t i = 0; i < batch->count; i++) {
        call_clear(&batch->calls[i]);
    }
    if (batch->calls != batch->few) {
        PyMem_Free(batch->calls);
    }
}

/* The first argument is not a call. Whatever it returns, the batch must be cleared. */
static bool batch_parse(struct batch *batch, const struct comm *comm, PyObject *const *arguments,
                        Py_ssize_t count) {
    batch->count = 0;
    batch->calls = batch->few;
    if (count == 0) {
        PyErr_SetString(PyExc_TypeError, "the first argument is missing");
        return false;
    }
    const size_t bytes = (size_t)(count - 1) * sizeof(struct call);
    if (bytes > sizeof batch->few) {
        batch->calls = PyMem_Malloc(bytes);
    }
    if (!batch->calls) {
        PyErr_NoMemory();
        return false;
    }
    for (Py_ssize_t i = 1; i < count; i++) {
        if (!call_parse(&batch->calls[batch->count++], arguments[i], comm->rank_count)) {
            return false;
        }
    }
    return true;
}

/* The group's end reports a call that failed. */
static void batch_open_group(const struct batch *batch, rondo_comm *handle, rondo_stream stream) {
    rondo_group_start();
    for (Py_ssize_t i = 0; i < batch->count; i++) {
        call_make(&batch->calls[i], handle, stream);
    }
}

/* A blocking call, during which its thread has let go of the GIL. */
struct waiter {
    struct comm *comm;
    PyThreadState *thread;
    double next_check;
    bool has_raised;
};

static int run_signal_handlers(void *context) {
    struct waiter *waiter = context;
    const double now = monotonic_seconds();
    if (waiter->next_check == 0) {
        waiter->next_check = now + SIGNAL_CHECK_SECONDS;
    }
    if (now < waiter->next_check || waiter->has_raised) {
        return waiter->has_raised;
    }
    waiter->next_check = now + SIGNAL_CHECK_SECONDS;
    PyEval_RestoreThread(waiter->thread);
    waiter->has_raised = PyErr_CheckSignals() != 0;
    const bool must_end = waiter->has_raised || waiter->comm->is_aborted;
    waiter->thread = PyEval_SaveThread();
    rondo_thread_set_interrupt(run_signal_handlers, waiter); /* a handler may have made calls */
    return must_end;
}

static PyObject *run(struct comm *comm, const struct batch *batch, rondo_stream stream) {
    rondo_comm *handle = comm_take_turn(comm);
    if (!handle) {
        return NULL;
    }
    struct waiter waiter = {.comm = comm, .thread = PyEval_SaveThread()};
    rondo_thread_set_interrupt(run_signal_handlers, &waiter);
    rondo_status status;
    if (batch->count == 1) {
        status = call_make(batch->calls, handle, stream);
    } else {
        batch_open_group(batch, handle, stream);
        status = rondo_group_end();
    }
    rondo_thread_set_interrupt(NULL, NULL);
    PyEval_RestoreThread(waiter.thread);
    PyObject *result = waiter.has_raised ? NULL : none_or_raise(status);
    comm_end_turn(comm);
    return result;
}

PyObject *comm_run(struct comm *comm, PyObject *const *arguments, Py_ssize_t count) {
    struct batch batch;
    PyObject *result = NULL;
    if (batch_parse(&batch, comm, arguments, count)) {
        rondo_stream stream = PyLong_AsVoidPtr(arguments[0]);
        result = PyErr_Occurred() ? NULL : run(comm, &batch, stream);
    }
    batch_clear(&batch);
    request_release_buffers();
    return result;
}

/* Aborting ends the request, so the caller's buffers are free however this returns. */
static PyObject *await_request(struct comm *comm, rondo_request *request) {
    for (;;) {
        PyThreadState *thread = PyEval_SaveThread();
        const rondo_status status = rondo_request_wait(request, SIGNAL_CHECK_SECONDS, 0);
        PyEval_RestoreThread(thread);
        if (status != RONDO_IN_PROGRESS) {
            return none_or_raise(status);
        }
        const struct comm *outer = comm_under_handlers;
        comm_under_handlers = comm;
        const bool has_raised = PyErr_CheckSignals() != 0;
        comm_under_handlers = outer;
        if (has_raised) {
            comm->was_interrupted = !comm->is_aborted;
            comm_abort(comm);
            thread = PyEval_SaveThread();
            rondo_request_wait(request, RONDO_NO_TIMEOUT, 0); /* another thread may be aborting */
            PyEval_RestoreThread(thread);
            return NULL;
        }
    }
}

static rondo_status start_request(const struct batch *batch, rondo_comm *handle, double timeout,
                                  rondo_request **request) {
    double usual_timeout;
    const bool has_own_timeout = timeout >= 0 &&
                                 rondo_comm_timeout(handle, &usual_timeout) == RONDO_OK &&
                                 rondo_comm_set_timeout(handle, timeout) == RONDO_OK;
    batch_open_group(batch, handle, NULL);
    const rondo_status status = rondo_group_end_async(request);
    if (has_own_timeout) {
        rondo_comm_set_timeout(handle, usual_timeout);
    }
    return status;
}

static bool start_in_turn(struct comm *comm, const struct batch *batch, double timeout,
                          rondo_request **request) {
    rondo_comm *handle = comm_take_turn(comm);
    if (!handle) {
        return false;
    }
    PyThreadState *thread = PyEval_SaveThread();
    const rondo_status status = start_request(batch, handle, timeout, request);
    PyEval_RestoreThread(thread);
    if (status != RONDO_OK) {
        raise_last_error(status);
    }
    comm_end_turn(comm);
    return status == RONDO_OK;
}

PyObject *comm_run_as_request(struct comm *comm, PyObject *call) {
    request_release_buffers();
    struct batch batch;
    rondo_request *request = NULL;
    PyObject *result = NULL;
    if (batch_parse(&batch, comm, (PyObject *[]){NULL, call}, 2) &&
        start_in_turn(comm, &batch, USUAL_TIMEOUT, &request)) {
        result = await_request(comm, request);
    }
    rondo_request_free(request);
    batch_clear(&batch);
    return result;
}

/* The first argument is the buffers. */
static PyObject *start(struct comm *comm, double timeout, PyObject *const *arguments,
                       Py_ssize_t count) {
    request_release_buffers();
    struct batch batch;
    rondo_request **slot;
    const bool is_parsed = batch_parse(&batch, comm, arguments, count);
    PyObject *request = is_parsed ? request_new(&comm->object, arguments[0], &slot) : NULL;
    if (request && !start_in_turn(comm, &batch, timeout, slot)) {
        Py_CLEAR(request);
    }
    batch_clear(&batch);
    return request;
}

PyObject *comm_start(struct comm *comm, PyObject *const *arguments, Py_ssize_t count) {
    return start(comm, USUAL_TIMEOUT, arguments, count);
}

PyObject *comm_start_with_timeout(struct comm *comm, PyObject *const *arguments, Py_ssize_t count) {
    if (count == 0) {
        PyErr_SetString(PyExc_TypeError, "the timeout is missing");
        return NULL;
    }
    const double timeout = PyFloat_AsDouble(arguments[0]);
    return PyErr_Occurred() ? NULL : start(comm, timeout, arguments + 1, count - 1);
}

static PyObject *request_or_raise(PyObject *request, rondo_status status) {
    if (status == RONDO_OK) {
        return request;
    }
    raise_last_error(status);
    Py_DECREF(request);
    return NULL;
}

/* The names belong to the tuple. */
static const char **parse_keys(PyObject *tuple) {
    const Py_ssize_t count = PyTuple_Size(tuple);
    const char **names = PyMem_Malloc((size_t)count * sizeof *names);
    if (!names) {
        PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; names && i < count; i++) {
        if (!PyArg_Parse(PyTuple_GetItem(tuple, i), "s", &names[i])) {
            PyMem_Free(names);
            names = NULL;
        }
    }
    return names;
}

/* It takes no turn. It keeps the GIL instead, so that the communicator cannot end meanwhile. */
PyObject *comm_submit(struct comm *comm, PyObject *arguments) {
    request_release_buffers();
    PyObject *buffers;
    PyObject *tuple;
    unsigned long long stream;
    PyObject *after;
    int is_once;
    rondo_key key = RONDO_KEY_INIT(NULL);
    if (!PyArg_ParseTuple(arguments, "OOKsO!ip", &buffers, &tuple, &stream, &key.name,
                          &PyTuple_Type, &after, &key.priority, &is_once)) {
        return NULL;
    }
    const char **names = parse_keys(after);
    if (!names) {
        return NULL;
    }
    key.flags = is_once ? RONDO_KEY_ONCE : 0;
    key.after = names;
    key.after_count = (int)PyTuple_Size(after);
    struct call call;
    rondo_request **slot;
    PyObject *request = NULL;
    if (call_parse(&call, tuple, comm->rank_count) && comm_check_open(comm)) {
        request = request_new(&comm->object, buffers, &slot);
    }
    if (request) {
        request = request_or_raise(
            request, call_submit(&call, comm->handle, &key, (rondo_stream)(uintptr_t)stream, slot));
    }
    call_clear(&call);
    PyMem_Free(names);
    return request;
}
