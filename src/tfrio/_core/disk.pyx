"""Read a planned list of places in files, and keep the disk's queue full while doing so.

Compiled so that a thread makes thousands of reads without taking the GIL in between.

A cached file is simply read. A read that is too slow to have come from memory shows that the disk
is involved, and the system is then told of the places that come next: a few at first, and four
times as many after each further wait. So a stray delay costs a few hints, and a cold file is soon
read with every place in the queue at once.
"""

from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from .memory cimport append, data_of, release, reserve
from .wire cimport Span


cdef extern from "disk.h" nogil:
    bint HAS_PREAD
    int file_open(const char* path)
    bint file_read(int file, uint8_t* out, int64_t size, int64_t offset)
    int64_t file_scatter(int file, const Span* parts, int count, int64_t offset)
    bint file_is(int file, int64_t size, int64_t modified)
    void file_advise(int file, int64_t size, int64_t offset)
    void file_close(int file)
    int64_t nanoseconds()
    int64_t thread_waits()


READS_FILES = HAS_PREAD

cdef enum:
    FIRST_WINDOW = 32
    HINT_BYTES = 1 << 18    # Linux cuts a hint short at the device's largest request
    HINT_GAP = 1 << 14      # a disk reads this much in the time of one more request
    JOINED_GAP = 1 << 11    # copying this much costs less than one more system call
    JOINED_BYTES = 1 << 16

cdef int64_t patience = 20_000  # nanoseconds for a read from memory, and one more for two bytes
cdef int64_t hinted_bytes = 0


def set_patience(int64_t value):
    """Change when a read counts as slow, for tests. Return the old value, and the bytes hinted."""
    global patience, hinted_bytes
    result = patience, hinted_bytes
    patience, hinted_bytes = value, 0
    return result


def is_on_disk(int file, int64_t offset):
    """Tell whether the byte at this offset of an open file had to be waited for."""
    cdef uint8_t byte
    cdef int64_t waited
    with nogil:
        waited = -nanoseconds()
        file_read(file, &byte, 1, offset)
        waited += nanoseconds()
    return waited > patience


cdef class Disk:
    """One call's reads. It takes `add_source` and `plan`, and then `turn_to` and `read`."""

    def __cinit__(self):
        self.file, self.given, self.window = -1, [], FIRST_WINDOW

    def __dealloc__(self):
        release(&self.sources)
        release(&self.places)
        release(&self.joined)

    cdef int add_source(self, tuple source, object table, bint is_index) except -1:
        origin, size, modified = source
        cdef Source added = Source(NULL, size, modified, NULL, 0, is_index)
        if not 0 <= added.size < 1LL << 56:
            raise ValueError("a file's size is out of range")
        if isinstance(origin, bytes):
            added.path = PyBytes_AS_STRING(origin)
        if table is not None:
            added.words = table.size
            added.table = <int64_t*>data_of(table, 8, added.words)
        self.given.append((origin, table))
        if not append(&self.sources, &added, sizeof(Source)):
            raise MemoryError
        return 0

    cdef bint plan(self, int64_t source, int64_t offset, int64_t size) noexcept nogil:
        """Note the next bytes that will be wanted. They must lie inside the file."""
        cdef Place place = Place(source, offset, size)
        return append(&self.places, &place, sizeof(Place))

    cdef bint turn_to(self, int64_t place) noexcept nogil:
        """Go to a planned place, or finish at -1. False if the last file changed as it was read."""
        cdef const Source* source = NULL
        cdef bint good = True
        if place >= 0:
            source = <Source*>self.sources.data + (<Place*>self.places.data)[place].source
        self.current = place
        if source != self.source:
            if self.file >= 0:
                good = file_is(self.file, self.source.size, self.source.modified)
                file_close(self.file)
            self.source, self.joined.size = source, 0
            self.file = file_open(source.path) if source != NULL and source.path != NULL else -1
        return good

    cdef bint read(self, uint8_t* out, int64_t size, int64_t offset) noexcept nogil:
        """Read bytes of the current file. Small places that lie close together share one read."""
        cdef int64_t end = offset + size
        if size == 0:
            return True
        if self.source.path == NULL:
            return read_by_python(self, out, size, offset)
        if not self.joined_offset <= offset <= self.joined_offset + self.joined.size - size:
            if size <= JOINED_GAP:
                join_places(self, self.current, offset, &end, JOINED_GAP, JOINED_BYTES)
            if end == offset + size:
                return read_and_advise(self, out, size, offset)
            self.joined.size = 0
            if not reserve(&self.joined, JOINED_BYTES):
                return False
            if not read_and_advise(self, self.joined.data, end - offset, offset):
                return False
            self.joined_offset, self.joined.size = offset, end - offset
        memcpy(out, self.joined.data + (offset - self.joined_offset), size)
        return True

    cdef bint scatter(self, const Span* parts, int count, int64_t offset) noexcept nogil:
        """Read consecutive bytes into several buffers, in one call where the system can."""
        cdef int64_t i, size = 0, started = nanoseconds()
        for i in range(count):
            size += parts[i].size
        if count > 1 and self.file >= 0 and file_scatter(self.file, parts, count, offset) == size:
            advise_if_slow(self, started, size)
            return True
        for i in range(count):
            if not self.read(<uint8_t*>parts[i].start, parts[i].size, offset):
                return False
            offset += parts[i].size
        return True

    cdef int raise_error(self) except -1:
        """Raise what a source's function raised, if anything."""
        error, self.error = self.error, None
        if error is not None:
            raise error
        return 0


