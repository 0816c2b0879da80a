"""Parse TensorProtos as `tf.io.parse_tensor` does. Compiled because it runs for each record.

    08 dtype  12 size { 12 size { 08 length } ... }  22 size little-endian values

Without field 4, the values come from a field that depends on the dtype, and the last one repeats.
"""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from .memory cimport Growable, append, data_of, release, reserve, to_array
from .wire cimport MAX_RECORD, Cursor, Span, read_field, read_fixed, read_varint

import numpy as np

cdef enum:
    STRING = 7
    BOOL = 10
    MAX_RANK = 32
    MAX_REPEATED_BYTES = 1 << 28  # what one call may make out of nothing

cpdef enum Problem:
    NONE
    MALFORMED
    OTHER_DTYPE
    WRONG_SIZE
    TOO_LARGE
    NO_MEMORY

cdef struct Layout:
    uint64_t dtype
    int64_t itemsize
    uint64_t field  # of typed values
    int64_t fixed   # bytes of each number in that field; 0 for varints

cdef struct Output:
    Growable values
    Growable ranks
    Growable dims
    int64_t spare


cdef Problem read_shape(Cursor shape, Output* out, int64_t* rank, int64_t* count) noexcept nogil:
    cdef uint64_t tag, length
    cdef Cursor dim, body
    while shape.at != shape.end:
        if not read_field(&shape, &tag, &dim):
            return MALFORMED
        if tag != 0x12:
            continue
        length = 0
        while dim.at != dim.end:
            if not read_field(&dim, &tag, &body):
                return MALFORMED
            if tag == 0x08:
                read_varint(&body, &length, 10)
        if length >> 63:
            return MALFORMED
        rank[0] += 1
        # count[1] passes over zeros: an empty tensor's other lengths must be sane too.
        if rank[0] > MAX_RANK or length > MAX_RECORD or count[1] * length > MAX_RECORD:
            return TOO_LARGE
        count[0] *= length
        count[1] *= max(<int64_t>length, 1)
        if not append(&out.dims, &length, 8):
            return NO_MEMORY
    return NONE


cdef Problem read_typed(Cursor message, Layout layout, Growable* values) noexcept nogil:
    cdef uint64_t tag, value
    cdef Cursor body
    cdef Span span
    cdef bint stored
    cdef uint64_t unpacked = 0 if layout.fixed == 0 else 5 if layout.fixed == 4 else 1
    while message.at != message.end:
        if not read_field(&message, &tag, &body):
            return MALFORMED
        if tag >> 3 != layout.field:
            continue
        if tag & 7 != 2 and (tag & 7 != unpacked or layout.dtype == STRING):
            continue
        span = Span(body.at, body.end - body.at)
        stored = True
        if layout.dtype == STRING:
            stored = append(values, &span, sizeof(Span))
        elif layout.fixed:
            if span.size % layout.fixed:
                return MALFORMED
            stored = append(values, span.start, span.size)
        else:
            while stored and body.at != body.end:
                if not read_varint(&body, &value, 10):
                    return MALFORMED
                if layout.dtype == BOOL:
                    value = value != 0
                stored = append(values, &value, layout.itemsize)
        if not stored:
            return NO_MEMORY
    return NONE


cdef Problem read_packed_strings(Cursor content, int64_t count, Growable* values) noexcept nogil:
    """Read all the lengths, and then all the bytes."""
    cdef Cursor body, lengths = content
    cdef uint64_t length
    cdef Span span
    for _ in range(count):
        if not read_varint(&content, &length, 5):
            return WRONG_SIZE
    for _ in range(count):
        read_varint(&lengths, &length, 5)
        if not read_fixed(&content, length, &body):
            return WRONG_SIZE
        span = Span(body.at, length)
        if not append(values, &span, sizeof(Span)):
            return NO_MEMORY
    return NONE if content.at == content.end else WRONG_SIZE


