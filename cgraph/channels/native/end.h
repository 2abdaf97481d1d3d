/* One end of a link, and the table of operations that each transport fills in.

   Taking a message never releases the GIL, and waiting never takes one. So any number of threads
   may read at once, and an interrupted wait loses nothing. */
#pragma once

#include "buffer.h"

#define CARRIED_PLACES 32

typedef struct End End;

/* A message to write. parts[0] is kept free for the header. */
typedef struct {
    header header;
    struct iovec *parts, own_parts[2];
    size_t count;
    Buffer *loan;    /* the block that the message only names */
    PyObject *moved; /* the slices whose blocks are handed over with it */
    uint32_t turn;   /* from end_take_turn */
} outgoing;

static inline void describe_bytes(outgoing *out, void *data, size_t size, unsigned kind) {
    *out = (outgoing){.header = {.size = size, .kind = kind}, .parts = out->own_parts, .count = 1};
    out->own_parts[1] = (struct iovec){data, size};
}

/* A message that was taken. A plain one has `bytes`, valid until the next take, and any other a
 * buffer. */
typedef struct {
    header header;
    Buffer *buffer;
    const char *bytes;
    char scratch[INLINE_LIMIT];
} incoming;

typedef enum { ROOM, NO_ROOM_YET, NEVER_ROOM, READER_GONE } room;

/* end.c calls only `shut` and `release` on an end that is closed. */
typedef struct {
    bool shares_memory; /* so the reader sees the end's pool, and large messages must go there */

    /* Never waits. A message that cannot be taken fails the end, as the next would be misplaced. */
    bool (*take)(End *end, incoming *message);
    /* May release the GIL. Returns whether something came. Unless `sliced`, it may sleep until a
     * call of wake_reader. */
    bool (*wait)(End *end, int64_t deadline, bool sliced);
    void (*wake_reader)(End *end);

    /* For a selector. A transport without the first two has news when its socket is readable. */
    bool (*has_data)(End *end); /* needs no GIL, and nor does the next */
    int (*want_socket_wake)(End *end,
                            bool wanted); /* returns a descriptor that will be readable, or -1 */
    void (*absorb)(End *end);             /* takes in what made that so, without waiting */

    /* Whether all of these messages could be written now. If so, `write` fails only with the link.
     */
    room (*has_room)(End *end, const outgoing *messages, size_t count, uint64_t *wanted);
    void (*wait_room)(End *end, uint64_t wanted, int64_t deadline);
    bool (*write)(End *end, outgoing *message);
    size_t (*backlog)(End *end);

    void (*check_silence)(End *end);
    void (*traffic)(End *end, uint64_t *taken, uint64_t *waiting);

    void (*shut)(End *end);    /* ends all waits, on both sides */
    void (*release)(End *end); /* once no call is under way */
} transport;

/* A transport's own state follows this. Operations that it has no use for may be NULL: wake_reader,
   has_data, want_socket_wake, wait_room, backlog and check_silence. */
struct End {
    PyObject_HEAD
    const transport *transport;
    Pool *pool; /* for large messages, or NULL until the first */
    int socket; /* the one that brought the link, and which it keeps */
    char closed;
    int busy;              /* calls that have released the GIL; a close frees nothing under them */
    PyObject *error;       /* why the link failed, or NULL */
    long long count, sent; /* messages taken, and written */
    uint32_t turns_taken;
    _Atomic uint32_t turns_done;
    wakeup turn_wakeup;
    PyObject *written[CARRIED_PLACES],
        *taken[CARRIED_PLACES]; /* what the codec remembers of the link */
    LIST_ENTRY(End) among_open;
};

extern PyTypeObject End_Type, RingEnd_Type, StreamEnd_Type;

End *end_new(PyTypeObject *type, const transport *transport, int socket); /* takes it over */
void end_close(End *end);
void end_leave(End *end); /* ends a call that added itself to `busy` */
void ends_disown(void);   /* in the child of a fork, whose sockets would hide the parent's death */

static inline bool end_is_usable(End *end) {
    return !end->closed && !end->error;
}

/* Replaces any exception, and does nothing to an end that has closed. Returns false, for `take`. */
bool end_fail(End *end, const char *reason);

static inline PyObject *end_raise_closed(End *end) {
    return raise_closed(end->error, end);
}

/* For `take`: these give the message its payload, or fail the end. */
bool end_accept_bytes(End *end, incoming *message, const char *bytes);
bool end_accept_buffer(End *end, incoming *message, Buffer *buffer);
bool end_accept_dropped(End *end, incoming *message);

bool end_take(End *end, incoming *message);
bool end_write(End *end, outgoing *message);

/* Writing to a socket releases the GIL. So a sender first takes its turn at all of its sockets, and
   must then use each. That gives all readers one order, with no lock that unrelated links share. */
static inline void end_take_turn(End *end, outgoing *message) {
    message->turn = end->turns_taken++;
}
bool end_write_in_turn(End *end, outgoing *message);

void end_wait_room(End *end, uint64_t wanted, int64_t deadline);

/* Returns 1 if another look is due, 0 if the deadline has passed, or -1 after a signal. */
int end_wait(End *end, int64_t deadline, bool sliced);

/* Returns false with TimeoutError, Closed or a signal's exception set. */
bool end_read(End *end, int64_t deadline, bool sliced, incoming *message);

/* None waits for ever. Zero gives the deadline 0, which saves a poll the clock. */
bool parse_deadline(PyObject *timeout, int64_t *deadline);

/* A signal may reach another thread, or come just before a sleep, so sleeps are cut in slices. */
int64_t next_slice(int64_t deadline);
