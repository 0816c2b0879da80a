"""Decode any records to flat values by key. Compiled because it visits every value.

It needs no schema: it reports what each record holds under each key, and Python decides what that
means. It follows the protobuf runtime: repeated messages merge, the last of a repeated key or kind
wins, and unknown fields are skipped. `encode.pyx` draws the layout.
"""

cimport cython
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memset

from .memory cimport BYTE, INT32, Growable, data_of, push, release, reserve, room, to_array
from .vectors cimport VECTOR_SLACK, decode_varints, is_utf8_text, vectors_prepare
from .wire cimport (
    ABSENT,
    BAD_WIRE_FORMAT,
    BYTES_LIST,
    FLOAT_LIST,
    INT64_LIST,
    MAX_RECORD,
    NO_KIND,
    Cursor,
    Span,
    next_field,
    prefetch,
    refuse,
)

import os

import numpy as np

vectors_prepare()

cdef tuple DTYPES = (None, np.dtype("V16"), np.dtype(np.float32), np.dtype(np.int64))  # by kind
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
    MALFORMED = BAD_WIRE_FORMAT
    TOO_MANY_FEATURES
    TOO_SPARSE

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


cdef inline int width_bits(int kind) noexcept nogil:
    """Return the base-2 logarithm of the size of a value."""
    return 4 if kind == BYTES_LIST else 2 if kind == FLOAT_LIST else 3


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


cdef int fill(Growable* buffer, int64_t size, int byte) except -1 nogil:
    buffer.size = 0
    memset(room(buffer, size + 1), byte, size)
    buffer.size = size


cdef inline bint all_equal(const uint8_t* items, int64_t count, int width) noexcept nogil:
    """Tell whether there are items, and each is like the next."""
    return count > 0 and memcmp(items, items + width, (count - 1) * width) == 0


cdef inline void set_kind(Track* track, int64_t cell, int kind) noexcept nogil:
    """Start the cell afresh. Its values are the last ones read, so they can be taken back."""
    cdef int32_t* count = <int32_t*>track.counts.data + cell
    cdef int old = track.kinds.data[cell]
    if count[0]:
        track.values[old].size -= <int64_t>count[0] << width_bits(old)
        count[0] = 0
    track.kinds.data[cell] = kind


cdef inline int read_varints(Cursor packed, Growable* values) except -1 nogil:
    cdef uint8_t* out = room(values, 8 * (packed.end - packed.at) + VECTOR_SLACK)
    cdef int64_t count = decode_varints(packed.at, packed.end, out, 8, INT64_MIN, INT64_MAX)
    if count < 0:
        return refuse(MALFORMED)
    values.size += 8 * count


cdef inline int read_feature(Cursor feature, Track* track, int64_t cell) except -1 nogil:
    cdef uint64_t tag
    cdef Cursor items, body
    cdef Growable* values
    cdef Span span
    cdef int kind
    cdef int64_t before
    while next_field(&feature, &tag, &items):
        if tag != 0x0a and tag != 0x12 and tag != 0x1a:
            continue
        kind = tag >> 3
        if track.kinds.data[cell] != kind:
            set_kind(track, cell, kind)
        values = &track.values[kind]
        before = values.size
        while next_field(&items, &tag, &body):
            span = Span(body.at, body.end - body.at)
            if kind == INT64_LIST and (tag == 0x0a or tag == 0x08) and span.size:
                read_varints(body, values)
            elif kind == FLOAT_LIST and (tag == 0x0a or tag == 0x0d):
                if span.size & 3:
                    return refuse(MALFORMED)
                push(values, span.start, span.size)
            elif kind == BYTES_LIST and tag == 0x0a:
                push(values, &span, sizeof(Span))
        (<int32_t*>track.counts.data)[cell] += (values.size - before) >> width_bits(kind)


