/* Messages on a connected socket.

   Sending never waits for the peer to read: what a slow socket won't take is copied to a
   backlog, and a helper thread sends it. That thread also sends heartbeats, without the GIL. */
#pragma once

#include <pthread.h>
#include <stddef.h>
#include <sys/uio.h>

#include "header.h"
#include "wait.h"

#define STREAM_BUFFER (2 * INLINE_LIMIT)

typedef struct chunk chunk;

typedef struct {
    int fd;
    int64_t heartbeat_ns; /* 0 for none */

    pthread_mutex_t lock; /* guards the sending side */
    pthread_cond_t work;
    pthread_t helper;
    bool has_helper, stopping;
    int send_error;
    chunk *first, *last;

    char *buffer; /* received bytes lie from `start` to `end`; one thread receives at a time */
    size_t start, end;
    _Atomic uint64_t received;
    waiter waiter;
} stream;

/* These return 0 or an errno value. */
int stream_open(stream *s, int fd, int64_t heartbeat_ns);
int stream_send(stream *s, struct iovec *parts, size_t count);

/* Receives up to `size` bytes. Returns their number, 0 at the deadline or on a signal, or -errno.
 */
ssize_t stream_receive(stream *s, char *into, size_t size, int64_t deadline);

/* The same, into the free part of the buffer. */
ssize_t stream_fill(stream *s, int64_t deadline);

/* The sent bytes that still wait for the socket, and may yet get there. */
size_t stream_backlog(stream *s);

/* Ends all waits on both sides, and drops the backlog. */
void stream_shut(stream *s);
void stream_free(stream *s); /* all but the socket */
