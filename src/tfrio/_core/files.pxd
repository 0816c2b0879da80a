from libc.stdint cimport int64_t

from .wire cimport Span


cdef class Consumer:
    cdef bint keeps_records  # it points into them, so their buffer cannot be reused

    cdef bint expect(self, int64_t count, int64_t nbytes) noexcept nogil
    cdef bint take(self, const Span* records, int64_t count) noexcept nogil
