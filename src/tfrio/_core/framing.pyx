"""Frame records and check their checksums. Compiled because it touches every byte.

    | length: u64 | masked CRC32C of the length: u32 | payload | masked CRC32C of the payload: u32 |
"""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from .memory cimport INT64, UINT32, Buffer, data_of, empty, output, push, to_array
from .vectors cimport find_zeros, vectors_prepare
from .wire cimport MAX_RECORD, Span, load32, load64, store32, store64


cdef extern from "crc32c.h" nogil:
    uint32_t CRC_POLYNOMIAL
    const char* crc_prepare()
    uint32_t crc_extend(uint32_t crc, const uint8_t* data, size_t size)
    void crc_extend_three(uint32_t* crcs, const uint8_t** data, const size_t* sizes)
    uint32_t crc_portable(uint32_t crc, const uint8_t* data, size_t size)
    uint32_t crc_skip(uint32_t crc, uint64_t size)


vectors_prepare()
crc_prepare()
MAX_RECORD_BYTES = MAX_RECORD

cdef uint32_t MASK_DELTA = 0xa282ead8u

cdef enum:
    GROUP = 24  # records whose headers are walked before their payloads are checked

cpdef enum Stop:
    NEEDS_MORE
    BAD_LENGTH
    BAD_PAYLOAD
    TOO_LONG


cdef uint32_t masked(uint32_t crc) noexcept nogil:
    return (crc >> 15 | crc << 17) + MASK_DELTA


cdef inline uint32_t masked_crc(const uint8_t* data, int64_t size) noexcept nogil:
    return masked(~crc_extend(0xffffffffu, data, size))


cdef bint is_header(const uint8_t* at) noexcept nogil:
    # Runs of zeros are common in payloads, and an empty record's checksum is not zero.
    if load64(at) > MAX_RECORD or (load64(at) == 0 and load32(at + 8) == 0):
        return False
    return masked_crc(at, 8) == load32(at + 8)


cdef uint32_t extend_crc(uint32_t crc, const uint8_t* data, int64_t size) noexcept nogil:
    return ~crc_extend(~crc, data, size)


def joined_crc(uint32_t first, uint32_t second, uint64_t second_size):
    """Compute the checksum of two strings end to end, from the checksum of each."""
    return crc_skip(first, second_size) ^ second


def crc32c(const uint8_t[::1] data, uint32_t start=0, *, bint portable=False):
    """Compute the checksum of `data`, continuing from `start`."""
    cdef uint32_t crc = ~start
    with nogil:
        if portable:
            crc = crc_portable(crc, &data[0], data.shape[0])
        else:
            crc = crc_extend(crc, &data[0], data.shape[0])
    return <uint32_t>~crc


cdef void payload_crcs(
    const uint8_t* data, const int64_t* offsets, int64_t count, uint32_t* crcs
) noexcept nogil:
    """Compute the masked checksums of consecutive records' payloads."""
    cdef const uint8_t* starts[3]
    cdef size_t sizes[3]
    cdef int64_t i, j, in_threes = count - count % 3
    for i in range(0, in_threes, 3):
        for j in range(3):
            starts[j] = data + offsets[i + j] + HEADER
            sizes[j] = offsets[i + j + 1] - offsets[i + j] - OVERHEAD
            crcs[i + j] = 0xffffffffu
        crc_extend_three(crcs + i, starts, sizes)
        for j in range(3):
            crcs[i + j] = masked(~crcs[i + j])
    for i in range(in_threes, count):
        crcs[i] = masked_crc(data + offsets[i] + HEADER, offsets[i + 1] - offsets[i] - OVERHEAD)


cdef void seal(uint8_t* data, const int64_t* offsets, int64_t count, uint32_t* crcs) noexcept nogil:
    """Write the header and the trailer around payloads that are already in place."""
    cdef int64_t i, size, previous = -1
    cdef uint32_t length_crc = 0
    cdef uint8_t* record
    payload_crcs(data, offsets, count, crcs)
    for i in range(count):
        record = data + offsets[i]
        size = offsets[i + 1] - offsets[i] - OVERHEAD
        store64(record, size)
        if size != previous:
            length_crc = masked_crc(record, 8)
            previous = size
        store32(record + 8, length_crc)
        store32(record + HEADER + size, crcs[i])


