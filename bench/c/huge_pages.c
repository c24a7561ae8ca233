// Tunes the driver's own checkpoint, so that the benchmark compares with it at its best.
//
// The driver stages GPU memory in one large anonymous MAP_POPULATE mapping, which gets small pages where transparent
// huge pages are on "madvise". While the file named by GPUNAP_BENCH_HUGE_PAGES exists, this preload asks for huge ones.
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LARGE (64ul << 20)

static int wanted(size_t size, int flags) {
    const int staging = MAP_ANONYMOUS | MAP_POPULATE;
    if (size < LARGE || (flags & staging) != staging) return 0;
    const char *flag = getenv("GPUNAP_BENCH_HUGE_PAGES");
    int saved = errno, exists = flag && access(flag, F_OK) == 0;
    errno = saved;
    return exists;
}

void *mmap(void *hint, size_t size, int protection, int flags, int fd, off_t offset) {
    int huge = wanted(size, flags) && (protection & PROT_WRITE);
    if (huge) flags &= ~MAP_POPULATE;
    char *start = (char *)syscall(SYS_mmap, hint, size, (long)protection, (long)flags, (long)fd, offset);
    if (huge && start != MAP_FAILED) {
        madvise(start, size, MADV_HUGEPAGE);
        for (size_t at = 0; at < size; at += 4096) ((volatile char *)start)[at] = 0;
    }
    return start;
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));
