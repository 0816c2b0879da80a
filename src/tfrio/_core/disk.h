/* Reading a local file without the GIL. Where there is no pread, Python does the reading. */
#ifndef TFRIO_DISK_H
#define TFRIO_DISK_H

#include <stdint.h>

/* Reads consecutive bytes into (address, size) pairs, and returns how many it got. */
#ifdef __linux__
#include <sys/resource.h>
#include <sys/uio.h>
#define file_scatter(file, parts, count, offset) preadv(file, (struct iovec *)parts, count, offset)

/* A number that grows whenever this thread sleeps, or asks a disk for data; 0 if it is unknown. */
static inline int64_t thread_waits(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_nvcsw + usage.ru_inblock;
}
#else
#define file_scatter(file, parts, count, offset) (-1)
#define thread_waits() 0
#endif

#ifdef _WIN32
#define HAS_PREAD 0
static inline int file_open(const char *path) { return -1; }
static inline int file_read(int file, uint8_t *out, int64_t size, int64_t offset) { return 0; }
static inline int file_is(int file, int64_t size, int64_t modified) { return 0; }
static inline void file_advise(int file, int64_t size, int64_t offset) {}
static inline void file_close(int file) {}
static inline int64_t nanoseconds(void) { return 0; }

#else
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define HAS_PREAD 1
#define file_close close
#ifdef __APPLE__
#define MODIFIED(found) (found).st_mtimespec
#else
#define MODIFIED(found) (found).st_mtim
#endif

static inline int file_open(const char *path) {
    int file;
    do file = open(path, O_RDONLY | O_CLOEXEC); while (file < 0 && errno == EINTR);
    return file;
}

/* Whether all the bytes were there. */
static inline int file_read(int file, uint8_t *out, int64_t size, int64_t offset) {
    while (size > 0) {
        ssize_t count = pread(file, out, size < 1 << 30 ? size : 1 << 30, offset);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return 0;
        out += count, size -= count, offset += count;
    }
    return 1;
}

/* Whether the file still has this size, and this time of modification in nanoseconds. */
static inline int file_is(int file, int64_t size, int64_t modified) {
    struct stat found;
    return fstat(file, &found) == 0 && found.st_size == size &&
           (uint64_t)MODIFIED(found).tv_sec * 1000000000 + MODIFIED(found).tv_nsec ==
               (uint64_t)modified;
}

/* Has the system start to fetch these bytes, and does not wait for them. */
static inline void file_advise(int file, int64_t size, int64_t offset) {
#ifdef __APPLE__
    struct radvisory range = {offset, (int)size};
    fcntl(file, F_RDADVISE, &range);
#else
    posix_fadvise(file, offset, size, POSIX_FADV_WILLNEED);
#endif
}

static inline int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}
#endif

#endif
