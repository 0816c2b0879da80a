"""Arrays of (address, size) pairs: byte strings that stay where they are.

Compiled because each function visits every string. Addresses cannot be checked here, so
`spans_in` and `spans_of_rows` are how Python code makes them, and the caller keeps the memory.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from .memory cimport data_of, empty
from .wire cimport Span, is_utf8

import numpy as np

cnp.import_array()

SPAN = np.dtype("V16")
cdef object BYTE = np.dtype(np.uint8)
cdef object INT64 = np.dtype(np.int64)


def spans_in(
    const uint8_t[::1] data,
    const int64_t[:] starts,
    const int64_t[:] ends,
    uint8_t head=0,
    uint8_t tail=0,
):
    """The spans `data[starts[i] + head : ends[i] - tail]`."""
    cdef int64_t i, start, end, count = starts.shape[0]
    if ends.shape[0] != count:
        raise ValueError("starts and ends differ in length")
    result = empty(count, SPAN)
    cdef Span* spans = <Span*>data_of(result, sizeof(Span), count)
    for i in range(count):
        start, end = starts[i], ends[i]
        if not 0 <= start <= end <= data.shape[0] or end - start < head + tail:
            raise ValueError("offsets point outside their buffer")
        spans[i] = Span(&data[start + head], end - start - head - tail)
    return result


def spans_of_rows(cnp.ndarray rows not None):
    """A span for each row of an array whose rows are contiguous, however far apart they are."""
    cdef int64_t i, count = len(rows)
    result = empty(count, SPAN)
    if count == 0:
        return result
    first = rows[:1]
    if not first.flags.c_contiguous:
        raise ValueError("rows must be contiguous")
    cdef int64_t size = first.nbytes
    cdef Span* spans = <Span*>data_of(result, sizeof(Span), count)
    for i in range(count):
        spans[i] = Span(<uint8_t*>cnp.PyArray_DATA(rows) + i * cnp.PyArray_STRIDE(rows, 0), size)
    return result


def join(source):
    """Copy the strings end to end. Returns the bytes and their offsets."""
    cdef int64_t i, count = source.size
    cdef const Span* spans = <Span*>data_of(source, sizeof(Span), count)
    offsets = empty(count + 1, INT64)
    cdef int64_t* at = <int64_t*>data_of(offsets, 8, count + 1)
    at[0] = 0
    for i in range(count):
        at[i + 1] = at[i] + spans[i].size
    data = empty(at[count], BYTE)
    cdef uint8_t* out = <uint8_t*>data_of(data, 1, at[count])
    with nogil:
        for i in range(count):
            if spans[i].size:
                memcpy(out + at[i], spans[i].start, spans[i].size)
    return data, offsets


def to_objects(source, bint text):
    """A list of str or of bytes."""
    cdef int64_t i, count = source.size
    cdef const Span* spans = <Span*>data_of(source, sizeof(Span), count)
    if text:
        return [
            PyUnicode_DecodeUTF8(<char*>spans[i].start, spans[i].size, NULL) for i in range(count)
        ]
    return [PyBytes_FromStringAndSize(<char*>spans[i].start, spans[i].size) for i in range(count)]


def first_invalid_utf8(source):
    """The index of the first string that is not UTF-8, or -1."""
    cdef int64_t i = 0, count = source.size
    cdef const Span* spans = <Span*>data_of(source, sizeof(Span), count)
    with nogil:
        while i < count and is_utf8(spans[i]):
            i += 1
    return i if i < count else -1


def fnv1a(source):
    """The 64-bit FNV-1a hash of each string."""
    cdef int64_t i, j, count = source.size
    cdef uint64_t state
    cdef const Span* spans = <Span*>data_of(source, sizeof(Span), count)
    result = np.empty(count, np.uint64)
    cdef uint64_t* hashes = <uint64_t*>data_of(result, 8, count)
    with nogil:
        for i in range(count):
            state = 0xcbf29ce484222325ULL
            for j in range(spans[i].size):
                state = (state ^ spans[i].start[j]) * 0x100000001b3ULL
            hashes[i] = state
    return result
