"""One file of a dataset: its records in order, by range of bytes, or by number."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfrio._core import framing
from tfrio.errors import CorruptRecordError, TfrioError, warn
from tfrio.parallel import thread_map
from tfrio.schema.ragged import Array
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE
from tfrio.storage.stores.base import Location
from tfrio.storage.tfrecord import index, inflate
from tfrio.storage.tfrecord.scan import (
    BLOCK_BYTES,
    Block,
    Damage,
    RecordFile,
    Scanner,
    salvaged_blocks,
)
from tfrio.storage.tfrecord.seeking import Seeker
from tfrio.system import ProcessLock

SHORTEST_RANGE = 256 << 10  # except for a file's last
_NEARBY_BYTES = 1 << 14  # records closer than this are fetched in one read
# The files, and the bytes in all, that are searched for records that hold TFRecord data.
_LOCAL_SAMPLE, _REMOTE_SAMPLE = (16, 32 << 20), (2, SHORTEST_RANGE)


def _nested_record(block: Block) -> int | None:
    """The first record that holds TFRecord data, and is long enough to hold a whole range.

    A range that starts in a shorter one runs into that record's end, and so finds out by itself.
    """
    for row in np.flatnonzero(block.ends - block.starts > SHORTEST_RANGE).tolist():
        rest = block.data[block.starts[row] + 12 : block.ends[row] - 4]
        while (header := framing.find_header(rest)) >= 0:
            if len(framing.scan(rest[header:], 0)[0]) > 1:
                return int(row)
            rest = rest[header + 1 :]
    return None


def prepare_ranges(files: Sequence[DataFile]) -> None:
    """Decide, alike in every process, whether ranges of these files are found by an index."""
    if all(file.needs_index is not None for file in files):
        return
    count, budget = _REMOTE_SAMPLE if files[0].file.is_remote else _LOCAL_SAMPLE
    sample = files[:: -(-len(files) // count)]
    total = sum(file.size for file in sample)
    nested = any(file.starts_with_nested(budget * file.size // total) for file in sample)
    for file in files:
        file.needs_index = nested


class DataFile:
    """Remembers what it learns of the file. The index does not survive pickling."""

    def __init__(self, file: RecordFile, skip_damage: bool, index_dir: Location | None) -> None:
        self.file, self.skip_damage, self._index_dir = file, skip_damage, index_dir
        self.size = file.stat.size
        self.known_count: int | None = None
        self.needs_index: bool | None = None  # for ranges: see `prepare_ranges`
        self._guessed: set[int] = set()  # where a search took a record to start
        self._late_nested: str | None = None  # a record that showed such guesses to be unsafe
        self._is_compressed: bool | None = None
        self._bounds: Array | None = None
        self._looked = False  # for a saved index
        self._seeker: Seeker | None = None
        self._reported: set[int] = set()
        self._lock = ProcessLock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bounds": None, "_looked": False, "_seeker": None, "_guessed": set()}

    @property
    def is_compressed(self) -> bool:
        """Judged by the content."""
        if self._is_compressed is None:
            self._is_compressed = self.file.compression() is not None
        return self._is_compressed

    @property
    def listed_count(self) -> int | None:
        """The number of records, if it can be had without reading them."""
        if self.known_count is None and self.file.expected is not None and not self.skip_damage:
            if not self.file.is_remote or self.file.expected.size != self.size:
                self.file.check()
            self.known_count = self.file.expected.records
        return self.known_count

    def count(self) -> int:
        """The number of records, by reading them if need be."""
        if self.listed_count is None and self.bounds(build=False) is None:
            for _ in self.blocks():
                pass
        assert self.known_count is not None
        return self.known_count

    def blocks(
        self, block_bytes: int = BLOCK_BYTES, read_ahead: bool = True
    ) -> Generator[Block, None, None]:
        """All the records."""
        count = 0
        # Many files are open at once when blocks are small, so none may fetch far ahead.
        strict = self.file.blocks(block_bytes, read_ahead and block_bytes >= BLOCK_BYTES)
        for block in self._salvaged() if self.skip_damage else strict:
            count += len(block.starts)
            yield block
        self.known_count = count

    def _salvaged(self) -> Iterator[Block]:
        def report(damage: Damage) -> None:
            if damage.offset not in self._reported and len(self._reported) <= 10:
                self._reported.add(damage.offset)
                more = ". Any more are not shown: see tfrio.verify" * (len(self._reported) > 10)
                end = damage.offset + damage.size
                warn(
                    f"{self.file.name}: skipped bytes {damage.offset} to {end}, "
                    f"after {damage.record} good records: {damage.message}{more}"
                )

        with self.file.open(read_ahead=True) as source:
            yield from salvaged_blocks(self.file, self.file.stream(source, salvaging=True), report)

    def bounds(self, build: bool = True) -> Array | None:
        """The index: where each record starts and ends."""
        with self._lock:
            if self._bounds is None and build:
                self._bounds = self._obtain_index(self.blocks)
            elif self._bounds is None and not self._looked:
                self._looked = True
                self._bounds = index.load(self.file, self._index_dir, self.skip_damage)
            if self._bounds is not None:
                self.known_count = len(self._bounds)
            return self._bounds

    def _obtain_index(self, blocks: Callable[[], Iterable[Block]]) -> Array:
        return index.obtain(self.file, self._index_dir, self.skip_damage, blocks)

    def starts_with_nested(self, size: int) -> bool:
        """Whether a record in the first `size` bytes holds TFRecord data of its own."""
        if self.is_compressed:
            return False
        blocks = self.file.blocks(min(size + 1, BLOCK_BYTES), read_ahead=False)
        # Damage is reported when reading gets there.
        with contextlib.suppress(CorruptRecordError), contextlib.closing(blocks):
            for block in blocks:
                if _nested_record(block) is not None:
                    return True
                if block.offset + len(block.data) >= size:
                    break
        return False

    def range_blocks(self, low: int, high: int, extra: int) -> list[Block]:
        """The records of a plain file that start in [low, high), and `extra` more after them."""
        bounds = self.bounds(build=bool(self.needs_index))
        if bounds is None:
            try:
                blocks = self._from(low, high, extra, search=low > 0)
            except CorruptRecordError:
                # Either damage, or a header inside a payload. Only a walk from the start can tell.
                bounds = self._index_late()
            else:
                if any(_nested_record(block) is not None for block in blocks):
                    self._index_late()
                self._guessed.update(b.offset for b in blocks[:1] if len(b.starts))
                return blocks
        while self._guessed:  # the index may have come since, as from `ds[0]`
            start = self._guessed.pop()
            row = int(np.searchsorted(bounds[:, 0], start, "right")) - 1
            if bounds[row, 0] != start:
                self._guessed.clear()
                raise self._nested_error(f"record {row} of {self.file.name}")
        first = int(np.searchsorted(bounds[:, 0], low))
        if first == len(bounds) or bounds[first, 0] >= high:
            return []
        return self._from(int(bounds[first, 0]), high, extra, search=False)

    def _from(self, start: int, high: int, extra: int, search: bool) -> list[Block]:
        with self.file.open() as source:
            if not start or (self.file.expected and self.file.expected.size != self.size):
                self.file.check(source)
            stream = inflate.PlainStream(source, self.size, start)
            data = stream.read(inflate.NOTHING, high - start + _NEARBY_BYTES)
            skipped = framing.find_header(data[: high - start + 11]) if search else 0
            if skipped < 0:
                return []  # inside a record, which the range that it starts in will check
            scanner = Scanner(self.file, stream, start + skipped)
            scanner.rest, scanner.block_bytes = data[skipped:], 0
            blocks = []

            def enough() -> bool:
                return scanner.offset >= high and extra <= 0

            for block in scanner.until(enough):
                scanner.block_bytes = _NEARBY_BYTES
                inside = int(np.searchsorted(block.starts, high - block.offset))
                count = min(len(block.starts), inside + max(extra, 0))
                extra -= count - inside
                blocks.append(block._replace(starts=block.starts[:count], ends=block.ends[:count]))
            return blocks

    def _index_late(self) -> Array:
        """Build the index. Raises if any consumer may already have taken inner records for ours."""
        nested: list[str] = []

        def watched(blocks: Iterable[Block]) -> Iterator[Block]:
            for block in blocks:
                if not nested and (row := _nested_record(block)) is not None:
                    nested.append(block.place(row))
                yield block

        with self._lock:
            if self._bounds is None:
                blocks = watched(self.blocks())
                self._bounds = self._obtain_index(lambda: blocks)
                for _ in blocks:  # left unread if another process built the index
                    pass
                self._late_nested = nested[0] if nested else None
            if self._late_nested is not None:
                self._guessed.clear()
                raise self._nested_error(self._late_nested)
            return self._bounds

    @staticmethod
    def _nested_error(place: str) -> TfrioError:
        return TfrioError(
            f"{place} holds TFRecord data of its own, so the file cannot be shuffled or shared "
            "among ranks without an index, and the batches so far may hold the inner records. An "
            "index has now been built and saved: start again"
        )

    def fetch(self, rows: Array) -> Iterator[Block]:
        """The records with these numbers, which must be sorted and distinct."""
        bounds = self.bounds()
        assert bounds is not None
        starts, ends = bounds[rows, 0], bounds[rows, 1]
        breaks = np.flatnonzero(starts[1:] - ends[:-1] > _NEARBY_BYTES) + 1
        runs = list(zip([0, *breaks.tolist()], [*breaks.tolist(), len(rows)]))

        def read(run: tuple[int, int]) -> Block:
            first, last = run
            offset = int(starts[first])
            data = self._read(offset, int(ends[last - 1]) - offset)
            within = (starts[first:last] - offset, ends[first:last] - offset)
            consecutive = rows[last - 1] - rows[first] == last - 1 - first
            block = Block(
                data, *within, self.file.name, offset, int(rows[first]) if consecutive else None
            )
            bad = framing.first_damaged(data, block.starts, block.ends)
            if bad >= 0:
                problem = "a record does not match its checksums"
                raise self.file.corrupt(
                    problem, int(rows[first + bad]), offset + int(block.starts[bad])
                )
            return block

        at_once = self.file.is_remote and len(runs) > 1 and not self.is_compressed
        return thread_map(read, runs, REQUESTS_AT_ONCE if at_once else 1)

    def _read(self, offset: int, size: int) -> Array:
        if not self.is_compressed:
            with self.file.open() as source:
                return inflate.read_at(source, offset, size)
        with self._lock:
            if self._seeker is None:
                self._seeker = Seeker(self.file, self.skip_damage)
            return self._seeker.read(offset, size)
