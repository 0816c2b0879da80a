# The protobuf wire format, and the types that the native modules share.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t


cdef extern from "machine.h" nogil:
    uint32_t load32(const uint8_t* at)
    uint64_t load64(const uint8_t* at)
    void store32(uint8_t* at, uint32_t value)
    void store64(uint8_t* at, uint64_t value)
    unsigned top_bit(uint64_t value)
    void prefetch(const void* at)
    bint REUSE_MEMORY


cdef enum:
    MAX_RECORD = 0x7fffffff
    MAX_NESTING = 100
    BAD_WIRE_FORMAT = 1

# What a record holds for one feature. The lists have their field numbers in Feature.
cdef enum:
    ABSENT = 0
    BYTES_LIST = 1
    FLOAT_LIST = 2
    INT64_LIST = 3
    NO_KIND = 4

# Bytes somewhere in memory. Whoever holds spans also holds the objects that they point into.
cdef struct Span:
    const uint8_t* start
    int64_t size

cdef struct Cursor:
    const uint8_t* at
    const uint8_t* end

cdef struct Found:
    uint64_t tag  # 0 if the field is malformed
    const uint8_t* start
    const uint8_t* end


cdef inline int64_t varint_size(uint64_t value) noexcept nogil:
    return (top_bit(value | 1) * 9 + 73) >> 6


cdef inline uint8_t* put_varint(uint8_t* at, uint64_t value) noexcept nogil:
    while value > 127:
        at[0] = <uint8_t>(value | 128)
        at += 1
        value >>= 7
    at[0] = <uint8_t>value
    return at + 1


# The readers return False, and leave the cursor anywhere, if the bytes are malformed.

cdef inline bint read_varint(Cursor* cursor, uint64_t* value, int most) noexcept nogil:
    cdef uint64_t byte
    cdef int i
    value[0] = 0
    for i in range(most):
        if cursor.at == cursor.end:
            return False
        byte = cursor.at[0]
        cursor.at += 1
        value[0] |= (byte & 127) << (7 * i)
        if byte < 128:
            return True
    return False


cdef inline bint read_tag(Cursor* cursor, uint64_t* tag) noexcept nogil:
    return read_varint(cursor, tag, 5) and 8 <= tag[0] and tag[0] >> 32 == 0


cdef inline bint read_fixed(Cursor* cursor, uint64_t size, Cursor* body) noexcept nogil:
    if size > <uint64_t>(cursor.end - cursor.at):
        return False
    body.at = cursor.at
    cursor.at += size
    body.end = cursor.at
    return True


cdef inline bint read_delimited(Cursor* cursor, Cursor* body) noexcept nogil:
    cdef uint64_t size
    return read_varint(cursor, &size, 5) and read_fixed(cursor, size, body)


cdef inline bint read_field(Cursor* cursor, uint64_t* tag, Cursor* body) noexcept nogil:
    """Read a field of any wire type. `body` is its value, without any length prefix."""
    cdef const uint8_t* at = cursor.at
    cdef int64_t size, left = cursor.end - at
    cdef Found found
    # Nearly every field has a one-byte tag, and a length of one or two bytes.
    if left > 2 and at[0] & 0x87 == 2 and at[0] > 7 and at[1] & at[2] < 128:
        tag[0], size = at[0], at[1]
        at += 2
        if size > 127:
            size += (<int64_t>at[0] - 1) * 128
            at += 1
        if size > cursor.end - at:
            return False
        body.at = at
        body.end = cursor.at = at + size
        return True
    found = find_field(at, cursor.end)  # by value, so that the cursors can stay in registers
    tag[0], body.at, body.end, cursor.at = found.tag, found.start, found.end, found.end
    return found.tag != 0


cdef inline Found find_field(const uint8_t* at, const uint8_t* end) noexcept nogil:
    cdef Cursor body, cursor = Cursor(at, end)
    cdef uint64_t tag
    if read_tag(&cursor, &tag):
        body.at = cursor.at
        if read_delimited(&cursor, &body) if tag & 7 == 2 else skip_value(&cursor, tag, 0):
            return Found(tag, body.at, cursor.at)
    return Found(0, end, end)


cdef inline bint skip_value(Cursor* cursor, uint64_t tag, int depth) noexcept nogil:
    cdef uint64_t inner
    cdef Cursor body
    cdef int wire_type = tag & 7
    if wire_type == 0:
        return read_varint(cursor, &inner, 10)
    if wire_type == 1 or wire_type == 5:
        return read_fixed(cursor, 8 if wire_type == 1 else 4, &body)
    if wire_type == 2:
        return read_delimited(cursor, &body)
    if wire_type != 3 or depth == MAX_NESTING:
        return False
    while read_tag(cursor, &inner):  # a group, up to its end marker
        if inner == tag + 1:
            return True
        if not skip_value(cursor, inner, depth + 1):
            return False
    return False


cdef inline int refuse(int problem) except -1 with gil:
    """Abandon a parse. Whoever began it catches the error, and reports the problem."""
    raise ValueError(problem)


cdef inline int next_field(Cursor* cursor, uint64_t* tag, Cursor* body) except -1 nogil:
    """Read a field as `read_field` does, but return 0 at the end, and refuse a malformed one."""
    if cursor.at == cursor.end:
        return 0
    if not read_field(cursor, tag, body):
        refuse(BAD_WIRE_FORMAT)
        return -1  # so that the C compiler sees that the caller's loop ends
    return 1
