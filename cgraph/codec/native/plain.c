/* A value is a letter and its content: 8 bytes for a number, a 16-bit length and the bytes for a
   string, a 16-bit count and the items for a container. Only exact types count as plain. */
#include "plain.h"

#define DEEPEST 16
#define MOST_SHARED 32

typedef struct {
    char *next, *end;
    PyObject *shared[MOST_SHARED]; /* lists and dicts that the value might hold twice */
    int shared_count;
} writer;

typedef struct {
    const char *next, *end;
} reader;

static bool put(writer *w, char letter, const void *data, Py_ssize_t size) {
    if (w->end - w->next <= size) return false;
    *w->next++ = letter;
    memcpy(w->next, data, size);
    w->next += size;
    return true;
}

static bool put_count(writer *w, char letter, Py_ssize_t count) {
    return count <= w->end - w->next && put(w, letter, &(uint16_t){count}, 2);
}

static bool put_text(writer *w, char letter, const char *text, Py_ssize_t size) {
    if (!put_count(w, letter, size) || w->end - w->next < size) return false;
    memcpy(w->next, text, size);
    w->next += size;
    return true;
}

/* One mutable object in two places must arrive as one, which is pickle's job. */
static bool is_first_visit(writer *w, PyObject *container) {
    for (int i = 0; i < w->shared_count; i++)
        if (w->shared[i] == container) return false;
    if (w->shared_count == MOST_SHARED) return false;
    w->shared[w->shared_count++] = container;
    return true;
}

static bool write_value(writer *w, PyObject *value, int depth) {
    if (PyLong_CheckExact(value)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (number == (int8_t)number) return !overflow && put(w, 'c', &(int8_t){number}, 1);
        return put(w, 'i', &number, 8);
    }
    if (value == Py_None || PyBool_Check(value)) return put(w, value == Py_None ? 'N' : "FT"[value == Py_True], "", 0);
    if (PyFloat_CheckExact(value)) return put(w, 'f', &(double){PyFloat_AS_DOUBLE(value)}, 8);
    if (PyBytes_CheckExact(value)) return put_text(w, 'b', PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
    if (PyUnicode_CheckExact(value)) {
        Py_ssize_t size = PyUnicode_GetLength(value);
        const char *text = size <= w->end - w->next ? PyUnicode_AsUTF8AndSize(value, &size) : NULL;
        if (!text) PyErr_Clear(); /* a lone surrogate */
        return text && put_text(w, 's', text, size);
    }
    bool tuple = PyTuple_CheckExact(value), list = PyList_CheckExact(value);
    if (depth == DEEPEST || !(tuple || list || PyDict_CheckExact(value))) return false;
    if (!tuple && !is_first_visit(w, value)) return false;
    if (tuple || list) {
        if (!put_count(w, tuple ? '(' : '[', Py_SIZE(value))) return false;
        for (Py_ssize_t i = 0; i < Py_SIZE(value); i++)
            if (!write_value(w, PySequence_Fast_ITEMS(value)[i], depth + 1)) return false;
        return true;
    }
    if (!put_count(w, '{', PyDict_GET_SIZE(value))) return false;
    PyObject *key, *item;
    for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item);)
        if (!write_value(w, key, depth + 1) || !write_value(w, item, depth + 1)) return false;
    return true;
}

PyObject *plain_pack(PyObject *value, Py_ssize_t limit) {
    char buffer[INLINE_LIMIT];
    writer w;
    w.next = buffer;
    w.end = buffer + (limit < 0 ? 0 : limit < INLINE_LIMIT ? limit : INLINE_LIMIT);
    w.shared_count = 0;
    if (!write_value(&w, value, 0)) Py_RETURN_NONE;
    return PyBytes_FromStringAndSize(buffer, w.next - buffer);
}

static bool get(reader *r, void *into, Py_ssize_t size) {
    if (r->end - r->next < size) return false;
    memcpy(into, r->next, size);
    r->next += size;
    return true;
}

static PyObject *read_value(reader *r, int depth);

static PyObject *read_sequence(reader *r, PyObject *made, int depth) {
    for (Py_ssize_t i = 0; made && i < Py_SIZE(made); i++)
        if (!(PySequence_Fast_ITEMS(made)[i] = read_value(r, depth + 1))) Py_CLEAR(made);
    return made;
}

static PyObject *read_dict(reader *r, int count, int depth) {
    PyObject *made = PyDict_New();
    while (made && count--) {
        PyObject *key = read_value(r, depth + 1), *item = key ? read_value(r, depth + 1) : NULL;
        if (!item || PyDict_SetItem(made, key, item)) Py_CLEAR(made);
        Py_XDECREF(key);
        Py_XDECREF(item);
    }
    return made;
}

/* Returns NULL for malformed input, with or without an exception. */
static PyObject *read_value(reader *r, int depth) {
    char letter;
    int8_t small;
    int64_t number;
    double real;
    uint16_t count;
    if (depth > DEEPEST || !get(r, &letter, 1)) return NULL;
    switch (letter) {
    case 'N': Py_RETURN_NONE;
    case 'T': Py_RETURN_TRUE;
    case 'F': Py_RETURN_FALSE;
    case 'c': return get(r, &small, 1) ? PyLong_FromLong(small) : NULL;
    case 'i': return get(r, &number, 8) ? PyLong_FromLongLong(number) : NULL;
    case 'f': return get(r, &real, 8) ? PyFloat_FromDouble(real) : NULL;
    }
    if (!get(r, &count, 2) || count > r->end - r->next) return NULL;
    switch (letter) {
    case 'b': return PyBytes_FromStringAndSize((r->next += count) - count, count);
    case 's': return PyUnicode_DecodeUTF8((r->next += count) - count, count, NULL);
    case '(': return read_sequence(r, PyTuple_New(count), depth);
    case '[': return read_sequence(r, PyList_New(count), depth);
    case '{': return read_dict(r, count, depth);
    }
    return NULL;
}

PyObject *plain_unpack(const char *data, Py_ssize_t size) {
    /* A collection would run finalisers, and so other readers, in the middle of a read. */
    int enabled = PyGC_Disable();
    reader r = {data, data + size};
    PyObject *value = read_value(&r, 0);
    if (enabled) PyGC_Enable();
    if (value && r.next == r.end) return value;
    Py_XDECREF(value);
    PyErr_SetString(PyExc_ValueError, "a plain value is malformed");
    return NULL;
}
