#include "pool.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/memfd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FIRST_OFFSET (1 << 20)
#define LAST_OFFSET (1ULL << POOL_ORDERS)
#define LACKS_PAGES (1ULL << 63) /* flag, in a returned block's length */
#define CHECKED_BYTES (32 << 20)
#define POPULATE_WRITE 23 /* MADV_POPULATE_WRITE, which older headers lack */
#define ADD_SEALS 1033    /* F_ADD_SEALS, likewise */
#define SEAL_SHRINK 2     /* F_SEAL_SHRINK, likewise */

struct spare {
    block block;
    int64_t since;
    spare *next;
};

static int floor_order(uint64_t n) {
    return 63 - __builtin_clzll(n);
}

static int block_order(uint64_t length) {
    uint64_t page = getpagesize();
    return floor_order((length < page ? page : length) - 1) + 1;
}

static uint64_t block_size(uint64_t length) {
    return 1ULL << block_order(length);
}

/* On failure the pages merely stay. */
static bool punch(int fd, uint64_t from, uint64_t to) {
    return to > from && !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, from, to - from);
}

static bool can_punch(int fd) {
    return punch(fd, LAST_OFFSET - FIRST_OFFSET, LAST_OFFSET);
}

static bool allocate(int fd, uint64_t from, uint64_t to) {
    while (fallocate(fd, 0, from, to - from))
        if (errno != EINTR) return false;
    return true;
}

static void vacate(pool *p, block b) {
    uint64_t end = b.offset + block_size(b.length);
    if (p->punches) punch(p->fd, b.offset, end);
    ranges_add(&p->vacant, b.offset, end);
}

static void truncate_vacant_tail(pool *p) {
    if (p->punches || !p->vacant.count) return;
    range tail = p->vacant.items[p->vacant.count - 1];
    if (tail.to == LAST_OFFSET && tail.from < p->top && !ftruncate(p->fd, tail.from))
        p->top = p->file_size = tail.from;
}

/* Reused where it is, such a block would keep the file long, and all pages beneath it alive. */
static bool should_move_down(pool *p, block b) {
    return !p->punches && ranges_find(&p->vacant, block_size(b.length), b.offset) < b.offset;
}

static char *map_segment(pool *p, int order, int sharing) {
    uint64_t size = 1ULL << order;
    char *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_NORESERVE, p->fd, size);
    if (mapped == MAP_FAILED) return NULL;
    madvise(mapped, size, MADV_DONTDUMP);
    return mapped;
}

static char *locate(pool *p, uint64_t offset) {
    int order = floor_order(offset);
    if (!p->segments[order] && !(p->segments[order] = map_segment(p, order, MAP_SHARED)))
        return NULL;
    return p->segments[order] + (offset - (1ULL << order));
}

static void unmap_if_unused(pool *p, int order) {
    if (p->fd >= 0 || p->pins[order]) return;
    if (p->segments[order]) munmap(p->segments[order], 1ULL << order);
    if (p->reserves[order]) munmap(p->reserves[order], 1ULL << order);
    p->segments[order] = p->reserves[order] = NULL;
}

bool pool_make_private(pool *p, block b, private_segment *made) {
    int order = floor_order(b.offset);
    *made = (private_segment){p->segments[order], 1ULL << order};
    if (!p->reserves[order] && !(p->reserves[order] = map_segment(p, order, MAP_PRIVATE)))
        return false;
    char *shared = p->fd >= 0 ? map_segment(p, order, MAP_SHARED)
                              : mremap(made->address, 0, made->size, MREMAP_MAYMOVE);
    if (!shared || shared == MAP_FAILED) return false;
    if (mremap(p->reserves[order], made->size, made->size, MREMAP_MAYMOVE | MREMAP_FIXED,
               made->address) == MAP_FAILED)
        return munmap(shared, made->size), false;
    p->segments[order] = shared;
    p->reserves[order] = NULL;
    return true;
}

