"""Lanes: the stretches of consecutive items that a streaming order deals out and reads.

A lane is a file, a part of a file, or a range of item numbers. A file is entered in the middle only
where its cell table or its index shows that a record starts. Saved states rely on these rules.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.codec.decode import count_features
from tfrio.parallel import Workers, thread_map
from tfrio.reading import in_order
from tfrio.reading.extents import cell_parts, file_parts, read_extents, records_of
from tfrio.reading.files import DataFile, each_file
from tfrio.reading.payloads import Payloads
from tfrio.reading.reader import Reader
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.tfrecord import cell_table
from tfrio.training.items import ItemKind, Items, Numbered

GROUP_BYTES = 32 << 20  # permuted at once, by default
FEWEST_LANES = 80  # for each consumer, so that its batches draw on all parts of sorted data
LARGEST_DOWNLOAD = 16 << 30  # that is made only to count or index records
_MOST_LANES = 1 << 17
SMALLEST_COMPRESSED_CUT = 32 << 10  # a smaller file inflates to one group at most
_CELLS_IN_A_BLOCK = 4  # a compressed file is entered at a block, so shorter lanes waste inflating
_NARROW_FEATURES, _WIDEST_FEATURES = 256, 5120

# A file's cell starts, the rows of those at which its lanes meet, and its first lane.
_CutFile = tuple[Array, list[int], int]


class Layout(NamedTuple):
    """The choices that depend on where the files are. A state keeps them, so it fits any copy.

    Attributes:
        has_tables: Whether large files have cell tables, so that all can be cut at no cost.
        may_index: Whether a file may be indexed in order to cut it.
        is_local: Whether several consumers can read the same lane at little cost.
        keeps_share: Whether each epoch is dealt alike, so that a cache serves the later ones.
        reads_steps: Whether the steps of records are read by themselves, through the step index.
        expansion: How many times larger items are in memory than in their files.
    """

    has_tables: bool = False
    may_index: bool = True
    is_local: bool = True
    keeps_share: bool = False
    reads_steps: bool = False
    expansion: int = 1


def layout_of(files: Sequence[DataFile], kind: ItemKind) -> Layout:
    """Choose the layout for these files. A few files speak for all, since each costs a request."""
    large = [file for file in files if file.size >= cell_table.SMALLEST_SHARD]
    has_tables = all(file.has_cell_table for file in large) and all(
        file.saved_cells is not None for file in large[:1] + large[-1:]
    )
    remote = [file for file in files if file.file.is_remote]
    may_index = sum(file.size for file in remote) <= LARGEST_DOWNLOAD
    keeps_share = any(file.cached for file in remote)
    expansion = 1
    if kind.is_decoded and len(sample := _first_records(files)):
        decoded = kind.decoder.decode(sample).values()
        expansion = max(sum(c.values.nbytes for c in decoded) // (sample.nbytes + 1), 1)
    return Layout(has_tables, may_index, not remote, keeps_share, expansion=expansion)


def _first_records(files: Sequence[DataFile]) -> Payloads:
    largest = max(files, key=lambda file: file.size)
    with contextlib.closing(largest.blocks(16 << 10, read_ahead=False)) as blocks:
        block = next(blocks, None)
    return Payloads.of([] if block is None else [block.slice(0, 8)])


def _piece_bytes(files: Sequence[DataFile], kind: ItemKind) -> int:
    """Choose how much to read from a lane at a time: a cell, or more for wide or long windows."""
    cell = cell_table.CELL_BYTES
    if not (kind.is_decoded and len(sample := _first_records(files))):
        return cell
    # Each feature has a cost in each piece. Ranks may read different ones, so all are counted.
    for_width = min(count_features(sample.spans), _WIDEST_FEATURES) // _NARROW_FEATURES
    # Each open lane holds a window's worth of records from one piece to the next.
    for_length = 2 * kind.overlap * (sample.nbytes // len(sample) + 16) // cell
    return cell * max(for_width, for_length, 1)


def is_oversized(files: Sequence[DataFile], parts: int) -> Array:
    """Mark the files that are too large a part of the data to be read from one place."""
    sizes = np.array([file.size for file in files], np.int64)
    total = int(sizes.sum())
    marked = (sizes * FEWEST_LANES * parts > total) & (sizes >= SMALLEST_COMPRESSED_CUT)
    for number in np.flatnonzero(marked).tolist():
        if sizes[number] < cell_table.SMALLEST_SHARD or total <= GROUP_BYTES:
            marked[number] = files[number].is_compressed
    return marked


class Lanes(abc.ABC):
    """All the lanes of a dataset, in its order.

    Attributes:
        sizes: The approximate bytes in each lane.
        is_direct: Marks the lanes that `read` serves. The others have to be followed by `pieces`.
        piece_bytes: The least that is worth reading from one lane at a time.
        is_cut: Whether any file has been cut into several lanes.
        is_lazy: Whether `read` only names items, which are read when they are decoded.
    """

    files: Sequence[DataFile]
    kind: ItemKind
    sizes: Array
    is_direct: Array
    piece_bytes: int
    is_cut = is_lazy = False

    @property
    @abc.abstractmethod
    def is_counted(self) -> bool:
        """Whether `counts` would read no records."""

    @abc.abstractmethod
    def counts(self) -> Array:
        """Count the items in each lane."""

    @abc.abstractmethod
    def seekable_count(self, lane: int) -> int | None:
        """Count an uncut lane's items, if it can be entered at any of them at no cost."""

    @abc.abstractmethod
    def between(
        self, lane: int, start: int, stop: int | None, workers: Workers
    ) -> tuple[int, Generator[Items, None, None], int]:
        """Read an uncut lane in order. It may begin before item `start`, and pass `stop`.

        Returns:
            The first item's number, the items, and a size for `in_order.chained`.
        """

    @abc.abstractmethod
    def read(self, lanes: Array, turn: int, turns: int) -> Items:
        """Read one of `turns` equal pieces from each of some direct lanes."""

    @abc.abstractmethod
    def pieces(self, lane: int, turns: float) -> Generator[Items, None, None]:
        """Yield a lane's items in about so many pieces, of which some may be empty."""


