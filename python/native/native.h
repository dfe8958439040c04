/* rondo._native: the calls of rondo.h on raw addresses. _native.pyi describes what it offers. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <rondo.h>
#include <stdbool.h>

/* How often a wait lets Python run its signal handlers. */
#define SIGNAL_CHECK_SECONDS 0.05

/* A function of any of Python's calling conventions, as a method table wants it. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* module.c. These set the exception of rondo.errors for `status`, and return NULL. */
PyObject *raise_error(rondo_status status, const char *text);
PyObject *raise_last_error(rondo_status status);

PyObject *none_or_raise(rondo_status status);

/* Like a poll of a request or a new communicator: False if `status` is RONDO_IN_PROGRESS. */
PyObject *done_or_raise(rondo_status status);

void free_object(PyObject *object);
double monotonic_seconds(void);

/* arrays.c */
PyObject *buffer_address(PyObject *module, PyObject *buffer);
PyObject *describe_dlpack(PyObject *module, PyObject *capsule);

/* comm.c */
bool comm_type_add(PyObject *module);
PyObject *comm_create(PyObject *module, PyObject *arguments);
PyObject *comm_create_from_environment(PyObject *module, PyObject *arguments);

/* settings.c */
bool settings_functions_add(PyObject *module);

/* trace.c */
bool trace_functions_add(PyObject *module);

/* windows.c */
PyObject *mem_alloc(PyObject *module, PyObject *arguments);
PyObject *mem_free(PyObject *module, PyObject *address);

/* request.c */
bool request_type_add(PyObject *module);

/* Made before the work starts, so that nothing can fail between that and holding its buffers. */
PyObject *request_new(PyObject *comm, PyObject *buffers, rondo_request ***handle);

/* Lets go of the buffers of requests that were dropped unfinished, and have now finished. */
void request_release_buffers(void);
