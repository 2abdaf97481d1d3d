/* A port writes one execution's messages to all of its ends, or to none. */
#include "objects.h"

#define FEW 8

struct Port {
    PyObject_HEAD
    PyObject *ends;    /* one for each message; those of one end are adjacent */
    PyObject *replies; /* one end for each message expected in return */
    Py_ssize_t *sources, arity, limit;
    unsigned tag;
    int ordered;
    long long count, depth;
    char stopped;
    End *full; /* the ring that last lacked room, and how much was wanted */
    uint64_t wanted;
};

/* A message ready to write. parts[0] is kept free for the header. */
typedef struct {
    header header;
    struct iovec *parts, own_parts[2];
    size_t count;
    Py_buffer *views;
    Parcel *loan;
    PyObject *moved; /* the slices that go with it as cargo */
} outgoing;

/* Sockets release the GIL as they send. This lock keeps ordered ports from interleaving there. */
static pthread_mutex_t order_lock = PTHREAD_MUTEX_INITIALIZER;
static PyObject *packed_none;

static End *end_at(PyObject *ends, Py_ssize_t i) { return (End *)PyTuple_GET_ITEM(ends, i); }

static void describe_bytes(outgoing *out, void *data, size_t size, unsigned kind) {
    *out = (outgoing){.header = {.size = size, .kind = kind}, .parts = out->own_parts, .count = 1};
    out->own_parts[1] = (struct iovec){data, size};
}

static void describe_plain(outgoing *out, PyObject *packed) {
    describe_bytes(out, PyBytes_AS_STRING(packed), PyBytes_GET_SIZE(packed), KIND_PLAIN);
}

static bool describe_parts(outgoing *out, PyObject *parts, unsigned kind) {
    size_t count = PyList_GET_SIZE(parts);
    *out = (outgoing){.header.kind = kind};
    out->views = PyMem_Malloc((count + 1) * (sizeof(Py_buffer) + sizeof(struct iovec)));
    if (!out->views) return PyErr_NoMemory();
    out->parts = (struct iovec *)(out->views + count);
    while (out->count < count) {
        Py_buffer *view = &out->views[out->count];
        if (PyObject_GetBuffer(PyList_GET_ITEM(parts, out->count), view, PyBUF_SIMPLE)) return false;
        out->parts[++out->count] = (struct iovec){view->buf, view->len};
        out->header.size += view->len;
    }
    return true;
}

static bool describe(outgoing *out, End *end, PyObject *message) {
    unsigned char kind;
    PyObject *body, *moved = NULL;
    *out = (outgoing){0};
    if (PyBytes_CheckExact(message)) {
        describe_plain(out, message);
    } else if (!PyTuple_Check(message) || !PyArg_ParseTuple(message, "bO|O!", &kind, &body, &PyDict_Type, &moved)) {
        return PyErr_Format(PyExc_TypeError, "a message is bytes, or a kind and a body");
    } else if (PyList_CheckExact(body)) {
        if (!describe_parts(out, body, kind)) return false;
    } else {
        Parcel *loan = (Parcel *)body;
        if (!Py_IS_TYPE(body, &Parcel_Type) || loan->end != end || !loan->owned)
            return PyErr_Format(PyExc_TypeError, "a body is a list, or an unsent loan of its end");
        describe_bytes(out, &loan->block, sizeof(block), kind | KIND_BLOCK);
        out->loan = loan;
    }
    if ((out->moved = moved)) out->header.kind |= KIND_CARGO;
    if (out->header.size > INLINE_LIMIT && (end->shared || out->header.kind == KIND_PLAIN))
        return PyErr_Format(PyExc_ValueError, "the message is too large to go inline");
    return true;
}

static void release(outgoing *out) {
    if (!out->views) return;
    for (size_t i = 0; i < out->count; i++) PyBuffer_Release(&out->views[i]);
    PyMem_Free(out->views);
}

typedef enum { WRITTEN, NOT_YET, TOO_LARGE, LINK_CLOSED } outcome;

/* The oldest result that holds the next execution back, if it comes by this end. */
static Cell *overdue(Port *self, End *end) {
    Cell *oldest = end->first_cell;
    return oldest && self->count - (long long)oldest->number >= self->depth ? oldest : NULL;
}

static outcome check_room(Port *self, outgoing *messages, End **culprit) {
    uint64_t wanted = 0;
    self->full = NULL;
    if (self->stopped) return NOT_YET;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->replies); i++)
        if (overdue(self, end_at(self->replies, i))) return NOT_YET;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->ends); i++) {
        End *end = *culprit = end_at(self->ends, i);
        if (!end_is_usable(end) || (end->shared && ring_is_closed(&end->ring))) return LINK_CLOSED;
        if (!end->shared) continue;
        if (i && end != end_at(self->ends, i - 1)) wanted = 0;
        wanted += ring_record_size(messages[i].header.size);
        if (wanted > end->ring.capacity) return TOO_LARGE;
        if (ring_has_room(&end->ring, wanted)) continue;
        self->full = end;
        self->wanted = wanted;
        return NOT_YET;
    }
    return WRITTEN;
}

