/* The transport over a socket. A large message is received into a pool of the reader's own. */
#include "end.h"
#include "stream.h"

#include <sys/ioctl.h>

#define COMMIT_STEP (8 << 20) /* a large message gets its pages as its bytes come */

typedef struct {
    End end;
    stream stream;
    int duplex; /* so the last messages of a peer that has left stay readable after a failed write
                 */
    uint64_t size_limit;

    int64_t patience, silence, checked_at; /* in nanoseconds; a patience of 0 is endless */
    uint64_t received_before;              /* bytes received by the last check */

    Buffer *arriving; /* a message too large for the stream's own buffer */
    header arriving_header;
    uint64_t arrived, committed;
    bool is_dropping; /* that message, for want of memory */

    bool receiving;         /* some thread is at the socket */
    _Atomic uint32_t turns; /* how often a thread has left it */
    wakeup turn_wakeup;
    waiter turn_waiter;
} StreamEnd;

static stream *stream_of(End *end) {
    return &((StreamEnd *)end)->stream;
}

/* The rest of the arriving message will be read and thrown away. */
static void drop(StreamEnd *self) {
    Buffer *buffer = self->arriving;
    self->is_dropping = true;
    if (!buffer) return;
    buffer->owned = false; /* giving it back would touch a page that may not exist */
    pool_untake(&buffer->pool->pool, buffer->block);
    Py_CLEAR(self->arriving);
}

/* Counts the buffered bytes of a large message as arrived, and returns them. */
static char *consume(StreamEnd *self) {
    stream *s = &self->stream;
    uint64_t wanted = self->arriving_header.size - self->arrived,
             size = s->end - s->start < wanted ? s->end - s->start : wanted;
    self->arrived += size;
    s->start += size;
    return s->buffer + s->start - size;
}

/* Moves the buffered start of a large message to a block, where the rest will be received. */
static bool begin_large(StreamEnd *self, header *h) {
    End *end = &self->end;
    block b = {.length = h->size};
    if (!end->pool && !(end->pool = pool_object_create(POOL_TAKES | POOL_RECEIVES)))
        return end_fail(end, strerror(errno));
    self->arriving_header = *h;
    self->arrived = 0;
    self->stream.start += sizeof *h;
    char *start = consume(self);
    if (pool_take(&end->pool->pool, &b, &self->committed) &&
        !(self->arriving = buffer_new_block(end->pool, b, h->kind)))
        pool_untake(&end->pool->pool, b);
    PyErr_Clear();
    if (!self->arriving ||
        !pool_commit(&end->pool->pool, b, self->arriving->data, self->committed, self->arrived))
        return drop(self), true;
    self->arriving->is_in_transit = true;
    memcpy(self->arriving->data, start, self->arrived);
    return true;
}

static bool take(End *end, incoming *message) {
    StreamEnd *self = (StreamEnd *)end;
    stream *s = &self->stream;
    header *h = &message->header;
    if (self->receiving) return false;
    while (!self->arriving && !self->is_dropping) {
        if (s->end - s->start < sizeof *h) return false;
        memcpy(h, s->buffer + s->start, sizeof *h);
        if (h->kind == KIND_HEARTBEAT && !h->size) {
            s->start += sizeof *h;
        } else if (h->kind >= KIND_LIMIT || (h->kind == KIND_PLAIN && h->size > INLINE_LIMIT)) {
            return end_fail(end, "it carried a malformed header");
        } else if (h->size > self->size_limit) {
            return end_fail(end, "it announced a message over the size limit");
        } else if (h->size > INLINE_LIMIT) {
            if (!begin_large(self, h)) return false;
        } else if (s->end - s->start < sizeof *h + h->size) {
            return false;
        } else {
            s->start += sizeof *h + h->size;
            return end_accept_bytes(end, message, s->buffer + s->start - h->size);
        }
    }
    if (self->is_dropping) consume(self);
    if (self->arrived < self->arriving_header.size) return false;
    *h = self->arriving_header;
    if (self->is_dropping) return self->is_dropping = false, end_accept_dropped(end, message);
    message->buffer = self->arriving;
    message->buffer->is_in_transit = false;
    self->arriving = NULL;
    return true;
}

static ssize_t receive_large(StreamEnd *self, int64_t deadline) {
    Buffer *buffer = self->arriving;
    uint64_t size = buffer->size;
    if (self->committed <= self->arrived) {
        uint64_t to = size - self->arrived < COMMIT_STEP ? size : self->arrived + COMMIT_STEP;
        if (!pool_commit(&buffer->pool->pool, buffer->block, buffer->data, self->arrived, to))
            return -ENOMEM;
        self->committed = to;
    }
    uint64_t room = (self->committed < size ? self->committed : size) - self->arrived;
    ssize_t got = stream_receive(&self->stream, buffer->data + self->arrived, room, deadline);
    if (got > 0) self->arrived += got;
    return got;
}

