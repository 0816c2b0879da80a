from libc.stdint cimport int64_t, uint8_t, uint32_t


cdef enum:
    HEADER = 12
    OVERHEAD = 16


cdef void seal(uint8_t* data, const int64_t* offsets, int64_t count, uint32_t* crcs) noexcept nogil
