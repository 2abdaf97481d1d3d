#include "handover.h"

#include <sys/socket.h>

/* A message with a handover ends in a manifest: one of these for each slice, then their count. */
typedef struct {
    block block;
    uint64_t pool, start, size, position;
} entry;

typedef union {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
} one_descriptor;

PyObject *slice_blocks(PyObject *Py_UNUSED(module), PyObject *parts) {
    if (!PyList_CheckExact(parts)) return PyErr_Format(PyExc_TypeError, "expected a list");
    bool found = false;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(parts); i++) {
        if (!PyMemoryView_Check(PyList_GET_ITEM(parts, i))) continue;
        Py_buffer *view = PyMemoryView_GET_BUFFER(PyList_GET_ITEM(parts, i));
        Buffer *whole = buffer_containing(view->buf);
        if (!whole || !whole->owned || !view->len ||
            (char *)view->buf + view->len > whole->data + whole->size)
            continue;
        PyObject *slice = buffer_new_slice((PyObject *)whole, view->buf, view->len);
        if (!slice || PyList_SetItem(parts, i, slice)) return NULL;
        found = true;
    }
    return PyBool_FromLong(found);
}

static Buffer *block_of(PyObject *part) {
    PyObject *owner = Py_IS_TYPE(part, &Buffer_Type) ? ((Buffer *)part)->owner : NULL;
    return owner && Py_IS_TYPE(owner, &Buffer_Type) && ((Buffer *)owner)->pool ? (Buffer *)owner
                                                                               : NULL;
}

/* Returns the pool's number on this link, or -1. */
static int introduce(handover *h, Pool *source) {
    for (int number = 0; number < MOST_FOREIGN_POOLS; number++) {
        if (h->sent[number] == source->inode) return number;
        if (h->sent[number]) continue;
        one_descriptor control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)),
                                             .cmsg_level = SOL_SOCKET,
                                             .cmsg_type = SCM_RIGHTS}};
        memcpy(CMSG_DATA(&control.header), &source->pool.fd, sizeof(int));
        struct msghdr message = {.msg_iov = &(struct iovec){"", 1},
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        if (sendmsg(h->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) != 1) return -1;
        h->sent[number] = source->inode;
        return number;
    }
    return -1;
}

typedef struct {
    Buffer *slice;
    Py_ssize_t index; /* among the parts */
} candidate;

static int by_start(const void *a, const void *b) {
    char *left = ((const candidate *)a)->slice->data, *right = ((const candidate *)b)->slice->data;
    return (left > right) - (left < right);
}

/* Overlapping slices would arrive joined, and a small part would pin a large block. */
static bool may_go(Buffer *whole, candidate *slices, Py_ssize_t count) {
    if (Py_REFCNT(whole) != count || !whole->owned || whole->pool->closed || whole->mapping ||
        whole->has_holes)
        return false;
    Py_ssize_t used = 0;
    for (Py_ssize_t i = 0; i < count; used += slices[i++].slice->size)
        if (i && slices[i].slice->data < slices[i - 1].slice->data + slices[i - 1].slice->size)
            return false;
    return used >= whole->size / 2;
}

PyObject *handover_offer(handover *h, PyObject *parts, Pool *withheld) {
    Py_ssize_t most = PyList_GET_SIZE(parts), found = 0;
    uint64_t count = 0;
    entry *entries = PyMem_Malloc((most + 1) * (sizeof(entry) + sizeof(candidate)));
    if (!entries) return PyErr_NoMemory();
    candidate *slices = (candidate *)(entries + most + 1);
    for (Py_ssize_t i = 0; i < most; i++)
        if (block_of(PyList_GET_ITEM(parts, i)))
            slices[found++] = (candidate){(Buffer *)PyList_GET_ITEM(parts, i), i};
    qsort(slices, found, sizeof *slices, by_start);
    for (Py_ssize_t first = 0, last; first < found; first = last) {
        Buffer *whole = (Buffer *)slices[first].slice->owner;
        for (last = first; last < found && slices[last].slice->owner == (PyObject *)whole;)
            last++;
        int number = whole->pool != withheld && may_go(whole, slices + first, last - first)
                         ? introduce(h, whole->pool)
                         : -1;
        whole->is_in_transit |= number >= 0;
        for (candidate *c = slices + first; number >= 0 && c < slices + last; c++)
            entries[count++] = (entry){whole->block, number, c->slice->data - whole->data,
                                       c->slice->size, c->index};
    }
    memcpy(entries + count, &count, sizeof count);
    PyObject *moved = count ? PyDict_New() : NULL;
    for (entry *e = entries; moved && e < entries + count; e++) {
        PyObject *index = PyLong_FromSsize_t(e->position);
        if (!index || PyDict_SetItem(moved, index, PyList_GET_ITEM(parts, e->position)))
            Py_CLEAR(moved);
        Py_XDECREF(index);
    }
    Py_ssize_t size = count * sizeof(entry) + sizeof count;
    PyObject *result = count ? Py_BuildValue("y#N", entries, size, moved) : Py_NewRef(Py_None);
    PyMem_Free(entries);
    return result;
}