bool pool_copy_privately(char *address, uint64_t size) {
    char *first = (char *)((uintptr_t)address & -(uintptr_t)getpagesize()), *end = address + size;
    if (!madvise(first, end - first, POPULATE_WRITE)) return true;
    if (errno != EINVAL) return false;
    for (char *at = first; at < end; at += getpagesize()) /* a write that changes nothing */
        for (char seen = *at; !__atomic_compare_exchange_n(at, &seen, seen, false, __ATOMIC_SEQ_CST,
                                                           __ATOMIC_SEQ_CST);) {
        }
    return true;
}

bool pool_detach(pool *p, block b) {
    if (p->punches) madvise(locate(p, b.offset), block_size(b.length), MADV_REMOVE);
    return p->punches; /* truncating the file would take private pages too */
}

/* A returned block's first bytes hold the offset of the next one, and its own length. */
static void gather_returned(pool *p) {
    if (!atomic_load_explicit(p->returned, memory_order_relaxed)) return;
    int64_t now = now_ns();
    block link;
    for (uint64_t offset = atomic_exchange(p->returned, 0); offset; offset = link.offset) {
        char *address = pool_holds(p, (block){offset, sizeof link}) ? locate(p, offset) : NULL;
        if (!address) return;
        memcpy(&link, address, sizeof link);
        block b = {offset, link.length & ~LACKS_PAGES};
        if (!pool_holds(p, b)) return;
        if (link.length & LACKS_PAGES || should_move_down(p, b)) {
            vacate(p, b);
            continue;
        }
        spare *s = malloc(sizeof *s);
        if (!s) return;
        spare **list = &p->warm[block_order(b.length)];
        *s = (spare){b, now, *list};
        *list = s;
    }
}

int pool_create_file(uint64_t size, uint64_t committed) {
    /* conda's Pythons and compilers are built for a C library that has no memfd_create. */
    int fd = syscall(SYS_memfd_create, "cgraph", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0) return -1;
    if (!fchmod(fd, 0600) && !ftruncate(fd, size) && allocate(fd, 0, committed) &&
        (!can_punch(fd) || !fcntl(fd, ADD_SEALS, SEAL_SHRINK)))
        return fd;
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}

void pool_init(pool *p, int fd, _Atomic uint64_t *returned, uint64_t reserved) {
    uint64_t first = reserved > FIRST_OFFSET ? reserved : FIRST_OFFSET;
    *p = (pool){
        .fd = fd, .returned = returned, .punches = can_punch(fd), .first = first, .top = first};
}

bool pool_take(pool *p, block *b, uint64_t *committed) {
    errno = ENOMEM;
    if (b->length >> (POOL_ORDERS - 2)) return false;
    gather_returned(p);
    int order = block_order(b->length);
    spare *s = p->warm[order];
    if (s) {
        b->offset = s->block.offset;
        *committed = s->block.length;
        p->warm[order] = s->next;
        free(s);
        return true;
    }
    if (!p->vacant.items && !ranges_add(&p->vacant, p->first, LAST_OFFSET)) return false;
    b->offset = ranges_find(&p->vacant, 1ULL << order, LAST_OFFSET);
    uint64_t end = b->offset + (1ULL << order);
    if (end > LAST_OFFSET || !locate(p, b->offset) || !ranges_remove(&p->vacant, b->offset, end))
        return false;
    if (end > p->top) p->top = end;
    *committed = 0;
    return true;
}

void pool_untake(pool *p, block b) {
    if (p->fd < 0) return;
    vacate(p, b);
    truncate_vacant_tail(p);
}

/* The first number in a file that a line of `format` gives, or no limit. */
static uint64_t read_limit(const char *path, const char *format, uint64_t unit) {
    FILE *file = fopen(path, "re");
    char line[128];
    unsigned long long number;
    bool found = false;
    while (file && !found && fgets(line, sizeof line, file))
        found = sscanf(line, format, &number) == 1;
    if (file) fclose(file);
    return found ? number * unit : UINT64_MAX;
}

/* A memfd is charged page by page, so asking for too much wakes the OOM killer instead of failing.
 */
