# One feature's buffers, and the loops that copy its values out of a tile of records.
# Each function returns False for anything unusual. None of the hot loops branches on whether a
# value is missing, since the processor cannot predict that.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memchr, memcpy, memset

from .memory cimport Growable, append, reserve
from .vectors cimport VECTOR_SLACK, decode_varints, is_utf8_text
from .wire cimport MAX_RECORD, Cursor, Span, load32, load64, read_field, store64


cdef enum:
    HEADER_BYTES = 16
    SHORT_BYTES = 64  # longer values stay where they are, unless they are text
    NAMED_BYTES = 64  # longer keys are always looked up
    VARYING = -1

cdef enum Form:
    INTEGERS
    COPIED  # floats, and the "raw" encoding
    STRINGS

cdef struct Key:
    uint64_t head  # the first eight bytes
    uint64_t tail  # the last eight; of a shorter key, `head` again
    Span span

cdef struct Field:
    Key key
    uint64_t pattern   # the tags of a short entry, from its value on
    uint8_t form, width, is_text, unset_is_empty
    uint8_t is_bool, zeros_are_default
    int32_t longest_copied  # longer strings stay in their records
    int32_t rank       # the number of fixed dimensions
    const int64_t* dims
    int64_t count      # of values in a row, or VARYING
    int64_t low, high  # of integers
    uint8_t* present   # for each row; NULL after `finish` if none is null
    Growable values
    Growable copies    # the strings that were copied, end to end
    Growable offsets   # int32, of each string in `copies`, if all are there
    Growable splits    # int64; until `finish`, each row's count
    int64_t multiple   # of a count that varies
    uint8_t named[NAMED_BYTES + 8]  # how the key is stored: 0a size key
    uint8_t zero[16]   # the end of an entry that holds one zero, or one empty string
    Cursor blank       # that entry, which stands in for a missing one
    int64_t header_size
    uint8_t header[HEADER_BYTES]  # from the key to the values, if that is the same in every entry

# One feature in some consecutive records.
cdef struct Tile:
    int64_t first, rows
    const Cursor* entries  # for each record, from the end of the key; or else the field's `blank`


cdef inline bint note_count(Field* field, int64_t row, int64_t count) noexcept nogil:
    if field.count != VARYING:
        return count == field.count
    (<int64_t*>field.splits.data)[row + 1] = count
    field.values.size += count * field.width
    return field.multiple == 1 or count % field.multiple == 0


cdef inline uint8_t* room_for(Field* field, int64_t row, int64_t count) noexcept nogil:
    """Return where the row's values go, or NULL."""
    if field.count != VARYING:
        return field.values.data + row * field.count * field.width
    if not reserve(&field.values, count * field.width + VECTOR_SLACK):
        return NULL
    return field.values.data + field.values.size


cdef inline bint put_numbers(Field* field, int64_t row, Cursor packed) noexcept nogil:
    cdef int64_t count, size = packed.end - packed.at
    cdef uint8_t* out
    if field.form == COPIED:
        count = size // field.width
        if count * field.width != size or (field.count != VARYING and count != field.count):
            return False
        out = room_for(field, row, count)
        if out == NULL:
            return False
        memcpy(out, packed.at, size)
        return note_count(field, row, count)
    if field.count != VARYING and size > 10 * field.count:
        return False
    out = room_for(field, row, size)
    if out == NULL:
        return False
    count = decode_varints(packed.at, packed.end, out, field.width, field.low, field.high)
    return count >= 0 and note_count(field, row, count)


cdef inline bint put_string(Field* field, Span* out, Span value) noexcept nogil:
    """Copy a short string now, while it is in the cache. `finish` points to the copies."""
    out[0] = value
    if value.size > field.longest_copied:
        return True
    return append(&field.copies, value.start, value.size)


cdef inline bint put_strings(Field* field, int64_t row, Cursor items) noexcept nogil:
    cdef int64_t count = 0
    cdef uint64_t tag
    cdef Cursor body
    cdef Span span
    while items.at != items.end:
        if not read_field(&items, &tag, &body) or tag != 0x0a or count == field.count:
            return False
        if not put_string(field, &span, Span(body.at, body.end - body.at)):
            return False
        if field.count != VARYING:
            (<Span*>field.values.data)[row * field.count + count] = span
        elif not append(&field.values, &span, sizeof(Span)):
            return False
        count += 1
    if field.count == VARYING:
        field.values.size -= count * sizeof(Span)  # which `note_count` adds
    return note_count(field, row, count)


