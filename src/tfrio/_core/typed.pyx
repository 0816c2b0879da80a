"""Examples of a known schema, decoded straight into their final arrays.

Compiled because it visits every value. This is the fast path of `decode.pyx`: it takes records as
every writer lays them out, with their keys in any order and any of them missing. For anything
else (a repeated key, an unknown field, a value that does not fit) it gives None, and the general
decoder then finds the result or the error. `encode.pyx` draws the layout.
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
cdef object INT64 = np.dtype(np.int64)
cdef object OBJECT = np.dtype(object)
# A file cannot be made to collide in a table whose hash it does not know.
cdef uint64_t HASH_SEED = int.from_bytes(os.urandom(8), "little") | 1

cdef enum:
    HEADER_BYTES = 32
    SHORT_BYTES = 64  # longer values stay where they are, unless they are text
    FREE_BYTES = 1 << 25  # that nulls may take in one call, beyond the size of the records
    CACHED_FIELDS = 256
    VARYING = -1

cdef enum Form:
    INTEGERS
    COPIED  # floats, and the "raw" encoding
    STRINGS

cdef struct Key:
    uint64_t head  # the first eight bytes
    uint64_t tail  # the last eight, of a key that has more
    Span span

cdef struct Field:
    Key key
    uint64_t pattern   # the tags of a short entry, from its value on
    int32_t successor  # the field that came next last time
    uint8_t form, width, is_text, unset_is_empty
    int64_t count      # of values in a row, or VARYING
    int64_t low, high  # of integers
    uint8_t* present   # for each row
    Growable values
    Growable copies    # the strings that were copied, end to end
    Growable splits    # int64; until `finish`, each row's count
    int64_t multiple   # of a count that varies
    int64_t header_size
    uint8_t header[HEADER_BYTES]  # of every entry, if all are alike up to their values


cdef inline Key key_at(const uint8_t* at, int64_t size, const uint8_t* limit) noexcept nogil:
    cdef uint64_t head = 0
    cdef int64_t i
    if size > 8:
        return Key(load64(at), load64(at + size - 8), Span(at, size))
    if limit - at >= 8 and size:
        head = load64(at) & (~<uint64_t>0 >> (64 - 8 * size))
    else:
        for i in range(size):
            head |= <uint64_t>at[i] << 8 * i
    return Key(head, 0, Span(at, size))


cdef inline bint same_key(const Key* ours, Key key) noexcept nogil:
    if (ours.head ^ key.head) | (ours.tail ^ key.tail) | <uint64_t>(ours.span.size ^ key.span.size):
        return False
    return key.span.size <= 16 or memcmp(ours.span.start, key.span.start, key.span.size) == 0


cdef inline uint64_t hash_of(Key key) noexcept nogil:
    cdef uint64_t state = key.head * HASH_SEED
    cdef int64_t i
    if key.span.size > 8:
        for i in range(8, key.span.size - 8, 8):
            state = (state ^ state >> 29 ^ load64(key.span.start + i)) * HASH_SEED
        state = (state ^ state >> 29 ^ key.tail) * HASH_SEED
    return (state ^ state >> 32) * 0x9e3779b97f4a7c15ULL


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


cdef inline bint put_short(
    Field* field, int64_t row, const uint8_t* at, int64_t size, const uint8_t* limit
) noexcept nogil:
    """The one value, or the packed values, of an entry of under 128 bytes."""
    cdef uint64_t word, used
    field.present[row] = True
    if field.form == STRINGS:
        if field.count != 1:
            return put_strings(field, row, Cursor(at - 2, at + size))
        if size > 32 or limit - at < 32 or field.copies.capacity - field.copies.size < 32:
            return put_string(field, <Span*>field.values.data + row, Span(at, size))
        memcpy(field.copies.data + field.copies.size, at, 32)
        field.copies.size += size
        (<Span*>field.values.data)[row].size = size
        return True
    if field.count != 1 or field.form != INTEGERS or <uint64_t>(size - 1) > 7 or limit - at < 8:
        return put_numbers(field, row, Cursor(at, at + size))
    # One varint of up to eight bytes, with no branch on its length.
    used = ~<uint64_t>0 >> (64 - 8 * size)
    word = load64(at) & used
    if (word ^ used >> 8) & 0x8080808080808080ULL:
        return False
    word = word & 0x007f007f007f007fULL | (word & 0x7f007f007f007f00ULL) >> 1
    word = word & 0x00003fff00003fffULL | (word & 0x3fff00003fff0000ULL) >> 2
    word = word & 0x0fffffff | word >> 32 << 28
    store64(field.values.data + row * field.width, word)
    return <int64_t>word <= field.high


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
    cdef const uint8_t* at = field.copies.data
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
    for i in range(count):
        if spans[i].size <= longest:
            spans[i].start = at
            at += spans[i].size
    if field.is_text and not is_utf8_text(field.copies.data, field.copies.size, &is_ascii):
        return False
    for i in range(0 if is_ascii else count):  # no character may lie across two strings
        if spans[i].size and spans[i].start[0] >> 6 == 2:
            return False
    return True


cdef void prepare_header(Field* field) noexcept nogil:
    """All entries of so many floats start with the same bytes."""
    cdef int64_t i
    cdef int64_t sizes[4]  # of the values, the list, the Feature and the entry
    cdef uint8_t header[HEADER_BYTES + 48]
    cdef uint8_t* out = header
    if field.form != COPIED or field.count < 1 or field.key.span.size > HEADER_BYTES:
        return
    sizes[0] = field.count * field.width
    for i in range(3):
        sizes[i + 1] = 1 + varint_size(sizes[i]) + sizes[i]
    out[0] = 0x0a
    out = put_varint(out + 1, sizes[3] + 2 + field.key.span.size)
    out[0], out[1] = 0x0a, <uint8_t>field.key.span.size
    memcpy(out + 2, field.key.span.start, field.key.span.size)
    out += 2 + field.key.span.size
    for i in range(3):
        out[0] = <uint8_t>(field.pattern >> 16 * i)
        out = put_varint(out + 1, sizes[2 - i])
    if out - header <= HEADER_BYTES:
        field.header_size = out - header
        memcpy(field.header, header, field.header_size)


cdef inline bint has_header(const Field* field, const uint8_t* at) noexcept nogil:
    cdef int64_t i, size = field.header_size  # at least ten
    cdef uint64_t differences = load64(at + size - 8) ^ load64(field.header + size - 8)
    for i in range(0, size - 8, 8):
        differences |= load64(at + i) ^ load64(field.header + i)
    return differences == 0


@cython.final
cdef class Batch:
    """One call's copy of the fields, with their buffers."""

    cdef Growable memory
    cdef Field* fields
    cdef const int32_t* table
    cdef int32_t count, first, shift
    cdef int64_t rows, stride, surprises
    cdef bint skip_unknown
    cdef object present

    def __dealloc__(self):
        cdef int i
        for i in range(self.count):
            release(&self.fields[i].values)
            release(&self.fields[i].copies)
            release(&self.fields[i].splits)
        release(&self.memory)

    cdef inline Field* look_up(self, Key key) noexcept nogil:
        cdef uint64_t slot = hash_of(key) >> self.shift
        while self.table[slot] >= 0:
            if same_key(&self.fields[self.table[slot]].key, key):
                return &self.fields[self.table[slot]]
            slot = (slot + 1) & (~<uint64_t>0 >> self.shift)
        return NULL

    cdef inline bint read_record(self, Span span, int64_t row, bint predicts) noexcept nogil:
        """With `predicts`, each key is first taken for the one that came there last time."""
        cdef Cursor entries, entry, body
        cdef const uint8_t* at
        cdef int64_t size, key_size
        cdef uint64_t tag, found
        cdef bint is_short
        cdef Key key
        cdef int32_t* following = &self.first
        cdef Field* field
        if span.size == 0:
            return True
        if span.size > MAX_RECORD:
            return False
        if not only_field(Cursor(span.start, span.start + span.size), 0x0a, &entries):
            return False
        while entries.at != entries.end:
            at, field = entries.at, &self.fields[following[0]]
            if predicts and field.header_size:
                size = field.count * field.width
                if field.header_size + size <= entries.end - at and has_header(field, at):
                    if field.present[row]:
                        return False
                    field.present[row] = True
                    if size == 4:
                        memcpy(field.values.data + 4 * row, at + field.header_size, 4)
                    else:
                        memcpy(field.values.data + size * row, at + field.header_size, size)
                    entries.at, following = at + field.header_size + size, &field.successor
                    self.look_ahead(field, row)
                    continue

            # 0a size 0a key_size key 12 size tag size 0a size values, with one byte for each size
            is_short = entries.end - at >= 10 and load32(at) & 0x80ff80ffu == 0x000a000a
            if is_short:
                size, key_size = at[1] - at[3] - 8, at[3]
                is_short = size >= 0 and at[1] + 2 <= entries.end - at
            if is_short:
                entries.at = at + 2 + at[1]
                entry = Cursor(at + 4 + key_size, entries.at)
                key = key_at(at + 4, key_size, entries.end)
            else:
                if not read_field(&entries, &tag, &entry) or tag != 0x0a:
                    return False
                if not read_field(&entry, &tag, &body) or tag != 0x0a:
                    return False
                key = key_at(body.at, body.end - body.at, entries.end)

            if not (predicts and same_key(&field.key, key)):
                field = self.look_up(key)
                if field == NULL:
                    if self.skip_unknown and only_field(entry, 0x12, &body):
                        continue
                    return False
                self.surprises += following[0] != field - self.fields
                following[0] = <int32_t>(field - self.fields)
            following = &field.successor
            if field.present[row]:
                return False
            self.look_ahead(field, row)
            if is_short:
                found = load64(entry.at - 2) >> 16
                if found == field.pattern + size * 0x010001000100ULL:
                    if not put_short(field, row, entry.at + 6, size, entries.end):
                        return False
                    continue
            if not (only_field(entry, 0x12, &body) and put_feature(field, row, body)):
                return False
        return True

    cdef inline void look_ahead(self, const Field* field, int64_t row) noexcept nogil:
        """Thousands of fields do not fit the cache, so fetch one that is about to be needed."""
        if self.count > CACHED_FIELDS and field - self.fields + 16 < self.count:
            prefetch(field + 16)
            prefetch(&field[16].present)
            prefetch(&field[16].header_size)
            prefetch(field[8].present + row)
            prefetch(<void*>(<size_t>field[8].values.data + row * field[8].width))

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
        cdef int i
        cdef Field* field
        for i in range(self.count):
            field = &self.fields[i]
            if field.count == VARYING:
                reserve(&field.values, <int64_t>(field.values.size * times))
            if field.form == STRINGS:
                reserve(&field.copies, <int64_t>(field.copies.size * times) + 32)

    cdef bint read(self, const Span* spans) noexcept nogil:
        cdef int64_t i, row, total = 0, longest = 0, done = 0, rows = self.rows
        cdef bint predicts = True
        for row in range(rows):
            total += spans[row].size
            longest = max(longest, spans[row].size)
        if not self.make_room(total, longest):
            return False
        for row in range(rows):
            # Shuffled records are scattered over far more memory than the cache holds.
            if row + 4 < rows:
                for i in range(0, min(spans[row + 4].size, 1024), 64):
                    prefetch(spans[row + 4].start + i)
            if not self.read_record(spans[row], row, predicts):
                return False
            done += spans[row].size
            if row == 7:
                self.expect_more(1.1 * total / (done + 1) - 1)
            if row & 15 == 15:
                # A wrong prediction costs as much as ten look-ups.
                predicts, self.surprises = self.surprises <= self.count, 0
        for i in range(self.count):
            if not finish(&self.fields[i], rows):
                return False
        return True


