#include "objects.h"

#define ALIGNMENT 64 /* what torch gives its own tensors */

static Parcel *parcel_new(char *data, size_t size, unsigned kind) {
    Parcel *self = PyObject_New(Parcel, &Parcel_Type);
    if (!self) return NULL;
    self->data = data;
    self->size = size;
    self->kind = kind;
    self->owner = self->cargo = NULL;
    self->registered = false;
    self->end = NULL;
    return self;
}

Parcel *parcel_new_copy(size_t size, unsigned kind) {
    void *data;
    if (posix_memalign(&data, ALIGNMENT, size ? size : 1)) return (Parcel *)PyErr_NoMemory();
    Parcel *self = parcel_new(data, size, kind);
    if (!self) free(data);
    return self;
}

Parcel *parcel_new_block(End *end, block b, unsigned kind) {
    char *address = pool_pin(&end->pool, b);
    if (!address) return (Parcel *)PyErr_SetFromErrno(PyExc_OSError);
    Parcel *self = parcel_new(address, b.length, kind);
    if (!self) {
        pool_unpin(&end->pool, b);
        return NULL;
    }
    self->end = (End *)Py_NewRef(end);
    self->block = b;
    self->owned = true;
    if ((self->next = end->parcels)) self->next->link = &self->next;
    *(self->link = &end->parcels) = self;
    cargo_register(self);
    return self;
}

PyObject *parcel_new_view(PyObject *owner, char *address, size_t size) {
    Parcel *self = parcel_new(size ? address : "", size, KIND_PLAIN);
    if (self) self->owner = Py_NewRef(owner);
    return (PyObject *)self;
}

PyObject *borrow(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected an owner, an address and a size");
    char *address = PyLong_AsVoidPtr(args[1]);
    size_t size = PyLong_AsSize_t(args[2]);
    return PyErr_Occurred() ? NULL : parcel_new_view(args[0], address, size);
}

static void parcel_dealloc(Parcel *self) {
    End *end = self->end;
    if (end) {
        if ((*self->link = self->next)) self->next->link = self->link;
        cargo_forget(self);
        bool wanted = end->ring.memory && !ring_is_closed(&end->ring);
        if (self->owned && !end->inherited) pool_give_back(&end->pool, self->block, self->data, wanted);
        pool_unpin(&end->pool, self->block);
        Py_DECREF(end);
    } else if (self->owner) {
        Py_DECREF(self->owner);
    } else {
        free(self->data);
    }
    Py_XDECREF(self->cargo);
    PyObject_Free(self);
}

static int parcel_get_buffer(Parcel *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->data, self->size, 0, flags);
}

static Py_ssize_t parcel_length(Parcel *self) { return self->size; }

PyTypeObject Parcel_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cgraph.channels._native.Parcel",
    .tp_basicsize = sizeof(Parcel),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)parcel_dealloc,
    .tp_as_sequence = &(PySequenceMethods){.sq_length = (lenfunc)parcel_length},
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)parcel_get_buffer, NULL},
    .tp_members = (PyMemberDef[]){
        {"kind", T_UINT, offsetof(Parcel, kind), READONLY, NULL},
        {"size", T_PYSSIZET, offsetof(Parcel, size), READONLY, NULL},
        {"cargo", T_OBJECT, offsetof(Parcel, cargo), 0, NULL},
        {NULL},
    },
};
