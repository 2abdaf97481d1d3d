#include "watch.h"

typedef struct {
    PyObject **next, **end;
} cursor;

static inline int visit_items(PyObject *dict, visitproc visit, void *context) {
    PyObject *key, *item;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &item);)
        if (visit(key, context) || visit(item, context)) return -1;
    return 0;
}

/* The collector's view of an object, which leaves out a dict's string keys and a class's attributes. */
static inline int visit_referents(PyObject *object, visitproc visit, void *context) {
    if (PyDict_Check(object) && visit_items(object, visit, context)) return -1;
    if (PyDict_CheckExact(object) || !PyObject_IS_GC(object)) return 0;
    if (PyType_Check(object) && visit_items(((PyTypeObject *)object)->tp_dict, visit, context)) return -1;
    return Py_TYPE(object)->tp_traverse(object, visit, context);
}

static int append(PyObject *referent, void *list) { return PyList_Append(list, referent); }

static int differs(PyObject *referent, void *context) {
    cursor *c = context;
    return c->next == c->end || *c->next++ != referent;
}

PyObject *snapshot(PyObject *Py_UNUSED(module), PyObject *object) {
    PyObject *found = Py_BuildValue("[O]", object);
    if (found) Py_SETREF(found, visit_referents(object, append, found) ? NULL : PyList_AsTuple(found));
    return found;
}

static bool record_holds(PyObject *record) {
    PyObject **items = PySequence_Fast_ITEMS(record);
    if (PyTuple_CheckExact(record)) {
        cursor c = {items + 1, items + Py_SIZE(record)};
        return !visit_referents(items[0], differs, &c) && c.next == c.end;
    }
    PyObject *found = PyType_Check(items[0]) ? _PyType_Lookup((PyTypeObject *)items[0], items[1]) : PyDict_GetItem(items[0], items[1]);
    return found == (Py_SIZE(record) > 2 ? items[2] : NULL);
}

bool watch_holds(PyObject *watch) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(watch); i++)
        if (!record_holds(PyList_GET_ITEM(watch, i))) return false;
    return true;
}

PyObject *is_unchanged(PyObject *Py_UNUSED(module), PyObject *watch) {
    return PyList_CheckExact(watch) ? PyBool_FromLong(watch_holds(watch)) : PyErr_Format(PyExc_TypeError, "expected a list");
}
