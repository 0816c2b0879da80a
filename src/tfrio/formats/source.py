"""`RowInput`: what the writer needs of any input that comes as rows, in memory or in files."""

from __future__ import annotations

import abc
import json
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Protocol

from tfrio.schema.feature import Schema


class RowChunk(Protocol):
    """Rows for one task: a table's `Chunk`, or the writer's `Records` or `Serialized`."""

    rows: int
    nbytes: int


class RowBlock(Protocol):
    """Consecutive rows that can be cut anywhere, such as a `Table`."""

    @property
    def length(self) -> int:
        """The number of rows."""

    def chunks(self, start: int, stop: int) -> Iterator[RowChunk]:
        """These rows, in pieces that are small enough to encode at once."""


class RowInput(abc.ABC):
    """Rows in order. A new kind of input subclasses this, and gets every output option.

    Attributes:
        length: The number of rows, if it is known.
        replayable: Whether `parts` may be called again, and then gives the same rows.
        described: Whether the schema covers all that the input's serialized records hold.
        left_out: The name of each file that is passed over, and why.
    """

    length: int | None = None
    replayable = False
    described = False
    left_out: Sequence[tuple[str, str]] = ()

    @abc.abstractmethod
    def parts(self, start: int) -> Generator[RowBlock, None, None]:
        """All the rows. A block that ends before row `start` is only asked for its length."""

    def identity(self) -> Mapping[str, object]:
        """JSON that must be unchanged for a write to be resumed. Errors quote its keys."""
        return {}

    def copied_schema(self) -> Schema | None:
        """The schema, if every record comes serialized and is known to have it."""
        return None

    def put_back(self) -> None:  # noqa: B027
        """The write has failed: undo whatever reading has changed in the user's object."""


def digest(content: object) -> str:
    """A short stand-in for JSON that is too long to keep in an identity."""
    data = json.dumps(content, sort_keys=True).encode()
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"
