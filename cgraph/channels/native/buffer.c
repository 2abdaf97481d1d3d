#include "buffer.h"

#include <search.h>
#include <sys/mman.h>
#include <unistd.h>

static void *by_address; /* a tree of buffers */

static LIST_HEAD(, Buffer) gapped; /* blocks that have lost half of their parts' bytes */

static int compare_ranges(const void *a, const void *b) {
    const Buffer *left = a, *right = b;
    return (left->data >= right->data + right->block.length) -
           (right->data >= left->data + left->block.length);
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
    Buffer key = {.data = address, .block.length = 1},
           **node = tfind(&key, &by_address, compare_ranges);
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
    self->unmap = NULL;
    self->pool = NULL;
    self->is_part = self->is_gapped = self->has_holes = false;
    return self;
}

Buffer *buffer_new_copy(const char *data, size_t size, unsigned kind) {
    void *copy;
    if (posix_memalign(&copy, BUFFER_ALIGNMENT, size ? size : 1)) return (Buffer *)PyErr_NoMemory();
    Buffer *self = buffer_new(data ? memcpy(copy, data, size) : copy, size, kind);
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
    TAILQ_INIT(&self->parts);
    self->part_count = self->part_bytes = 0;
    self->kept_bytes = b.length;
    LIST_INSERT_HEAD(&pool->buffers, self, among_pools);
    if (b.length >= HANDOVER_BYTES) add_to_index(self);
    return self;
}

PyObject *buffer_new_slice(PyObject *owner, char *address, size_t size) {
    Buffer *self = buffer_new(size ? address : "", size, KIND_PLAIN);
    if (self) self->owner = Py_NewRef(owner);
    return (PyObject *)self;
}

/* One that is out of order is a mere slice, and while it lives no page goes. */
PyObject *buffer_new_part(Buffer *whole, size_t start, size_t size) {
    Buffer *self =
        (Buffer *)buffer_new_slice(size ? (PyObject *)whole : Py_None, whole->data + start, size);
    if (!self || !whole->pool || !size) return (PyObject *)self;
    Buffer *last = TAILQ_LAST(&whole->parts, part_list);
    if (last && self->data < last->data + last->size) return (PyObject *)self;
    self->is_part = true;
    TAILQ_INSERT_TAIL(&whole->parts, self, among_parts);
    whole->part_count++;
    whole->part_bytes += size;
    return (PyObject *)self;
}

static void free_gap(Buffer *whole, char *start, char *end) {
    uintptr_t page = getpagesize(), from = ((uintptr_t)start + page - 1) & -page,
              to = (uintptr_t)end & -page;
    if (to > from &&
        !madvise((void *)from, to - from, whole->is_detached ? MADV_DONTNEED : MADV_REMOVE))
        whole->has_holes = true;
}

static void free_gaps(Buffer *whole) {
    if (Py_REFCNT(whole) != whole->part_count || whole->is_in_transit) return;
    LIST_REMOVE(whole, among_gapped);
    whole->is_gapped = false;
    if (whole->part_bytes > whole->kept_bytes / 2) return;
    whole->kept_bytes = whole->part_bytes;
    if (!whole->is_detached && (!whole->owned || whole->mapping || whole->pool->inherited)) return;
    char *start = whole->data;
    Buffer *part;
    TAILQ_FOREACH(part, &whole->parts, among_parts) {
        free_gap(whole, start, part->data);
        start = part->data + part->size;
    }
    free_gap(whole, start, whole->data + whole->block.length);
}

/* Usually all parts go together, and their block is reused whole. So this waits for housekeeping.
 */
void buffers_free_gaps(void) {
    for (Buffer *whole = LIST_FIRST(&gapped), *next; whole; whole = next) {
        next = LIST_NEXT(whole, among_gapped);
        free_gaps(whole);
    }
}

static void part_dealloc(Buffer *self, Buffer *whole) {
    TAILQ_REMOVE(&whole->parts, self, among_parts);
    whole->part_count--;
    whole->part_bytes -= self->size;
    bool is_due = whole->part_count && whole->part_bytes <= whole->kept_bytes / 2;
    if (is_due && !whole->is_gapped) LIST_INSERT_HEAD(&gapped, whole, among_gapped);
    whole->is_gapped |= is_due;
    bool is_unpolled = is_due && whole->pool->closed;
    Py_DECREF(whole);
    if (is_unpolled) free_gaps(whole); /* its other parts still hold it */
}

static PyObject *part_method(Buffer *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a start and a size");
    size_t start = PyLong_AsSize_t(args[0]), size = PyErr_Occurred() ? 0 : PyLong_AsSize_t(args[1]);
    if (PyErr_Occurred()) return NULL;
    if (start > (size_t)self->size || size > self->size - start)
        return PyErr_Format(PyExc_ValueError, "no such part");
    return buffer_new_part(self, start, size);
}

static PyObject *copy_method(Buffer *self, PyObject *Py_UNUSED(ignored)) {
    return (PyObject *)buffer_new_copy(self->data, self->size, self->kind);
}

PyObject *borrow(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "expected an owner, an address and a size");
    char *address = PyLong_AsVoidPtr(args[1]);
    size_t size = PyLong_AsSize_t(args[2]);
    return PyErr_Occurred() ? NULL : buffer_new_slice(args[0], address, size);
}

static void buffer_dealloc(Buffer *self) {
    Pool *pool = self->pool;
    if (pool) {
        LIST_REMOVE(self, among_pools);
        if (self->indexed) tdelete(self, &by_address, compare_ranges);
        if (self->is_gapped) LIST_REMOVE(self, among_gapped);
        bool wanted = pool->memory && !pool->memory->closed,
             has_pages = !self->is_detached && !self->has_holes;
        if (self->mapping) block_unmap(self);
        if (self->owned && !pool->inherited)
            pool_give_back(&pool->pool, self->block, wanted, has_pages);
        pool_unpin(&pool->pool, self->block);
        Py_DECREF(pool);
    } else if (self->is_part) {
        part_dealloc(self, (Buffer *)self->owner);
    } else if (self->owner) {
        if (self->unmap) self->unmap(self);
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

static Py_ssize_t buffer_length(Buffer *self) {
    return self->size;
}

PyTypeObject Buffer_Type = {
    TYPE_HEAD(Buffer, 0),
    .tp_dealloc = (destructor)buffer_dealloc,
    .tp_as_sequence = &(PySequenceMethods){.sq_length = (lenfunc)buffer_length},
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)buffer_get_view, NULL},
    .tp_methods =
        (PyMethodDef[]){
            {"part", (PyCFunction)(void (*)(void))part_method, METH_FASTCALL, NULL},
            {"copy", (PyCFunction)copy_method, METH_NOARGS, NULL},
            {NULL},
        },
    .tp_members =
        (PyMemberDef[]){
            {"kind", T_UINT, offsetof(Buffer, kind), READONLY, NULL},
            {"size", T_PYSSIZET, offsetof(Buffer, size), READONLY, NULL},
            {"slices", T_OBJECT, offsetof(Buffer, slices), 0, NULL},
            {NULL},
        },
};