cdef int read_steps(Cursor steps, Track* track, int64_t row) except -1 nogil:
    cdef uint64_t tag
    cdef Cursor feature
    cdef uint8_t kind = NO_KIND
    cdef int32_t count = 0
    while next_field(&steps, &tag, &feature):
        if tag == 0x0a:
            push(&track.counts, &count, 4)
            push(&track.kinds, &kind, 1)
            (<int32_t*>track.steps.data)[row] += 1
            read_feature(feature, track, track.kinds.size - 1)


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
    """The tracks of one call. Track 0 has no key: it starts each record, and is never wanted."""

    cdef Growable memory  # of Track
    cdef Growable slots   # an open hash table of int32 track numbers, 0 where free
    cdef int32_t count, previous
    cdef int64_t rows, row, spare_cells, unknown_fields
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
        while slots[i] and not has_key(self.track(slots[i]), key, is_list):
            i = (i + 1) & mask
        return slots + i

    cdef int32_t add_track(self, Span key, bint is_list) except -1 nogil:
        cdef Track track
        cdef int32_t i
        memset(&track, 0, sizeof(Track))
        track.key, track.is_list, track.wanted = key, is_list, self.keep_new
        push(&self.memory, &track, sizeof(Track))
        self.slot_for(key, is_list)[0] = self.count
        self.count += 1
        if 16 * self.count > self.slots.size:
            fill(&self.slots, 4 * self.slots.size, 0)
            for i in range(1, self.count):
                self.slot_for(self.track(i).key, self.track(i).is_list)[0] = i
        return self.count - 1

    cdef int32_t look_up(self, Span key, bint is_list) except -1 nogil:
        cdef int32_t number = self.slot_for(key, is_list)[0]
        cdef int is_ascii
        if number:
            return number
        if is_list and not is_utf8_text(key.start, key.size, &is_ascii):
            return refuse(MALFORMED)
        if self.count <= FEATURE_LIMIT:
            return self.add_track(key, is_list)
        return refuse(TOO_MANY_FEATURES) if self.keep_new else 0

    cdef inline Track* find(self, Span key, bint is_list) except NULL nogil:
        # Most writers repeat one order of keys, so try the key that came next last time.
        cdef int32_t number = self.track(self.previous).successor
        if not has_key(self.track(number), key, is_list):
            number = self.look_up(key, is_list)
            self.track(self.previous).successor = number
        self.previous = number
        return self.track(number)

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

    cdef int open_track(self, Track* track) except -1 nogil:
        self.spare_cells -= self.rows
        if self.spare_cells < 0:
            return refuse(TOO_SPARSE)
        if track.is_list:
            return fill(&track.steps, 4 * self.rows, 255)
        fill(&track.counts, 4 * self.rows, 0)
        fill(&track.kinds, self.rows, ABSENT)

    cdef inline int read_entry(self, Cursor entry, bint is_list, int64_t row) except -1 nogil:
        cdef Cursor body, value = Cursor(NULL, NULL), rest = entry
        cdef Span key = Span(entry.at, 0)
        cdef uint64_t tag
        cdef int values = 0
        cdef bint dropped = False
        while next_field(&rest, &tag, &body):
            if tag == 0x0a:
                key = Span(body.at, body.end - body.at)
            elif tag == 0x12:
                value = body
                values += 1
            else:
                dropped = True  # protobuf keeps such an entry out of the map
        if dropped or (values == 0 and key.size > 0 and key.start[0] < 32):
            self.unknown_fields += 1
        if dropped:
            return 0
        cdef Track* track = self.find(key, is_list)
        if not track.wanted:
            return 0
        if track.kinds.data == NULL and track.steps.data == NULL:
            self.open_track(track)
        if is_list:
            forget_steps(track, row)
        else:
            self.look_ahead(track.kinds.data[row - (row > 0)] & 3, row)
            set_kind(track, row, NO_KIND)
            if values == 1:
                return read_feature(value, track, row)
        while next_field(&entry, &tag, &body):
            if tag == 0x12 and is_list:
                read_steps(body, track, row)
            elif tag == 0x12:
                read_feature(body, track, row)

    cdef int read_record(self, Span span, int64_t row, bint has_lists) except -1 nogil:
        cdef Cursor entries, entry, record = Cursor(span.start, span.start + span.size)
        cdef uint64_t part, tag
        self.row, self.previous = row, 0
        if span.size > MAX_RECORD:
            return refuse(MALFORMED)
        while next_field(&record, &part, &entries):
            self.in_lists = part == 0x12 and has_lists
            if part != 0x0a and not self.in_lists:
                self.unknown_fields += 1
                continue
            while next_field(&entries, &tag, &entry):
                if tag == 0x0a:
                    self.read_entry(entry, part == 0x12, row)
                else:
                    self.unknown_fields += 1
            self.in_lists = False

    cdef int read_rows(self, const Span* spans, const uint8_t* listless) except -1 nogil:
        cdef int64_t row, line, total = 0, rows = self.rows
        for row in range(rows):
            total += spans[row].size
        self.spare_cells = FREE_CELLS + total
        for row in range(rows):
            # Shuffled records are scattered over far more memory than the cache holds.
            if row + 4 < rows:
                for line in range(0, min(spans[row + 4].size, 512), 64):
                    prefetch(spans[row + 4].start + line)
            self.read_record(spans[row], row, listless == NULL or not listless[row])
            if row == 0:
                self.expect_more(min(rows, 1.05 * total / (spans[0].size + 1)) - 1)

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
            track.key.start[:track.key.size],
            seen,
            {
                kind: to_array(&track.values[kind], DTYPES[kind])
                for kind in range(BYTES_LIST, NO_KIND)
                if track.values[kind].size
            },
            to_array(&track.kinds, BYTE),
            to_array(&track.counts, INT32),
            shared,
            to_array(&track.steps, INT32) if track.is_list else None,
        )


cdef Decoder decoded(const Span* spans, int64_t rows, list wanted, const uint8_t* listless):
    cdef Decoder decoder = Decoder.__new__(Decoder)
    cdef Span key
    cdef bytes name
    cdef int is_list
    fill(&decoder.slots, 1024, 0)
    decoder.add_track(Span(NULL, -1), False)
    decoder.rows, decoder.keep_new = rows, True
    for name in wanted or ():
        key = Span(<const uint8_t*>name, len(name))
        for is_list in range(2):
            if not decoder.slot_for(key, is_list)[0]:
                decoder.add_track(key, is_list)
    decoder.keep_new = wanted is None
    try:
        with nogil:
            decoder.read_rows(spans, listless)
    except ValueError as refusal:
        decoder.status = refusal.args[0]
    return decoder


cdef bint lists_failed(Decoder decoder) noexcept:
    return decoder.status == MALFORMED and decoder.in_lists


def decode(payloads, list wanted=None):
    """Decode an array of spans, keeping the keys in `wanted`, or all.

    Returns a status, the last row that was read, the number of fields that have no place in an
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
    return decoder.status, decoder.row, decoder.unknown_fields, tracks
