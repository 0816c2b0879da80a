"""Columns to framed records. Compiled because it visits every value of every record.

One pass sizes everything and a second writes it, straight from the caller's buffers:

    Example:          0a size { 0a size { 0a size key  12 size Feature } ... }
    SequenceExample:  the same, then 12 size { 0a size { 0a size key  12 size Steps } ... }
    Steps:            { 0a size Feature } ...
    Feature:          0a size { 0a size bytes } ...
                  or  12 size 0a size floats
                  or  1a size 0a size varints

A cell is what one Feature holds: a row's values, or one step's.
"""

cimport numpy as cnp
from libc.math cimport fabs, floor, isfinite, isinf
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from .framing cimport HEADER, OVERHEAD, seal
from .memory cimport data_of, empty
from .wire cimport (
    ABSENT,
    BYTES_LIST,
    FLOAT_LIST,
    INT64_LIST,
    MAX_RECORD,
    NO_KIND,
    Span,
    load32,
    load64,
    put_varint,
    store32,
    store64,
    varint_size,
)

import numpy as np

cnp.import_array()

cdef object BYTE = np.dtype(np.uint8)
cdef object UINT32 = np.dtype(np.uint32)
cdef object INT64 = np.dtype(np.int64)

cdef enum:
    TEMPLATE = 64
    SLACK = TEMPLATE + 16  # templates and varints are written in whole words

cdef struct Field:
    Span key
    int kind
    const uint8_t* values   # (items, width), each item contiguous
    int64_t stride
    int64_t width
    bint doubles
    const int64_t* splits   # cell -> items; NULL for one item a cell
    const uint8_t* states   # per cell: ABSENT, NO_KIND, or else a list; NULL for all lists
    const int64_t* steps    # row -> cells, for a feature list
    const uint8_t* present  # per row, for a feature list; NULL for all
    int64_t cells
    int64_t* sizes          # per cell, the bytes of its values
    int64_t template_for    # the size of values that `template` is the header of
    int64_t template_size
    uint8_t template[TEMPLATE]
    int64_t overflow_row
    bint rounded


class RecordTooLarge(Exception):
    """Arguments: the row and its size."""


class FloatOverflow(Exception):
    """Arguments: the row and the index of the column."""


cdef inline int64_t delimited(int64_t size) noexcept nogil:
    return 1 + varint_size(size) + size


cdef inline uint8_t* put_header(uint8_t* at, uint8_t tag, int64_t size) noexcept nogil:
    at[0] = tag
    return put_varint(at + 1, size)


cdef inline int64_t first_item(const Field* field, int64_t cell) noexcept nogil:
    return field.splits[cell] if field.splits else cell


cdef inline int state_of(const Field* field, int64_t cell) noexcept nogil:
    return field.states[cell] if field.states else field.kind


cdef inline int64_t list_size(const Field* field, int64_t size) noexcept nogil:
    return size if field.kind == BYTES_LIST or size == 0 else delimited(size)


cdef inline int64_t feature_size(const Field* field, int64_t cell) noexcept nogil:
    if state_of(field, cell) == NO_KIND:
        return 0
    return delimited(list_size(field, field.sizes[cell]))


cdef inline int64_t entry_size(const Field* field, int64_t value_size) noexcept nogil:
    return delimited(field.key.size) + delimited(value_size)


cdef int64_t steps_size(const Field* field, int64_t row) noexcept nogil:
    cdef int64_t cell, size = 0
    for cell in range(field.steps[row], field.steps[row + 1]):
        size += delimited(feature_size(field, cell))
    return size


cdef inline int64_t values_size(const Field* field, const uint8_t* at, int64_t n) noexcept nogil:
    cdef int64_t i, size = 0
    if field.kind == FLOAT_LIST:
        return 4 * n
    if field.kind == INT64_LIST:
        for i in range(n):
            size += varint_size(load64(at + 8 * i))
    else:
        for i in range(n):
            size += delimited(load64(at + sizeof(Span) * i + 8))
    return size


cdef void measure(Field* field, int64_t rows, int64_t* totals) noexcept nogil:
    """Size each cell, and add the field's map entries to `totals`."""
    cdef int64_t cell, row, first
    for cell in range(field.cells):
        first = first_item(field, cell)
        field.sizes[cell] = values_size(
            field,
            field.values + first * field.stride,
            (first_item(field, cell + 1) - first) * field.width,
        )
    for row in range(rows):
        if not field.steps:
            if state_of(field, row) != ABSENT:
                totals[row] += delimited(entry_size(field, feature_size(field, row)))
        elif not field.present or field.present[row]:
            totals[row] += delimited(entry_size(field, steps_size(field, row)))


cdef inline void put_floats(uint8_t* out, const uint8_t* at, int64_t count) noexcept nogil:
    cdef int64_t i
    cdef uint32_t bits
    for i in range(count):
        bits = load32(at + 4 * i)
        # TensorFlow's values pass through a double, which quiets a signalling NaN.
        store32(out + 4 * i, bits | <uint32_t>(<int32_t>(bits & 0x7fffffff) > 0x7f800000) << 22)


