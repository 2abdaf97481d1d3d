#include "selector.h"

#include <poll.h>
#include <sys/eventfd.h>

typedef struct {
    selector *selector;
    End **ends;
    struct pollfd *files; /* one for each end, and then the alarm */
    size_t count;
    bool has_streams;
} watched;

bool selector_open(selector *s) {
    return (s->alarm = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) >= 0 ||
           PyErr_SetFromErrno(PyExc_OSError);
}

static bool memory_has_news(watched *w) {
    for (size_t i = 0; i < w->count; i++)
        if (w->ends[i]->transport->has_data && w->ends[i]->transport->has_data(w->ends[i]))
            return true;
    return w->selector->woken;
}

static bool has_news(void *context) {
    watched *w = context;
    return memory_has_news(w) || (w->has_streams && poll(w->files, w->count + 1, 0) > 0);
}

static void want_socket_wakes(watched *w, bool wanted) {
    for (size_t i = 0; i < w->count; i++)
        if (w->ends[i]->transport->want_socket_wake)
            w->files[i].fd = w->ends[i]->transport->want_socket_wake(w->ends[i], wanted);
}

static void await_news(watched *w, int64_t deadline) {
    int64_t start = now_ns();
    if (has_news(w) || wait_briefly(&w->selector->waiter, has_news, w, start, deadline)) return;
    want_socket_wakes(w, true);
    int64_t left = deadline - now_ns();
    bool came = memory_has_news(w) ||
                (left > 0 && ppoll(w->files, w->count + 1,
                                   &(struct timespec){left / SECOND, left % SECOND}, NULL) > 0);
    want_socket_wakes(w, false);
    wait_learn(&w->selector->waiter, start, came);
}

bool selector_wait(selector *s, End **ends, size_t count, int64_t deadline) {
    watched w = {s, ends, PyMem_Malloc((count + 1) * sizeof *w.files), count, false};
    if (!w.files) return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++) {
        bool is_stream = !ends[i]->transport->has_data;
        w.files[i] = (struct pollfd){is_stream ? ends[i]->socket : -1, POLLIN, 0};
        w.has_streams |= is_stream;
        ends[i]->busy++;
    }
    w.files[count] = (struct pollfd){s->alarm, POLLIN, 0};
    if (deadline) {
        Py_BEGIN_ALLOW_THREADS
        await_news(&w, deadline);
        Py_END_ALLOW_THREADS
    } else if (w.has_streams) {
        poll(w.files, count, 0);
    }
    if (deadline && atomic_exchange(&s->woken, false)) eventfd_read(s->alarm, &(eventfd_t){0});
    for (size_t i = 0; i < count; i++) {
        if (w.files[i].revents && end_is_usable(ends[i])) ends[i]->transport->absorb(ends[i]);
        end_leave(ends[i]);
    }
    PyMem_Free(w.files);
    return true;
}

void selector_wake(selector *s) {
    if (s->alarm >= 0 && !atomic_exchange(&s->woken, true)) eventfd_write(s->alarm, 1);
}

void selector_close(selector *s) {
    if (s->alarm >= 0) close(s->alarm);
    s->alarm = -1;
}
