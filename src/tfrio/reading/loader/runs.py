"""Runs of items, and the two kinds of item: records, which are still bytes, and windows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio.codec.decode import count_features
from tfrio.columns.column import Column, batch_bytes, concat
from tfrio.columns.to_numpy import detached
from tfrio.reading.decoder import Fields, Payloads
from tfrio.reading.files import SHORTEST_RANGE, DataFile
from tfrio.reading.loader.segments import Strand
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.tfrecord.scan import Block

# Saved loader states rely on these two.
STEP_BYTES = 4 << 20  # of a file that is read in order
CELL_BYTES = SHORTEST_RANGE  # of one that is shuffled, or cut among ranks


class Run(NamedTuple):
    """Some items: spans of records in `store`'s blocks, or first rows of windows in its columns."""

    items: Array
    store: Any
    item_bytes: float  # as decoded, roughly
    held_bytes: int


def place_in(blocks: Iterable[Block], spans: Array, row: int) -> str:
    """Names the record behind one of the spans."""
    for block in blocks:
        found = np.flatnonzero(block.payloads() == spans[row])
        if len(found):
            return block.place(int(found[0]))
    return f"record {row}"


def files_in(blocks: Sequence[Block], spans: Array) -> tuple[list[str], Array]:
    """The file of each buffer, and the buffer that each span points into."""
    files = {block.data.ctypes.data: block.file for block in blocks}
    addresses = sorted(files)
    buffers = np.searchsorted(addresses, spans.view(np.int64)[::2], "right") - 1
    return [files[address] for address in addresses], buffers


def payloads_in(blocks: Sequence[Block], spans: Array) -> Payloads:
    """Some records of these blocks."""
    place = functools.partial(place_in, blocks, spans)
    return Payloads(spans, blocks, place, functools.partial(files_in, blocks, spans))


def payloads_of(runs: Sequence[Run]) -> Payloads:
    """Runs of records, end to end."""
    spans = runs[0].items if len(runs) == 1 else np.concatenate([run.items for run in runs])
    blocks = [block for run in runs for block in run.store]
    return payloads_in(blocks, np.ascontiguousarray(spans))


def record_run(block: Block) -> Run:
    """A block's records."""
    count = len(block.starts)
    nbytes = int(block.ends[-1] - block.starts[0]) if count else 0
    return Run(block.payloads(), (block,), nbytes / max(count, 1), nbytes + 16 * count)


class Records:
    """Items that are single records. They are shuffled as bytes, and decoded last."""

    length: int | None = None
    can_cut = True
    overlap = 0  # the records after its first that an item needs

    def __init__(self, files: Sequence[DataFile]) -> None:
        self.files = files

    def identity(self) -> list[Any]:
        """What a saved state must agree on."""
        return []

    def _stretches(self, strand: Strand, block_bytes: int) -> Iterator[Iterable[list[Block]]]:
        """The strand's series of consecutive records, each in steps of one or more blocks."""
        file = self.files[strand.file]
        if strand.high and not file.is_compressed:
            # Larger steps, in order, mean fewer reads. A shuffle wants many small ones.
            for low in range(strand.low, strand.high, block_bytes):
                blocks = file.range_blocks(low, min(low + block_bytes, strand.high), self.overlap)
                yield [blocks] if blocks else []
        elif not strand.low:
            yield ([block] for block in file.blocks(block_bytes))

    def step_bytes(self, fields: Fields | None, mixing: bool) -> int:
        """How much of a file makes one run."""
        return CELL_BYTES if mixing else STEP_BYTES

    def cut_bytes(self, file: DataFile) -> int:
        """How much of files like this one makes a strand. All ranks must agree on it."""
        return CELL_BYTES

    def _runs(self, steps: Iterable[list[Block]], fields: Fields | None) -> Iterator[Run]:
        return (record_run(block) for blocks in steps for block in blocks)

    def runs(
        self, strand: Strand, fields: Fields | None, mixing: bool
    ) -> Generator[Run, None, None]:
        """This consumer's items in a strand. Some runs may be empty."""
        first = 0
        for steps in self._stretches(strand, self.step_bytes(fields, mixing)):
            for run in self._runs(steps, fields):
                yield run._replace(items=run.items[strand.chosen(first, len(run.items))])
                first += len(run.items)
                # A strand that is ours to its end is read to its end, where it is checked.
                if strand.span is not None and strand.span[1] < first:
                    return

    def count(self, strand: Strand, fields: Fields | None) -> int:
        """The number of items in a strand, ours or not."""
        file = self.files[strand.file]
        if not strand.high or file.is_compressed:
            return 0 if strand.low else self.items_in(file.count())
        bounds = file.bounds()
        assert bounds is not None
        low, high = np.searchsorted(bounds[:, 0], [strand.low, strand.high]).tolist()
        return self.items_in(min(high + self.overlap, len(bounds)) - low)

    def items_in(self, records: int) -> int:
        """The number of items in so many consecutive records."""
        return records

    def shuffled(self, runs: Sequence[Run], order: Array) -> Run:
        """One run of all these items, in this order."""
        payloads = payloads_of(runs)
        return Run(payloads.spans.take(order), payloads.owners, _mean_bytes(runs), 0)

    def columns(self, runs: Sequence[Run], fields: Fields) -> dict[str, Column]:
        """The rows of these items."""
        return fields.decode(payloads_of(runs))


