"""Read records from files, and check both checksums of each.

Compiled so that a thread can read many ranges, and decode them, without taking the GIL in between.
It only tells good records from bad ones: the caller reads a bad one again to name the damage.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memmove

from .disk cimport Disk, Source
from .framing cimport HEADER, OVERHEAD, extend_crc, first_header, is_header, payload_crcs
from .memory cimport Growable, data_of, empty, release, reserve, to_array
from .wire cimport Span, load32, load64

import numpy as np

cdef object BYTE = np.dtype(np.uint8)
cdef object INT64 = np.dtype(np.int64)
cdef object SPAN = np.dtype("V16")

cdef enum:
    READ_BYTES = 1 << 18    # few enough that the records are checked while they are in the cache
    SEARCH_BYTES = 1 << 13
    GROUP = 24              # records whose checksums are computed together
    FEWEST_HANDED = 32      # records for a consumer, which works on that many at a time

# The records that start in [low, high) of a file. Only those from `skip` to `stop` are wanted.
cdef struct Range:
    int64_t low, high, skip, stop
    int64_t count  # that must fill the range exactly, or -1 if that is not known
    const int64_t* bounds  # the index's rows for these records, or NULL

cdef struct Extent:
    int64_t source, first, stop

cdef struct Result:
    int64_t first, shift, digest


cdef class Consumer:
    """Takes records as they are read. Each method returns False to give up."""

    cdef bint expect(self, int64_t count, int64_t nbytes) noexcept nogil:
        return False

    cdef bint take(self, const Span* records, int64_t count) noexcept nogil:
        return False


cdef int64_t last_up_to(
    const int64_t* table, int64_t stride, int64_t low, int64_t high, int64_t number
) noexcept nogil:
    """Find the last of these rows of a sorted table whose record is not after this one."""
    cdef int64_t middle
    while high - low > 1:
        middle = (low + high) // 2
        if table[stride * middle] <= number:
            low = middle
        else:
            high = middle
    return low


cdef bint locate(const Source* source, Extent extent, Range* found) noexcept nogil:
    """Find the bytes that hold some records. Return False if the file does not have them."""
    # Its rows are (start, end) in an index, and (number, offset) in a cell table.
    cdef const int64_t* table = source.table
    cdef int64_t first = extent.first, stop = extent.stop
    cdef int64_t low, high, base = first, count = stop - first, rows = source.words // 2
    if not 0 <= first < stop or rows < 1:
        return False
    if source.is_index:
        if stop > rows:
            return False
        low, high = table[2 * first], table[2 * stop - 1]
    else:
        low = last_up_to(table, 2, 0, rows, first)
        high = last_up_to(table, 2, 0, rows, stop - 1) + 1
        if high == rows or not 0 <= table[2 * low] <= first:
            return False
        base, count = table[2 * low], table[2 * high] - table[2 * low]
        low, high = table[2 * low + 1], table[2 * high + 1]
    found[0] = Range(low, high, first - base, stop - base, count, NULL)
    if source.is_index:
        found.bounds = table + 2 * first
    return 0 <= low <= high <= source.size and stop - base <= count <= (high - low) // OVERHEAD


@cython.final
cdef class Reader(Disk):
    """One call's buffers, and its place in the current file."""

    cdef Growable data, ranges
    cdef Growable records  # spans, which hold offsets in `data` until they are handed over
    cdef Consumer consumer
    cdef int64_t shift     # from an offset in `data` to the one in the file
    cdef int64_t handed    # the size of `data` when the consumer last took records
    cdef int64_t waiting   # records whose payloads have not been checked yet
    cdef int64_t edges[GROUP + 1]
    cdef uint32_t digest

    def __dealloc__(self):
        release(&self.data)
        release(&self.ranges)
        release(&self.records)

    cdef bint extend(self, int64_t size, int64_t offset) noexcept nogil:
        """Append bytes of the file to the buffer."""
        if not reserve(&self.data, size):
            return False
        self.data.size += size
        return self.read(self.data.data + self.data.size - size, size, offset)

    cdef bint check_waiting(self) noexcept nogil:
        """Check the payloads of the records that were last noted, and keep them."""
        cdef uint32_t crcs[GROUP]
        cdef int64_t i, count = self.waiting
        cdef const int64_t* edges = self.edges
        if not count:
            return True
        if not reserve(&self.records, count * sizeof(Span)):
            return False
        cdef Span* spans = <Span*>(self.records.data + self.records.size)
        payload_crcs(self.data.data, edges, count, crcs)
        for i in range(count):
            if crcs[i] != load32(self.data.data + edges[i + 1] - 4):
                return False
            spans[i].start = <uint8_t*><size_t>(edges[i] + HEADER)
            spans[i].size = edges[i + 1] - edges[i] - OVERHEAD
        self.records.size += count * sizeof(Span)
        self.digest, self.waiting = extend_crc(self.digest, <uint8_t*>crcs, 4 * count), 0
        return True

    cdef bint hand_over(self) noexcept nogil:
        """Turn the records' offsets into addresses, and give them to any consumer."""
        cdef int64_t i, count = self.records.size // sizeof(Span)
        cdef Span* spans = <Span*>self.records.data
        for i in range(count):
            spans[i].start = self.data.data + <size_t>spans[i].start
        if self.consumer is None or not count:
            return True
        self.records.size = 0
        return self.consumer.take(spans, count)

    cdef bint fill(self, int64_t start, int64_t end, int64_t limit) noexcept nogil:
        """Read up to `end` in the file, and on towards `limit`. The record at `start` is next."""
        cdef int64_t unused, filled = self.data.size + self.shift
        if not self.check_waiting():
            return False
        if (
            self.consumer is not None
            and self.data.size - self.handed >= READ_BYTES // 2
            and self.records.size >= FEWEST_HANDED * <int64_t>sizeof(Span)
        ):
            if not self.hand_over():
                return False
            if not self.consumer.keeps_records:
                unused = start - self.shift
                self.data.size, self.shift = self.data.size - unused, start
                memmove(self.data.data, self.data.data + unused, self.data.size)
            self.handed = self.data.size
        if self.source.path != NULL:  # otherwise each read may be a request
            limit = min(limit, filled + READ_BYTES)
        return self.extend(max(end, limit) - filled, filled)

    cdef int64_t search(self, int64_t low, int64_t high) noexcept nogil:
        """Find the first good header in a range. Return `high` if there is none, -1 on failure."""
        cdef int64_t found
        while low < high:
            self.data.size = 0
            found = min(min(SEARCH_BYTES, high - low) + HEADER - 1, self.source.size - low)
            if not self.extend(found, low):
                return -1
            found = first_header(self.data.data, self.data.size)
            if found >= 0:
                return low + found
            low += SEARCH_BYTES
        return high

    cdef bint read_range(self, Range wanted) noexcept nogil:
        cdef int64_t end, seen = 0, at = wanted.low
        cdef int64_t limit = self.source.size if wanted.count < 0 else wanted.high
        cdef uint64_t length = INT64_MAX
        cdef uint32_t length_crc = 0
        cdef const uint8_t* header
        self.shift, self.digest = at - self.data.size, 0
        while at < wanted.high:
            if at + HEADER - self.shift > self.data.size:
                if at + HEADER > limit or not self.fill(at, at + HEADER, wanted.high):
                    return False
            header = self.data.data + (at - self.shift)
            if not seen or load64(header) != length or load32(header + 8) != length_crc:
                if not is_header(header):
                    return False
                length, length_crc = load64(header), load32(header + 8)
            end = at + length + OVERHEAD
            if wanted.bounds and (seen == wanted.count or end != wanted.bounds[2 * seen + 1]):
                return False
            if end - self.shift > self.data.size:
                if end > limit or not self.fill(at, end, wanted.high):
                    return False
            if wanted.skip <= seen < wanted.stop:
                self.edges[self.waiting] = at - self.shift
                self.waiting += 1
                self.edges[self.waiting] = end - self.shift
                if self.waiting == GROUP and not self.check_waiting():
                    return False
            at, seen = end, seen + 1
        return self.check_waiting() and (wanted.count < 0 or seen == wanted.count)

    cdef bint read_all(self, const Extent* extents, Result* results, int64_t count) noexcept nogil:
        cdef const Source* sources = <Source*>self.sources.data
        cdef int64_t i, first = 0, records = 0, nbytes = 0
        if not reserve(&self.ranges, count * sizeof(Range)):
            return False
        cdef Range* ranges = <Range*>self.ranges.data
        for i in range(count):
            if not 0 <= extents[i].source < self.sources.size // <int64_t>sizeof(Source):
                return False
            if not locate(&sources[extents[i].source], extents[i], &ranges[i]):
                return False
            records += ranges[i].stop - ranges[i].skip
            nbytes += ranges[i].high - ranges[i].low
            if nbytes >> 56:
                return False
            if not self.plan(extents[i].source, ranges[i].low, ranges[i].high - ranges[i].low):
                return False
        # All at once, so that the buffer never moves. Pages that stay untouched cost nothing.
        if not reserve(&self.data, nbytes):
            return False
        if self.consumer is None:
            reserve(&self.records, records * sizeof(Span))
        elif not self.consumer.expect(records, nbytes):
            return False
        for i in range(count):
            if not (self.turn_to(i) and self.read_range(ranges[i])):
                return False
            results[i] = Result(first, self.shift, self.digest)
            results[i].shift -= <int64_t>self.data.data  # so that it applies to an address
            first += ranges[i].stop - ranges[i].skip
        return self.hand_over()