cdef bint read_by_python(Disk disk, uint8_t* out, int64_t size, int64_t offset) noexcept with gil:
    cdef const uint8_t[::1] given
    try:
        for given in disk.given[disk.source - <Source*>disk.sources.data][0](offset, size):
            if given.shape[0] > size:
                return False
            if given.shape[0]:
                memcpy(out, &given[0], given.shape[0])
            out, size = out + given.shape[0], size - given.shape[0]
    except BaseException as error:
        disk.error = error
        return False
    return size == 0


cdef int64_t join_places(
    Disk disk, int64_t first, int64_t start, int64_t* end, int64_t gap, int64_t most
) noexcept nogil:
    """Move `end` over the small places that closely follow. Return the first that is left."""
    cdef const Place* places = <Place*>disk.places.data
    cdef int64_t i = first + 1, count = disk.places.size // sizeof(Place)
    while (
        i < count
        and places[i].source == places[first].source
        and start <= places[i].offset <= end[0] + gap
        and places[i].size <= min(gap, start + most - places[i].offset)
    ):
        end[0] = max(end[0], places[i].offset + places[i].size)
        i += 1
    return i


cdef bint read_and_advise(Disk disk, uint8_t* out, int64_t size, int64_t offset) noexcept nogil:
    cdef int64_t started = nanoseconds()
    if disk.file < 0 or not file_read(disk.file, out, size, offset):
        return False
    advise_if_slow(disk, started, size)
    return True


cdef void advise_if_slow(Disk disk, int64_t started, int64_t size) noexcept nogil:
    """After a read that had to wait, tell the system of the next window of places, and widen it."""
    global hinted_bytes
    if nanoseconds() - started - size // 2 <= patience:
        return
    cdef int64_t waits = thread_waits()
    if waits and waits == disk.waits and patience >= 0:  # only a page fault, or an interrupt
        return
    disk.waits = waits
    cdef const Place* places = <Place*>disk.places.data
    cdef const Source* source
    cdef const Source* opened = NULL
    cdef int64_t start, end, hints = 0, count = disk.places.size // sizeof(Place)
    cdef int file = -1
    disk.advised = max(disk.advised, disk.current)
    while disk.advised < count and hints < disk.window:
        source = <Source*>disk.sources.data + places[disk.advised].source
        start = places[disk.advised].offset
        end = start + places[disk.advised].size
        disk.advised = join_places(disk, disk.advised, start, &end, HINT_GAP, HINT_BYTES)
        if source != opened:
            if file >= 0:
                file_close(file)
            opened, file = source, file_open(source.path) if source.path != NULL else -1
        hinted_bytes += end - start
        while file >= 0 and start < end:
            file_advise(file, min(end - start, HINT_BYTES), start)
            start, hints = start + HINT_BYTES, hints + 1
    if file >= 0:
        file_close(file)
    disk.window = min(4 * disk.window, 1 << 20)