typedef struct {
    StreamEnd *end;
    uint32_t turns;
} queued;

static bool turn_ended(void *context) {
    queued *q = context;
    return q->end->turns != q->turns;
}

/* One thread receives, and the others wait until it is done. wake_reader cannot reach a socket. */
static bool wait_data(End *end, int64_t deadline, bool Py_UNUSED(sliced)) {
    StreamEnd *self = (StreamEnd *)end;
    ssize_t got = 0;
    deadline = next_slice(deadline);
    if (self->receiving) {
        queued q = {self, self->turns};
        Py_BEGIN_ALLOW_THREADS
        wait_for_wakeup(&self->turn_waiter, &self->turn_wakeup, turn_ended, &q, deadline);
        Py_END_ALLOW_THREADS
        return false;
    }
    self->receiving = true;
    Py_BEGIN_ALLOW_THREADS
    got = self->arriving ? receive_large(self, deadline) : stream_fill(&self->stream, deadline);
    Py_END_ALLOW_THREADS
    self->receiving = false;
    self->turns++;
    wake_all(&self->turn_wakeup);
    if (got == -ENOMEM && self->arriving) return drop(self), true;
    if (got < 0) end_fail(end, got == -EPIPE ? "the other side closed it" : strerror(-got));
    return got > 0 && (!self->arriving || self->arrived == self->arriving_header.size);
}

static void absorb(End *end) {
    wait_data(end, 0, false);
}

static room has_room(End *Py_UNUSED(end), const outgoing *Py_UNUSED(messages),
                     size_t Py_UNUSED(count), uint64_t *Py_UNUSED(wanted)) {
    return ROOM; /* the backlog takes what the socket won't */
}

static bool write_message(End *end, outgoing *message) {
    int error;
    message->parts[0] = (struct iovec){&message->header, sizeof(header)};
    Py_BEGIN_ALLOW_THREADS
    error = stream_send(stream_of(end), message->parts, message->count + 1);
    Py_END_ALLOW_THREADS
    bool peer_left = error == EPIPE || error == ECONNRESET;
    if (error && !(peer_left && ((StreamEnd *)end)->duplex)) end_fail(end, strerror(error));
    return !error;
}

static size_t backlog(End *end) {
    return stream_backlog(stream_of(end));
}

static void traffic(End *end, uint64_t *taken, uint64_t *waiting) {
    int unread = 0;
    ioctl(stream_of(end)->fd, FIONREAD, &unread);
    *taken = stream_of(end)->received;
    *waiting = unread;
}

static void check_silence(End *end) {
    StreamEnd *self = (StreamEnd *)end;
    if (!self->patience) return;
    int64_t now = now_ns(), waited = now - self->checked_at;
    uint64_t received, unread;
    traffic(end, &received, &unread);
    /* With bytes unread, it may be this side that holds the peer up. A long gap between checks
       means that this process was paused, and its peer may have been paused with it. */
    self->silence = unread || self->received_before != received
                        ? 0
                        : self->silence + (waited < SECOND / 2 ? waited : SECOND / 2);
    self->received_before = received;
    self->checked_at = now;
    if (self->silence < self->patience) return;
    char reason[64];
    snprintf(reason, sizeof reason, "it was silent for %g s", (double)self->patience / SECOND);
    end_fail(end, reason);
}

static void shut(End *end) {
    stream_shut(stream_of(end));
}

static void release(End *end) {
    stream_free(stream_of(end));
    if (end->pool) pool_object_close(end->pool); /* first, as the block below may lack its pages */
    Py_CLEAR(((StreamEnd *)end)->arriving);
}

static const transport stream_transport = {
    .take = take,
    .wait = wait_data,
    .absorb = absorb,
    .has_room = has_room,
    .write = write_message,
    .backlog = backlog,
    .check_silence = check_silence,
    .traffic = traffic,
    .shut = shut,
    .release = release,
};

static PyObject *stream_end_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, duplex;
    unsigned long long size_limit;
    double heartbeat, patience;
    if (!PyArg_ParseTuple(args, "iKddp", &fd, &size_limit, &heartbeat, &patience, &duplex))
        return NULL;
    StreamEnd *self = (StreamEnd *)end_new(type, &stream_transport, fd);
    if (!self) return NULL;
    self->duplex = duplex;
    self->size_limit = size_limit;
    self->patience = (int64_t)(patience * SECOND);
    self->checked_at = now_ns();
    int error = stream_open(&self->stream, fd, (int64_t)(heartbeat * SECOND));
    if (!error) return (PyObject *)self;
    Py_DECREF(self);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

PyTypeObject StreamEnd_Type = {
    TYPE_HEAD(StreamEnd, 0),
    .tp_base = &End_Type,
    .tp_new = stream_end_new,
};
