/* Hands blocks over to a ring's reader, uncopied, from any pool that this process has open.

   A block goes only if nothing here can reach it any more, so it has one holder at all times. The
   first block from a pool is preceded by that pool's descriptor, on the ring's socket. The reader
   opens the pool as a guest, and returns blocks straight to the process that cut them. */
#include "objects.h"

#include <search.h>
#include <sys/socket.h>

#define MOST_GUESTS 16 /* pools for each link. Blocks of any more are copied */

/* A message with cargo ends in a manifest: one of these for each slice, then their count. */
typedef struct {
    block block;
    uint64_t pool, start, size, position;
} entry;

typedef union {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
} one_descriptor;

static void *by_address; /* a tree of the parcels that are large enough to move */

static int compare_ranges(const void *a, const void *b) {
    const Parcel *left = a, *right = b;
    return (left->data >= right->data + right->block.length) - (right->data >= left->data + left->block.length);
}

void cargo_register(Parcel *parcel) {
    if (parcel->block.length < CARGO_BYTES) return;
    Parcel **node;
    while ((node = tsearch(parcel, &by_address, compare_ranges)) && *node != parcel) {
        (*node)->registered = false; /* its block has come back before it was freed */
        tdelete(*node, &by_address, compare_ranges);
    }
    parcel->registered = node;
}

void cargo_forget(Parcel *parcel) {
    if (parcel->registered) tdelete(parcel, &by_address, compare_ranges);
}

PyObject *unhook(PyObject *Py_UNUSED(module), PyObject *parts) {
    if (!PyList_CheckExact(parts)) return PyErr_Format(PyExc_TypeError, "expected a list");
    bool found = false;
    for (Py_ssize_t i = 0; by_address && i < PyList_GET_SIZE(parts); i++) {
        if (!PyMemoryView_Check(PyList_GET_ITEM(parts, i))) continue;
        Py_buffer *view = PyMemoryView_GET_BUFFER(PyList_GET_ITEM(parts, i));
        Parcel key = {.data = view->buf, .block.length = 1}, **node = tfind(&key, &by_address, compare_ranges);
        if (!node || !(*node)->owned || !view->len || key.data + view->len > (*node)->data + (*node)->size) continue;
        PyObject *slice = parcel_new_view((PyObject *)*node, view->buf, view->len);
        if (!slice || PyList_SetItem(parts, i, slice)) return NULL;
        found = true;
    }
    return PyBool_FromLong(found);
}

static Parcel *block_of(PyObject *part) {
    PyObject *owner = Py_IS_TYPE(part, &Parcel_Type) ? ((Parcel *)part)->owner : NULL;
    return owner && Py_IS_TYPE(owner, &Parcel_Type) && ((Parcel *)owner)->end ? (Parcel *)owner : NULL;
}

