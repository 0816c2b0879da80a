"""Examples of a known schema, decoded straight into their final arrays.

Compiled because it visits every value. This is the fast path of `decode.pyx`: it takes records as
every writer lays them out, with their keys in any order and any of them missing. For anything
else (a repeated key, an unknown field, a value that does not fit) it gives None, and the general
decoder then finds the result or the error. `encode.pyx` draws the layout.

It works on a tile of a few dozen records at a time, and on one feature after another. First it
finds each feature's entries, by expecting the keys in the order that earlier records had; those
that come in another order are looked up by hash. Then it copies their values. Neither loop branches
on whether a value is missing, since the processor cannot predict that.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.dict cimport PyDict_SetItem
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy, memset

from .memory cimport Growable, append, data_of, empty, new_array, release, reserve, to_array
from .spans cimport to_object
from .vectors cimport VECTOR_SLACK, decode_varints, is_utf8_text, vectors_prepare
from .wire cimport (
    BYTES_LIST,
    INT64_LIST,
    MAX_RECORD,
    Cursor,
    Span,
    load32,
    load64,
    prefetch,
    put_varint,
    read_field,
    store64,
    varint_size,
)

import os

import numpy as np

cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void* data, cnp.dtype descr, void* base)

cnp.import_array()
vectors_prepare()

cdef object BOOL = np.dtype(bool)
cdef object BYTE = np.dtype(np.uint8)
cdef object INT32 = np.dtype(np.int32)
cdef object INT64 = np.dtype(np.int64)
cdef object OBJECT = np.dtype(object)
# A file cannot be made to collide in a table whose hash it does not know.
cdef uint64_t HEAD_SEED = int.from_bytes(os.urandom(8), "little") | 1
cdef uint64_t TAIL_SEED = int.from_bytes(os.urandom(8), "little") << 1 & (2**64 - 1)

cdef enum:
    HEADER_BYTES = 16
    SHORT_BYTES = 64  # longer values stay where they are, unless they are text
    FREE_BYTES = 1 << 25  # that nulls may take in one call, beyond the size of the records
    TILE_ROWS = 32
    FEW_FIELDS = 8
    NAMED_BYTES = 64  # longer keys are always looked up
    MOST_REORDERED = 512
    VARYING = -1

cdef enum Form:
    INTEGERS
    COPIED  # floats, and the "raw" encoding
    STRINGS

cdef struct Key:
    uint64_t head  # the first eight bytes
    uint64_t tail  # the last eight; of a shorter key, `head` again
    Span span

cdef struct Field:
    Key key
    uint64_t pattern   # the tags of a short entry, from its value on
    uint8_t form, width, is_text, unset_is_empty
    int64_t count      # of values in a row, or VARYING
    int64_t low, high  # of integers
    uint8_t* present   # for each row
    Growable values
    Growable copies    # the strings that were copied, end to end
    Growable offsets   # int32, of each string in `copies`, if all are there
    Growable splits    # int64; until `finish`, each row's count
    int64_t multiple   # of a count that varies
    uint8_t named[NAMED_BYTES + 8]  # how the key is stored: 0a size key
    uint8_t zero[16]   # the end of an entry that holds one zero, or one empty string
    Cursor blank       # that entry, which stands in for a missing one
    int64_t header_size
    uint8_t header[HEADER_BYTES]  # from the key to the values, if that is the same in every entry

# One feature in some consecutive records.
cdef struct Tile:
    int64_t first, rows
    const Cursor* entries  # for each record, from the end of the key; or else the field's `blank`


cdef inline Key key_at(const uint8_t* at, int64_t size, const uint8_t* limit) noexcept nogil:
    cdef uint64_t mask, head = 0
    cdef int64_t i, used = min(size, 8)
    if limit - at >= 8 and size:
        mask = ~<uint64_t>0 >> (64 - 8 * used)
        return Key(load64(at) & mask, load64(at + size - used) & mask, Span(at, size))
    for i in range(size):
        head |= <uint64_t>at[i] << 8 * i
    return Key(head, head, Span(at, size))


cdef inline bint same_key(const Key* ours, Key key) noexcept nogil:
    if (ours.head ^ key.head) | (ours.tail ^ key.tail) | <uint64_t>(ours.span.size ^ key.span.size):
        return False
    return key.span.size <= 16 or memcmp(ours.span.start, key.span.start, key.span.size) == 0


cdef inline uint64_t hash_of(Key key) noexcept nogil:
    cdef uint64_t state = key.head * HEAD_SEED + key.tail * TAIL_SEED
    cdef int64_t i
    if key.span.size > 16:
        for i in range(8, key.span.size - 8, 8):
            state = (state ^ state >> 29 ^ load64(key.span.start + i)) * HEAD_SEED
    return state


cdef inline bint note_count(Field* field, int64_t row, int64_t count) noexcept nogil:
    if field.count != VARYING:
        return count == field.count
    (<int64_t*>field.splits.data)[row + 1] = count
    field.values.size += count * field.width
    return field.multiple == 1 or count % field.multiple == 0


cdef inline uint8_t* room_for(Field* field, int64_t row, int64_t count) noexcept nogil:
    """Where the row's values go, or NULL."""
    if field.count != VARYING:
        return field.values.data + row * field.count * field.width
    if not reserve(&field.values, count * field.width + VECTOR_SLACK):
        return NULL
    return field.values.data + field.values.size


