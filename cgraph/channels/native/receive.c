/* Reading from an end. Taking a message never releases the GIL, and waiting never takes one,
   so any number of threads may read at once, and an interrupted wait loses nothing. */
#include "objects.h"

#define COMMIT_STEP (8 << 20) /* a socket's large message gets its pages as its bytes come */

static int refuse(End *end, const char *reason) {
    end_fail(end, reason);
    return 0;
}

/* Whatever stops a message from being taken ends the link: the next one would be misplaced. */
static int accept_message(End *end, const header *h, PyObject *message, PyObject **value) {
    if (!message) {
        PyErr_Clear();
        return refuse(end, h->kind == KIND_PLAIN ? "it carried a malformed value"
                                                 : "there is no memory for a message");
    }
    end->tag = h->tag;
    end->number = h->number;
    end->count++;
    *value = message;
    return 1;
}

static PyObject *unpack_inline(const header *h, const char *payload) {
    if (h->kind == KIND_PLAIN) return plain_unpack(payload, h->size);
    Parcel *parcel = parcel_new_copy(h->size, h->kind);
    if (parcel) memcpy(parcel->data, payload, h->size);
    return (PyObject *)parcel;
}

static int take_from_ring(End *end, PyObject **value) {
    header h;
    bool was_closed = ring_is_closed(&end->ring); /* first, or a last message could be missed */
    int status = ring_peek(&end->ring, &h);
    if (!status) return was_closed ? refuse(end, "the other side closed it") : 0;
    if (status < 0 || (h.kind & ~(KIND_BLOCK | KIND_CARGO)) >= KIND_LIMIT)
        return refuse(end, "it carried a malformed header");
    char payload[INLINE_LIMIT];
    ring_read(&end->ring, &h, payload);
    PyObject *message;
    if (h.kind & KIND_BLOCK) {
        block b = {0};
        if (h.size == sizeof b) memcpy(&b, payload, sizeof b);
        if (!pool_holds(&end->pool, b)) return refuse(end, "it named a block outside its pool");
        message = (PyObject *)parcel_new_block(end, b, h.kind ^ KIND_BLOCK);
    } else {
        message = unpack_inline(&h, payload);
    }
    if (message && h.kind & KIND_CARGO && !cargo_claim(end, (Parcel *)message)) {
        const char *reason = strerror(errno);
        PyErr_Clear();
        Py_DECREF(message);
        return refuse(end, reason);
    }
    return accept_message(end, &h, message, value);
}

void end_discard_unread(End *end) {
    PyObject *type, *error, *traceback, *value;
    PyErr_Fetch(&type, &error, &traceback); /* an end may be freed while an exception passes */
    long long count = end->count;
    while (!end->error && take_from_ring(end, &value)) Py_DECREF(value);
    end->count = count;
    PyErr_Restore(type, error, traceback);
}

/* Moves the buffered start of a large message to a block, where the rest will be received. */
static int begin_large(End *end, const header *h) {
    stream *s = &end->stream;
    block b = {.length = h->size};
    if ((!end->ring.memory && !end_open_pool(end)) || !pool_take(&end->pool, &b, &end->committed))
        return refuse(end, strerror(errno));
    if (!(end->arriving = parcel_new_block(end, b, h->kind))) return accept_message(end, h, NULL, NULL);
    s->start += sizeof *h;
    end->arriving_header = *h;
    end->arrived = s->end - s->start < h->size ? s->end - s->start : h->size;
    if (!pool_commit(&end->pool, b, end->arriving->data, end->committed, end->arrived))
        return refuse(end, strerror(errno));
    memcpy(end->arriving->data, s->buffer + s->start, end->arrived);
    s->start += end->arrived;
    return 1;
}

static int take_from_stream(End *end, PyObject **value) {
    stream *s = &end->stream;
    if (end->receiving) return 0;
    while (!end->arriving) {
        header h;
        if (s->end - s->start < sizeof h) return 0;
        memcpy(&h, s->buffer + s->start, sizeof h);
        if (h.kind == KIND_HEARTBEAT && !h.size) {
            s->start += sizeof h;
        } else if (h.kind >= KIND_LIMIT || (h.kind == KIND_PLAIN && h.size > INLINE_LIMIT)) {
            return refuse(end, "it carried a malformed header");
        } else if (h.size > end->size_limit) {
            return refuse(end, "it announced a message over the size limit");
        } else if (h.size > INLINE_LIMIT) {
            if (!begin_large(end, &h)) return 0;
        } else if (s->end - s->start < sizeof h + h.size) {
            return 0;
        } else {
            s->start += sizeof h + h.size;
            return accept_message(end, &h, unpack_inline(&h, s->buffer + s->start - h.size), value);
        }
    }
    if (end->arrived < end->arriving_header.size) return 0;
    PyObject *whole = (PyObject *)end->arriving;
    end->arriving = NULL;
    return accept_message(end, &end->arriving_header, whole, value);
}

