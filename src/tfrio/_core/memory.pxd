from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy


# All zeros is a valid empty one. Its owner must end it with `release` or `to_array`.
cdef struct Growable:
    uint8_t* data
    int64_t size
    int64_t capacity


cdef bint grow(Growable* buffer, int64_t extra) noexcept nogil
cdef void release(Growable* buffer) noexcept nogil
cdef object to_array(Growable* buffer, object dtype)
cdef object empty(int64_t count, object dtype)
cdef object new_array(int64_t count, object dtype)
cdef object output(int64_t size, object allocate)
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