static bool write_one(End *end, outgoing *out) {
    if (end->closed) return false; /* by another thread, while an earlier socket was sending */
    end->sent++;
    if (end->shared) {
        ring_write(&end->ring, &out->header, out->parts + 1, out->count);
        if (out->loan) out->loan->owned = false;
        if (out->moved) cargo_give_up(out->moved);
        return true;
    }
    int error;
    out->parts[0] = (struct iovec){&out->header, sizeof(header)};
    end->busy++;
    Py_BEGIN_ALLOW_THREADS
    error = stream_send(&end->stream, out->parts, out->count + 1);
    Py_END_ALLOW_THREADS
    bool peer_left = error == EPIPE || error == ECONNRESET;
    if (error && !(peer_left && end->duplex)) end_fail(end, strerror(error));
    end_leave(end);
    return !error;
}

/* Raises nothing: that could run a finaliser which wants the order lock. */
static outcome write_all(Port *self, outgoing *messages, PyObject *cells, End **culprit) {
    outcome checked = check_room(self, messages, culprit);
    if (checked != WRITTEN) return checked;
    uint64_t number = self->count++;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(cells); i++)
        cell_enqueue((Cell *)PyTuple_GET_ITEM(cells, i), end_at(self->replies, i), number);
    Py_ssize_t heir = -1; /* goes last, as other messages may be read from the blocks that it gets */
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->ends); i++) {
        End *end = *culprit = end_at(self->ends, i);
        if (number && self->sources[i] < 0 && end->quiet_tag && end->quiet_tag == self->tag) continue;
        messages[i].header.number = number;
        messages[i].header.tag = self->tag;
        if (messages[i].moved && heir < 0) heir = i;
        else if (!write_one(end, &messages[i])) return LINK_CLOSED;
    }
    return heir < 0 || write_one(*culprit = end_at(self->ends, heir), &messages[heir]) ? WRITTEN : LINK_CLOSED;
}

static PyObject *commit(Port *self, outgoing *messages) {
    /* Allocating may run finalisers, so it comes before the checks. */
    PyObject *cells = PyTuple_New(PyTuple_GET_SIZE(self->replies));
    for (Py_ssize_t i = 0; cells && i < PyTuple_GET_SIZE(cells); i++) {
        Cell *cell = cell_new();
        if (cell) PyTuple_SET_ITEM(cells, i, (PyObject *)cell);
        else Py_CLEAR(cells);
    }
    if (!cells) return NULL;
    if (self->ordered && pthread_mutex_trylock(&order_lock)) {
        Py_BEGIN_ALLOW_THREADS
        pthread_mutex_lock(&order_lock);
        Py_END_ALLOW_THREADS
    }
    End *culprit = NULL;
    outcome result = write_all(self, messages, cells, &culprit);
    if (self->ordered) pthread_mutex_unlock(&order_lock);
    if (result == WRITTEN) return cells;
    Py_DECREF(cells);
    if (result == NOT_YET) Py_RETURN_NONE;
    if (result == LINK_CLOSED) return end_raise_closed(culprit);
    return PyErr_Format(PyExc_ValueError, "the messages exceed their ring");
}

static void *scratch(void *few, size_t count, size_t size) {
    void *memory = count <= FEW ? few : PyMem_Malloc(count * size);
    return memory ? memory : PyErr_NoMemory();
}

/* Takes in overdue results that have come already. Fails only on a signal. */
static bool make_room(Port *self) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->replies); i++) {
        End *end = end_at(self->replies, i);
        Cell *cell = overdue(self, end);
        if (cell && end_collect(end, cell->index, 0) < 0) return false;
    }
    return true;
}

static PyObject *send_packed(Port *self, PyObject **packed) {
    if (!make_room(self)) return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(self->ends);
    outgoing few[FEW], *messages = scratch(few, count, sizeof *few);
    if (!messages) return NULL;
    for (Py_ssize_t i = 0; i < count; i++)
        describe_plain(&messages[i], self->sources[i] < 0 ? packed_none : packed[self->sources[i]]);
    PyObject *result = commit(self, messages);
    if (messages != few) PyMem_Free(messages);
    return result;
}

PyObject *port_send(Port *self, PyObject *const *values, Py_ssize_t count) {
    if (count != self->arity) return PyErr_Format(PyExc_TypeError, "expected %zd values", self->arity);
    PyObject *few[FEW], **packed = scratch(few, count, sizeof *few), *result = NULL;
    if (!packed) return NULL;
    Py_ssize_t done = 0;
    while (done < count && (result = plain_pack(values[done], self->limit)) && result != Py_None)
        packed[done++] = result;
    if (done == count) result = send_packed(self, packed);
    while (done) Py_DECREF(packed[--done]);
    if (packed != few) PyMem_Free(packed);
    return result;
}

