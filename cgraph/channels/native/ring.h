/* A queue of messages in shared memory, from one writer to one reader. */
#pragma once

#include <stdalign.h>
#include <stddef.h>
#include <sys/uio.h>

#include "header.h"
#include "wait.h"

/* Records start on a cache line, so a header never wraps around. */
#define RING_ALIGN 64

/* Zeroed memory is an empty ring. The cursors count bytes and never wrap. */
typedef struct {
    alignas(128) _Atomic uint64_t written;
    alignas(128) _Atomic uint64_t read;
    alignas(128) wakeup data_wakeup;
    wakeup room_wakeup;
    _Atomic uint32_t
        wants_socket_wake; /* the reader sleeps on the link's socket, and not on the wakeup */
    _Atomic uint32_t closed;
    _Atomic uint32_t writer_left;           /* and will touch no block of the pool again */
    alignas(128) _Atomic uint64_t returned; /* the pool's list of returned blocks */
    alignas(128) char data[];
} ring_memory;

/* One side's view of a ring. */
typedef struct {
    ring_memory *memory;
    uint64_t capacity;  /* a multiple of RING_ALIGN */
    uint64_t read_seen; /* the writer's copy of `read`, which spares it the reader's cache line */
    uint64_t freed;     /* the writer of a sparse ring has freed the pages before this cursor */
    _Atomic bool is_reader_woken;
    waiter waiter;
} ring;

static inline uint64_t ring_record_size(uint64_t payload) {
    return (sizeof(header) + payload + RING_ALIGN - 1) & ~(uint64_t)(RING_ALIGN - 1);
}

/* Such a ring has pages only around its unread messages, so a high limit costs nothing until it is
 * used. */
static inline bool ring_is_sparse(uint64_t capacity) {
    return capacity > 4 << 20;
}

bool ring_has_room(ring *r, uint64_t bytes);

/* Needs room for ring_record_size(h->size), and parts that add up to h->size. */
void ring_write(ring *r, const header *h, const struct iovec *parts, size_t count);

/* Returns 1 with the next header, 0 if there is none, or -1 if the ring is corrupt. */
int ring_peek(ring *r, header *h);

/* Copies out the payload of the header just peeked, and frees its record. */
void ring_read(ring *r, const header *h, void *payload);

/* The reader's cursor, for ring_wait_data. */
uint64_t ring_position(ring *r);

/* Waits for a write beyond `position`, a wake-up or a close. Any number of threads may wait. */
bool ring_wait_data(ring *r, uint64_t position, int64_t deadline);
bool ring_wait_room(ring *r, uint64_t bytes, int64_t deadline);

bool ring_has_data(ring *r); /* or is closed */

/* For the writer, after a write or a close. It says yes once for each time that the reader asks. */
bool ring_needs_socket_wake(ring *r);

void ring_wake_reader(ring *r);
void ring_close(ring *r);
bool ring_is_closed(ring *r);
