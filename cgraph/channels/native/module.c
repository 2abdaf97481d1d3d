#include "objects.h"

#define NAMED(constant) {#constant, constant}

PyObject *Closed;

static PyObject *pack(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a value and a limit");
    Py_ssize_t limit = PyLong_AsSsize_t(args[1]);
    return PyErr_Occurred() ? NULL : plain_pack(args[0], limit);
}

static PyObject *unpack(PyObject *Py_UNUSED(module), PyObject *data) {
    if (!PyBytes_Check(data)) return PyErr_Format(PyExc_TypeError, "expected bytes");
    return plain_unpack(PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data));
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "cgraph.channels._native",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"create_ring_file", create_ring_file, METH_O, NULL},
        {"open_ring", open_ring, METH_VARARGS, NULL},
        {"open_stream", open_stream, METH_VARARGS, NULL},
        {"borrow", (PyCFunction)(void (*)(void))borrow, METH_FASTCALL, NULL},
        {"unhook", unhook, METH_O, NULL},
        {"unpack", unpack, METH_O, NULL},
        {"pack", (PyCFunction)(void (*)(void))pack, METH_FASTCALL, NULL},
        {NULL},
    },
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    Closed = PyErr_NewException("cgraph.channels._native.Closed", NULL, NULL);
    PyTypeObject *types[] = {&End_Type, &Parcel_Type, &Cell_Type, &Port_Type, &Script_Type, &Dispatcher_Type};
    struct {
        const char *name;
        long value;
    } constants[] = {
        NAMED(INLINE_LIMIT), NAMED(KIND_NOTED), NAMED(RING_ALIGN), NAMED(STEP_READ), NAMED(STEP_RELAY),
        NAMED(STEP_CALL), NAMED(STEP_WRITE), NAMED(STEP_DROP), NAMED(STEP_OTHER),
        NAMED(KIND_CARGO), NAMED(CARGO_BYTES),
        {"HEADER_SIZE", sizeof(header)}, {"RING_OVERHEAD", sizeof(ring_memory)},
    };
    bool failed = PyModule_AddObjectRef(module, "Closed", Closed);
    for (size_t i = 0; !failed && i < Py_ARRAY_LENGTH(types); i++) failed = PyModule_AddType(module, types[i]);
    for (size_t i = 0; !failed && i < Py_ARRAY_LENGTH(constants); i++)
        failed = PyModule_AddIntConstant(module, constants[i].name, constants[i].value);
    if (failed) Py_CLEAR(module);
    pthread_atfork(NULL, NULL, ends_disown);
    return module;
}
