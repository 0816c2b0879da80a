"""Decode any records to flat values by key. Compiled because it visits every value.

It needs no schema: it reports what each record holds under each key, and Python decides what that
means. It follows the protobuf runtime: repeated messages merge, the last of a repeated key or kind
wins, and unknown fields are skipped. `encode.pyx` draws the layout.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memset

from .memory cimport Growable, append, data_of, release, reserve, to_array
from .vectors cimport VECTOR_SLACK, decode_varints, is_utf8_text, vectors_prepare
from .wire cimport (
    ABSENT,
    BYTES_LIST,
    FLOAT_LIST,
    INT64_LIST,
    MAX_RECORD,
    NO_KIND,
    Cursor,
    Span,
    prefetch,
    read_field,
)

import os

import numpy as np

vectors_prepare()

cdef tuple DTYPES = (None, np.dtype("V16"), np.dtype(np.float32), np.dtype(np.int64))
cdef object UINT8 = np.dtype(np.uint8)
cdef object INT32 = np.dtype(np.int32)
# A file cannot be made to collide in a table whose hash it does not know.
cdef uint64_t HASH_SEED = int.from_bytes(os.urandom(8), "little")

cdef enum:
    FEATURE_LIMIT = 100_000
    FREE_CELLS = 1 << 25  # rows times features that a call may hold beyond its bytes
    CACHED_TRACKS = 256
    TRACKS_AHEAD = 8

MAX_FEATURES = FEATURE_LIMIT

cpdef enum Status:
    OK
    MALFORMED
    TOO_MANY_FEATURES
    TOO_SPARSE
    NO_MEMORY

# Everything seen under one key. A cell is one Feature: a row's, or one step's.
cdef struct Track:
    Span key
    bint is_list
    bint wanted
    int32_t successor   # the track that came next last time
    Growable kinds      # uint8 per cell
    Growable counts     # int32 per cell
    Growable steps      # int32 per row for a feature list, -1 where it is absent
    Growable values[4]  # by kind


cdef inline int64_t width_of(int kind) noexcept nogil:
    return 16 if kind == BYTES_LIST else 4 if kind == FLOAT_LIST else 8


cdef inline bint has_key(const Track* track, Span key, bint is_list) noexcept nogil:
    cdef int64_t i
    if track.key.size != key.size or track.is_list != is_list:
        return False
    if key.size > 12:
        return memcmp(track.key.start, key.start, key.size) == 0
    for i in range(key.size):
        if track.key.start[i] != key.start[i]:
            return False
    return True


cdef inline uint64_t hash_of(Span key) noexcept nogil:
    cdef uint64_t state = HASH_SEED
    cdef int64_t i
    for i in range(key.size):
        state = (state ^ key.start[i]) * 0x9e3779b97f4a7c15ULL
        state ^= state >> 32
    return state


cdef inline bint filled(Growable* buffer, int64_t size, int byte) noexcept nogil:
    if not reserve(buffer, size + 1):
        return False
    memset(buffer.data, byte, size)
    buffer.size = size
    return True


cdef inline bint all_equal(const uint8_t* items, int64_t count, int width) noexcept nogil:
    """Tell whether there are items, and each is like the next."""
    return count > 0 and memcmp(items, items + width, (count - 1) * width) == 0


cdef inline void set_kind(Track* track, int64_t cell, int kind) noexcept nogil:
    """Start the cell afresh. Its values are the last ones read, so they can be taken back."""
    cdef int32_t* count = <int32_t*>track.counts.data + cell
    cdef int old = track.kinds.data[cell]
    if count[0]:
        track.values[old].size -= count[0] * width_of(old)
        count[0] = 0
    track.kinds.data[cell] = kind


cdef inline Status read_varints(
    const uint8_t* at, const uint8_t* end, Growable* values
) noexcept nogil:
    if at == end:
        return OK
    if not reserve(values, 8 * (end - at) + VECTOR_SLACK):
        return NO_MEMORY
    cdef int64_t count = decode_varints(at, end, values.data + values.size, 8, INT64_MIN, INT64_MAX)
    if count < 0:
        return MALFORMED
    values.size += 8 * count
    return OK


cdef inline Status read_feature(Cursor feature, Track* track, int64_t cell) noexcept nogil:
    cdef uint64_t tag
    cdef Cursor items, body
    cdef Growable* values
    cdef Span span
    cdef int kind
    cdef int64_t before
    cdef Status status
    while feature.at != feature.end:
        if not read_field(&feature, &tag, &items):
            return MALFORMED
        if tag != 0x0a and tag != 0x12 and tag != 0x1a:
            continue
        kind = tag >> 3
        if track.kinds.data[cell] != kind:
            set_kind(track, cell, kind)
        values = &track.values[kind]
        before = values.size
        while items.at != items.end:
            if not read_field(&items, &tag, &body):
                return MALFORMED
            span = Span(body.at, body.end - body.at)
            if kind == INT64_LIST:
                if tag == 0x0a or tag == 0x08:
                    status = read_varints(body.at, body.end, values)
                    if status != OK:
                        return status
            elif kind == FLOAT_LIST:
                if tag == 0x0a or tag == 0x0d:
                    if span.size & 3:
                        return MALFORMED
                    if not append(values, span.start, span.size):
                        return NO_MEMORY
            elif tag == 0x0a and not append(values, &span, sizeof(Span)):
                return NO_MEMORY
        (<int32_t*>track.counts.data)[cell] += (values.size - before) >> (
            4 if kind == BYTES_LIST else kind
        )
    return OK


cdef Status read_steps(Cursor steps, Track* track, int64_t row) noexcept nogil:
    cdef uint64_t tag
    cdef Cursor feature
    cdef uint8_t kind = NO_KIND
    cdef int32_t count = 0
    cdef Status status
    while steps.at != steps.end:
        if not read_field(&steps, &tag, &feature):
            return MALFORMED
        if tag == 0x0a:
            if not (append(&track.counts, &count, 4) and append(&track.kinds, &kind, 1)):
                return NO_MEMORY
            (<int32_t*>track.steps.data)[row] += 1
            status = read_feature(feature, track, track.kinds.size - 1)
            if status != OK:
                return status
    return OK


cdef void forget_steps(Track* track, int64_t row) noexcept nogil:
    cdef int32_t* steps = <int32_t*>track.steps.data + row
    while steps[0] > 0:
        set_kind(track, track.kinds.size - 1, ABSENT)
        track.kinds.size -= 1
        track.counts.size -= 4
        steps[0] -= 1
    steps[0] = 0


@cython.final
cdef class Decoder:
    cdef Growable memory  # of Track
    cdef Growable slots   # an open hash table of int32 track numbers, -1 where free
    cdef int32_t count, previous, first
    cdef int64_t rows, failed_row, spare_cells, strangers
    cdef Status status
    cdef bint keep_new
    cdef bint in_lists    # the part being read is field 2

    def __dealloc__(self):
        cdef int i, kind
        for i in range(self.count):
            release(&self.track(i).kinds)
            release(&self.track(i).counts)
            release(&self.track(i).steps)
            for kind in range(4):
                release(&self.track(i).values[kind])
        release(&self.memory)
        release(&self.slots)

    cdef inline Track* track(self, int32_t number) noexcept nogil:
        return <Track*>self.memory.data + number

    cdef inline int32_t* slot_for(self, Span key, bint is_list) noexcept nogil:
        cdef int32_t* slots = <int32_t*>self.slots.data
        cdef uint64_t mask = self.slots.size // 4 - 1, i = hash_of(key) & mask
        while slots[i] >= 0 and not has_key(self.track(slots[i]), key, is_list):
            i = (i + 1) & mask
        return slots + i

    cdef Status add_track(self, Span key, bint is_list) noexcept nogil:
        cdef Track track
        cdef Track* added
        cdef int32_t i
        memset(&track, 0, sizeof(Track))
        track.key, track.is_list, track.wanted = key, is_list, self.keep_new
        if not append(&self.memory, &track, sizeof(Track)):
            return NO_MEMORY
        self.slot_for(key, is_list)[0] = self.count
        self.count += 1
        if 16 * self.count > self.slots.size:
            i = 4 * self.slots.size
            self.slots.size = 0
            if not filled(&self.slots, i, 255):
                return NO_MEMORY
            for i in range(self.count):
                added = self.track(i)
                self.slot_for(added.key, added.is_list)[0] = i
        return OK

    cdef inline Status find(self, Span key, bint is_list, Track** found) noexcept nogil:
        # Most writers repeat one order of keys, so try the key that came next last time.
        cdef int32_t number = (
            self.first if self.previous < 0 else self.track(self.previous).successor
        )
        if number >= self.count or not has_key(self.track(number), key, is_list):
            return self.look_up(key, is_list, found)
        self.previous = number
        found[0] = self.track(number)
        return OK

    cdef inline void look_ahead(self, int kind, int64_t row) noexcept nogil:
        """Prefetch a track that is about to be needed, since thousands do not fit the cache."""
        cdef const Track* track
        if self.count > CACHED_TRACKS and self.previous + TRACKS_AHEAD < self.count:
            track = self.track(self.previous + TRACKS_AHEAD)
            prefetch(<void*>(<size_t>track + TRACKS_AHEAD * sizeof(Track)))
            prefetch(track.key.start)
            prefetch(<void*>(<size_t>track.kinds.data + row))
            prefetch(<void*>(<size_t>track.counts.data + 4 * row))
            prefetch(<void*>(<size_t>track.values[kind].data + track.values[kind].size))

    cdef Status look_up(self, Span key, bint is_list, Track** found) noexcept nogil:
        cdef int32_t number = self.slot_for(key, is_list)[0]
        cdef Status status
        cdef int is_ascii
        if number < 0:
            if is_list and not is_utf8_text(key.start, key.size, &is_ascii):
                return MALFORMED
            number = self.count
            if number >= FEATURE_LIMIT:
                found[0] = NULL
                return TOO_MANY_FEATURES if self.keep_new else OK
            status = self.add_track(key, is_list)
            if status != OK:
                return status
        if self.previous < 0:
            self.first = number
        else:
            self.track(self.previous).successor = number
        self.previous = number
        found[0] = self.track(number)
        return OK

    cdef Status open_track(self, Track* track) noexcept nogil:
        self.spare_cells -= self.rows
        if self.spare_cells < 0:
            return TOO_SPARSE
        if track.is_list:
            return OK if filled(&track.steps, 4 * self.rows, 255) else NO_MEMORY
        if filled(&track.counts, 4 * self.rows, 0) and filled(&track.kinds, self.rows, ABSENT):
            return OK
        return NO_MEMORY

    cdef inline Status read_entry(self, Cursor entry, bint is_list, int64_t row) noexcept nogil:
        cdef Cursor body, value = Cursor(NULL, NULL), rest = entry
        cdef Span key = Span(entry.at, 0)
        cdef uint64_t tag
        cdef int values = 0
        cdef bint dropped = False
        cdef Track* track
        cdef Status status
        while rest.at != rest.end:
            if not read_field(&rest, &tag, &body):
                return MALFORMED
            if tag == 0x0a:
                key = Span(body.at, body.end - body.at)
            elif tag == 0x12:
                value = body
                values += 1
            else:
                dropped = True  # protobuf keeps such an entry out of the map
        if dropped or (values == 0 and key.size > 0 and key.start[0] < 32):
            self.strangers += 1
        if dropped:
            return OK
        status = self.find(key, is_list, &track)
        if status != OK or track == NULL or not track.wanted:
            return status
        if track.kinds.data == NULL and track.steps.data == NULL:
            status = self.open_track(track)
            if status != OK:
                return status
        if is_list:
            forget_steps(track, row)
        else:
            self.look_ahead(track.kinds.data[row - (row > 0)] & 3, row)
            set_kind(track, row, NO_KIND)
            if values == 1:
                return read_feature(value, track, row)
        while status == OK and entry.at != entry.end:
            read_field(&entry, &tag, &body)
            if tag == 0x12:
                status = read_steps(body, track, row) if is_list else read_feature(body, track, row)
        return status

    cdef Status read_record(self, Span span, int64_t row, bint has_lists) noexcept nogil:
        cdef Cursor entries, entry, record = Cursor(span.start, span.start + span.size)
        cdef uint64_t part, tag
        cdef Status status
        self.previous = -1
        if span.size > MAX_RECORD:
            return MALFORMED
        while record.at != record.end:
            if not read_field(&record, &part, &entries):
                self.in_lists = False
                return MALFORMED
            self.in_lists = part == 0x12 and has_lists
            if part != 0x0a and not self.in_lists:
                self.strangers += 1
                continue
            while entries.at != entries.end:
                if not read_field(&entries, &tag, &entry):
                    return MALFORMED
                if tag != 0x0a:
                    self.strangers += 1
                    continue
                status = self.read_entry(entry, part == 0x12, row)
                if status != OK:
                    return status
        return OK

    cdef Status read_rows(self, const Span* spans, const uint8_t* listless) noexcept nogil:
        cdef int64_t row, line, total = 0, rows = self.rows
        cdef Status status
        for row in range(rows):
            total += spans[row].size
        self.spare_cells = FREE_CELLS + total
        for row in range(rows):
            # Shuffled records are scattered over far more memory than the cache holds.
            if row + 4 < rows:
                for line in range(0, min(spans[row + 4].size, 512), 64):
                    prefetch(spans[row + 4].start + line)
            status = self.read_record(spans[row], row, listless == NULL or not listless[row])
            if status != OK:
                self.failed_row = row
                return status
            if row == 0:
                self.expect_more(min(rows, 1.05 * total / (spans[0].size + 1)) - 1)
        return OK

    cdef void expect_more(self, double times) noexcept nogil:
        """Size the buffers from the first record. Failing here only means growing later."""
        cdef int i, kind
        cdef Growable* values
        for i in range(self.count):
            for kind in range(BYTES_LIST, NO_KIND):
                values = &self.track(i).values[kind]
                if values.size:
                    reserve(values, <int64_t>(values.size * times) + 8 * values.size // 3 + 80)

    cdef tuple result(self, Track* track):
        cdef const int32_t* counts = <int32_t*>track.counts.data
        cdef int64_t cell, cells = track.kinds.size
        cdef int kind, seen = 0
        for cell in range(1 if all_equal(track.kinds.data, cells, 1) else cells):
            seen |= 1 << track.kinds.data[cell]
        shared = counts[0] if all_equal(track.counts.data, cells, 4) else None
        return (
            PyBytes_FromStringAndSize(<char*>track.key.start, track.key.size),
            seen,
            {
                kind: to_array(&track.values[kind], DTYPES[kind])
                for kind in range(BYTES_LIST, NO_KIND)
                if track.values[kind].size
            },
            to_array(&track.kinds, UINT8),
            to_array(&track.counts, INT32),
            shared,
            to_array(&track.steps, INT32) if track.is_list else None,
        )


cdef Decoder decoded(const Span* spans, int64_t rows, list wanted, const uint8_t* listless):
    cdef Decoder decoder = Decoder.__new__(Decoder)
    cdef Span key
    cdef bytes name
    cdef int i
    decoder.rows, decoder.keep_new = rows, True
    if not filled(&decoder.slots, 1024, 255):
        raise MemoryError
    for name in wanted or ():
        key = Span(<const uint8_t*>name, len(name))
        for i in range(2):
            if decoder.slot_for(key, i)[0] < 0 and decoder.add_track(key, i) != OK:
                raise MemoryError
    decoder.keep_new = wanted is None
    with nogil:
        decoder.status = decoder.read_rows(spans, listless)
    if decoder.status == NO_MEMORY:
        raise MemoryError
    return decoder


cdef bint lists_failed(Decoder decoder) noexcept:
    return decoder.status == MALFORMED and decoder.in_lists


def decode(payloads, list wanted=None):
    """Decode an array of spans, keeping the keys in `wanted`, or all.

    Returns a status, the row at which it arose, the number of fields that have no place in an
    Example, and for each key: the key, a bit for each kind seen, the values by kind, each cell's
    kind and count, the count that all cells share (or None), and each row's steps (or None).
    Bytes values point into the payloads.
    """
    cdef int64_t i, rows = payloads.size
    cdef const Span* spans = <Span*>data_of(payloads, sizeof(Span), rows)
    cdef Decoder decoder = decoded(spans, rows, wanted, NULL)
    cdef Track* track
    cdef bytes listless
    # Field 2 holds a SequenceExample's lists, but in an Example it may hold anything at all.
    # That is rare, so only now is each record tried alone to tell which it is.
    if lists_failed(decoder):
        listless = bytes([lists_failed(decoded(spans + i, 1, None, NULL)) for i in range(rows)])
        decoder = decoded(spans, rows, wanted, listless)
    tracks = []
    for i in range(decoder.count if decoder.status == OK else 0):
        track = decoder.track(<int32_t>i)
        if track.kinds.data or track.steps.data:
            tracks.append(decoder.result(track))
    return decoder.status, decoder.failed_row, decoder.strangers, tracks
