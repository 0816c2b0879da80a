"""Text to vocabulary ids: standardize, split, n-grams, lookup and padding in one pass.

This is not Python because it works on every byte and every token. Array kernels would build a
whole intermediate column for each step; here a row stays in the cache from its text to its ids,
and the GIL is free meanwhile.

Strings come as spans, so they are read where they lie, and their bytes may be anything.
`Tokenizer` and `Vocabulary` never change once built, so threads can share them.
"""

cimport cython
from libc.stdint cimport INT64_MAX, UINT32_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from .fingerprint cimport decimal_text, fingerprint64, siphash
from .memory cimport Growable, data_of, grow, release, to_array
from .wire cimport Span, load32, load64, prefetch

import string

import numpy as np


cdef enum:
    # Every Buffer has this many spare bytes, so that a short token loads as whole words.
    SLACK = 16
    # See Slot.
    SHORT = 11
    LONG = 12 << 24
    # How many tokens have their slots on the way from memory at once.
    AHEAD = 32
    # How many bytes are split between checks for having enough words.
    STRIDE = 256

cdef enum Split:
    WHOLE
    WHITESPACE
    CHARACTER


cdef int _no_memory() except -1 with gil:
    raise MemoryError


@cython.final
cdef class Buffer:
    """Memory that grows, and is freed with its owner."""

    cdef Growable memory

    def __dealloc__(self):
        release(&self.memory)

    cdef inline uint8_t* reserve(self, size_t count, size_t width) except NULL nogil:
        """Make room at the end for `count` items of `width` bytes, and return where that is."""
        cdef int64_t needed = count * width + SLACK
        if count >> 48 or (
            needed > self.memory.capacity - self.memory.size and not grow(&self.memory, needed)
        ):
            _no_memory()
        return self.memory.data + self.memory.size

    cdef inline int append(self, const void* source, size_t size) except -1 nogil:
        cdef uint8_t* end = self.reserve(size, 1)
        if size:
            memcpy(end, source, size)
        self.memory.size += size
        return 0

    cdef object take(self, dtype):
        """Hand the contents over to an array."""
        return to_array(&self.memory, np.dtype(dtype))


@cython.final
cdef class Rows:
    """The caller's strings, and which of them are null."""

    cdef const Span* spans
    cdef const uint8_t* nulls
    cdef Py_ssize_t count

    def __cinit__(self, spans, nulls):
        self.count = len(spans)
        self.spans = <const Span*>data_of(spans, sizeof(Span), self.count)
        if nulls is not None:
            if len(nulls) != self.count:
                raise ValueError(f"{len(nulls)} null flags for {self.count} rows")
            self.nulls = <const uint8_t*>data_of(nulls, 1, self.count)

    cdef inline bint is_null(self, Py_ssize_t row) noexcept nogil:
        return self.nulls != NULL and self.nulls[row]

    cdef inline size_t get(self, Py_ssize_t row, const uint8_t** text) noexcept nogil:
        """Point `text` at a row and return its size."""
        text[0] = self.spans[row].start if self.spans[row].size else <const uint8_t*>b""
        return self.spans[row].size


# Most tokens are short enough to lie in their slot, where one comparison settles a match:
#
#     up to 11 bytes    head: bytes 0-7     tail: bytes 8-10, then the length
#     longer            head: their hash    tail: LONG
cdef struct Slot:
    uint64_t head
    uint32_t tail
    uint32_t entry  # the token's position plus one; 0 in a free slot


cdef uint64_t HEAD_MASKS[SHORT + 1]
cdef uint32_t TAIL_MASKS[SHORT + 1]
HEAD_MASKS[:] = [int.from_bytes((b"\xff" * size)[:8], "little") for size in range(SHORT + 1)]
TAIL_MASKS[:] = [int.from_bytes((b"\xff" * size)[8:], "little") for size in range(SHORT + 1)]


cdef inline Slot _key(const uint8_t* token, size_t size) noexcept nogil:
    """SLACK bytes must be readable at `token`, however short it is."""
    if size > SHORT:
        return Slot(fingerprint64(token, size), LONG, 0)
    return Slot(
        load64(token) & HEAD_MASKS[size],
        <uint32_t>(load32(token + 8) & TAIL_MASKS[size] | size << 24),
        0,
    )


