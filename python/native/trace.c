/* The profiler's calls. */
#include "comm.h"

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *folder;
    if (!PyArg_ParseTuple(arguments, "y", &folder)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    const rondo_status status = rondo_trace_start(folder);
    PyEval_RestoreThread(thread);
    return none_or_raise(status);
}

static PyObject *stop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyThreadState *thread = PyEval_SaveThread();
    const rondo_status status = rondo_trace_stop();
    PyEval_RestoreThread(thread);
    return none_or_raise(status);
}

static PyObject *step_begin(PyObject *Py_UNUSED(module), PyObject *argument) {
    const uint64_t number = PyLong_AsUnsignedLongLong(argument);
    return PyErr_Occurred() ? NULL : none_or_raise(rondo_trace_step_begin(number));
}

static PyObject *step_end(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return none_or_raise(rondo_trace_step_end());
}

static PyObject *range_begin(PyObject *Py_UNUSED(module), PyObject *argument) {
    const char *name;
    return PyArg_Parse(argument, "s", &name) ? none_or_raise(rondo_trace_range_begin(name)) : NULL;
}

static PyObject *range_end(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return none_or_raise(rondo_trace_range_end());
}

PyObject *comm_mark_stream(struct comm *comm, PyObject *arguments) {
    unsigned long long address;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "Kz", &address, &name)) {
        return NULL;
    }
    rondo_comm *handle = comm_take_turn(comm);
    if (!handle) {
        return NULL;
    }
    rondo_stream stream = (rondo_stream)(uintptr_t)address;
    PyThreadState *thread = PyEval_SaveThread();
    const rondo_status status = name ? rondo_trace_stream_range_begin(handle, name, stream)
                                     : rondo_trace_stream_range_end(handle, stream);
    PyEval_RestoreThread(thread);
    PyObject *result = none_or_raise(status);
    comm_end_turn(comm);
    return result;
}

bool trace_functions_add(PyObject *module) {
    static PyMethodDef functions[] = {
        {"trace_start", start, METH_VARARGS, NULL},
        {"trace_stop", stop, METH_NOARGS, NULL},
        {"step_begin", step_begin, METH_O, NULL},
        {"step_end", step_end, METH_NOARGS, NULL},
        {"range_begin", range_begin, METH_O, NULL},
        {"range_end", range_end, METH_NOARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
