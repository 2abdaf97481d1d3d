#include "guard.h"

typedef struct {
    PyObject **next, **end;
} cursor;

/* A number that changes whenever the object does, or 0 if Python keeps none for it. */
static uint64_t version_of(PyObject *object) {
#if PY_VERSION_HEX < 0x030E0000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    PyDictObject *dict = (PyDictObject *)object;
    if (PyDict_CheckExact(object) && !dict->ma_values) return dict->ma_version_tag;
#endif
    return PyTuple_CheckExact(object);
}

/* The collector's view of an object, and the string keys of a dict, which that leaves out. */
static inline int visit_referents(PyObject *object, visitproc visit, void *context) {
    PyObject *key, *item;
    for (Py_ssize_t position = 0;
         PyDict_Check(object) && PyDict_Next(object, &position, &key, &item);)
        if (visit(key, context) || visit(item, context)) return -1;
    if (PyDict_CheckExact(object) || !PyObject_IS_GC(object)) return 0;
    return Py_TYPE(object)->tp_traverse(object, visit, context);
}

static int append(PyObject *referent, void *list) {
    return PyList_Append(list, referent);
}

static int differs(PyObject *referent, void *context) {
    cursor *c = context;
    return c->next == c->end || *c->next++ != referent;
}

PyObject *snapshot(PyObject *Py_UNUSED(module), PyObject *object) {
    PyObject *found = Py_BuildValue("[OK]", object, (unsigned long long)version_of(object));
    if (found)
        Py_SETREF(found, visit_referents(object, append, found) ? NULL : PyList_AsTuple(found));
    return found;
}

static bool snapshot_holds(PyObject **items, Py_ssize_t count) {
    uint64_t version = version_of(items[0]);
    if (version && version == PyLong_AsUnsignedLongLongMask(items[1])) return true;
    cursor c = {items + 2, items + count};
    return !visit_referents(items[0], differs, &c) && c.next == c.end;
}

static bool answer_holds(PyObject *function, PyObject *former) {
    PyObject *answer = PyObject_CallNoArgs(function);
    bool holds = answer && PyObject_RichCompareBool(answer, former, Py_EQ) > 0;
    Py_XDECREF(answer);
    if (!holds && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return holds;
}

static bool record_holds(PyObject *record) {
    PyObject **items = PySequence_Fast_ITEMS(record), *found;
    if (PyTuple_CheckExact(record)) return snapshot_holds(items, Py_SIZE(record));
    if (PyType_Check(items[0]))
        found = _PyType_Lookup((PyTypeObject *)items[0], items[1]);
    else if (PyDict_Check(items[0]))
        found = PyDict_GetItem(items[0], items[1]);
    else
        return answer_holds(items[0], items[1]);
    return found == (Py_SIZE(record) > 2 ? items[2] : NULL);
}

bool guard_holds(PyObject *guard) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(guard); i++)
        if (!record_holds(PyList_GET_ITEM(guard, i))) return false;
    return true;
}

static size_t place_of(const unsigned char *key, size_t size) {
    size_t hash = 0;
    while (size--)
        hash = 31 * hash + *key++;
    return hash % MEMO_PLACES;
}

PyObject *memo_find(memo table, const void *key, size_t size) {
    table += place_of(key, size);
    PyObject *answer =
        table->size == size && !memcmp(table->key, key, size) ? Py_XNewRef(table->answer) : NULL;
    if (answer && !guard_holds(PyTuple_GET_ITEM(answer, 0))) Py_CLEAR(answer);
    return answer;
}

void memo_keep(memo table, const void *key, size_t size, PyObject *answer) {
    if (size > sizeof table->key || !PyList_CheckExact(PyTuple_GET_ITEM(answer, 0))) return;
    table += place_of(key, size);
    memcpy(table->key, key, table->size = size);
    Py_XSETREF(table->answer, Py_NewRef(answer));
}

PyObject *is_unchanged(PyObject *Py_UNUSED(module), PyObject *guard) {
    if (!PyList_CheckExact(guard)) return PyErr_Format(PyExc_TypeError, "expected a list");
    bool holds = guard_holds(guard);
    return !holds && PyErr_Occurred() ? NULL : PyBool_FromLong(holds);
}
