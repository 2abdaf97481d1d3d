#include "objects.h"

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
        {"open_ring", open_ring, METH_VARARGS, NULL},
        {"open_stream", open_stream, METH_VARARGS, NULL},
        {"borrow", (PyCFunction)(void (*)(void))borrow, METH_FASTCALL, NULL},
        {"unpack", unpack, METH_O, NULL},
        {"pack", (PyCFunction)(void (*)(void))pack, METH_FASTCALL, NULL},
        {NULL},
    },
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    Closed = PyErr_NewException("cgraph.channels._native.Closed", NULL, NULL);
    if (PyModule_AddObjectRef(module, "Closed", Closed) || PyModule_AddType(module, &End_Type) ||
        PyModule_AddType(module, &Parcel_Type) || PyModule_AddType(module, &Cell_Type) ||
        PyModule_AddType(module, &Port_Type) || PyModule_AddIntMacro(module, INLINE_LIMIT) ||
        PyModule_AddIntMacro(module, KIND_NOTED) || PyModule_AddIntMacro(module, RING_ALIGN) ||
        PyModule_AddIntConstant(module, "HEADER_SIZE", sizeof(header)) ||
        PyModule_AddIntConstant(module, "RING_OVERHEAD", sizeof(ring_memory)))
        Py_CLEAR(module);
    pthread_atfork(NULL, NULL, ends_disown);
    return module;
}
