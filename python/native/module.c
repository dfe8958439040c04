/* The module's table, and its errors. */
#include "native.h"

#include <string.h>
#include <time.h>

PyObject *raise_error(rondo_status status, const char *text) {
    PyObject *message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    PyObject *errors = message ? PyImport_ImportModule("rondo.errors") : NULL;
    PyObject *type = errors ? PyObject_CallMethod(errors, "class_for", "i", (int)status) : NULL;
    if (type) {
        PyErr_SetObject(type, message);
    }
    Py_XDECREF(type);
    Py_XDECREF(errors);
    Py_XDECREF(message);
    return NULL;
}

PyObject *raise_last_error(rondo_status status) {
    return raise_error(status, rondo_last_error());
}

PyObject *none_or_raise(rondo_status status) {
    return status == RONDO_OK ? Py_NewRef(Py_None) : raise_last_error(status);
}

PyObject *done_or_raise(rondo_status status) {
    return status > RONDO_IN_PROGRESS ? raise_last_error(status)
                                      : PyBool_FromLong(status == RONDO_OK);
}

void free_object(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyUnicode_FromString(rondo_version());
}

static PyObject *unique_id(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    rondo_unique_id id;
    const rondo_status status = rondo_unique_id_create(&id);
    return status == RONDO_OK ? PyBytes_FromStringAndSize(id.bytes, sizeof id.bytes)
                              : raise_last_error(status);
}

static PyObject *set_encryption(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *key;
    return PyArg_ParseTuple(arguments, "z:set_encryption", &key)
               ? none_or_raise(rondo_set_encryption(key))
               : NULL;
}

static PyMethodDef functions[] = {
    {"version", version, METH_NOARGS, NULL},
    {"unique_id", unique_id, METH_NOARGS, NULL},
    {"set_encryption", set_encryption, METH_VARARGS, NULL},
    {"create", comm_create, METH_VARARGS, NULL},
    {"create_from_environment", comm_create_from_environment, METH_VARARGS, NULL},
    {"mem_alloc", mem_alloc, METH_VARARGS, NULL},
    {"mem_free", mem_free, METH_O, NULL},
    {"buffer_address", buffer_address, METH_O, NULL},
    {"describe_dlpack", describe_dlpack, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rondo._native", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && !(comm_type_add(module) && request_type_add(module) &&
                    trace_functions_add(module) && settings_functions_add(module))) {
        Py_CLEAR(module);
    }
    return module;
}
