/* The transport within a node: a ring for small messages, and its file's pool for the rest. */
#include "end.h"
#include "handover.h"

typedef struct {
    End end;
    ring ring;
    handover handover;
} RingEnd;

static ring *ring_of(End *end) {
    return &((RingEnd *)end)->ring;
}

static bool take(End *end, incoming *message) {
    header *h = &message->header;
    bool was_closed = ring_is_closed(ring_of(end)); /* first, or a last message could be missed */
    int status = ring_peek(ring_of(end), h);
    if (!status) return was_closed && end_fail(end, "the other side closed it");
    if (status < 0 || (h->kind & ~(KIND_BLOCK | KIND_HANDOVER)) >= KIND_LIMIT)
        return end_fail(end, "it carried a malformed header");
    ring_read(ring_of(end), h, message->scratch);
    if (h->kind & KIND_BLOCK) {
        block b = {0};
        if (h->size == sizeof b) memcpy(&b, message->scratch, sizeof b);
        if (!pool_holds(&end->pool->pool, b))
            return end_fail(end, "it named a block outside its pool");
        if (!(message->buffer = buffer_new_block(end->pool, b, h->kind ^ KIND_BLOCK))) {
            pool_give_back(&end->pool->pool, b, true,
                           true); /* any that it hands over end with their graph */
            return end_accept_dropped(end, message);
        }
    } else if (!end_accept_bytes(end, message, message->scratch)) {
        return false;
    }
    int error =
        h->kind & KIND_HANDOVER ? handover_claim(&((RingEnd *)end)->handover, message->buffer) : 0;
    if (!error) return true;
    Py_DECREF(message->buffer);
    return error == ENOMEM ? end_accept_dropped(end, message) : end_fail(end, strerror(error));
}

static bool wait_data(End *end, int64_t deadline, bool sliced) {
    if (!deadline) return false;
    bool came;
    uint64_t position = ring_position(ring_of(end));
    ring_of(end)->is_reader_woken = false;
    Py_BEGIN_ALLOW_THREADS
    came = ring_wait_data(ring_of(end), position, sliced ? next_slice(deadline) : deadline);
    Py_END_ALLOW_THREADS
    return came;
}

static void wake_reader(End *end) {
    ring_wake_reader(ring_of(end));
}

static bool has_data(End *end) {
    return ring_has_data(ring_of(end));
}

static int want_socket_wake(End *end, bool wanted) {
    ring_of(end)->memory->wants_socket_wake = wanted;
    return wanted && !((RingEnd *)end)->handover.is_silent ? end->socket : -1;
}

static void absorb(End *end) {
    handover_listen(&((RingEnd *)end)->handover);
}

static void wake_socket_if_wanted(End *end) {
    if (ring_needs_socket_wake(ring_of(end))) handover_wake_socket(&((RingEnd *)end)->handover);
}

static room has_room(End *end, const outgoing *messages, size_t count, uint64_t *wanted) {
    for (*wanted = 0; count--;)
        *wanted += ring_record_size(messages++->header.size);
    if (ring_is_closed(ring_of(end))) return READER_GONE;
    if (*wanted > ring_of(end)->capacity) return NEVER_ROOM;
    return ring_has_room(ring_of(end), *wanted) ? ROOM : NO_ROOM_YET;
}

static void wait_room(End *end, uint64_t wanted, int64_t deadline) {
    Py_BEGIN_ALLOW_THREADS
    ring_wait_room(ring_of(end), wanted, deadline);
    Py_END_ALLOW_THREADS
}

static bool write_message(End *end, outgoing *message) {
    ring_write(ring_of(end), &message->header, message->parts + 1, message->count);
    wake_socket_if_wanted(end);
    if (message->loan) message->loan->owned = false;
    if (message->moved) handover_give_up(message->moved);
    return true;
}

static void traffic(End *end, uint64_t *taken, uint64_t *waiting) {
    *taken = ring_of(end)->memory->read;
    *waiting = ring_of(end)->memory->written - *taken;
}

static void shut(End *end) {
    ring_close(ring_of(end));
    if (end->pool->role == POOL_TAKES) wake_socket_if_wanted(end);
}

static void release(End *end) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback); /* an end may be freed while an exception passes */
    incoming unread;                        /* whose blocks must go back */
    while (end->pool->role == POOL_RECEIVES && !end->error && take(end, &unread))
        Py_XDECREF(unread.buffer);
    PyErr_Restore(type, error, traceback);
    handover_close(&((RingEnd *)end)->handover);
}

static const transport ring_transport = {
    .shares_memory = true,
    .take = take,
    .wait = wait_data,
    .wake_reader = wake_reader,
    .has_data = has_data,
    .want_socket_wake = want_socket_wake,
    .absorb = absorb,
    .has_room = has_room,
    .wait_room = wait_room,
    .write = write_message,
    .traffic = traffic,
    .shut = shut,
    .release = release,
};

static PyObject *ring_end_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, reads, socket;
    unsigned long long capacity;
    if (!PyArg_ParseTuple(args, "iKpi", &fd, &capacity, &reads, &socket)) return NULL;
    Pool *pool = pool_object_open(fd, capacity, reads ? POOL_RECEIVES : POOL_TAKES);
    if (!pool || !capacity) {
        if (pool) errno = EINVAL;
        PyErr_SetFromErrno(PyExc_OSError);
        Py_XDECREF(pool);
        return close(socket), NULL;
    }
    RingEnd *self = (RingEnd *)end_new(type, &ring_transport, socket);
    if (!self) return Py_DECREF(pool), NULL;
    self->end.pool = pool;
    self->ring.memory = pool->memory;
    self->ring.capacity = capacity;
    self->handover.socket = socket;
    return (PyObject *)self;
}

static PyObject *create_file(PyObject *Py_UNUSED(type), PyObject *argument) {
    unsigned long long capacity = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    uint64_t size = sizeof(ring_memory) + capacity;
    int fd = pool_create_file(size, ring_is_sparse(capacity) ? sizeof(ring_memory) : size);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

static PyObject *offer_blocks(RingEnd *self, PyObject *args) {
    PyObject *parts;
    End *withheld = NULL;
    if (!PyArg_ParseTuple(args, "O!|O!", &PyList_Type, &parts, &End_Type, &withheld)) return NULL;
    if (!end_is_usable(&self->end) || self->end.pool->role != POOL_TAKES) Py_RETURN_NONE;
    return handover_offer(&self->handover, parts, withheld ? withheld->pool : NULL);
}

PyTypeObject RingEnd_Type = {
    TYPE_HEAD(RingEnd, 0),
    .tp_base = &End_Type,
    .tp_new = ring_end_new,
    .tp_methods =
        (PyMethodDef[]){
            {"create_file", create_file, METH_O | METH_STATIC, NULL},
            {"offer_blocks", (PyCFunction)offer_blocks, METH_VARARGS, NULL},
            {NULL},
        },
};
