/* Windows, and the memory that peers can map for them. */
#include "comm.h"

PyObject *mem_alloc(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_ssize_t bytes;
    int device;
    if (!PyArg_ParseTuple(arguments, "ni", &bytes, &device)) {
        return NULL;
    }
    void *memory = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const rondo_status status = rondo_mem_alloc(&memory, (size_t)bytes, device);
    PyEval_RestoreThread(thread);
    return status == RONDO_OK ? PyLong_FromVoidPtr(memory) : raise_last_error(status);
}

PyObject *mem_free(PyObject *Py_UNUSED(module), PyObject *address) {
    void *memory = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    const rondo_status status = rondo_mem_free(memory);
    PyEval_RestoreThread(thread);
    return none_or_raise(status);
}

/* The owner is held before any peer can write its memory, and after a failure too. */
PyObject *comm_register_window(struct comm *comm, PyObject *arguments) {
    PyObject *owner;
    unsigned long long address;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "OKn", &owner, &address, &bytes) ||
        PySet_Add(comm->window_owners, owner) != 0) {
        return NULL;
    }
    struct waiter waiter;
    rondo_comm *handle = begin_blocking(comm, &waiter);
    if (!handle) {
        return NULL;
    }
    rondo_window *window = NULL;
    const rondo_status status =
        rondo_window_register(handle, (void *)(uintptr_t)address, (size_t)bytes, 0, &window);
    PyObject *none = end_blocking(&waiter, status);
    if (status == RONDO_ERROR_ARGUMENT) {
        PySet_Discard(comm->window_owners, owner); /* no rank has a window */
    }
    Py_XDECREF(none);
    return none ? PyLong_FromVoidPtr(window) : NULL;
}

/* It takes no turn. It keeps the GIL instead, so that the communicator cannot end meanwhile. */
PyObject *comm_deregister_window(struct comm *comm, PyObject *arguments) {
    PyObject *owner;
    unsigned long long window;
    if (!PyArg_ParseTuple(arguments, "OK", &owner, &window)) {
        return NULL;
    }
    if (!comm->handle) {
        Py_RETURN_NONE; /* whoever ends it lets go of the owners */
    }
    const rondo_status status =
        rondo_window_deregister(comm->handle, (rondo_window *)(uintptr_t)window);
    if (status == RONDO_OK && PySet_Discard(comm->window_owners, owner) < 0) {
        return NULL;
    }
    return none_or_raise(status);
}
