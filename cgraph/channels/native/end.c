/* Opening, failing and closing an end. */
#include "objects.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* A signal may reach another thread, or come just before a sleep, so sleeps are cut in slices. */
#define SLICE_NS (100 * MILLISECOND)

static End *open_ends;

/* None waits for ever. Zero gives the deadline 0, which saves a poll the clock. */
bool parse_deadline(PyObject *timeout, int64_t *deadline) {
    *deadline = FOREVER;
    if (timeout == Py_None) return true;
    double seconds = PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred()) return false;
    if (seconds < 1e9) *deadline = seconds > 0 ? now_ns() + (int64_t)(seconds * SECOND) : 0;
    return true;
}

int64_t next_slice(int64_t deadline) {
    int64_t slice = now_ns() + SLICE_NS;
    return slice < deadline ? slice : deadline;
}

static End *end_new(void) {
    End *self = (End *)PyType_GenericAlloc(&End_Type, 0);
    if (!self) return NULL;
    self->pool.fd = self->stream.fd = self->courier = -1;
    if ((self->next = open_ends)) self->next->link = &self->next;
    *(self->link = &open_ends) = self;
    int collecting = PyGC_Disable(); /* a guest opens in the middle of a read */
    if (!(self->noted = PyList_New(0)) || !(self->guests = PyList_New(0))) Py_CLEAR(self);
    if (collecting) PyGC_Enable();
    return self;
}

static PyObject *fail_to_open(End *self, int error) {
    Py_DECREF(self);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Every pool's file starts with a ring, if only an empty one. Fails with errno. */
static bool map_file(End *self, uint64_t capacity) {
    struct stat status;
    if (fstat(self->pool.fd, &status)) return false;
    uint64_t size = sizeof(ring_memory) + capacity;
    errno = EINVAL;
    if (capacity % RING_ALIGN || size < capacity || size > (uint64_t)status.st_size) return false;
    ring_memory *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, self->pool.fd, 0);
    if (memory == MAP_FAILED) return false;
    self->ring.memory = memory;
    self->ring.capacity = capacity;
    self->inode = status.st_ino;
    pool_init(&self->pool, self->pool.fd, &memory->returned, size);
    return true;
}