static ssize_t receive_large(End *end, int64_t deadline) {
    Parcel *parcel = end->arriving;
    uint64_t size = parcel->size;
    if (end->committed <= end->arrived) {
        uint64_t to = size - end->arrived < COMMIT_STEP ? size : end->arrived + COMMIT_STEP;
        if (!pool_commit(&end->pool, parcel->block, parcel->data, end->arrived, to)) return -errno;
        end->committed = to;
    }
    uint64_t room = (end->committed < size ? end->committed : size) - end->arrived;
    ssize_t got = stream_receive(&end->stream, parcel->data + end->arrived, room, deadline);
    if (got > 0) end->arrived += got;
    return got;
}

typedef struct {
    End *end;
    uint32_t turns;
} queued;

static bool turn_ended(void *context) {
    queued *q = context;
    return q->end->turns != q->turns;
}

/* One thread receives, and the others wait until it is done. Returns whether bytes came. */
static bool await_stream(End *end, int64_t deadline) {
    ssize_t got = 0;
    if (end->receiving) {
        queued q = {end, end->turns};
        Py_BEGIN_ALLOW_THREADS
        wait_for_bell(&end->turn_waiter, &end->turn_bell, turn_ended, &q, deadline);
        Py_END_ALLOW_THREADS
        return false;
    }
    end->receiving = true;
    Py_BEGIN_ALLOW_THREADS
    got = end->arriving ? receive_large(end, deadline) : stream_fill(&end->stream, deadline);
    Py_END_ALLOW_THREADS
    end->receiving = false;
    end->turns++;
    bell_ring(&end->turn_bell);
    if (got < 0) end_fail(end, got == -EPIPE ? "the other side closed it" : strerror(-got));
    return got > 0 && (!end->arriving || end->arrived == end->arriving_header.size);
}

/* Returns 1 if another look is due, 0 if the deadline has passed, or -1 after a signal. */
static int await_message(End *end, int64_t deadline) {
    bool came;
    if (end->shared && !deadline) return 0;
    end->busy++;
    if (end->shared) {
        uint64_t position = ring_position(&end->ring);
        end->ring.poked = false;
        Py_BEGIN_ALLOW_THREADS
        came = ring_wait_data(&end->ring, position, end->unsliced ? deadline : next_slice(deadline));
        Py_END_ALLOW_THREADS
    } else {
        came = await_stream(end, next_slice(deadline));
    }
    end_leave(end);
    if (came) return 1;
    return PyErr_CheckSignals() ? -1 : now_ns() < deadline;
}

static int take(End *end, PyObject **value) {
    if (end->held) {
        *value = end->held;
        end->held = NULL;
        return 1;
    }
    return end->shared ? take_from_ring(end, value) : take_from_stream(end, value);
}

int end_read(End *end, int64_t deadline, PyObject **value) {
    int status = 1;
    while (status > 0 && end_is_usable(end)) {
        if (take(end, value)) return 1;
        if (end_is_usable(end)) status = await_message(end, deadline);
    }
    return status < 0 ? -1 : 0;
}

int end_hold_next(End *end) {
    if (end_is_usable(end) && (end->held || take(end, &end->held))) return 1;
    if (!end_is_usable(end)) return end_raise_closed(end), -1;
    return await_message(end, FOREVER) < 0 ? -1 : 0;
}

static void deliver(End *end, PyObject *value) {
    if (!end->first_cell || end->first_cell->number != end->number) {
        end->count--;
        end_fail(end, "it carried a message of the wrong execution");
        Py_DECREF(value);
        return;
    }
    Cell *cell = cell_dequeue(end);
    cell->value = value;
    bool noted = Py_IS_TYPE(value, &Parcel_Type) && ((Parcel *)value)->kind & KIND_NOTED;
    if (noted && PyList_Append(end->noted, (PyObject *)cell)) PyErr_Clear();
    Py_DECREF(cell);
}

int end_collect(End *end, long long count, int64_t deadline) {
    int status = 1;
    while (status > 0 && end->count < count && end_is_usable(end)) {
        PyObject *value;
        if (take(end, &value)) deliver(end, value);
        else if (end_is_usable(end)) status = await_message(end, deadline);
    }
    return status < 0 ? -1 : end->count >= count;
}
