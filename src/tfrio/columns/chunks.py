"""`Chunk`: some rows of the input, few enough to encode at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfrio._core.buffers import Buffers
from tfrio.columns.column import Part, Parts, span_sizes
from tfrio.columns.from_any import Collected
from tfrio.schema.feature import Schema
from tfrio.schema.ragged import Array


class Chunk:
    """Rows in named columns. A chunk is also a block of input, which `chunks` can cut.

    Attributes:
        nbytes: Roughly the size in memory.
        features: How the columns were stored, if they were read from a dataset.
        optional: The columns that come from an index, which a strict schema need not name.
        sidecar: An Arrow table with a row for each row, from the dataset that they were read from.
        row_check: A `RowCheck` for users' transforms, if the input may have other chunks.
    """

    rows: int
    nbytes: int
    names: list[str]
    features: Schema | None = None
    optional: frozenset[str] = frozenset()
    row_check: Any = None
    sidecar: Any = None

    @property
    def length(self) -> int:
        """The number of items, as a block counts them: one for each row."""
        return self.rows

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        """Yield these rows as one chunk."""
        yield self if stop - start == self.rows else self.slice(start, stop)

    def slice(self, start: int, stop: int) -> Chunk:
        """Return a view of some rows."""
        raise NotImplementedError

    def column(self, name: str) -> Any:
        """Return a column in a form that `to_parts` takes."""
        raise NotImplementedError

    def buffers(self) -> Buffers:
        """Return what the encoder can read in place, with no Python for each column."""
        return Buffers(self.names, self.rows, [None] * len(self.names))

    def native_column(self, name: str) -> Any:
        """Return a column for a user's function."""
        return self.column(name).to_numpy()

    def native(self) -> Any:
        """Return all the columns for a user's function."""
        return {name: self.native_column(name) for name in self.names}

    def origin(self, result: Any) -> str | None:
        """Name the column that a function gave back unchanged, if that can be told."""
        return None


class Records(Chunk):
    """Records that came one by one, gathered into columns."""

    def __init__(
        self, parts: Parts, rows: int, nbytes: int, features: Schema | None = None
    ) -> None:
        self._parts, self.rows, self.nbytes, self.features = parts, rows, nbytes, features
        self.names = list(parts)

    def slice(self, start: int, stop: int) -> Records:
        parts = {
            name: [cut for part in found if len((cut := _sliced(part, start, stop)).column)]
            for name, found in self._parts.items()
        }
        nbytes = self.nbytes * (stop - start) // self.rows
        return Records(parts, stop - start, nbytes, self.features)

    def column(self, name: str) -> Collected:
        return Collected(self._parts[name], self.rows)

    def buffers(self) -> Buffers:
        return Buffers(self.names, self.rows, list(self._parts.values()))


def _sliced(part: Part, start: int, stop: int) -> Part:
    if part.rows is None:
        return Part(None, part.column.slice(start, stop))
    low, high = np.searchsorted(part.rows, [start, stop])
    return Part(part.rows[low:high] - start, part.column.slice(low, high))


class Serialized(Chunk):
    """Records that are already bytes: spans, and the objects that they point into.

    Having `features` says that a manifest vouches for them.
    """

    def __init__(
        self, payloads: Array, owners: object, features: Schema | None = None, sidecar: Any = None
    ) -> None:
        self.payloads, self.owners, self.names = payloads, owners, []
        self.rows, self.nbytes = len(payloads), int(span_sizes(payloads).sum())
        self.features, self.sidecar = features, sidecar

    def slice(self, start: int, stop: int) -> Serialized:
        sidecar = self.sidecar and self.sidecar[start:stop]
        return Serialized(self.payloads[start:stop], self.owners, self.features, sidecar)
