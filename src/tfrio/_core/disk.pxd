from libc.stdint cimport int64_t, uint8_t

from .memory cimport Growable
from .wire cimport Span


cdef struct Source:
    const char* path  # NULL if Python reads it
    int64_t size, modified
    const int64_t* table  # that says where things lie in the file
    int64_t words
    bint is_index

cdef struct Place:
    int64_t source, offset, size


cdef class Disk:
    cdef Growable sources, places
    cdef Growable joined  # the bytes of several small places, from `joined_offset` on
    cdef list given       # which keeps the sources' paths and tables alive
    cdef object error
    cdef const Source* source
    cdef int file
    cdef int64_t current, joined_offset
    cdef int64_t advised, window  # the places that the system knows of, and how many come next
    cdef int64_t waits            # the thread's, at the last hints

    cdef int add_source(self, tuple source, object table, bint is_index) except -1
    cdef bint plan(self, int64_t source, int64_t offset, int64_t size) noexcept nogil
    cdef bint turn_to(self, int64_t place) noexcept nogil
    cdef bint read(self, uint8_t* out, int64_t size, int64_t offset) noexcept nogil
    cdef bint scatter(self, const Span* parts, int count, int64_t offset) noexcept nogil
    cdef int raise_error(self) except -1
