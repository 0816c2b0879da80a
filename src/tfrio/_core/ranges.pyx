"""Reads the records that start in ranges of bytes, and checks both checksums of each.

Compiled so that a thread can read many ranges, or many single records, without taking the GIL in
between. It only tells good ranges from bad ones: the caller reads a bad one again, record by
record, to say what is wrong with it.

A large bytes value can be read straight into the object that the user will get. Its place in the
record is then left unread, as a hole, and only its address is used.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memmove

from .framing cimport HEADER, OVERHEAD, extend_crc, first_header, is_header, masked, payload_crcs
from .memory cimport Growable, append, data_of, empty, release, reserve, to_array
from .wire cimport MAX_RECORD, Cursor, Span, load32, load64, read_varint

import mmap

import numpy as np


cdef extern from "files.h" nogil:
    bint HAS_PREAD
    int file_open(const char* path)
    bint file_read(int file, uint8_t* out, int64_t size, int64_t offset)
    bint file_close(int file, int64_t size, int64_t modified)


READS_FILES = HAS_PREAD
LARGE_VALUE_BYTES = LARGE

cdef object BYTE = np.dtype(np.uint8)
cdef object INT64 = np.dtype(np.int64)
cdef object SPAN = np.dtype("V16")

cdef enum:
    LARGE = 1 << 15
    PEEK = 1 << 10    # the first read of a record that may hold a large value
    STEP = 1 << 18    # the largest read, so that its records are checked while they are cached
    TINY = 8          # payloads are tiny if they are shorter than this
    GROUP = 24        # records whose checksums are computed together

cdef struct Source:
    const char* path  # NULL if Python reads it
    int64_t size
    int64_t modified

cdef struct Range:
    int64_t source, low, high
    int64_t start     # of the first record, or SEARCH

cdef struct Found:
    int64_t first     # the index of its first record
    int64_t count     # -1 if the range is bad
    int64_t shift     # from an offset in the buffer to the one in the file
    int64_t digest    # of its payloads' checksums

cdef struct Hole:
    int64_t range, record
    int64_t at, size  # in the buffer
    uint8_t* value


@cython.final
cdef class RangeReader:
    cdef Growable data, starts, ends, holes, sources, keys
    cdef list readers
    cdef object error
    cdef const Source* source
    cdef int file
    cdef int64_t number, shift, limit, ahead, margin
    cdef bint exact

    def __dealloc__(self):
        release(&self.data)
        release(&self.starts)
        release(&self.ends)
        release(&self.holes)
        release(&self.sources)
        release(&self.keys)

    cdef bint read_by_python(self, uint8_t* out, int64_t size, int64_t offset) noexcept with gil:
        cdef const uint8_t[::1] given
        if self.error is not None:
            return False
        try:
            for given in self.readers[self.source - <Source*>self.sources.data](offset, size):
                if given.shape[0] > size:
                    return False
                if given.shape[0]:
                    memcpy(out, &given[0], given.shape[0])
                out, size = out + given.shape[0], size - given.shape[0]
        except BaseException as error:
            self.error = error
        return size == 0

    cdef bint read(self, uint8_t* out, int64_t size, int64_t offset) noexcept nogil:
        if self.source.path == NULL:
            return self.read_by_python(out, size, offset)
        return self.file >= 0 and file_read(self.file, out, size, offset)

    cdef void use(self, const Source* source, Found* found, const Range* ranges) noexcept nogil:
        """Go on to this source. If the last has changed, all that came from it is bad."""
        cdef int64_t i = self.number - 1
        if source == self.source:
            return
        if self.file >= 0 and not file_close(self.file, self.source.size, self.source.modified):
            while i >= 0 and <Source*>self.sources.data + ranges[i].source == self.source:
                found[i].count = -1
                i -= 1
        self.source = source
        self.file = file_open(source.path) if source != NULL and source.path != NULL else -1

    cdef inline bint have(self, int64_t end) noexcept nogil:
        """Fill the buffer up to `end`, and some way beyond it."""
        cdef int64_t size = self.data.size
        if end <= size:
            return True
        if end > self.source.size - self.shift:
            return False
        end = max(end, min(size + self.ahead, self.limit - self.shift))
        self.ahead = min(4 * self.ahead, STEP)
        if not reserve(&self.data, end - size):
            return False
        self.data.size = end
        return self.read(self.data.data + size, end - size, size + self.shift)

    cdef int64_t search(self, int64_t low, int64_t high) noexcept nogil:
        """Where the first header in the range starts; `high` if there is none, -1 on failure."""
        cdef int64_t found, size, step = 4 * PEEK, base = self.data.size
        while low < high:
            size = min(min(step, high - low) + HEADER - 1, self.source.size - low)
            if not (reserve(&self.data, size) and self.read(self.data.data + base, size, low)):
                return -1
            found = first_header(self.data.data + base, size)
            if found >= 0:
                memmove(self.data.data + base, self.data.data + base + found, size - found)
                self.data.size += size - found
                return low + found
            low, step = low + step, LARGE
        return high

    cdef bint field_at(self, int64_t* at, int64_t end, uint8_t tag, int64_t* stop) noexcept nogil:
        """Step into the field at `at`, if it has this tag and lies before `end`."""
        cdef uint64_t size
        cdef Cursor cursor
        if at[0] >= end or not self.have(min(at[0] + 6, end)) or self.data.data[at[0]] != tag:
            return False
        cursor = Cursor(self.data.data + at[0] + 1, self.data.data + min(at[0] + 6, end))
        if not read_varint(&cursor, &size, 5):
            return False
        at[0] = cursor.at - self.data.data
        stop[0] = at[0] + size
        return stop[0] <= end

    cdef bint is_wanted(self, int64_t at, int64_t end) noexcept nogil:
        cdef const Span* keys = <Span*>self.keys.data
        cdef int64_t i
        for i in range(self.keys.size // sizeof(Span)):
            if keys[i].size == end - at and self.have(end):
                if memcmp(keys[i].start, self.data.data + at, end - at) == 0:
                    return True
        return False

    cdef void leave_holes(self, int64_t at, int64_t end) noexcept nogil:
        """Walk an Example as far as it is laid out as usual, and pass over its large values."""
        cdef int64_t stop, entry_end
        cdef Hole hole = Hole(self.number, self.starts.size // 8, 0, 0, NULL)
        if not self.field_at(&at, end, 0x0a, &end):
            return
        while self.field_at(&at, end, 0x0a, &entry_end):
            if entry_end - at > LARGE and self.field_at(&at, entry_end, 0x0a, &stop):
                if self.is_wanted(at, stop):
                    at = stop
                    if not (self.field_at(&at, entry_end, 0x12, &stop) and stop == entry_end):
                        return
                    if not (self.field_at(&at, entry_end, 0x0a, &stop) and stop == entry_end):
                        return
                    while self.field_at(&at, entry_end, 0x0a, &stop):
                        if stop - max(at, self.data.size) >= LARGE:
                            hole.at, hole.size = at, stop - at
                            if not reserve(&self.data, stop - self.data.size):
                                return
                            if not append(&self.holes, &hole, sizeof(Hole)):
                                return
                            self.data.size, self.ahead = stop, PEEK
                        at = stop
            at = entry_end

    cdef bint check(self, const int64_t* offsets, int64_t count) noexcept nogil:
        cdef uint32_t crcs[GROUP]
        cdef int64_t i
        payload_crcs(self.data.data, offsets, count, crcs)
        for i in range(count):
            if crcs[i] != load32(self.data.data + offsets[i + 1] - 4):
                return False
        return True

    cdef bint has_tiny_record(self, int64_t at, int64_t end) noexcept nogil:
        """Whether one starts in [at, end). The lengths are not checked, since no record is kept."""
        cdef uint64_t length
        self.limit = min(end + self.shift + HEADER, self.source.size)
        self.ahead = STEP
        while at < end and at + self.shift < self.source.size:
            if not self.have(at + HEADER):
                return True
            length = load64(self.data.data + at)
            if length < TINY or length > MAX_RECORD:
                return True
            at += length + OVERHEAD
        return False

    cdef bint read_range(self, Range wanted, Found* found) noexcept nogil:
        cdef int64_t offsets[GROUP + 1]
        cdef int64_t end, holes, waiting = 0, at = self.data.size
        cdef uint64_t length = 0
        cdef uint32_t length_crc = 0
        cdef uint32_t crcs[GROUP]
        cdef uint32_t digest = 0
        cdef bint lifts = self.keys.size and self.source.path != NULL
        cdef int64_t start = wanted.start
        if start < 0:
            start = self.search(wanted.low, wanted.high)
        found.shift = self.shift = start - at
        if start < 0 or start >= wanted.high:
            return start >= 0
        self.limit = min(wanted.high + (0 if self.exact else 4 * PEEK), self.source.size)
        self.ahead = PEEK if lifts else STEP
        offsets[0] = at
        while at + self.shift < self.source.size:
            if at + self.shift >= wanted.high and self.exact:
                break
            if not self.have(at + HEADER):
                return False
            if not length or load64(self.data.data + at) != length or (
                load32(self.data.data + at + 8) != length_crc
            ):
                if not is_header(self.data.data + at):
                    return False
                length, length_crc = load64(self.data.data + at), load32(self.data.data + at + 8)
            if at + self.shift >= wanted.high:
                if self.has_tiny_record(at, wanted.high + self.margin - self.shift):
                    return False
                break
            end, holes = at + length + OVERHEAD, self.holes.size
            if end > self.source.size - self.shift:
                return False
            if lifts and length > LARGE:
                self.leave_holes(at + HEADER, end - 4)
            if not self.have(end):
                return False
            if not (append(&self.starts, &at, 8) and append(&self.ends, &end, 8)):
                return False
            crcs[found.count % GROUP] = load32(self.data.data + end - 4)
            found.count += 1
            if found.count % GROUP == 0:
                digest = extend_crc(digest, <uint8_t*>crcs, 4 * GROUP)
            at = end
            if self.holes.size == holes:  # otherwise it is checked once its holes are filled
                waiting += 1
                offsets[waiting] = end
            if waiting == GROUP or self.holes.size != holes:
                if not self.check(offsets, waiting):
                    return False
                waiting, offsets[0] = 0, end
        found.digest = extend_crc(digest, <uint8_t*>crcs, 4 * (found.count % GROUP))
        self.data.size = at
        return self.check(offsets, waiting) and (not self.exact or at + self.shift == wanted.high)

    cdef void read_all(self, const Range* ranges, Found* found, int64_t count) noexcept nogil:
        cdef int64_t i, size, holes, expected = 0
        for i in range(count):
            expected += ranges[i].high - ranges[i].low
        reserve(&self.data, expected + (0 if self.exact else expected // 8 + STEP))
        for i in range(count):
            self.number = i
            self.use(<Source*>self.sources.data + ranges[i].source, found, ranges)
            size, holes = self.data.size, self.holes.size
            found[i] = Found(self.starts.size // 8, 0, 0, 0)
            if not self.read_range(ranges[i], &found[i]):
                found[i].count = -1
                self.starts.size = self.ends.size = 8 * found[i].first
                self.data.size, self.holes.size = size, holes
        self.number = count
        self.use(NULL, found, ranges)

    cdef void fill_holes(self, const Range* ranges, Found* found, int64_t count) noexcept nogil:
        """Read the large values, and check their records."""
        cdef const Hole* holes = <Hole*>self.holes.data
        cdef int64_t i, end, done, size, at = 0, total = self.holes.size // sizeof(Hole)
        cdef uint32_t crc = 0
        cdef Hole hole
        for i in range(total):
            hole = holes[i]
            self.number = hole.range
            self.use(<Source*>self.sources.data + ranges[hole.range].source, found, ranges)
            if i == 0 or holes[i - 1].record != hole.record:
                at, crc = (<int64_t*>self.starts.data)[hole.record] + HEADER, 0
            crc = extend_crc(crc, self.data.data + at, hole.at - at)
            done = 0
            while done < hole.size and found[hole.range].count >= 0:
                size = min(hole.size - done, STEP)
                if not self.read(hole.value + done, size, hole.at + done + found[hole.range].shift):
                    found[hole.range].count = -1
                crc = extend_crc(crc, hole.value + done, size)
                done += size
            at = hole.at + hole.size
            if i + 1 == total or holes[i + 1].record != hole.record:
                end = (<int64_t*>self.ends.data)[hole.record] - 4
                crc = extend_crc(crc, self.data.data + at, end - at)
                if masked(crc) != load32(self.data.data + end):
                    found[hole.range].count = -1
        self.number = count
        self.use(NULL, found, ranges)

    cdef object take_data(self):
        """The buffer. If it is mostly holes, a copy in fresh pages, where they take no memory."""
        cdef const Hole* holes = <Hole*>self.holes.data
        cdef int64_t i, at = 0, unread = 0, count = self.holes.size // sizeof(Hole)
        for i in range(count):
            unread += holes[i].size
        if unread < max(STEP, self.data.size * 3 // 4):
            return to_array(&self.data, BYTE)
        data = np.frombuffer(mmap.mmap(-1, self.data.size, mmap.MAP_PRIVATE), BYTE)
        cdef uint8_t* out = <uint8_t*>data_of(data, 1, self.data.size)
        with nogil:
            for i in range(count):
                memcpy(out + at, self.data.data + at, holes[i].at - at)
                at = holes[i].at + holes[i].size
            memcpy(out + at, self.data.data + at, self.data.size - at)
        return data


def read_ranges(list sources not None, wanted, bint exact, tuple large_keys=(), int margin=0):
    """See ranges.pyi."""
    cdef int64_t i, count = len(wanted)
    cdef const Range* ranges = <Range*>data_of(wanted, 8, 4 * count)
    cdef RangeReader reader = RangeReader.__new__(RangeReader)
    cdef Source source
    cdef Span span
    cdef bytes text
    reader.file, reader.margin, reader.exact, reader.readers = -1, margin, exact, []
    for origin, size, modified in sources:
        source = Source(NULL, size, modified)
        if isinstance(origin, bytes):
            source.path = PyBytes_AS_STRING(origin)
        reader.readers.append(origin)
        if not append(&reader.sources, &source, sizeof(Source)):
            raise MemoryError
    for text in large_keys:
        span = Span(<const uint8_t*>text, len(text))
        if not append(&reader.keys, &span, sizeof(Span)):
            raise MemoryError
    for i in range(count):
        if not 0 <= ranges[i].source < len(sources) or not (
            0 <= ranges[i].low <= ranges[i].high <= sources[ranges[i].source][1] < 1 << 56
            and (ranges[i].start == -1 or ranges[i].low <= ranges[i].start <= ranges[i].high)
        ):
            raise ValueError("a range lies outside its file")

    results = empty(4 * count, INT64)
    cdef Found* found = <Found*>data_of(results, 8, 4 * count)
    with nogil:
        reader.read_all(ranges, found, count)
    cdef Hole* holes = <Hole*>reader.holes.data
    cdef list values = []
    for i in range(reader.holes.size // sizeof(Hole)):
        values.append(PyBytes_FromStringAndSize(NULL, holes[i].size))
        holes[i].value = <uint8_t*>PyBytes_AS_STRING(values[i])
    if values:
        with nogil:
            reader.fill_holes(ranges, found, count)
    if reader.error is not None:
        error, reader.error = reader.error, None
        raise error

    data = reader.take_data()
    cdef const uint8_t* base = <uint8_t*>data_of(data, 1, len(data))
    large = {}
    for i in range(len(values)):
        large[<size_t>(base + holes[i].at)] = values[i]
    cdef int64_t records = reader.starts.size // 8
    cdef const int64_t* starts = <int64_t*>reader.starts.data
    cdef const int64_t* ends = <int64_t*>reader.ends.data
    payloads = empty(records, SPAN)
    cdef Span* spans = <Span*>data_of(payloads, sizeof(Span), records)
    for i in range(records):
        spans[i] = Span(base + starts[i] + HEADER, ends[i] - starts[i] - OVERHEAD)
    return (
        data,
        to_array(&reader.starts, INT64),
        to_array(&reader.ends, INT64),
        payloads,
        results.reshape(count, 4),
        large,
    )