cdef inline bint put_numbers(Field* field, int64_t row, Cursor packed) noexcept nogil:
    cdef int64_t count, size = packed.end - packed.at
    cdef uint8_t* out
    if field.form == COPIED:
        count = size // field.width
        if count * field.width != size or (field.count != VARYING and count != field.count):
            return False
        out = room_for(field, row, count)
        if out == NULL:
            return False
        memcpy(out, packed.at, size)
        return note_count(field, row, count)
    if field.count != VARYING and size > 10 * field.count:
        return False
    out = room_for(field, row, size)
    if out == NULL:
        return False
    count = decode_varints(packed.at, packed.end, out, field.width, field.low, field.high)
    return count >= 0 and note_count(field, row, count)


cdef inline bint put_string(Field* field, Span* out, Span value) noexcept nogil:
    """Short strings are copied now, while they are in the cache. `finish` points to the copies."""
    out[0] = value
    if value.size > SHORT_BYTES and not field.is_text:
        return True
    return append(&field.copies, value.start, value.size)


cdef bint put_strings(Field* field, int64_t row, Cursor items) noexcept nogil:
    cdef int64_t count = 0
    cdef uint64_t tag
    cdef Cursor body
    cdef Span span
    while items.at != items.end:
        if not read_field(&items, &tag, &body) or tag != 0x0a or count == field.count:
            return False
        if not put_string(field, &span, Span(body.at, body.end - body.at)):
            return False
        if field.count != VARYING:
            (<Span*>field.values.data)[row * field.count + count] = span
        elif not append(&field.values, &span, sizeof(Span)):
            return False
        count += 1
    if field.count == VARYING:
        field.values.size -= count * sizeof(Span)  # which `note_count` adds
    return note_count(field, row, count)


cdef inline bint only_field(Cursor message, uint64_t wanted, Cursor* body) noexcept nogil:
    cdef uint64_t tag
    return read_field(&message, &tag, body) and tag == wanted and message.at == message.end


cdef bint put_feature(Field* field, int64_t row, Cursor feature) noexcept nogil:
    cdef Cursor items, packed
    cdef uint64_t kind = field.pattern >> 16 & 255
    if feature.at == feature.end:  # no kind: a null
        field.present[row] = field.unset_is_empty
        return not field.unset_is_empty or field.count == VARYING
    field.present[row] = True
    if not only_field(feature, kind, &items):
        return False
    if field.form == STRINGS:
        return put_strings(field, row, items)
    if items.at == items.end:
        return kind != 0x0a and note_count(field, row, 0)  # a raw value is one string
    return only_field(items, 0x0a, &packed) and put_numbers(field, row, packed)


cdef bint put_entry(Field* field, int64_t row, Cursor entry) noexcept nogil:
    """Any entry, from the end of its key on."""
    cdef Cursor feature
    if entry.at == field.blank.at:
        return True
    return only_field(entry, 0x12, &feature) and put_feature(field, row, feature)


