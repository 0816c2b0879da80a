"""Encode columns as framed records. Compiled because it visits every value of every record.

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
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, fabs, isinf
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy, memset

from .buffers cimport ITEMS, Buffers, Values, unpack
from .framing cimport HEADER, OVERHEAD, seal
from .memory cimport data_of, empty, new_array, output
from .vectors cimport (
    copy_floats,
    copy_floats_portable,
    encode_varints,
    load_integer,
    round_doubles,
    round_doubles_portable,
    store_varint,
    varints_size,
    vectors_prepare,
)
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
vectors_prepare()

cdef object BYTE = np.dtype(np.uint8)
cdef object UINT32 = np.dtype(np.uint32)
cdef object INT64 = np.dtype(np.int64)

cdef enum:
    TEMPLATE = 64
    TILE_BYTES = 12 << 10
    TILE_ROWS = 128
    WIDE_TILE_BYTES = 1 << 20  # so that a tile is still in a cache when it is checksummed
    SMALL_CELL = 64  # a cache line
    SLACK = 16
    RUN = 16  # single floats that are written together
    HUGE_OUTPUT = 16 << 20  # more than the allocator keeps for reuse
    SHORT_HEADERS = 10  # the bytes of an entry, besides key and values, if it is under 130 in all

cdef enum:
    SIZES, UNPACKED, STATES

cdef double TWO_TO_24 = 16777216.0, TWO_TO_53 = 9007199254740992.0
cdef double SMALLEST_FLOAT = 2.0 ** -149
# The measure of a feature whose range is so wide that rounding cannot reach 1% of it.
cdef tuple WIDE = (-DBL_MAX, DBL_MAX, 0.0, 0.0, 0.0, False)

# What storing a feature's finite values as float32 does to them.
cdef struct Rounding:
    double low
    double high
    double error            # the largest
    double changed          # the first value from 2^24 to 2^53 that changed, or 0
    double largest          # the largest magnitude from 2^24 up that changed, or 0
    bint has_nan            # among doubles
    bint is_wide            # more values cannot undo this, so the first three are no longer kept
    int64_t overflow_row    # the first in which a value became infinite, or -1

cdef struct Field:
    Span key
    int kind
    const uint8_t* values   # (items, width), each item contiguous
    int64_t stride
    int64_t width
    int itemsize
    bint is_signed
    const int64_t* splits   # cell -> items; NULL for one item a cell
    const uint8_t* states   # per cell: ABSENT, NO_KIND, or else a list; NULL for all lists
    const int64_t* steps    # row -> cells, for a feature list
    const uint8_t* present  # per row, for a feature list; NULL for all
    const int64_t* rows     # cell -> row, for a feature that few rows have; else NULL
    int64_t next_cell       # the first of those that has not been written
    int64_t cells
    int64_t* sizes          # per cell, the bytes of its values; for scalar integers, a uint8 each
    bint uniform            # every row has one item of floats, so all share one size
    int64_t floats_ahead    # how many fields, from this one on, are uniform and of width 1
    bint scalar             # every row has one value or is absent, and there is a template
    int64_t template_size   # 0 if the key is too long for one
    uint8_t template[TEMPLATE]  # a uniform field's whole header; any other's, up to its key
    Rounding rounding
    const Values* packed    # a column that has to be unpacked first, or NULL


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


cdef inline void measure_integers(
    const Field* field, int64_t rows, int64_t* totals, int itemsize
) noexcept nogil:
    cdef const uint8_t* at = field.values
    cdef const uint8_t* states = field.states
    cdef uint8_t* sizes = <uint8_t*>field.sizes
    cdef int64_t row, size, mask, stride = field.stride, header = field.key.size + SHORT_HEADERS
    cdef bint is_signed = field.is_signed
    for row in range(rows):
        size = varint_size(load_integer(at + row * stride, itemsize, is_signed))
        mask = -<int64_t>(states == NULL or states[row] != ABSENT)
        sizes[row] = <uint8_t>(size & mask)
        totals[row] += (header + size) & mask


cdef void measure_scalars(const Field* shared, int64_t rows, int64_t* totals) noexcept nogil:
    """Size single values, with no branch on whether one is null, which is unpredictable."""
    cdef Field field = shared[0]
    cdef int64_t row, size, header = field.key.size + SHORT_HEADERS
    if field.kind == INT64_LIST and field.itemsize == 8:
        measure_integers(&field, rows, totals, 8)
    elif field.kind == INT64_LIST:
        measure_integers(&field, rows, totals, field.itemsize)
    else:
        for row in range(rows):
            size = 4 if field.kind == FLOAT_LIST else load64(field.values + row * field.stride + 8)
            if header + size < 130:
                size += header
            else:
                size = delimited(entry_size(&field, delimited(delimited(size))))
            totals[row] += size & -<int64_t>(state_of(&field, row) != ABSENT)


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
    if field.scalar:
        measure_scalars(shared, rows, totals)
        return
    for cell in range(field.cells):
        at = field.values + first_item(&field, cell) * field.stride
        count = (first_item(&field, cell + 1) - first_item(&field, cell)) * field.width
        size = 4 * count
        if field.kind == INT64_LIST:
            size = varints_size(at, count, field.itemsize, field.is_signed)
        elif field.kind == BYTES_LIST:
            size = 0
            for i in range(count):
                size += delimited(load64(at + sizeof(Span) * i + 8))
        field.sizes[cell] = size
    for cell in range(0 if field.steps else field.cells):
        if state_of(&field, cell) != ABSENT:
            row = field.rows[cell] if field.rows else cell
            totals[row] += delimited(entry_size(&field, feature_size(&field, cell)))
    for row in range(rows if field.steps else 0):
        if not field.present or field.present[row]:
            totals[row] += delimited(entry_size(&field, steps_size(&field, row)))


cdef void measure_rounding(
    Rounding* shared, const uint8_t* at, int64_t count, int itemsize, int64_t row
) noexcept nogil:
    cdef Rounding found = shared[0]
    cdef int64_t i
    cdef double value, error
    cdef float narrow
    if count > 4 and memcmp(at, at + itemsize, (count - 1) * itemsize) == 0:
        count = 1  # a constant's range never becomes wide, so every row of it comes here
    for i in range(count):
        if itemsize == 8:
            memcpy(&value, at + 8 * i, 8)
        else:
            memcpy(&narrow, at + 4 * i, 4)
            value = narrow
        if not fabs(value) <= DBL_MAX:
            found.has_nan |= itemsize == 8 and value != value
            continue
        narrow = <float>value
        error = fabs(narrow - value)
        found.low, found.high = min(found.low, value), max(found.high, value)
        found.error = max(found.error, error)
        if fabs(value) >= TWO_TO_24 and error != 0:
            found.largest = max(found.largest, fabs(value))
            if isinf(narrow) and found.overflow_row < 0:
                found.overflow_row = row
            if fabs(value) <= TWO_TO_53 and found.changed == 0:
                found.changed = value
    error = max(-found.low, found.high) * (1 / TWO_TO_24) + SMALLEST_FLOAT  # no rounding is larger
    found.is_wide |= found.high >= found.low and found.high - found.low > 128 * error
    shared[0] = found


cdef inline void put_floats(
    uint8_t* out, Field* field, const uint8_t* at, int64_t count, int64_t row
) noexcept nogil:
    cdef bint is_large = False
    # A call through a pointer costs more than a few values do.
    if field.itemsize == 4 and count < 4:
        copy_floats_portable(out, at, count)
    elif field.itemsize == 4:
        copy_floats(out, at, count)
    elif count < 4:
        is_large = round_doubles_portable(out, at, count)
    else:
        is_large = round_doubles(out, at, count)
    # Ordinary values have a wide range after a row or two, and are not looked at again.
    if is_large or not field.rounding.is_wide:
        measure_rounding(&field.rounding, at, count, field.itemsize, row)


cdef inline void put_short_string(uint8_t* out, const uint8_t* at, int64_t size) noexcept nogil:
    """Copy a string without a call: two words that may overlap cover most strings."""
    if size > 16:
        memcpy(out, at, size)
    elif size >= 8:
        store64(out, load64(at))
        store64(out + size - 8, load64(at + size - 8))
    elif size >= 4:
        store32(out, load32(at))
        store32(out + size - 4, load32(at + size - 4))
    elif size:
        out[0], out[size >> 1], out[size - 1] = at[0], at[size >> 1], at[size - 1]


cdef inline uint8_t* put_values(
    uint8_t* out, Field* field, int64_t cell, int64_t row
) noexcept nogil:
    cdef int64_t i, first = first_item(field, cell)
    cdef int64_t count = (first_item(field, cell + 1) - first) * field.width
    cdef const uint8_t* at = field.values + first * field.stride
    cdef uint8_t* end = out + field.sizes[cell]
    cdef Span span
    if field.kind == INT64_LIST:
        return end if encode_varints(out, end, at, count, field.itemsize, field.is_signed) else NULL
    if field.kind == FLOAT_LIST:
        put_floats(out, field, at, count, row)
        return end
    for i in range(count):
        memcpy(&span, at + sizeof(Span) * i, sizeof(Span))
        out = put_header(out, 0x0a, span.size)
        put_short_string(out, span.start, span.size)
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


cdef inline uint8_t* put_short_headers(
    uint8_t* out, const Field* field, int64_t size
) noexcept nogil:
    """Write all that comes before `size` bytes of values, if each of the sizes takes one byte."""
    put_template(out, field)
    out[1] = <uint8_t>(field.key.size + 8 + size)
    out += field.template_size
    store64(out, 0x000a02020412ULL + (<uint64_t>field.kind << 19) + size * 0x010001000100LL)
    return out + 6


cdef void put_uniform(uint8_t** cursors, Field* shared, int64_t first, int64_t rows) noexcept nogil:
    cdef Field field = shared[0]
    cdef int64_t i, line
    cdef uint8_t* out
    cdef const uint8_t* at = field.values + first * field.stride
    cdef int64_t row_bytes = min(field.width * field.itemsize, 1024)
    for i in range(rows):
        out = put_template(cursors[i], &field)
        cursors[i] = out + 4 * field.width
        for line in range(0, row_bytes, 64):
            prefetch(<void*>(<size_t>at + rows * field.stride + line))  # the next tile's
        put_floats(out, shared, at, field.width, first + i)
        at += field.stride


cdef void put_float_run(
    uint8_t** cursors, Field* fields, int64_t first, int64_t rows
) noexcept nogil:
    """Write RUN uniform fields of one float each, by rows, so that stores fill whole lines."""
    cdef int64_t i, row
    cdef uint8_t* out
    cdef Field* field
    for i in range(RUN, min(fields.floats_ahead, 2 * RUN)):  # the next run's, each in another page
        for row in range(0, rows * fields[i].itemsize + 63, 64):
            prefetch(<void*>(<size_t>fields[i].values + first * fields[i].stride + row))
    for row in range(first, first + rows):
        out = cursors[row - first]
        for i in range(RUN):
            field = &fields[i]
            out = put_template(out, field)
            put_floats(out, field, field.values + row * field.stride, 1, row)
            out += 4
        cursors[row - first] = out


cdef bint put_scalars(uint8_t** cursors, Field* shared, int64_t first, int64_t rows) noexcept nogil:
    """Write single values. Return False if an integer has changed since it was measured."""
    cdef Field field = shared[0]
    cdef const uint8_t* values = field.values + first * field.stride
    cdef const uint8_t* marks = field.states
    if field.kind == INT64_LIST:
        marks = <uint8_t*>field.sizes
    cdef uint8_t present[TILE_ROWS]
    cdef uint8_t* out
    cdef int64_t i, row, size, count = 0, changed = 0
    cdef uint64_t value
    cdef Span span
    # Listing the rows that have a value takes no branch, and then neither does skipping the rest.
    for row in range(rows):
        present[count] = <uint8_t>row
        count += marks == NULL or marks[first + row] != ABSENT
    for i in range(0, rows * field.itemsize, 64):
        prefetch(<void*>(<size_t>values + rows * field.stride + i))  # the next tile's
    if field.kind == INT64_LIST:
        for i in range(count):
            row = present[i]
            size = marks[first + row]
            value = load_integer(values + row * field.stride, field.itemsize, field.is_signed)
            changed |= size ^ varint_size(value)
            out = put_short_headers(cursors[row], &field, size)
            store_varint(out, value, size)
            cursors[row] = out + size
    elif field.kind == FLOAT_LIST:
        for i in range(count):
            row = present[i]
            out = put_short_headers(cursors[row], &field, 4)
            put_floats(out, shared, values + row * field.stride, 1, first + row)
            cursors[row] = out + 4
    else:
        for i in range(count):
            row = present[i]
            memcpy(&span, values + row * field.stride, sizeof(Span))
            prefetch(<void*>(<size_t>span.start + 512))  # where Arrow keeps the next strings
            if field.key.size + SHORT_HEADERS + span.size < 130:
                out = put_short_headers(cursors[row], &field, span.size)
            else:
                out = put_entry_header(cursors[row], shared, delimited(delimited(span.size)))
                out = put_header(put_header(out, 0x0a, delimited(span.size)), 0x0a, span.size)
            put_short_string(out, span.start, span.size)
            cursors[row] = out + span.size
    return not changed


cdef bint put_features(
    uint8_t** cursors, Field* shared, int64_t first, int64_t rows
) noexcept nogil:
    cdef Field field = shared[0]
    cdef int64_t cell, row, size, start = first, stop = first + rows
    cdef int state
    cdef uint8_t* out
    if field.rows:
        start = stop = field.next_cell
        while stop < field.cells and field.rows[stop] < first + rows:
            stop += 1
        shared.next_cell = stop
    for cell in range(start, stop):
        row = field.rows[cell] if field.rows else cell
        state, size, out = state_of(&field, cell), field.sizes[cell], cursors[row - first]
        if state == ABSENT:
            continue
        if state == NO_KIND:
            cursors[row - first] = put_entry_header(out, &field, 0)
            continue
        if field.kind != BYTES_LIST and field.template_size and 0 < size < 120 - field.key.size:
            out = put_short_headers(out, &field, size)
        else:
            out = put_entry_header(out, &field, feature_size(&field, cell))
            out = put_list_header(out, &field, size)
        out = cursors[row - first] = put_values(out, &field, cell, row)
        if out == NULL:
            return False
    shared.rounding = field.rounding
    return True


cdef bint put_tile(
    uint8_t** cursors, Field* fields, int64_t count, int64_t first, int64_t rows, bint lists
) noexcept nogil:
    """Write some rows' context features, or their feature lists."""
    cdef int64_t i, row, done = 0
    for i in range(count):
        if i < done or (fields[i].steps != NULL) != lists:
            continue
        if fields[i].floats_ahead >= RUN:
            put_float_run(cursors, &fields[i], first, rows)
            done = i + RUN
        elif lists:
            for row in range(rows):
                cursors[row] = put_steps(cursors[row], &fields[i], first + row)
                if cursors[row] == NULL:
                    return False
        elif fields[i].uniform:
            put_uniform(cursors, &fields[i], first, rows)
        elif fields[i].scalar:
            if not put_scalars(cursors, &fields[i], first, rows):
                return False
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
    # Each field of each tile costs a call and a cache miss, which more rows then share.
    cdef int64_t least = 2 * fields if row_bytes < SMALL_CELL * fields else fields // 16
    least = min(least, max(WIDE_TILE_BYTES // (row_bytes + 1), 32))
    return min(max(TILE_BYTES // (row_bytes + 1), least, 8), TILE_ROWS)


cdef const int64_t* checked_splits(object splits, int64_t count, int64_t limit) except NULL:
    cdef const int64_t* values = <int64_t*>data_of(splits, 8, count + 1)
    cdef int64_t i
    cdef bint bad = count < 0 or values[0] < 0 or values[count] > limit
    for i in range(count):
        bad |= values[i] > values[i + 1]
    if bad:
        raise ValueError("splits point outside their values")
    return values


cdef bint is_of_kind(cnp.ndarray values, int kind) noexcept:
    cdef int64_t itemsize = cnp.PyArray_ITEMSIZE(values)
    if not cnp.PyArray_ISNOTSWAPPED(values):
        return False
    if kind == INT64_LIST:
        return cnp.PyArray_ISINTEGER(values)
    if kind == FLOAT_LIST:
        return cnp.PyArray_ISFLOAT(values) and itemsize in (4, 8)
    return kind == BYTES_LIST and itemsize == sizeof(Span)


cdef int describe(Field* field, tuple lists, int64_t rows) except -1:
    """Point a field at the arrays that Python made for it, and check them."""
    kind, array, splits, states, steps, present, *sparse = lists
    cdef cnp.ndarray values = <cnp.ndarray?>array
    field.kind = kind
    field.itemsize, field.is_signed = cnp.PyArray_ITEMSIZE(values), cnp.PyArray_ISSIGNED(values)
    if values.ndim != 2 or not is_of_kind(values, kind):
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
    elif sparse and field.cells:
        field.rows = checked_splits(sparse[0], field.cells - 1, rows - 1)
    elif field.cells != rows:
        raise ValueError("a column differs in length from its batch")
    if present is not None:
        field.present = <uint8_t*>data_of(present, 1, rows)
    return 0


cdef void describe_buffer(Field* field, const Values* column, int64_t rows) noexcept:
    field.kind, field.itemsize, field.is_signed = column.kind, column.itemsize, column.is_signed
    field.values, field.stride, field.width = column.data, column.stride, column.width
    field.cells = rows
    if column.layout != ITEMS or column.bitmap:
        field.packed = column


cdef void choose_loops(Field* field) noexcept:
    cdef bint is_single = not (field.splits or field.steps or field.rows)
    cdef bint has_nulls = field.states or (field.packed and field.packed.bitmap)
    field.uniform = is_single and not has_nulls and field.kind == FLOAT_LIST
    field.uniform &= field.key.size <= 24 and field.width < 1 << 28
    make_template(field)
    if is_single and field.width == 1 and field.template_size:
        field.scalar = not (field.states and memchr(field.states, NO_KIND, field.cells))


cdef int64_t scratch_words(const Field* field, int part) noexcept nogil:
    """Count the 8-byte words that a field needs for its SIZES, UNPACKED items or STATES."""
    cdef int64_t size = 0
    if part == SIZES and not field.uniform:
        size = field.cells * (1 if field.scalar else 8)
    elif part == STATES and field.packed and field.packed.bitmap:
        size = field.cells
    elif part == UNPACKED and field.packed and field.packed.layout != ITEMS:
        size = field.cells * field.width * field.itemsize
    return (size + 7) // 8


cdef int64_t* take_scratch(Field* field, int64_t* scratch) noexcept nogil:
    """Give a field its share, and unpack its column. Return the rest, or NULL for bad offsets."""
    cdef int64_t* items = scratch + scratch_words(field, SIZES)
    cdef int64_t* states = items + scratch_words(field, UNPACKED)
    field.sizes = scratch
    if field.packed:
        if not unpack(field.packed, field.cells, <uint8_t*>items, <uint8_t*>states):
            return NULL
        if field.packed.layout != ITEMS:
            field.values, field.stride = <uint8_t*>items, field.width * field.itemsize
        if field.packed.bitmap:
            field.states = <uint8_t*>states
    return states + scratch_words(field, STATES)


cdef dict measures(const Field* fields, list keys):
    """Map each feature with a finite float or a NaN to the first six members of its `Rounding`."""
    cdef dict found = {}
    cdef list overflows = []
    cdef Rounding rounding
    cdef Py_ssize_t i
    for i in range(len(keys)):
        rounding = fields[i].rounding
        if rounding.overflow_row >= 0:
            overflows.append((rounding.overflow_row, i))
        if rounding.low > rounding.high and not rounding.has_nan:
            continue
        name = (<bytes>keys[i]).decode("utf8", "replace")
        if rounding.is_wide and not (rounding.largest or rounding.has_nan):
            found[name] = WIDE
        elif rounding.is_wide:
            found[name] = WIDE[:3] + (rounding.changed, rounding.largest, rounding.has_nan)
        else:
            spread = min(rounding.low, DBL_MAX), max(rounding.high, -DBL_MAX), rounding.error
            found[name] = spread + (rounding.changed, rounding.largest, rounding.has_nan)
    if overflows:
        raise FloatOverflow(*min(overflows))
    return found


def encode(
    list keys not None,
    list columns not None,
    int64_t rows,
    bint sequence_examples,
    allocate=None,
    Buffers buffers=None,
):
    """Encode columns, given in the order in which their keys are to be written.

    A column is a tuple of arrays, or the index of a column in `buffers`. `allocate(size)` may
    supply the memory for the bytes. Returns the framed bytes, the records' offsets, their
    checksums, and what `measures` gives.
    """
    cdef int64_t i, row, size, words = 2 * rows, count = len(keys), too_large = -1
    cdef int64_t run = 0, scattered = 0
    cdef int part
    cdef Field* field
    memory = empty(count * sizeof(Field), BYTE)
    cdef Field* fields = <Field*>data_of(memory, 1, count * sizeof(Field))
    memset(fields, 0, count * sizeof(Field))
    if len(columns) != count:
        raise ValueError("keys and columns differ in number")
    for i in range(count):
        field = &fields[i]
        field.key = Span(<const uint8_t*><bytes?>keys[i], len(keys[i]))
        field.rounding = Rounding(INFINITY, -INFINITY, 0, 0, 0, False, False, -1)
        if isinstance(columns[i], tuple):
            describe(field, columns[i], rows)
        elif buffers is None or buffers.rows != rows:
            raise ValueError("a column differs in length from its batch")
        else:
            describe_buffer(field, buffers.column(columns[i]), rows)
        if field.steps and not sequence_examples:
            raise ValueError("an Example has no feature lists")
        choose_loops(field)
        for part in (SIZES, UNPACKED, STATES):
            words += scratch_words(field, part)
    for i in reversed(range(count)):
        run = run + 1 if fields[i].uniform and fields[i].width == 1 else 0
        fields[i].floats_ahead = run
        scattered += run == 0

    scratch = empty(words, INT64)
    cdef int64_t* contexts = <int64_t*>data_of(scratch, 8, words)
    cdef int64_t* lists = contexts + rows
    cdef int64_t* unused = lists + rows
    offsets, crcs = empty(rows + 1, INT64), empty(rows, UINT32)
    cdef int64_t* at = <int64_t*>data_of(offsets, 8, rows + 1)
    cdef uint32_t* sums = <uint32_t*>data_of(crcs, 4, rows)
    with nogil:
        memset(contexts, 0, 16 * rows)
        for i in range(count):
            unused = take_scratch(&fields[i], unused)
            if unused == NULL:
                with gil:
                    raise ValueError("offsets point outside their buffer")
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

    if allocate is None and at[rows] > HUGE_OUTPUT:
        data = new_array(at[rows] + SLACK, BYTE)  # NumPy asks for huge pages, which fault less
    else:
        data = output(at[rows] + SLACK, allocate)
    cdef uint8_t* start = <uint8_t*>data_of(data, 1, at[rows] + SLACK)
    cdef uint8_t* cursors[TILE_ROWS]
    cdef int64_t first = 0, tile = rows_in_tile(at[rows] // max(rows, 1), count)
    cdef bint intact = True, is_scattered = count > 4 and at[rows] < SMALL_CELL * count * rows
    is_scattered &= count < RUN or 4 * scattered > count
    with nogil:
        while intact and first < rows:
            tile = min(tile, rows - first)
            if is_scattered:  # one pass in order brings the tile into the cache much faster
                memset(start + at[first], 0, at[first + tile] - at[first])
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
    return data[:at[rows]], offsets, crcs, measures(fields, keys)
