"""Find the memory and the type of a chunk's columns. Compiled because it visits every column.

It takes NumPy arrays of numbers, collected values of one type and shape, and Arrow's numbers and
strings. Any other column gets no type, and is left to Python.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from .memory cimport BYTE, data_of, empty
from .rounding cimport MAX_COLUMNS, measure_columns
from .wire cimport ABSENT, BYTES_LIST, FLOAT_LIST, INT64_LIST, Span, load32, load64, store64

import numpy as np

cnp.import_array()

cdef object NDARRAY = np.ndarray, MEMMAP = np.memmap
# uint64 is left out, since its values have to be checked.
cdef dict NUMBERS = {
    np.dtype(name): name
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 float32 float64".split()
}
cdef dict ARROW_FORMATS = {
    b"c": np.dtype("i1"), b"s": np.dtype("i2"), b"i": np.dtype("i4"), b"l": np.dtype("i8"),
    b"C": np.dtype("u1"), b"S": np.dtype("u2"), b"I": np.dtype("u4"),
    b"f": np.dtype("f4"), b"g": np.dtype("f8"), b"b": np.dtype("?"),
}

# The leading members of the two structs of Arrow's C data interface.
cdef struct ArrowSchema:
    const char* format
    const char* name
    const char* metadata
    int64_t flags
    int64_t n_children
    ArrowSchema** children
    ArrowSchema* dictionary

cdef struct ArrowArray:
    int64_t length
    int64_t null_count
    int64_t offset
    int64_t n_buffers
    int64_t n_children
    const uint8_t** buffers
    ArrowArray** children


cdef inline bint bit_at(const uint8_t* bits, int64_t index) noexcept nogil:
    return bits[index >> 3] >> (index & 7) & 1


cdef void to_bytes(const uint8_t* bits, int64_t first, int64_t rows, uint8_t* out) noexcept nogil:
    cdef int64_t i = 0
    cdef uint64_t spread
    while i < rows:
        if (first + i) & 7 or rows - i < 8:
            out[i] = bit_at(bits, first + i)
            i += 1
        else:  # give each bit a byte of its own, then carry it to that byte's top
            spread = bits[(first + i) >> 3] * 0x0101010101010101ULL & 0x8040201008040201ULL
            store64(out + i, (spread + 0x7f7f7f7f7f7f7f7fULL) >> 7 & 0x0101010101010101ULL)
            i += 8


cdef inline int64_t offset_at(const Values* column, int64_t row) noexcept nogil:
    if column.layout == OFFSETS32:
        return <int32_t>load32(column.data + 4 * row)
    return <int64_t>load64(column.data + 8 * row)


cdef bint unpack(const Values* column, int64_t rows, uint8_t* items, uint8_t* valid) noexcept nogil:
    """Write the values as contiguous items, and a byte for each bit of the validity bitmap.

    Either is skipped where there is no need. Return False if an Arrow offset is out of place.
    """
    cdef Values own = column[0]  # a copy cannot alias the output
    cdef int64_t i, row, start, stop
    cdef bint is_ordered = True
    cdef Span span
    if own.bitmap:
        to_bytes(own.bitmap, own.first_bit, rows, valid)
    if own.layout == BOOL_BITS:
        to_bytes(own.data, own.first_bit, rows, items)
    elif own.layout == BOOL_BYTES:
        for row in range(rows):
            for i in range(own.width):
                items[row * own.width + i] = own.data[row * own.stride + i] != 0
    elif own.layout != ITEMS:
        for row in range(rows):
            start, stop = offset_at(&own, row), offset_at(&own, row + 1)
            is_ordered &= (0 <= start) & (start <= stop) & (stop <= own.text_size)
            span = Span(<uint8_t*>(<size_t>own.text + start), <int64_t>(<uint64_t>stop - start))
            memcpy(items + sizeof(Span) * row, &span, sizeof(Span))
    return is_ordered


cdef object take_number(Values* column, cnp.dtype dtype):
    """Fill in what a dtype decides, and return its name, or None if the encoder cannot take it."""
    name = NUMBERS.get(dtype)
    if name is not None:
        column.kind = FLOAT_LIST if dtype.kind == c"f" else INT64_LIST
        column.layout = BOOL_BYTES if dtype.kind == c"b" else ITEMS
        column.itemsize, column.is_signed = dtype.itemsize, dtype.kind == c"i"
    return name


cdef object take_array(Values* column, cnp.ndarray array, text, int64_t start, int64_t rows):
    """Return the type of some rows of an array. `text` is the dtype's name if they are spans."""
    cdef int axis, ndim = cnp.PyArray_NDIM(array)
    cdef int64_t width = 1, itemsize = cnp.PyArray_ITEMSIZE(array)
    if ndim == 0 or start + rows > array.shape[0] or cnp.PyArray_SIZE(array) == 0:
        return None
    for axis in range(ndim - 1, 0, -1):
        if array.shape[axis] > 1 and array.strides[axis] != width * itemsize:
            return None
        width *= array.shape[axis]
    if text is not None and itemsize == sizeof(Span):
        name, column.kind, column.itemsize = text, BYTES_LIST, sizeof(Span)
    elif (name := take_number(column, array.descr)) is None:
        return None
    column.stride, column.width = array.strides[0], width
    column.data = <uint8_t*>cnp.PyArray_DATA(array) + start * column.stride
    return name, () if ndim == 1 else (<object>array).shape[1:]


