"""Decode Examples of a known schema straight into their final buffers.

Compiled because it visits every value. This is the fast path of `decode.pyx`: it takes records as
every writer lays them out, with their keys in any order and any of them missing. For anything
else (a repeated key, an unknown field, a value that does not fit) it gives up, and the general
decoder then finds the result or the error. `encode.pyx` draws the layout.

It works on a tile of a few dozen records at a time, and on one feature after another. First it
finds each feature's entries, by expecting the keys in the order that earlier records had; those
that come in another order are looked up by hash. Then `values.pxd` copies their values, and
`results.pyx` hands the buffers to Python.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from tfrio._core.values cimport (
    COPIED,
    INTEGERS,
    NAMED_BYTES,
    SHORT_BYTES,
    STRINGS,
    VARYING,
    Field,
    Key,
    Tile,
    finish,
    only_field,
    put_late,
    put_tile,
)

from .memory cimport append, data_of, release, reserve
from .vectors cimport VECTOR_SLACK, vectors_prepare
from .wire cimport (
    BYTES_LIST,
    INT64_LIST,
    MAX_RECORD,
    Cursor,
    Span,
    load64,
    prefetch,
    put_varint,
    read_field,
    store64,
    varint_size,
)

import math
import os

import numpy as np

cnp.import_array()
vectors_prepare()

# A file cannot be made to collide in a table whose hash it does not know.
cdef uint64_t HEAD_SEED = int.from_bytes(os.urandom(8), "little") | 1
cdef uint64_t TAIL_SEED = int.from_bytes(os.urandom(8), "little") << 1 & (2**64 - 1)

cdef enum:
    FREE_BYTES = 1 << 25  # that nulls may take in one call, beyond the size of the records
    TILE_ROWS = 32
    SPARE_ROWS = 8  # that a tile takes on, to leave no tiny one after it
    FEW_FIELDS = 8
    WIDE = 512  # with more fields, the entries of a tile do not stay in the cache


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


cdef void prepare_header(Field* field) noexcept nogil:
    """Note the bytes between the key and the values, which all entries of so many floats share."""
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


cdef void take_expected(
    const Field* field, Cursor* records, Cursor* found, int64_t rows
) noexcept nogil:
    """Take this field's entry from each record in which it comes next."""
    cdef int64_t i, named = 2 + field.key.span.size  # the bytes of 0a size key
    # Each constant makes a loop of its own, and the one without a call keeps all in registers.
    if named <= 16:
        take_named(field, named, False, records, found, rows)
    elif named <= NAMED_BYTES:
        take_named(field, named, True, records, found, rows)
    else:
        for i in range(rows):
            found[i] = field.blank


cdef inline void take_named(
    const Field* field, int64_t named, bint is_long, Cursor* records, Cursor* found, int64_t rows
) noexcept nogil:
    cdef int64_t i, size, room, last = max(named - 8, 0)
    cdef uint64_t differences, mask = ~<uint64_t>0 >> (64 - 8 * min(named, 8))
    cdef uint64_t head = load64(field.named), tail = load64(field.named + last)
    cdef const uint8_t* at
    cdef const uint8_t* start
    cdef const uint8_t* blank = field.blank.at
    cdef int64_t blank_size = field.blank.end - blank
    cdef size_t fits
    for i in range(rows):
        start = records[i].at
        room = records[i].end - start - 2
        if room < last + 9:
            found[i] = field.blank
            continue
        size, at = start[1], start + 2
        if size > 127:
            size, at, room = size + (start[2] - 1) * 128 if start[2] < 128 else 0, at + 1, room - 1
        differences = (load64(at) ^ head | load64(at + last) ^ tail) & mask | start[0] ^ 0x0a
        differences |= <uint64_t>(size - named | room - size) >> 63
        if is_long:
            differences |= memcmp(at + 8, field.named + 8, last - 8) != 0
        fits = -<size_t>(differences == 0)
        records[i].at = start + (at - start + size & fits)
        at = <uint8_t*>(<size_t>blank + (<size_t>at + named - <size_t>blank & fits))
        found[i] = Cursor(at, at + (blank_size + (size - named - blank_size & fits)))


