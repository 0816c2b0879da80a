"""Encode columns as framed records. Compiled because it visits every value of every record.

One pass sizes everything and a second writes it, straight from the caller's buffers, a column
at a time over a tile: as many rows as fit the first-level cache. `entries.pxd` has the loops.

    Example:          0a size { 0a size { 0a size key  12 size Feature } ... }
    SequenceExample:  the same, then 12 size { 0a size { 0a size key  12 size Steps } ... }
    Steps:            { 0a size Feature } ...
    Feature:          0a size { 0a size bytes } ...
                  or  12 size 0a size floats
                  or  1a size 0a size varints
"""

cimport numpy as cnp
from libc.float cimport DBL_MAX
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memset

from .buffers cimport ITEMS, Buffers, Values, unpack
from .entries cimport RUN, TILE_ROWS, Field, choose_loops, delimited, measure, put_header, put_tile
from .framing cimport HEADER, OVERHEAD, seal
from .memory cimport BYTE, INT64, UINT32, data_of, empty, new_array, output
from .rounding cimport Rounding, summary
from .vectors cimport vectors_prepare
from .wire cimport BYTES_LIST, FLOAT_LIST, INT64_LIST, MAX_RECORD, Span

cnp.import_array()
vectors_prepare()

cdef enum:
    TILE_BYTES = 12 << 10
    WIDE_TILE_BYTES = 1 << 20  # so that a tile is still in a cache when it is checksummed
    SMALL_CELL = 64  # a cache line
    SLACK = 16
    HUGE_OUTPUT = 16 << 20  # more than the allocator keeps for reuse

cdef enum:
    SIZES, UNPACKED, STATES


class RecordTooLarge(Exception):
    """Arguments: the row and its size."""


class FloatOverflow(Exception):
    """Arguments: the row and the index of the column."""


cdef int64_t rows_in_tile(int64_t row_bytes, int64_t fields) noexcept nogil:
    if row_bytes > TILE_BYTES * fields:  # each is checksummed while it is still in the cache
        return 1
    # Each field of each tile costs a call and a cache miss, which more rows then share.
    cdef int64_t least = fields if row_bytes < SMALL_CELL * fields else fields // 16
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


cdef void describe_buffer(Field* field, const Values* column, int64_t rows) noexcept:
    field.kind, field.itemsize, field.is_signed = column.kind, column.itemsize, column.is_signed
    field.values, field.stride, field.width = column.data, column.stride, column.width
    field.cells = rows
    if column.layout != ITEMS or column.bitmap:
        field.packed = column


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
    """Map each feature with a finite float or a NaN to the summary of its rounding."""
    cdef dict found = {}
    cdef list overflows = []
    cdef Py_ssize_t i
    for i in range(len(keys)):
        if fields[i].rounding.overflow_row >= 0:
            overflows.append((fields[i].rounding.overflow_row, i))
        if (measured := summary(fields[i].rounding)) is not None:
            found[(<bytes>keys[i]).decode("utf8", "replace")] = measured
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
        field.rounding = Rounding(DBL_MAX, -DBL_MAX, 0, 0, 0, False, False, -1)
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
