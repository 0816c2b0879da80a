"""Columns to framed records. Compiled because it visits every value of every record.

One pass sizes everything and a second writes it, straight from the caller's buffers, a column
at a time over as many rows as fit the first-level cache. Headers and varints are stored in whole
words, which spill by less than the 16 bytes of framing that are written last.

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
from .memory cimport data_of, empty, output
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
    prefetch,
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
    TILE_BYTES = 12 << 10
    TILE_ROWS = 128
    SLACK = 16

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
    bint uniform            # every row has one item of floats, so all share one size
    int64_t template_size   # 0 if the key is too long for one
    uint8_t template[TEMPLATE]  # a uniform field's whole header; any other's, up to its key
    int64_t overflow_row
    bint rounded


class RecordTooLarge(Exception):
    """Arguments: the row and its size."""


class FloatOverflow(Exception):
    """Arguments: the row and the index of the column."""


cdef inline int64_t delimited(int64_t size) noexcept nogil:
    if size < 1 << 14:
        return 2 + (size > 127) + size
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


cdef inline int64_t varints_size(const uint8_t* at, int64_t count) noexcept nogil:
    cdef int64_t i
    cdef uint64_t value, any_bits = 0, size = count
    # Counting bits is slow on some processors, and most values take at most three bytes.
    for i in range(count):
        value = load64(at + 8 * i)
        any_bits |= value
        size += ((value + 0x1fff80) >> 21) + ((value + 0x1fc000) >> 21)
    if any_bits >> 21:
        size = 0
        for i in range(count):
            size += varint_size(load64(at + 8 * i))
    return size


cdef void measure(Field* shared, int64_t rows, int64_t* totals) noexcept nogil:
    """Size each cell, and add the field's map entries to `totals`."""
    cdef Field field = shared[0]  # a copy cannot alias the arrays, so it stays in registers
    cdef int64_t i, cell, row, count, size
    cdef const uint8_t* at
    if field.uniform:
        size = delimited(entry_size(&field, delimited(list_size(&field, 4 * field.width))))
        for row in range(rows):
            totals[row] += size
        return
    for cell in range(field.cells):
        at = field.values + first_item(&field, cell) * field.stride
        count = (first_item(&field, cell + 1) - first_item(&field, cell)) * field.width
        size = 4 * count
        if field.kind == INT64_LIST:
            size = varints_size(at, count)
        elif field.kind == BYTES_LIST:
            size = 0
            for i in range(count):
                size += delimited(load64(at + sizeof(Span) * i + 8))
        field.sizes[cell] = size
    for row in range(rows):
        if not field.steps:
            if state_of(&field, row) != ABSENT:
                totals[row] += delimited(entry_size(&field, feature_size(&field, row)))
        elif not field.present or field.present[row]:
            totals[row] += delimited(entry_size(&field, steps_size(&field, row)))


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
    cdef int64_t i
    cdef uint64_t value, second, third
    for i in range(count):
        if out >= end:
            return NULL
        value = load64(at + 8 * i)
        if value >> 21:
            out = put_varint(out, value)
            continue
        # With no branch on the length, which is unpredictable.
        second, third = (value + 0x1fff80) >> 21, (value + 0x1fc000) >> 21
        value += value & 0x1fff80
        value += value & 0x3f8000
        store32(out, <uint32_t>(value | second << 7 | third << 15))
        out += 1 + second + third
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


cdef inline uint8_t* put_template(uint8_t* out, const Field* field) noexcept nogil:
    cdef int64_t i
    memcpy(out, field.template, 16)
    for i in range(16, field.template_size, 16):
        memcpy(out + i, &field.template[i], 16)
    return out + field.template_size


cdef void make_template(Field* field) noexcept nogil:
    cdef int64_t size = 4 * field.width
    cdef uint8_t* out = field.template
    if field.uniform:
        out = put_entry_header(out, field, delimited(list_size(field, size)))
        field.template_size = put_list_header(out, field, size) - field.template
    elif field.key.size <= TEMPLATE - 8:
        field.template_size = put_entry_header(out, field, 0) - field.template - 2


cdef void put_uniform(uint8_t** cursors, Field* shared, int64_t first, int64_t rows) noexcept nogil:
    cdef Field field = shared[0]
    cdef int64_t i, line
    cdef uint8_t* out
    cdef const uint8_t* at = field.values + first * field.stride
    cdef int64_t row_bytes = min(field.width * (8 if field.doubles else 4), 1024)
    for i in range(rows):
        out = put_template(cursors[i], &field)
        cursors[i] = out + 4 * field.width
        for line in range(0, row_bytes, 64):
            prefetch(<void*>(<size_t>at + rows * field.stride + line))  # the next tile's
        if not field.doubles:
            put_floats(out, at, field.width)
        elif put_doubles(out, at, field.width):
            inspect_doubles(shared, at, field.width, first + i)
        at += field.stride