cdef Problem read_tensor(Span span, Layout layout, Output* out, uint64_t* dtype) noexcept nogil:
    cdef Cursor body, content = Cursor(NULL, NULL)
    cdef Cursor message = Cursor(span.start, span.start + span.size), rest = message
    cdef uint64_t tag
    cdef int64_t i, size, have, rank = 0, start = out.values.size
    cdef int64_t count[2]
    cdef Problem problem
    count[0] = count[1] = 1
    dtype[0] = 0
    while rest.at != rest.end:
        if not read_field(&rest, &tag, &body):
            return MALFORMED
        if tag == 0x08:
            read_varint(&body, dtype, 10)
            dtype[0] = <uint32_t>dtype[0]  # an enum
        elif tag == 0x12:
            problem = read_shape(body, out, &rank, count)
            if problem != NONE:
                return problem
        elif tag == 0x22:
            content = body
    if dtype[0] == 0:
        return MALFORMED
    if dtype[0] != layout.dtype:
        return OTHER_DTYPE
    if not append(&out.ranks, &rank, 8):
        return NO_MEMORY
    size = count[0] * layout.itemsize
    if size == 0:
        return NONE
    if content.at != content.end:
        if layout.dtype == STRING:
            return read_packed_strings(content, count[0], &out.values)
        if content.end - content.at != size:
            return WRONG_SIZE
        for i in range(size if layout.dtype == BOOL else 0):
            if content.at[i] > 1:
                return MALFORMED
        return NONE if append(&out.values, content.at, size) else NO_MEMORY

    problem = read_typed(message, layout, &out.values)
    if problem != NONE:
        return problem
    have = min(size, (out.values.size - start) // layout.itemsize * layout.itemsize)
    out.values.size = start + have
    out.spare -= size - have
    if layout.dtype == STRING and have:  # whoever takes the strings will copy each repeat
        i = (<Span*>(out.values.data + out.values.size) - 1).size
        out.spare -= (size - have) // layout.itemsize * i
    if out.spare < 0:
        return TOO_LARGE
    if not reserve(&out.values, size - have):
        return NO_MEMORY
    cdef uint8_t* values = out.values.data + start
    if have == 0:
        memset(values, 0, size)
    else:
        for i in range(have // layout.itemsize, count[0]):
            memcpy(values + i * layout.itemsize, values + have - layout.itemsize, layout.itemsize)
    out.values.size = start + size
    return NONE


def parse_tensors(
    protos, uint64_t dtype, int64_t itemsize, uint64_t field, int64_t fixed,
    int64_t spare=MAX_REPEATED_BYTES,
):
    """Parse an array of spans, all of TensorFlow's dtype number `dtype`.

    Repeating last values may add at most `spare` bytes.

    Returns a problem, the index at which it arose, the dtype found there, the bytes of all the
    values (spans, for strings), each tensor's rank, and all the dimensions.
    """
    cdef int64_t i = 0, count = protos.size
    cdef const Span* spans = <Span*>data_of(protos, sizeof(Span), count)
    cdef Layout layout = Layout(dtype, itemsize, field, fixed)
    cdef Problem problem = NONE
    cdef uint64_t found = 0
    cdef Output out
    if not 0 < itemsize <= (16 if fixed or dtype == STRING else 8):
        raise ValueError("no such item size")
    memset(&out, 0, sizeof(Output))
    out.spare = spare
    try:
        with nogil:
            for i in range(count):
                problem = read_tensor(spans[i], layout, &out, &found)
                if problem != NONE:
                    break
        if problem == NO_MEMORY:
            raise MemoryError
        return (
            problem,
            i,
            found,
            to_array(&out.values, np.dtype(np.uint8)),
            to_array(&out.ranks, np.dtype(np.int64)),
            to_array(&out.dims, np.dtype(np.int64)),
        )
    finally:
        release(&out.values)
        release(&out.ranks)
        release(&out.dims)
