/* The Comm type: its life, and the turns that threads take on it. */
#include "comm.h"

#include <string.h>
#include <time.h>

static PyTypeObject *comm_type;

_Thread_local const struct comm *comm_under_handlers;

bool comm_check_open(const struct comm *comm) {
    if (comm->was_interrupted) {
        raise_error(RONDO_ERROR_ABORTED, "a blocking call was interrupted, and left half done");
    } else if (comm->is_aborted) {
        raise_error(RONDO_ERROR_ABORTED, "the communicator was aborted");
    } else if (!comm->handle) {
        raise_error(RONDO_ERROR_USAGE, "the communicator is closed");
    }
    return comm->handle && !comm->is_aborted;
}

/* Only a signal handler can run in the middle of its own thread's call. */
static bool is_in_own_call(const struct comm *comm) {
    return comm->caller == PyThread_get_thread_ident();
}

static bool try_for_turn(struct comm *comm) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    const long second = 1000000000;
    limit.tv_nsec += (long)(SIGNAL_CHECK_SECONDS * (double)second);
    limit.tv_sec += limit.tv_nsec / second;
    limit.tv_nsec %= second;
    PyThreadState *thread = PyEval_SaveThread();
    const bool has_turn = pthread_mutex_timedlock(&comm->turn, &limit) == 0;
    PyEval_RestoreThread(thread);
    return has_turn;
}

rondo_comm *comm_take_turn(struct comm *comm) {
    if (is_in_own_call(comm)) {
        raise_error(RONDO_ERROR_USAGE, "a signal handler cannot use the communicator whose call it "
                                       "interrupted");
        return NULL;
    }
    bool has_turn = pthread_mutex_trylock(&comm->turn) == 0;
    while (!has_turn) {
        if (PyErr_CheckSignals() != 0) {
            return NULL;
        }
        has_turn = try_for_turn(comm);
    }
    if (!comm_check_open(comm)) {
        pthread_mutex_unlock(&comm->turn);
        return NULL;
    }
    comm->caller = PyThread_get_thread_ident();
    return comm->handle;
}

static void end_with(struct comm *comm, rondo_status (*end)(rondo_comm *handle)) {
    rondo_comm *handle = comm->handle;
    comm->handle = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    end(handle);
    PyEval_RestoreThread(thread);
    if (handle) {
        PySet_Clear(comm->window_owners);
    }
}

void comm_end_turn(struct comm *comm) {
    comm->caller = 0;
    pthread_mutex_unlock(&comm->turn);
    if (comm->is_aborted && comm->handle) {
        end_with(comm, rondo_comm_abort); /* which a signal handler asked for */
    }
}

/* Python polls for the end of a set-up, so that Ctrl-C can end the wait. */
static rondo_comm_config config_named(const char *name) {
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.name = name;
    config.nonblocking = 1;
    return config;
}

static PyObject *wrap(rondo_status status, rondo_comm *handle) {
    if (status > RONDO_IN_PROGRESS) {
        return raise_last_error(status);
    }
    if (!handle) {
        Py_RETURN_NONE;
    }
    PyObject *window_owners = PySet_New(NULL);
    struct comm *comm = window_owners ? (struct comm *)PyType_GenericAlloc(comm_type, 0) : NULL;
    if (!comm) {
        Py_XDECREF(window_owners);
        rondo_comm_abort(handle);
        return NULL;
    }
    comm->handle = handle;
    comm->window_owners = window_owners;
    pthread_mutex_init(&comm->turn, NULL);
    return &comm->object;
}

PyObject *comm_create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *id_bytes;
    Py_ssize_t id_length;
    int rank;
    int size;
    int device;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "y#iiiz", &id_bytes, &id_length, &rank, &size, &device,
                          &name)) {
        return NULL;
    }
    rondo_unique_id id;
    if (id_length != sizeof id.bytes) {
        return raise_error(RONDO_ERROR_ARGUMENT, "id is not a result of rondo.unique_id()");
    }
    memcpy(id.bytes, id_bytes, sizeof id.bytes);
    const rondo_comm_config config = config_named(name);
    rondo_comm *handle = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const rondo_status status = rondo_comm_create(&handle, &id, rank, size, device, &config);
    PyEval_RestoreThread(thread);
    return wrap(status, handle);
}

