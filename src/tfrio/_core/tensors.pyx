"""Parse TensorProtos as `tf.io.parse_tensor` does. Compiled because it runs for each record.

    08 dtype  12 size { 12 size { 08 length } ... }  22 size little-endian values

Without field 4, the values come from a field that depends on the dtype, and the last one repeats.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from .memory cimport BYTE, INT64, Growable, data_of, push, release, room, to_array
from .wire cimport (
    BAD_WIRE_FORMAT,
    MAX_RECORD,
    Cursor,
    Span,
    next_field,
    read_fixed,
    read_varint,
    refuse,
)


cdef enum:
    STRING = 7
    BOOL = 10
    MAX_RANK = 32
    MAX_REPEATED_BYTES = 1 << 28  # what one call may make out of nothing

cpdef enum Problem:
    NONE
    MALFORMED = BAD_WIRE_FORMAT
    OTHER_DTYPE
    WRONG_SIZE
    TOO_LARGE


@cython.final
cdef class Parser:
    """Appends tensors of one dtype to its buffers."""

    cdef uint64_t dtype, found_dtype
    cdef uint64_t field  # of typed values
    cdef int64_t fixed   # bytes of each number in that field; 0 for varints
    cdef int64_t itemsize, spare
    cdef Growable values, ranks, dims
    # Of the tensor being read. `extent` passes over zeros: an empty tensor must be sane too.
    cdef int64_t rank, count, extent

    def __dealloc__(self):
        release(&self.values)
        release(&self.ranks)
        release(&self.dims)

    cdef int read_dimension(self, Cursor dim) except -1 nogil:
        cdef uint64_t tag, length = 0
        cdef Cursor body
        while next_field(&dim, &tag, &body):
            if tag == 0x08:
                read_varint(&body, &length, 10)
        if length >> 63:
            return refuse(MALFORMED)
        self.rank += 1
        if self.rank > MAX_RANK or length > MAX_RECORD or self.extent * length > MAX_RECORD:
            return refuse(TOO_LARGE)
        self.count *= length
        self.extent *= max(<int64_t>length, 1)
        push(&self.dims, &length, 8)

    cdef int read_typed(self, Cursor message) except -1 nogil:
        cdef uint64_t tag, value, unpacked = 0 if self.fixed == 0 else 5 if self.fixed == 4 else 1
        cdef Cursor body
        cdef Span span
        while next_field(&message, &tag, &body):
            if tag >> 3 != self.field:
                continue
            if tag & 7 != 2 and (tag & 7 != unpacked or self.dtype == STRING):
                continue
            span = Span(body.at, body.end - body.at)
            if self.dtype == STRING:
                push(&self.values, &span, sizeof(Span))
            elif self.fixed:
                if span.size % self.fixed:
                    return refuse(MALFORMED)
                push(&self.values, span.start, span.size)
            else:
                while body.at != body.end:
                    if not read_varint(&body, &value, 10):
                        return refuse(MALFORMED)
                    if self.dtype == BOOL:
                        value = value != 0
                    push(&self.values, &value, self.itemsize)

    cdef int read_packed_strings(self, Cursor content) except -1 nogil:
        """Read all the lengths, and then all the bytes."""
        cdef Cursor body, lengths = content
        cdef uint64_t length
        cdef Span span
        for _ in range(self.count):
            if not read_varint(&content, &length, 5):
                return refuse(WRONG_SIZE)
        for _ in range(self.count):
            read_varint(&lengths, &length, 5)
            if not read_fixed(&content, length, &body):
                return refuse(WRONG_SIZE)
            span = Span(body.at, length)
            push(&self.values, &span, sizeof(Span))
        return 0 if content.at == content.end else refuse(WRONG_SIZE)

    cdef int repeat_last(self, int64_t start) except -1 nogil:
        """Cut the values from `start` on to the tensor's size, or repeat the last up to it."""
        cdef int64_t i, itemsize = self.itemsize
        cdef int64_t have = min(self.count, (self.values.size - start) // itemsize)
        cdef int64_t missing = self.count - have
        self.values.size = start + have * itemsize
        self.spare -= missing * itemsize
        if self.dtype == STRING and have:  # whoever takes the strings will copy each repeat
            self.spare -= missing * (<Span*>(self.values.data + self.values.size) - 1).size
        if self.spare < 0:
            return refuse(TOO_LARGE)
        cdef uint8_t* out = room(&self.values, missing * itemsize + 1)
        if have == 0:
            memset(out, 0, missing * itemsize)
        for i in range(missing if have else 0):
            memcpy(out + i * itemsize, out - itemsize, itemsize)
        self.values.size += missing * itemsize

    cdef int read_tensor(self, Span span) except -1 nogil:
        cdef Cursor body, dim, content = Cursor(NULL, NULL)
        cdef Cursor message = Cursor(span.start, span.start + span.size), rest = message
        cdef uint64_t tag, dtype = 0
        cdef int64_t i, start = self.values.size
        self.rank, self.count, self.extent = 0, 1, 1
        while next_field(&rest, &tag, &body):
            if tag == 0x08:
                read_varint(&body, &dtype, 10)
            elif tag == 0x22:
                content = body
            elif tag == 0x12:
                while next_field(&body, &tag, &dim):
                    if tag == 0x12:
                        self.read_dimension(dim)
        self.found_dtype = <uint32_t>dtype  # an enum
        if self.found_dtype == 0 or self.found_dtype != self.dtype:
            return refuse(OTHER_DTYPE if self.found_dtype else MALFORMED)
        push(&self.ranks, &self.rank, 8)
        if self.count == 0:
            return 0
        if content.at == content.end:
            self.read_typed(message)
            return self.repeat_last(start)
        if self.dtype == STRING:
            return self.read_packed_strings(content)
        if content.end - content.at != self.count * self.itemsize:
            return refuse(WRONG_SIZE)
        for i in range(content.end - content.at if self.dtype == BOOL else 0):
            if content.at[i] > 1:
                return refuse(MALFORMED)
        push(&self.values, content.at, content.end - content.at)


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
    cdef Problem problem = NONE
    cdef Parser parser = Parser.__new__(Parser)
    if not 0 < itemsize <= (16 if fixed or dtype == STRING else 8):
        raise ValueError("no such item size")
    parser.dtype, parser.itemsize, parser.field, parser.fixed = dtype, itemsize, field, fixed
    parser.spare = spare
    try:
        with nogil:
            for i in range(count):
                parser.read_tensor(spans[i])
    except ValueError as refusal:
        problem = refusal.args[0]
    ranks, dims = to_array(&parser.ranks, INT64), to_array(&parser.dims, INT64)
    return problem, i, parser.found_dtype, to_array(&parser.values, BYTE), ranks, dims
