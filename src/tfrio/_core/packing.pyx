"""Packs documents into rows of one length, and shuffles. Compiled because it visits every item.

A piece is four int64 values: a document, the first of its tokens to take, their number, and the
row that they go to. Pieces are sorted by row, and fill each row from the left.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from .memory cimport data_of, empty
from .wire cimport Span

import numpy as np

cdef object BYTE = np.dtype(np.uint8)
cdef object INT32 = np.dtype(np.int32)
cdef object INT64 = np.dtype(np.int64)

cdef struct Piece:
    int64_t document, start, length, row


cdef const Piece* checked(object pieces, int64_t rows, int64_t width) except? NULL:
    cdef int64_t i, row = 0, used = 0, count = len(pieces)
    cdef const Piece* listed = <Piece*>data_of(pieces, 8, 4 * count)
    if not (0 <= rows < 1 << 31 and 0 < width < 1 << 31):
        raise ValueError("the rows have no such shape")
    for i in range(count):
        if listed[i].row > row:
            row, used = listed[i].row, 0
        if listed[i].row != row or row >= rows or not 0 <= listed[i].length <= width - used:
            raise ValueError("a piece lies outside the rows")
        used += listed[i].length
    return listed


def slice_rows(pieces, int64_t start, int64_t stop):
    """Copy the pieces of some consecutive rows, and number those rows from 0."""
    cdef int64_t i, low = 0, high = len(pieces), count = high
    cdef const Piece* listed = <Piece*>data_of(pieces, 8, 4 * count)
    while low < high:
        i = (low + high) // 2
        low, high = (i + 1, high) if listed[i].row < start else (low, i)
    while high < count and listed[high].row < stop:
        high += 1
    result = empty(4 * (high - low), INT64)
    cdef Piece* out = <Piece*>data_of(result, 8, 4 * (high - low))
    for i in range(high - low):
        out[i] = listed[low + i]
        out[i].row -= start
    return result.reshape(-1, 4)


def address_of_rows(documents, pieces, int64_t rows, int64_t width, uint64_t token_bytes):
    """Find where the rows already lie, if they are full and their pieces are end to end; or 0."""
    cdef int64_t i, tokens = 0, total = documents.size
    cdef const Piece* piece = checked(pieces, rows, width)
    cdef const Span* spans = <Span*>data_of(documents, sizeof(Span), total)
    cdef uint64_t address, first = 0
    for i in range(len(pieces)):
        if not 0 <= piece[i].document < total:
            raise ValueError("a piece lies outside its document")
        address = <uint64_t>spans[piece[i].document].start + token_bytes * piece[i].start
        first = first or address
        if address != first + token_bytes * tokens:
            return 0
        tokens += piece[i].length
    return first if tokens == rows * width else 0


def fill_rows(documents, pieces, int64_t rows, int64_t width, bytes padding):
    """Return the bytes of the rows. `padding` is one token, and gives the size of each."""
    cdef int64_t i, row, size = len(padding), count = len(pieces), total = documents.size
    cdef const Piece* piece = checked(pieces, rows, width)
    cdef const Piece* last = piece + count
    cdef const Span* spans = <Span*>data_of(documents, sizeof(Span), total)
    cdef const uint8_t* pad = padding
    cdef uint8_t* end
    if not 0 < size <= (<int64_t>1 << 56) // max(rows * width, 1):
        raise ValueError("the rows have no such shape")
    for i in range(count):
        if not 0 <= piece[i].document < total or not (
            0 <= piece[i].start <= spans[piece[i].document].size // size - piece[i].length
        ):
            raise ValueError("a piece lies outside its document")
    result = empty(rows * width * size, BYTE)
    cdef uint8_t* out = <uint8_t*>data_of(result, 1, rows * width * size)
    with nogil:
        for row in range(rows):
            end = out + width * size
            while piece != last and piece.row == row:
                memcpy(out, spans[piece.document].start + piece.start * size, piece.length * size)
                out += piece.length * size
                piece += 1
            if out != end:  # one token of padding, and then twice as much each time
                memcpy(out, pad, size)
                i = size
                while i < end - out:
                    memcpy(out + i, out, min(i, end - out - i))
                    i *= 2
                out = end
    return result


def label_rows(pieces, int64_t rows, int64_t width):
    """Number each token's segment from 1, and its position in that. Both are 0 in padding."""
    cdef const Piece* piece = checked(pieces, rows, width)
    cdef const Piece* last = piece + <int64_t>len(pieces)
    cdef int64_t row, at, end
    cdef int32_t i, length, segment
    labels = empty(rows * width, INT32), empty(rows * width, INT32)
    cdef int32_t* segments = <int32_t*>data_of(labels[0], 4, rows * width)
    cdef int32_t* positions = <int32_t*>data_of(labels[1], 4, rows * width)
    with nogil:
        for row in range(rows):
            at, end, segment = row * width, (row + 1) * width, 0
            while piece != last and piece.row == row:
                segment, length = segment + 1, <int32_t>piece.length
                for i in range(length):
                    segments[at + i] = segment
                for i in range(length):
                    positions[at + i] = i
                at += length
                piece += 1
            memset(segments + at, 0, 4 * (end - at))
            memset(positions + at, 0, 4 * (end - at))
    return labels


def best_fit(const int64_t[::1] lengths, int64_t width):
    """Put each document in turn in the fullest row that has room for it, and return the rows."""
    cdef int64_t i, room, row, rows = 0, count = lengths.shape[0]
    for i in range(count):
        if not 0 < lengths[i] <= width:
            raise ValueError("a document is empty, or longer than a row")
    result = np.empty(count, INT64)
    cdef int64_t[::1] chosen = result
    # For each amount of room, a linked list of the rows that have it.
    cdef int64_t[::1] first = np.full(width + 1, -1, INT64)
    cdef int64_t[::1] following = np.empty(count, INT64)
    with nogil:
        for i in range(count):
            room = lengths[i]
            while room < width and first[room] < 0:
                room += 1
            if first[room] < 0:
                row, rows = rows, rows + 1
            else:
                row = first[room]
                first[room] = following[row]
            room -= lengths[i]
            chosen[i], following[row] = row, first[room]
            first[room] = row
    return result


def shuffled_range(int64_t count, uint64_t state):
    """Permute the numbers below `count`, by Fisher-Yates on SplitMix64. Saved states rely on it."""
    cdef int64_t i, other
    cdef uint64_t bits
    result = empty(count, INT64)
    cdef int64_t* order = <int64_t*>data_of(result, 8, count)
    with nogil:
        for i in range(count):
            state += 0x9E3779B97F4A7C15ULL
            bits = (state ^ state >> 30) * 0xBF58476D1CE4E5B9ULL
            bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
            other = (bits ^ bits >> 31) % <uint64_t>(i + 1)
            order[i] = i
            order[i], order[other] = order[other], i
    return result