cdef inline void prefetch_record(Span record) noexcept nogil:
    cdef int64_t i
    for i in range(0, min(record.size, 1024), 64):
        prefetch(record.start + i)


cdef inline void prefetch_field(const Field* field) noexcept nogil:
    cdef size_t at
    for at in range(0, sizeof(Field), 64):
        prefetch(<uint8_t*>field + at)


cdef inline void prefetch_output(const Field* field, int64_t row) noexcept nogil:
    cdef size_t at, start = <size_t>field.values.data + row * field.count * field.width
    for at in range(0, 192, 64):
        prefetch(<void*>(start + at))
    prefetch(field.present + row)


@cython.final
cdef class Batch(Consumer):
    """One call's copy of the fields, with their buffers."""

    def __dealloc__(self):
        cdef int i
        for i in range(self.count):
            release(&self.fields[i].values)
            release(&self.fields[i].copies)
            release(&self.fields[i].offsets)
            release(&self.fields[i].splits)
        release(&self.memory)
        release(&self.entries)
        release(&self.present)

    cdef inline Cursor* entries_of(self, int64_t number) noexcept nogil:
        return <Cursor*>self.entries.data + number * (self.tile_rows + SPARE_ROWS)

    cdef inline bint is_eager(self, const Field* field) noexcept nogil:
        """Tell whether a field's values are copied as soon as its expected entries are found."""
        if self.count <= WIDE or self.setbacks >= 2 or field.form == STRINGS:
            return False
        return field.count == 1 or (field.form == COPIED and field.count != VARYING)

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
            if self.is_eager(&fields[number]):
                if not put_late(&self.fields[number], self.done + row, entry):
                    return False
                continue
            found = self.entries_of(number) + row
            if found.at != fields[number].blank.at:  # a repeated key
                return False
            found[0] = entry
        return True

    cdef bint comes_before(self, int32_t one, int32_t other, int64_t rows) noexcept nogil:
        """Compare two fields' places in the tile's first record that has both."""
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

    cdef bint read_tile(self, const Span* spans, int64_t rows, int64_t coming) noexcept nogil:
        """Decode the next `rows` records, and prefetch the `coming` ones after them."""
        cdef int64_t i, row, strays = 0, fetched = 0
        cdef Cursor records[TILE_ROWS + SPARE_ROWS]
        cdef Cursor at_once[TILE_ROWS + SPARE_ROWS]
        cdef Cursor* found
        cdef Field* field
        cdef Span span
        for row in range(rows):
            span = spans[row]
            records[row] = Cursor(span.start, span.start + span.size)
            if span.size and not (
                span.size <= MAX_RECORD and only_field(records[row], 0x0a, &records[row])
            ):
                return False
        for i in range(self.count):
            field, found = &self.fields[self.order[i]], self.entries_of(self.order[i])
            if self.is_eager(field):
                if i + 8 < self.count:
                    prefetch_field(&self.fields[self.order[i + 8]])
                    prefetch_output(&self.fields[self.order[i + 4]], self.done)
                for row in range(i & 1, rows, 2):  # more streams than the processor follows
                    prefetch(<void*>(<size_t>records[row].at + 256))
                take_expected(field, records, at_once, rows)
                if not put_tile(field, Tile(self.done, rows, &at_once[0])):
                    return False
            elif self.setbacks < 2:
                take_expected(field, records, found, rows)
            else:
                for row in range(rows):
                    found[row] = field.blank
        for row in range(rows):
            if records[row].at != records[row].end:
                strays += 1
                if not self.look_up_rest(records[row], row):
                    return False
        for i in range(self.count):
            # The next tile's records, a few at a time: the processor drops a burst of prefetches.
            while fetched * self.count < (i + 1) * coming:
                prefetch_record(spans[rows + fetched])
                fetched += 1
            if self.is_eager(&self.fields[i]):
                continue
            if not put_tile(&self.fields[i], Tile(self.done, rows, self.entries_of(i))):
                return False
        # Two tiles in a row whose order was mostly wrong end the guessing.
        self.setbacks = self.setbacks + 1 if 2 * strays > rows else 0
        if self.setbacks == 1 and self.count <= WIDE and self.done + rows < self.rows:
            self.learn_order(rows)
        self.done += rows
        return True

    cdef bint expect(self, int64_t count, int64_t nbytes) noexcept nogil:
        """Allocate for so many records, unless that would take far more memory than they do."""
        cdef int64_t i, size, slack, spare = FREE_BYTES + 16 * nbytes
        cdef Field* field
        if self.rows or not 0 < count <= (FREE_BYTES << 3) // self.count:
            return False
        self.rows, self.nbytes = count, nbytes
        # With few fields, a smaller tile spreads its prefetches more evenly.
        self.tile_rows = min(count, TILE_ROWS if self.count > FEW_FIELDS else TILE_ROWS // 2)
        # Not a power of two apart, or all fields would share one set of the cache.
        self.stride = count if count < 64 else (count + 63) // 64 * 64 | 64
        if not reserve(&self.entries, self.count * (self.tile_rows + SPARE_ROWS) * sizeof(Cursor)):
            return False
        if not reserve(&self.present, self.count * self.stride):
            return False
        self.present.size = self.count * self.stride
        memset(self.present.data, 0, self.present.size)
        for i in range(self.count):
            field = &self.fields[i]
            field.present = self.present.data + i * self.stride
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
            slack = min(10 * field.count, nbytes) * field.width if field.form == INTEGERS else 0
            if not reserve(&field.values, size * self.rows + slack + VECTOR_SLACK):
                return False
            field.values.size = size * self.rows
        return True

    cdef void expect_more(self, const Span* spans) noexcept nogil:
        """Size the growing buffers from the first records. Failing only means growing later."""
        cdef int64_t i, size = 1
        for i in range(self.done):
            size += spans[i].size
        cdef double times = min(1.1 * self.nbytes / size, 2.0 * self.rows / self.done) - 1
        cdef Field* field
        for i in range(self.count):
            field = &self.fields[i]
            if field.count == VARYING:
                reserve(&field.values, <int64_t>(field.values.size * times))
            if field.form == STRINGS:
                size = <int64_t>(field.copies.size * times)
                reserve(&field.copies, size + TILE_ROWS * SHORT_BYTES)

    cdef bint take(self, const Span* records, int64_t count) noexcept nogil:
        cdef int64_t i, rows, at = 0
        if count > self.rows - self.done:
            return False
        while at < count:
            rows = count - at if count - at <= self.tile_rows + SPARE_ROWS else self.tile_rows
            if not self.read_tile(records + at, rows, min(rows, count - at - rows)):
                return False
            if self.done == rows < self.rows:
                self.expect_more(records)
            at += rows
        for i in range(self.count if self.done == self.rows else 0):
            if not finish(&self.fields[i], self.rows):
                return False
        self.is_complete = self.done == self.rows
        return True

    def decode(self, payloads):
        """Take all the records at once, from an array of spans. Return whether they all fit."""
        cdef int64_t i, nbytes = 0, rows = payloads.size
        cdef const Span* spans = <Span*>data_of(payloads, sizeof(Span), rows)
        if rows == 1 and spans[0].size < 1 << 16:  # getting the GIL back could take far longer
            return self.expect(1, spans[0].size) and self.take(spans, 1)
        with nogil:
            for i in range(rows):
                nbytes += spans[i].size
            if self.expect(rows, nbytes):
                self.take(spans, rows)
        return self.is_complete


@cython.final
cdef class TypedDecoder:
    """Decodes these features. Any number of threads may use it at once."""

    def __init__(self, list specs not None, bint skip_unknown):
        cdef int32_t i
        cdef uint64_t slot
        if not specs:
            raise ValueError("there must be a feature to decode")
        self.specs, self.keys = specs[:], [spec[0].encode() for spec in specs]
        dims = [dim for spec in specs for dim in spec[3] if dim is not None]
        self.dims = np.array(dims, np.int64)
        cdef const int64_t* next_dims = <int64_t*>data_of(self.dims, 8, len(dims))
        self.count, self.skip_unknown = len(specs), skip_unknown
        self.memory = np.zeros(len(specs) * sizeof(Field), np.uint8)
        self.fields = <Field*>data_of(self.memory, 1, len(specs) * sizeof(Field))
        # Nearly empty while it fits the cache: each collision is a branch that is hard to predict.
        bits = max(len(specs).bit_length() + 2, min(len(specs).bit_length() + 6, 12))
        self.table, self.shift = np.full(1 << bits, -1, np.int32), 64 - bits
        cdef int32_t* table = <int32_t*>data_of(self.table, 4, 1 << bits)
        for i in range(self.count):
            describe(&self.fields[i], self.keys[i], self.specs[i])
            self.fields[i].dims = next_dims
            next_dims += self.fields[i].rank
            slot = hash_of(self.fields[i].key) >> self.shift
            while table[slot] >= 0:
                slot = (slot + 1) & (~<uint64_t>0 >> self.shift)
            table[slot] = i
        # As tfrio and TensorFlow's deterministic serializer write them.
        order = sorted(range(self.count), key=[key + b"\xff" for key in self.keys].__getitem__)
        self.order = np.array(order, np.int32)

    def start(self, bint joins_strings=False):
        """Make an empty batch. If it `joins_strings`, even long ones are copied end to end."""
        cdef int64_t i
        cdef Batch batch = Batch.__new__(Batch)
        if not (
            reserve(&batch.memory, self.count * (sizeof(Field) + 4))
            and append(&batch.memory, self.fields, self.count * sizeof(Field))
            and append(&batch.memory, cnp.PyArray_DATA(self.order), 4 * self.count)
        ):
            raise MemoryError
        batch.fields, batch.count = <Field*>batch.memory.data, self.count
        batch.order = <int32_t*>(batch.fields + self.count)
        batch.table = <int32_t*>cnp.PyArray_DATA(self.table)
        batch.decoder, batch.shift, batch.skip_unknown = self, self.shift, self.skip_unknown
        for i in range(self.count):
            if joins_strings or batch.fields[i].is_text:
                batch.fields[i].longest_copied = MAX_RECORD
            elif batch.fields[i].form == STRINGS:
                batch.keeps_records = True
        return batch


cdef int describe(Field* field, bytes key, tuple spec) except -1:
    _, kind, dtype, shape, is_text, unset_is_empty, zeros_are_default = spec
    cdef const uint8_t* start = <uint8_t*>PyBytes_AS_STRING(key)
    cdef uint64_t tag = kind << 3 | 2
    varies = shape[:1] == (None,)
    size = math.prod(shape[varies:])
    if not 0 < size <= MAX_RECORD or dtype.itemsize > 16 or dtype.hasobject:
        raise ValueError(f"cannot decode {dtype} values of the shape {shape}")
    field.key = key_at(start, len(key), start + len(key))
    field.pattern = 0x000a02000412ULL | tag << 16
    field.width, field.is_text, field.unset_is_empty = dtype.itemsize, is_text, unset_is_empty
    field.is_bool, field.zeros_are_default = dtype.kind == "b", zeros_are_default
    field.rank, field.longest_copied = len(shape) - varies, SHORT_BYTES
    field.count, field.multiple = VARYING if varies else size, size
    field.form = STRINGS if dtype.kind == "V" else INTEGERS if kind == INT64_LIST else COPIED
    if field.form == INTEGERS:
        if dtype.kind not in "biumM":
            raise ValueError(f"integers cannot be decoded as {dtype}")
        bits = 1 if field.is_bool else min(8 * dtype.itemsize - (dtype.kind != "u"), 63)
        field.low, field.high = 0 if dtype.kind in "bu" else -(2**bits), 2**bits - 1
    elif field.form == STRINGS and (kind != BYTES_LIST or dtype.itemsize != sizeof(Span)):
        raise ValueError("strings are decoded as spans")
    prepare_header(field)
    field.named[0], field.named[1] = 0x0a, <uint8_t>field.key.span.size
    memcpy(&field.named[2], start, min(field.key.span.size, NAMED_BYTES))
    cdef uint64_t zeros = 0 if field.form == STRINGS else 1 if field.form == INTEGERS else 4
    store64(field.zero + 2, field.pattern + zeros * 0x010001000100ULL)
    field.blank = Cursor(&field.zero[2], &field.zero[8 + zeros])
    return 0