def frame(payloads, allocate=None):
    """Frame an array of spans. Returns the bytes, the records' offsets and their checksums."""
    cdef int64_t i, count = payloads.size
    cdef const Span* spans = <Span*>data_of(payloads, sizeof(Span), count)
    offsets, crcs = empty(count + 1, INT64), empty(count, UINT32)
    cdef int64_t* at = <int64_t*>data_of(offsets, 8, count + 1)
    cdef uint32_t* sums = <uint32_t*>data_of(crcs, 4, count)
    at[0] = 0
    for i in range(count):
        at[i + 1] = at[i] + spans[i].size + OVERHEAD
    data = output(at[count], allocate)
    cdef uint8_t* out = <uint8_t*>data_of(data, 1, at[count])
    with nogil:
        for i in range(count):
            if spans[i].size:
                memcpy(out + at[i] + HEADER, spans[i].start, spans[i].size)
        seal(out, at, count, sums)
    return data, offsets, crcs


def cell_rows(const int64_t[:] offsets, int64_t records, int64_t shift, int64_t low, int64_t step):
    """Pack the (number, offset) of the first record at or after `low`, `low + step` and so on.

    `offsets` are consecutive records' starts and then their end. With `shift` added, they are
    offsets in a file, which has so many `records` before them.
    """
    cdef int64_t middle, high, i = 0, last = offsets.shape[0] - 1
    cdef uint8_t row[16]
    cdef bytearray rows = bytearray()
    while last >= 0 and step > 0 and low < offsets[last] + shift:
        high = last
        while i < high:
            middle = (i + high) // 2
            i, high = (middle + 1, high) if offsets[middle] + shift < low else (i, middle)
        store64(row, records + i)
        store64(row + 8, offsets[i] + shift)
        rows += row[:16]
        low += step
    return rows


def scan(const uint8_t[::1] data, uint32_t digest):
    """Check records from the start of `data` for as long as they are whole and good.

    Returns their offsets and the offset after them, `digest` continued over their payload
    checksums, why the scan stopped, and the size of the record there (16 if that is unknown).
    """
    cdef Buffer offsets = Buffer.__new__(Buffer)
    cdef int64_t at[GROUP + 1]
    cdef uint32_t crcs[GROUP]
    cdef int64_t count, good = GROUP, total = data.shape[0]
    cdef uint64_t size = 0, last_size = 0
    cdef uint32_t last_crc = masked_crc(<uint8_t*>&last_size, 8)
    cdef const uint8_t* record
    cdef Stop stop = NEEDS_MORE
    at[GROUP] = 0
    push(&offsets.memory, &at[GROUP], 8)
    digest = ~digest
    with nogil:
        while good == GROUP:
            at[0], count, good = at[GROUP], 0, 0
            while count < GROUP:
                size = 0
                if total - at[count] < HEADER:
                    break
                record = &data[at[count]]
                if load64(record) != last_size:
                    last_size, last_crc = load64(record), masked_crc(record, 8)
                if last_crc != load32(record + 8):
                    stop = BAD_LENGTH
                    break
                size = last_size
                if size > MAX_RECORD:
                    stop = TOO_LONG
                    break
                if <int64_t>size + OVERHEAD > total - at[count]:
                    break
                at[count + 1] = at[count] + size + OVERHEAD
                count += 1
            payload_crcs(&data[0], at, count, crcs)
            while good < count and crcs[good] == load32(&data[at[good + 1] - 4]):
                good += 1
            if good < count:
                stop, size = BAD_PAYLOAD, at[good + 1] - at[good] - OVERHEAD
            digest = crc_extend(digest, <uint8_t*>crcs, 4 * good)
            push(&offsets.memory, &at[1], 8 * good)
    return to_array(&offsets.memory, INT64), <uint32_t>~digest, stop, <object>size + 16


def first_damaged(const uint8_t[::1] data, const int64_t[:] starts, const int64_t[:] ends):
    """Find the first `data[starts[i]:ends[i]]` that is not exactly one good record, or -1."""
    cdef int64_t i, size
    cdef const uint8_t* record
    for i in range(min(starts.shape[0], ends.shape[0])):
        if not 0 <= starts[i] <= ends[i] <= data.shape[0] or ends[i] - starts[i] < OVERHEAD:
            return i
        record, size = &data[starts[i]], ends[i] - starts[i] - OVERHEAD
        if not is_header(record) or <int64_t>load64(record) != size:
            return i
        if masked_crc(record + HEADER, size) != load32(record + HEADER + size):
            return i
    return -1


cdef int64_t first_header(const uint8_t* data, int64_t size) noexcept nogil:
    cdef int64_t skipped, at = 0, last = size - HEADER
    while at <= last:
        if load32(data + at + 4):  # a length ends in four zeros
            skipped = find_zeros(data + at + 4, last + 4 - at)
            if skipped < 0:
                break
            at += skipped
        if is_header(data + at):
            return at
        at += 1
    return -1