static bool could_fit(uint64_t size) {
    return size < CHECKED_BYTES ||
           (size <= read_limit("/proc/meminfo", "MemAvailable: %llu", 1024) &&
            size <= read_limit("/sys/fs/cgroup/memory.max", "%llu", 1));
}

bool pool_commit(pool *p, block b, char *address, uint64_t from, uint64_t to) {
    if (from >= to) return true;
    if (!could_fit(to - from)) return errno = ENOMEM, false;
    from &= ~(uint64_t)(getpagesize() - 1);
    if (!allocate(p->fd, b.offset + from, b.offset + to)) return false;
    madvise(address + from, to - from, POPULATE_WRITE); /* only saves faults, so it may fail */
    return true;
}

bool pool_holds(pool *p, block b) {
    if (b.offset < p->first || (b.offset | b.length) >> POOL_ORDERS) return false;
    if (b.length < sizeof b || b.offset % block_size(b.length)) return false;
    struct stat status;
    if (b.offset + b.length > p->file_size && !fstat(p->fd, &status)) p->file_size = status.st_size;
    return b.offset + b.length <= p->file_size;
}

char *pool_pin(pool *p, block b) {
    char *address = locate(p, b.offset);
    if (address) p->pins[floor_order(b.offset)]++;
    return address;
}

void pool_unpin(pool *p, block b) {
    p->pins[floor_order(b.offset)]--;
    unmap_if_unused(p, floor_order(b.offset));
}

void pool_give_back(pool *p, block b, bool wanted, bool has_pages) {
    char *address = locate(p, b.offset); /* NULL only for a block that could not be pinned */
    if (p->fd < 0) {
        madvise(address, block_size(b.length), MADV_REMOVE);
        return;
    }
    /* If its pages can't be freed here, the other side may yet truncate them as it closes. */
    if (!wanted && punch(p->fd, b.offset, b.offset + block_size(b.length))) return;
    block link = {atomic_load(p->returned), b.length | (has_pages ? 0 : LACKS_PAGES)};
    do {
        if (address)
            memcpy(address, &link, sizeof link);
        else if (pwrite(p->fd, &link, sizeof link, b.offset) != sizeof link)
            return;
    } while (!atomic_compare_exchange_weak(p->returned, &link.offset, b.offset));
}

void pool_trim(pool *p, int64_t cutoff) {
    gather_returned(p);
    for (int order = 0; order < POOL_ORDERS; order++) {
        spare **list = &p->warm[order], *s;
        while (*list && (*list)->since > cutoff)
            list = &(*list)->next;
        while ((s = *list)) {
            *list = s->next;
            vacate(p, s->block);
            free(s);
        }
    }
    truncate_vacant_tail(p);
}

static int by_offset(const void *a, const void *b) {
    uint64_t left = ((const block *)a)->offset, right = ((const block *)b)->offset;
    return (left > right) - (left < right);
}

void pool_keep_only(pool *p, block *kept, size_t count, bool alone) {
    qsort(kept, count, sizeof *kept, by_offset);
    uint64_t from = p->first;
    for (size_t i = 0; i < count; i++) {
        punch(p->fd, from, kept[i].offset);
        from = kept[i].offset + block_size(kept[i].length);
    }
    if (!punch(p->fd, from, LAST_OFFSET) && alone) (void)!ftruncate(p->fd, from);
}

static void free_spares(spare **list) {
    for (spare *s; (s = *list); free(s))
        *list = s->next;
}

void pool_close(pool *p) {
    for (int order = 0; p->fd >= 0 && order < POOL_ORDERS; order++)
        if (p->pins[order] && !p->reserves[order])
            p->reserves[order] = map_segment(p, order, MAP_PRIVATE);
    if (p->fd >= 0) close(p->fd);
    p->fd = -1;
    ranges_clear(&p->vacant);
    for (int order = 0; order < POOL_ORDERS; order++) {
        free_spares(&p->warm[order]);
        unmap_if_unused(p, order);
    }
}
