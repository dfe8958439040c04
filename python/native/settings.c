/* The table of settings. */
#include "native.h"

static PyObject *settings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *all = PyDict_New();
    const char *name;
    for (int i = 0; all && (name = rondo_setting_name(i)); i++) {
        char text[RONDO_SETTING_BYTES];
        const rondo_status status = rondo_setting_text(name, text, sizeof text);
        PyObject *value =
            status == RONDO_OK ? PyUnicode_DecodeFSDefault(text) : none_or_raise(status);
        if (!value || PyDict_SetItemString(all, name, value) != 0) {
            Py_CLEAR(all);
        }
        Py_XDECREF(value);
    }
    return all;
}

bool settings_functions_add(PyObject *module) {
    static PyMethodDef functions[] = {
        {"settings", settings, METH_NOARGS,
         "Gives every setting's value as text: what is set now, or else the default."},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions) == 0;
}
