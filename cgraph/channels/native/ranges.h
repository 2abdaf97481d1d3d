/* A set of offsets, as sorted ranges of which no two touch. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t from, to;
} range;

/* Zeroed memory is an empty set. */
typedef struct {
    range *items;
    size_t count, room;
} ranges;

/* Adds offsets that the set lacks. Fails for want of memory. */
bool ranges_add(ranges *set, uint64_t from, uint64_t to);

/* Removes offsets that the set has. Fails for want of memory. */
bool ranges_remove(ranges *set, uint64_t from, uint64_t to);

/* Returns the lowest multiple of `size`, a power of two, that starts `size` offsets of the set.
   Returns `limit` if there is none below it. */
uint64_t ranges_find(const ranges *set, uint64_t size, uint64_t limit);

void ranges_clear(ranges *set);
