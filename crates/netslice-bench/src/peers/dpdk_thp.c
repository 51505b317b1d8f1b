/* Preloaded into DPDK's programs, to put their memory on transparent huge pages (THP).
 *
 * With --no-huge, the EAL maps its heap from a memfd named "nohuge". Most kernels are set to give a
 * memfd no THP. If memfd_create fails, the EAL maps anonymous memory over a range that it reserved
 * earlier. This library makes the call fail, and advises the kernel about that mapping as netslice
 * does about its own pools. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool heap_is_next;

int memfd_create(const char *name, unsigned flags)
{
    if (strcmp(name, "nohuge") != 0)
        return syscall(SYS_memfd_create, name, flags);
    heap_is_next = true;
    errno = ENOSYS;
    return -1;
}

void *mmap(void *address, size_t len, int protection, int flags, int file, off_t offset)
{
    void *mapped = (void *)syscall(SYS_mmap, address, len, protection, flags, file, offset);
    if (heap_is_next && mapped != MAP_FAILED && (flags & MAP_FIXED) && (protection & PROT_WRITE)) {
        heap_is_next = false;
        madvise(mapped, len, MADV_HUGEPAGE);
    }
    return mapped;
}

/* A DPDK that was built with large-file support calls this name. */
void *mmap64(void *address, size_t len, int protection, int flags, int file, off64_t offset)
{
    return mmap(address, len, protection, flags, file, offset);
}
