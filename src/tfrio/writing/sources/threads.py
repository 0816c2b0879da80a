"""The sources behind `write` and `convert`, which are read in one thread and encoded on many."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from tfrio.columns.chunks import AnyChunk
from tfrio.columns.tables import Chunk, is_table
from tfrio.errors import RowError
from tfrio.formats.source import RowBlock, RowInput
from tfrio.parallel import BARRIER, thread_map
from tfrio.schema.feature import Schema
from tfrio.writing.encoding.encode import encode
from tfrio.writing.result import Skip
from tfrio.writing.sources.base import Cursor, Outcome, Request, Source, cut_at_stops, wrong_length
from tfrio.writing.sources.items import Gatherer

# Less than this is encoded in less time than it takes to hand it to a thread.
LIGHT_BYTES = 64 << 10


class Unit(NamedTuple):
    """Input for one task, or the error that reading it raised.

    `ends` and `describe` are those of an `Outcome`. `split` is the index of the split that the
    rows belong to, if the input comes divided.
    """

    chunk: AnyChunk | RowError | None
    ends: Sequence[int] | None = None
    describe: Callable[[int], str] | None = None
    split: int | None = None


def nbytes_of(unit: Unit) -> int:
    """The size of a unit in memory. A barrier has none."""
    return getattr(getattr(unit, "chunk", None), "nbytes", 0)


def encoded(units: Iterable[Unit], request: Request) -> Generator[Outcome, None, None]:
    """The outcome of each unit, in order."""

    def numbered() -> Iterator[tuple[int, Unit]]:
        for number, unit in enumerate(units):
            yield (number, unit) if isinstance(unit, Unit) else BARRIER

    def work(task: tuple[int, Unit]) -> Outcome:
        number, unit = task
        outcome = Outcome([], unit.ends, describe=unit.describe)
        try:
            if isinstance(unit.chunk, RowError):
                raise unit.chunk
            if unit.chunk is not None:
                place = request.segment, request.start, number
                piece = encode(request.plan, request.known(), unit.chunk, place)
                if unit.split is not None:
                    piece.labels = np.full(piece.rows, unit.split)
                outcome.pieces.append(piece)
        except RowError as error:
            outcome.failure = error
        return outcome

    def weigh(task: tuple[int, Unit]) -> int:
        return nbytes_of(task[1])

    def is_light(task: tuple[int, Unit]) -> bool:
        return weigh(task) < LIGHT_BYTES and request.plan.transform is None

    return thread_map(work, numbered(), request.workers, weigh, is_light)


class RowSource(Source):
    """Any `RowInput`. Each row is an item."""

    fixed_columns = True

    def __init__(self, rows: RowInput, is_small: bool = False) -> None:
        self._rows, self._is_small = rows, is_small
        self.length, self.replayable, self.described = rows.length, rows.replayable, rows.described

    def outcomes(self, request: Request) -> Generator[Outcome, None, None]:
        if self._is_small:
            request = request._replace(workers=1)
        with self.cursor(request.start) as cursor:
            yield from encoded(cut_at_stops(cursor, request, self.length), request)
        if self.length not in (None, cursor.position):
            raise wrong_length(self.length, cursor.position)

    @contextlib.contextmanager
    def cursor(self, start: int = 0) -> Iterator[_RowCursor]:
        """A cursor at the first row. The rows before `start` may only be skipped."""
        with contextlib.closing(self._rows.parts(start)) as blocks:
            yield _RowCursor(blocks)

    def identity(self) -> Mapping[str, object]:
        return self._rows.identity()

    def copied_schema(self) -> Schema | None:
        return self._rows.copied_schema()

    def earlier_skips(self, saved: Sequence[tuple[int, str]]) -> list[Skip]:
        return [Skip(*pair) for pair in self._rows.left_out]

    def put_back(self) -> None:
        self._rows.put_back()


class _RowCursor:
    def __init__(self, blocks: Iterator[RowBlock]) -> None:
        self._blocks = blocks
        self._block: RowBlock | None = None
        self._used = 0  # the rows of that block that are behind the cursor
        self.position = 0

    def _slices(self, count: float) -> Iterator[tuple[RowBlock, int, int]]:
        """The next rows as ranges of blocks. An empty block comes too, since it shows types."""
        while count:
            if self._block is None or self._used == self._block.length:
                self._block, self._used = next(self._blocks, None), 0
                if self._block is None:
                    return
            start, self._used = self._used, int(min(self._block.length, self._used + count))
            count -= self._used - start
            self.position += self._used - start
            yield self._block, start, self._used

    def skip(self, count: int) -> int:
        return sum(stop - start for _, start, stop in self._slices(count))

    def take(self, count: int | None) -> Generator[Unit, None, int]:
        first = self.position
        # With no rows at all, there are still the empty blocks to read.
        is_open = count is None or (count == 0 and self.position == 0)
        for block, start, stop in self._slices(math.inf if is_open else count or 0):
            if count == 0 and stop:
                raise wrong_length(0, "more")
            yield from map(Unit, cast("Iterator[AnyChunk]", block.chunks(start, stop)))
        return self.position - first


class ItemSource(Source):
    """Any other iterable: of records, serialized records, tables and batches.

    `features` says what the records' values cannot, such as a label's class names.
    """

    def __init__(self, items: Iterable[object], features: Schema | None = None) -> None:
        self._items, self._features, self.length = items, features, length_of(items)

    def outcomes(self, request: Request) -> Generator[Outcome, None, None]:
        with self.cursor() as cursor:
            return encoded(cut_at_stops(cursor, request, self.length), request)

    def cursor(self) -> contextlib.AbstractContextManager[Cursor[Unit]]:
        """A cursor at the first item."""
        return contextlib.nullcontext(_ItemCursor(self._items, self._features))


class _ItemCursor:
    def __init__(self, items: Iterable[object], features: Schema | None) -> None:
        self._items, self._gatherer = iter(items), Gatherer(features=features)

    def skip(self, count: int) -> int:
        return sum(1 for _ in itertools.islice(self._items, count))

    def take(self, count: int | None) -> Generator[Unit, None, int]:
        gatherer, taken, failure = self._gatherer, 0, None
        try:
            for item in itertools.islice(self._items, count):
                taken += 1
                if chunks := gatherer.add(item):
                    yield from units_of_item(item, chunks)
        except RowError as error:
            yield Unit(error)
            return taken
        except Exception as error:
            failure = error  # the records before it may finish shards that a resume can keep
        yield from map(Unit, gatherer.flush())
        if failure is not None:
            raise failure
        return taken


def units_of_item(item: object, chunks: Iterable[AnyChunk]) -> Iterator[Unit]:
    """Units for the chunks that a `Gatherer` gave for an item. A table is one item of many rows."""
    for chunk in chunks:
        yield Unit(chunk, () if isinstance(chunk, Chunk) else None)
    if is_table(item):
        yield Unit(None, (0,))
        yield BARRIER  # the producer may fill the same arrays again


def length_of(items: Iterable[object]) -> int | None:
    """The length of an iterable, if it has one."""
    try:
        return len(items)  # type: ignore[arg-type]
    except TypeError:  # as from a progress bar around a generator
        return None