cdef object take_parts(Values* column, list parts, int64_t rows):
    """Return the type of a list of `Part`, if it is one column with no null and one shape."""
    if len(parts) != 1 or type(parts[0]).__module__ != "tfrio.columns.column":
        return None  # a user's list of values is a list too
    some_rows, source = parts[0]
    if some_rows is not None or source.splits or source.valid is not None:
        return None
    text = source.dtype if source.dtype in ("string", "bytes") else None
    return take_array(column, source.values, text, 0, rows)


cdef object take_arrow(Values* column, const ArrowSchema* schema, const ArrowArray* array):
    """Return the type of an Arrow array that is not empty."""
    cdef bytes code = schema.format
    if schema.dictionary:
        return None
    if code in (b"u", b"z", b"U", b"Z"):
        name = "string" if code in (b"u", b"U") else "bytes"
        column.kind, column.itemsize, column.text = BYTES_LIST, sizeof(Span), array.buffers[2]
        column.layout = OFFSETS32 if code in (b"u", b"z") else OFFSETS64
        column.stride = 4 if column.layout == OFFSETS32 else 8
    elif code in ARROW_FORMATS:
        name = take_number(column, ARROW_FORMATS[code])
        column.layout = BOOL_BITS if code == b"b" else ITEMS
        column.stride = 0 if code == b"b" else column.itemsize
    else:
        return None
    column.data, column.width = array.buffers[1] + array.offset * column.stride, 1
    column.bitmap, column.first_bit = array.buffers[0] if array.null_count else NULL, array.offset
    if column.kind == BYTES_LIST:
        column.text_size = offset_at(column, array.length)
    return name, ()


cdef int64_t first_bit_of(const Values* column, int64_t rows, bint value) noexcept:
    """Return the first row whose validity bit has this value, or `rows`."""
    cdef int64_t bit, row = 0
    while row < rows:
        bit = column.first_bit + row
        if bit & 7 == 0 and column.bitmap[bit >> 3] == (0 if value else 255):
            row += 8
        elif bit_at(column.bitmap, bit) == value:
            return row
        else:
            row += 1
    return rows


