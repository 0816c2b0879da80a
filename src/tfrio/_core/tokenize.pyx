"""Text to vocabulary ids: standardize, split, n-grams, lookup and padding in one pass.

This is not Python because it works on every byte and every token. Array kernels would build a
whole intermediate column for each step; here a row stays in the cache from its text to its ids,
and the GIL is free meanwhile.

Strings come as in Arrow: row i is data[offsets[i]:offsets[i + 1]]. The bytes may be anything,
and each offset is checked where it is used. `Tokenizer` and `Vocabulary` never change once
built, so threads can share them.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.unicode cimport PyUnicode_AsUTF8String, PyUnicode_DATA, PyUnicode_GET_LENGTH
from libc.math cimport isnan
from libc.stdint cimport INT64_MAX, UINT32_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcmp, memcpy, memset

from tfrio._core.fingerprint cimport fingerprint64, load32, load64, siphash

import string

import numpy as np


cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)
    const Py_ssize_t PY_SSIZE_T_MAX

cdef extern from *:
    """
    #if defined(__GNUC__)
    #define tfrio_prefetch(address) __builtin_prefetch(address)
    #else
    #define tfrio_prefetch(address) ((void)0)
    #endif
    """
    void prefetch "tfrio_prefetch"(const void* address) noexcept nogil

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


cdef int _bad_offsets(Py_ssize_t row, int64_t start, int64_t end, int64_t size) except -1 with gil:
    raise ValueError(f"row {row} has offsets {start} to {end}, in a buffer of {size} bytes")


@cython.final
cdef class Buffer:
    """Memory that grows, and is freed with its owner."""

    cdef uint8_t* data
    cdef size_t size, capacity

    def __dealloc__(self):
        free(self.data)

    cdef inline int reserve(self, size_t count, size_t width) except -1 nogil:
        """Make room after `size` for `count` items of `width` bytes."""
        if self.data == NULL or count > (self.capacity - self.size) // width:
            self.grow(count, width)
        return 0

    cdef int grow(self, size_t count, size_t width) except -1 nogil:
        if count > (<size_t>PY_SSIZE_T_MAX // 2 - self.size) // width:
            _no_memory()
        cdef size_t capacity = max(self.size + count * width, 2 * self.capacity)
        cdef void* data = realloc(self.data, capacity + SLACK)
        if data == NULL:
            _no_memory()
        self.data = <uint8_t*>data
        self.capacity = capacity
        return 0

    cdef inline int append(self, const void* source, size_t size) except -1 nogil:
        self.reserve(size, 1)
        if size:
            memcpy(self.data + self.size, source, size)
        self.size += size
        return 0

    cdef object release(self, dtype):
        """The contents as an array that keeps this buffer alive. It must not grow afterwards."""
        self.reserve(0, 1)
        return np.frombuffer(self, dtype)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, 0, flags)


@cython.final
cdef class Rows:
    """The caller's strings, behind the one place where their offsets are checked."""

    cdef const uint8_t[::1] data
    cdef const int64_t[::1] offsets
    cdef const uint8_t[::1] nulls
    cdef Py_ssize_t count
    cdef bint nullable

    def __cinit__(self, const uint8_t[::1] data not None, const int64_t[::1] offsets not None,
                  const uint8_t[::1] nulls):
        self.data = data
        self.offsets = offsets
        self.count = offsets.shape[0] - 1
        self.nullable = nulls is not None
        if self.count < 0:
            raise ValueError("offsets must have one entry more than there are rows, not none")
        if self.nullable:
            if nulls.shape[0] != self.count:
                raise ValueError(f"{nulls.shape[0]} null flags for {self.count} rows")
            self.nulls = nulls

    cdef inline bint is_null(self, Py_ssize_t row) noexcept nogil:
        return self.nullable and self.nulls[row]

    cdef inline Py_ssize_t get(self, Py_ssize_t row, const uint8_t** text) except -1 nogil:
        """Point `text` at a row and return its size."""
        cdef int64_t start = self.offsets[row], end = self.offsets[row + 1]
        if not 0 <= start <= end <= self.data.shape[0]:
            _bad_offsets(row, start, end, self.data.shape[0])
        text[0] = &self.data[start] if start < end else <const uint8_t*>b""
        return end - start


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
        free(self.slots)

    cdef inline size_t home(self, Slot key) noexcept nogil:
        cdef uint64_t mixed = key.head * 0x9e3779b97f4a7c15ULL
        return ((mixed ^ mixed >> 32 ^ key.tail) * 0x9e3779b97f4a7c15ULL) >> (64 - self.bits)

    cdef int resize(self, int bits) except -1 nogil:
        cdef Slot* old = self.slots
        cdef size_t i, at, before = 0 if old == NULL else <size_t>1 << self.bits
        cdef Slot* slots = <Slot*>calloc(<size_t>1 << bits, sizeof(Slot))
        if slots == NULL:
            _no_memory()
        self.slots = slots
        self.bits = bits
        for i in range(before):
            if old[i].entry:
                at = self.home(old[i])
                while slots[at].entry:
                    at = (at + 1) & ((<size_t>1 << bits) - 1)
                slots[at] = old[i]
        free(old)
        return 0

    cdef inline Slot* probe(self, Slot key, const uint8_t* token, size_t size) noexcept nogil:
        """The token's slot, or the free one where it belongs."""
        cdef size_t at = self.home(key)
        cdef const int64_t* span
        cdef Slot* slot
        while True:
            slot = self.slots + at
            if slot.head == key.head and slot.tail == key.tail:
                if size <= SHORT:
                    return slot
                span = <const int64_t*>self.offsets.data + slot.entry - 1
                if (<size_t>(span[1] - span[0]) == size
                        and memcmp(self.text.data + span[0], token, size) == 0):
                    return slot
            elif slot.entry == 0:
                return slot
            at = (at + 1) & ((<size_t>1 << self.bits) - 1)

    cdef inline int64_t add(self, const uint8_t* token, size_t size) except -1 nogil:
        """The position of a token, which is appended if it is new."""
        cdef Slot key = _key(token, size)
        cdef Slot* slot = self.probe(key, token, size)
        cdef int64_t end
        if slot.entry:
            return slot.entry - 1
        if self.count == UINT32_MAX:
            _no_memory()
        self.text.append(token, size)
        end = self.text.size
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

    def __cinit__(self, data, offsets, bint masked, uint32_t buckets, salt=None):
        cdef Rows rows = Rows(data, offsets, None)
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
                padded.size = 0
                padded.append(token, size)
                if self.table.add(padded.data, size) != row:
                    with gil:
                        raise ValueError(f"token {row} repeats an earlier one")
        self.nbytes = (
            (sizeof(Slot) << self.table.bits) + self.table.text.size + self.table.offsets.size
        )

    cdef inline int64_t known(self, Slot key, const uint8_t* token, size_t size) noexcept nogil:
        """The id of a token, or -1."""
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
        cdef uint64_t rest = 0 - <uint64_t>value if value < 0 else <uint64_t>value
        cdef size_t at = 20
        while rest or at == 20:
            at -= 1
            digits[at] = 48 + rest % 10
            rest //= 10
        if value < 0:
            at -= 1
            digits[at] = 45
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
    """The length of the UTF-8 character at `s`, or of the longest start of one that is there."""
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
        cdef uint8_t* text = tokens.text.data
        cdef uint8_t* end = text
        cdef size_t* starts = <size_t*>tokens.starts.data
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
        size = self.standardize(s, size, tokens.standardized.data)
        s = tokens.standardized.data
        most = min(size, most)
        tokens.text.reserve(most, 5)
        tokens.starts.reserve(most + 1, sizeof(size_t))
        cdef uint8_t* text = tokens.text.data
        cdef size_t* starts = <size_t*>tokens.starts.data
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
        starts = <size_t*>tokens.starts.data
        starts[0] = 0
        starts[1] = self.standardize(s, size, tokens.text.data) + 1
        tokens.count = 1
        return 0

    cdef int64_t emit(self, Tokens tokens, Vocabulary vocabulary, int64_t* out,
                      int64_t limit) noexcept nogil:
        """Write the ids of a row's first `limit` n-grams, and return how many there were."""
        cdef const size_t* starts = <const size_t*>tokens.starts.data
        cdef const uint8_t* text = tokens.text.data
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

    def padded(self, Vocabulary vocabulary not None, data, offsets, nulls,
               int64_t[:, ::1] out not None):
        """Fill each row of `out` with a row's ids, cut or padded with 0. A null row is all 0."""
        cdef Rows rows = Rows(data, offsets, nulls)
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

    def ragged(self, Vocabulary vocabulary not None, data, offsets, nulls, limit=None):
        """All rows' ids end to end, at most `limit` of each, and each row's number of them."""
        cdef Rows rows = Rows(data, offsets, nulls)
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
                ids.reserve(room, 8)
                lengths[row] = self.emit(tokens, vocabulary, <int64_t*>(ids.data + ids.size), room)
                ids.size += 8 * room
        return ids.release(np.int64), result

    def count(self, data, offsets, nulls, const int64_t[::1] weights=None):
        """The distinct n-grams, as data and offsets, and how often each occurs.

        A row counts `weights[row]` times, which is how earlier counts are merged.
        """
        cdef Rows rows = Rows(data, offsets, nulls)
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
                starts = <const size_t*>tokens.starts.data
                weight = weights[row] if weighted else 1
                for which in range(self.widths.shape[0]):
                    width = self.widths[which]
                    for i in range(tokens.count - width + 1):
                        entry = table.add(
                            tokens.text.data + starts[i], starts[i + width] - starts[i] - 1
                        )
                        if <size_t>entry == counts.size // 8:
                            counts.append(&weight, 8)
                        else:
                            (<uint64_t*>counts.data)[entry] += weight
        return (
            table.text.release(np.uint8), table.offsets.release(np.int64), counts.release(np.int64)
        )