/* Returns the pool's number on this link, or -1. */
static int introduce(End *end, End *source) {
    if (!end->introduced && !(end->introduced = calloc(MOST_GUESTS, sizeof *end->introduced))) return -1;
    for (int number = 0; number < MOST_GUESTS; number++) {
        if (end->introduced[number] == source->inode) return number;
        if (end->introduced[number]) continue;
        one_descriptor control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
        memcpy(CMSG_DATA(&control.header), &source->pool.fd, sizeof(int));
        struct msghdr message = {.msg_iov = &(struct iovec){"", 1}, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
        if (sendmsg(end->courier, &message, MSG_DONTWAIT | MSG_NOSIGNAL) != 1) return -1;
        end->introduced[number] = source->inode;
        return number;
    }
    return -1;
}

typedef struct {
    Parcel *slice;
    Py_ssize_t index; /* among the parts */
} candidate;

static int by_start(const void *a, const void *b) {
    char *left = ((const candidate *)a)->slice->data, *right = ((const candidate *)b)->slice->data;
    return (left > right) - (left < right);
}

/* Overlapping slices would arrive joined, and a small part would pin a large block. */
static bool may_go(Parcel *whole, candidate *slices, Py_ssize_t count) {
    if (Py_REFCNT(whole) != count || !whole->owned || whole->end->closed) return false;
    Py_ssize_t used = 0;
    for (Py_ssize_t i = 0; i < count; used += slices[i++].slice->size)
        if (i && slices[i].slice->data < slices[i - 1].slice->data + slices[i - 1].slice->size) return false;
    return used >= whole->size / 2;
}

PyObject *end_consign(End *self, PyObject *parts) {
    if (!PyList_CheckExact(parts)) return PyErr_Format(PyExc_TypeError, "expected a list");
    if (self->courier < 0 || self->reads || !end_is_usable(self)) Py_RETURN_NONE;
    Py_ssize_t most = PyList_GET_SIZE(parts), found = 0;
    uint64_t count = 0;
    entry *entries = PyMem_Malloc((most + 1) * (sizeof(entry) + sizeof(candidate)));
    if (!entries) return PyErr_NoMemory();
    candidate *slices = (candidate *)(entries + most + 1);
    for (Py_ssize_t i = 0; i < most; i++)
        if (block_of(PyList_GET_ITEM(parts, i))) slices[found++] = (candidate){(Parcel *)PyList_GET_ITEM(parts, i), i};
    qsort(slices, found, sizeof *slices, by_start);
    for (Py_ssize_t first = 0, last; first < found; first = last) {
        Parcel *whole = (Parcel *)slices[first].slice->owner;
        for (last = first; last < found && slices[last].slice->owner == (PyObject *)whole;) last++;
        int number = may_go(whole, slices + first, last - first) ? introduce(self, whole->end) : -1;
        for (candidate *c = slices + first; number >= 0 && c < slices + last; c++)
            entries[count++] = (entry){whole->block, number, c->slice->data - whole->data, c->slice->size, c->index};
    }
    memcpy(entries + count, &count, sizeof count);
    PyObject *moved = count ? PyDict_New() : NULL;
    for (entry *e = entries; moved && e < entries + count; e++) {
        PyObject *index = PyLong_FromSsize_t(e->position);
        if (!index || PyDict_SetItem(moved, index, PyList_GET_ITEM(parts, e->position))) Py_CLEAR(moved);
        Py_XDECREF(index);
    }
    Py_ssize_t size = count * sizeof(entry) + sizeof count;
    PyObject *result = count ? Py_BuildValue("y#N", entries, size, moved) : Py_NewRef(Py_None);
    PyMem_Free(entries);
    return result;
}

void cargo_give_up(PyObject *moved) {
    PyObject *slice;
    for (Py_ssize_t position = 0; PyDict_Next(moved, &position, NULL, &slice);) {
        Parcel *whole = block_of(slice);
        if (!whole) continue;
        whole->owned = false;
        whole->end->has_lent = true;
    }
}

/* Returns a borrowed reference, or NULL with errno set. */
static End *find_guest(End *end, uint64_t number) {
    while (number < MOST_GUESTS && number >= (uint64_t)PyList_GET_SIZE(end->guests)) {
        one_descriptor control = {0};
        struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1}, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
        if (recvmsg(end->courier, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) != 1) break;
        errno = EMFILE;
        if (control.header.cmsg_len != CMSG_LEN(sizeof(int))) return NULL;
        int fd;
        memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
        PyObject *guest = open_guest(fd);
        bool added = guest && !PyList_Append(end->guests, guest);
        Py_XDECREF(guest);
        errno = ENOMEM;
        if (!added) return NULL;
    }
    errno = EBADMSG;
    return number < (uint64_t)PyList_GET_SIZE(end->guests) ? (End *)PyList_GET_ITEM(end->guests, number) : NULL;
}

bool cargo_claim(End *end, Parcel *parcel) {
    uint64_t count, size = parcel->size;
    errno = EBADMSG;
    if (size < sizeof count) return false;
    memcpy(&count, parcel->data + (size -= sizeof count), sizeof count);
    if (count > size / sizeof(entry)) return false;
    parcel->size = size - count * sizeof(entry);
    int collecting = PyGC_Disable(); /* a finaliser might read from this end */
    bool fine = (parcel->cargo = PyDict_New());
    if (collecting) PyGC_Enable();
    Parcel *whole = NULL;
    for (uint64_t i = 0; fine && i < count; i++) {
        entry e;
        memcpy(&e, parcel->data + parcel->size + i * sizeof e, sizeof e);
        End *guest = find_guest(end, e.pool);
        fine = guest && pool_holds(&guest->pool, e.block) && e.start <= e.block.length && e.size <= e.block.length - e.start;
        if (fine && (!whole || whole->end != guest || memcmp(&whole->block, &e.block, sizeof e.block)))
            Py_XSETREF(whole, parcel_new_block(guest, e.block, KIND_PLAIN));
        PyObject *slice = fine && whole ? parcel_new_view((PyObject *)whole, whole->data + e.start, e.size) : NULL;
        PyObject *position = slice ? PyLong_FromUnsignedLongLong(e.position) : NULL;
        fine = position && !PyDict_SetItem(parcel->cargo, position, slice);
        Py_XDECREF(slice);
        Py_XDECREF(position);
    }
    Py_XDECREF(whole);
    return fine;
}
