"""Text to vocabulary ids: standardize, split, n-grams, lookup and padding in one pass.

This is not Python because it works on every byte and every token. Array kernels would build a
whole intermediate column for each step; here a row stays in the cache from its text to its ids,
and the GIL is free meanwhile.

Strings come as spans, so they are read where they lie, and their bytes may be anything.
`Tokenizer` and `Vocabulary` never change once built, so threads can share them.
"""

cimport cython
from libc.stdint cimport INT64_MAX, UINT32_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from . cimport token_table
from .fingerprint cimport decimal_text, fingerprint64, siphash
from .memory cimport BYTE, INT64, Buffer, Growable, data_of, push, release, room, to_array
from .token_table cimport SLACK, Slot, Table
from .wire cimport Span, prefetch

import string

import numpy as np


cdef enum:
    AHEAD = 32    # tokens whose slots are on the way from memory at once
    STRIDE = 256  # bytes that are split between checks for having enough words

cdef enum Split:
    WHOLE
    WHITESPACE
    CHARACTER


cdef inline uint8_t* room_for(Growable* buffer, size_t count, size_t width) except NULL nogil:
    """Make room for `count` items, and for loading whole words at the last of them."""
    return room(buffer, INT64_MAX if count >> 48 else <int64_t>(count * width + SLACK))


@cython.final
cdef class Rows:
    """The caller's strings, and the tokens of the row that was split last.

    Each token is followed by a space, so that every n-gram is a slice:

        text    t h e _ o l d _ c a t _
        starts  0       4       8       12
    """

    cdef const Span* spans
    cdef const uint8_t* nulls
    cdef int64_t count, tokens
    cdef Growable text, starts, standardized

    def __cinit__(self, spans, nulls):
        self.count = len(spans)
        self.spans = <const Span*>data_of(spans, sizeof(Span), self.count)
        if nulls is not None:
            if len(nulls) != self.count:
                raise ValueError(f"{len(nulls)} null flags for {self.count} rows")
            self.nulls = <const uint8_t*>data_of(nulls, 1, self.count)

    def __dealloc__(self):
        release(&self.text)
        release(&self.starts)
        release(&self.standardized)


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

    def __cinit__(self, spans, bint masked, uint32_t buckets, salt=None):
        cdef Rows rows = Rows(spans, None)
        cdef int64_t row
        self.masked, self.buckets, self.salted = masked, buckets, salt is not None
        if self.salted:
            self.k0, self.k1 = salt
        with nogil:
            token_table.open_table(&self.table)
            for row in range(rows.count):
                rows.text.size = 0
                room_for(&rows.text, rows.spans[row].size, 1)
                push(&rows.text, rows.spans[row].start, rows.spans[row].size)
                if token_table.add_token(&self.table, rows.text.data, rows.text.size) != row:
                    with gil:
                        raise ValueError(f"token {row} repeats an earlier one")

    def __dealloc__(self):
        token_table.release_table(&self.table)

    cdef inline int64_t known(self, Slot key, const uint8_t* token, size_t size) noexcept nogil:
        """Return the id of a token, or -1."""
        cdef int64_t entry = token_table.probe(&self.table, key, token, size).entry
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
                found = self.known(token_table.key_of(token, 8), token, 8)
                if found < 0 and self.buckets:
                    if self.buckets == 1:
                        found = self.masked
                    elif hashed:
                        found = self.decimal_bucket(value)
                    else:
                        found = value % self.buckets
                        found += self.masked + (self.buckets if found < 0 else 0)
                out[i] = found


