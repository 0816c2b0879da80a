"""Map numbers in a dataset to records in its files."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tfrio._core.files import extents_of
from tfrio.reading.extents import read_natively
from tfrio.reading.files import DataFile, index_files
from tfrio.reading.payloads import Payloads, grouped
from tfrio.schema.ragged import Array
from tfrio.system import ProcessLock

Index: TypeAlias = slice | range | ArrayLike


def numbers_for(index: Index, count_to: Callable[[float], int]) -> Array | range:
    """Turn a slice, a mask or a list of indices into record numbers that exist.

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
    """Turn a range of record numbers into an array."""
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step, dtype=np.int64)
    return numbers


def take(numbers: Array | range, positions: Array) -> Array:
    """Index an array or a range by an array."""
    if isinstance(numbers, range):
        return np.asarray(positions * numbers.step + numbers.start)
    return numbers.take(positions)


class Numbering:
    """Numbers the records, and counts no more files than an index calls for."""

    def __init__(self, files: Sequence[DataFile], workers: int) -> None:
        self._files, self._workers = files, workers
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

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """Find the place of each counted record's file, and the record's number there."""
        firsts = self.firsts
        places = firsts[1:].searchsorted(numbers, "right")
        return places, numbers - firsts[places]

    def fetch_one(self, number: int) -> Payloads:
        """Read one record, with little set-up: map-style datasets do so for every record."""
        place = bisect.bisect(self._firsts, number) - 1
        file, row = self._files[place], number - self._firsts[place]
        file.index()
        return read_natively([file], np.array([[0, row, row + 1]])) or self.fetch(
            np.array([number])
        )

    def fetch(self, numbers: Array) -> Payloads:
        """Read the records with these numbers, which have been counted, in this order."""
        if not len(numbers):
            return Payloads.of(())
        places, extents, order = extents_of(numbers, self.firsts)
        files = [self._files[place] for place in places]
        index_files(files, self._workers)  # by a cell table, each record would cost its whole cell
        found = read_natively(files, extents)
        if found is None:
            owners, rows = self.locate(np.unique(numbers))
            wanted = zip(files, grouped(owners))
            found = Payloads.of([block for file, own in wanted for block in file.fetch(rows[own])])
        return found.take(order)