cdef inline bint is_single(Cursor entry, uint64_t pattern, uint64_t longest) noexcept nogil:
    """Whether the entry ends in one string, or packed values, of at most `longest` bytes."""
    cdef uint64_t size = entry.end - entry.at - 6
    return size <= longest and load64(entry.at - 2) >> 16 == pattern + size * 0x010001000100ULL


cdef bint put_integers(Field* field, Tile tile) noexcept nogil:
    """One integer in each row. Varints of up to eight bytes take no branch on their length."""
    cdef uint8_t* values = field.values.data + tile.first * field.width
    cdef uint8_t* present = field.present + tile.first
    cdef const uint8_t* blank = field.blank.at
    cdef uint64_t word, used, bad = 0, pattern = field.pattern, high = field.high
    cdef int64_t i, spare, width = field.width
    cdef Cursor entry
    for i in range(tile.rows):
        entry = tile.entries[i]
        if not is_single(entry, pattern, 8) or entry.end - entry.at == 6:
            if not put_entry(field, tile.first + i, entry):
                return False
            continue
        spare = 8 * (14 - (entry.end - entry.at))
        word, used = load64(entry.end - 8) >> spare, ~<uint64_t>0 >> spare
        bad |= (word ^ used >> 8) & 0x8080808080808080ULL
        word = word & 0x007f007f007f007fULL | (word & 0x7f007f007f007f00ULL) >> 1
        word = word & 0x00003fff00003fffULL | (word & 0x3fff00003fff0000ULL) >> 2
        word = word & 0x0fffffff | word >> 32 << 28
        bad |= word > high
        store64(values + i * width, word)
        present[i] = entry.at != blank
    return not bad


cdef bint put_single_strings(Field* field, Tile tile) noexcept nogil:
    """One string in each row. Short ones are copied as whole words, from their ends."""
    cdef Span* spans = <Span*>field.values.data + tile.first
    cdef uint8_t* present = field.present + tile.first
    cdef const uint8_t* blank = field.blank.at
    cdef uint64_t pattern = field.pattern
    cdef int64_t at, size, i = 0
    cdef uint8_t* out
    cdef Cursor entry
    while i < tile.rows:
        if not reserve(&field.copies, tile.rows * SHORT_BYTES + 8):
            return False
        out = field.copies.data + field.copies.size
        while i < tile.rows and is_single(tile.entries[i], pattern, SHORT_BYTES):
            entry = tile.entries[i]
            size = entry.end - entry.at - 6
            if size > 8:
                for at in range(0, size - 8, 8):
                    store64(out + at, load64(entry.at + 6 + at))
                store64(out + size - 8, load64(entry.end - 8))
            else:
                store64(out, load64(entry.end - 8) >> (-8 * size & 63))
            out += size
            spans[i].size, present[i] = size, entry.at != blank
            i += 1
        field.copies.size = out - field.copies.data
        if i < tile.rows and not put_entry(field, tile.first + i, tile.entries[i]):
            return False
        i += 1
    return True


