"""Bilinear resizing of a window of an image, with the sampling positions of `tf.image.resize`.

Compiled because it visits every pixel. Pillow's resize takes longer than decoding the JPEG did,
and OpenCV is too large a dependency for one loop. Cropping and flipping cost nothing here, since
they only move the sampling positions.
"""

from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

import numpy as np


cdef enum:
    # Weights are in 256ths, so that a row blended from two others fits in 16 bits.
    ONE = 256
    MOST_CHANNELS = 4


cdef struct Tap:
    int32_t first   # the two pixels on either side of a sampling position
    int32_t second
    int32_t weight  # of the second


cdef inline Tap _tap(double start, double step, Py_ssize_t index, Py_ssize_t size) noexcept nogil:
    cdef double position = min(max(start + (index + 0.5) * step - 0.5, 0.0), size - 1.0)
    cdef int32_t first = <int32_t>position
    return Tap(first, min(first + 1, size - 1), <int32_t>((position - first) * ONE + 0.5))


cdef inline void _blend(const uint8_t* upper, const uint8_t* lower, uint16_t weight,
                        Py_ssize_t count, uint16_t* row) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint16_t rest = ONE - weight
    for i in range(count):
        row[i] = upper[i] * rest + lower[i] * weight


cdef inline void _gather(const uint16_t* row, const Tap* taps, Py_ssize_t width,
                         Py_ssize_t channels, uint16_t* left, uint16_t* right) noexcept nogil:
    """Line up each position's two pixels, so that `_mix` is a loop that compilers vectorize."""
    cdef Py_ssize_t x
    for x in range(width):
        # A copy of constant size is one instruction. The next pixel overwrites the excess.
        memcpy(left + x * channels, row + taps[x].first * channels, MOST_CHANNELS * 2)
        memcpy(right + x * channels, row + taps[x].second * channels, MOST_CHANNELS * 2)


cdef inline void _mix(const uint16_t* left, const uint16_t* right, const uint16_t* weights,
                      Py_ssize_t count, uint8_t* out) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint16_t rest
    for i in range(count):
        rest = ONE - weights[i]
        out[i] = (<uint32_t>left[i] * rest + <uint32_t>right[i] * weights[i] + ONE * ONE // 2) >> 16


def resize(const uint8_t[:, :, ::1] image not None, uint8_t[:, :, ::1] out not None,
           double top, double left, double height, double width, bint flip):
    """Fill `out` from a window of `image`, in pixels. `flip` mirrors it left to right."""
    cdef Py_ssize_t x, y, columns = out.shape[1], channels = image.shape[2]
    cdef Py_ssize_t row_size = image.shape[1] * channels, out_size = columns * channels
    if not (0 < image.shape[0] < 2**31 and 0 < row_size < 2**31 and out.shape[0] and columns):
        raise ValueError("the images must not be empty, nor 2**31 bytes wide or high")
    if out.shape[2] != channels or not abs(top) + abs(left) + abs(height) + abs(width) < 1e18:
        raise ValueError("the images must have the same channels, and the window must be finite")
    if channels > MOST_CHANNELS:
        raise ValueError("the images must have at most 4 channels")
    # A blended row; and for each value of `out`'s row, its two neighbours and the second's weight.
    cdef uint16_t[:, ::1] rows = np.zeros((4, max(row_size, out_size) + MOST_CHANNELS), np.uint16)
    cdef uint16_t* row = &rows[0, 0]
    cdef int32_t[:, ::1] tap_memory = np.empty((columns, 3), np.int32)
    cdef Tap* taps = <Tap*>&tap_memory[0, 0]
    cdef Tap tap
    with nogil:
        for x in range(columns):
            taps[columns - 1 - x if flip else x] = _tap(left, width / columns, x, image.shape[1])
        for x in range(out_size):
            rows[3, x] = taps[x // channels].weight
        for y in range(out.shape[0]):
            tap = _tap(top, height / out.shape[0], y, image.shape[0])
            _blend(&image[tap.first, 0, 0], &image[tap.second, 0, 0], tap.weight, row_size, row)
            if channels == 3:  # a constant saves two multiplications for each pixel
                _gather(row, taps, columns, 3, &rows[1, 0], &rows[2, 0])
            else:
                _gather(row, taps, columns, channels, &rows[1, 0], &rows[2, 0])
            _mix(&rows[1, 0], &rows[2, 0], &rows[3, 0], out_size, &out[y, 0, 0])
