from libc.stdint cimport int64_t, uint8_t, uint32_t


cdef enum:
    HEADER = 12
    OVERHEAD = 16


cdef void seal(uint8_t* data, const int64_t* offsets, int64_t count, uint32_t* crcs) noexcept nogil
cdef uint32_t extend_crc(uint32_t crc, const uint8_t* data, int64_t size) noexcept nogil
cdef uint32_t masked(uint32_t crc) noexcept nogil
cdef bint is_header(const uint8_t* at) noexcept nogil
cdef int64_t first_header(const uint8_t* data, int64_t size) noexcept nogil
cdef void payload_crcs(
    const uint8_t* data, const int64_t* offsets, int64_t count, uint32_t* crcs
) noexcept nogil
