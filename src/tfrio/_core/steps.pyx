"""Index the places of values inside records, and read some of them without the rest.

Compiled because indexing visits every value, and so that reading takes no GIL. Neither names an
error: the caller reads a record whole to do that. Records and tables are both untrusted.

    | count of records: i64 | a Record for each | directories, in cells of 16 bytes |

A large record's *directory* has a `Key` for each key, and then the `Piece`s. A piece is a run of
whole items of one list, or a whole feature. An *excerpt* is an Example made of some pieces.
"""

from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport qsort
from libc.string cimport memcmp, memcpy, memset

from .disk cimport Disk, Place, Source
from .framing cimport extend_crc, masked
from .memory cimport (
    BYTE,
    UINT32,
    Growable,
    append,
    data_of,
    empty,
    large_bytes,
    release,
    reserve,
    to_array,
)
from .wire cimport (
    MAX_RECORD,
    Cursor,
    Span,
    load32,
    put_varint,
    read_field,
    read_varint,
    varint_size,
)

import numpy as np

cdef object SPAN = np.dtype("V16")

cdef enum:
    SHORTEST_PIECE = 1024
    SMALLEST_RECORD = 4096  # a smaller one has no directory, and is read whole
    BYTES_FOR_A_KEY = 128   # so is one with less than this for each key
    NEIGHBOURS = 8          # large values in one read: few enough to be checked in the cache
    CONTEXT = 0x0a
    LISTS = 0x12

cdef struct Key:
    uint32_t first, count  # its pieces, in 16-byte cells from the directory's start
    uint8_t part           # CONTEXT or LISTS; 0 if the record lacks the key
    uint8_t kind           # the tag of the list that its pieces are inside, or 0
    uint8_t packed         # whether they are inside one field of that list, too
    uint8_t unused[5]

cdef struct Piece:
    uint32_t start, end  # in the record
    uint32_t item        # the number of its first item
    uint32_t crc

cdef struct Record:
    int64_t items, offset, size
    int64_t directory  # in cells, or -1

cdef struct Directory:
    Record record
    const Piece* cells
    int64_t count  # of the cells from there to the table's end; 0 if the record has none

cdef struct Run:
    int64_t file, record, low, high

cdef struct Read:
    Place place
    int64_t out
    const Piece* pieces  # NULL for a whole record, which its own checksum follows
    int64_t count


cdef bint add_piece(
    Growable* out, const uint8_t* record, const uint8_t* start, const uint8_t* end, int64_t item
) noexcept nogil:
    cdef Piece piece = Piece(start - record, end - record, item, extend_crc(0, start, end - start))
    return append(out, &piece, sizeof(Piece))


cdef bint cut_fields(
    Growable* out, const uint8_t* record, Cursor rest, uint64_t wanted, int64_t unit
) noexcept nogil:
    """Cut a run of fields that hold one value each. Return False if there is any other."""
    cdef const uint8_t* start = rest.at
    cdef Cursor body
    cdef uint64_t tag
    cdef int64_t count = 0, item = 0
    while rest.at != rest.end:
        if not read_field(&rest, &tag, &body) or tag != wanted:
            return False
        count += 1
        if rest.at == rest.end or (rest.at - start >= SHORTEST_PIECE and count % unit == 0):
            if not add_piece(out, record, start, rest.at, item):
                return False
            start, item = rest.at, count // unit
    return True


cdef bint cut_fixed(Growable* out, const uint8_t* record, Cursor rest, int64_t size) noexcept nogil:
    """Cut packed items of this size."""
    cdef int64_t item = 0, count = (SHORTEST_PIECE + size - 1) // size
    cdef const uint8_t* end
    while rest.at != rest.end:
        end = rest.at + min(count * size, rest.end - rest.at)
        if not add_piece(out, record, rest.at, end, item):
            return False
        rest.at, item = end, item + count
    return True


cdef bint cut_varints(
    Growable* out, const uint8_t* record, Cursor rest, int64_t unit
) noexcept nogil:
    cdef const uint8_t* start
    cdef int64_t i, size, count = 0, item
    cdef uint64_t value
    while rest.at != rest.end:
        start, item = rest.at, count // unit
        size = min(SHORTEST_PIECE, rest.end - start) - 1
        for i in range(size):
            count += start[i] < 128
        rest.at += size
        while rest.at == start + size or (count % unit and rest.at != rest.end):
            if not read_varint(&rest, &value, 10):
                return False
            count += 1
        if not add_piece(out, record, start, rest.at, item):
            return False
    return True


