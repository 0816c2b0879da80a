"""Measure what storing floats as float32 does to them. Compiled because it may visit each value."""

from libc.float cimport DBL_MAX
from libc.math cimport fabs, isinf
from libc.string cimport memcmp, memcpy


cdef double TWO_TO_24 = 16777216.0, TWO_TO_53 = 9007199254740992.0
cdef double SMALLEST_FLOAT = 2.0 ** -149
cdef double WIDE_SHARE = 2.0 ** -17  # rounding cannot reach 1% of a range over this share of values
cdef tuple WIDE = (-DBL_MAX, DBL_MAX, 0.0, 0.0, 0.0, False)  # the summary of such a range


cdef void measure_rounding(
    Rounding* shared, const uint8_t* at, int64_t count, int itemsize, int64_t row
) noexcept nogil:
    cdef Rounding found = shared[0]
    cdef int64_t i
    cdef double value, error
    cdef float narrow
    if count > 4 and memcmp(at, at + itemsize, (count - 1) * itemsize) == 0:
        count = 1  # a constant's range never becomes wide, so every row of it comes here
    for i in range(count):
        if itemsize == 8:
            memcpy(&value, at + 8 * i, 8)
        else:
            memcpy(&narrow, at + 4 * i, 4)
            value = narrow
        if not fabs(value) <= DBL_MAX:
            found.has_nan |= itemsize == 8 and value != value
            continue
        narrow = <float>value
        error = fabs(narrow - value)
        found.low, found.high = min(found.low, value), max(found.high, value)
        found.error = max(found.error, error)
        if fabs(value) >= TWO_TO_24 and error != 0:
            found.largest = max(found.largest, fabs(value))
            if isinf(narrow) and found.overflow_row < 0:
                found.overflow_row = row
            if fabs(value) <= TWO_TO_53 and found.changed == 0:
                found.changed = value
    error = max(-found.low, found.high) * (1 / TWO_TO_24) + SMALLEST_FLOAT  # no rounding is larger
    found.is_wide |= found.high >= found.low and found.high - found.low > 128 * error
    shared[0] = found


cdef tuple summary(Rounding rounding):
    """Return the first six members, or None if there was neither a finite value nor a NaN."""
    if rounding.low > rounding.high and not rounding.has_nan:
        return None
    if rounding.is_wide and not (rounding.largest or rounding.has_nan):
        return WIDE
    spread = WIDE[:3] if rounding.is_wide else (rounding.low, rounding.high, rounding.error)
    return spread + (rounding.changed, rounding.largest, rounding.has_nan)


cdef bint measure_columns(
    const Values* column, int64_t rows, int width, double* spreads
) noexcept nogil:
    """Fill in `Buffers.spreads`. Nearly every column is wide after two rows, and is then left."""
    cdef int narrow[MAX_COLUMNS]
    cdef int i, count = width
    cdef int64_t row = 0, start = 0
    cdef double value
    cdef double* own
    for i in range(width):
        narrow[i], spreads[3 * i], spreads[3 * i + 1], spreads[3 * i + 2] = i, -DBL_MAX, -DBL_MAX, 0
    while count and row < rows:
        for i in reversed(range(count)):
            memcpy(&value, column.data + row * column.stride + 8 * (start + narrow[i]), 8)
            own = spreads + 3 * narrow[i]
            if value == own[1] or not fabs(value) <= DBL_MAX:
                continue
            own[0], own[1] = max(own[0], -value), max(own[1], value)
            own[2] = max(own[2], fabs(<float>value - value))
            if own[0] + own[1] >= WIDE_SHARE * max(own[0], own[1]):
                own[0], own[1], own[2] = DBL_MAX, DBL_MAX, 0
                count -= 1
                narrow[i] = narrow[count]
        start += width
        if start == column.width:
            row, start = row + 1, 0
    return count > 0
