#include "buffer.h"

#include <search.h>

#define ALIGNMENT 64 /* what torch gives its own tensors */

static void *by_address; /* a tree of buffers */

static int compare_ranges(const void *a, const void *b) {
    const Buffer *left = a, *right = b;
    return (left->data >= right->data + right->block.length) - (right->data >= left->data + left->block.length);
}

static void add_to_index(Buffer *self) {
    Buffer **node;
    while ((node = tsearch(self, &by_address, compare_ranges)) && *node != self) {
        (*node)->indexed = false; /* its block has come back before it was freed */
        tdelete(*node, &by_address, compare_ranges);
    }
    self->indexed = node;
}

Buffer *buffer_containing(char *address) {
    Buffer key = {.data = address, .block.length = 1}, **node = tfind(&key, &by_address, compare_ranges);
    return node ? *node : NULL;
}

static Buffer *buffer_new(char *data, size_t size, unsigned kind) {
    Buffer *self = PyObject_New(Buffer, &Buffer_Type);
    if (!self) return NULL;
    self->data = data;
    self->size = size;
    self->kind = kind;
    self->owner = self->slices = NULL;
    self->indexed = self->is_in_transit = self->is_detached = false;
    self->mapping = NULL;
    self->pool = NULL;
    return self;
}

Buffer *buffer_new_copy(const char *data, size_t size, unsigned kind) {
    void *copy;
    if (posix_memalign(&copy, ALIGNMENT, size ? size : 1)) return (Buffer *)PyErr_NoMemory();
    Buffer *self = buffer_new(memcpy(copy, data, size), size, kind);
    if (!self) free(copy);
    return self;
}

Buffer *buffer_new_block(Pool *pool, block b, unsigned kind) {
    char *address = pool_pin(&pool->pool, b);
    if (!address) return (Buffer *)PyErr_SetFromErrno(PyExc_OSError);
    Buffer *self = buffer_new(address, b.length, kind);
    if (!self) {
        pool_unpin(&pool->pool, b);
        return NULL;
    }
    self->pool = (Pool *)Py_NewRef(pool);
    self->block = b;
    self->owned = true;
    LIST_INSERT_HEAD(&pool->buffers, self, among_pools);
    if (b.length >= HANDOVER_BYTES) add_to_index(self);
    return self;
}

PyObject *buffer_new_slice(PyObject *owner, char *address, size_t size) {
    Buffer *self = buffer_new(size ? address : "", size, KIND_PLAIN);
    if (self) self->owner = Py_NewRef(owner);
    return (PyObject *)self;
}

PyObject *borrow(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected an owner, an address and a size");
    char *address = PyLong_AsVoidPtr(args[1]);
    size_t size = PyLong_AsSize_t(args[2]);
    return PyErr_Occurred() ? NULL : buffer_new_slice(args[0], address, size);
}

static void buffer_dealloc(Buffer *self) {
    Pool *pool = self->pool;
    if (pool) {
        LIST_REMOVE(self, among_pools);
        if (self->indexed) tdelete(self, &by_address, compare_ranges);
        bool wanted = pool->memory && !pool->memory->closed;
        if (self->mapping) block_unmap(self, wanted);
        if (self->owned && !pool->inherited) pool_give_back(&pool->pool, self->block, wanted);
        pool_unpin(&pool->pool, self->block);
        Py_DECREF(pool);
    } else if (self->owner) {
        Py_DECREF(self->owner);
    } else {
        free(self->data);
    }
    Py_XDECREF(self->slices);
    PyObject_Free(self);
}

static int buffer_get_view(Buffer *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->data, self->size, 0, flags);
}

static Py_ssize_t buffer_length(Buffer *self) { return self->size; }

PyTypeObject Buffer_Type = {
    TYPE_HEAD(Buffer, 0),
    .tp_dealloc = (destructor)buffer_dealloc,
    .tp_as_sequence = &(PySequenceMethods){.sq_length = (lenfunc)buffer_length},
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)buffer_get_view, NULL},
    .tp_members = (PyMemberDef[]){
        {"kind", T_UINT, offsetof(Buffer, kind), READONLY, NULL},
        {"size", T_PYSSIZET, offsetof(Buffer, size), READONLY, NULL},
        {"slices", T_OBJECT, offsetof(Buffer, slices), 0, NULL},
        {NULL},
    },
};
