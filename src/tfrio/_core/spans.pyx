"""Arrays of (address, size) pairs: byte strings that stay where they are.

Compiled because each function visits every string. Addresses cannot be checked here, so
`spans_in` and `spans_of_rows` are how Python code makes them, and the caller keeps the memory.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport Py_INCREF, Py_XINCREF, PyObject
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_DecodeUTF8, PyUnicode_New
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t
from libc.string cimport memcpy, memset

from .memory cimport BYTE, INT64, UINT16, data_of, empty, large_bytes, new_array
from .vectors cimport is_utf8_text, vectors_prepare
from .wire cimport Span, load32, load64, prefetch

import numpy as np

cnp.import_array()
vectors_prepare()

cdef extern from "Python.h":
    char* bytes_data "PyBytes_AS_STRING"(PyObject*) noexcept nogil

cdef enum:
    LARGE_BYTES = 4096  # from which a value is copied without the GIL
    WINDOW = 1 << 16    # strings among which repeats are looked for
    RECENT_BITS = 13
    FEWEST_SEARCHED = 64
    POOL_BYTES = 1 << 14

SPAN = np.dtype("V16")
cdef object OBJECT = np.dtype(object)
cdef uint64_t NO_BYTES = 0


def spans_in(
    const uint8_t[::1] data,
    const int64_t[:] starts,
    const int64_t[:] ends,
    uint8_t head=0,
    uint8_t tail=0,
):
    """Make the spans `data[starts[i] + head : ends[i] - tail]`."""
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


def span_of(bytes data not None):
    """Make an array of one span."""
    result = empty(1, SPAN)
    (<Span*>cnp.PyArray_DATA(result))[0] = Span(<const uint8_t*>data, len(data))
    return result


ctypedef fused Offset:
    int32_t
    int64_t


def spans_between(const uint8_t[::1] data, const Offset[::1] offsets, valid):
    """Make the spans `data[offsets[i] : offsets[i + 1]]`, but empty where `valid` is False."""
    cdef int64_t i, start, size, count = offsets.shape[0] - 1
    cdef uint64_t limit = data.shape[0]
    cdef bint outside = False
    result = empty(count, SPAN)
    cdef Span* spans = <Span*>data_of(result, sizeof(Span), count)
    cdef const uint8_t* kept = NULL if valid is None else <uint8_t*>data_of(valid, 1, count)
    for i in range(count):
        start = offsets[i]
        size = <int64_t>(<uint64_t>offsets[i + 1] - start) & -<int64_t>(not kept or kept[i] != 0)
        outside |= (<uint64_t>start > limit) | (<uint64_t>size > limit - start)
        spans[i] = Span(<uint8_t*>(<size_t>&data[0] + start), size)
    if outside:
        raise ValueError("offsets point outside their buffer")
    return result


def spans_of_rows(cnp.ndarray rows not None):
    """Make a span for each row of an array whose rows are contiguous, however far apart."""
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


def total_size(source):
    """Add up the sizes of the spans."""
    cdef int64_t i, total = 0, count = source.size
    cdef const Span* spans = <Span*>data_of(source, sizeof(Span), count)
    for i in range(count):
        total += spans[i].size
    return total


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
        copy_strings(spans, count, out)
    return data, offsets


cdef void copy_strings(const Span* spans, int64_t count, uint8_t* out) noexcept nogil:
    """Copy strings, in one call for those that already lie end to end."""
    cdef int64_t i
    cdef Span run = Span(NULL, 0)
    for i in range(count + 1):
        if i < count and <size_t>spans[i].start == <size_t>run.start + run.size:
            run.size += spans[i].size
            continue
        if run.size:
            memcpy(out, run.start, run.size)
            out += run.size
        if i < count:
            run = spans[i]


cdef inline bint is_ascii(Span span) noexcept nogil:
    cdef uint64_t bits = 0
    cdef int64_t i
    if span.size < 8:
        for i in range(span.size):
            bits |= span.start[i]
    else:
        bits = load64(span.start + span.size - 8)
        for i in range(0, span.size - 8, 8):
            bits |= load64(span.start + i)
    return bits & 0x8080808080808080ULL == 0


cdef object to_object(Span span, bint text):
    if not text:
        return PyBytes_FromStringAndSize(<char*>span.start, span.size)
    if not 1 < span.size <= 64 or not is_ascii(span):
        return PyUnicode_DecodeUTF8(<char*>span.start, span.size, NULL)
    result = PyUnicode_New(span.size, 127)
    memcpy(PyUnicode_DATA(result), span.start, span.size)
    return result


def to_objects(source, bint text):
    """Make a list of str or of bytes."""
    cdef int64_t i, count = source.size
    cdef const Span* spans = <Span*>data_of(source, sizeof(Span), count)
    return [to_object(spans[i], text) for i in range(count)]


cdef struct ShortKey:
    uint64_t head, tail


cdef inline ShortKey short_key(Span span) noexcept nogil:
    """Load all the bytes of a string of up to 16."""
    cdef const uint8_t* at = span.start
    cdef size_t is_empty = -<size_t>(span.size == 0)  # as nulls are, which no branch could predict
    if <size_t>span.size - 1 >= 7:
        at = <uint8_t*>(<size_t>at & ~is_empty | <size_t>&NO_BYTES & is_empty)
        return ShortKey(load64(at), load64(at + ((span.size - 8) & ~is_empty)))
    if span.size >= 4:
        return ShortKey(load32(at), load32(at + span.size - 4))
    return ShortKey(at[0] | at[span.size >> 1] << 8, at[span.size - 1])


cdef struct Repeat:
    uint16_t place, first


cdef int64_t find_repeats(
    const Span* spans, int64_t count, uint16_t* others, Repeat* repeats
) noexcept nogil:
    """List the short strings that equal a remembered one, and the others. Count the repeats.

    With two lists, no loop has to branch on whether a string is new, which is unpredictable.
    """
    cdef uint16_t recent[1 << RECENT_BITS]
    cdef int64_t i, earlier, hits = 0
    cdef uint64_t slot
    cdef ShortKey key, other
    cdef bint is_same
    if count >= FEWEST_SEARCHED:
        memset(recent, 0, sizeof(recent))
    for i in range(count):
        others[i - hits] = <uint16_t>i
        if spans[i].size > 16 or (i > 1024 and 16 * hits < i) or count < FEWEST_SEARCHED:
            continue
        key = short_key(spans[i])
        slot = (key.head * 0x9e3779b97f4a7c15ULL + key.tail) * 0xff51afd7ed558ccdULL
        slot >>= 64 - RECENT_BITS
        earlier = recent[slot]
        other = short_key(spans[earlier])
        is_same = (earlier < i) & (not (
            key.head ^ other.head | key.tail ^ other.tail | spans[i].size ^ spans[earlier].size
        ))
        recent[slot] = <uint16_t>(i ^ (i ^ earlier) & -<int64_t>is_same)
        repeats[hits] = Repeat(<uint16_t>i, <uint16_t>earlier)
        hits += is_same
    return hits


cdef inline void prefetch_pool(size_t address) noexcept nogil:
    """Fetch the block that Python takes its next small objects from, in an order of its own."""
    cdef size_t at
    for at in range(0, POOL_BYTES, 64):
        prefetch(<void*>(address - address % POOL_BYTES + at))


def to_object_array(source, bint text):
    """Make a flat array of str or of bytes. Short strings that repeat share one object."""
    cdef int64_t i, at, due, hits, size, start, count = source.size
    cdef const Span* spans = <Span*>data_of(source, sizeof(Span), count)
    cdef bint has_large = False
    cdef size_t last = 0
    result, places = new_array(count, OBJECT), empty(3 * min(count, WINDOW), UINT16)
    cdef PyObject** out = <PyObject**>cnp.PyArray_DATA(result)  # null pointers
    cdef uint16_t* others = <uint16_t*>cnp.PyArray_DATA(places)
    cdef Repeat* repeats = <Repeat*>(others + min(count, WINDOW))
    for start in range(0, count, WINDOW):
        size = min(count - start, WINDOW)
        if size >= 2048:
            with nogil:
                hits = find_repeats(spans + start, size, others, repeats)
        else:
            hits = find_repeats(spans + start, size, others, repeats)
        due = 0 if size >= 2048 else size
        for i in range(size - hits):
            at = start + others[i]
            if text or spans[at].size < LARGE_BYTES:
                value = to_object(spans[at], text)
            else:
                value, has_large = large_bytes(spans[at].size), True
            Py_INCREF(value)
            out[at] = <PyObject*>value
            # Not for every string, where pools are nearly full or strings of two sizes alternate.
            if i >= due and <size_t>out[at] ^ last >= POOL_BYTES and 1 < spans[at].size <= 16:
                last, due = <size_t>out[at], i + 128
                prefetch_pool(last)
        for i in range(hits):
            out[start + repeats[i].place] = out[start + repeats[i].first]
            Py_XINCREF(out[start + repeats[i].first])
    if has_large:
        with nogil:
            for i in range(count):
                if spans[i].size >= LARGE_BYTES:
                    memcpy(bytes_data(out[i]), spans[i].start, spans[i].size)
    return result


def first_invalid_utf8(source):
    """Find the first string that is not UTF-8, or -1."""
    cdef int64_t i = 0, count = source.size
    cdef const Span* spans = <Span*>data_of(source, sizeof(Span), count)
    cdef int ascii_only
    with nogil:
        while i < count and (
            is_ascii(spans[i]) or is_utf8_text(spans[i].start, spans[i].size, &ascii_only)
        ):
            i += 1
    return i if i < count else -1


def fnv1a(source):
    """Compute the 64-bit FNV-1a hash of each string."""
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