def read_records(list files not None, extents, Consumer consumer=None):
    """Read records by number, as files.pyi describes."""
    cdef int64_t count = len(extents)
    cdef const Extent* rows = <Extent*>data_of(extents, 8, 3 * count)
    cdef Reader reader = Reader.__new__(Reader)
    cdef bint good
    reader.consumer = consumer
    for source, table, is_index in files:
        reader.add_source(source, table, is_index)
    results = empty(3 * count, INT64)
    cdef Result* found = <Result*>data_of(results, 8, 3 * count)
    with nogil:
        good = reader.read_all(rows, found, count)
        good &= reader.turn_to(-1)
    reader.raise_error()
    if not good:
        return None
    return to_array(&reader.data, BYTE), to_array(&reader.records, SPAN), results.reshape(count, 3)


def read_range(tuple source not None, int64_t low, int64_t high, bint searches):
    """Read the records that start in a range of bytes, as files.pyi describes."""
    cdef Reader reader = Reader.__new__(Reader)
    cdef bint good
    reader.add_source(source, None, False)
    if not 0 <= low <= high <= source[1]:
        raise ValueError("a range lies outside its file")
    if not reader.plan(0, low, high - low):
        raise MemoryError
    with nogil:
        reader.turn_to(0)
        reserve(&reader.data, high - low + (high - low) // 8)
        if searches:
            low, reader.data.size = reader.search(low, high), 0
        good = low >= 0 and reader.read_range(Range(low, high, 0, INT64_MAX, -1, NULL))
        good &= reader.turn_to(-1) and reader.hand_over()
    reader.raise_error()
    if not good:
        return None
    cdef int64_t i, count = reader.records.size // sizeof(Span)
    cdef const Span* spans = <Span*>reader.records.data
    offsets = empty(count + 1, INT64)
    cdef int64_t* at = <int64_t*>data_of(offsets, 8, count + 1)
    with nogil:
        at[0] = 0
        for i in range(count):
            at[i + 1] = at[i] + spans[i].size + OVERHEAD
    data, payloads = to_array(&reader.data, BYTE), to_array(&reader.records, SPAN)
    return data, payloads, offsets, low, reader.digest


def extents_of(numbers, const int64_t[::1] firsts):
    """Sort record numbers into runs within files, as files.pyi describes."""
    cdef const int64_t[:] wanted = numbers, ranks = numbers.argsort()
    cdef int64_t i, number, last = -1, place = 0, used = 0, distinct = 0, count = wanted.shape[0]
    cdef list places = []
    table, order = empty(3 * count, INT64), empty(count, INT64)
    cdef Extent* extents = <Extent*>data_of(table, 8, 3 * count)
    cdef int64_t* rows = <int64_t*>data_of(order, 8, count)
    for i in range(count):
        number = wanted[ranks[i]]
        if not (firsts.shape[0] and firsts[0] <= number < firsts[firsts.shape[0] - 1]):
            raise IndexError(f"there is no record {number}")
        if not i or number >= firsts[place + 1]:
            place, last = last_up_to(&firsts[0], 1, place, firsts.shape[0] - 1, number), -2
            places.append(place)
        if number > last + 1:
            extents[used] = Extent(len(places) - 1, number - firsts[place], 0)
            used += 1
        extents[used - 1].stop = number - firsts[place] + 1
        distinct += number != last
        rows[ranks[i]], last = distinct - 1, number
    return places, table[: 3 * used].reshape(used, 3), order
