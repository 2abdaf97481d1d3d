/* Opens a pool's file, lends its blocks as buffers, and leaves only what is still held as it
 * closes. */
#include "buffer.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

PyObject *Closed;

static LIST_HEAD(, Pool) all_pools;

PyObject *raise_closed(PyObject *reason, void *what) {
    PyObject *arguments =
        reason ? Py_BuildValue("OO", reason, what) : Py_BuildValue("sO", "it was closed", what);
    if (arguments) PyErr_SetObject(Closed, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

static ring_memory *map_ring(int fd, uint64_t capacity, struct stat *status) {
    uint64_t size = sizeof(ring_memory) + capacity;
    if (fstat(fd, status)) return MAP_FAILED;
    errno = EINVAL;
    if (capacity % RING_ALIGN || size < capacity || size > (uint64_t)status->st_size)
        return MAP_FAILED;
    return mmap(NULL, size, PROT_READ | PROT_WRITE,
                MAP_SHARED | (ring_is_sparse(capacity) ? 0 : MAP_POPULATE), fd, 0);
}

Pool *pool_object_open(int fd, uint64_t capacity, int role) {
    struct stat status;
    ring_memory *memory = map_ring(fd, capacity, &status);
    Pool *self = memory == MAP_FAILED ? NULL : (Pool *)PyType_GenericAlloc(&Pool_Type, 0);
    if (!self) {
        int error = errno;
        if (memory != MAP_FAILED) munmap(memory, sizeof *memory + capacity);
        close(fd);
        return errno = error, NULL;
    }
    pool_init(&self->pool, fd, &memory->returned, sizeof *memory + capacity);
    self->memory = memory;
    self->capacity = capacity;
    self->inode = status.st_ino;
    self->role = role;
    LIST_INSERT_HEAD(&all_pools, self, among_all);
    return self;
}

Pool *pool_object_create(int role) {
    int fd = pool_create_file(sizeof(ring_memory), sizeof(ring_memory));
    return fd < 0 ? NULL : pool_object_open(fd, 0, role);
}

/* Values that are still held keep the whole file alive, so empty the rest of it. */
static void keep_held_blocks(Pool *self) {
    size_t count = 0;
    Buffer *buffer;
    LIST_FOREACH(buffer, &self->buffers, among_pools) count++;
    block *held = count ? malloc(count * sizeof *held) : NULL, *next = held;
    if (!held) return;
    LIST_FOREACH(buffer, &self->buffers, among_pools) *next++ = buffer->block;
    pool_keep_only(&self->pool, held, count, self->memory->writer_left);
    free(held);
}

static bool has_blocks_in_use(Pool *self) {
    Buffer *buffer;
    LIST_FOREACH(buffer, &self->buffers, among_pools)
    if (buffer->owned) return true;
    return self->has_lent;
}

static void leave(Pool *self) {
    if (--self->busy || !self->closed) return;
    if (self->role & POOL_TAKES) pool_trim(&self->pool, FOREVER);
    if (self->role == POOL_TAKES) self->memory->writer_left = !has_blocks_in_use(self);
    if (self->role & POOL_RECEIVES && !self->has_lent) keep_held_blocks(self);
    buffers_free_gaps();
    pool_close(&self->pool);
    munmap(self->memory, sizeof(ring_memory) + self->capacity);
    self->memory = NULL;
}

void pool_object_close(Pool *self) {
    if (self->closed) return;
    self->closed = true;
    if (self->role)
        self->memory->closed = 1; /* so that blocks which come back give up their pages */
    self->busy++;
    leave(self);
}

void pools_prepare_fork(void) {
    Pool *self;
    LIST_FOREACH(self, &all_pools, among_all) {
        bool holds_only_unsent = self->role == POOL_TAKES && self->capacity; /* a ring's writer */
        if (!self->inherited && !holds_only_unsent) blocks_detach(self);
    }
}

void pools_disown(void) {
    Pool *self;
    LIST_FOREACH(self, &all_pools, among_all) {
        self->closed = self->inherited = true;
        if (self->pool.fd >= 0) close(self->pool.fd);
        self->pool.fd = -1;
    }
}

PyObject *pool_object_loan(Pool *self, PyObject *size) {
    block b = {.length = PyLong_AsUnsignedLongLong(size)};
    if (PyErr_Occurred()) return NULL;
    if (b.length < sizeof b) return PyErr_Format(PyExc_ValueError, "no such loan");
    if (self->closed) return raise_closed(NULL, self);
    uint64_t committed;
    if (!pool_take(&self->pool, &b, &committed)) return PyErr_SetFromErrno(PyExc_OSError);
    Buffer *buffer = buffer_new_block(self, b, KIND_PLAIN);
    if (!buffer || committed >= b.length) return (PyObject *)buffer;
    int error;
    self->busy++;
    buffer->is_in_transit = true;
    Py_BEGIN_ALLOW_THREADS
    error = pool_commit(&self->pool, b, buffer->data, committed, b.length) ? 0 : errno;
    Py_END_ALLOW_THREADS
    buffer->is_in_transit = false;
    leave(self);
    if (!error) return (PyObject *)buffer;
    buffer->owned = false; /* giving it back would touch a page that may not exist */
    pool_untake(&self->pool, b);
    Py_DECREF(buffer);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

PyObject *pool_object_trim(Pool *self, PyObject *argument) {
    double age = PyFloat_AsDouble(argument);
    if (PyErr_Occurred()) return NULL;
    buffers_free_gaps();
    if (!self->closed && self->role & POOL_TAKES)
        pool_trim(&self->pool, age > 0 ? now_ns() - (int64_t)(age * SECOND) : FOREVER);
    Py_RETURN_NONE;
}

static PyObject *close_method(Pool *self, PyObject *Py_UNUSED(ignored)) {
    pool_object_close(self);
    Py_RETURN_NONE;
}

static PyObject *pool_new(PyTypeObject *Py_UNUSED(type), PyObject *Py_UNUSED(args),
                          PyObject *Py_UNUSED(keywords)) {
    Pool *self = pool_object_create(POOL_TAKES);
    return self ? (PyObject *)self : PyErr_SetFromErrno(PyExc_OSError);
}

static void pool_dealloc(Pool *self) {
    pool_object_close(self);
    LIST_REMOVE(self, among_all);
    PyObject_Free(self);
}

PyTypeObject Pool_Type = {
    TYPE_HEAD(Pool, 0),
    .tp_new = pool_new,
    .tp_dealloc = (destructor)pool_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"loan", (PyCFunction)pool_object_loan, METH_O, NULL},
            {"trim", (PyCFunction)pool_object_trim, METH_O, NULL},
            {"close", (PyCFunction)close_method, METH_NOARGS, NULL},
            {NULL},
        },
};
