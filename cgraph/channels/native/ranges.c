#include "ranges.h"

#include <stdlib.h>
#include <string.h>

/* The index of the first range that ends at `offset` or later. */
static size_t reaching(const ranges *set, uint64_t offset) {
    size_t low = 0, high = set->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (set->items[middle].to < offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Puts `count` ranges, which is at most one more, in place of those from `first` to `last`. */
static bool splice(ranges *set, size_t first, size_t last, const range *items, size_t count) {
    if (set->count == set->room) {
        range *larger = realloc(set->items, (2 * set->room + 4) * sizeof *larger);
        if (!larger) return false;
        set->items = larger;
        set->room = 2 * set->room + 4;
    }
    memmove(set->items + first + count, set->items + last, (set->count - last) * sizeof *items);
    memcpy(set->items + first, items, count * sizeof *items);
    set->count += count - (last - first);
    return true;
}

bool ranges_add(ranges *set, uint64_t from, uint64_t to) {
    size_t first = reaching(set, from), last = first;
    for (; last < set->count && set->items[last].from <= to; last++) {
        if (set->items[last].from < from) from = set->items[last].from;
        if (set->items[last].to > to) to = set->items[last].to;
    }
    return splice(set, first, last, &(range){from, to}, 1);
}

bool ranges_remove(ranges *set, uint64_t from, uint64_t to) {
    size_t index = reaching(set, to), count = 0;
    range whole = set->items[index], rest[2];
    if (whole.from < from) rest[count++] = (range){whole.from, from};
    if (to < whole.to) rest[count++] = (range){to, whole.to};
    return splice(set, index, index + 1, rest, count);
}

uint64_t ranges_find(const ranges *set, uint64_t size, uint64_t limit) {
    for (size_t i = 0; i < set->count; i++) {
        uint64_t offset = (set->items[i].from + size - 1) & ~(size - 1);
        if (offset >= limit) break;
        if (offset + size <= set->items[i].to) return offset;
    }
    return limit;
}

void ranges_clear(ranges *set) {
    free(set->items);
    *set = (ranges){0};
}