class FileLanes(Lanes):
    """Lanes that are files, or parts of them if `parts` consumers are to shuffle them."""

    def __init__(self, reader: Reader, kind: ItemKind, layout: Layout, parts: int | None) -> None:
        self.files, self.kind, self._layout = reader.files, kind, layout
        self._workers = reader.workers
        self._counts: Array | None = None
        self._cut_files: dict[int, _CutFile] = {}
        self.piece_bytes = _piece_bytes(self.files, kind) if parts else cell_table.CELL_BYTES
        sizes = np.array([file.size for file in self.files], np.int64)
        self._is_plain = np.zeros(len(sizes), bool)  # known only for files that are cut
        self._cuts = np.zeros(len(sizes), np.int64)  # the lanes in each file; 0 if it is not cut
        if parts is not None and kind.can_cut:
            self._cut(sizes, parts)
        lanes = np.maximum(self._cuts, 1)
        self._firsts = splits_from(lanes)
        self._file = np.arange(len(sizes)).repeat(lanes)
        self.sizes = (sizes // lanes)[self._file]
        self.is_direct = self._is_plain[self._file] & (not kind.is_decoded)
        self.is_cut = bool(self._cuts.any())

    def _cut(self, sizes: Array, parts: int) -> None:
        """Decide how many lanes each file has. The sizes of compressed ones become inflated."""
        cell, layout, files = cell_table.CELL_BYTES, self._layout, self.files
        is_cut = (sizes >= cell_table.SMALLEST_SHARD) & layout.has_tables
        self._is_plain[is_cut] = True
        unlisted = np.flatnonzero(layout.may_index & is_oversized(files, parts) & ~is_cut).tolist()
        if not (is_cut.any() or unlisted):
            return
        shortest = max(self.piece_bytes, cell * _CELLS_IN_A_BLOCK * bool(self.kind.overlap))
        total = int(sizes.sum())
        longer = cell * (total // (cell * max(_MOST_LANES, 1024 * parts)) + 1)
        self._cuts[is_cut] = -(-sizes[is_cut] // max(shortest, longer))

        def inflated_size(file: DataFile) -> int | None:
            is_plain = not (file.is_compressed or file.skip_damage)
            return None if is_plain else int(file.cell_starts()[-1, 1])

        found = each_file(inflated_size, [files[n] for n in unlisted], self._workers)
        inflated = {number: size for number, size in zip(unlisted, found) if size is not None}
        for number in unlisted:
            if number not in inflated:
                self._is_plain[number] = True
                self._cuts[number] = -(-sizes[number] // max(shortest, longer))
            elif inflated[number] > (least := max(shortest, cell * _CELLS_IN_A_BLOCK)):
                wanted = -(-int(sizes[number]) * 2 * FEWEST_LANES * parts // total)
                self._cuts[number] = min(wanted, -(-inflated[number] // least))
        if inflated:
            # The files that were not measured are taken to inflate alike, so that all end together.
            ratio = sum(inflated.values()) / sizes[list(inflated)].sum()
            sizes[~self._is_plain] = sizes[~self._is_plain] * ratio
            sizes[list(inflated)] = list(inflated.values())

    def _cut_file(self, number: int) -> _CutFile:
        if number not in self._cut_files:
            starts, cuts = self.files[number].cell_starts(), self._cuts[number]
            # A compressed file is entered at a block.
            cells, unit = len(starts) - 1, 1 if self._is_plain[number] else _CELLS_IN_A_BLOCK
            edges = (-(-cells // unit) * np.arange(cuts + 1) // cuts * unit).clip(max=cells)
            self._cut_files[number] = starts, edges.tolist(), self._firsts.item(number)
        return self._cut_files[number]

    @property
    def is_counted(self) -> bool:
        """Whether manifests and tables give every lane's count."""
        if self._counts is not None or not self.kind.counts_by_records:
            return self._counts is not None
        return all(
            file.has_cell_table if cuts else file.listed_count is not None
            for file, cuts in zip(self.files, self._cuts.tolist())
        )

    def counts(self) -> Array:
        """Count the items in each lane, once."""
        if self._counts is None:
            with in_order.readers(self.files, Workers(self._workers)) as threads, threads:
                found = list(threads.map(self._count_file, range(len(self.files))))
            self._counts = np.concatenate(found).astype(np.int64)
        return self._counts

    def _count_file(self, number: int) -> Array:
        file, kind, cuts = self.files[number], self.kind, self._cuts[number]
        if not kind.counts_by_records:
            lanes = range(*self._firsts[number : number + 2])
            turns = self.sizes[lanes[0]] / in_order.TASK_BYTES
            return np.array([sum(map(len, self.pieces(lane, turns))) for lane in lanes])
        if not cuts:
            if file.listed_count is None and file.size >= cell_table.SMALLEST_SHARD:
                file.index()  # which keeps the count for the next run
            return np.array([kind.items_in(file.count())])
        cells, rows, _ = self._cut_file(number)
        edges = cells[rows, 0]
        starts = edges.clip(max=max(edges[-1] - kind.overlap, 0))
        return np.asarray(np.diff(-(-starts // kind.shift)))

    def seekable_count(self, lane: int) -> int | None:
        """Count a file's items, if it has a cell table."""
        file, kind = self.files[lane], self.kind
        has_table = self._layout.has_tables and file.size >= cell_table.SMALLEST_SHARD
        return kind.items_in(file.count()) if has_table and kind.counts_by_records else None

    def between(
        self, lane: int, start: int, stop: int | None, workers: Workers
    ) -> tuple[int, Generator[Items, None, None], int]:
        """Read a file in order, from the record at which item `start` begins if that is known."""
        file, kind = self.files[lane], self.kind
        start = start if kind.counts_by_records else 0
        first, ahead = start * kind.shift, 0 if file.may_be_parallel else file.size

        def items() -> Generator[Items, None, None]:
            is_partial = kind.counts_by_records and (start or stop is not None)
            is_large = file.size >= cell_table.SMALLEST_SHARD
            if is_partial and is_large and file.has_cells and not file.is_compressed:
                last = file.count() if stop is None else (stop - 1) * kind.shift + kind.overlap + 1
                parts = cell_parts(file, first, last, in_order.TASK_BYTES)
                if file.file.is_remote:  # local ones are read by whoever decodes them
                    parts = thread_map(lambda part: part.load(), parts, 4)
            else:
                parts = file_parts(file, workers, first)
            with contextlib.closing(parts):
                yield from map(kind.series(first), parts)

        return start, items(), ahead

    def read(self, lanes: Array, turn: int, turns: int) -> Items:
        files: dict[int, int] = {}  # numbered in the order of their first use
        rows: list[int] = []
        for lane, number in zip(lanes.tolist(), self._file.take(lanes).tolist()):
            starts, edges, base = self._cut_files.get(number) or self._cut_file(number)
            low, high = edges[lane - base], edges[lane - base + 1]
            if turns > 1:  # lanes of fewer cells than turns give them in different turns
                done = (high - low) * turn + lane % turns
                low, high = low + done // turns, low + (done + high - low) // turns
            first, stop = starts.item(low, 0), starts.item(high, 0)
            if first < stop:
                rows += files.setdefault(number, len(files)), first, stop
        table = np.array(rows, np.int64).reshape(-1, 3)
        return self.kind.series()(read_extents([self.files[n] for n in files], table))

    def pieces(self, lane: int, turns: float) -> Generator[Items, None, None]:
        """Follow a lane from its start, with one inflater if its file is compressed."""
        number, kind = self._file.item(lane), self.kind
        file = self.files[number]
        if not self._cuts[number]:
            step = max(int(self.sizes[lane] / max(turns, 1e-9)) + 1, self.piece_bytes // 16)
            blocks = file.blocks(step, read_ahead=False, salvage_bytes=step)
            with contextlib.closing(blocks):
                yield from map(kind.series(), (Payloads.of([block]) for block in blocks))
            return
        starts, edges, base = self._cut_file(number)
        (first, offset), (stop, end) = starts[edges[lane - base : lane - base + 2]].tolist()
        if first == stop:
            return
        series, last = kind.series(first), min(stop + kind.overlap, starts.item(-1, 0))
        blocks = file.blocks_from(first, offset, end, int((end - offset) / max(turns, 1)) + 1)
        with contextlib.closing(blocks):
            for block in blocks:
                first += len(block.starts)
                rest = [records_of(file, stop, last)] if first == stop < last else []
                yield series(Payloads.join([Payloads.of([block]), *rest]))


class NumberedLanes(Lanes):
    """Lanes that are ranges of item numbers: one, unless `parts` consumers are to shuffle them."""

    is_counted = is_cut = True

    def __init__(self, reader: Reader, kind: ItemKind, items: Numbered, parts: int | None) -> None:
        self.files, self.kind, self._items = reader.files, kind, items
        self.is_lazy = not items.records_per_item
        self._item_bytes = reader.record_bytes * kind.shift if items.count else 1
        is_compressed = max(self.files, key=lambda file: file.size).is_compressed
        self.piece_bytes, length = cell_table.CELL_BYTES, max(items.count, 1)
        if parts is not None:
            length = max(int(self.piece_bytes / self._item_bytes), 1)
            length *= _CELLS_IN_A_BLOCK if is_compressed else 1
            length *= items.count // (length * max(_MOST_LANES, 1024 * parts)) + 1
        self._edges = np.append(np.arange(0, max(items.count, 1), length), items.count)
        self.sizes = (self.counts() * self._item_bytes).astype(np.int64)
        self.is_direct = np.ones(len(self.sizes), bool)

    def counts(self) -> Array:
        return np.diff(self._edges)

    def seekable_count(self, lane: int) -> int:
        return self._items.count

    def between(
        self, lane: int, start: int, stop: int | None, workers: Workers
    ) -> tuple[int, Generator[Items, None, None], int]:
        """Fetch a range of the items, on all the workers."""
        end = self._items.count if stop is None else stop
        step = max(int(in_order.TASK_BYTES / self._item_bytes), 1)
        ranges = (np.arange(low, min(low + step, end)) for low in range(start, end, step))
        return start, workers.map(self._items.read, ranges, depth=workers.count + 2), 0

    def read(self, lanes: Array, turn: int, turns: int) -> Items:
        low, counts = self._edges[lanes], self._edges[lanes + 1] - self._edges[lanes]
        first, stop = (low + (counts * t + lanes % turns) // turns for t in (turn, turn + 1))
        before = splits_from(stop - first)
        return self._items.read((first - before[:-1]).repeat(stop - first) + np.arange(before[-1]))

    def pieces(self, lane: int, turns: float) -> Generator[Items, None, None]:
        count = max(int(turns), 1)
        return (self.read(np.array([lane]), turn, count) for turn in range(count))