cdef bint put_copies(Field* field, Tile tile) noexcept nogil:
    """The same number of floats, or of raw bytes, in each row."""
    cdef int64_t i, size = field.count * field.width, skip = field.header_size
    cdef uint8_t* values = field.values.data + tile.first * size
    cdef uint8_t* present = field.present + tile.first
    # The header has 6 to 12 bytes, which three words cover.
    cdef uint32_t head = load32(field.header), tail = load32(field.header + skip - 4)
    cdef uint32_t middle = load32(field.header + skip // 2 - 2)
    cdef Cursor entry
    for i in range(tile.rows):
        entry = tile.entries[i]
        if entry.end - entry.at != skip + size or (
            load32(entry.at) ^ head
            | load32(entry.at + skip // 2 - 2) ^ middle
            | load32(entry.at + skip - 4) ^ tail
        ):
            if not put_entry(field, tile.first + i, entry):
                return False
            continue
        if size == 4:
            memcpy(values + 4 * i, entry.at + skip, 4)
        else:
            memcpy(values + size * i, entry.at + skip, size)
        present[i] = entry.at != field.blank.at
    return True


cdef bint put_tile(Field* field, Tile tile) noexcept nogil:
    cdef int64_t i
    if field.header_size:
        return put_copies(field, tile)
    if field.count == 1 and field.form == INTEGERS:
        return put_integers(field, tile)
    if field.count == 1 and field.form == STRINGS:
        return put_single_strings(field, tile)
    for i in range(tile.rows):
        if not put_entry(field, tile.first + i, tile.entries[i]):
            return False
    return True


cdef void clear_nulls(Field* field, int64_t rows) noexcept nogil:
    cdef int64_t row, size = field.count * field.width
    cdef const uint8_t* present = field.present
    cdef uint64_t* wide = <uint64_t*>field.values.data
    cdef uint32_t* narrow = <uint32_t*>field.values.data
    if size == 4:
        for row in range(rows):
            narrow[row] &= 0 - <uint32_t>present[row]
    elif size == 8:
        for row in range(rows):
            wide[row] &= 0 - <uint64_t>present[row]
    elif size == sizeof(Span):
        for row in range(rows):
            wide[2 * row] &= 0 - <uint64_t>present[row]
            wide[2 * row + 1] &= 0 - <uint64_t>present[row]
    else:
        for row in range(rows):
            if not present[row]:
                memset(field.values.data + row * size, 0, size)


cdef bint finish(Field* field, int64_t rows) noexcept nogil:
    """Make splits of counts, clear the nulls, and point to the copies. False for bad text."""
    cdef int64_t i, total = 0, count = field.values.size // sizeof(Span)
    cdef int64_t* splits = <int64_t*>field.splits.data
    cdef Span* spans = <Span*>field.values.data
    cdef const uint8_t* at
    cdef int64_t longest = MAX_RECORD if field.is_text else SHORT_BYTES
    cdef int is_ascii = True
    if memchr(field.present, 0, rows) == NULL:
        field.present = NULL
    if field.count == VARYING:
        for i in range(1, rows + 1):
            total += splits[i]
            splits[i] = total if field.multiple == 1 else total // field.multiple
    elif field.present:
        clear_nulls(field, rows)
    if field.form != STRINGS:
        return True
    if not (reserve(&field.offsets, 4 * count + 4) and reserve(&field.copies, 1)):
        return False
    at = field.copies.data  # which is now not NULL, even if every string is empty
    cdef int32_t* offsets = <int32_t*>field.offsets.data
    offsets[0] = total = 0
    for i in range(count):
        total += spans[i].size
        offsets[i + 1] = <int32_t>total
        if spans[i].size <= longest:
            spans[i].start = at
            at += spans[i].size
    if total == field.copies.size and total <= MAX_RECORD:
        field.offsets.size = 4 * count + 4
    if field.is_text and not is_utf8_text(field.copies.data, field.copies.size, &is_ascii):
        return False
    for i in range(0 if is_ascii else count):  # no character may lie across two strings
        if spans[i].size and spans[i].start[0] >> 6 == 2:
            return False
    return True


cdef void prepare_header(Field* field) noexcept nogil:
    """All entries of so many floats have the same bytes between their key and their values."""
    cdef int64_t i
    cdef int64_t sizes[3]  # of the values, the list and the Feature
    cdef uint8_t* out = field.header
    if field.form != COPIED or not 0 < field.count * field.width < 1 << 20:
        return
    sizes[0] = field.count * field.width
    for i in range(2):
        sizes[i + 1] = 1 + varint_size(sizes[i]) + sizes[i]
    for i in range(3):
        out[0] = <uint8_t>(field.pattern >> 16 * i)
        out = put_varint(out + 1, sizes[2 - i])
    field.header_size = out - field.header


cdef inline const uint8_t* either(size_t mask, const void* yes, const void* no) noexcept nogil:
    return <uint8_t*>(<size_t>no ^ (<size_t>no ^ <size_t>yes) & mask)


cdef void take_expected(
    const Field* field, Cursor* records, Cursor* found, int64_t rows
) noexcept nogil:
    """Take this field's entry from each record in which it comes next."""
    cdef int64_t i, size, named = 2 + field.key.span.size  # the bytes of 0a size key
    cdef int64_t last = max(named - 8, 0)
    cdef uint64_t differences, mask = ~<uint64_t>0 >> (64 - 8 * min(named, 8))
    cdef uint64_t head = load64(field.named), tail = load64(field.named + min(last, NAMED_BYTES))
    cdef const uint8_t* at
    cdef const uint8_t* start
    cdef Cursor blank = field.blank
    cdef size_t fits
    for i in range(rows):
        start = records[i].at
        if records[i].end - start < last + 11 or named > NAMED_BYTES:
            found[i] = blank
            continue
        size, at = start[1], start + 2
        if size > 127:
            size, at = size + (start[2] - 1) * 128 if start[2] < 128 else 0, at + 1
        differences = (load64(at) ^ head | load64(at + last) ^ tail) & mask | start[0] ^ 0x0a
        if named > 16:
            differences |= memcmp(at + 8, field.named + 8, last - 8) != 0
        fits = -<size_t>((differences == 0) & (size >= named) & (size <= records[i].end - at))
        found[i].at = either(fits, at + named, blank.at)
        found[i].end = either(fits, <uint8_t*>(<size_t>at + size), blank.end)
        records[i].at = either(fits, <uint8_t*>(<size_t>at + size), start)


cdef inline void prefetch_record(Span record) noexcept nogil:
    cdef int64_t i
    for i in range(0, min(record.size, 1024), 64):
        prefetch(record.start + i)


@cython.final
cdef class Batch:
    """One call's copy of the fields, with their buffers."""

    cdef Growable memory, entries  # the fields; and for each, a Cursor for each row of a tile
    cdef Field* fields
    cdef const int32_t* table
    cdef int32_t* order  # in which the keys are expected
    cdef int32_t count, shift
    cdef int64_t rows, stride, tile_rows, setbacks
    cdef bint skip_unknown
    cdef object present

    def __dealloc__(self):
        cdef int i
        for i in range(self.count):
            release(&self.fields[i].values)
            release(&self.fields[i].copies)
            release(&self.fields[i].offsets)
            release(&self.fields[i].splits)
        release(&self.memory)
        release(&self.entries)

    cdef inline Cursor* entries_of(self, int64_t number) noexcept nogil:
        return <Cursor*>self.entries.data + number * self.tile_rows

    cdef bint look_up_rest(self, Cursor entries, int64_t row) noexcept nogil:
        """Find the fields of a record's remaining entries by their keys."""
        cdef const Field* fields = self.fields
        cdef const int32_t* table = self.table
        cdef Cursor entry, body
        cdef Cursor* found
        cdef int64_t number
        cdef uint64_t tag, slot
        cdef int shift = self.shift
        cdef Key key
        while entries.at != entries.end:
            if not read_field(&entries, &tag, &entry) or tag != 0x0a:
                return False
            if not read_field(&entry, &tag, &body) or tag != 0x0a:
                return False
            key = key_at(body.at, body.end - body.at, entries.end)
            slot = hash_of(key) >> shift
            number = table[slot]
            while number >= 0 and not same_key(&fields[number].key, key):
                slot = (slot + 1) & (~<uint64_t>0 >> shift)
                number = table[slot]
            if number < 0:
                if not (self.skip_unknown and only_field(entry, 0x12, &body)):
                    return False
                continue
            found = self.entries_of(number) + row
            if found.at != fields[number].blank.at:  # a repeated key
                return False
            found[0] = entry
        return True

    cdef bint comes_before(self, int32_t one, int32_t other, int64_t rows) noexcept nogil:
        """Whether it does in the tile's first record that has both."""
        cdef const Cursor* ones = self.entries_of(one)
        cdef const Cursor* others = self.entries_of(other)
        cdef int64_t i
        for i in range(rows):
            if ones[i].at != self.fields[one].blank.at:
                if others[i].at != self.fields[other].blank.at:
                    return ones[i].at < others[i].at
        return False

    cdef void learn_order(self, int64_t rows) noexcept nogil:
        """Sort the fields as this tile has them. A wrong order costs only time."""
        cdef int32_t i, at
        for i in range(1, self.count):
            at = i
            while at and self.comes_before(self.order[at], self.order[at - 1], rows):
                self.order[at], self.order[at - 1] = self.order[at - 1], self.order[at]
                at -= 1

    cdef bint read_tile(self, const Span* spans, int64_t first) noexcept nogil:
        cdef int64_t i, row, strays = 0, rows = min(self.tile_rows, self.rows - first)
        cdef Cursor records[TILE_ROWS]
        cdef Cursor* found
        cdef Field* field
        cdef Span span
        for row in range(rows):
            span = spans[first + row]
            records[row] = Cursor(span.start, span.start + span.size)
            if span.size and not (
                span.size <= MAX_RECORD and only_field(records[row], 0x0a, &records[row])
            ):
                return False
        for i in range(self.count):
            field, found = &self.fields[self.order[i]], self.entries_of(self.order[i])
            if self.setbacks < 2:
                take_expected(field, records, found, rows)
            else:
                for row in range(rows):
                    found[row] = field.blank
        for row in range(rows):
            if records[row].at != records[row].end:
                strays += 1
                if not self.look_up_rest(records[row], row):
                    return False
        # Two tiles in a row whose order was mostly wrong end the guessing.
        self.setbacks = self.setbacks + 1 if 2 * strays > rows else 0
        if self.setbacks == 1 and self.count <= MOST_REORDERED and first + rows < self.rows:
            self.learn_order(rows)
        cdef int64_t fetched = 0, coming = min(rows, self.rows - first - rows)
        for i in range(self.count):
            # The next tile's records, a few at a time: the processor drops a burst of prefetches.
            while fetched * self.count < (i + 1) * coming:
                prefetch_record(spans[first + rows + fetched])
                fetched += 1
            if not put_tile(&self.fields[i], Tile(first, rows, self.entries_of(i))):
                return False
        return True

    cdef bint make_room(self, int64_t total, int64_t longest) noexcept nogil:
        """For records of `total` bytes. False if it would take far more memory than they do."""
        cdef int64_t i, size, slack, spare = FREE_BYTES + 16 * total
        cdef Field* field
        for i in range(self.count):
            field = &self.fields[i]
            size = 8 if field.count == VARYING else field.count * field.width
            if size > spare // self.rows:
                return False
            spare -= size * self.rows
            if field.count == VARYING:
                if not reserve(&field.splits, 8 * self.rows + 8):
                    return False
                field.splits.size = 8 * self.rows + 8
                memset(field.splits.data, 0, field.splits.size)
                continue
            # A row that is too long is only noticed once it has been decoded.
            slack = min(10 * field.count, longest) * field.width if field.form == INTEGERS else 0
            if not reserve(&field.values, size * self.rows + slack + VECTOR_SLACK):
                return False
            field.values.size = size * self.rows
        return True

    cdef void expect_more(self, double times) noexcept nogil:
        """Size the growing buffers from the first records. Failing only means growing later."""
        cdef int64_t i, size
        cdef Field* field
        for i in range(self.count):
            field = &self.fields[i]
            if field.count == VARYING:
                reserve(&field.values, <int64_t>(field.values.size * times))
            if field.form == STRINGS:
                size = <int64_t>(field.copies.size * times)
                reserve(&field.copies, size + TILE_ROWS * SHORT_BYTES)

    cdef bint read(self, const Span* spans) noexcept nogil:
        cdef int64_t i, row, total = 0, longest = 0, sampled = 0, rows = self.rows
        # With few fields, a smaller tile spreads its prefetches more evenly.
        cdef int64_t tile = TILE_ROWS if self.count > FEW_FIELDS else TILE_ROWS // 2
        self.tile_rows = min(rows, tile)
        for row in range(rows):
            total += spans[row].size
            longest = max(longest, spans[row].size)
            if row < tile:
                sampled = total
        if not self.make_room(total, longest):
            return False
        if not reserve(&self.entries, self.count * self.tile_rows * sizeof(Cursor)):
            return False
        for i in range((rows + tile - 1) // tile):
            if not self.read_tile(spans, i * tile):
                return False
            if i == 0 and rows > tile:
                self.expect_more(1.1 * total / (sampled + 1) - 1)
        for i in range(self.count):
            if not finish(&self.fields[i], rows):
                return False
        return True


@cython.final
cdef class TypedDecoder:
    """Decodes these features. Any number of threads may use it at once."""

    cdef list specs
    cdef object memory, table, order
    cdef Field* fields
    cdef int32_t count, shift
    cdef bint skip_unknown

    def __init__(self, list specs not None, bint skip_unknown):
        cdef int32_t i
        cdef uint64_t slot
        if not specs:
            raise ValueError("there must be a feature to decode")
        self.specs = [(name, name.encode(), *rest) for name, *rest in specs]
        self.count, self.skip_unknown = len(specs), skip_unknown
        self.memory = np.zeros(len(specs) * sizeof(Field), BYTE)
        self.fields = <Field*>data_of(self.memory, 1, len(specs) * sizeof(Field))
        # Nearly empty while it fits the cache: each collision is a branch that is hard to predict.
        bits = max(len(specs).bit_length() + 2, min(len(specs).bit_length() + 6, 12))
        self.table, self.shift = np.full(1 << bits, -1, np.int32), 64 - bits
        cdef int32_t* table = <int32_t*>data_of(self.table, 4, 1 << bits)
        for i in range(self.count):
            describe(&self.fields[i], self.specs[i])
            slot = hash_of(self.fields[i].key) >> self.shift
            while table[slot] >= 0:
                slot = (slot + 1) % len(self.table)
            table[slot] = i
        # As tfrio and TensorFlow's deterministic serializer write them.
        order = sorted(range(self.count), key=lambda number: self.specs[number][1] + b"\xff")
        self.order = np.array(order, np.int32)

    cdef Batch decoded(self, object payloads):
        cdef int64_t i, rows = payloads.size
        cdef const Span* spans = <Span*>data_of(payloads, sizeof(Span), rows)
        cdef bint good
        cdef Batch batch = Batch.__new__(Batch)
        if rows == 0 or rows > (FREE_BYTES << 3) // self.count:
            return None
        if not (
            reserve(&batch.memory, self.count * (sizeof(Field) + 4))
            and append(&batch.memory, self.fields, self.count * sizeof(Field))
            and append(&batch.memory, cnp.PyArray_DATA(self.order), 4 * self.count)
        ):
            raise MemoryError
        batch.fields, batch.count = <Field*>batch.memory.data, self.count
        batch.order = <int32_t*>(batch.fields + self.count)
        batch.table = <int32_t*>cnp.PyArray_DATA(self.table)
        batch.shift, batch.skip_unknown = self.shift, self.skip_unknown
        # Not a power of two apart, or all fields would share one set of the cache.
        batch.rows, batch.stride = rows, rows if rows < 64 else (rows + 63) // 64 * 64 | 64
        batch.present = empty(self.count * batch.stride, BOOL)
        cdef uint8_t* present = <uint8_t*>cnp.PyArray_DATA(batch.present)
        memset(present, 0, self.count * batch.stride)
        for i in range(self.count):
            batch.fields[i].present = present + i * batch.stride
        if rows == 1 and spans[0].size < 1 << 16:  # getting the GIL back could take far longer
            good = batch.read(spans)
        else:
            with nogil:
                good = batch.read(spans)
        return batch if good else None

    def columns(self, payloads):
        """For each feature, the arrays that typed.pyi lists."""
        cdef Batch batch = self.decoded(payloads)
        cdef int64_t i
        cdef Field* field
        if batch is None:
            return None
        columns = []
        for i in range(self.count):
            field, (_, _, _, dtype, shape, _, _) = &batch.fields[i], self.specs[i]
            values = to_array(&field.values, dtype)
            if field.count == VARYING:
                values = values.reshape(-1, *shape[1:]) if len(shape) > 1 else values
            elif shape:
                values = values.reshape(batch.rows, *shape)
            columns.append(
                (
                    values,
                    (to_array(&field.splits, INT64),) if field.count == VARYING else (),
                    batch.present[i * batch.stride :][: batch.rows] if field.present else None,
                    to_array(&field.copies, BYTE) if field.form == STRINGS else None,
                    to_array(&field.offsets, INT32) if field.offsets.size else None,
                )
            )
        return columns

    def records(self, payloads):
        """Each record as a dict of NumPy scalars, arrays, str, bytes and None."""
        cdef Batch batch = self.decoded(payloads)
        cdef int64_t i, row
        cdef Field* field
        cdef tuple spec
        if batch is None:
            return None
        cdef list records = [{} for _ in range(batch.rows)]
        for i in range(self.count):
            field, spec = &batch.fields[i], self.specs[i]
            for row in range(batch.rows):
                if field.present and not field.present[row]:
                    value = None
                else:
                    value = value_in(field, row, <cnp.dtype>spec[3], <tuple>spec[4])
                PyDict_SetItem(records[row], spec[0], value)
        return records


cdef object value_in(const Field* field, int64_t row, cnp.dtype dtype, tuple shape):
    cdef int64_t i, first = row * field.count, count = field.count
    cdef const int64_t* splits = <int64_t*>field.splits.data
    if field.count == VARYING:
        first = splits[row] * field.multiple
        count = splits[row + 1] * field.multiple - first
    cdef const uint8_t* at = field.values.data + first * field.width if count else NULL
    if field.form == STRINGS:
        if not shape:
            return to_object((<Span*>at)[0], field.is_text)
        array = np.empty(count, OBJECT)
        for i in range(count):
            array[i] = to_object((<Span*>at)[i], field.is_text)
    elif not shape:
        return PyArray_Scalar(<void*>at, dtype, NULL)
    else:
        array = new_array(count, dtype)
        if count:
            memcpy(cnp.PyArray_DATA(array), at, count * field.width)
    if len(shape) > 1:
        rows = count // field.multiple if field.count == VARYING else shape[0]
        return array.reshape(rows, *shape[1:])
    return array


cdef int describe(Field* field, tuple spec) except -1:
    _, key, kind, dtype, shape, is_text, unset_is_empty = spec
    cdef const uint8_t* start = <uint8_t*>PyBytes_AS_STRING(key)
    cdef uint64_t tag = kind << 3 | 2
    varies = shape[:1] == (None,)
    size = int(np.prod(shape[varies:], dtype=object))
    if not 0 < size <= MAX_RECORD or dtype.itemsize > 16 or dtype.hasobject:
        raise ValueError(f"cannot decode {dtype} values of the shape {shape}")
    field.key = key_at(start, len(key), start + len(key))
    field.pattern = 0x000a02000412ULL | tag << 16
    field.width, field.is_text, field.unset_is_empty = dtype.itemsize, is_text, unset_is_empty
    field.count, field.multiple = VARYING if varies else size, size
    field.form = STRINGS if dtype.kind == "V" else INTEGERS if kind == INT64_LIST else COPIED
    if field.form == INTEGERS:
        if dtype.kind not in "biumM":
            raise ValueError(f"integers cannot be decoded as {dtype}")
        limits = np.iinfo(np.int64 if dtype.kind in "bmM" else dtype)
        field.low = 0 if dtype.kind == "b" else limits.min
        field.high = 1 if dtype.kind == "b" else min(limits.max, 2**63 - 1)
    elif field.form == STRINGS and (kind != BYTES_LIST or dtype.itemsize != sizeof(Span)):
        raise ValueError("strings are decoded as spans")
    prepare_header(field)
    field.named[0], field.named[1] = 0x0a, <uint8_t>field.key.span.size
    memcpy(&field.named[2], start, min(field.key.span.size, NAMED_BYTES))
    cdef uint64_t zeros = 0 if field.form == STRINGS else 1 if field.form == INTEGERS else 4
    store64(field.zero + 2, field.pattern + zeros * 0x010001000100ULL)
    field.blank = Cursor(&field.zero[2], &field.zero[8 + zeros])
    return 0