cdef inline bint only_field(Cursor message, uint64_t wanted, Cursor* body) noexcept nogil:
    cdef uint64_t tag
    return read_field(&message, &tag, body) and tag == wanted and message.at == message.end


cdef inline bint put_feature(Field* field, int64_t row, Cursor feature) noexcept nogil:
    cdef Cursor items, packed
    cdef uint64_t kind = field.pattern >> 16 & 255
    if feature.at == feature.end:  # no kind: a null
        field.present[row] = field.unset_is_empty
        return not field.unset_is_empty or field.count == VARYING
    field.present[row] = True
    if not only_field(feature, kind, &items):
        return False
    if field.form == STRINGS:
        return put_strings(field, row, items)
    if items.at == items.end:
        return kind != 0x0a and note_count(field, row, 0)  # a raw value is one string
    return only_field(items, 0x0a, &packed) and put_numbers(field, row, packed)


cdef inline bint put_entry(Field* field, int64_t row, Cursor entry) noexcept nogil:
    """Copy the values of any entry, given from the end of its key on."""
    cdef Cursor feature
    if entry.at == field.blank.at:
        return True
    return only_field(entry, 0x12, &feature) and put_feature(field, row, feature)


cdef inline bint is_single(Cursor entry, uint64_t pattern, uint64_t longest) noexcept nogil:
    """Tell whether an entry ends in one string, or packed values, of at most `longest` bytes."""
    cdef uint64_t size = entry.end - entry.at - 6
    return size <= longest and load64(entry.at - 2) >> 16 == pattern + size * 0x010001000100ULL


cdef inline bint put_integers(Field* field, Tile tile) noexcept nogil:
    """Decode one integer a row. Varints of up to eight bytes take no branch on their length."""
    cdef uint8_t* values = field.values.data + tile.first * field.width
    cdef uint8_t* present = field.present + tile.first
    cdef const uint8_t* blank = field.blank.at
    cdef uint64_t word, used, bad = 0, pattern = field.pattern, high = field.high
    cdef int64_t i, spare, width = field.width
    cdef Cursor entry
    for i in range(tile.rows):
        entry = tile.entries[i]
        if not is_single(entry, pattern, 8) or entry.end - entry.at == 6:
            if not put_entry(field, tile.first + i, entry):
                return False
            continue
        spare = 8 * (14 - (entry.end - entry.at))
        word, used = load64(entry.end - 8) >> spare, ~<uint64_t>0 >> spare
        bad |= (word ^ used >> 8) & 0x8080808080808080ULL
        word = word & 0x007f007f007f007fULL | (word & 0x7f007f007f007f00ULL) >> 1
        word = word & 0x00003fff00003fffULL | (word & 0x3fff00003fff0000ULL) >> 2
        word = word & 0x0fffffff | word >> 32 << 28
        bad |= word > high
        store64(values + i * width, word)
        present[i] = entry.at != blank
    return not bad


cdef inline bint put_single_strings(Field* field, Tile tile) noexcept nogil:
    """Copy one string a row. Short ones are copied as whole words, from their ends."""
    cdef Span* spans = <Span*>field.values.data + tile.first
    cdef uint8_t* present = field.present + tile.first
    cdef const uint8_t* blank = field.blank.at
    cdef uint64_t pattern = field.pattern
    cdef int64_t at, size, i = 0
    cdef uint8_t* out
    cdef Cursor entry
    while i < tile.rows:
        if not reserve(&field.copies, tile.rows * SHORT_BYTES + 8):
            return False
        out = field.copies.data + field.copies.size
        while i < tile.rows and is_single(tile.entries[i], pattern, SHORT_BYTES):
            entry = tile.entries[i]
            size = entry.end - entry.at - 6
            if size > 8:
                for at in range(0, size - 8, 8):
                    store64(out + at, load64(entry.at + 6 + at))
                store64(out + size - 8, load64(entry.end - 8))
            else:
                store64(out, load64(entry.end - 8) >> (-8 * size & 63))
            out += size
            spans[i].size, present[i] = size, entry.at != blank
            i += 1
        field.copies.size = out - field.copies.data
        if i < tile.rows and not put_entry(field, tile.first + i, tile.entries[i]):
            return False
        i += 1
    return True


