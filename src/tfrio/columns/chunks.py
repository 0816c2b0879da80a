"""The kinds of chunk, beside `Chunk` itself, which is some rows of a table."""

from __future__ import annotations

from typing import TypeAlias

from tfrio.columns.column import Parts
from tfrio.columns.from_any import Collected
from tfrio.columns.tables import (
    Chunk,
)
from tfrio.schema.feature import Schema
from tfrio.schema.ragged import Array


class Records:
    """A chunk of records that came one by one."""

    def __init__(
        self, parts: Parts, rows: int, nbytes: int, features: Schema | None = None
    ) -> None:
        self._parts, self.rows, self.nbytes, self.features = parts, rows, nbytes, features
        self.names = list(parts)

    def column(self, name: str) -> Collected:
        """For `to_parts`."""
        return Collected(self._parts[name], self.rows)

    def native_column(self, name: str) -> object:
        """For a user's function."""
        return self.column(name).to_numpy()

    def native(self) -> dict[str, object]:
        """All the columns, for a user's function."""
        return {name: self.native_column(name) for name in self.names}

    def origin(self, result: object) -> str | None:
        """See `Chunk`."""
        return None


class Serialized:
    """A chunk of records that are already bytes: spans, and what they point into."""

    def __init__(self, payloads: Array, owners: object, nbytes: int) -> None:
        self.payloads, self.owners, self.nbytes = payloads, owners, nbytes
        self.rows = len(payloads)


AnyChunk: TypeAlias = Chunk | Records | Serialized