cdef bint cut_feature(
    Growable* out, const uint8_t* record, Cursor value, int64_t unit, Key* key
) noexcept nogil:
    """Cut a Feature or a FeatureList between items. Return False if it has to stay whole."""
    cdef Cursor values, rest, body
    cdef uint64_t kind, tag
    if key.part == LISTS:
        return cut_fields(out, record, value, 0x0a, 1)
    if not read_field(&value, &kind, &values) or value.at != value.end:
        return False
    rest = values
    if kind not in (0x0a, 0x12, 0x1a) or not read_field(&rest, &tag, &body):
        return False
    key.kind, key.packed = kind, tag == 0x0a and (unit < 0 or kind != 0x0a)
    if not key.packed:
        return unit > 0 and cut_fields(out, record, values, tag, unit) and (
            tag == (0x0a if kind == 0x0a else 0x0d if kind == 0x12 else 0x08)
        )
    if rest.at != rest.end or (unit < 0) != (kind == 0x0a):
        return False
    if kind == 0x1a:
        return cut_varints(out, record, body, unit)
    return cut_fixed(out, record, body, -unit if unit < 0 else 4 * unit)


cdef int64_t find_key(const Span* keys, int64_t count, Cursor name, int64_t hint) noexcept nogil:
    cdef int64_t i, number, size = name.end - name.at
    for i in range(count):
        number = (hint + i) % count
        if keys[number].size == size and memcmp(keys[number].start, name.at, size) == 0:
            return number
    return -1


cdef bint add_directory(
    Growable* out, Span record, const Span* keys, const int64_t* units, int64_t count
) noexcept nogil:
    """Index one record. Return False if it is not laid out as protobuf would write it."""
    cdef Cursor entries, entry, name, value, rest = Cursor(record.start, record.start + record.size)
    cdef uint64_t part, tag, other
    cdef int64_t number = -1, before, base = out.size
    cdef Key key
    if not reserve(out, count * sizeof(Key) + 1):
        return False
    memset(out.data + base, 0, count * sizeof(Key))
    out.size += count * sizeof(Key)
    while rest.at != rest.end:
        if not read_field(&rest, &part, &entries) or (part != CONTEXT and part != LISTS):
            return False
        while entries.at != entries.end:
            if not read_field(&entries, &tag, &entry) or tag != 0x0a:
                return False
            if not (read_field(&entry, &tag, &name) and read_field(&entry, &other, &value)):
                return False
            if tag != 0x0a or other != 0x12 or entry.at != entry.end:
                return False
            number = find_key(keys, count, name, number + 1)
            if number < 0:
                continue
            if (<Key*>(out.data + base))[number].part:
                return False
            memset(&key, 0, sizeof(Key))
            key.part, before = part, out.size
            if not units[number] or not cut_feature(out, record.start, value, units[number], &key):
                out.size = before
            if out.size == before:
                key.kind = key.packed = 0
                if not add_piece(out, record.start, value.at, value.end, 0):
                    return False
            key.first, key.count = (before - base) // 16, (out.size - before) // 16
            (<Key*>(out.data + base))[number] = key
    return True


def index(records, keys, const int64_t[::1] units):
    """Make a directory for each large record."""
    cdef int64_t row, before, rows = len(records), count = units.shape[0]
    cdef const Span* spans = <Span*>data_of(records, sizeof(Span), rows)
    cdef const Span* names = <Span*>data_of(keys, sizeof(Span), count)
    cdef Growable out = Growable(NULL, 0, 0)
    if not count or np.abs(units).max() > MAX_RECORD:
        raise ValueError("expected some keys, whose items fit in a record")
    starts = np.full(rows, -1, np.int64)
    cdef int64_t[::1] directories = starts
    with nogil:
        for row in range(rows):
            before = out.size
            if max(SMALLEST_RECORD, BYTES_FOR_A_KEY * count) <= spans[row].size <= MAX_RECORD:
                if add_directory(&out, spans[row], names, &units[0], count):
                    directories[row] = before // 16
                else:
                    out.size = before
    return starts, to_array(&out, np.dtype(np.int64))


cdef int by_start(const void* first, const void* second) noexcept nogil:
    cdef const Run* a = <const Run*>first
    cdef const Run* b = <const Run*>second
    if a.record != b.record:
        return 1 if a.record > b.record else -1
    return (a.low > b.low) - (a.low < b.low)