cdef inline bint put_doubles(uint8_t* out, const uint8_t* at, int64_t count) noexcept nogil:
    """Round to float32. True if any value is large enough to need a closer look."""
    cdef int64_t i
    cdef double wide
    cdef float narrow
    cdef int32_t bits, large = 0
    for i in range(count):
        memcpy(&wide, at + 8 * i, 8)
        narrow = <float>wide
        memcpy(&bits, &narrow, 4)
        store32(out + 4 * i, bits)
        large |= 0x4b7fffff - (bits & 0x7fffffff)  # negative from 2^24 up
    return large < 0


cdef void inspect_doubles(
    Field* field, const uint8_t* at, int64_t count, int64_t row
) noexcept nogil:
    cdef int64_t i
    cdef double wide, narrow
    for i in range(count):
        memcpy(&wide, at + 8 * i, 8)
        narrow = <float>wide
        if narrow == wide or not isfinite(wide):
            continue
        if isinf(narrow):
            if field.overflow_row < 0:
                field.overflow_row = row
        # Past 2^64 every double is whole, and none is an id or a time.
        elif not field.rounded and fabs(wide) < 18446744073709551616.0 and floor(wide) == wide:
            field.rounded = True


cdef inline uint8_t* put_varints(
    uint8_t* out, const uint8_t* end, const uint8_t* at, int64_t count
) noexcept nogil:
    """NULL unless the values fill `out` to `end`, as they do if nobody changed them meanwhile."""
    cdef int64_t i, size
    cdef uint64_t value
    for i in range(count):
        if out >= end:
            return NULL
        value = load64(at + 8 * i)
        if value >> 56:
            out = put_varint(out, value)
            continue
        # Spread the bits seven to a byte, without a branch on the length.
        size = varint_size(value)
        value = (value & 0xfffffffULL) | (value & 0xfffffff0000000ULL) << 4
        value = (value & 0x3fff00003fffULL) | (value & 0xfffc0000fffc000ULL) << 2
        value = (value & 0x7f007f007f007fULL) | (value & 0x3f803f803f803f80ULL) << 1
        store64(out, value | 0x80808080808080ULL >> (64 - 8 * size))
        out += size
    return out if out == end else NULL


cdef inline uint8_t* put_values(
    uint8_t* out, Field* field, int64_t cell, int64_t row
) noexcept nogil:
    cdef int64_t i, first = first_item(field, cell)
    cdef int64_t count = (first_item(field, cell + 1) - first) * field.width
    cdef const uint8_t* at = field.values + first * field.stride
    cdef Span span
    if field.kind == INT64_LIST:
        return put_varints(out, out + field.sizes[cell], at, count)
    if field.kind == FLOAT_LIST:
        if not field.doubles:
            put_floats(out, at, count)
        elif put_doubles(out, at, count):
            inspect_doubles(field, at, count, row)
        return out + 4 * count
    for i in range(count):
        memcpy(&span, at + sizeof(Span) * i, sizeof(Span))
        out = put_header(out, 0x0a, span.size)
        if span.size:
            memcpy(out, span.start, span.size)
        out += span.size
    return out


cdef inline uint8_t* put_list_header(uint8_t* out, Field* field, int64_t size) noexcept nogil:
    out = put_header(out, field.kind << 3 | 2, list_size(field, size))
    return out if field.kind == BYTES_LIST or size == 0 else put_header(out, 0x0a, size)


cdef uint8_t* put_entry_header(uint8_t* out, Field* field, int64_t value_size) noexcept nogil:
    out = put_header(out, 0x0a, entry_size(field, value_size))
    out = put_header(out, 0x0a, field.key.size)
    memcpy(out, field.key.start, field.key.size)
    return put_header(out + field.key.size, 0x12, value_size)


cdef inline uint8_t* put_feature(uint8_t* out, Field* field, int64_t row) noexcept nogil:
    cdef int state = state_of(field, row)
    cdef uint8_t* start = out
    if state == ABSENT:
        return out
    if state == NO_KIND:
        return put_entry_header(out, field, 0)
    if field.sizes[row] == field.template_for:
        memcpy(out, field.template, TEMPLATE)
        out += field.template_size
    else:
        out = put_entry_header(out, field, feature_size(field, row))
        out = put_list_header(out, field, field.sizes[row])
        # Only once a size repeats: reading back what was just stored stalls the processor.
        if out - start <= TEMPLATE and row and field.sizes[row] == field.sizes[row - 1]:
            field.template_for, field.template_size = field.sizes[row], out - start
            memcpy(field.template, start, out - start)
    return put_values(out, field, row, row)


cdef uint8_t* put_steps(uint8_t* out, Field* field, int64_t row) noexcept nogil:
    cdef int64_t cell
    if field.present and not field.present[row]:
        return out
    out = put_entry_header(out, field, steps_size(field, row))
    for cell in range(field.steps[row], field.steps[row + 1]):
        out = put_header(out, 0x0a, feature_size(field, cell))
        if state_of(field, cell) != NO_KIND:
            out = put_values(put_list_header(out, field, field.sizes[cell]), field, cell, row)
            if out == NULL:
                break
    return out


