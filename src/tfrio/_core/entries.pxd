# Size and write one feature's map entries. `encode.pyx` draws their layout.
#
# A cell is what one Feature holds: a row's values, or one step's. Headers and varints are stored
# in whole words, which spill by less than the 16 bytes of framing that are written last.

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memchr, memcpy

from . cimport vectors
from .buffers cimport Values
from .rounding cimport Rounding, measure_rounding
from .vectors cimport load_integer
from .wire cimport (
    ABSENT,
    BYTES_LIST,
    FLOAT_LIST,
    INT64_LIST,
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


cdef enum:
    TEMPLATE = 64
    TILE_ROWS = 128
    RUN = 16  # single floats that are written together
    SHORT_HEADERS = 10  # the bytes of an entry, besides key and values, if it is under 130 in all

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


cdef inline int64_t steps_size(const Field* field, int64_t row) noexcept nogil:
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


cdef inline void measure_scalars(const Field* shared, int64_t rows, int64_t* totals) noexcept nogil:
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


cdef inline void measure(Field* shared, int64_t rows, int64_t* totals) noexcept nogil:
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
            size = vectors.varints_size(at, count, field.itemsize, field.is_signed)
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


cdef inline void put_floats(
    uint8_t* out, Field* field, const uint8_t* at, int64_t count, int64_t row
) noexcept nogil:
    cdef bint is_large = False
    # A call through a pointer costs more than a few values do.
    if field.itemsize == 4 and count < 4:
        vectors.copy_floats_portable(out, at, count)
    elif field.itemsize == 4:
        vectors.copy_floats(out, at, count)
    elif count < 4:
        is_large = vectors.round_doubles_portable(out, at, count)
    else:
        is_large = vectors.round_doubles(out, at, count)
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
        is_intact = vectors.encode_varints(out, end, at, count, field.itemsize, field.is_signed)
        return end if is_intact else NULL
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


cdef inline uint8_t* put_entry_header(
    uint8_t* out, Field* field, int64_t value_size
) noexcept nogil:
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


cdef inline void make_template(Field* field) noexcept nogil:
    cdef int64_t size = 4 * field.width
    cdef uint8_t* out = field.template
    if field.uniform:
        out = put_entry_header(out, field, delimited(list_size(field, size)))
        field.template_size = put_list_header(out, field, size) - field.template
    elif field.key.size <= TEMPLATE - 8:
        field.template_size = put_entry_header(out, field, 0) - field.template - 2


cdef inline void choose_loops(Field* field) noexcept:
    cdef bint is_single = not (field.splits or field.steps or field.rows)
    cdef bint has_nulls = field.states or (field.packed and field.packed.bitmap)
    field.uniform = is_single and not has_nulls and field.kind == FLOAT_LIST
    field.uniform &= field.key.size <= 24 and field.width < 1 << 28
    make_template(field)
    if is_single and field.width == 1 and field.template_size:
        field.scalar = not (field.states and memchr(field.states, NO_KIND, field.cells))


cdef inline uint8_t* put_short_headers(
    uint8_t* out, const Field* field, int64_t size
) noexcept nogil:
    """Write all that comes before `size` bytes of values, if each of the sizes takes one byte."""
    put_template(out, field)
    out[1] = <uint8_t>(field.key.size + 8 + size)
    out += field.template_size
    store64(out, 0x000a02020412ULL + (<uint64_t>field.kind << 19) + size * 0x010001000100LL)
    return out + 6


cdef inline void put_uniform(
    uint8_t** cursors, Field* shared, int64_t first, int64_t rows
) noexcept nogil:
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


cdef inline void put_float_run(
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


cdef inline bint put_scalars(
    uint8_t** cursors, Field* shared, int64_t first, int64_t rows
) noexcept nogil:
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
            vectors.store_varint(out, value, size)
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


cdef inline bint put_features(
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


cdef inline bint put_tile(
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


cdef inline uint8_t* put_steps(uint8_t* out, Field* field, int64_t row) noexcept nogil:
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
