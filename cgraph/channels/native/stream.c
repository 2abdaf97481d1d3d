#include "stream.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define STALL_MS 10        /* a sender waits this long for progress before it uses the backlog */
#define LAST_STALL_MS 5000 /* unless there is no memory for a copy */
#define COPY_NS 2 /* for a byte. Nor does it wait for a link that is slower than copying there */

struct chunk {
    chunk *next;
    size_t size, sent;
    char data[];
};

static bool would_block(void) {
    return errno == EAGAIN || errno == EINTR;
}

static bool await_writable(stream *s, int timeout_ms) {
    struct pollfd request = {.fd = s->fd, .events = POLLOUT};
    return poll(&request, 1, timeout_ms) > 0;
}

static int enqueue(stream *s, const struct iovec *parts, size_t count) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].iov_len;
    chunk *c = malloc(sizeof *c + size);
    if (!c) return ENOMEM;
    *c = (chunk){0};
    for (size_t i = 0; i < count; i++) {
        if (parts[i].iov_len) memcpy(c->data + c->size, parts[i].iov_base, parts[i].iov_len);
        c->size += parts[i].iov_len;
    }
    *(s->first ? &s->last->next : &s->first) = c;
    s->last = c;
    return 0;
}

/* While there is a backlog, senders only append to it, so the socket needs no lock here. */
static void send_from_backlog(stream *s) {
    chunk *c = s->first;
    pthread_mutex_unlock(&s->lock);
    await_writable(s, -1);
    ssize_t sent = send(s->fd, c->data + c->sent, c->size - c->sent, MSG_DONTWAIT | MSG_NOSIGNAL);
    int error = sent < 0 && !would_block() ? errno : 0;
    pthread_mutex_lock(&s->lock);
    if (error) s->send_error = error;
    if (sent > 0 && (c->sent += sent) == c->size) {
        s->first = c->next;
        free(c);
    }
}

static void await_work(stream *s) {
    int64_t beat = now_ns() + (s->heartbeat_ns ? s->heartbeat_ns : 3600 * SECOND);
    struct timespec until = {beat / SECOND, beat % SECOND};
    if (pthread_cond_timedwait(&s->work, &s->lock, &until) != ETIMEDOUT || !s->heartbeat_ns) return;
    header h = {.kind = KIND_HEARTBEAT};
    enqueue(s, &(struct iovec){&h, sizeof h}, 1);
}

static void *help(void *context) {
    stream *s = context;
    pthread_setname_np(pthread_self(), "cgraph-socket");
    pthread_mutex_lock(&s->lock);
    while (!s->stopping && !s->send_error)
        (s->first ? send_from_backlog : await_work)(s);
    pthread_mutex_unlock(&s->lock);
    return NULL;
}

static int wake_helper(stream *s) {
    if (s->has_helper) return pthread_cond_signal(&s->work);
    sigset_t all, before; /* signals must reach threads that can run their handlers */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&s->helper, NULL, help, s);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    s->has_helper = !error;
    return error;
}

int stream_open(stream *s, int fd, int64_t heartbeat_ns) {
    *s = (stream){.fd = fd, .heartbeat_ns = heartbeat_ns, .buffer = malloc(STREAM_BUFFER)};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&s->work, &monotonic);
    pthread_mutex_init(&s->lock, NULL);
    if (!s->buffer) return ENOMEM;
    return heartbeat_ns ? wake_helper(s) : 0;
}

static int send_locked(stream *s, struct iovec *parts, size_t count, bool may_copy) {
    int64_t allowed = STALL_MS * MILLISECOND, start = 0;
    while (count && !s->first) {
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = count < IOV_MAX ? count : IOV_MAX};
        ssize_t sent = sendmsg(s->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0) {
            if (!would_block()) return errno;
            if (!start) start = now_ns();
            if ((may_copy && now_ns() - start > allowed) ||
                !await_writable(s, may_copy ? STALL_MS : LAST_STALL_MS))
                break;
            continue;
        }
        allowed += sent * COPY_NS;
        for (; count && (size_t)sent >= parts->iov_len; parts++, count--)
            sent -= parts->iov_len;
        if (count) *parts = (struct iovec){(char *)parts->iov_base + sent, parts->iov_len - sent};
    }
    if (!count) return 0;
    int error = enqueue(s, parts, count);
    if (error && may_copy && !s->first) return send_locked(s, parts, count, false);
    return error ? error : wake_helper(s);
}

int stream_send(stream *s, struct iovec *parts, size_t count) {
    pthread_mutex_lock(&s->lock);
    /* An error may have cut a message short, so nothing can follow one. */
    if (!s->send_error) s->send_error = s->stopping ? EPIPE : send_locked(s, parts, count, true);
    int error = s->send_error;
    pthread_mutex_unlock(&s->lock);
    return error;
}

typedef struct {
    int fd;
    char *into;
    size_t size;
    ssize_t result;
} attempt;

static bool try_receive(void *context) {
    attempt *a = context;
    ssize_t got = recv(a->fd, a->into, a->size, MSG_DONTWAIT);
    a->result = got > 0 ? got : !got ? -EPIPE : would_block() ? 0 : -errno;
    return a->result;
}

ssize_t stream_receive(stream *s, char *into, size_t size, int64_t deadline) {
    attempt a = {s->fd, into, size, 0};
    int64_t start = now_ns();
    if (!try_receive(&a) && start < deadline &&
        !wait_briefly(&s->waiter, try_receive, &a, start, deadline)) {
        int64_t left = deadline - now_ns();
        struct pollfd request = {.fd = s->fd, .events = POLLIN};
        if (left > 0) ppoll(&request, 1, &(struct timespec){left / SECOND, left % SECOND}, NULL);
        wait_learn(&s->waiter, start, try_receive(&a));
    }
    if (a.result > 0) s->received += a.result;
    return a.result;
}

ssize_t stream_fill(stream *s, int64_t deadline) {
    memmove(s->buffer, s->buffer + s->start, s->end - s->start);
    s->end -= s->start;
    s->start = 0;
    ssize_t got = stream_receive(s, s->buffer + s->end, STREAM_BUFFER - s->end, deadline);
    if (got > 0) s->end += got;
    return got;
}

size_t stream_backlog(stream *s) {
    pthread_mutex_lock(&s->lock);
    size_t size = 0;
    for (chunk *c = s->first; c && !s->send_error && !s->stopping; c = c->next)
        size += c->size - c->sent;
    pthread_mutex_unlock(&s->lock);
    return size;
}

void stream_shut(stream *s) {
    shutdown(s->fd, SHUT_RDWR);
    pthread_mutex_lock(&s->lock);
    s->stopping = true;
    pthread_cond_signal(&s->work);
    pthread_mutex_unlock(&s->lock);
    if (s->has_helper) pthread_join(s->helper, NULL);
    s->has_helper = false;
}

void stream_free(stream *s) {
    for (chunk *c; (c = s->first); free(c))
        s->first = c->next;
    free(s->buffer);
    s->buffer = NULL;
}