cdef const int64_t* checked_splits(object splits, int64_t count, int64_t limit) except NULL:
    cdef const int64_t* values = <int64_t*>data_of(splits, 8, count + 1)
    cdef int64_t i
    cdef bint bad = values[0] < 0 or values[count] > limit
    for i in range(count):
        bad |= values[i] > values[i + 1]
    if bad:
        raise ValueError("splits point outside their values")
    return values


cdef int describe(Field* field, bytes key, object wire, int64_t rows) except -1:
    kind, array, splits, states, steps, present = wire
    cdef cnp.ndarray values = <cnp.ndarray?>array
    cdef int64_t itemsize = cnp.PyArray_ITEMSIZE(values)
    field.key = Span(<const uint8_t*>key, len(key))
    field.kind = kind
    field.doubles = itemsize == 8
    field.template_for = field.overflow_row = -1
    if values.ndim != 2 or (kind, itemsize) not in ((1, 16), (2, 4), (2, 8), (3, 8)):
        raise ValueError("values must be two-dimensional and of their kind's type")
    field.values = <uint8_t*>cnp.PyArray_DATA(values)
    field.stride, field.width = values.strides[0], values.shape[1]
    if not (values[:1] if splits is None else values).flags.c_contiguous:
        raise ValueError("each cell's values must be contiguous")
    field.cells = values.shape[0] if splits is None else len(splits) - 1
    if splits is not None:
        field.splits = checked_splits(splits, field.cells, values.shape[0])
    if states is not None:
        field.states = <uint8_t*>data_of(states, 1, field.cells)
    if steps is not None:
        field.steps = checked_splits(steps, rows, field.cells)
    elif field.cells != rows:
        raise ValueError("a column differs in length from its batch")
    if present is not None:
        field.present = <uint8_t*>data_of(present, 1, rows)
    return 0


def encode(list keys not None, list wires not None, int64_t rows, bint sequence_examples):
    """Encode columns, given in the order in which their keys are to be written.

    Returns the framed bytes, the records' offsets, their checksums, and the indices of the
    columns in which rounding to float32 changed a whole number.
    """
    cdef int64_t i, row, size, cells = 0, count = len(keys), too_large = -1
    memory = empty(count * sizeof(Field), BYTE)
    cdef Field* fields = <Field*>data_of(memory, 1, count * sizeof(Field))
    memset(fields, 0, count * sizeof(Field))
    if len(wires) != count:
        raise ValueError("keys and columns differ in number")
    for i in range(count):
        describe(&fields[i], keys[i], wires[i], rows)
        if fields[i].steps and not sequence_examples:
            raise ValueError("an Example has no feature lists")
        cells += fields[i].cells

    scratch = empty(2 * rows + cells, INT64)
    cdef int64_t* contexts = <int64_t*>data_of(scratch, 8, 2 * rows + cells)
    cdef int64_t* lists = contexts + rows
    offsets, crcs = empty(rows + 1, INT64), empty(rows, UINT32)
    cdef int64_t* at = <int64_t*>data_of(offsets, 8, rows + 1)
    cdef uint32_t* sums = <uint32_t*>data_of(crcs, 4, rows)
    with nogil:
        memset(contexts, 0, 16 * rows)
        cells = 2 * rows
        for i in range(count):
            fields[i].sizes = contexts + cells
            cells += fields[i].cells
            measure(&fields[i], rows, lists if fields[i].steps else contexts)
        at[0] = 0
        for row in range(rows):
            size = delimited(contexts[row]) + (delimited(lists[row]) if sequence_examples else 0)
            if size > MAX_RECORD:
                too_large = row
                break
            at[row + 1] = at[row] + size + OVERHEAD
    if too_large >= 0:
        raise RecordTooLarge(too_large, size)

    data = empty(at[rows] + SLACK, BYTE)
    cdef uint8_t* start = <uint8_t*>data_of(data, 1, at[rows] + SLACK)
    cdef uint8_t* out = start
    with nogil:
        for row in range(rows):
            out = put_header(start + at[row] + HEADER, 0x0a, contexts[row])
            for i in range(count):
                if out and not fields[i].steps:
                    out = put_feature(out, &fields[i], row)
            if out and sequence_examples:
                out = put_header(out, 0x12, lists[row])
                for i in range(count):
                    if out and fields[i].steps:
                        out = put_steps(out, &fields[i], row)
            if out == NULL:
                break
        if out:
            seal(start, at, rows, sums)
    if out == NULL:
        raise RuntimeError("an array was changed while it was being written")
    overflows = [(fields[i].overflow_row, i) for i in range(count) if fields[i].overflow_row >= 0]
    if overflows:
        raise FloatOverflow(*min(overflows))
    return data[:at[rows]], offsets, crcs, [i for i in range(count) if fields[i].rounded]