def find_header(const uint8_t[::1] data):
    """Find the first offset that holds a length and its right checksum, or -1."""
    cdef int64_t found
    with nogil:
        found = first_header(&data[0], data.shape[0])
    return found


# Salvage. Any offset may claim a long payload, so checking each claim directly would take
# quadratic time. The register is noted every MARK bytes, which gives any range's checksum at once.

cdef enum:
    MARK = 512


cdef inline uint32_t register_at(
    const uint8_t* data, const uint32_t* marks, int64_t at
) noexcept nogil:
    return crc_extend(marks[at // MARK], data + at // MARK * MARK, at % MARK)


cdef uint32_t mismatch(
    const uint8_t* data, const uint32_t* marks, int64_t record, int64_t size
) noexcept nogil:
    """Return the payload's checksum xor the stored one, which is zero for a good record."""
    cdef int64_t start = record + HEADER
    cdef uint32_t crc, stored = load32(data + start + size) - MASK_DELTA
    if size < 8 * MARK:
        crc = crc_extend(0xffffffffu, data + start, size)
    else:
        crc = crc_skip(~register_at(data, marks, start), size)
        crc ^= register_at(data, marks, start + size)
    return ~crc ^ (stored << 15 | stored >> 17)


cdef bint one_byte_explains(uint32_t difference, int64_t size) noexcept nogil:
    """Tell whether one changed byte gives this mismatch, by running the register backwards."""
    cdef int64_t bit
    for bit in range(1, 8 * size + 1):
        difference = (difference ^ CRC_POLYNOMIAL) << 1 | 1 if difference >> 31 else difference << 1
        if bit % 8 == 0 and difference < 256:
            return True
    return False


cdef int64_t size_despite_header(
    const uint8_t* data, const uint32_t* marks, int64_t record, int64_t total
) noexcept nogil:
    """Find the size of a record with a good payload and a length at most a bit off, or -1."""
    cdef int bit
    cdef int64_t size
    for bit in range(33):
        size = load32(data + record) ^ <uint32_t>(1ULL << bit)
        if 0 < size <= total - record - OVERHEAD and mismatch(data, marks, record, size) == 0:
            # The next record's header is also eight bytes followed by their checksum.
            if size != 8 or not is_header(data + record + HEADER):
                return size
    return -1


def salvage(const uint8_t[::1] buffer, int64_t remaining, bint aligned):
    """Find every intact record, whatever lies between them.

    `remaining` bounds the bytes that follow the buffer; `aligned` says that a record should start
    at its first byte. Returns the records' (start, end) pairs, how far the buffer is dealt with,
    and the bytes needed from there. A record with one damaged byte is passed over whole, so that
    TFRecord data inside its payload is not taken for records.
    """
    cdef int64_t i, size, at = 0, total = buffer.shape[0], needed = OVERHEAD
    cdef int64_t expected = 0 if aligned else -1, examined = 0
    cdef int64_t found[2]
    cdef uint32_t difference
    cdef const uint8_t* data = &buffer[0]
    cdef Buffer records = Buffer.__new__(Buffer)
    noted = empty(total // MARK + 1, UINT32)
    cdef uint32_t* marks = <uint32_t*>data_of(noted, 4, total // MARK + 1)
    with nogil:
        marks[0] = 0
        for i in range(total // MARK):
            marks[i + 1] = crc_extend(marks[i], data + i * MARK, MARK)
        while total - at >= OVERHEAD:
            if not is_header(data + at):
                size = size_despite_header(data, marks, at, total) if at == expected else -1
            else:
                size = load64(data + at)
                if size + OVERHEAD > total - at:
                    if size + OVERHEAD - (total - at) <= remaining:
                        needed = size + OVERHEAD
                        break
                    at += 1
                    continue
                difference = mismatch(data, marks, at, size)
                if difference == 0:
                    found[0], found[1] = at, at + size + OVERHEAD
                    push(&records.memory, found, sizeof(found))
                elif at < examined:
                    size = -1
                else:
                    examined = at + size
                    # Beyond a megabyte, chance would explain too many mismatches.
                    if size >> 20 or not one_byte_explains(difference, size):
                        size = -1
                    # It explains some below that: those of records cut short, which end nowhere.
                    elif total - examined >= OVERHEAD + HEADER and not is_header(
                        data + examined + OVERHEAD
                    ):
                        size = -1
            if size < 0:
                at += 1
            else:
                at = expected = at + size + OVERHEAD
    return to_array(&records.memory, INT64).reshape(-1, 2), at, needed