@cython.final
cdef class TypedDecoder:
    """Decodes these features. Any number of threads may use it at once."""

    cdef list specs
    cdef object memory, table
    cdef Field* fields
    cdef int32_t count, first, shift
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
        order = sorted(range(self.count), key=lambda number: self.specs[number][1] + b"\xff")
        self.first = order[0]
        for before, after in zip(order, order[1:]):
            self.fields[<int32_t>before].successor = after

    cdef Batch decoded(self, object payloads):
        cdef int64_t i, rows = payloads.size
        cdef const Span* spans = <Span*>data_of(payloads, sizeof(Span), rows)
        cdef bint good
        cdef Batch batch = Batch.__new__(Batch)
        if rows == 0 or rows > (FREE_BYTES << 3) // self.count:
            return None
        if not append(&batch.memory, self.fields, self.count * sizeof(Field)):
            raise MemoryError
        batch.fields, batch.count = <Field*>batch.memory.data, self.count
        batch.table = <int32_t*>cnp.PyArray_DATA(self.table)
        batch.first, batch.shift, batch.skip_unknown = self.first, self.shift, self.skip_unknown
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
        """For each feature: its values, its splits, which rows are not null, and copied strings."""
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
        array.shape = (count // field.multiple, *shape[1:]) if field.count == VARYING else shape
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
    return 0