PyObject *comm_create_from_environment(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "z", &name)) {
        return NULL;
    }
    const rondo_comm_config config = config_named(name);
    rondo_comm *handle = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const rondo_status status =
        rondo_comm_create_from_environment(&handle, RONDO_DEVICE_HOST, &config);
    PyEval_RestoreThread(thread);
    return wrap(status, handle);
}

static PyObject *comm_split(struct comm *comm, PyObject *arguments) {
    int color;
    int key;
    if (!PyArg_ParseTuple(arguments, "ii", &color, &key)) {
        return NULL;
    }
    rondo_comm *handle = comm_take_turn(comm);
    if (!handle) {
        return NULL;
    }
    rondo_comm *child = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const rondo_status status = rondo_comm_split(handle, color, key, &child, NULL);
    PyEval_RestoreThread(thread);
    PyObject *result = wrap(status, child);
    comm_end_turn(comm);
    return result;
}

static PyObject *comm_shrink(struct comm *comm, PyObject *excluded) {
    Py_buffer ranks;
    if (PyObject_GetBuffer(excluded, &ranks, PyBUF_SIMPLE) != 0) {
        return NULL;
    }
    PyObject *result = NULL;
    rondo_comm *handle = comm_take_turn(comm);
    if (handle) {
        rondo_comm *child = NULL;
        const int count = (int)((size_t)ranks.len / sizeof(int));
        PyThreadState *thread = PyEval_SaveThread();
        const rondo_status status =
            rondo_comm_shrink(handle, ranks.buf, count, RONDO_SHRINK_REVOKE, &child, NULL);
        PyEval_RestoreThread(thread);
        result = wrap(status, child);
        comm_end_turn(comm);
    }
    PyBuffer_Release(&ranks);
    return result;
}

static PyObject *comm_lost_ranks(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    if (!comm_check_open(comm)) {
        return NULL;
    }
    int *ranks = PyMem_Malloc((size_t)comm->rank_count * sizeof *ranks);
    if (!ranks) {
        return PyErr_NoMemory();
    }
    int count = 0;
    const rondo_status status = rondo_comm_lost_ranks(comm->handle, ranks, &count);
    PyObject *result = status == RONDO_OK
                           ? PyBytes_FromStringAndSize((char *)ranks, count * (long)sizeof *ranks)
                           : raise_last_error(status);
    PyMem_Free(ranks);
    return result;
}

static PyObject *comm_poll(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    if (!comm_check_open(comm)) {
        return NULL;
    }
    rondo_status status = rondo_comm_error(comm->handle);
    if (status == RONDO_OK && comm->rank_count == 0) {
        status = rondo_comm_size(comm->handle, &comm->rank_count);
    }
    return done_or_raise(status);
}

static PyObject *comm_place(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    if (!comm_check_open(comm)) {
        return NULL;
    }
    int rank;
    const rondo_status status = rondo_comm_rank(comm->handle, &rank);
    return status == RONDO_OK ? Py_BuildValue("ii", rank, comm->rank_count)
                              : raise_last_error(status);
}

static PyObject *comm_set_timeout(struct comm *comm, PyObject *arguments) {
    double seconds;
    if (!PyArg_ParseTuple(arguments, "d", &seconds) || !comm_take_turn(comm)) {
        return NULL;
    }
    PyObject *result = none_or_raise(rondo_comm_set_timeout(comm->handle, seconds));
    comm_end_turn(comm);
    return result;
}

static PyObject *comm_timeout(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    if (!comm_check_open(comm)) {
        return NULL;
    }
    double seconds;
    const rondo_status status = rondo_comm_timeout(comm->handle, &seconds);
    return status == RONDO_OK ? PyFloat_FromDouble(seconds) : raise_last_error(status);
}