def join_runs(
    const int64_t[:] records,
    const int64_t[:] positions,
    const int64_t[:] lengths,
    const int64_t[:, :] clusters,
):
    """List the items that some steps need, as sorted runs that do not touch."""
    cdef int64_t i, j, last, count = 0, steps = records.shape[0], width = clusters.shape[0]
    if positions.shape[0] != steps or lengths.shape[0] != steps or clusters.shape[1] != 2:
        raise ValueError("expected a position and a length for each step, and pairs of offsets")
    table, places = np.empty((steps * width, 4), np.int64), np.empty((steps, width), np.int64)
    cdef Run* runs = <Run*>data_of(table, 8, 4 * steps * width)
    cdef int64_t* place_of = <int64_t*>data_of(places, 8, steps * width)
    cdef Run run
    for i in range(steps):
        last = lengths[i] - 1
        for j in range(width):
            # For now, `file` says which step and cluster the run is for.
            run = Run(i * width + j, records[i], 0, 0)
            run.low = min(max(positions[i] + clusters[j, 0], 0), last)
            run.high = min(max(positions[i] + clusters[j, 1], 0), last) + 1
            runs[run.file] = run
    qsort(runs, steps * width, sizeof(Run), by_start)
    for i in range(steps * width):
        run = runs[i]
        if count and run.record == runs[count - 1].record and run.low <= runs[count - 1].high:
            runs[count - 1].high = max(runs[count - 1].high, run.high)
        else:
            runs[count] = run
            count += 1
        place_of[run.file] = count - 1
    return table[:count], places


cdef int64_t piece_of(const Piece* pieces, int64_t count, int64_t item) noexcept nogil:
    """Find the last piece that does not start after this item."""
    cdef int64_t middle, low = 0
    while count - low > 1:
        middle = (low + count) // 2
        if pieces[middle].item <= item:
            low = middle
        else:
            count = middle
    return low


cdef bint find_directory(Disk disk, const Run* run, Directory* found) noexcept nogil:
    """Look up a run's record. Return False if the table is bad."""
    cdef const Source* file = <Source*>disk.sources.data + run.file
    if file.words < 1 or not 0 <= run.record < file.table[0] <= (file.words - 1) // 4:
        return False
    cdef Record record = (<const Record*>(file.table + 1))[run.record]
    cdef const Piece* cells = <const Piece*>(file.table + 1 + 4 * file.table[0])
    cdef int64_t count = (file.words - 1 - 4 * file.table[0]) // 2
    found[0] = Directory(record, cells, 0)
    if 0 <= record.directory < count:
        found[0] = Directory(record, cells + record.directory, count - record.directory)
    return 0 <= record.size <= MAX_RECORD and 0 <= record.offset <= file.size - record.size - 4


cdef bint find_pieces(const Directory* directory, int64_t number, Key* key) noexcept nogil:
    """Look up a key. Return False if it, or any of its pieces, lies outside the table."""
    if not 0 <= number < directory.count:
        return False
    key[0] = (<const Key*>directory.cells)[number]
    return not key.part or 0 < key.count <= directory.count - key.first


cdef inline int64_t field_size(int64_t size) noexcept nogil:
    return 1 + varint_size(size) + size


cdef inline uint8_t* put_field(uint8_t* at, uint8_t tag, int64_t size) noexcept nogil:
    at[0] = tag
    return put_varint(at + 1, size)


