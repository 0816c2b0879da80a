"""Random access: from numbers in a dataset to records in its files."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tfrio._core.ranges import read_ranges
from tfrio.reading.files import DataFile
from tfrio.reading.payloads import Gathered, Origins, Payloads
from tfrio.schema.ragged import Array
from tfrio.storage.tfrecord.scan import Block
from tfrio.system import ProcessLock

Index: TypeAlias = slice | range | ArrayLike


def numbers_for(index: Index, count_to: Callable[[float], int]) -> Array | range:
    """A slice, a mask or a list of indices as record numbers that exist.

    Args:
        count_to: Gives the number of records, or any lower count that is beyond its argument.
    """
    if isinstance(index, slice):
        ahead = (index.start or 0) >= 0 and (index.step or 1) > 0 and (index.stop or -1) > 0
        return range(*index.indices(count_to(index.stop - 1 if ahead else np.inf)))
    if isinstance(index, range) and len(index) and min(index[0], index[-1]) >= 0:
        numbers_for([index[0], index[-1]], count_to)
        return index
    rows = np.asarray(index)
    if rows.ndim == 1 and rows.dtype == bool and len(rows) == count_to(np.inf):
        return np.flatnonzero(rows)
    if rows.ndim != 1 or (rows.dtype.kind not in "iu" and len(rows)):
        if rows.dtype == object and rows.ndim == 1 and all(isinstance(r, int) for r in rows):
            raise IndexError(f"an index is out of range for {count_to(np.inf)} records")
        hint = "; choose features with read(..., columns=)" if rows.dtype.kind == "U" else ""
        if rows.ndim == 1 and rows.dtype == bool:
            hint = f"; a mask needs {count_to(np.inf)} entries, one for each record"
        raise TypeError(f"expected an index, a slice or a list of indices, not {index!r}{hint}")
    if not len(rows):
        return range(0)
    low, high = int(rows.min()), int(rows.max())
    count = count_to(np.inf if low < 0 else high)
    if low < -count or high >= count:
        raise IndexError(
            f"index {low if low < -count else high} is out of range for {count} records"
        )
    return rows.astype(np.int64) % count


def as_array(numbers: Array | range) -> Array:
    """Record numbers as an array."""
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step, dtype=np.int64)
    return numbers


def take(numbers: Array | range, positions: Array) -> Array:
    """`numbers[positions]`."""
    if isinstance(numbers, range):
        return np.asarray(positions * numbers.step + numbers.start)
    return numbers.take(positions)


class Numbering:
    """Numbers the records, and counts no more files than an index calls for."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._files = files
        # The number of the first record in each file counted so far, and then their total.
        self._firsts = [0]
        self.firsts: Array = np.zeros(1, np.int64)
        self._lock = ProcessLock()

    def count_to(self, number: float) -> int:
        """Count files until this record is inside them. Returns the number of records counted."""
        if number < self.firsts[-1]:
            return int(self.firsts[-1])
        with self._lock:
            for file in self._files[len(self._firsts) - 1 :]:
                if self._firsts[-1] > number:
                    break
                if file.listed_count is None:
                    file.index()  # counting reads the file, so index it on the way
                self._firsts.append(self._firsts[-1] + file.count())
            if len(self.firsts) < len(self._firsts):
                self.firsts = np.array(self._firsts, np.int64)
            return self._firsts[-1]

    def fetch_one(self, number: int) -> Payloads:
        """As `fetch`, with less set-up: map-style datasets make this call for every record."""
        place = bisect.bisect(self._firsts, number) - 1
        file, row = self._files[place], number - self._firsts[place]
        if file.native is not None:
            start, end = file.index()[row].tolist()
            wanted = np.array([[0, start, end, start]])
            data, starts, ends, spans, found, _ = read_ranges([file.native], wanted, True)
            if found[0, 1] == 1:
                return Payloads(spans, (Block(data, starts, ends, file.name, start, row),))
        return self.fetch(np.array([number]))

    def fetch(self, numbers: Array, large_keys: tuple[bytes, ...] = ()) -> Payloads:
        """The records with these numbers, which have been counted, in this order."""
        if not len(numbers):
            return Payloads.of(())
        is_sorted = (numbers[1:] > numbers[:-1]).all()
        distinct, order = (numbers, None) if is_sorted else np.unique(numbers, return_inverse=True)
        firsts = self.firsts
        places = np.searchsorted(firsts, distinct, "right") - 1
        rows = distinct - firsts[places]
        edges = [0, *(np.flatnonzero(places[1:] != places[:-1]) + 1).tolist(), len(rows)]
        wanted = [(self._files[places[a]], rows[a:b]) for a, b in itertools.pairwise(edges)]
        found = _read_natively(wanted, rows, large_keys)
        if found is None:
            found = Payloads.of([block for file, some in wanted for block in file.fetch(some)])
        return found if order is None else found.take(order)


def _read_natively(
    wanted: Sequence[tuple[DataFile, Array]], rows: Array, large_keys: tuple[bytes, ...]
) -> Payloads | None:
    """All the records in one call. None if a file is not plain and local, or is damaged."""
    sources = [file.native for file, _ in wanted if file.native is not None]
    if len(sources) < len(wanted):
        return None
    starts, ends = np.concatenate([file.index().take(some, 0) for file, some in wanted]).T
    files = np.arange(len(wanted)).repeat([len(some) for _, some in wanted])
    # Neighbours are read together.
    apart = np.flatnonzero((starts[1:] != ends[:-1]) | (files[1:] != files[:-1]))
    first, last = np.append(0, apart + 1), np.append(apart, len(starts) - 1)
    ranges = np.stack([files[first], starts[first], ends[last], starts[first]], axis=1)
    data, headers, stops, spans, found, large = read_ranges(sources, ranges, True, large_keys)
    if (found[:, 1] != last - first + 1).any() or (stops - headers != ends - starts).any():
        return None
    origins = Origins([file.name for file, _ in wanted], files, starts, rows)
    return Payloads(spans, (Gathered(data, headers, origins, large),))
