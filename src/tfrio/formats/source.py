"""`Source`: the one protocol for a write's input, whether it is in memory, in files or computed.

An input is counted in *items*: the rows of a table, the elements of a stream, or the arguments of
`write_map`. `shards=` cuts it between items, and a resumed write starts at one.
"""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from tfrio.schema.feature import Schema


class Block(Protocol):
    """Consecutive items that can be cut anywhere, such as a `Table` or a `Chunk`."""

    @property
    def length(self) -> int:
        """The number of items."""

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        """Yield these items as `Chunk`s, each small enough to encode at once."""


class Source:
    """Items in order. A new kind of input overrides `parts`, and gets every output option.

    Attributes:
        length: The number of items, if it is known.
        replayable: Whether `parts` may be called again, and then gives the same items.
        fixed_columns: Whether the first chunk shows every column.
        described: Whether the schema covers all that the input's serialized records hold.
        identified: Whether `identity` changes whenever the values do. Otherwise a resumed write
            reads the input from its start, to compare it with what was written.
        left_out: The name of each file that is passed over, and why.
    """

    length: int | None = None
    replayable = False
    fixed_columns = True
    described = False
    identified = False
    left_out: Sequence[tuple[str, str]] = ()

    def parts(self, start: int) -> Generator[Block, None, None]:
        """Yield all the items. A block that ends before `start` is only asked for its length."""
        yield from ()

    def identity(self) -> Mapping[str, object]:
        """Return JSON that must be unchanged for a write to be resumed. Errors quote its keys."""
        return {}

    def copied_schema(self) -> Schema | None:
        """Return the schema, if every record comes serialized and is known to have it."""
        return None

    def state(self) -> object:
        """Return the JSON that `restore` needs when the write is resumed."""
        return None

    def restore(self, state: Any) -> None:
        """Go on from a saved `state`."""

    def earlier_skips(self, saved: Sequence[tuple[int, str]]) -> Sequence[tuple[Any, str]]:
        """List what was left out before this pass, given each such item's number and reason."""
        return self.left_out

    def finish(self, skipped: list[Any]) -> None:
        """Make the last checks, and give warnings, before the commit."""

    def put_back(self) -> None:
        """After a failed write, undo whatever reading has changed in the user's object."""


@dataclasses.dataclass
class BlockSource(Source):
    """A source that has nothing to do but give the blocks that a function makes."""

    blocks: Callable[[], Iterable[Block]]
    length: int | None = None
    replayable: bool = False
    fixed_columns: bool = True
    describe: Callable[[], Mapping[str, object]] = dict

    def parts(self, start: int) -> Generator[Block, None, None]:
        yield from self.blocks()

    def identity(self) -> Mapping[str, object]:
        return self.describe()


def digest(content: object) -> str:
    """Hash JSON that is too long to keep in an identity."""
    data = json.dumps(content, sort_keys=True).encode()
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"