@cython.final
cdef class Buffers:
    """The columns of `rows` rows, as far as the encoder can take them where they lie.

    `arrays` has an entry for each of `names`, and the rows begin at `start` in each. `batch` is a
    valid Arrow record batch of those rows, with the columns that are in Arrow's memory.

    Attributes:
        types: For each name, the dtype and the shape of a row; or None for a column not taken.
        nulls: For each column that has nulls, its first row that is not null.
    """

    def __init__(
        self, list names not None, int64_t rows, list arrays not None, int64_t start=0, batch=None
    ):
        cdef Py_ssize_t i, count = len(names)
        if len(arrays) != count or min(rows, start) < 0:
            raise ValueError("expected an array for each name, and a range of rows")
        names, arrays = names.copy(), arrays.copy()
        self.allocate(names, rows, arrays)
        self.types = [None] * count
        memset(self.columns, 0, count * sizeof(Values))
        for i in range(count if rows else 0):
            array = arrays[i]
            if type(array) is NDARRAY or type(array) is MEMMAP:
                self.types[i] = take_array(&self.columns[i], array, None, start, rows)
            elif type(array) is list and start == 0:
                self.types[i] = take_parts(&self.columns[i], array, rows)
        if batch is not None and rows:
            self.add_batch(batch)
            self.find_nulls()

    def slice(self, int64_t start, int64_t rows):
        """Return some of the rows, at least one."""
        cdef Buffers part = Buffers.__new__(Buffers)
        cdef Py_ssize_t i
        if start < 0 or not 0 < rows <= self.rows - start:
            raise ValueError("the rows are out of range")
        part.allocate(self.names, rows, self)
        part.types = self.types
        for i in range(len(self.types)):
            part.columns[i] = self.columns[i]
            if part.columns[i].data:
                part.columns[i].data += start * part.columns[i].stride
                part.columns[i].first_bit += start
        part.find_nulls()
        return part

    cdef int allocate(self, list names, int64_t rows, owners) except -1:
        memory = empty(len(names) * sizeof(Values), BYTE)
        self.columns = <Values*>data_of(memory, 1, len(names) * sizeof(Values))
        self.names, self.rows, self.nulls, self.owners = names, rows, {}, [memory, owners]

    cdef int find_nulls(self) except -1:
        cdef Values* column
        cdef Py_ssize_t i
        cdef int64_t first
        shared = self.types
        for i in range(len(self.types)):
            column = &self.columns[i]
            if column.bitmap and first_bit_of(column, self.rows, False) == self.rows:
                column.bitmap = NULL
            elif column.bitmap and (first := first_bit_of(column, self.rows, True)) < self.rows:
                self.nulls[self.names[i]] = first
            elif column.bitmap:  # a column of nulls has no type to show
                self.types = shared.copy() if self.types is shared else self.types
                self.types[i], column.kind, column.bitmap = None, ABSENT, NULL

    cdef int add_batch(self, batch) except -1:
        capsules = batch.__arrow_c_array__()
        self.owners.append(capsules)
        cdef ArrowSchema* schema = <ArrowSchema*>PyCapsule_GetPointer(capsules[0], "arrow_schema")
        cdef ArrowArray* array = <ArrowArray*>PyCapsule_GetPointer(capsules[1], "arrow_array")
        cdef dict indices = dict(zip(self.names, range(len(self.names))))
        cdef Py_ssize_t i, child
        if array.offset or array.length != self.rows:
            raise ValueError("the batch differs in length from its chunk")
        for child in range(array.n_children):
            name = (<bytes>schema.children[child].name).decode()
            if name in indices and array.children[child].length == self.rows:
                i = indices[name]
                self.types[i] = take_arrow(
                    &self.columns[i], schema.children[child], array.children[child]
                )

    cdef const Values* column(self, Py_ssize_t index) except NULL:
        if not 0 <= index < len(self.types) or self.columns[index].kind == ABSENT:
            raise ValueError("the encoder cannot take this column as it is")
        return &self.columns[index]

    def spreads(self, Py_ssize_t index):
        """Measure what float32 does to each position on the last axis of some float64 arrays.

        Return for each minus its lowest value, its highest, and its largest error; or None if no
        position can be damaged, whatever values follow.
        """
        cdef const Values* column = self.column(index)
        name, shape = self.types[index]
        if name != "float64" or not shape or shape[len(shape) - 1] > MAX_COLUMNS:
            return None
        cdef int width = shape[len(shape) - 1]
        result = np.empty((width, 3))
        cdef double* spreads = <double*>data_of(result, 8, 3 * width)
        with nogil:
            is_narrow = measure_columns(column, self.rows, width, spreads)
        return result if is_narrow else None

    def strings_nbytes(self):
        """Return the size of the Arrow strings and of their offsets."""
        cdef const Values* column
        cdef uint64_t total = 0
        cdef Py_ssize_t i
        for i in range(len(self.types)):
            column = &self.columns[i]
            if column.layout == OFFSETS32 or column.layout == OFFSETS64:
                total += <uint64_t>offset_at(column, self.rows) - offset_at(column, 0)
                total += column.stride * self.rows
        return max(<int64_t>total, 0)

    def row_nbytes(self, list indices not None, int64_t count):
        """Sum `Column.row_nbytes` over these columns, for the first `count` rows."""
        cdef int64_t i, row, fixed = 0
        cdef const Values* column
        result = np.zeros(min(count, self.rows), np.int64)
        cdef int64_t* sizes = <int64_t*>data_of(result, 8, len(result))
        for index in indices:
            column = self.column(index)
            fixed += column.width * column.itemsize
            for row in range(len(result) if column.kind == BYTES_LIST else 0):
                if column.layout == ITEMS:
                    for i in range(column.width):
                        sizes[row] += load64(column.data + row * column.stride + 16 * i + 8)
                elif not column.bitmap or bit_at(column.bitmap, column.first_bit + row):
                    sizes[row] += <uint64_t>offset_at(column, row + 1) - offset_at(column, row)
        return result + fixed