cdef bint put_features(
    uint8_t** cursors, Field* shared, int64_t first, int64_t rows
) noexcept nogil:
    cdef Field field = shared[0]
    cdef int64_t row, size
    cdef int state
    cdef uint8_t* out
    for row in range(first, first + rows):
        state, size, out = state_of(&field, row), field.sizes[row], cursors[row - first]
        if state == ABSENT:
            continue
        if state == NO_KIND:
            cursors[row - first] = put_entry_header(out, &field, 0)
            continue
        if field.kind != BYTES_LIST and field.template_size and 0 < size < 120 - field.key.size:
            # Each of the four sizes takes one byte.
            out = put_template(out, &field)
            out[1 - field.template_size] = <uint8_t>(field.key.size + 8 + size)
            store64(out, 0x000a02020412ULL + (<uint64_t>field.kind << 19) + size * 0x010001000100LL)
            out += 6
        else:
            out = put_entry_header(out, &field, feature_size(&field, row))
            out = put_list_header(out, &field, size)
        out = cursors[row - first] = put_values(out, &field, row, row)
        if out == NULL:
            return False
    shared.overflow_row, shared.rounded = field.overflow_row, field.rounded
    return True


cdef bint put_tile(
    uint8_t** cursors, Field* fields, int64_t count, int64_t first, int64_t rows, bint lists
) noexcept nogil:
    """Write some rows' context features, or their feature lists."""
    cdef int64_t i, row
    for i in range(count):
        if (fields[i].steps != NULL) != lists:
            continue
        if lists:
            for row in range(rows):
                cursors[row] = put_steps(cursors[row], &fields[i], first + row)
                if cursors[row] == NULL:
                    return False
        elif fields[i].uniform:
            put_uniform(cursors, &fields[i], first, rows)
        elif not put_features(cursors, &fields[i], first, rows):
            return False
    return True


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


cdef int64_t rows_in_tile(int64_t row_bytes, int64_t fields) noexcept nogil:
    if row_bytes > TILE_BYTES * fields:  # each is checksummed while it is still in the cache
        return 1
    # Each of very many fields is a cache miss, which more rows then share.
    return min(max(TILE_BYTES // (row_bytes + 1), fields // 16, 8), TILE_ROWS)


cdef const int64_t* checked_splits(object splits, int64_t count, int64_t limit) except NULL:
    cdef const int64_t* values = <int64_t*>data_of(splits, 8, count + 1)
    cdef int64_t i
    cdef bint bad = count < 0 or values[0] < 0 or values[count] > limit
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
    field.overflow_row = -1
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
    plain = splits is None and states is None and steps is None
    field.uniform = plain and kind == FLOAT_LIST and len(key) <= 24 and field.width < 1 << 28
    make_template(field)
    return 0


def encode(
    list keys not None, list wires not None, int64_t rows, bint sequence_examples, allocate=None
):
    """Encode columns, given in the order in which their keys are to be written.

    Returns the framed bytes, the records' offsets, their checksums, and the indices of the
    columns in which rounding to float32 changed a whole number. `allocate(size)` may supply the
    memory for the bytes.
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

    data = output(at[rows] + SLACK, allocate)
    cdef uint8_t* start = <uint8_t*>data_of(data, 1, at[rows] + SLACK)
    cdef uint8_t* cursors[TILE_ROWS]
    cdef int64_t first = 0, tile = rows_in_tile(at[rows] // max(rows, 1), count)
    cdef bint intact = True
    with nogil:
        while intact and first < rows:
            tile = min(tile, rows - first)
            for i in range(tile):
                cursors[i] = put_header(start + at[first + i] + HEADER, 0x0a, contexts[first + i])
            intact = put_tile(cursors, fields, count, first, tile, False)
            if intact and sequence_examples:
                for i in range(tile):
                    cursors[i] = put_header(cursors[i], 0x12, lists[first + i])
                intact = put_tile(cursors, fields, count, first, tile, True)
            if intact:
                seal(start, at + first, tile, sums + first)
            first += tile
    if not intact:
        raise RuntimeError("an array was changed while it was being written")
    overflows = [(fields[i].overflow_row, i) for i in range(count) if fields[i].overflow_row >= 0]
    if overflows:
        raise FloatOverflow(*min(overflows))
    return data[:at[rows]], offsets, crcs, [i for i in range(count) if fields[i].rounded]
