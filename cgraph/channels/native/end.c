/* Opening and closing an end, and its methods. */
#include "objects.h"

#include <fcntl.h>
#include <sys/ioctl.h>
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
    int fd = self->pool.fd = memfd_create("cgraph", MFD_CLOEXEC);
    return fd >= 0 && !fchmod(fd, 0600) && !fallocate(fd, 0, 0, sizeof(ring_memory)) && map_file(self, 0);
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
    pool_keep_only(&self->pool, held, count);
    free(held);
}

/* A ring's writer, or a stream's reader. */
static bool takes_blocks(End *self) { return !self->is_guest && self->shared != self->reads; }

static PyObject *end_close(End *self, PyObject *ignored);

static void free_resources(End *self) {
    Py_CLEAR(self->held);
    if (self->ring.memory && self->reads && self->shared) end_discard_unread(self);
    if (self->ring.memory && takes_blocks(self)) pool_trim(&self->pool, FOREVER);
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

static PyObject *end_close(End *self, PyObject *Py_UNUSED(ignored)) {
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

static void end_dealloc(End *self) {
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

static PyObject *read_by(End *self, int64_t deadline) {
    PyObject *value;
    int status = end_read(self, deadline, &value);
    if (status) return status > 0 ? value : NULL;
    if (!end_is_usable(self)) return end_raise_closed(self);
    PyErr_SetNone(PyExc_TimeoutError);
    return NULL;
}

static PyObject *end_read_any(End *self, PyObject *timeout) {
    int64_t deadline;
    return parse_deadline(timeout, &deadline) ? read_by(self, deadline) : NULL;
}

PyObject *end_expect(End *self, uint64_t number) {
    PyObject *value = read_by(self, FOREVER);
    if (!value || self->number == number) return value;
    Py_DECREF(value);
    end_fail(self, "it carried a message of the wrong execution");
    return end_raise_closed(self);
}

static PyObject *end_expect_method(End *self, PyObject *argument) {
    unsigned long long number = PyLong_AsUnsignedLongLong(argument);
    return PyErr_Occurred() ? NULL : end_expect(self, number);
}

static PyObject *end_collect_method(End *self, PyObject *args) {
    long long count;
    PyObject *timeout;
    int64_t deadline;
    if (!PyArg_ParseTuple(args, "LO", &count, &timeout) || !parse_deadline(timeout, &deadline)) return NULL;
    int status = end_collect(self, count, deadline);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *end_poke(End *self, PyObject *Py_UNUSED(ignored)) {
    if (self->shared && end_is_usable(self)) ring_poke(&self->ring);
    Py_RETURN_NONE;
}

static PyObject *end_loan(End *self, PyObject *argument) {
    block b = {.length = PyLong_AsUnsignedLongLong(argument)};
    if (PyErr_Occurred()) return NULL;
    if (!self->shared || b.length < sizeof b) return PyErr_Format(PyExc_ValueError, "no such loan");
    if (!end_is_usable(self)) return end_raise_closed(self);
    uint64_t committed;
    if (!pool_take(&self->pool, &b, &committed)) return PyErr_SetFromErrno(PyExc_OSError);
    Parcel *parcel = parcel_new_block(self, b, KIND_PLAIN);
    if (!parcel || committed >= b.length) return (PyObject *)parcel;
    int error;
    self->busy++;
    Py_BEGIN_ALLOW_THREADS
    error = pool_commit(&self->pool, b, parcel->data, committed, b.length) ? 0 : errno;
    Py_END_ALLOW_THREADS
    end_leave(self);
    if (!error) return (PyObject *)parcel;
    parcel->owned = false; /* giving it back would touch a page that may not exist */
    pool_untake(&self->pool, b);
    Py_DECREF(parcel);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *end_trim(End *self, PyObject *argument) {
    double age = PyFloat_AsDouble(argument);
    if (PyErr_Occurred()) return NULL;
    if (!self->closed && self->ring.memory && takes_blocks(self))
        pool_trim(&self->pool, age > 0 ? now_ns() - (int64_t)(age * SECOND) : FOREVER);
    Py_RETURN_NONE;
}

static int unread_bytes(End *self) {
    int unread = 0;
    ioctl(self->stream.fd, FIONREAD, &unread);
    return unread;
}

static PyObject *end_check_silence(End *self, PyObject *Py_UNUSED(ignored)) {
    if (!self->patience || !end_is_usable(self)) Py_RETURN_FALSE;
    int64_t now = now_ns(), waited = now - self->checked_at;
    /* With bytes unread, it may be this side that holds the peer up. A long gap between checks
       means that this process was paused, and its peer may have been paused with it. */
    bool heard = unread_bytes(self) || self->heard != self->stream.received;
    self->silence = heard ? 0 : self->silence + (waited < SECOND / 2 ? waited : SECOND / 2);
    self->heard = self->stream.received;
    self->checked_at = now;
    if (self->silence < self->patience) Py_RETURN_FALSE;
    char reason[64];
    snprintf(reason, sizeof reason, "it was silent for %g s", (double)self->patience / SECOND);
    end_fail(self, reason);
    Py_RETURN_TRUE;
}

static PyObject *end_traffic(End *self, PyObject *Py_UNUSED(ignored)) {
    if (self->closed) return Py_BuildValue("ii", 0, 0);
    if (self->shared) {
        unsigned long long read = self->ring.memory->read;
        return Py_BuildValue("KK", read, self->ring.memory->written - read);
    }
    return Py_BuildValue("Ki", (unsigned long long)self->stream.received, unread_bytes(self));
}

static PyObject *end_has_backlog(End *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(!self->shared && !self->closed && stream_has_backlog(&self->stream));
}

static PyObject *end_fileno(End *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromLong(self->shared ? self->pool.fd : self->stream.fd);
}

PyTypeObject End_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cgraph.channels._native.End",
    .tp_basicsize = sizeof(End),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)end_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"read", (PyCFunction)end_read_any, METH_O, NULL},
        {"expect", (PyCFunction)end_expect_method, METH_O, NULL},
        {"collect", (PyCFunction)end_collect_method, METH_VARARGS, NULL},
        {"poke", (PyCFunction)end_poke, METH_NOARGS, NULL},
        {"loan", (PyCFunction)end_loan, METH_O, NULL},
        {"consign", (PyCFunction)end_consign, METH_O, NULL},
        {"trim", (PyCFunction)end_trim, METH_O, NULL},
        {"check_silence", (PyCFunction)end_check_silence, METH_NOARGS, NULL},
        {"traffic", (PyCFunction)end_traffic, METH_NOARGS, NULL},
        {"has_backlog", (PyCFunction)end_has_backlog, METH_NOARGS, NULL},
        {"fileno", (PyCFunction)end_fileno, METH_NOARGS, NULL},
        {"close", (PyCFunction)end_close, METH_NOARGS, NULL},
        {NULL},
    },
    .tp_members = (PyMemberDef[]){
        {"shared", T_BOOL, offsetof(End, shared), READONLY, NULL},
        {"closed", T_BOOL, offsetof(End, closed), READONLY, NULL},
        {"error", T_OBJECT, offsetof(End, error), READONLY, NULL},
        {"tag", T_UINT, offsetof(End, tag), READONLY, NULL},
        {"quiet_tag", T_UINT, offsetof(End, quiet_tag), 0, NULL},
        {"number", T_ULONGLONG, offsetof(End, number), READONLY, NULL},
        {"count", T_LONGLONG, offsetof(End, count), READONLY, NULL},
        {"sent", T_LONGLONG, offsetof(End, sent), READONLY, NULL},
        {"expected", T_LONGLONG, offsetof(End, expected), READONLY, NULL},
        {"noted", T_OBJECT, offsetof(End, noted), READONLY, NULL},
        {NULL},
    },
};
