from libc.stdint cimport int32_t, int64_t

from tfrio._core.files cimport Consumer
from tfrio._core.values cimport Field

from .memory cimport Growable
from .wire cimport Cursor, Span


cdef class Batch(Consumer):
    cdef TypedDecoder decoder
    cdef Growable memory   # the fields, and then `order`
    cdef Growable entries  # for each field, a Cursor for each row of a tile
    cdef Growable present  # for each field, `stride` bytes
    cdef Field* fields
    cdef const int32_t* table
    cdef int32_t* order    # in which the keys are expected
    cdef int32_t count, shift
    cdef int64_t rows, done, nbytes, stride, tile_rows, setbacks
    cdef bint skip_unknown, is_complete

    cdef inline Cursor* entries_of(self, int64_t number) noexcept nogil
    cdef inline bint is_eager(self, const Field* field) noexcept nogil
    cdef bint look_up_rest(self, Cursor entries, int64_t row) noexcept nogil
    cdef bint comes_before(self, int32_t one, int32_t other, int64_t rows) noexcept nogil
    cdef void learn_order(self, int64_t rows) noexcept nogil
    cdef bint read_tile(self, const Span* spans, int64_t rows, int64_t coming) noexcept nogil
    cdef void expect_more(self, const Span* spans) noexcept nogil


cdef class TypedDecoder:
    cdef list specs, keys
    cdef object memory, table, order, dims
    cdef Field* fields
    cdef int32_t count, shift
    cdef bint skip_unknown