def _mean_bytes(runs: Sequence[Run]) -> float:
    total = sum(run.item_bytes * len(run.items) for run in runs)
    return total / max(sum(len(run.items) for run in runs), 1)


def _nbytes(columns: dict[str, Column]) -> int:
    return sum(column.values.nbytes for column in columns.values())


class Windows(Records):
    """Items that are windows. Records are decoded first, once, and windows gathered from them."""

    def __init__(
        self, files: Sequence[DataFile], length: int, shift: int, stride: int, by: Sequence[str]
    ) -> None:
        super().__init__(files)
        self.length, self.shift, self.by = length, shift, by
        self._steps = np.arange(length) * stride
        self.overlap = (length - 1) * stride
        # Otherwise, where windows start depends on all the records before.
        self.can_cut = shift == 1
        self._stored_features: int | None = None

    def identity(self) -> list[Any]:
        """See `Records`."""
        return [self.length, self.shift, self.overlap, list(self.by)]

    def items_in(self, records: int) -> int:
        """See `Records`."""
        return len(range(0, records - self.overlap, self.shift))

    def count(self, strand: Strand, fields: Fields | None) -> int:
        """See `Records`."""
        if not self.by:
            return super().count(strand, fields)
        return sum(len(run.items) for run in self.runs(Strand(*strand[:3]), fields, False))

    def step_bytes(self, fields: Fields | None, mixing: bool) -> int:
        """See `Records`. Each step is decoded by itself, so it grows with the features."""
        assert fields is not None
        usual = super().step_bytes(fields, mixing)
        return batch_bytes(len(fields.fields), usual, narrow=256 if mixing else 1024)

    def cut_bytes(self, file: DataFile) -> int:
        """See `Records`. By the features that are stored, since ranks may read different ones."""
        if self._stored_features is None:
            with contextlib.closing(file.blocks(CELL_BYTES)) as blocks:
                self._stored_features = count_features(next(blocks).payloads())
        return batch_bytes(self._stored_features, CELL_BYTES, narrow=256)

    def _runs(self, steps: Iterable[list[Block]], fields: Fields | None) -> Iterator[Run]:
        assert fields is not None
        carried: dict[str, Column] = {}
        rows = age = 0  # the rows carried, and how far into its series the first of them is
        behind = 0  # of those, the rows that are only there to compare the next key with
        for blocks in steps:
            runs = list(map(record_run, blocks))
            columns = {n: detached(c) for n, c in fields.decode(payloads_of(runs)).items()}
            if rows:
                columns = {name: concat([carried[name], c]) for name, c in columns.items()}
            rows += sum(len(run.items) for run in runs)
            done = max(rows - self.overlap, 0)
            if self.by:
                starts, ages = self._starts_by_key(columns, rows, done, age)
                starts = starts[starts >= behind]
                if done:
                    done, behind, age = done - 1, 1, int(ages[done - 1])
            else:
                starts, age = np.arange(-age % self.shift, done, self.shift), age + done
            nbytes = max(_nbytes(columns), int(_mean_bytes(runs) * rows))
            yield Run(
                starts,
                columns,
                len(self._steps) * _nbytes(columns) / max(rows, 1) + 8,
                nbytes + 8 * len(starts),
            )
            carried = {name: column.slice(done, rows) for name, column in columns.items()}
            rows -= done

    def _starts_by_key(
        self, columns: dict[str, Column], rows: int, done: int, age: int
    ) -> tuple[Array, Array]:
        changed = np.zeros(rows, bool)
        for column in map(columns.__getitem__, self.by):
            values = column.values.reshape(rows, column.width)
            before, after = values[:-1], values[1:]
            changed[1:] |= ((before != after) & ((before == before) | (after == after))).any(axis=1)
            if column.valid is not None:
                changed[1:] |= column.valid[:-1] != column.valid[1:]
        numbers = np.arange(rows)
        firsts = np.maximum.accumulate(np.where(changed, numbers, -age))
        ages = numbers - firsts
        whole = firsts[self.overlap :] == firsts[:done] if done else np.zeros(0, bool)
        return np.flatnonzero(whole & (ages[:done] % self.shift == 0)), ages

    def shuffled(self, runs: Sequence[Run], order: Array) -> Run:
        """See `Records`."""
        columns = {name: concat([run.store[name] for run in runs]) for name in runs[0].store}
        firsts = splits_from([len(next(iter(run.store.values()), ())) for run in runs])
        starts = np.concatenate([run.items + first for run, first in zip(runs, firsts)])
        return Run(starts[order], columns, _mean_bytes(runs), 0)

    def columns(self, runs: Sequence[Run], fields: Fields) -> dict[str, Column]:
        """The rows of these windows, one window after another."""
        rows = [(run.items[:, None] + self._steps).reshape(-1) for run in runs]
        return {
            name: concat([run.store[name].take(taken) for run, taken in zip(runs, rows)])
            for name in runs[0].store
        }