@cython.final
cdef class Table:
    """Distinct tokens in order of arrival, under an open-addressed index.

    SLACK bytes must be readable at any token given to it.
    """

    cdef Growable index
    cdef Slot* slots
    cdef int bits
    cdef size_t count
    cdef Buffer text, offsets

    def __cinit__(self):
        cdef int64_t zero = 0
        self.text = Buffer()
        self.offsets = Buffer()
        self.offsets.append(&zero, 8)
        self.resize(6)

    def __dealloc__(self):
        release(&self.index)

    cdef inline size_t home(self, Slot key) noexcept nogil:
        cdef uint64_t mixed = key.head * 0x9e3779b97f4a7c15ULL
        return ((mixed ^ mixed >> 32 ^ key.tail) * 0x9e3779b97f4a7c15ULL) >> (64 - self.bits)

    cdef int resize(self, int bits) except -1 nogil:
        cdef Slot* old = self.slots
        cdef size_t i, at, before = 0 if old == NULL else <size_t>1 << self.bits
        cdef Growable index = Growable(NULL, 0, 0)
        if not grow(&index, sizeof(Slot) << bits):
            _no_memory()
        cdef Slot* slots = <Slot*>memset(index.data, 0, sizeof(Slot) << bits)
        self.slots = slots
        self.bits = bits
        for i in range(before):
            if old[i].entry:
                at = self.home(old[i])
                while slots[at].entry:
                    at = (at + 1) & ((<size_t>1 << bits) - 1)
                slots[at] = old[i]
        release(&self.index)
        self.index = index
        return 0

    cdef inline Slot* probe(self, Slot key, const uint8_t* token, size_t size) noexcept nogil:
        """Find the token's slot, or the free one where it belongs."""
        cdef size_t at = self.home(key)
        cdef const int64_t* span
        cdef Slot* slot
        while True:
            slot = self.slots + at
            if slot.head == key.head and slot.tail == key.tail:
                if size <= SHORT:
                    return slot
                span = <const int64_t*>self.offsets.memory.data + slot.entry - 1
                if (<size_t>(span[1] - span[0]) == size
                        and memcmp(self.text.memory.data + span[0], token, size) == 0):
                    return slot
            elif slot.entry == 0:
                return slot
            at = (at + 1) & ((<size_t>1 << self.bits) - 1)

    cdef inline int64_t add(self, const uint8_t* token, size_t size) except -1 nogil:
        """Return the position of a token, and append it if it is new."""
        cdef Slot key = _key(token, size)
        cdef Slot* slot = self.probe(key, token, size)
        cdef int64_t end
        if slot.entry:
            return slot.entry - 1
        if self.count == UINT32_MAX:
            _no_memory()
        self.text.append(token, size)
        end = self.text.memory.size
        self.offsets.append(&end, 8)
        self.count += 1
        slot[0] = Slot(key.head, key.tail, <uint32_t>self.count)
        if self.count > <size_t>1 << (self.bits - 1):
            self.resize(self.bits + 1)
        return self.count - 1


