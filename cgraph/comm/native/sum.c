#include "sum.h"

static inline uint16_t add_bfloat16(uint16_t a, uint16_t b) {
    union {
        uint32_t bits;
        float value;
    } x = {(uint32_t)a << 16}, y = {(uint32_t)b << 16};
    x.value += y.value;
    return isnan(x.value) ? 0x7fc0
                          : (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16; /* ties go to even */
}

#define PLUS(a, b) ((a) + (b))
#define ADDER(name, type, plus)                                                                    \
    static void name(char *total, const char *part, size_t size) {                                 \
        for (size_t i = 0; i + sizeof(type) <= size; i += sizeof(type)) {                          \
            type a, b;                                                                             \
            memcpy(&a, total + i, sizeof a), memcpy(&b, part + i, sizeof b);                       \
            memcpy(total + i, &(type){plus(a, b)}, sizeof a);                                      \
        }                                                                                          \
    }

ADDER(add_floats, float, PLUS)
ADDER(add_doubles, double, PLUS)
ADDER(add_bfloats, uint16_t, add_bfloat16)
ADDER(add_longs, uint64_t, PLUS) /* unsigned, so that they wrap as torch's do */

static const struct {
    const char *dtype;
    void (*add)(char *total, const char *part, size_t size);
} adders[] = {{"float32", add_floats},
              {"bfloat16", add_bfloats},
              {"float64", add_doubles},
              {"int64", add_longs}};

PyObject *sum_into(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer out, part;
    PyObject *parts;
    const char *dtype;
    if (!PyArg_ParseTuple(args, "w*O!s", &out, &PyList_Type, &parts, &dtype)) return NULL;
    size_t kind = 0;
    while (kind < Py_ARRAY_LENGTH(adders) && strcmp(adders[kind].dtype, dtype))
        kind++;
    bool fine = kind < Py_ARRAY_LENGTH(adders) && out.len <= INLINE_LIMIT && PyList_GET_SIZE(parts);
    char total[INLINE_LIMIT]; /* as `out` may be one of the parts */
    for (Py_ssize_t i = 0; fine && i < PyList_GET_SIZE(parts); i++) {
        if (PyObject_GetBuffer(PyList_GET_ITEM(parts, i), &part, PyBUF_SIMPLE)) break;
        fine = part.len == out.len ||
               PyErr_Format(PyExc_ValueError, "the parts of a sum differ in size");
        if (fine && i)
            adders[kind].add(total, part.buf, part.len);
        else if (fine)
            memcpy(total, part.buf, part.len);
        PyBuffer_Release(&part);
    }
    if (fine && !PyErr_Occurred()) memcpy(out.buf, total, out.len);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(fine);
}