cdef class Excerpts(Disk):
    """Lays excerpts out: it writes their headers, and notes the gaps that are to be read into.

    Each method returns the size of what it adds, or -1 if a table is bad. Unless `writes` is set,
    it only measures.
    """

    cdef Growable data, reads
    cdef const Span* keys
    cdef const int64_t* numbers
    cdef int64_t count
    cdef int64_t* firsts  # for each run and key

    def __dealloc__(self):
        release(&self.data)
        release(&self.reads)

    cdef bint add_read(self, Read read) noexcept nogil:
        cdef Place at = read.place
        return self.plan(at.source, at.offset, at.size) and append(&self.reads, &read, sizeof(Read))

    cdef int64_t add_entry(self, Read read, Key key, Span name, bint writes) noexcept nogil:
        cdef int64_t size = read.place.size
        cdef int64_t values = field_size(size) if key.packed else size
        cdef int64_t value = field_size(values) if key.kind else values
        cdef int64_t entry = field_size(name.size) + field_size(value)
        cdef uint8_t* at
        if writes:
            at = self.data.data + self.data.size
            at = put_field(put_field(at, 0x0a, entry), 0x0a, name.size)
            memcpy(at, name.start, name.size)
            at = put_field(at + name.size, 0x12, value)
            at = put_field(at, key.kind, values) if key.kind else at
            at = put_field(at, 0x0a, size) if key.packed else at
            read.out = at - self.data.data
            self.data.size = read.out + size
            if not self.add_read(read):
                return -1
        return field_size(entry)

    cdef int64_t add_entries(
        self, const Run* run, const Directory* directory, uint8_t part, int64_t* firsts, bint writes
    ) noexcept nogil:
        cdef int64_t i, low, high, size, total = 0
        cdef Record record = directory.record
        cdef const Piece* pieces
        cdef Read read
        cdef Key key
        for i in range(self.count):
            if not find_pieces(directory, self.numbers[i], &key):
                return -1
            if key.part != part:
                continue
            pieces = directory.cells + key.first
            low = piece_of(pieces, key.count, run.low)
            high = piece_of(pieces, key.count, run.high - 1)
            if high < low or not pieces[low].start <= pieces[high].end <= record.size:
                return -1
            firsts[i], size = pieces[low].item, pieces[high].end - pieces[low].start
            read.place = Place(run.file, record.offset + pieces[low].start, size)
            read.pieces, read.count = pieces + low, high - low + 1
            size = self.add_entry(read, key, self.keys[i], writes)
            if size < 0:
                return -1
            total += size
        return total

    cdef int64_t add(self, const Run* run, int64_t* firsts, bint writes) noexcept nogil:
        """Add one excerpt, and four spare bytes, which a whole record's checksum takes."""
        cdef int64_t i, size, total = 4
        cdef Directory directory
        cdef uint8_t part
        if not find_directory(self, run, &directory):
            return -1
        cdef Place whole = Place(run.file, directory.record.offset, directory.record.size + 4)
        if not directory.count:
            if writes and not self.add_read(Read(whole, self.data.size, NULL, 0)):
                return -1
            return whole.size
        for i in range(2):
            part = LISTS if i else CONTEXT
            size = self.add_entries(run, &directory, part, firsts, False)
            if not 0 <= size <= MAX_RECORD:
                return -1
            if size and writes:
                put_field(self.data.data + self.data.size, part, size)
                self.data.size += field_size(size) - size
                if self.add_entries(run, &directory, part, firsts, True) < 0:
                    return -1
            total += field_size(size) if size else 0
        return total

    cdef bint lay_out(self, const Run* runs, int64_t rows, int64_t* edges) noexcept nogil:
        cdef int64_t i, size
        for i in range(rows):
            size = self.add(runs + i, self.firsts + i * self.count, False)
            if size < 0:
                return False
            edges[i + 1] = edges[i] + size
        if not reserve(&self.data, edges[rows] + 1):
            return False
        for i in range(rows):
            if self.add(runs + i, self.firsts + i * self.count, True) < 0:
                return False
            self.data.size = edges[i + 1]
        return True

    cdef bint fill(self) noexcept nogil:
        """Read into the gaps, and check each while it is in the cache."""
        cdef const Read* read
        cdef uint8_t* out
        cdef int64_t i
        for i in range(self.reads.size // <int64_t>sizeof(Read)):
            read = <Read*>self.reads.data + i
            out = self.data.data + read.out
            if not (self.turn_to(i) and self.read(out, read.place.size, read.place.offset)):
                return False
            if not is_intact(read, out):
                return False
        return True


cdef bint is_intact(const Read* read, const uint8_t* data) noexcept nogil:
    cdef int64_t i, size, at = 0, total = read.place.size
    if read.pieces == NULL:
        return masked(extend_crc(0, data, total - 4)) == load32(data + total - 4)
    for i in range(read.count):
        size = <int64_t>read.pieces[i].end - read.pieces[i].start
        if not 0 <= size <= total - at or extend_crc(0, data + at, size) != read.pieces[i].crc:
            return False
        at += size
    return at == total


cdef Run* add_sources(Disk disk, object source_of, object wanted) except? NULL:
    """Give the disk each run's file, and number that file by its place among the sources."""
    cdef int64_t i, file = -1, rows = len(wanted)
    cdef Run* runs = <Run*>data_of(wanted, 8, 4 * rows)
    for i in range(rows):
        if not i or runs[i].file != file:
            file = runs[i].file
            source, table = source_of(file)
            disk.add_source(source, table, False)
        runs[i].file = len(disk.given) - 1
    return runs


def read_excerpts(source_of, keys, const int64_t[::1] numbers, wanted):
    """Read an excerpt for each run of items. Return None if anything is damaged or has changed."""
    cdef int64_t rows = len(wanted), count = numbers.shape[0]
    cdef Excerpts excerpts = Excerpts()
    cdef bint good
    wanted = wanted.copy()
    cdef const Run* runs = add_sources(excerpts, source_of, wanted)
    edges, firsts = np.zeros(rows + 1, np.int64), np.zeros((rows, count), np.int64)
    cdef int64_t* edge_data = <int64_t*>data_of(edges, 8, rows + 1)
    excerpts.keys, excerpts.count = <Span*>data_of(keys, sizeof(Span), count), count
    excerpts.numbers = &numbers[0] if count else NULL
    excerpts.firsts = <int64_t*>data_of(firsts, 8, rows * count)
    with nogil:
        good = excerpts.lay_out(runs, rows, edge_data) and excerpts.fill()
        good &= excerpts.turn_to(-1)
    excerpts.raise_error()
    return (to_array(&excerpts.data, BYTE), edges, firsts) if good else None


cdef int64_t value_size(int64_t size) noexcept nogil:
    """Invert `field_size`. The result is negative if no field has this size."""
    cdef int64_t value = size - 1 - varint_size(size)
    value += field_size(value + 1) == size
    return value if field_size(value) == size else -1


cdef bint fill_values(Disk disk, const Span* values, const uint32_t* crcs) noexcept nogil:
    """Read the planned values, neighbours together. The checksums prove their fields' headers."""
    cdef const Place* places = <Place*>disk.places.data
    cdef Span parts[2 * NEIGHBOURS]
    cdef uint8_t header[16]
    cdef uint32_t crc
    cdef int64_t i, gap, stop, first = 0, count = disk.places.size // sizeof(Place)
    while first < count:
        parts[0], stop = values[first], first + 1
        while stop < min(count, first + NEIGHBOURS) and places[stop].source == places[first].source:
            gap = places[stop].offset - places[stop - 1].offset - places[stop - 1].size
            if not 0 < gap <= <int64_t>sizeof(header):
                break
            i = 2 * (stop - first)
            parts[i - 1], parts[i], stop = Span(&header[0], gap), values[stop], stop + 1
        if not disk.turn_to(first):
            return False
        if not disk.scatter(parts, 2 * (stop - first) - 1, places[first].offset):
            return False
        for i in range(first, stop):
            crc = extend_crc(0, header, put_field(header, 0x0a, values[i].size) - header)
            if extend_crc(crc, values[i].start, values[i].size) != crcs[i]:
                return False
        first = stop
    return True


cdef bint plan_values(Disk disk, const Run* run, int64_t number, Growable* crcs) noexcept nogil:
    """Plan to read each item of a run. Return False unless each is a piece by itself."""
    cdef Directory found
    cdef Key key
    cdef int64_t item, size, end = 0
    if not find_directory(disk, run, &found) or not find_pieces(&found, number, &key):
        return False
    if key.part != CONTEXT or key.kind != 0x0a or key.packed:
        return False
    if not 0 <= run.low <= run.high <= key.count == found.record.items:
        return False
    cdef const Piece* pieces = found.cells + key.first
    for item in range(run.low, run.high):
        if not end <= pieces[item].start < pieces[item].end <= found.record.size:
            return False
        end = pieces[item].end
        size = value_size(end - pieces[item].start)
        if size < 0 or not disk.plan(run.file, found.record.offset + end - size, size):
            return False
        if not append(crcs, &pieces[item].crc, 4):
            return False
    return True


def read_values(source_of, int64_t number, wanted):
    """Read a list of large bytes values straight into objects, as steps.pyi describes."""
    cdef Disk disk = Disk()
    cdef Growable listed = Growable(NULL, 0, 0)
    cdef int64_t i = 0, rows = len(wanted)
    cdef bint good
    wanted = wanted.copy()
    cdef const Run* runs = add_sources(disk, source_of, wanted)
    while i < rows and plan_values(disk, runs + i, number, &listed):
        i += 1
    checksums = to_array(&listed, UINT32)
    if i < rows:
        return None
    cdef int64_t count = len(checksums)
    cdef const uint32_t* crcs = <uint32_t*>data_of(checksums, 4, count)
    result, objects = empty(count, SPAN), np.empty(count, object)
    cdef Span* spans = <Span*>data_of(result, sizeof(Span), count)
    cdef object[::1] slots = objects
    for i in range(count):
        slots[i] = value = large_bytes((<Place*>disk.places.data)[i].size)
        spans[i] = Span(<uint8_t*>PyBytes_AS_STRING(value), len(value))
    with nogil:
        good = fill_values(disk, spans, crcs)
        good &= disk.turn_to(-1)
    disk.raise_error()
    return (result, objects) if good else None