@cython.final
cdef class Vocabulary:
    """Ids as Keras lays them out: the mask, the buckets for unknown tokens, then the words.

    The tokens are distinct; with `masked` the first is the mask. Integers are tokens of 8 bytes
    in the machine's order. With no buckets an unknown token gives -1.
    """

    cdef Table table
    cdef int64_t masked, buckets
    cdef bint salted
    cdef uint64_t k0, k1
    cdef readonly size_t nbytes

    def __cinit__(self, spans, bint masked, uint32_t buckets, salt=None):
        cdef Rows rows = Rows(spans, None)
        cdef Buffer padded = Buffer()
        cdef const uint8_t* token = NULL
        cdef Py_ssize_t row, size
        self.table = Table()
        self.masked = masked
        self.buckets = buckets
        self.salted = salt is not None
        if self.salted:
            self.k0, self.k1 = salt
        with nogil:
            for row in range(rows.count):
                size = rows.get(row, &token)
                padded.memory.size = 0
                padded.append(token, size)
                if self.table.add(padded.memory.data, size) != row:
                    with gil:
                        raise ValueError(f"token {row} repeats an earlier one")
        self.nbytes = sizeof(Slot) << self.table.bits
        self.nbytes += self.table.text.memory.size + self.table.offsets.memory.size

    cdef inline int64_t known(self, Slot key, const uint8_t* token, size_t size) noexcept nogil:
        """Return the id of a token, or -1."""
        cdef int64_t entry = self.table.probe(key, token, size).entry
        return entry - 1 + (self.buckets if entry > self.masked else 0)

    cdef inline int64_t bucket(self, const uint8_t* token, size_t size) noexcept nogil:
        cdef uint64_t hashed
        if self.buckets < 2:
            return self.masked if self.buckets else -1
        if self.salted:
            hashed = siphash(token, size, self.k0, self.k1)
        else:
            hashed = fingerprint64(token, size)
        return self.masked + <int64_t>(hashed % <uint64_t>self.buckets)

    cdef int64_t decimal_bucket(self, int64_t value) noexcept nogil:
        cdef uint8_t digits[20]
        cdef size_t at = decimal_text(value, digits)
        return self.bucket(&digits[at], 20 - at)

    def integers(self, const int64_t[::1] values not None, int64_t[::1] out not None, bint hashed):
        """Fill `out` with ids. A bucket is the value's remainder, or the hash of its digits."""
        cdef Py_ssize_t i
        cdef int64_t value, found
        cdef uint8_t token[SLACK]
        memset(token, 0, SLACK)
        if out.shape[0] != values.shape[0]:
            raise ValueError(f"room for {out.shape[0]} ids, but {values.shape[0]} values")
        with nogil:
            for i in range(values.shape[0]):
                value = values[i]
                memcpy(token, &value, 8)
                found = self.known(_key(token, 8), token, 8)
                if found < 0 and self.buckets:
                    if self.buckets == 1:
                        found = self.masked
                    elif hashed:
                        found = self.decimal_bucket(value)
                    else:
                        found = value % self.buckets
                        found += self.masked + (self.buckets if found < 0 else 0)
                out[i] = found


@cython.final
cdef class Tokens:
    """One row's tokens, each followed by a space, so that every n-gram is a slice:

        text    t h e _ o l d _ c a t _
        starts  0       4       8       12
    """

    cdef Buffer text, starts, standardized
    cdef int64_t count

    def __cinit__(self):
        self.text = Buffer()
        self.starts = Buffer()
        self.standardized = Buffer()


cdef inline size_t _character(const uint8_t* s, size_t size, bint* valid) noexcept nogil:
    """Measure the UTF-8 character at `s`, or the longest start of one that is there."""
    cdef uint8_t lead = s[0], low = 0x80, high = 0xbf
    cdef size_t at = 1, length = 2 if lead < 0xe0 else 3 if lead < 0xf0 else 4
    if not 0xc2 <= lead <= 0xf4:
        valid[0] = lead < 0x80
        return 1
    # These limits rule out overlong forms, surrogates and anything above U+10FFFF.
    if lead == 0xe0:
        low = 0xa0
    elif lead == 0xf0:
        low = 0x90
    elif lead == 0xed:
        high = 0x9f
    elif lead == 0xf4:
        high = 0x8f
    while at < length and at < size and low <= s[at] <= high:
        low, high = 0x80, 0xbf
        at += 1
    valid[0] = at == length
    return at


