/* Two threads push every size near a boundary through rings small enough to wrap constantly. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ring.h"

#define ROUNDS 6

typedef struct {
    ring_memory *memory;
    uint64_t capacity;
} setup;

static uint64_t largest(const setup *s) {
    uint64_t fits = s->capacity - sizeof(header);
    return fits < INLINE_LIMIT ? fits : INLINE_LIMIT;
}

/* All small sizes, all large ones, and those within two bytes of a record's end. */
static uint64_t next_size(const setup *s, uint64_t size) {
    while (++size > 200 && size + 200 < largest(s) && (size + sizeof(header) + 2) % RING_ALIGN > 4)
        continue;
    return size;
}

static char byte_at(uint64_t number, uint64_t index) {
    return (char)(number * 31 + index * 7);
}

static void *produce(void *context) {
    setup *s = context;
    ring r = {.memory = s->memory, .capacity = s->capacity};
    uint64_t number = 0;
    for (int round = 0; round < ROUNDS; round++)
        for (uint64_t size = 0; size <= largest(s); size = next_size(s, size), number++) {
            char *payload = malloc(size + !size); /* exact, so that ASan sees any overrun */
            for (uint64_t i = 0; i < size; i++)
                payload[i] = byte_at(number, i);
            uint64_t cut = number % (size + 1), record = ring_record_size(size);
            struct iovec parts[] = {{payload, cut}, {NULL, 0}, {payload + cut, size - cut}};
            /* A lost wake-up would outlast the test's timeout. */
            while (!ring_has_room(&r, record))
                ring_wait_room(&r, record, now_ns() + 600 * SECOND);
            ring_write(&r, &(header){.number = number, .size = size}, parts, 3);
            free(payload);
        }
    ring_close(&r);
    return (void *)number;
}

static uint64_t consume(setup *s, bool sleepy) {
    ring r = {.memory = s->memory, .capacity = s->capacity};
    for (uint64_t number = 0;;) {
        header h;
        bool closed = ring_is_closed(&r);
        int status = ring_peek(&r, &h);
        assert(status >= 0);
        if (!status && closed) return number;
        if (!status) {
            if (sleepy) r.waiter.long_waits = 100;
            ring_wait_data(&r, ring_position(&r), now_ns() + 600 * SECOND);
            continue;
        }
        char *payload = malloc(h.size + !h.size);
        ring_read(&r, &h, payload);
        assert(h.number == number);
        for (uint64_t i = 0; i < h.size; i++)
            assert(payload[i] == byte_at(number, i));
        free(payload);
        number++;
    }
}

int main(void) {
    uint64_t capacities[] = {64, 128, 192, 1024, 4160, INLINE_LIMIT + 64}, total = 0;
    for (size_t i = 0; i < 2 * sizeof capacities / sizeof *capacities; i++) {
        setup s = {.capacity = capacities[i / 2]};
        size_t size = sizeof(ring_memory) + s.capacity;
        if (posix_memalign((void **)&s.memory, alignof(ring_memory), size)) return 1;
        memset(s.memory, 0, size);
        pthread_t producer;
        void *written;
        pthread_create(&producer, NULL, produce, &s);
        uint64_t read = consume(&s, i % 2);
        pthread_join(producer, &written);
        assert(read == (uint64_t)written);
        total += read;
        free(s.memory);
    }
    printf("%lu\n", total);
    return 0;
}