cdef inline bint put_copies(Field* field, Tile tile) noexcept nogil:
    """Copy the same number of floats, or of raw bytes, for each row."""
    cdef int64_t i, size = field.count * field.width, skip = field.header_size
    cdef uint8_t* values = field.values.data + tile.first * size
    cdef uint8_t* present = field.present + tile.first
    # The header has 6 to 12 bytes, which three words cover.
    cdef uint32_t head = load32(field.header), tail = load32(field.header + skip - 4)
    cdef uint32_t middle = load32(field.header + skip // 2 - 2)
    cdef Cursor entry
    for i in range(tile.rows):
        entry = tile.entries[i]
        if entry.end - entry.at != skip + size or (
            load32(entry.at) ^ head
            | load32(entry.at + skip // 2 - 2) ^ middle
            | load32(entry.at + skip - 4) ^ tail
        ):
            if not put_entry(field, tile.first + i, entry):
                return False
            continue
        if size == 4:
            memcpy(values + 4 * i, entry.at + skip, 4)
        else:
            memcpy(values + size * i, entry.at + skip, size)
        present[i] = entry.at != field.blank.at
    return True


cdef inline bint put_tile(Field* field, Tile tile) noexcept nogil:
    cdef int64_t i
    if field.header_size:
        return put_copies(field, tile)
    if field.count == 1 and field.form == INTEGERS:
        return put_integers(field, tile)
    if field.count == 1 and field.form == STRINGS:
        return put_single_strings(field, tile)
    for i in range(tile.rows):
        if not put_entry(field, tile.first + i, tile.entries[i]):
            return False
    return True


cdef inline bint put_late(Field* field, int64_t row, Cursor entry) noexcept nogil:
    """Fill in a row of numbers that was taken for null, without touching the rows after it."""
    cdef uint8_t scratch[80 + VECTOR_SLACK]  # varints are stored a vector at a time
    cdef Field single
    if field.present[row]:  # a repeated key
        return False
    if field.form == COPIED:
        return put_entry(field, row, entry)
    single = field[0]
    single.values.data, single.present = scratch, field.present + row
    store64(scratch, 0)
    if not put_entry(&single, 0, entry):
        return False
    memcpy(field.values.data + row * field.width, scratch, field.width)
    return True


cdef inline void clear_nulls(Field* field, int64_t rows) noexcept nogil:
    cdef int64_t row, size = field.count * field.width
    cdef const uint8_t* present = field.present
    cdef uint64_t* wide = <uint64_t*>field.values.data
    cdef uint32_t* narrow = <uint32_t*>field.values.data
    if size == 4:
        for row in range(rows):
            narrow[row] &= 0 - <uint32_t>present[row]
    elif size == 8:
        for row in range(rows):
            wide[row] &= 0 - <uint64_t>present[row]
    elif size == sizeof(Span):
        for row in range(rows):
            wide[2 * row] &= 0 - <uint64_t>present[row]
            wide[2 * row + 1] &= 0 - <uint64_t>present[row]
    else:
        for row in range(rows):
            if not present[row]:
                memset(field.values.data + row * size, 0, size)


cdef inline bint finish(Field* field, int64_t rows) noexcept nogil:
    """Make splits of counts, clear the nulls, and point to the copies. False for bad text."""
    cdef int64_t i, total = 0, count = field.values.size // sizeof(Span)
    cdef int64_t* splits = <int64_t*>field.splits.data
    cdef Span* spans = <Span*>field.values.data
    cdef const uint8_t* at
    cdef int64_t longest = field.longest_copied
    cdef int is_ascii = True
    if memchr(field.present, 0, rows) == NULL:
        field.present = NULL
    if field.count == VARYING:
        for i in range(1, rows + 1):
            total += splits[i]
            splits[i] = total if field.multiple == 1 else total // field.multiple
    elif field.present:
        clear_nulls(field, rows)
        if field.zeros_are_default:
            field.present = NULL
    if field.form != STRINGS:
        return True
    if not (reserve(&field.offsets, 4 * count + 4) and reserve(&field.copies, 1)):
        return False
    at = field.copies.data  # which is now not NULL, even if every string is empty
    cdef int32_t* offsets = <int32_t*>field.offsets.data
    offsets[0] = total = 0
    for i in range(count):
        total += spans[i].size
        offsets[i + 1] = <int32_t>total
        if spans[i].size <= longest:
            spans[i].start = at
            at += spans[i].size
    if total == field.copies.size and total <= MAX_RECORD:
        field.offsets.size = 4 * count + 4
    if field.is_text and not is_utf8_text(field.copies.data, field.copies.size, &is_ascii):
        return False
    for i in range(0 if is_ascii else count):  # no character may lie across two strings
        if spans[i].size and spans[i].start[0] >> 6 == 2:
            return False
    return True
