/* Each side reads the other's cursor with at least acquire, and publishes its own with at least
   release. Publishing and waiting are sequentially consistent as well, which the wakeup needs. */
#include "ring.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define FREE_STEP (256 << 10)

typedef struct {
    ring *ring;
    uint64_t cursor;
} goal;

static uint64_t own(_Atomic uint64_t *cursor) {
    return atomic_load_explicit(cursor, memory_order_relaxed);
}

/* How many of `size` bytes at `offset` come before the wrap. */
static size_t before_wrap(ring *r, uint64_t offset, size_t size) {
    return size < r->capacity - offset ? size : r->capacity - offset;
}

bool ring_has_room(ring *r, uint64_t bytes) {
    uint64_t end = own(&r->memory->written) + bytes;
    if (end - r->read_seen <= r->capacity) return true;
    r->read_seen = atomic_load_explicit(&r->memory->read, memory_order_acquire);
    return end - r->read_seen <= r->capacity;
}

/* The writer does this, as only it can be sure that nothing is being written there. */
static void free_what_was_read(ring *r, uint64_t written) {
    uint64_t read = atomic_load_explicit(&r->memory->read, memory_order_acquire),
             page = getpagesize();
    if (written > r->freed + r->capacity) r->freed = written - r->capacity;
    while (read >= r->freed + FREE_STEP && read <= written) {
        uint64_t offset = r->freed % r->capacity, size = before_wrap(r, offset, read - r->freed);
        uintptr_t start = (uintptr_t)r->memory->data + offset, from = (start + page - 1) & -page,
                  to = (start + size) & -page;
        if (to > from) madvise((void *)from, to - from, MADV_REMOVE);
        r->freed += offset + size == r->capacity ? size : to - start;
    }
}

void ring_write(ring *r, const header *h, const struct iovec *parts, size_t count) {
    ring_memory *m = r->memory;
    uint64_t start = own(&m->written), offset = start % r->capacity;
    if (ring_is_sparse(r->capacity) && start >= r->freed + FREE_STEP) free_what_was_read(r, start);
    memcpy(m->data + offset, h, sizeof *h);
    offset += sizeof *h;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        if (!part->iov_len) continue;
        size_t first = before_wrap(r, offset, part->iov_len);
        memcpy(m->data + offset, part->iov_base, first);
        memcpy(m->data, (char *)part->iov_base + first, part->iov_len - first);
        offset = (offset + part->iov_len) % r->capacity;
    }
    atomic_store(&m->written, start + ring_record_size(h->size));
    wake_all(&m->data_wakeup);
}

uint64_t ring_position(ring *r) {
    return own(&r->memory->read);
}

int ring_peek(ring *r, header *h) {
    uint64_t start = ring_position(r);
    uint64_t filled = atomic_load_explicit(&r->memory->written, memory_order_acquire) - start;
    if (!filled) return 0;
    if (filled > r->capacity || start % RING_ALIGN) return -1;
    memcpy(h, r->memory->data + start % r->capacity, sizeof *h);
    return h->size <= INLINE_LIMIT && ring_record_size(h->size) <= filled ? 1 : -1;
}

void ring_read(ring *r, const header *h, void *payload) {
    ring_memory *m = r->memory;
    uint64_t start = ring_position(r), offset = (start + sizeof *h) % r->capacity;
    size_t first = before_wrap(r, offset, h->size);
    memcpy(payload, m->data + offset, first);
    memcpy((char *)payload + first, m->data, h->size - first);
    atomic_store(&m->read, start + ring_record_size(h->size));
    wake_all(&m->room_wakeup);
}

static bool data_came(void *context) {
    goal *g = context;
    return g->ring->memory->written != g->cursor || g->ring->is_reader_woken ||
           ring_is_closed(g->ring);
}

static bool room_came(void *context) {
    goal *g = context;
    return g->ring->memory->read + g->ring->capacity >= g->cursor || ring_is_closed(g->ring);
}

bool ring_wait_data(ring *r, uint64_t position, int64_t deadline) {
    goal g = {r, position};
    return wait_for_wakeup(&r->waiter, &r->memory->data_wakeup, data_came, &g, deadline);
}

bool ring_wait_room(ring *r, uint64_t bytes, int64_t deadline) {
    goal g = {r, own(&r->memory->written) + bytes};
    return wait_for_wakeup(&r->waiter, &r->memory->room_wakeup, room_came, &g, deadline);
}

bool ring_has_data(ring *r) {
    return r->memory->written != ring_position(r) || ring_is_closed(r);
}

bool ring_needs_socket_wake(ring *r) {
    return r->memory->wants_socket_wake && atomic_exchange(&r->memory->wants_socket_wake, 0);
}

void ring_wake_reader(ring *r) {
    r->is_reader_woken = true;
    wake_all(&r->memory->data_wakeup);
}

void ring_close(ring *r) {
    r->memory->closed = 1;
    wake_all(&r->memory->data_wakeup);
    wake_all(&r->memory->room_wakeup);
}

bool ring_is_closed(ring *r) {
    return r->memory->closed;
}
