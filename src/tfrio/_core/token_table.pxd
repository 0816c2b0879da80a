# A hash table of distinct tokens, numbered in order of arrival.
# SLACK bytes must be readable at any token given to it, however short that is.

from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memset

from .fingerprint cimport fingerprint64
from .memory cimport Growable, no_memory, push, release, room
from .wire cimport load32, load64


cdef enum:
    SLACK = 16
    SHORT = 11
    LONG = 12 << 24

# Most tokens are short enough to lie in their slot, where one comparison settles a match:
#
#     up to 11 bytes    head: bytes 0-7     tail: bytes 8-10, then the length
#     longer            head: their hash    tail: LONG
cdef struct Slot:
    uint64_t head
    uint32_t tail
    uint32_t entry  # the token's number plus one; 0 in a free slot

# Its owner zeroes it, calls `open_table`, and ends it with `release_table`.
cdef struct Table:
    Growable slots  # 2 ** bits of them, open-addressed
    int bits
    size_t count
    Growable text, offsets


cdef inline Slot key_of(const uint8_t* token, size_t size) noexcept nogil:
    if size > SHORT:
        return Slot(fingerprint64(token, size), LONG, 0)
    # SHORT bytes of ones and then twelve zeros, counting C's own: a mask for each length.
    cdef const uint8_t* ones = b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\0\0\0\0\0\0\0\0\0\0\0"
    cdef const uint8_t* mask = ones + (SHORT - size)
    cdef uint32_t tail = load32(token + 8) & load32(mask + 8) | <uint32_t>size << 24
    return Slot(load64(token) & load64(mask), tail, 0)


cdef inline size_t home(const Table* table, Slot key) noexcept nogil:
    cdef uint64_t mixed = key.head * 0x9e3779b97f4a7c15ULL
    return ((mixed ^ mixed >> 32 ^ key.tail) * 0x9e3779b97f4a7c15ULL) >> (64 - table.bits)


cdef inline int resize(Table* table, int bits) except -1 nogil:
    cdef Growable old = table.slots, new = Growable(NULL, 0, 0)
    cdef Slot* slots = <Slot*>memset(room(&new, sizeof(Slot) << bits), 0, sizeof(Slot) << bits)
    cdef size_t i, at
    new.size = sizeof(Slot) << bits
    table.slots, table.bits = new, bits
    for i in range(old.size // sizeof(Slot)):
        if (<Slot*>old.data)[i].entry:
            at = home(table, (<Slot*>old.data)[i])
            while slots[at].entry:
                at = (at + 1) & ((<size_t>1 << bits) - 1)
            slots[at] = (<Slot*>old.data)[i]
    release(&old)


cdef inline int open_table(Table* table) except -1 nogil:
    push(&table.offsets, &table.text.size, 8)
    resize(table, 6)


cdef inline void release_table(Table* table) noexcept nogil:
    release(&table.slots)
    release(&table.text)
    release(&table.offsets)


cdef inline Slot* probe(
    const Table* table, Slot key, const uint8_t* token, size_t size
) noexcept nogil:
    """Find the token's slot, or the free one where it belongs."""
    cdef size_t at = home(table, key)
    cdef const int64_t* span
    cdef Slot* slot
    while True:
        slot = <Slot*>table.slots.data + at
        if slot.head == key.head and slot.tail == key.tail:
            if size <= SHORT:
                return slot
            span = <const int64_t*>table.offsets.data + slot.entry - 1
            if (<size_t>(span[1] - span[0]) == size
                    and memcmp(table.text.data + span[0], token, size) == 0):
                return slot
        elif slot.entry == 0:
            return slot
        at = (at + 1) & ((<size_t>1 << table.bits) - 1)


cdef inline int64_t add_token(Table* table, const uint8_t* token, size_t size) except -1 nogil:
    """Return the number of a token, and append it if it is new."""
    cdef Slot key = key_of(token, size)
    cdef Slot* slot = probe(table, key, token, size)
    if slot.entry:
        return slot.entry - 1
    if table.count == UINT32_MAX:
        no_memory()
    push(&table.text, token, size)
    push(&table.offsets, &table.text.size, 8)
    table.count += 1
    slot[0] = Slot(key.head, key.tail, <uint32_t>table.count)
    if table.count > <size_t>1 << (table.bits - 1):
        resize(table, table.bits + 1)
    return table.count - 1