void handover_give_up(PyObject *moved) {
    PyObject *slice;
    for (Py_ssize_t position = 0; PyDict_Next(moved, &position, NULL, &slice);) {
        Buffer *whole = block_of(slice);
        if (!whole) continue;
        whole->owned = false;
        whole->pool->has_lent = true;
    }
}

void handover_wake_socket(handover *h) {
    send(h->socket, "k", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void open_next_pool(handover *h, one_descriptor *control) {
    int fd = -1;
    if (control->header.cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(&fd, CMSG_DATA(&control->header), sizeof fd);
    Pool **next = h->received;
    while (next < h->received + MOST_FOREIGN_POOLS && *next)
        next++;
    if (fd < 0)
        h->error = h->error ? h->error : EMFILE;
    else if (h->error || next == h->received + MOST_FOREIGN_POOLS)
        close(fd);
    else if (!(*next = pool_object_open(fd, 0, 0)))
        h->error = errno;
}

void handover_listen(handover *h) {
    while (!h->is_silent) {
        char byte;
        one_descriptor control = {0};
        struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        ssize_t got = recvmsg(h->socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        if (got < 0 && errno == EAGAIN) return;
        if (got == 1 && !byte) open_next_pool(h, &control);
        h->is_silent = got != 1;
    }
}

/* Returns a borrowed reference, or NULL with errno set. */
static Pool *find_pool(handover *h, uint64_t number) {
    if (number < MOST_FOREIGN_POOLS && !h->received[number]) handover_listen(h);
    errno = h->error ? h->error : EBADMSG;
    return number < MOST_FOREIGN_POOLS ? h->received[number] : NULL;
}

static int add_slice(Buffer *message, Buffer *whole, entry *e) {
    PyObject *slice = buffer_new_part(whole, e->start, e->size);
    PyObject *position = slice ? PyLong_FromUnsignedLongLong(e->position) : NULL;
    bool fine = position && !PyDict_SetItem(message->slices, position, slice);
    Py_XDECREF(slice);
    Py_XDECREF(position);
    return fine ? 0 : ENOMEM;
}

int handover_claim(handover *h, Buffer *message) {
    uint64_t count, size = message->size;
    if (size < sizeof count) return EBADMSG;
    memcpy(&count, message->data + (size -= sizeof count), sizeof count);
    if (count > size / sizeof(entry)) return EBADMSG;
    message->size = size - count * sizeof(entry);
    int collecting = PyGC_Disable(); /* a finaliser might read from this end */
    int error = (message->slices = PyDict_New()) ? 0 : ENOMEM;
    if (collecting) PyGC_Enable();
    Buffer *whole = NULL;
    entry e, last = {0};
    for (uint64_t i = 0; i < count;
         i++, last = e) { /* without memory too, so that every block goes back */
        memcpy(&e, message->data + message->size + i * sizeof e, sizeof e);
        Pool *foreign = find_pool(h, e.pool);
        if (!foreign || !pool_holds(&foreign->pool, e.block) || e.start > e.block.length ||
            e.size > e.block.length - e.start) {
            error = foreign || errno == ENOMEM ? EBADMSG : errno;
            break;
        }
        if (e.pool != last.pool || memcmp(&e.block, &last.block, sizeof e.block)) {
            Py_XSETREF(whole, error ? NULL : buffer_new_block(foreign, e.block, KIND_PLAIN));
            if (!whole) pool_give_back(&foreign->pool, e.block, true, true);
        }
        if (!error) error = whole ? add_slice(message, whole, &e) : ENOMEM;
    }
    Py_XDECREF(whole);
    return error;
}

void handover_close(handover *h) {
    for (Pool **pool = h->received; pool < h->received + MOST_FOREIGN_POOLS && *pool; pool++) {
        pool_object_close(*pool);
        Py_CLEAR(*pool);
    }
}