cdef inline size_t character_size(const uint8_t* s, size_t size, bint* valid) noexcept nogil:
    """Measure the UTF-8 character at `s`, or the longest start of one that is there."""
    cdef uint8_t lead = s[0]
    cdef size_t at = 1, length = 2 if lead < 0xe0 else 3 if lead < 0xf0 else 4
    if not 0xc2 <= lead <= 0xf4:
        valid[0] = lead < 0x80
        return 1
    # These limits rule out overlong forms, surrogates and anything above U+10FFFF.
    cdef uint8_t low = 0xa0 if lead == 0xe0 else 0x90 if lead == 0xf0 else 0x80
    cdef uint8_t high = 0x9f if lead == 0xed else 0x8f if lead == 0xf4 else 0xbf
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

    cdef int64_t words(self, const uint8_t* s, size_t size, size_t most, Rows rows) except -1 nogil:
        cdef uint8_t* text = room_for(&rows.text, size + 1, 1)
        cdef uint8_t* end = text
        cdef size_t* starts = <size_t*>room_for(&rows.starts, min(size // 2, most + STRIDE) + 2, 8)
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
        return count

    cdef int64_t characters(self, const uint8_t* s, size_t size, size_t most,
                            Rows rows) except -1 nogil:
        # Stripping comes first: it can bring the bytes of a character together.
        size = self.standardize(s, size, room_for(&rows.standardized, size, 1))
        s, most = rows.standardized.data, min(size, most)
        cdef uint8_t* text = room_for(&rows.text, most, 5)
        cdef size_t* starts = <size_t*>room_for(&rows.starts, most + 1, 8)
        cdef size_t length, at = 0, end = 0, count = 0
        cdef bint valid = False
        starts[0] = 0
        while at < size and count < most:
            length = character_size(s + at, size - at, &valid)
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
        return count

    cdef int read(self, Rows rows, Py_ssize_t row, int64_t limit) except -1 nogil:
        """Split a row, stopping once its first `limit` n-grams are settled."""
        cdef size_t size = rows.spans[row].size
        cdef const uint8_t* s = rows.spans[row].start if size else <const uint8_t*>b""
        cdef size_t most = min(<size_t>limit + <size_t>self.widths[0], size + 1)
        cdef size_t* starts
        if rows.nulls != NULL and rows.nulls[row]:
            rows.tokens = 0
        elif self.split == WHITESPACE:
            rows.tokens = self.words(s, size, most, rows)
        elif self.split == CHARACTER:
            rows.tokens = self.characters(s, size, most, rows)
        else:
            starts = <size_t*>room_for(&rows.starts, 2, 8)
            starts[0], starts[1] = 0, self.standardize(s, size, room_for(&rows.text, size, 1)) + 1
            rows.tokens = 1

    cdef int64_t emit(self, Rows rows, Vocabulary vocabulary, int64_t* out,
                      int64_t limit) noexcept nogil:
        """Write the ids of a row's first `limit` n-grams, and return how many there were."""
        cdef const uint8_t* text = rows.text.data
        cdef const size_t* at
        cdef const Table* table = &vocabulary.table
        cdef Slot keys[AHEAD]
        cdef int64_t i, width, left, batch, found, done = 0
        cdef Py_ssize_t which
        cdef size_t size
        for which in range(self.widths.shape[0]):
            width = self.widths[which]
            left = min(rows.tokens - width + 1, limit - done)
            at = <const size_t*>rows.starts.data
            while left > 0:
                batch = min(left, <int64_t>AHEAD)
                for i in range(batch):
                    keys[i] = token_table.key_of(text + at[i], at[i + width] - at[i] - 1)
                    prefetch(<Slot*>table.slots.data + token_table.home(table, keys[i]))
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
        cdef int64_t done, length = out.shape[1]
        cdef Py_ssize_t row
        if out.shape[0] != rows.count:
            raise ValueError(f"room for {out.shape[0]} rows, but {rows.count} strings")
        if length == 0:
            return
        with nogil:
            for row in range(rows.count):
                self.read(rows, row, length)
                done = self.emit(rows, vocabulary, &out[row, 0], length)
                if done < length:
                    memset(&out[row, done], 0, 8 * (length - done))

    def ragged(self, Vocabulary vocabulary not None, spans, nulls, limit=None):
        """Return all rows' ids end to end, at most `limit` of each, and each row's count."""
        cdef Rows rows = Rows(spans, nulls)
        cdef Buffer ids = Buffer()
        cdef int64_t grams, most = INT64_MAX if limit is None else limit
        cdef int64_t* out
        cdef Py_ssize_t row, which
        if most < 0:
            raise ValueError(f"limit must not be negative, but is {limit}")
        result = np.empty(rows.count, np.int64)
        cdef int64_t[::1] lengths = result
        with nogil:
            for row in range(rows.count):
                self.read(rows, row, most)
                grams = 0
                for which in range(self.widths.shape[0]):
                    grams += min(max(rows.tokens - self.widths[which] + 1, 0), most - grams)
                out = <int64_t*>room_for(&ids.memory, grams, 8)
                lengths[row] = self.emit(rows, vocabulary, out, grams)
                ids.memory.size += 8 * grams
        return to_array(&ids.memory, INT64), result

    def count(self, spans, nulls, const int64_t[::1] weights=None):
        """Return the distinct n-grams, as data and offsets, and how often each occurs.

        A row counts `weights[row]` times, which is how earlier counts are merged.
        """
        cdef Rows rows = Rows(spans, nulls)
        cdef Vocabulary seen = Vocabulary(spans[:0], False, 0)
        cdef Table* table = &seen.table
        cdef Buffer counts = Buffer()
        cdef bint weighted = weights is not None
        cdef const size_t* starts
        cdef const uint8_t* text
        cdef Py_ssize_t row, which
        cdef int64_t i, width, size, entry
        cdef uint64_t weight
        if weighted and weights.shape[0] != rows.count:
            raise ValueError(f"{weights.shape[0]} weights for {rows.count} rows")
        with nogil:
            for row in range(rows.count):
                self.read(rows, row, INT64_MAX)
                text, starts = rows.text.data, <const size_t*>rows.starts.data
                weight = weights[row] if weighted else 1
                for which in range(self.widths.shape[0]):
                    width = self.widths[which]
                    for i in range(rows.tokens - width + 1):
                        size = starts[i + width] - starts[i] - 1
                        entry = token_table.add_token(table, text + starts[i], size)
                        if entry == counts.memory.size // 8:
                            push(&counts.memory, &weight, 8)
                        else:
                            (<uint64_t*>counts.memory.data)[entry] += weight
        data, offsets = to_array(&table.text, BYTE), to_array(&table.offsets, INT64)
        return data, offsets, to_array(&counts.memory, INT64)
