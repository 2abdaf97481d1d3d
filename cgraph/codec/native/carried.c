#include "carried.h"

#include "packing.h"

/* The id follows the count and order of the classes. Returns 0 if there is none. */
static size_t id_start(const char *data, size_t size) {
    size_t start = definition_start(data);
    if (start >= size) return 0;
    start += 1 + (uint8_t)data[start];
    return start + DEFINITION_ID_SIZE <= size ? start : 0;
}

static PyObject **place_of(PyObject **table, const char *id) {
    return &table[(uint8_t)*id % CARRIED_PLACES];
}

static bool has_id(PyObject *entry, const char *id) {
    return entry && !memcmp(PyBytes_AS_STRING(entry), id, DEFINITION_ID_SIZE);
}

void carried_shorten(End *end, outgoing *message) {
    struct iovec *whole = &message->parts[1];
    size_t start = is_deferred(whole->iov_base, whole->iov_len)
                       ? id_start(whole->iov_base, whole->iov_len)
                       : 0;
    if (!start || end->closed) return;
    const char *id = (char *)whole->iov_base + start;
    PyObject **place = place_of(end->written, id);
    if (has_id(*place, id)) {
        message->header.size = whole->iov_len = start + DEFINITION_ID_SIZE;
        return;
    }
    Py_XSETREF(*place, PyBytes_FromStringAndSize(id, DEFINITION_ID_SIZE));
    if (!*place) PyErr_Clear(); /* then it goes again */
}

Buffer *carried_restore(End *end, const char *data, size_t size) {
    size_t start = id_start(data, size);
    if (!start) return buffer_new_copy(data, size, KIND_PACKED);
    PyObject **place = place_of(end->taken, data + start);
    if (size > start + DEFINITION_ID_SIZE)
        Py_XSETREF(*place, PyBytes_FromStringAndSize(data + start, size - start));
    if (!has_id(*place, data + start)) return NULL;
    Buffer *whole = buffer_new_copy(NULL, start + PyBytes_GET_SIZE(*place), KIND_PACKED);
    if (!whole) return NULL;
    memcpy(whole->data, data, start);
    memcpy(whole->data + start, PyBytes_AS_STRING(*place), PyBytes_GET_SIZE(*place));
    return whole;
}