static PyObject *port_write(Port *self, PyObject *staged) {
    Py_ssize_t count = PyTuple_GET_SIZE(self->ends), done = 0;
    if (!PyList_CheckExact(staged) || PyList_GET_SIZE(staged) != count)
        return PyErr_Format(PyExc_TypeError, "expected a list of %zd messages", count);
    outgoing few[FEW], *messages = scratch(few, count, sizeof *few);
    if (!messages) return NULL;
    bool valid = true;
    for (; valid && done < count; done++)
        valid = describe(&messages[done], end_at(self->ends, done), PyList_GET_ITEM(staged, done));
    PyObject *result = valid ? commit(self, messages) : NULL;
    while (done) release(&messages[--done]);
    if (messages != few) PyMem_Free(messages);
    return result;
}

static PyObject *port_wait_room(Port *self, PyObject *timeout) {
    int64_t deadline;
    if (!parse_deadline(timeout, &deadline)) return NULL;
    End *end = self->full;
    uint64_t wanted = self->wanted;
    if (!end || end->closed) Py_RETURN_NONE;
    end->busy++;
    Py_BEGIN_ALLOW_THREADS
    ring_wait_room(&end->ring, wanted, next_slice(deadline));
    Py_END_ALLOW_THREADS
    end_leave(end);
    Py_RETURN_NONE;
}

static PyObject *tuple_of_ends(PyObject *sequence) {
    PyObject *ends = sequence ? PySequence_Tuple(sequence) : PyTuple_New(0);
    for (Py_ssize_t i = 0; ends && i < PyTuple_GET_SIZE(ends); i++)
        if (!Py_IS_TYPE(PyTuple_GET_ITEM(ends, i), &End_Type)) {
            Py_DECREF(ends);
            return PyErr_Format(PyExc_TypeError, "expected a sequence of ends");
        }
    return ends;
}

static bool set_sources(Port *self, PyObject *sources) {
    Py_ssize_t count = PyTuple_GET_SIZE(self->ends);
    if (!(self->sources = PyMem_Calloc(count + 1, sizeof *self->sources))) return PyErr_NoMemory();
    if (sources && PyList_GET_SIZE(sources) != count) return PyErr_Format(PyExc_ValueError, "one source for each end");
    for (Py_ssize_t i = 0; i < count; i++) {
        if (sources) self->sources[i] = PyLong_AsSsize_t(PyList_GET_ITEM(sources, i));
        if (PyErr_Occurred()) return false;
        if (self->sources[i] >= self->arity) return PyErr_Format(PyExc_ValueError, "no such source");
    }
    return true;
}

static PyObject *port_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"ends", "limit", "sources", "arity", "replies", "depth", "tag", "ordered", NULL};
    if (!packed_none && !(packed_none = plain_pack(Py_None, INLINE_LIMIT))) return NULL;
    Port *self = (Port *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    PyObject *ends, *sources = NULL, *replies = NULL;
    self->arity = 1;
    self->depth = INT64_MAX;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "On|$O!nOLIp", names, &ends, &self->limit, &PyList_Type,
                                     &sources, &self->arity, &replies, &self->depth, &self->tag,
                                     &self->ordered) ||
        !(self->ends = tuple_of_ends(ends)) || !(self->replies = tuple_of_ends(replies)) ||
        !set_sources(self, sources))
        Py_CLEAR(self);
    else if (self->limit > INLINE_LIMIT)
        self->limit = INLINE_LIMIT;
    return (PyObject *)self;
}

static void port_dealloc(Port *self) {
    Py_XDECREF(self->ends);
    Py_XDECREF(self->replies);
    PyMem_Free(self->sources);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject Port_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cgraph.channels._native.Port",
    .tp_basicsize = sizeof(Port),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = port_new,
    .tp_dealloc = (destructor)port_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"send", (PyCFunction)(void (*)(void))port_send, METH_FASTCALL, NULL},
        {"write", (PyCFunction)port_write, METH_O, NULL},
        {"wait_room", (PyCFunction)port_wait_room, METH_O, NULL},
        {NULL},
    },
    .tp_members = (PyMemberDef[]){
        {"ends", T_OBJECT, offsetof(Port, ends), READONLY, NULL},
        {"replies", T_OBJECT, offsetof(Port, replies), READONLY, NULL},
        {"limit", T_PYSSIZET, offsetof(Port, limit), READONLY, NULL},
        {"count", T_LONGLONG, offsetof(Port, count), READONLY, NULL},
        {"stopped", T_BOOL, offsetof(Port, stopped), 0, NULL},
        {NULL},
    },
};
