"""The sources behind `write`: tables and streams, encoded on threads."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

from tfrio.columns.tables import Batch, Chunk, Table, is_in_memory, is_loader, is_table
from tfrio.errors import RowError
from tfrio.parallel import BARRIER, thread_map
from tfrio.system import is_instance
from tfrio.writing.encode import Plan, encode
from tfrio.writing.options import Options
from tfrio.writing.pipeline import Outcome, Pipeline
from tfrio.writing.sources.base import Source, digest
from tfrio.writing.sources.datasets import Batched, Readable, is_dataset, loader_tables
from tfrio.writing.sources.items import AnyChunk, Gatherer, SerializedPart, tables_of

# Less than this is encoded in less time than it takes to hand it to a thread.
LIGHT_BYTES = 64 << 10


class Unit(NamedTuple):
    """Input for one task. Its fields become those of an `Outcome`."""

    chunk: AnyChunk | RowError | None
    ends: Sequence[int] | None = None
    ends_shard: int | None = None


def encoded(
    pipeline: Pipeline, units: Iterable[Unit], workers: int
) -> Generator[Outcome, None, None]:
    """The outcome of each unit, in order."""

    def work(unit: Unit) -> Outcome:
        outcome = Outcome([], unit.ends, ends_shard=unit.ends_shard)
        try:
            if isinstance(unit.chunk, RowError):
                raise unit.chunk
            if unit.chunk is not None:
                outcome.pieces.append(encode(pipeline.plan, pipeline.inference.known, unit.chunk))
        except RowError as error:
            outcome.failure = error
        return outcome

    def weigh(unit: Unit) -> int:
        return getattr(unit.chunk, "nbytes", 0)

    def is_light(unit: Unit) -> bool:
        return weigh(unit) < LIGHT_BYTES and pipeline.plan.transform is None

    return thread_map(work, units, workers, weigh, is_light)


def wrong_length(length: int, got: str) -> ValueError:
    """The error for an input that is not as long as it said."""
    return ValueError(f"the input said that it had {length} items, but it has {got}")


class RowSource(Source):
    """Input whose items are its rows. It comes in parts that can be cut at any row."""

    fixed_columns = True

    def __init__(self, workers: int) -> None:
        self.workers = workers

    def parts(self) -> Iterator[Any]:
        """Things with a `length`, and a method `chunks(start, stop)`."""
        return iter(())

    def outcomes(self, pipeline: Pipeline) -> Generator[Outcome, None, None]:
        """See `Source`."""
        return encoded(pipeline, self._units(pipeline), self.workers)

    def _units(self, pipeline: Pipeline) -> Iterator[Unit]:
        ends = list(reversed(pipeline.shard_ends))
        row, offset = pipeline.start.item, 0
        for part in self.parts():
            if not part.length:
                yield from map(Unit, part.chunks(0, 0))
            while row < offset + part.length:
                stop = min(offset + part.length, ends[-1][1] if ends else 2**63)
                if stop > row:
                    yield from map(Unit, part.chunks(row - offset, stop - offset))
                row = stop
                if ends and ends[-1][1] == row:
                    yield Unit(None, (), ends.pop()[0])
            offset += part.length
        if self.length not in (None, offset):
            raise wrong_length(self.length or 0, str(offset))
        if offset < pipeline.start.item:
            pipeline.row = -1  # which the job refuses
        yield from (Unit(None, (), shard) for shard, _ in reversed(ends))


class TableSource(RowSource):
    """Columns or a table in memory."""

    replayable = True

    def __init__(self, data: Any, workers: int) -> None:
        self._table = Table(data)
        self.length = self._table.length
        is_small = next(self._table.chunks(0, self.length)).rows == self.length
        super().__init__(1 if is_small else workers)

    def identity(self) -> dict[str, Any]:
        """See `Source`."""
        return {"the schema of the input": digest(self._table.types())}

    def parts(self) -> Iterator[Table]:
        """See `RowSource`."""
        yield self._table


class StreamSource(RowSource):
    """Anything with `__arrow_c_stream__`, or a dataset whose records have to be decoded."""

    def __init__(self, data: Any, workers: int, needs_length: bool) -> None:
        super().__init__(workers)
        self._data = data
        # Counting may mean reading it all.
        self.length = len(data) if needs_length and isinstance(data, Sized) else None

    def parts(self) -> Iterator[Table]:
        """See `RowSource`."""
        return tables_of(self._data)


class CopiedSource(RowSource):
    """A dataset whose records need no change."""

    described = True

    def __init__(self, dataset: Readable, workers: int, needs_length: bool) -> None:
        super().__init__(workers)
        self._dataset = dataset
        self.length = len(dataset) if needs_length else None

    def outcomes(self, pipeline: Pipeline) -> Generator[Outcome, None, None]:
        """See `Source`."""
        # The manifest vouches for every record, so a sample will not do.
        pipeline.inference.copy_from(copy.copy(self._dataset).infer_schema())
        return super().outcomes(pipeline)

    def parts(self) -> Iterator[SerializedPart]:
        """See `RowSource`."""
        return (SerializedPart(some.spans, some.owners) for some in self._dataset._payloads())


class LoaderSource(RowSource):
    """The next pass of a loader."""

    def __init__(self, loader: Batched, workers: int, needs_length: bool) -> None:
        super().__init__(workers)
        self._loader, self._start = loader, copy.copy(loader).state_dict()
        if needs_length:
            self.length = sum(table.length for table in loader_tables(copy.copy(loader)))

    def identity(self) -> dict[str, Any]:
        """See `Source`."""
        return {"the fingerprint of the loader's state": digest(self._start)}

    def outcomes(self, pipeline: Pipeline) -> Generator[Outcome, None, None]:
        """See `Source`."""
        try:
            yield from super().outcomes(pipeline)
        except BaseException:
            self._loader.load_state_dict(self._start)  # a resume needs this epoch, not the next
            raise

    def parts(self) -> Iterator[Table]:
        """See `RowSource`."""
        return loader_tables(self._loader)


class ItemSource(Source):
    """Any other iterable: of records, serialized records, tables and batches."""

    def __init__(self, items: Iterable[Any], workers: int) -> None:
        self._items, self._workers = items, workers
        self.length = length_of(items)

    def outcomes(self, pipeline: Pipeline) -> Generator[Outcome, None, None]:
        """See `Source`."""
        return encoded(pipeline, self._units(pipeline), self._workers)

    def _units(self, pipeline: Pipeline) -> Iterator[Unit]:
        items, position = iter(self._items), pipeline.start.item
        if sum(1 for _ in itertools.islice(items, position)) < position:
            pipeline.row = -1  # which the job refuses
        gatherer = Gatherer()
        for shard, end in pipeline.shard_ends:
            count = yield from item_units(gatherer, itertools.islice(items, end - position))
            if position + count < end:
                raise wrong_length(self.length or 0, str(position + count))
            yield Unit(None, (), shard)
            position = end
        if not pipeline.shard_ends and not (position and position == self.length):
            yield from item_units(gatherer, items)
        elif any(True for _ in items):
            raise wrong_length(self.length or 0, "more")


def length_of(items: Any) -> int | None:
    """The length of an iterable, if it has one."""
    try:
        return len(items)
    except TypeError:  # as from a progress bar around a generator
        return None


def item_units(gatherer: Gatherer, items: Iterable[Any]) -> Generator[Unit, None, int]:
    """All the units of these items. Returns the number of items."""
    count, failure = 0, None
    try:
        for item in items:
            count += 1
            if type(item) is dict and not gatherer.serialized:
                if gatherer.add_record(item):
                    yield from map(Unit, gatherer.flush())
            else:
                yield from units_of_item(gatherer, item)
    except RowError as error:
        yield Unit(error)
        return count
    except Exception as error:
        failure = error  # the records before it may finish shards that a resume can keep
    yield from map(Unit, gatherer.flush())
    if failure is not None:
        raise failure
    return count


def units_of_item(gatherer: Gatherer, item: Any) -> Iterator[Unit]:
    """The units that one item completes."""
    for chunk in gatherer.add(item):
        yield Unit(chunk, () if isinstance(chunk, Chunk) else None)
    if is_table(item):
        yield Unit(None, (0,))
        yield BARRIER  # the producer may fill the same arrays again


def _can_copy(dataset: Readable, options: Options) -> bool:
    plan = Plan.of(options)
    if plan.transform or plan.columns or any(plan.named_inputs().values()):
        return False
    schema = dataset.schema
    # With no manifest, the values that only a manifest gives have to go into the records.
    if not options.manifest and any(
        feature.default is not None or feature._unset_is_empty for feature in schema.values()
    ):
        return False
    return dataset._is_verbatim and all(f == schema.get(n) for n, f in plan.schema.items())


def source_for(data: Any, options: Options) -> Source:
    """The source that reads `data`."""
    workers, needs_length = options.workers, bool(options.shards)
    data = data.data if isinstance(data, Batch) else data
    if is_instance(data, "polars", "LazyFrame"):
        # Arrow has no such integers, so the frames have to come one by one.
        is_wide = "Int128" in str(data.collect_schema())
        data = (frame for frame in data.collect_batches()) if is_wide else data.collect_batches()
    if is_dataset(data) and _can_copy(data, options):
        return CopiedSource(data, workers, needs_length)
    if is_loader(data):
        return LoaderSource(data, workers, needs_length)
    if is_in_memory(data):
        return TableSource(data, workers)
    if is_table(data):
        return StreamSource(data, workers, needs_length)
    if isinstance(data, str | bytes | bytearray) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        hint = "; the data comes first and the path second" if isinstance(data, str) else ""
        raise TypeError(
            "expected a mapping of columns, a table, or an iterable of records, "
            f"but got a value of type {type(data).__name__}{hint}"
        )
    return ItemSource(data, workers)
