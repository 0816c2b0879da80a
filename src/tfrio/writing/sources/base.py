"""`Source`: what a job pulls encoded input from, and the one place where input is cut for shards.

A source only yields. It is told what is wanted in a `Request`, and never calls the job.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from tfrio.errors import RowError
from tfrio.schema.feature import Schema
from tfrio.writing.encoding.encode import Known, Piece
from tfrio.writing.plan import Plan
from tfrio.writing.result import Skip

Task = TypeVar("Task", covariant=True)


@dataclasses.dataclass
class Outcome:
    """Some consecutive input, encoded.

    An item is what the input is counted in: a row of a table, an element of a stream, or an
    argument of `write_map`. It may give any number of rows.

    Attributes:
        pieces: The records.
        ends: For each item that ends here, the number of rows up to its end. `[2, 2, 3]` is three
            items, of two, no and one rows. None if each row is an item.
        skips: The items that were left out, each with its index among these items.
        failure: A bad value that follows the pieces. Its row counts from their first.
        describe: Names one of these items, for an error.
        notes: Whatever a worker has to tell its source.
    """

    pieces: list[Piece]
    ends: Sequence[int] | None = None
    skips: list[tuple[int, Skip]] = dataclasses.field(default_factory=list)
    failure: RowError | None = None
    describe: Callable[[int], str] | None = None
    notes: Any = None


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
    """

    plan: Plan
    known: Callable[[], Known]
    workers: int
    start: int = 0
    stops: Sequence[int] = ()
    skipped: Collection[int] = ()
    segment: int = 0


class StartOver(Exception):
    """The input has shown a wider type, and has to be read again from its start.

    Attributes:
        seeds: The dtypes that features have turned out to have.
    """

    def __init__(self, seeds: Mapping[str, str] | None = None) -> None:
        super().__init__(seeds)
        self.seeds = dict(seeds or {})


class InputShrank(Exception):
    """The input ended before the place from which a write was to be resumed."""


class Source:
    """Ordered, numbered items of input.

    Attributes:
        length: The number of items, if it is known.
        replayable: Whether it can be read again from its start, with the same result.
        fixed_columns: Whether its first chunk shows every column that it has.
        pushes: Whether it starts at its first item even when the write is resumed.
        described: Whether the stated schema covers all that its serialized records hold.
    """

    length: int | None = None
    replayable = False
    fixed_columns = False
    pushes = False
    described = False

    def outcomes(self, request: Request) -> Generator[Outcome, None, None]:
        """The items from `request.start` on, encoded."""
        yield from ()

    def identity(self) -> Mapping[str, object]:
        """JSON that must be unchanged for a write to be resumed, beyond the length."""
        return {}

    def copied_schema(self) -> Schema | None:
        """The schema, if every record comes serialized and is known to have it."""
        return None

    def state(self) -> object:
        """JSON that `restore` needs when the write is resumed."""
        return None

    def restore(self, state: Any) -> None:
        """Go on from a saved `state`."""

    def earlier_skips(self, saved: Sequence[tuple[int, str]]) -> list[Skip]:
        """What was left out before this pass, given each such item's number and the reason."""
        return []

    def finish(self, skipped: list[Skip]) -> None:
        """Make the last checks, and give warnings, before the commit."""

    def put_back(self) -> None:
        """The write has failed: undo whatever reading has changed in the user's object."""


class Cursor(Protocol[Task]):
    """A place in the input. Both methods return how many items they got, before it ended."""

    def skip(self, count: int) -> int:
        """Pass over some items."""

    def take(self, count: int | None) -> Generator[Task, None, int]:
        """Yield tasks for the next `count` items, or for all the rest."""


def cut_at_stops(cursor: Cursor[Task], request: Request, length: int | None) -> Iterator[Task]:
    """Tasks for the requested items, of which none reaches across the end of a shard."""
    position = request.start
    if cursor.skip(position) < position:
        raise InputShrank
    for stop in request.stops:
        position += yield from cursor.take(stop - position)
        if position < stop:
            raise wrong_length(length, position)
    if not request.stops and not (position and position == length):
        yield from cursor.take(None)
    elif cursor.skip(1):
        raise wrong_length(length, "more")


def wrong_length(length: int | None, got: int | str) -> ValueError:
    """The error for an input that is not as long as it said."""
    return ValueError(f"the input said that it had {length} items, but it has {got}")
