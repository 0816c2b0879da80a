from libc.stdint cimport int64_t, uint8_t

from .buffers cimport Values


# A longer last axis is a signal, in which two records would be close somewhere by chance.
cdef enum:
    MAX_COLUMNS = 1024

# Of one feature's finite values.
cdef struct Rounding:
    double low
    double high
    double error            # the largest
    double changed          # the first value from 2^24 to 2^53 that changed, or 0
    double largest          # the largest magnitude from 2^24 up that changed, or 0
    bint has_nan            # among doubles
    bint is_wide            # more values cannot undo this, so the first three are no longer kept
    int64_t overflow_row    # the first in which a value became infinite, or -1


cdef void measure_rounding(
    Rounding* shared, const uint8_t* at, int64_t count, int itemsize, int64_t row
) noexcept nogil
cdef tuple summary(Rounding rounding)
cdef bint measure_columns(
    const Values* column, int64_t rows, int width, double* spreads
) noexcept nogil
