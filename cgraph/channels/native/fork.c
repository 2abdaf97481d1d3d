/* A child shares all that is mapped as shared. So before a fork, each block that a value holds gets
   private pages at the same address. That costs one copy, however many forks follow. */
#include "buffer.h"

#include <sys/mman.h>

typedef struct forked {
    private_segment segment;
    size_t buffers;
} forked;

static void make_segment_private(Pool *pool, block b) {
    forked *made = calloc(1, sizeof *made);
    if (!made || !pool_make_private(&pool->pool, b, &made->segment)) return free(made);
    Buffer *each;
    LIST_FOREACH(each, &pool->buffers, among_pools) {
        if (each->data < made->segment.address ||
            each->data >= made->segment.address + made->segment.size)
            continue;
        each->mapping = made;
        made->buffers++;
    }
}

static bool detach(Buffer *whole) {
    bool copied = whole->has_holes || pool_copy_privately(whole->data, whole->block.length);
    Buffer *part;
    TAILQ_FOREACH(part, &whole->parts,
                  among_parts) /* filling the holes would take their memory again */
    copied = copied && (!whole->has_holes || pool_copy_privately(part->data, part->size));
    return copied && pool_detach(&whole->pool->pool, whole->block);
}

void blocks_detach(Pool *pool) {
    Buffer *each;
    LIST_FOREACH(each, &pool->buffers, among_pools) {
        if (!each->owned || each->is_in_transit || each->is_detached) continue;
        if (!each->mapping) make_segment_private(pool, each->block);
        each->is_detached = each->mapping && detach(each);
        if (each->is_detached) continue;
        each->owned =
            false; /* the child may go on reading the file, so the block must stay as it is */
        pool->has_lent = true;
    }
}

void block_unmap(Buffer *buffer) {
    forked *mapping = buffer->mapping;
    if (--mapping->buffers) {
        madvise(buffer->data, buffer->block.length, MADV_DONTNEED);
        return;
    }
    munmap(mapping->segment.address, mapping->segment.size);
    free(mapping);
}
