/* The methods of Comm that move data, or that wait for other ranks as those do. */
#include "call.h"
#include "comm.h"

static bool expect_two_arguments(Py_ssize_t count) {
    if (count != 2) {
        PyErr_Format(PyExc_TypeError, "expected 2 arguments, but got %zd", count);
    }
    return count == 2;
}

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

rondo_comm *begin_blocking(struct comm *comm, struct waiter *waiter) {
    rondo_comm *handle = comm_take_turn(comm);
    if (handle) {
        *waiter = (struct waiter){.comm = comm, .thread = PyEval_SaveThread()};
        rondo_thread_set_interrupt(run_signal_handlers, waiter);
    }
    return handle;
}

PyObject *end_blocking(const struct waiter *waiter, rondo_status status) {
    rondo_thread_set_interrupt(NULL, NULL);
    PyEval_RestoreThread(waiter->thread);
    PyObject *result = waiter->has_raised ? NULL : none_or_raise(status);
    comm_end_turn(waiter->comm);
    return result;
}

static PyObject *run(struct comm *comm, const struct call *call, rondo_stream stream) {
    struct waiter waiter;
    rondo_comm *handle = begin_blocking(comm, &waiter);
    return handle ? end_blocking(&waiter, call_make(call, handle, stream)) : NULL;
}

PyObject *comm_suspend(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    struct waiter waiter;
    rondo_comm *handle = begin_blocking(comm, &waiter);
    return handle ? end_blocking(&waiter, rondo_comm_suspend(handle)) : NULL;
}

PyObject *comm_resume(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    struct waiter waiter;
    rondo_comm *handle = begin_blocking(comm, &waiter);
    return handle ? end_blocking(&waiter, rondo_comm_resume(handle)) : NULL;
}

PyObject *comm_run(struct comm *comm, PyObject *const *arguments, Py_ssize_t count) {
    if (!expect_two_arguments(count)) {
        return NULL;
    }
    struct call call;
    PyObject *result = NULL;
    if (call_parse(&call, arguments[1], comm->rank_count)) {
        rondo_stream stream = PyLong_AsVoidPtr(arguments[0]);
        result = PyErr_Occurred() ? NULL : run(comm, &call, stream);
    }
    call_clear(&call);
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

static bool start_in_turn(struct comm *comm, const struct call *call, rondo_request **request) {
    rondo_comm *handle = comm_take_turn(comm);
    if (!handle) {
        return false;
    }
    PyThreadState *thread = PyEval_SaveThread();
    rondo_group_start();
    call_make(call, handle, NULL); /* the group's end reports its error */
    const rondo_status status = rondo_group_end_async(request);
    PyEval_RestoreThread(thread);
    if (status != RONDO_OK) {
        raise_last_error(status);
    }
    comm_end_turn(comm);
    return status == RONDO_OK;
}

PyObject *comm_run_as_request(struct comm *comm, PyObject *tuple) {
    request_release_buffers();
    struct call call;
    rondo_request *request = NULL;
    PyObject *result = NULL;
    if (call_parse(&call, tuple, comm->rank_count) && start_in_turn(comm, &call, &request)) {
        result = await_request(comm, request);
    }
    rondo_request_free(request);
    call_clear(&call);
    return result;
}

PyObject *comm_start(struct comm *comm, PyObject *const *arguments, Py_ssize_t count) {
    if (!expect_two_arguments(count)) {
        return NULL;
    }
    request_release_buffers();
    struct call call;
    rondo_request **slot;
    const bool is_parsed = call_parse(&call, arguments[1], comm->rank_count);
    PyObject *request = is_parsed ? request_new(&comm->object, arguments[0], &slot) : NULL;
    if (request && !start_in_turn(comm, &call, slot)) {
        Py_CLEAR(request);
    }
    call_clear(&call);
    return request;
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
