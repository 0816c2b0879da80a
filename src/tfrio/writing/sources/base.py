"""Define a job's request to its input and the reply, and cut input where shards end."""

from __future__ import annotations

import abc
import bisect
import dataclasses
import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tfrio.errors import RowError, SchemaError
from tfrio.formats.source import Block, Source
from tfrio.schema.ragged import Array
from tfrio.writing.encoding.encode import Known, Piece
from tfrio.writing.plan import Plan
from tfrio.writing.result import Skip
from tfrio.writing.sources.checksums import InputChanged, InputChecksum

AnyBlock = TypeVar("AnyBlock", bound=Block)


class Request(NamedTuple):
    """What a job wants from one pass over a source.

    Attributes:
        plan: How to encode.
        known: Gives the types that the records so far have shown.
        workers: How many threads or processes to use.
        start: The first item, which is not 0 when a write is resumed.
        stops: The items at which shards end. No outcome may reach across one.
        skipped: The items before `start` that the interrupted write left out.
        segment: The number of this part of the input, if parts are written independently.
        checksum: If it is kept of the input's own values, takes those before `start`.
    """

    plan: Plan
    known: Callable[[], Known]
    workers: int
    start: int = 0
    stops: Sequence[int] = ()
    skipped: Collection[int] = ()
    segment: int | None = None
    checksum: InputChecksum | None = None


@dataclasses.dataclass
class Outcome:
    """Some consecutive items, encoded. An item may give any number of rows.

    Attributes:
        pieces: The records.
        ends: For each item that ends here, the number of rows up to its end. `[2, 2, 3]` is three
            items, of two, no and one rows. None if each row is an item.
        skips: The items that were left out, each with its index among these items.
        failure: A bad value that follows the pieces. Its row counts from their first.
        describe: Names one of these items, for an error.
        notes: Whatever a worker has to tell its source.
        checksums: Of the input's own values, if the request asked for them.
        not_rowwise: The error to raise, unless these prove to be the only rows of the input.
    """

    pieces: list[Piece]
    ends: Sequence[int] | None = None
    skips: list[tuple[int, Skip]] = dataclasses.field(default_factory=list)
    failure: RowError | None = None
    describe: Callable[[int], str] | None = None
    notes: Any = None
    checksums: Array | None = None
    not_rowwise: SchemaError | None = None


class ComputedSource(Source, abc.ABC):
    """Items that are not rows, and that workers of the source's own turn into records."""

    fixed_columns = False
    function: object = None  # the user's, if there is one

    @abc.abstractmethod
    def outcomes(self, request: Request) -> Generator[Outcome, None, None]:
        """Yield the records of the items from `request.start` on."""


class StartOver(Exception):
    """The input has to be read again, now that features have turned out to have these dtypes."""

    def __init__(self, seeds: Mapping[str, str] | None = None) -> None:
        super().__init__(seeds)
        self.seeds = dict(seeds or {})


def cut(
    blocks: Iterable[AnyBlock], start: int, stops: Iterable[int], length: int | None
) -> Iterator[tuple[int, AnyBlock, int, int]]:
    """Cut blocks at `start` and at each stop, and check that they add up to `length`.

    Yields:
        The number of a range's first item, its block, and its start and stop in that block. An
        empty block comes too, since it shows types.
    """
    edges, first = sorted({start, *stops}), 0
    for block in blocks:
        end = first + block.length
        if length is not None and end > length:
            raise ValueError(f"the input said that it had {length} items, but it has more")
        inside = edges[bisect.bisect_right(edges, first) : bisect.bisect_left(edges, end)]
        for low, high in itertools.pairwise([first, *inside, end]):
            yield low, block, low - first, high - first
        first = end
    if first < start:
        raise InputChanged(InputChanged.SHORTER)
    if length is not None and first < length:
        raise ValueError(f"the input said that it had {length} items, but it has {first}")
