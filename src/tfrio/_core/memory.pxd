cimport cython
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy


# All zeros is a valid empty one. Its owner must end it with `release` or `to_array`.
cdef struct Growable:
    uint8_t* data
    int64_t size
    int64_t capacity


@cython.final
cdef class Buffer:
    cdef Growable memory


cdef object BOOL, BYTE, UINT16, INT32, UINT32, INT64  # NumPy's dtypes

cdef int no_memory() except -1 nogil
cdef bint grow(Growable* buffer, int64_t extra) noexcept nogil
cdef void release(Growable* buffer) noexcept nogil
cdef object to_array(Growable* buffer, object dtype)
cdef object empty(int64_t count, object dtype)
cdef object new_array(int64_t count, object dtype)
cdef object output(int64_t size, object allocate)
cdef bytes large_bytes(int64_t size)
cdef void* data_of(object array, int64_t itemsize, int64_t count) except? NULL


cdef inline bint reserve(Growable* buffer, int64_t extra) noexcept nogil:
    """Make room for `extra` more bytes. False if memory has run out."""
    return extra <= buffer.capacity - buffer.size or grow(buffer, extra)


cdef inline bint append(Growable* buffer, const void* data, int64_t size) noexcept nogil:
    if size == 0:
        return True
    if not reserve(buffer, size):
        return False
    memcpy(buffer.data + buffer.size, data, size)
    buffer.size += size
    return True


cdef inline uint8_t* room(Growable* buffer, int64_t extra) except NULL nogil:
    """Make room for `extra` more bytes, at least one, and return where. Raise MemoryError."""
    if not reserve(buffer, extra):
        no_memory()
    return buffer.data + buffer.size


cdef inline int push(Growable* buffer, const void* data, int64_t size) except -1 nogil:
    """Append, or raise MemoryError."""
    return 0 if append(buffer, data, size) else no_memory()
