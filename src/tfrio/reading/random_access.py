"""Random access: from numbers in a dataset to records in its files, and the exported index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrio._core.spans import SPAN
from tfrio.reading.decoder import Payloads
from tfrio.reading.files import DataFile
from tfrio.reading.loader.runs import payloads_in
from tfrio.schema.ragged import Array
from tfrio.storage.sets.naming import companion_name
from tfrio.storage.sets.ownership import index_place
from tfrio.storage.stores.base import Location
from tfrio.system import ProcessLock


class Numbering:
    """Numbers the records, and counts no more files than an index calls for."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._files = files
        self._firsts: Array = np.zeros(1, np.int64)  # of the files counted so far, and their end
        self._lock = ProcessLock()

    def _reach(self, row: float) -> int:
        """Count files until this row is inside them. Returns the number of records counted."""
        with self._lock:
            firsts = [int(self._firsts[-1])]
            for file in self._files[len(self._firsts) - 1 :]:
                if firsts[-1] > row:
                    break
                if file.listed_count is None:
                    file.bounds()  # counting reads the file, so index it on the way
                firsts.append(firsts[-1] + file.count())
            if len(firsts) > 1:
                self._firsts = np.append(self._firsts, firsts[1:])
            return firsts[-1]

    def total(self) -> int:
        """The number of records."""
        return self._reach(np.inf)

    def rows(self, index: Any) -> Array:
        """A slice, a mask or a list of indices as numbers that exist."""
        if isinstance(index, slice):
            ahead = (index.start or 0) >= 0 and (index.step or 1) > 0 and (index.stop or -1) > 0
            return np.arange(*index.indices(self._reach(index.stop - 1 if ahead else np.inf)))
        rows = np.asarray(index)
        if rows.ndim == 1 and rows.dtype == bool and len(rows) == self.total():
            return np.flatnonzero(rows)
        if rows.ndim != 1 or (rows.dtype.kind not in "iu" and len(rows)):
            if rows.dtype == object and rows.ndim == 1 and all(isinstance(r, int) for r in rows):
                raise IndexError(f"an index is out of range for {self.total()} records")
            hint = "; choose features with read(..., columns=)" if rows.dtype.kind == "U" else ""
            raise TypeError(f"expected an index, a slice or a list of indices, not {index!r}{hint}")
        if not len(rows):
            return np.zeros(0, np.int64)
        low, high = int(rows.min()), int(rows.max())
        count = self._reach(np.inf if low < 0 else high)
        if low < -count or high >= count:
            raise IndexError(
                f"index {low if low < -count else high} is out of range for {count} records"
            )
        return rows.astype(np.int64) % count

    def fetch(self, rows: Array) -> Payloads:
        """The records with these numbers, in this order."""
        distinct, order = (rows, None) if len(rows) < 2 else np.unique(rows, return_inverse=True)
        firsts = self._firsts
        numbers = np.searchsorted(firsts, distinct, "right") - 1
        blocks = [
            block
            for number in dict.fromkeys(numbers.tolist())
            for block in self._files[number].fetch(distinct[numbers == number] - firsts[number])
        ]
        spans = np.concatenate([block.payloads() for block in blocks] or [np.zeros(0, SPAN)])
        spans = spans if order is None else spans.take(order)
        return payloads_in(blocks, spans)


def _index_places(files: Sequence[DataFile], where: Location | None) -> list[Location]:
    if where is not None and len(files) == 1 and "." in where.name:
        stat = where.stat()
        if stat is None or not stat.is_folder:
            return [where]
    places = []
    for file in files:
        data = file.file.location
        if not isinstance(data, Location):
            raise ValueError("an open file has no name; give the index's own name")
        places.append(
            (data.parent if where is None else where) / companion_name(data.name, ".tfindex")
        )
    return places


def export_indexes(files: Sequence[DataFile], where: Location | None) -> list[str]:
    """A line for each record: its offset and its size, framing included."""
    places = _index_places(files, where)
    names = [str(place) for place in places]
    if len(set(names)) < len({file.file.name for file in files}):
        raise ValueError("two of the files would get an index of the same name; index them apart")
    if taken := set(names) & {file.file.name for file in files}:
        raise ValueError(f"{taken.pop()} is a data file; give the index another name")
    written = []
    for file, place in zip(files, places):
        bounds = file.bounds()
        assert bounds is not None
        pairs = np.stack([bounds[:, 0], bounds[:, 1] - bounds[:, 0]], axis=1)
        parts = (pairs[start : start + 65536] for start in range(0, len(pairs), 65536))
        text = b"".join(b"%d %d\n" * len(part) % tuple(part.ravel().tolist()) for part in parts)
        place = index_place(file.file.location, place, text)
        place.store.make_folder(place.parent.path)
        place.write(text)
        written.append(place.url)
    return written
