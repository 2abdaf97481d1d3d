/* Small values made only of built-in types cross by marshal, which is far faster than pickle. */
#include "objects.h"

#include <marshal.h>

#define DEEPEST 16

/* Only exact types count: marshal would turn a subclass or an array into something else. */
static bool is_plain(PyObject *value, Py_ssize_t *budget, int depth) {
    if (--*budget < 0 || depth > DEEPEST) return false;
    if (value == Py_None || PyBool_Check(value) || PyFloat_CheckExact(value)) return true;
    if (PyLong_CheckExact(value)) {
        int overflow;
        PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow;
    }
    if (PyBytes_CheckExact(value)) return (*budget -= PyBytes_GET_SIZE(value)) >= 0;
    if (PyUnicode_CheckExact(value)) return (*budget -= PyUnicode_GetLength(value)) >= 0;
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
        PyObject **items = PySequence_Fast_ITEMS(value);
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); i++)
            if (!is_plain(items[i], budget, depth + 1)) return false;
        return true;
    }
    if (!PyDict_CheckExact(value)) return false;
    PyObject *key, *item;
    for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item);)
        if (!is_plain(key, budget, depth + 1) || !is_plain(item, budget, depth + 1)) return false;
    return true;
}

PyObject *plain_pack(PyObject *value, Py_ssize_t limit) {
    Py_ssize_t budget = limit;
    if (!is_plain(value, &budget, 0)) Py_RETURN_NONE;
    /* Later versions keep shared references, at the price of a table that scalars don't need. */
    bool container = PyTuple_CheckExact(value) || PyList_CheckExact(value) || PyDict_CheckExact(value);
    PyObject *packed = PyMarshal_WriteObjectToString(value, container ? Py_MARSHAL_VERSION : 2);
    if (!packed || PyBytes_GET_SIZE(packed) <= limit) return packed;
    Py_DECREF(packed);
    Py_RETURN_NONE;
}

PyObject *plain_unpack(const char *data, Py_ssize_t size) {
    /* A collection would run finalisers, and so other readers, in the middle of a read. */
    int enabled = PyGC_Disable();
    PyObject *value = PyMarshal_ReadObjectFromString(data, size);
    if (enabled) PyGC_Enable();
    return value;
}
