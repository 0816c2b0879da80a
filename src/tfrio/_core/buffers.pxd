cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t


# How a column's values lie in memory. The encoder reads only the first; `unpack` converts the rest.
cdef enum:
    ITEMS, BOOL_BYTES, BOOL_BITS, OFFSETS32, OFFSETS64

cdef struct Values:
    int kind                # ABSENT for a column that the encoder cannot take as it is
    int layout
    const uint8_t* data     # (rows, width), each row contiguous; or Arrow's bits or offsets
    int64_t stride
    int64_t width
    int itemsize            # once unpacked
    bint is_signed
    const uint8_t* text     # what the offsets point into
    int64_t text_size
    const uint8_t* bitmap   # Arrow's validity; NULL if there is no null
    int64_t first_bit


@cython.final
cdef class Buffers:
    cdef readonly int64_t rows
    cdef readonly list types
    cdef readonly dict nulls
    cdef list names, owners
    cdef Values* columns
    cdef const Values* column(self, Py_ssize_t index) except NULL
    cdef int allocate(self, list names, int64_t rows, owners) except -1
    cdef int add_batch(self, batch) except -1
    cdef int find_nulls(self) except -1


cdef object take_number(Values* column, cnp.dtype dtype)
cdef bint unpack(const Values* column, int64_t rows, uint8_t* items, uint8_t* valid) noexcept nogil