PyObject *create_ring_file(PyObject *Py_UNUSED(module), PyObject *argument) {
    unsigned long long capacity = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    int fd = pool_create_file(sizeof(ring_memory) + capacity);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

PyObject *open_ring(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd, reads, courier = -1;
    unsigned long long capacity;
    End *self = PyArg_ParseTuple(args, "iKp|i", &fd, &capacity, &reads, &courier) ? end_new() : NULL;
    if (!self) return NULL;
    self->shared = true;
    self->reads = reads;
    self->pool.fd = fd;
    self->courier = courier;
    errno = EINVAL;
    return capacity && map_file(self, capacity) ? (PyObject *)self : fail_to_open(self, errno);
}

PyObject *open_guest(int fd) {
    End *self = end_new();
    if (!self) return close(fd), NULL;
    self->is_guest = true;
    self->pool.fd = fd;
    if (!map_file(self, 0)) Py_CLEAR(self);
    return (PyObject *)self;
}

/* A stream gets its pool with its first large message. Fails with errno. */
bool end_open_pool(End *self) {
    return (self->pool.fd = pool_create_file(sizeof(ring_memory))) >= 0 && map_file(self, 0);
}

PyObject *open_stream(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd;
    unsigned long long size_limit;
    double heartbeat, patience;
    End *self = PyArg_ParseTuple(args, "iKdd", &fd, &size_limit, &heartbeat, &patience) ? end_new() : NULL;
    if (!self) return NULL;
    self->reads = true;
    self->size_limit = size_limit;
    self->patience = (int64_t)(patience * SECOND);
    self->checked_at = now_ns();
    int error = stream_open(&self->stream, fd, (int64_t)(heartbeat * SECOND));
    return error ? fail_to_open(self, error) : (PyObject *)self;
}

/* Values that are still held keep the whole file alive, so empty the rest of it. */
static void keep_held_blocks(End *self) {
    size_t count = 0;
    for (Parcel *p = self->parcels; p; p = p->next) count++;
    block *held = count ? malloc(count * sizeof *held) : NULL, *next = held;
    if (!held) return;
    for (Parcel *p = self->parcels; p; p = p->next) *next++ = p->block;
    pool_keep_only(&self->pool, held, count, self->ring.memory->writer_left);
    free(held);
}

static bool has_blocks_in_use(End *self) {
    for (Parcel *p = self->parcels; p; p = p->next)
        if (p->owned) return true;
    return self->has_lent;
}

/* A ring's writer, or a stream's reader. */
bool end_takes_blocks(End *self) { return !self->is_guest && self->shared != self->reads; }

static void free_resources(End *self) {
    Py_CLEAR(self->held);
    if (self->ring.memory && self->reads && self->shared) end_discard_unread(self);
    if (self->ring.memory && end_takes_blocks(self)) pool_trim(&self->pool, FOREVER);
    if (self->ring.memory && self->shared && !self->reads) self->ring.memory->writer_left = !has_blocks_in_use(self);
    if (self->ring.memory && self->reads && !self->has_lent) keep_held_blocks(self);
    for (Py_ssize_t i = 0; self->guests && i < PyList_GET_SIZE(self->guests); i++)
        Py_DECREF(end_close((End *)PyList_GET_ITEM(self->guests, i), NULL));
    if (self->courier >= 0) close(self->courier);
    self->courier = -1;
    pool_close(&self->pool);
    if (self->ring.memory) munmap(self->ring.memory, sizeof(ring_memory) + self->ring.capacity);
    self->ring.memory = NULL;
    if (self->stream.fd >= 0) stream_free(&self->stream);
    if (self->link && (*self->link = self->next)) self->next->link = self->link;
    self->link = NULL;
    Py_CLEAR(self->arriving);
}

void end_leave(End *self) {
    if (!--self->busy && self->closed) free_resources(self);
}

PyObject *end_close(End *self, PyObject *Py_UNUSED(ignored)) {
    if (self->closed) Py_RETURN_NONE;
    self->closed = true;
    self->busy++;
    if (self->ring.memory && !self->is_guest) ring_close(&self->ring);
    if (self->stream.fd >= 0) stream_shut(&self->stream);
    while (self->first_cell) Py_DECREF(cell_dequeue(self));
    end_leave(self);
    Py_RETURN_NONE;
}

/* Runs in the child of a fork. Its copies of the sockets would hide the parent's death. */
void ends_disown(void) {
    for (End *end = open_ends; end; end = end->next) {
        end->closed = end->inherited = true;
        if (end->stream.fd >= 0) close(end->stream.fd);
        if (end->pool.fd >= 0) close(end->pool.fd);
        if (end->courier >= 0) close(end->courier);
        end->stream.fd = end->pool.fd = end->courier = -1;
        end->link = NULL;
    }
    open_ends = NULL;
}

void end_dealloc(End *self) {
    Py_SET_REFCNT(self, 1); /* discarding an unread block refers to the end for a moment */
    Py_DECREF(end_close(self, NULL));
    Py_XDECREF(self->error);
    Py_XDECREF(self->noted);
    Py_XDECREF(self->guests);
    free(self->introduced);
    PyObject_Free(self);
}

bool end_is_usable(End *self) { return !self->closed && !self->error; }

void end_fail(End *self, const char *reason) {
    if (end_is_usable(self) && !(self->error = PyUnicode_FromString(reason))) {
        PyErr_Clear();
        self->error = Py_NewRef(Py_True);
    }
}

PyObject *end_raise_closed(End *self) {
    PyObject *arguments = self->error ? Py_BuildValue("OO", self->error, self)
                                      : Py_BuildValue("sO", "it was closed", self);
    if (arguments) PyErr_SetObject(Closed, arguments);
    Py_XDECREF(arguments);
    return NULL;
}