@cython.final
cdef class Tokenizer:
    """The steps from a row to its n-grams. By default a row is one token, as it stands."""

    # For each byte: what it becomes, whether it is part of a token, whether it ends one.
    cdef uint8_t spelling[256]
    cdef uint8_t kept[256]
    cdef uint8_t space[256]
    cdef Split split
    cdef bint verbatim
    cdef const int64_t[::1] widths

    def __cinit__(self, bint lower=False, bint strip=False, split=None, widths=(1,)):
        cdef int byte
        self.split = {None: WHOLE, "whitespace": WHITESPACE, "character": CHARACTER}[split]
        self.verbatim = not (lower or strip)
        if not 1 <= min(widths) <= max(widths) <= UINT32_MAX:
            raise ValueError(f"n-gram widths must be from 1 to {UINT32_MAX}, not {widths}")
        self.widths = np.array(widths, np.int64)
        for byte in range(256):
            self.spelling[byte] = byte + 32 if lower and 65 <= byte <= 90 else byte
            self.kept[byte] = 1
        if strip:
            for byte in string.punctuation.encode():
                self.kept[byte] = 0
        if self.split == WHITESPACE:
            for byte in b" \t\n\v\f\r":
                self.spelling[byte] = 32
                self.kept[byte] = 0
                self.space[byte] = 1

    cdef size_t standardize(self, const uint8_t* s, size_t size, uint8_t* out) noexcept nogil:
        cdef size_t i, end = 0
        cdef uint8_t byte
        if self.verbatim:
            memcpy(out, s, size)
            return size
        for i in range(size):
            byte = s[i]
            out[end] = self.spelling[byte]
            end += self.kept[byte]
        return end

    cdef int words(self, const uint8_t* s, size_t size, size_t most, Tokens tokens) except -1 nogil:
        tokens.text.reserve(size + 1, 1)
        tokens.starts.reserve(min(size // 2, most + STRIDE) + 2, sizeof(size_t))
        cdef uint8_t* text = tokens.text.memory.data
        cdef uint8_t* end = text
        cdef size_t* starts = <size_t*>tokens.starts.memory.data
        cdef size_t i, keep, closes, done = 0, inside = 0, count = 0
        cdef uint8_t byte
        starts[0] = 0
        while done < size and count < most:
            # Word ends cannot be predicted, so every byte stores and only the cursors react.
            for i in range(done, min(done + STRIDE, size)):
                byte = s[i]
                keep = self.kept[byte]
                closes = self.space[byte] & inside
                inside = (inside ^ closes) | keep
                end[0] = self.spelling[byte]
                end += keep | closes
                starts[count + 1] = end - text
                count += closes
            done += STRIDE
        if inside:
            count += 1
            starts[count] = end - text + 1
        tokens.count = count
        return 0

    cdef int characters(self, const uint8_t* s, size_t size, size_t most,
                        Tokens tokens) except -1 nogil:
        # Stripping comes first: it can bring the bytes of a character together.
        tokens.standardized.reserve(size, 1)
        size = self.standardize(s, size, tokens.standardized.memory.data)
        s = tokens.standardized.memory.data
        most = min(size, most)
        tokens.text.reserve(most, 5)
        tokens.starts.reserve(most + 1, sizeof(size_t))
        cdef uint8_t* text = tokens.text.memory.data
        cdef size_t* starts = <size_t*>tokens.starts.memory.data
        cdef size_t length, at = 0, end = 0, count = 0
        cdef bint valid = False
        starts[0] = 0
        while at < size and count < most:
            length = _character(s + at, size - at, &valid)
            if valid:
                memcpy(text + end, s + at, 4)
                end += length
            else:
                memcpy(text + end, b"\xef\xbf\xbd", 3)
                end += 3
            text[end] = 32
            at += length
            end += 1
            count += 1
            starts[count] = end
        tokens.count = count
        return 0

    cdef int read(self, Rows rows, Py_ssize_t row, int64_t limit, Tokens tokens) except -1 nogil:
        """Split a row, stopping once its first `limit` n-grams are settled."""
        cdef const uint8_t* s = NULL
        cdef size_t* starts
        cdef size_t size, most
        tokens.count = 0
        if rows.is_null(row):
            return 0
        size = rows.get(row, &s)
        most = <size_t>min(<uint64_t>limit + <uint64_t>self.widths[0], <uint64_t>size + 1)
        if self.split == WHITESPACE:
            return self.words(s, size, most, tokens)
        if self.split == CHARACTER:
            return self.characters(s, size, most, tokens)
        tokens.text.reserve(size, 1)
        tokens.starts.reserve(2, sizeof(size_t))
        starts = <size_t*>tokens.starts.memory.data
        starts[0] = 0
        starts[1] = self.standardize(s, size, tokens.text.memory.data) + 1
        tokens.count = 1
        return 0

    cdef int64_t emit(self, Tokens tokens, Vocabulary vocabulary, int64_t* out,
                      int64_t limit) noexcept nogil:
        """Write the ids of a row's first `limit` n-grams, and return how many there were."""
        cdef const size_t* starts = <const size_t*>tokens.starts.memory.data
        cdef const uint8_t* text = tokens.text.memory.data
        cdef const size_t* at
        cdef Slot keys[AHEAD]
        cdef int64_t i, width, left, batch, found, done = 0
        cdef Py_ssize_t which
        cdef size_t size
        for which in range(self.widths.shape[0]):
            width = self.widths[which]
            left = min(tokens.count - width + 1, limit - done)
            at = starts
            while left > 0:
                batch = min(left, <int64_t>AHEAD)
                for i in range(batch):
                    keys[i] = _key(text + at[i], at[i + width] - at[i] - 1)
                    prefetch(vocabulary.table.slots + vocabulary.table.home(keys[i]))
                for i in range(batch):
                    size = at[i + width] - at[i] - 1
                    found = vocabulary.known(keys[i], text + at[i], size)
                    out[done + i] = found if found >= 0 else vocabulary.bucket(text + at[i], size)
                at += batch
                done += batch
                left -= batch
        return done

    def padded(self, Vocabulary vocabulary not None, spans, nulls,
               int64_t[:, ::1] out not None):
        """Fill each row of `out` with a row's ids, cut or padded with 0. A null row is all 0."""
        cdef Rows rows = Rows(spans, nulls)
        cdef Tokens tokens = Tokens()
        cdef int64_t done, length = out.shape[1]
        cdef Py_ssize_t row
        if out.shape[0] != rows.count:
            raise ValueError(f"room for {out.shape[0]} rows, but {rows.count} strings")
        if length == 0:
            return
        with nogil:
            for row in range(rows.count):
                self.read(rows, row, length, tokens)
                done = self.emit(tokens, vocabulary, &out[row, 0], length)
                if done < length:
                    memset(&out[row, done], 0, 8 * (length - done))

    def ragged(self, Vocabulary vocabulary not None, spans, nulls, limit=None):
        """Return all rows' ids end to end, at most `limit` of each, and each row's count."""
        cdef Rows rows = Rows(spans, nulls)
        cdef Tokens tokens = Tokens()
        cdef Buffer ids = Buffer()
        cdef int64_t room, most = INT64_MAX if limit is None else limit
        cdef Py_ssize_t row, which
        if most < 0:
            raise ValueError(f"limit must not be negative, but is {limit}")
        result = np.empty(rows.count, np.int64)
        cdef int64_t[::1] lengths = result
        with nogil:
            for row in range(rows.count):
                self.read(rows, row, most, tokens)
                room = 0
                for which in range(self.widths.shape[0]):
                    room += min(max(tokens.count - self.widths[which] + 1, 0), most - room)
                lengths[row] = self.emit(tokens, vocabulary, <int64_t*>ids.reserve(room, 8), room)
                ids.memory.size += 8 * room
        return ids.take(np.int64), result

    def count(self, spans, nulls, const int64_t[::1] weights=None):
        """Return the distinct n-grams, as data and offsets, and how often each occurs.

        A row counts `weights[row]` times, which is how earlier counts are merged.
        """
        cdef Rows rows = Rows(spans, nulls)
        cdef Tokens tokens = Tokens()
        cdef Table table = Table()
        cdef Buffer counts = Buffer()
        cdef bint weighted = weights is not None
        cdef const size_t* starts
        cdef Py_ssize_t row, which
        cdef int64_t i, width, entry
        cdef uint64_t weight
        if weighted and weights.shape[0] != rows.count:
            raise ValueError(f"{weights.shape[0]} weights for {rows.count} rows")
        with nogil:
            for row in range(rows.count):
                self.read(rows, row, INT64_MAX, tokens)
                starts = <const size_t*>tokens.starts.memory.data
                weight = weights[row] if weighted else 1
                for which in range(self.widths.shape[0]):
                    width = self.widths[which]
                    for i in range(tokens.count - width + 1):
                        entry = table.add(
                            tokens.text.memory.data + starts[i], starts[i + width] - starts[i] - 1
                        )
                        if entry == counts.memory.size // 8:
                            counts.append(&weight, 8)
                        else:
                            (<uint64_t*>counts.memory.data)[entry] += weight
        return table.text.take(np.uint8), table.offsets.take(np.int64), counts.take(np.int64)