def pack(list items not None):
    """Python strings as (data, offsets, flags).

    A flag is 0 for str or bytes, 1 for None or NaN, and 2 for anything else, including a str
    that has no UTF-8 form. Flagged rows are empty.
    """
    cdef Py_ssize_t row, count = len(items)
    cdef Buffer data = Buffer()
    offsets_array = np.zeros(count + 1, np.int64)
    flags_array = np.zeros(count, np.uint8)
    cdef int64_t[::1] offsets = offsets_array
    cdef uint8_t[::1] flags = flags_array
    for row in range(count):
        with cython.boundscheck(True):
            item = items[row]
        if isinstance(item, str):
            if PyUnicode_IS_COMPACT_ASCII(item):
                data.append(PyUnicode_DATA(item), PyUnicode_GET_LENGTH(item))
            else:
                # Borrowing the UTF-8 instead would leave a copy attached to the caller's str.
                try:
                    item = PyUnicode_AsUTF8String(item)
                except UnicodeEncodeError:
                    flags[row] = 2
                else:
                    data.append(PyBytes_AS_STRING(item), PyBytes_GET_SIZE(item))
        elif isinstance(item, bytes):
            data.append(PyBytes_AS_STRING(item), PyBytes_GET_SIZE(item))
        elif item is None or (isinstance(item, float) and isnan(PyFloat_AS_DOUBLE(item))):
            flags[row] = 1
        else:
            flags[row] = 2
        offsets[row + 1] = data.size
    return data.release(np.uint8), offsets_array, flags_array