static PyObject *comm_memory(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    if (!comm_check_open(comm)) {
        return NULL;
    }
    rondo_memory_use use;
    const rondo_status status = rondo_comm_memory(comm->handle, &use);
    if (status != RONDO_OK) {
        return raise_last_error(status);
    }
    return Py_BuildValue("nnN", (Py_ssize_t)use.suspendable_bytes, (Py_ssize_t)use.persistent_bytes,
                         PyBool_FromLong(use.is_suspended));
}

static PyObject *comm_is_interrupted(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(is_in_own_call(comm) || comm == comm_under_handlers);
}

static PyObject *comm_close(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    rondo_comm *handle = comm_take_turn(comm);
    if (!handle) {
        return NULL;
    }
    /* Unlike a destroy, this wait can be ended by an abort. */
    PyThreadState *thread = PyEval_SaveThread();
    rondo_comm_finalize(handle);
    PyEval_RestoreThread(thread);
    end_with(comm, rondo_comm_destroy);
    comm_end_turn(comm);
    Py_RETURN_NONE;
}

void comm_abort(struct comm *comm) {
    if (comm->handle) {
        comm->is_aborted = true;
        if (!is_in_own_call(comm)) {
            end_with(comm, rondo_comm_abort);
        }
    }
}

static PyObject *comm_abort_method(struct comm *comm, PyObject *Py_UNUSED(arguments)) {
    comm_abort(comm);
    Py_RETURN_NONE;
}

static void comm_dealloc(struct comm *comm) {
    end_with(comm, comm->rank_count > 0 ? rondo_comm_destroy : rondo_comm_abort);
    pthread_mutex_destroy(&comm->turn);
    Py_DECREF(comm->window_owners);
    free_object(&comm->object);
}

bool comm_type_add(PyObject *module) {
    static PyMethodDef methods[] = {
        {"run", METHOD(comm_run), METH_FASTCALL, NULL},
        {"run_as_request", METHOD(comm_run_as_request), METH_O, NULL},
        {"start", METHOD(comm_start), METH_FASTCALL, NULL},
        {"submit", METHOD(comm_submit), METH_VARARGS, NULL},
        {"mark_stream", METHOD(comm_mark_stream), METH_VARARGS, NULL},
        {"poll", METHOD(comm_poll), METH_NOARGS, NULL},
        {"place", METHOD(comm_place), METH_NOARGS, NULL},
        {"set_timeout", METHOD(comm_set_timeout), METH_VARARGS, NULL},
        {"timeout", METHOD(comm_timeout), METH_NOARGS, NULL},
        {"split", METHOD(comm_split), METH_VARARGS, NULL},
        {"shrink", METHOD(comm_shrink), METH_O, NULL},
        {"lost_ranks", METHOD(comm_lost_ranks), METH_NOARGS, NULL},
        {"register_window", METHOD(comm_register_window), METH_VARARGS, NULL},
        {"deregister_window", METHOD(comm_deregister_window), METH_VARARGS, NULL},
        {"suspend", METHOD(comm_suspend), METH_NOARGS, NULL},
        {"resume", METHOD(comm_resume), METH_NOARGS, NULL},
        {"memory", METHOD(comm_memory), METH_NOARGS, NULL},
        {"is_interrupted", METHOD(comm_is_interrupted), METH_NOARGS, NULL},
        {"close", METHOD(comm_close), METH_NOARGS, NULL},
        {"abort", METHOD(comm_abort_method), METH_NOARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyType_Slot slots[] = {
        {Py_tp_methods, methods}, {Py_tp_dealloc, comm_dealloc}, {0, NULL}};
    static PyType_Spec spec = {"rondo._native.Comm", sizeof(struct comm), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    comm_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return comm_type && PyModule_AddType(module, comm_type) == 0;
}
