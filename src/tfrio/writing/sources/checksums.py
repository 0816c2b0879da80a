"""Checksum a write's input, so that `mode="resume"` knows whether it is given the same again.

Where the records follow from the input alone, their own checksums are used, which cost nothing.
Where a function makes them, the input's values are hashed: the function may be slow or random, and
may have been mended since.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfrio._core import framing, hashing, spans
from tfrio.columns import from_any
from tfrio.columns.chunks import Chunk
from tfrio.columns.column import Column, hash_spans
from tfrio.errors import RowError
from tfrio.schema.ragged import Array
from tfrio.storage.stores.paths import redacted
from tfrio.system import is_instance
from tfrio.writing.plan import Plan

_PLAIN = (str, bytes, int, float, os.PathLike, np.number)
_SMALL = (str, bytes, int, float, bool, type(None), tuple, list, dict)
_HASHER = hashing.Hasher(1 << 32, None, None)
_MEMBERS = 64  # a container with more is large


class InputChanged(Exception):
    """The input is not that of the write which is being resumed. The message says how."""

    SHORTER = "its input had more items than it has now"
    LONGER = "its input had fewer items than it has now"
    OTHER = "its input had other values, or another order"


class InputChecksum:
    """A running CRC over the checksums of the input's rows, or of its items.

    Attributes:
        of_items: Whether it counts items, and not rows.
        of_values: Whether the source gives checksums of its values. If not, records are summed.
        expected: The CRCs that an earlier attempt had, by count.
        limit: The count at which a finished write ended.
        unordered: The count and sum of a finished set's records' CRCs, if it has no manifest.
    """

    def __init__(self, of_items: bool, of_values: bool) -> None:
        self.of_items, self.of_values = of_items, of_values or of_items
        self.expected: Mapping[int, int] = {}
        self.limit: int | None = None
        self.unordered: tuple[int, int] | None = None
        self.count = self._crc = self._sum = 0
        self._start = (0, 0)
        self._latest: Array = np.zeros(0, np.uint32)  # its CRC is not yet in `_crc`

    def add(self, checksums: Array) -> None:
        """Take the next checksums. Raise InputChanged if an earlier attempt had others."""
        before, self._crc = self.count, self.at(self.count)
        self._latest, self.count = checksums, before + len(checksums)
        self._sum += int(checksums.sum(dtype=np.uint64)) if self.unordered else 0
        if self.limit is not None and self.count > self.limit:
            raise InputChanged(InputChanged.LONGER)
        if any(before < n <= self.count and self.at(n) != crc for n, crc in self.expected.items()):
            raise InputChanged(InputChanged.OTHER)

    def skip(self, checksums: Array) -> None:
        """Add checksums from before the place where this pass starts."""
        self.add(checksums)
        self._start = self.count, self.at(self.count)

    def rewind(self) -> None:
        """Go back to where this pass started."""
        (self.count, self._crc), self._latest, self._sum = self._start, self._latest[:0], 0

    def end(self, items: int, rows: int) -> list[int]:
        """Check that the input has not ended too soon, and return what a manifest keeps of it."""
        if self.count < max(self.expected, default=0):
            raise InputChanged(InputChanged.SHORTER)
        if self.unordered not in (None, (self.count, self._sum)):
            raise InputChanged(InputChanged.OTHER)
        return [items, rows, self.at(self.count)]

    def at(self, count: int) -> int:
        """Return the CRC up to a place among the checksums that were added last."""
        taken = self._latest[: len(self._latest) - (self.count - count)]
        return framing.crc32c(np.ascontiguousarray(taken).view(np.uint8), self._crc)


def row_checksums(chunk: Chunk, plan: Plan) -> Array:
    """Return a checksum of each row's values, whichever chunk the row is in."""
    total = np.zeros(chunk.rows, np.uint32)
    named = {name for names in plan.named_inputs().values() for name in names}
    for name in chunk.names if chunk.rows else ():
        if not (callable(plan.transform) or name in named or plan.keeps(plan.renamed(name))):
            continue
        column = chunk.column(name)
        try:
            parts = from_any.to_parts(name, column)
        except RowError:  # objects that only a transform can store
            with contextlib.suppress(TypeError):
                total += ItemHasher().checksums(column)
            continue
        for leaf, found in parts.items():
            factor = np.uint32(framing.crc32c(leaf.encode(errors="replace")) | 1)
            for rows, values in found:
                total[slice(None) if rows is None else rows] += _hash_rows(values) * factor
    return total


def _hash_rows(column: Column) -> Array:
    values = column.values
    if column.is_spans:
        values = hash_spans(_HASHER, np.ascontiguousarray(values).reshape(-1)).reshape(values.shape)
    if column.splits or not values[:1].flags.c_contiguous:
        values = np.ascontiguousarray(values)
    if column.splits:
        edges = functools.reduce(lambda outer, inner: inner[outer], column.splits)
        edges = edges * (column.width * values.itemsize)
        rows = spans.spans_in(values.reshape(-1).view(np.uint8), edges[:-1], edges[1:])
    else:
        rows = spans.spans_of_rows(values)
    hashes = hash_spans(_HASHER, rows)
    return (hashes if column.valid is None else hashes * column.valid).astype(np.uint32)


class _Crc:
    value = 0

    def write(self, data: Any) -> None:
        self.value = framing.crc32c(pickle.PickleBuffer(data).raw(), self.value)


class _Hasher(pickle.Pickler):
    """Hashes a pickle, without what varies between runs: addresses, sets' order, signatures."""

    def __init__(self) -> None:
        self._file = _Crc()
        super().__init__(self._file, protocol=5)
        self.fast = True  # no memo, so that it does not matter which equal objects are shared

    def checksum(self, value: object) -> int:
        self._file.value = 0
        try:
            self.dump(value)
        except Exception:  # a cycle, or an object that cannot be pickled
            members: Any = getattr(value, "__dict__", value)
            members = list(members.values()) if isinstance(members, Mapping) else members
            members = members if isinstance(members, list | tuple) else ()
            return _Hasher().checksum([m for m in members if isinstance(m, _PLAIN)])
        return self._file.value

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind is str:
            return (redacted(value).encode(errors="surrogatepass"),) if "://" in value else None
        if kind in _SMALL:
            return None
        if kind in (set, frozenset):
            return sorted(map(_Hasher().checksum, value))
        if callable(value) and hasattr(value, "__qualname__"):
            return str(value.__qualname__)
        if is_instance(value, "torch", "Tensor"):
            return (value.numpy(force=True),)
        if is_instance(value, "PIL.Image", "Image"):  # which pickling would decode
            return (getattr(value, "filename", None) or value.tobytes(),)
        return None


class ItemHasher(_Hasher):
    """Gives each Python value a checksum that is the same in every run of a program."""

    def __init__(self) -> None:
        super().__init__()
        self._inner = _Hasher()
        # The large parts of this item and the last, by `id`: many items may share one table.
        self._parts: dict[int, tuple[object, int]] = {}
        self._earlier = self._parts

    def checksums(self, items: Iterable[object]) -> Array:
        """Return the checksum of each item."""
        found = []
        for item in items:
            if type(item) is int:
                found.append((item ^ item >> 32) & 0xFFFFFFFF)
            else:
                self._earlier, self._parts = self._parts, {}
                found.append(self.checksum(item))
        return np.array(found, np.uint32)

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind in _SMALL and (kind not in (tuple, list, dict) or len(value) <= _MEMBERS):
            return super().persistent_id(value) if kind is str else None
        key = id(value)
        self._parts[key] = self._earlier.get(key) or (value, self._inner.checksum(value))
        return self._parts[key][1]
