# The loops that use vector instructions. vectors.h describes each.

from libc.stdint cimport int64_t, uint8_t, uint64_t


cdef extern from "vectors.h" nogil:
    enum:
        VECTOR_SLACK

    # Each module that uses the others calls this at import.
    const char* vectors_prepare()

    int64_t decode_varints(
        const uint8_t* at, const uint8_t* end, uint8_t* out, int width, int64_t low, int64_t high
    )
    bint is_utf8_text(const uint8_t* data, int64_t size, int* is_ascii)
    int64_t find_zeros(const uint8_t* data, int64_t size)

    int64_t varints_size(const uint8_t* at, int64_t count, int width, bint is_signed)
    bint encode_varints(
        uint8_t* out,
        const uint8_t* end,
        const uint8_t* at,
        int64_t count,
        int width,
        bint is_signed,
    )
    void copy_floats(uint8_t* out, const uint8_t* at, int64_t count)
    bint round_doubles(uint8_t* out, const uint8_t* at, int64_t count)

    # Inlined, for a few values at a time.
    uint64_t load_integer(const uint8_t* at, int width, bint is_signed)
    void store_varint(uint8_t* out, uint64_t value, int64_t size)
    void copy_floats_portable(uint8_t* out, const uint8_t* at, int64_t count)
    bint round_doubles_portable(uint8_t* out, const uint8_t* at, int64_t count)
